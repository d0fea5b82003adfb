"""Megatron's indexed token files."""
