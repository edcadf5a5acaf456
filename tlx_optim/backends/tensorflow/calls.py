"""Seeing into the calls of Keras's and TensorLayerX's layers."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any

import tensorflow as tf

from tlx_optim.backends.models import After, replaced


@contextmanager
def eagerly() -> Iterator[None]:
    with _functions(are_eager=True), warnings.catch_warnings():
        # `predict` makes a dataset, which warns that it is not eager too.
        warnings.filterwarnings("ignore", "Even though the `tf.config")
        yield


@contextmanager
def _functions(are_eager: bool) -> Iterator[None]:
    were_eager = tf.config.functions_run_eagerly()
    tf.config.run_functions_eagerly(are_eager)
    try:
        yield
    finally:
        tf.config.run_functions_eagerly(were_eager)


@contextmanager
def watching(
    layer: Any,
    method: str,
    activation: str | None,
    before: Callable[[Any, Any], None],
    after: After,
) -> Iterator[None]:
    """`before` gets a call's arguments. `activation` is the attribute that `after` comes before."""
    forward, activate = getattr(layer, method), getattr(layer, activation or "", None)
    is_due = False

    def report(output: Any) -> Any:
        nonlocal is_due
        if is_due:
            is_due = False
            after(output)
        return output

    @wraps(forward)
    def watched(*args: Any, **kwargs: Any) -> Any:
        nonlocal is_due
        # Keras also traces a call, with no values, to find shapes.
        is_due = tf.executing_eagerly()
        if is_due:
            before(args, kwargs)
        return report(forward(*args, **kwargs))

    with ExitStack() as stack:
        stack.enter_context(replaced(layer, method, watched))
        if convolve := getattr(layer, "convolution_op", None):
            # On a CPU, a grouped convolution has gradients only because Keras compiles it.
            compiled = _functions(are_eager=False)(convolve)
            stack.enter_context(replaced(layer, "convolution_op", compiled))
        if activation and activate:
            stack.enter_context(replaced(layer, activation, lambda x: activate(report(x))))
        yield
