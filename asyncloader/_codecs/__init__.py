"""Decoding media. Each codec imports its libraries only when it is used."""
