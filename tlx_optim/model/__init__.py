"""The view of a model that groups and checkpoints share: its weights, names and layers."""
