"""A traced rule: a list of operations from which every kernel starts."""
