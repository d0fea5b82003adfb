"""Which samples make each batch, and how an epoch resumes from a saved position."""
