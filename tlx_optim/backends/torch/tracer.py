"""The two ways in which torch records a step: a CUDA graph, and `torch.compile(fullgraph=True)`."""

import threading
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch

from tlx_optim.backends.torch import private
from tlx_optim.common import versions
from tlx_optim.common.aliases import Tensor
from tlx_optim.interface.backend import Backend
from tlx_optim.interface.registry import packages_of_class


class _Compiling(threading.local):
    #: The backend that adds to the compiler's graph, while a step is traced.
    backend: Any = None


compiling = _Compiling()


# A schedule's at() finds its tensor's backend by it.
private.run_while_compiling(packages_of_class)


@private.run_while_compiling
def is_one_graph(feature: str, release: str) -> bool:
    """Whether the graph must not break. If so, `feature` needs at least `release` of torch."""
    if not private.forbids_graph_breaks():
        return False
    versions.require(f"{feature} under fullgraph=True", "torch", release, "leave fullgraph out")
    return True


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def refuse_new_state() -> None:
    """Raise during the capture of a CUDA graph, where a new tensor would not be filled."""
    if is_capturing():
        raise RuntimeError(
            "a CUDA graph needs the state of this step to be on the device already. Build the "
            "optimizer with capturable=True, and step these weights once before the capture."
        )


class TorchTracer(Backend):
    has_captures = True

    def trace(self) -> Hashable | None:
        if compiling.backend:
            return "compile"
        return "capture" if is_capturing() else None

    def graph_ops(self) -> Backend:
        if torch.compiler.is_dynamo_compiling():
            is_one_graph("a schedule's at()", "2.9")
        return compiling.backend or self

    def variable(self, array: np.ndarray, like: Tensor) -> Tensor:
        refuse_new_state()
        with torch.inference_mode(False):
            return super().variable(array, like)
