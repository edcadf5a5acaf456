"""How a rule sees a weight: in the checkpoint's layout, and a stack as so many weights."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from tlx_optim.common.fields import Fields


class View(NamedTuple):
    """`weight.transpose(axes).reshape(parts, *shape)`. A rule sees each part as a weight.

    Eight experts in one tensor have `stack=(8,)` and `parts=8`. If each were a fused query, key
    and value, they would have `parts=24`. A clip sees the eight, and a matrix rule all 24.
    """

    native_shape: tuple[int, ...]
    axes: tuple[int, ...]
    shape: tuple[int, ...]
    parts: int = 1
    #: Whether it is a hidden layer's matrix, and so no embedding, output layer, norm or bias.
    #: None if nothing tells.
    is_matrix: bool | None = False
    #: The sizes of the axes along which the tensor holds several weights. They come first.
    stack: tuple[int, ...] = ()

    @classmethod
    def bare(cls, native_shape: Sequence[int]) -> View:
        """The weight as it is stored. It is a matrix if it has two axes or more."""
        shape = tuple(native_shape)
        return cls(shape, tuple(range(len(shape))), shape or (1,), 1, len(shape) > 1)

    @classmethod
    def read(cls, saved: Fields) -> View:
        native, axes, shape = map(saved.sizes, ("native_shape", "axes", "shape"))
        parts = saved.integer("parts", at_least=1)
        if sorted(axes) != list(range(len(native))):
            raise saved.fault("axes", "an order of the axes of native_shape")
        if not shape or parts * math.prod(shape) != math.prod(native):
            raise saved.fault("shape", "that of one part of native_shape")
        stack = saved.sizes("stack") if "stack" in saved.value else ()
        view = cls(native, axes, shape, parts, saved.get("is_matrix", bool | None), stack)
        if view.transposed_shape[: len(stack)] != stack or 0 in stack or parts % view.members:
            raise saved.fault("stack", "the sizes of the first axes, which divide the parts")
        return view

    def as_data(self) -> dict[str, Any]:
        data = {key: list(x) if type(x) is tuple else x for key, x in self._asdict().items()}
        if not self.stack:
            del data["stack"]
        return data

    def within_stack(self, native_shape: Sequence[int], stack_axes: Sequence[int]) -> View:
        """The view of a tensor that holds this view's weight many times, along `stack_axes`."""
        native = tuple(native_shape)
        if 0 in native:  # There is nothing to update.
            return View.bare(native)._replace(is_matrix=False)
        own = [axis for axis in range(len(native)) if axis not in stack_axes]
        axes = (*stack_axes, *(own[axis] for axis in self.axes))
        sizes = tuple(native[axis] for axis in stack_axes)
        parts = math.prod(sizes) * self.parts
        return View(native, axes, self.shape, parts, self.is_matrix, sizes + self.stack)

    def stacked(self, count: int | None) -> View:
        """The view under a group's `stacked=count`, which overrides what the model says."""
        if count is None or count == len(self.stack):
            return self
        native = self.native_shape
        if count > len(native):
            raise ValueError(f"stacked={count} is more than the axes of the shape {native}")
        member = View.bare(native[count:])
        if self.is_matrix is False and not self.stack:
            member = member._replace(is_matrix=False)
        return member.within_stack(native, range(count))

    def as_stored(self) -> View:
        """The same stack, with each member whole and in its stored layout."""
        stack_axes = self.axes[: len(self.stack)]
        member = [size for axis, size in enumerate(self.native_shape) if axis not in stack_axes]
        return View.bare(member).within_stack(self.native_shape, stack_axes)

    def split(self, cuts: int) -> View:
        """Cut each member into equal parts along its first axis, unless it is cut already."""
        if cuts == 1 or self.cuts > 1:
            return self
        if self.shape[0] % cuts:
            raise ValueError(f"split={cuts} does not divide the first axis of {self.shape}")
        shape = self.shape[0] // cuts, *self.shape[1:]
        return self._replace(shape=shape, parts=self.parts * cuts)

    @property
    def members(self) -> int:
        """The number of weights in the stack; 1 if it is no stack."""
        return math.prod(self.stack)

    @property
    def cuts(self) -> int:
        """The number of parts of each member."""
        return self.parts // self.members

    @property
    def whole_shape(self) -> tuple[int, ...]:
        """The shape of one member, with its parts joined along the first axis."""
        return self.cuts * self.shape[0], *self.shape[1:]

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
        first = len(self.stack)
        is_swapped = self.axes == (*range(first), first + 1, first)
        return is_swapped and self.transposed_shape[first:] == self.whole_shape

    def slot_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """How a slot is stored that has `shape` for each part."""
        return (self.parts, *shape) if self.parts > 1 else shape
