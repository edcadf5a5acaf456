"""A folder for each framework, loaded on demand. The names here are for writing another."""

from tlx_optim.interface.backend import Backend, math_of
from tlx_optim.interface.registry import available_backends, get_backend, register_backend

__all__ = ["Backend", "available_backends", "get_backend", "math_of", "register_backend"]
