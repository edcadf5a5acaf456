"""Kernels as cached graphs, and the edges of a user's own `tf.function`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf
from tensorflow.python.framework.ops import add_exit_callback_to_default_func_graph

from tlx_optim.kernels.base import Job, Kernel, Offer
from tlx_optim.rule import Rule

T = TypeVar("T")


class GraphKernel(Kernel):
    """Another kernel as one graph. Its numbers are an input, so it is traced only once."""

    def __init__(self, kernel: Kernel, job: Job, *, xla: bool) -> None:
        self._kernel, self._xla, self._device = kernel, xla, job.weights[0].device
        self._graph: Any = None

    def scalars(self, t: int, lr: float) -> list[float]:
        return self._kernel.scalars(t, lr)

    def adopt(self, rule: Rule) -> bool:
        return self._kernel.adopt(rule)

    def run(self, grads: Sequence[Any], scalars: Sequence[Any], global_norm: Any) -> None:
        inputs = [tf.constant(np.array(scalars, np.float64)), *grads]
        if global_norm is not None:
            inputs.append(global_norm)
        if self._graph is None:
            self._graph = self._traced(inputs, len(grads))
        with tf.device(self._device):
            # The plan has checked the inputs. Doing so again would cost more than the update.
            self._graph._call_flat(inputs, self._graph.captured_inputs)

    def _traced(self, inputs: list[Any], count: int) -> Any:
        kernel = self._kernel

        def update(scalars: Any, *tensors: Any) -> None:
            global_norm = tensors[count] if len(tensors) > count else None
            kernel.run(tensors[:count], tf.unstack(scalars), global_norm)

        function = tf.function(update, autograph=False, jit_compile=self._xla)
        return function.get_concrete_function(*map(tf.TensorSpec.from_tensor, inputs))


def in_graph(offer: Offer) -> Offer:
    return replace(
        offer,
        description=f"{offer.description}, in one graph",
        bind=lambda job: GraphKernel(offer.bind(job), job, xla=False),
    )


def eagerly(action: Callable[[], T]) -> T:
    with tf.init_scope():
        return action()


def at_trace_end(check: Callable[[], None]) -> None:
    if tf.inside_function():
        add_exit_callback_to_default_func_graph(check)


def refuse_step_in_graph() -> None:
    if tf.inside_function():
        raise RuntimeError(
            "a schedule's step() inside tf.function would run once, while the function is "
            "traced, and never again. Call it outside the function."
        )
