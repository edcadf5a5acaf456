"""What `mindspore.jit` compiles in place of the optimizer's methods.

It parses the function that a method wraps, so each method names a stand-in as that function. A
stand-in asks, at compile time, for the graph of the real method: see `compiled_source`.
"""

import inspect
import threading
from collections.abc import Callable, Sequence
from typing import Any

import mindspore
from mindspore import ops

from tlx_optim.backends.mindspore import private
from tlx_optim.backends.mindspore.compiled_source import Argument, Writer
from tlx_optim.common.aliases import Loss, Weights
from tlx_optim.interface import compilers
from tlx_optim.interface.registry import get_backend
from tlx_optim.optimizer import Optimizer

#: A function that `Writer` has written, for the compiler to read.
Graph = Callable[..., Any]

_compile_time = ops.constexpr(reuse_result=False, check=False)


class _Writing(threading.local):
    writer: Any = None


_writing = _Writing()


def hide(function: Any) -> None:
    function.__signature__ = inspect.signature(function)
    function.__wrapped__ = _STAND_INS.get(function.__qualname__) or _refusal(function.__qualname__)


def is_tracing() -> bool:
    return current_writer() is not None or private.is_compiling()


def current_writer() -> Any:
    """Where the optimizer's operations go while a step is compiled, and else None."""
    if private.stop_recording_graph():
        raise RuntimeError(
            'mindspore.jit(capture_mode="trace") runs its first call twice, and so would update '
            'the weights twice: use capture_mode="ast", the default'
        )
    if private.is_reading_bytecode():
        raise RuntimeError(
            'mindspore.jit(capture_mode="bytecode") passes on copies of the weights, so updates '
            'would be lost: use capture_mode="ast", the default'
        )
    return _writing.writer


# Stand-ins and their helpers are compiled and never run, so they keep to simple Python.


def _value_and_gradient(self: Any, fn: Loss, weights: Any = None) -> Any:
    if isinstance(fn, mindspore.Tensor):
        return _refuse(_NEEDS_FUNCTION)
    if weights is None:
        return _gradient_graph(self, None)(fn)
    items = [(None, ops.typeof(weight)) for weight in weights]
    names = _names_graph(self, ops.typeof(weights), items)(weights)
    return _gradient_graph(self, names)(fn)


def _gradient(self: Any, loss: Loss, weights: Any = None, return_grad: bool = True) -> Any:
    if not return_grad:
        return _refuse(_NEEDS_PAIRS)
    return _value_and_gradient(self, loss, weights)[1]


def _apply_gradients(self: Any, grads_and_vars: Any = None, closure: Any = None) -> Any:
    if grads_and_vars is None:
        return _refuse(_NEEDS_PAIRS)
    loss = None if closure is None else closure()
    grads = [pair[0] for pair in grads_and_vars]
    items = [(ops.typeof(pair), ops.typeof(pair[1])) for pair in grads_and_vars]
    names = _names_graph(self, ops.typeof(grads_and_vars), items)(grads_and_vars)
    kinds = [None if grad is None else (grad.dtype, grad.shape) for grad in grads]
    _update_graph(self, names, kinds)(grads)
    return loss


def _step(self: Any, loss: Loss = None) -> Any:
    if loss is None or isinstance(loss, mindspore.Tensor):
        return _refuse(_NEEDS_FUNCTION)
    return _step_graph(self)(loss)


def _backward(self: Any, loss: Loss) -> Any:
    return _refuse(_NEEDS_PAIRS)


def _record(self: Any) -> Any:
    return _refuse(_NEEDS_FUNCTION)


def _refusal(name: str) -> Callable[..., Any]:
    message = compilers.only_once(name)

    def refused(*args: Any, **kwargs: Any) -> Any:
        return _refuse(message)

    return refused


