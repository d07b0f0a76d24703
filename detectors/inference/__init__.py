"""Inference: backends, the predictor, tracking and prediction jobs."""
