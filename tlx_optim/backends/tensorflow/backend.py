"""TensorFlow variables as weights."""

import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from operator import attrgetter
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from tlx_optim.backends.tensorflow import private, replicas
from tlx_optim.backends.tensorflow.kernels import (
    TensorFlowKernels,
    TensorFlowNorms,
    release_freed_memory,
)
from tlx_optim.backends.tensorflow.matrices import TensorFlowMatrices
from tlx_optim.backends.tensorflow.models import TensorFlowModels
from tlx_optim.common.aliases import Gradient, Grads, Loss, Number, Tensor, Weight, Weights
from tlx_optim.interface.backend import Rows, math_of, unwrap_keras
from tlx_optim.lr.base import step_guards

T = TypeVar("T")

_SHAPE_AND_DTYPE = attrgetter("shape", "dtype")

#: A trim makes the next arrays fault in new pages, so it waits until this much has been written.
_TRIM_BYTES = 12 * 2**20


class Recorder(threading.local):
    """One tape for all optimizers, so that the two halves of a GAN can share a forward pass.

    It records only inside the block, and is dropped when the next block starts.
    """

    _tape: Any = None
    _graph: Any = None
    _open = False

    @contextmanager
    def recording(self) -> Iterator[None]:
        if self._open:
            yield
            return
        self._tape, self._graph = tf.GradientTape(persistent=True), _current_graph()
        self._open = True
        try:
            with self._tape:
                yield
        finally:
            self._open = False

    def tape_for(self, loss: Any) -> Any:
        """The tape that may have recorded `loss`. None inside a graph, which needs none."""
        if self._tape is not None and self._graph is _current_graph():
            return self._tape
        if tf.executing_eagerly():
            raise RuntimeError(
                "this loss was not recorded. Compute it inside `with opt.record():`, "
                "or pass a function that computes it."
            )
        return None

    def differentiate(self, tape: Any, loss: Any, variables: Sequence[Any], seed: Any) -> list[Any]:
        if tape is None:
            return tf.gradients(loss, variables, grad_ys=seed)
        with self._tape.stop_recording() if self._open else nullcontext():
            return tape.gradient(loss, variables, output_gradients=seed)


def _current_graph() -> Any:
    return None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()


