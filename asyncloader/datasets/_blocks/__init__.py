"""Data in blocks, and the cache of decoded ones."""
