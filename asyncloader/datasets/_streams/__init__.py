"""Streams whose files are dealt to a fixed number of partitions."""
