"""The description of one tensor, in a file or in a model, and its moves between the two."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tlx_optim.layers.description import dotted


@dataclass(frozen=True)
class Part:
    """What some or all of a tensor is to a layer: `native.transpose(axes).reshape(shape)[rows]`."""

    layer: str
    kind: str
    role: str
    axes: tuple[int, ...]
    shape: tuple[int, ...]
    #: The starts and stops of ranges along the first axis, in turn. Empty for the whole.
    rows: tuple[int, ...] = ()

    @property
    def ranges(self) -> list[slice]:
        return list(map(slice, self.rows[::2], self.rows[1::2]))

    @property
    def own_shape(self) -> tuple[int, ...]:
        size = sum(self.rows[1::2]) - sum(self.rows[::2])
        return (size, *self.shape[1:]) if self.rows else self.shape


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
    parts: tuple[Part, ...] = ()
    owner: str | None = None  # None for `layer`
    label: str | None = None  # None for the owner's name
    settings: Mapping[str, Any] = field(default_factory=dict)
    keys: tuple[str, ...] = ()  # empty for `name` alone
    made: int | None = None
    #: For a frozen weight that the file leaves out: the sums by which it is known again.
    left_out: tuple[float, ...] = ()
    flipped: bool = False
    #: The places of the parts of its dotted name that name a step of a chain of layers.
    chained: tuple[int, ...] = ()

    @property
    def is_dense_weight(self) -> bool:
        return self.kind == "dense" and self.role == "weight" and len(self.shape) == 2

    @property
    def is_optional(self) -> bool:
        """Only some frameworks count the batches that a batch norm has seen."""
        return self.role == "batches" and self.kind == "batch_norm"

    @property
    def owner_name(self) -> str:
        return self.layer if self.owner is None else self.owner

    def labelled(self, name: str) -> str:
        """The name of this tensor or of its layer, as its framework would give it."""
        if self.label is None or not f"{name}.".startswith(f"{self.owner_name}."):
            return name
        return dotted(self.label, name[len(self.owner_name) + 1 :])

    def to_stored(self, native: np.ndarray) -> np.ndarray:
        stored = self._unflipped(native.transpose(self.axes).reshape(self.shape))
        if self.channels and self.channels_last:
            return channels_to_front(stored, self.channels)
        return stored

    def to_native(self, stored: np.ndarray) -> np.ndarray:
        if self.channels and self.channels_last:
            stored = channels_to_back(stored, self.channels)
        return unarranged(self._unflipped(stored), self.axes, self.native_shape)

    def _unflipped(self, kernel: np.ndarray) -> np.ndarray:
        return np.flip(kernel, tuple(range(2, kernel.ndim))) if self.flipped else kernel


def unarranged(array: np.ndarray, axes: Sequence[int], native_shape: Sequence[int]) -> np.ndarray:
    """The inverse of `native.transpose(axes).reshape(array.shape)`."""
    permuted = array.reshape([native_shape[axis] for axis in axes])
    return permuted.transpose(sorted(range(len(axes)), key=axes.__getitem__))


def channels_to_front(weight: np.ndarray, channels: int) -> np.ndarray:
    """Reorder a dense (out, in) weight's inputs from (position, channel) to (channel, position)."""
    return swap_inputs(weight, weight.shape[-1] // channels)


def channels_to_back(weight: np.ndarray, channels: int) -> np.ndarray:
    return swap_inputs(weight, channels)


def swap_inputs(array: np.ndarray, outer: int) -> np.ndarray:
    """Reorder a last axis that runs over (outer, inner) to run over (inner, outer)."""
    split = array.reshape(*array.shape[:-1], outer, array.shape[-1] // outer)
    return split.swapaxes(-1, -2).reshape(array.shape)


def contiguous(array: np.ndarray) -> np.ndarray:
    """`np.ascontiguousarray` would turn a scalar into a vector."""
    return np.asarray(array, order="C")
