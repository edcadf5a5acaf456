"""The two ways in which torch records a step: `torch.compile`, and a CUDA graph.

`torch.compile` breaks its graph at the optimizer. Under `fullgraph=True`, see `whole_graph`.
"""

import importlib
import threading
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
from torch.compiler import is_dynamo_compiling

from tlx_optim.backends.torch import private
from tlx_optim.common import versions
from tlx_optim.common.aliases import Tensor
from tlx_optim.interface.backend import Backend
from tlx_optim.interface.registry import packages_of_class

swap_frame_hook = private.swap_frame_hook
_WHOLE_GRAPH = "tlx_optim.backends.torch.whole_graph"


def hide(function: Any) -> None:
    """Like `torch.compiler.disable`, which would import the whole compiler and take seconds."""
    if function.__qualname__ == "Optimizer.apply_gradients":
        function.stand_ins.append((is_dynamo_compiling, _apply_gradients))
    else:
        _disable(function)
    private.never_compile(function.__code__)


def _disable(function: Any) -> Any:
    private.break_graph_at(
        function,
        "of an optimizer of tlx_optim, only apply_gradients(pairs) can be part of a graph: leave "
        "out fullgraph=True, or take the gradients outside it or with torch.func",
    )
    return function


def _apply_gradients(self: Any, grads_and_vars: Any = None, closure: Any = None) -> Any:
    """What the compiler reads in place of the method. After a break, the method itself runs."""
    if grads_and_vars is None or not is_one_graph("apply_gradients", "2.12"):
        return _break_the_graph(self, grads_and_vars, closure)
    from tlx_optim.backends.torch import whole_graph

    loss = None if closure is None else closure()
    grads, weights = zip(*grads_and_vars)
    has_grads = tuple(grad is not None for grad in grads)
    name = _register(self, has_grads, tuple(map(id, weights)), *weights)
    whole_graph.run(name, list(grads), [*weights, *getattr(whole_graph.steps, name).state()])
    return loss


@_disable
def _break_the_graph(optimizer: Any, *args: Any) -> Any:
    from tlx_optim.optimizer import Optimizer

    return Optimizer.apply_gradients(optimizer, *args)


@private.run_while_compiling
def _register(optimizer: Any, has_grads: Any, identities: Any, *weights: Any) -> str:
    """`identities` is not read: computing it makes the compiler check the weights on each call."""
    return importlib.import_module(_WHOLE_GRAPH).register(optimizer, weights, has_grads)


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
