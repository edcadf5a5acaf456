"""One step: the pure update, its state, and the two ways to run it."""
