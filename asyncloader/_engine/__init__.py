"""Moves jobs through the four stages. It knows nothing of datasets or devices."""
