"""The only modules that import a framework, and the registry that loads them on demand."""

from tlx_optim.backends.base import Backend
from tlx_optim.backends.registry import available_backends, get_backend, register_backend
from tlx_optim.backends.tensors import math_of

__all__ = ["Backend", "available_backends", "get_backend", "math_of", "register_backend"]
