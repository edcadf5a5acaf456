"""`torch.compile` breaks its graph at the optimizer, unless that is forbidden: see `whole_graph`.

This does what `torch.compiler.disable` does, but that would import the whole compiler, which
takes seconds, and could not hand the loss function back to it.
"""

import importlib
from typing import Any

from torch.compiler import is_dynamo_compiling

from tlx_optim.backends.torch import private
from tlx_optim.backends.torch.tracer import is_one_graph

swap_frame_hook = private.swap_frame_hook
_WHOLE_GRAPH = "tlx_optim.backends.torch.whole_graph"


def hide(function: Any) -> None:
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
