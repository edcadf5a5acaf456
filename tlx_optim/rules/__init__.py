"""One algorithm a file: its rule, and the optimizer that gives it a signature."""
