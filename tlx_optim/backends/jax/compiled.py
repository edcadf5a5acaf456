"""`jax.jit` runs the optimizer's Python once, to build a graph."""

import importlib
import sys

from tlx_optim.backends.jax import traces


def is_tracing() -> bool:
    return traces.staging() is not None


def admit(kind: type) -> None:
    if "flax.nnx" in sys.modules:
        importlib.import_module("tlx_optim.backends.jax.flax_graph").register(kind)
