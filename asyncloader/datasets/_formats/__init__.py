"""The built-in file formats, one in each file or folder."""
