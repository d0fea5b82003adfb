"""Iteration with `num_workers > 0`."""
