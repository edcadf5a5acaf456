"""Checkpoints that one framework writes and any other reads. See docs/checkpoints.md."""
