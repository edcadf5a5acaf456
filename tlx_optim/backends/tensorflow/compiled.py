"""`tf.function` runs the optimizer's Python once, to build a graph."""

from typing import Any

from tensorflow import executing_eagerly, inside_function


def is_tracing() -> bool:
    """False inside `tf.init_scope`, where users put what is meant to happen only once."""
    return inside_function() and not executing_eagerly()


def hide(function: Any) -> None:
    # AutoGraph would rewrite all that the optimizer calls, though none of it branches on a tensor.
    function.autograph_info__ = None
