"""Turning a dataset and the options into the steps that load a batch."""
