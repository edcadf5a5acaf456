"""Which tensor of a file goes where in a model, in which layout, and whether that is right."""
