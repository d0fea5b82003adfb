"""Giving each field of a batch its dtype, its device and its framework."""
