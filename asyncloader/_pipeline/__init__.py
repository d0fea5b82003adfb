"""`Pipeline`."""
