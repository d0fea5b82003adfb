"""Parquet, CSV and JSON Lines files."""
