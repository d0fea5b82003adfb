"""The C extension, and the Python code that gives the same results where it is missing."""
