"""Fetching and collating in other processes: our own, or the actors of a Ray cluster."""
