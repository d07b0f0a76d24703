"""Visualize a task's target assignment, and measure its anchor coverage."""
