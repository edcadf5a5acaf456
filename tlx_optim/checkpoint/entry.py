"""The description of one tensor, in a file or in a model, and its moves between the two."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Entry:
    """These fields are part of the file format: docs/checkpoints.md explains each."""

    name: str
    layer: str
    layer_type: str
    kind: str | None
    role: str
    buffer: bool
    dtype: str
    shape: tuple[int, ...]  # as stored
    native_shape: tuple[int, ...]  # as the model holds it
    axes: tuple[int, ...]
    declared: bool = False
    channels: int | None = None
    channels_last: bool = False

    @property
    def is_dense_weight(self) -> bool:
        return self.kind == "dense" and self.role == "weight" and len(self.shape) == 2

    @property
    def is_optional(self) -> bool:
        """Only some frameworks count the batches that a batch norm has seen."""
        return self.kind == "batch_norm" and self.role == "batches"

    def to_stored(self, native: np.ndarray) -> np.ndarray:
        stored = native.transpose(self.axes).reshape(self.shape)
        if self.channels and self.channels_last:
            return channels_to_front(stored, self.channels)
        return stored

    def to_native(self, stored: np.ndarray) -> np.ndarray:
        if self.channels and self.channels_last:
            stored = channels_to_back(stored, self.channels)
        permuted = stored.reshape([self.native_shape[axis] for axis in self.axes])
        return permuted.transpose(sorted(range(len(self.axes)), key=self.axes.__getitem__))


def channels_to_front(weight: np.ndarray, channels: int) -> np.ndarray:
    """Reorder a dense (out, in) weight's inputs from (position, channel) to (channel, position)."""
    return _swap_inputs(weight, weight.shape[1] // channels, channels)


def channels_to_back(weight: np.ndarray, channels: int) -> np.ndarray:
    return _swap_inputs(weight, channels, weight.shape[1] // channels)


def _swap_inputs(weight: np.ndarray, outer: int, inner: int) -> np.ndarray:
    return weight.reshape(len(weight), outer, inner).swapaxes(1, 2).reshape(weight.shape)


def contiguous(array: np.ndarray) -> np.ndarray:
    """`np.ascontiguousarray` would turn a scalar into a vector."""
    return np.asarray(array, order="C")
