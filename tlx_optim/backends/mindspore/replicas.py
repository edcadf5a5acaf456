"""Data parallelism."""

from tlx_optim.backends.base import Backend


class Replicas(Backend):
    """The part of the backend that knows of other processes."""
