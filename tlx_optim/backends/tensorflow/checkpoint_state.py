"""The state of a Keras optimizer of ours, for `tf.train.Checkpoint`."""

import io
from typing import Any

import numpy as np
import tensorflow as tf


class CheckpointState(tf.train.experimental.PythonState):
    """Without it, a checkpoint would find only Keras's own variables."""

    def __init__(self, front: Any) -> None:
        self._save, self._load = front.save_own_variables, front.load_own_variables

    def serialize(self) -> bytes:
        arrays: dict[str, Any] = {}
        self._save(arrays)
        np.savez(file := io.BytesIO(), **arrays)
        return file.getvalue()

    def deserialize(self, string_value: bytes) -> None:
        self._load(np.load(io.BytesIO(string_value)))
