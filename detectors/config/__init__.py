"""Hydra composition, config validation and the resolved plan of a run."""
