"""`make soak`: loaders under random abuse, checked against a calm run and for leaks."""
