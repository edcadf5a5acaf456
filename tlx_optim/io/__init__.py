"""`save`, `load` and `compare`, which join an optimizer, a model and a file."""
