"""Which samples make each batch, and how a pass starts from a saved place."""
