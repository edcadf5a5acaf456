"""From a framework's own optimizer to ours, and from ours to one that its trainer accepts."""

from tlx_optim.native.takeover import from_native
from tlx_optim.native.trainer import to_native

__all__ = ["from_native", "to_native"]
