"""The tape behind `with opt.record():`."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import tensorflow as tf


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