_STAND_INS = {
    "Optimizer.value_and_gradient": _value_and_gradient,
    "Optimizer.gradient": _gradient,
    "Optimizer.apply_gradients": _apply_gradients,
    "Optimizer.step": _step,
    "Optimizer.backward": _backward,
    "Optimizer.record": _record,
}
_NEEDS_FUNCTION = (
    "mindspore.jit differentiates functions, not tensors: pass one that computes the loss, as in "
    "opt.gradient(lambda: loss_fn(model(x), y), weights)"
)
_NO_NAMES = (
    "The compiler can mix up the names of weights that have the same shapes; "
    "opt.step(loss_function) does not need them."
)
_NEEDS_PAIRS = (
    "inside mindspore.jit an optimizer cannot keep gradients from one call to the next: pass those "
    "of opt.gradient() to opt.apply_gradients(zip(grads, weights)), or call opt.step(loss_function)"
)


# These run once, while the step is compiled.


@_compile_time
def _refuse(message: str) -> None:
    raise RuntimeError(message)


@_compile_time
def _names_graph(optimizer: Optimizer, sequence: Any, items: Any) -> Graph:
    """Each item has the type of its pair, or None where there are no pairs, and of its weight."""
    if not isinstance(sequence, mindspore.dtype.Tuple | mindspore.dtype.List):
        raise TypeError("inside mindspore.jit, pass the weights as a list or a tuple")
    paths = []
    for place, (pair, weight) in enumerate(items):
        paths.append([(sequence, place)] if pair is None else [(sequence, place), (pair, 1)])
        if not isinstance(weight, mindspore.dtype.RefType):
            raise ValueError(
                f"weight {place} is not a Parameter. Pairs are (gradient, weight), as from "
                "zip(grads, weights)."
            )
    return _written(optimizer, lambda writer, _: writer.names(paths))


@_compile_time
def _gradient_graph(optimizer: Optimizer, names: Sequence[str]) -> Graph:
    weights = None if names is None else _weights_named(optimizer, names)
    return _written(optimizer, lambda _, loss: optimizer.value_and_gradient(loss, weights))


@_compile_time
def _step_graph(optimizer: Optimizer) -> Graph:
    return _written(optimizer, lambda _, loss: optimizer.step(loss))


@_compile_time
def _update_graph(optimizer: Optimizer, names: Sequence[str], kinds: Any) -> Graph:
    weights = _weights_named(optimizer, names)

    def update(writer: Writer, argument: Argument) -> None:
        grads = [
            kind and writer.emit(f"{argument.name}[{place}]", str(kind[0]).lower(), kind[1])
            for place, kind in enumerate(kinds)
        ]
        optimizer.apply_gradients(zip(grads, weights))

    return _written(optimizer, update)


def _written(optimizer: Optimizer, call: Callable[[Writer, Argument], object]) -> Graph:
    _known_weights(optimizer)
    if private.compiled_code_assigns("lr"):
        raise RuntimeError(
            "mindspore.jit drops an assignment to opt.lr in a function that takes gradients. "
            "Do it outside the step."
        )
    writer = _writing.writer = Writer(get_backend("mindspore"))
    try:
        return writer.function(call(writer, Argument()))
    finally:
        _writing.writer = None


def _known_weights(optimizer: Optimizer) -> Weights:
    if optimizer._store.weights:
        return optimizer._store.weights
    raise ValueError(
        "mindspore.jit shows an optimizer only the names of the weights: build it with params="
    )


def _weights_named(optimizer: Optimizer, names: Sequence[str]) -> Weights:
    """The optimizer's weights with these names. In a graph, no two parameters share a name."""
    known = _known_weights(optimizer)
    by_name = {weight.name: weight for weight in known}
    if len(by_name) < len(known):
        raise ValueError("mindspore.jit needs a name of its own for each of the optimizer's params")
    for name in names:
        if name not in by_name:
            raise ValueError(f"weight {name!r} is not among this optimizer's params. {_NO_NAMES}")
    # The compiler reuses what it has worked out for a function or a loop's body whenever the shapes
    # come again, names included. Wrong names then show as a list that is not complete.
    missing = [each.name for each in known if each.requires_grad and each.name not in names]
    if missing:
        raise ValueError(
            f"inside mindspore.jit, pass all of the optimizer's params: {missing[0]!r} is missing. "
            f"A gradient may be None. {_NO_NAMES}"
        )
    return [by_name[name] for name in names]
