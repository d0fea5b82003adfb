"""`DataLoader`."""
