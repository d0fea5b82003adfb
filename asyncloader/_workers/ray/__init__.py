"""Workers that are the actors of a Ray cluster."""
