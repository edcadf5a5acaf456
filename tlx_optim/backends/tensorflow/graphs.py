"""Kernels as cached graphs, and the edges of a user's own `tf.function`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf
from tensorflow.python.framework.ops import add_exit_callback_to_default_func_graph

from tlx_optim.backends.base import Backend
from tlx_optim.kernels.base import Job, Kernel, Offer, ProgramKernel
from tlx_optim.kernels.code import Code
from tlx_optim.kernels.interpreter import execute
from tlx_optim.rule import Rule

T = TypeVar("T")


class GraphKernel(Kernel):
    """Another kernel as one graph. Its numbers are an input, so it is traced only once."""

    def __init__(self, kernel: Kernel, job: Job, eager_runs: int) -> None:
        self._eager_runs = eager_runs
        self._kernel, self._device = kernel, job.weights[0].device
        self._graph: Any = None

    def scalars(self, t: int, lr: float) -> list[float]:
        return self._kernel.scalars(t, lr)

    def adopt(self, rule: Rule) -> bool:
        return self._kernel.adopt(rule)

    def run(self, grads: Sequence[Any], scalars: Sequence[Any], global_norm: Any) -> None:
        inputs = [tf.constant(np.array(scalars, np.float64)), *grads]
        if self._eager_runs:
            self._eager_runs -= 1
            self._kernel.run(grads, tf.unstack(inputs[0]), global_norm)
            return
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

        function = tf.function(update, autograph=False)
        return function.get_concrete_function(*map(tf.TensorSpec.from_tensor, inputs))


class XlaKernel(ProgramKernel):
    """One XLA function for each shape, called for each weight from the graph being traced.

    One function for all the weights runs no faster, and takes XLA many seconds to compile. Terms
    that are switched off are left out, as XLA would make a further pass over memory for them.
    """

    def __init__(self, backend: Backend, job: Job) -> None:
        super().__init__(job, simplify=True)
        self._backend = backend

    def run(self, grads: Sequence[Any], scalars: Sequence[Any], global_norm: Any) -> None:
        numbers = tf.stack([*scalars, np.float64(0) if global_norm is None else global_norm])
        for inputs in zip(self.job.weights, grads, *self.job.slots):
            weight, grad, *slots = inputs
            function = _xla_function(self._backend, self.code, numbers, inputs)
            function._call_flat([numbers, weight.handle, grad, *(s.handle for s in slots)], [])


_xla_functions: dict[Any, Any] = {}


def _xla_function(backend: Backend, code: Code, numbers: Any, inputs: Sequence[Any]) -> Any:
    def update(numbers: Any, *inputs: Any) -> None:
        *scalars, global_norm = tf.unstack(numbers)
        execute(backend, code, [[each] for each in inputs], scalars, global_norm)

    key = code, tuple(inputs[0].shape), *(each.dtype for each in inputs)
    if key not in _xla_functions:
        function = tf.function(update, autograph=False, jit_compile=True)
        _xla_functions[key] = function.get_concrete_function(numbers, *inputs)
    return _xla_functions[key]


def in_graph(offer: Offer, eager_runs: int = 1) -> Offer:
    """Tracing pays only for a plan that is used again: with layer drop, most are used once."""
    return replace(
        offer,
        description=f"{offer.description}, in one graph",
        bind=lambda job: GraphKernel(offer.bind(job), job, eager_runs),
    )


def eagerly(action: Callable[[], T]) -> T:
    with tf.init_scope():
        return action()


def at_trace_end(check: Callable[[], None]) -> None:
    if tf.inside_function():
        add_exit_callback_to_default_func_graph(check)
