"""How a matrix rule sees a weight: in the checkpoint's layout, whichever framework holds it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from tlx_optim.fields import Fields
from tlx_optim.model.arrangement import arrangement
from tlx_optim.model.description import ModelTensor

_WITHOUT_MATRICES = ("embedding", "batch_norm", "layer_norm", "group_norm", "rms_norm", "prelu")
_NOT_MATRICES = ("bias", "input_bias", "hidden_bias", "appended")


class View(NamedTuple):
    """`weight.transpose(axes).reshape(parts, *shape)`. A rule sees each part as a weight."""

    native_shape: tuple[int, ...]
    axes: tuple[int, ...]
    shape: tuple[int, ...]
    parts: int = 1
    #: False for embeddings, norms and biases, and for whatever has fewer than two axes.
    is_matrix: bool = False

    @classmethod
    def bare(cls, native_shape: Sequence[int]) -> View:
        """That of a weight whose layer is not known."""
        shape = tuple(native_shape)
        return cls(shape, tuple(range(len(shape))), shape or (1,), 1, len(shape) > 1)

    @classmethod
    def of(cls, item: ModelTensor, native_shape: Sequence[int]) -> View:
        anatomy = item.owner.anatomy if item.parts else None
        kind, roles = (anatomy.kind, item.parts) if anatomy else (item.kind, [item.role])
        role, native = roles[0], tuple(native_shape)
        axes, shape = arrangement(item.name, native, role.axes, role.shape)
        excluded = kind in _WITHOUT_MATRICES or (kind and role.name in _NOT_MATRICES)
        return cls(native, axes, shape or (1,), 1, len(shape) > 1 and not excluded).split(
            len(roles)
        )

    @classmethod
    def read(cls, saved: Fields) -> View:
        native, axes, shape = map(saved.sizes, ("native_shape", "axes", "shape"))
        parts = saved.integer("parts", at_least=1)
        if sorted(axes) != list(range(len(native))):
            raise saved.fault("axes", "an order of the axes of native_shape")
        if not shape or parts * math.prod(shape) != math.prod(native):
            raise saved.fault("shape", "that of one part of native_shape")
        return cls(native, axes, shape, parts, saved.get("is_matrix", bool))

    def as_data(self) -> dict[str, Any]:
        return {key: list(x) if type(x) is tuple else x for key, x in self._asdict().items()}

    def split(self, parts: int) -> View:
        """Cut along the first axis, unless it is cut already."""
        if parts == 1 or self.parts > 1:
            return self
        if self.shape[0] % parts:
            raise ValueError(f"split={parts} does not divide the first axis of {self.shape}")
        return self._replace(shape=(self.shape[0] // parts, *self.shape[1:]), parts=parts)

    @property
    def whole_shape(self) -> tuple[int, ...]:
        """That of all the parts, along the first axis."""
        return self.parts * self.shape[0], *self.shape[1:]

    @property
    def transposed_shape(self) -> tuple[int, ...]:
        return tuple(self.native_shape[axis] for axis in self.axes)

    @property
    def axes_back(self) -> tuple[int, ...]:
        return tuple(sorted(range(len(self.axes)), key=self.axes.__getitem__))

    @property
    def is_transposed(self) -> bool:
        return list(self.axes) != sorted(self.axes)

    @property
    def is_transposed_matrix(self) -> bool:
        return self.axes == (1, 0) and self.transposed_shape == self.whole_shape

    def slot_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """How a slot is stored that has `shape` for each part."""
        return (self.parts, *shape) if self.parts > 1 else shape


class WeightName(str):
    """The name of a model's weight. It carries the view through dicts and lists of groups."""

    view: View

    @classmethod
    def of(cls, name: str, view: View) -> WeightName:
        named = cls(name)
        named.view = view
        return named
