"""Choosing the dataset that fits a path."""
