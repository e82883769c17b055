"""A byte-level transformer, trained on text files."""
