"""Gradients, and the tape behind `with opt.record():`."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import tensorflow as tf

from tlx_optim.common.aliases import Gradient, Grads, Loss, Number, Tensor, Weights
from tlx_optim.interface.backend import Backend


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


class TensorFlowAutodiff(Backend):
    _recorder = Recorder()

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


def _current_graph() -> Any:
    return None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
