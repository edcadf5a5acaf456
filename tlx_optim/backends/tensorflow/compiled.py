"""`tf.function` runs the optimizer's Python once, to build a graph."""

from typing import Any

import tensorflow as tf

is_tracing = tf.inside_function


def shield(function: Any) -> None:
    # AutoGraph would rewrite all that the optimizer calls, though none of it branches on a tensor.
    function.autograph_info__ = None
