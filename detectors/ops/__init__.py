"""Tensor operations on boxes, priors and scores."""
