"""Build an optimizer from its name, a dict or a file."""
