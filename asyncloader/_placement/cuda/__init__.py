"""Getting host slabs onto a GPU, and knowing when its memory may be used again."""