class TensorFlowBackend(TensorFlowNorms, replicas.TensorFlowReplicas):
    name = "tensorflow"
    math = math_of(tf, sum=tf.reduce_sum, max=tf.reduce_max)
    math.barrier = private.optimization_barrier
    unwrap = staticmethod(unwrap_keras)
    numpy_bfloat16 = np.dtype(tf.bfloat16.as_numpy_dtype)
    _untrimmed = 0
    _recorder = Recorder()

    def __init__(self) -> None:
        self.kernels = TensorFlowKernels(self)
        self.matrices = TensorFlowMatrices(self)
        self.models = TensorFlowModels(self)
        step_guards.append(replicas.refuse_step_in_replica)

    def version(self) -> str:
        return tf.__version__

    def is_tensor(self, value: object) -> bool:
        return isinstance(value, tf.Tensor | tf.Variable | tf.IndexedSlices)

    def dtype(self, tensor: Tensor) -> str:
        return tensor.dtype.name

    def shape(self, tensor: Tensor) -> tuple[Any, ...]:
        if not isinstance(tensor, tf.IndexedSlices):
            return tuple(tensor.shape) if tensor.shape.rank is not None else (None,)
        known = None if tensor.dense_shape is None else tf.get_static_value(tensor.dense_shape)
        return (None if known is None else int(known[0]), *tensor.values.shape[1:])

    def device(self, tensor: Tensor) -> str:
        spec = tf.DeviceSpec.from_string(tensor.device)
        name = f"{spec.device_type or 'cpu'}:{spec.device_index or 0}".lower()
        return "cpu" if name == "cpu:0" else name

    def to_numpy(self, tensor: Tensor) -> np.ndarray:
        value = tf.convert_to_tensor(tensor)
        widened = self.cast(value, "float32") if value.dtype == tf.bfloat16 else value
        return np.asarray(widened.numpy())

    def peek(self, tensor: Tensor) -> np.ndarray:
        value = tf.convert_to_tensor(tensor)
        return np.asarray(tf.bitcast(value, tf.uint16) if value.dtype == tf.bfloat16 else value)

    def from_numpy(self, array: np.ndarray, like: Tensor = None) -> Tensor:
        return tf.constant(np.asarray(array))

    def new_weight(self, array: np.ndarray, dtype: str | None = None) -> Weight:
        return tf.Variable(self.cast(self.from_numpy(array), dtype or array.dtype.name))

    def cast(self, tensor: Tensor, dtype: str) -> Tensor:
        return tensor if tensor.dtype.name == dtype else tf.cast(tensor, dtype)

    def read(self, tensor: Tensor) -> Tensor:
        return tf.convert_to_tensor(tensor)

    copy = read  # A tensor never changes.

    def assign(self, target: Tensor, value: Tensor) -> None:
        target.assign(value, read_value=False)

    def write(self, target: Tensor, array: np.ndarray) -> None:
        super().write(target, array)
        # The variable has swapped its buffer. glibc would keep the old one for the thread that made
        # it, so that a load would leave the whole state resident twice.
        self._untrimmed += np.size(array) * target.dtype.size
        if self._untrimmed >= _TRIM_BYTES:
            self._untrimmed = 0
            release_freed_memory()

    def full_like(self, weight: Weight, value: float, dtype: str) -> Tensor:
        number = tf.cast(tf.constant(value, tf.float64), dtype)
        return replicas.single_variable(lambda: tf.fill(weight.shape, number), weight)

    def round_to(self, tensor: Tensor, dtype: str) -> Tensor:
        # XLA drops a cast that is cast straight back. It cannot see through the bits.
        bits = tf.bitcast(tf.cast(tensor, dtype), tf.uint16)
        same_bits = tf.bitwise.bitwise_or(bits & 0x7FFF, bits & 0x8000)
        return tf.cast(tf.bitcast(same_bits, dtype), tf.float32)

    def is_trainable(self, tensor: Tensor) -> bool:
        return isinstance(tensor, tf.Variable) and tensor.trainable

    def weight_fault(self, tensor: Tensor) -> str | None:
        if not isinstance(tensor, tf.Variable):
            return "is a constant, not a tf.Variable"
        return replicas.weight_fault(tensor)

    def gradient_fault(self, grad: Gradient, weight: Weight) -> str | None:
        return None

    def fingerprint(self, weights: Weights, grads: Grads) -> object:
        # A variable keeps its shape, dtype and device, and stays trainable or not.
        return [
            (self.shape(g), g.dtype) if type(g) is tf.IndexedSlices else _SHAPE_AND_DTYPE(g)
            for g in grads
        ]

    def irregularity(self, weight: Weight) -> str | None:
        return replicas.MIRRORED if replicas.is_mirrored(weight) else None

    def is_sparse(self, grad: Gradient) -> bool:
        return isinstance(grad, tf.IndexedSlices)

    def sparse_rows(self, grad: Gradient) -> Rows:
        indices, places = tf.unique(grad.indices)
        return Rows(indices, tf.math.unsorted_segment_sum(grad.values, places, tf.size(indices)))

    def take_rows(self, tensor: Tensor, indices: Tensor) -> Tensor:
        return tf.gather(tensor, indices)

    def put_rows(self, target: Tensor, indices: Tensor, values: Tensor) -> None:
        for copy in replicas.copies(target):
            tf.raw_ops.ResourceScatterUpdate(resource=copy.handle, indices=indices, updates=values)

    def densify(self, grad: Gradient, weight: Weight) -> Tensor:
        return tf.math.unsorted_segment_sum(grad.values, grad.indices, weight.shape[0])

    def trace(self) -> Hashable | None:
        return None if tf.executing_eagerly() else id(tf.compat.v1.get_default_graph())

    def eagerly(self, action: Callable[[], T]) -> T:
        with tf.init_scope():
            return action()

    def at_trace_end(self, check: Callable[[], None]) -> None:
        if tf.inside_function():
            private.at_end_of_graph(check)

    def variable(self, array: np.ndarray, like: Tensor) -> Tensor:
        return replicas.single_variable(lambda: array, like)

    def recording(self) -> AbstractContextManager[object]:
        return self._recorder.recording()

    def gradients(
        self, loss: Loss, weights: Weights, scale: Number = None, totals: Grads | None = None
    ) -> tuple[Tensor, list[Gradient]]:
        variables = list(weights)
        if callable(loss):
            with tf.GradientTape(watch_accessed_variables=False) as tape:
                tape.watch(variables)
                loss = self.check_loss(loss())
        else:
            tape = self._recorder.tape_for(self.check_loss(loss))
        seed = None
        if scale is not None:
            seed = tf.ones_like(loss) * self.scalar(scale, self.dtype(loss), loss)
        grads = self._recorder.differentiate(tape, loss, variables, seed)
        return loss, self.added_to(totals, grads)

    def add_gradients(self, a: Tensor, b: Tensor) -> Gradient:
        if not (isinstance(a, tf.IndexedSlices) and isinstance(b, tf.IndexedSlices)):
            return tf.add(a, b)
        indices = tf.concat([a.indices, tf.cast(b.indices, a.indices.dtype)], 0)
        return tf.IndexedSlices(tf.concat([a.values, b.values], 0), indices, a.dense_shape)

    def unscale(self, grad: Gradient, scale: Number, dtype: str) -> Gradient:
        if not isinstance(grad, tf.IndexedSlices):
            return super().unscale(grad, scale, dtype)
        values = super().unscale(grad.values, scale, dtype)
        return tf.IndexedSlices(values, grad.indices, grad.dense_shape)
