"""`save`, `load`, `compare` and `export`, which join an optimizer, a model and a file."""
