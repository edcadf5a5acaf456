"""TensorFlow variables as weights."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from operator import attrgetter
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from tlx_optim.backends.base import math_of, unwrap_keras
from tlx_optim.backends.model import ModelTensor
from tlx_optim.backends.tensorflow import graphs, layers, replicas, tapes
from tlx_optim.backends.tensorflow.native import ResourceOps
from tlx_optim.kernels.base import PATHS, Case, Offer, Unavailable
from tlx_optim.kernels.interpreter import Rows
from tlx_optim.kernels.native import is_one_call
from tlx_optim.lr.base import step_guards

T = TypeVar("T")

_SHAPE_AND_DTYPE = attrgetter("shape", "dtype")


class TensorFlowBackend(replicas.Replicas):
    name = "tensorflow"
    math = math_of(tf, sum=tf.reduce_sum, max=tf.reduce_max)
    native_ops = ResourceOps

    def __init__(self) -> None:
        self._recorder = tapes.Recorder()
        self._global_norm = tf.function(self._norms_in_turn, autograph=False, reduce_retracing=True)
        step_guards.append(replicas.refuse_step_in_replica)

    def version(self) -> str:
        return tf.__version__

    def is_tensor(self, value: Any) -> bool:
        return isinstance(value, tf.Tensor | tf.Variable | tf.IndexedSlices)

    def unwrap(self, tensor: Any) -> Any:
        return unwrap_keras(tensor)

    def dtype(self, tensor: Any) -> str:
        return tensor.dtype.name

    def shape(self, tensor: Any) -> tuple[Any, ...]:
        if not isinstance(tensor, tf.IndexedSlices):
            return tuple(tensor.shape) if tensor.shape.rank is not None else (None,)
        known = None if tensor.dense_shape is None else tf.get_static_value(tensor.dense_shape)
        return (None if known is None else int(known[0]), *tensor.values.shape[1:])

    def device(self, tensor: Any) -> str:
        spec = tf.DeviceSpec.from_string(tensor.device)
        name = f"{spec.device_type or 'cpu'}:{spec.device_index or 0}".lower()
        return "cpu" if name == "cpu:0" else name

    def to_numpy(self, tensor: Any) -> np.ndarray:
        value = tf.convert_to_tensor(tensor)
        return np.asarray(
            (self.cast(value, "float32") if value.dtype == tf.bfloat16 else value).numpy()
        )

    def from_numpy(self, array: np.ndarray, like: Any = None) -> Any:
        return tf.constant(np.asarray(array))

    def new_weight(self, array: np.ndarray, dtype: str | None = None) -> Any:
        return tf.Variable(self.cast(self.from_numpy(array), dtype or array.dtype.name))

    def cast(self, tensor: Any, dtype: str) -> Any:
        return tensor if tensor.dtype.name == dtype else tf.cast(tensor, dtype)

    def read(self, tensor: Any) -> Any:
        return tf.convert_to_tensor(tensor)

    def copy(self, tensor: Any) -> Any:
        return tf.convert_to_tensor(tensor)

    def assign(self, target: Any, value: Any) -> None:
        target.assign(value, read_value=False)

    def full_like(self, weight: Any, value: float, dtype: str) -> Any:
        return replicas.single_variable(
            lambda: tf.fill(weight.shape, tf.constant(value, dtype)), weight
        )

    def round_to(self, tensor: Any, dtype: str) -> Any:
        # XLA drops a cast that is cast straight back. It cannot see through the bits.
        bits = tf.bitcast(tf.cast(tensor, dtype), tf.uint16)
        same_bits = tf.bitwise.bitwise_or(bits & 0x7FFF, bits & 0x8000)
        return tf.cast(tf.bitcast(same_bits, dtype), tf.float32)

    def is_trainable(self, tensor: Any) -> bool:
        return isinstance(tensor, tf.Variable) and tensor.trainable

    def weight_fault(self, tensor: Any) -> str | None:
        if not isinstance(tensor, tf.Variable):
            return "is a constant, not a tf.Variable"
        return replicas.weight_fault(tensor)

    def gradient_fault(self, grad: Any, weight: Any) -> str | None:
        return None

    def fingerprint(self, weights: Sequence[Any], grads: Sequence[Any]) -> Any:
        # A variable keeps its shape, dtype and device, and stays trainable or not.
        return [
            (self.shape(g), g.dtype) if type(g) is tf.IndexedSlices else _SHAPE_AND_DTYPE(g)
            for g in grads
        ]

    def is_model(self, value: Any) -> bool:
        return layers.is_model(value)

    def describe(self, model: Any) -> list[ModelTensor]:
        return layers.describe(model)

    def irregularity(self, weight: Any) -> str | None:
        return replicas.MIRRORED if replicas.is_mirrored(weight) else None

    def is_sparse(self, grad: Any) -> bool:
        return isinstance(grad, tf.IndexedSlices)

    def rows(self, grad: Any) -> Rows:
        indices, places = tf.unique(grad.indices)
        return Rows(indices, tf.math.unsorted_segment_sum(grad.values, places, tf.size(indices)))

    def take_rows(self, tensor: Any, indices: Any) -> Any:
        return tf.gather(tensor, indices)

    def put_rows(self, target: Any, indices: Any, values: Any) -> None:
        for copy in replicas.copies(target):
            tf.raw_ops.ResourceScatterUpdate(resource=copy.handle, indices=indices, updates=values)

    def densify(self, grad: Any, weight: Any) -> Any:
        return tf.math.unsorted_segment_sum(grad.values, grad.indices, weight.shape[0])

    def recording(self) -> AbstractContextManager[Any]:
        return self._recorder.recording()

    def gradients(
        self,
        loss: Any,
        weights: Sequence[Any],
        scale: Any = None,
        totals: Sequence[Any] | None = None,
    ) -> tuple[Any, list[Any]]:
        variables = list(weights)
        if callable(loss):
            with tf.GradientTape(watch_accessed_variables=False) as tape:
                tape.watch(variables)
                loss = self.check_loss(loss())
        else:
            tape = self._recorder.tape_for(self.check_loss(loss))
        seed = (
            None
            if scale is None
            else tf.ones_like(loss) * self.scalar(scale, self.dtype(loss), loss)
        )
        return loss, self.added_to(
            totals, self._recorder.differentiate(tape, loss, variables, seed)
        )

    def add_gradients(self, a: Any, b: Any) -> Any:
        if not (self.is_sparse(a) and self.is_sparse(b)):
            return tf.add(a, b)
        indices = tf.concat([a.indices, tf.cast(b.indices, a.indices.dtype)], 0)
        return tf.IndexedSlices(tf.concat([a.values, b.values], 0), indices, a.dense_shape)

    def unscale(self, grad: Any, scale: Any, dtype: str) -> Any:
        if not self.is_sparse(grad):
            return super().unscale(grad, scale, dtype)
        values = super().unscale(grad.values, scale, dtype)
        return tf.IndexedSlices(values, grad.indices, grad.dense_shape)

    def global_norm(self, tensors: Sequence[Any], order: float) -> Any:
        measure = self._global_norm if tf.executing_eagerly() else self._norms_in_turn
        return measure(list(tensors), order)

    def _norms_in_turn(self, tensors: Sequence[Any], order: float) -> Any:
        # Left to itself, a graph makes the float64 copies of all the gradients at once.
        norms: list[Any] = []
        for tensor in tensors:
            with tf.control_dependencies(norms[-1:]):
                norms.append(self.norm(tensor, order))
        return self.norm(tf.stack(norms), order)

    def preference(self, case: Case) -> Sequence[str]:
        # A native kernel that needs no pass before it is as fast as XLA's, and is not compiled.
        return ("native", "generated", "ops") if is_one_call(case.rule) else PATHS

    def generated_kernel(self, case: Case) -> Offer:
        if case.irregularity:
            raise Unavailable(case.irregularity)
        return graphs.in_graph(Offer("XLA kernels", partial(graphs.XlaKernel, self)))

    def native_kernel(self, case: Case) -> Offer:
        return graphs.in_graph(super().native_kernel(case))

    def ops_kernel(self, case: Case) -> Offer:
        offer = super().ops_kernel(case)
        # Never eagerly: a graph may round differently, and a resumed run must give the same bits.
        return offer if case.irregularity else graphs.in_graph(offer, eager_runs=0)

    def trace(self) -> Hashable | None:
        return None if tf.executing_eagerly() else id(tf.compat.v1.get_default_graph())

    def eagerly(self, action: Callable[[], T]) -> T:
        return graphs.eagerly(action)

    def at_trace_end(self, check: Callable[[], None]) -> None:
        graphs.at_trace_end(check)

    def variable(self, array: np.ndarray, like: Any) -> Any:
        return replicas.single_variable(lambda: array, like)
