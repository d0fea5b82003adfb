"""Packing documents into rows of one length."""
