"""Finding, opening and fetching files, whatever their format."""
