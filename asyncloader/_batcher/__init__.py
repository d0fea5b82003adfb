"""`Batcher`."""
