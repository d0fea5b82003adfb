"""Parquet, Arrow, CSV and JSON Lines files."""
