"""Faster CPU implementations of standard layers for training, with the same parameters."""
