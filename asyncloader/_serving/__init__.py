"""The parts of `Batcher`."""
