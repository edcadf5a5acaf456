"""The two ways in which torch records a step: a CUDA graph, and `torch.compile(fullgraph=True)`."""

import threading
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch

from tlx_optim.aliases import Tensor
from tlx_optim.backends.parts import Tracer


class _Compiling(threading.local):
    #: The backend that adds to the compiler's graph, while a step is traced.
    backend: Any = None


compiling = _Compiling()


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def refuse_new_state() -> None:
    """In a capture, the making of a tensor would be recorded and not run."""
    if is_capturing():
        raise RuntimeError(
            "a CUDA graph needs the state of this step to be on the device already. Build the "
            "optimizer with capturable=True, and step these weights once before the capture."
        )


class TorchTracer(Tracer):
    has_captures = True

    def trace(self) -> Hashable | None:
        return "compile" if compiling.backend else "capture" if is_capturing() else None

    def graph_ops(self) -> Any:
        return compiling.backend or self.backend

    def variable(self, array: np.ndarray, like: Tensor) -> Tensor:
        refuse_new_state()
        with torch.inference_mode(False):
            return super().variable(array, like)
