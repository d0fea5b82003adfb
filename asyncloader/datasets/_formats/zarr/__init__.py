"""Zarr stores. The zarr package parses their metadata, and numcodecs decodes their chunks."""
