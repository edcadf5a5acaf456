"""How a rule sees a weight: in the checkpoint's layout, and a stack as so many weights."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from tlx_optim.common.fields import Fields
from tlx_optim.layers.layout import SAME, Layout, Sizes


class View(NamedTuple):
    """Presents a tensor to a rule as `parts` weights, each of which has `shape`.

    Eight experts in one tensor have `stack=(8,)` and 8 parts. If each were a fused query, key and
    value, they would have 24. A clip sees the eight, and a matrix rule all 24.
    """

    #: The shape that the model gives the tensor. Stored states call this "native_shape".
    model_shape: Sizes
    #: Turns the tensor into an array of the shape `(parts, *shape)`.
    layout: Layout
    #: Whether it is a hidden layer's matrix, and so no embedding, output layer, norm or bias.
    #: None if nothing tells.
    is_matrix: bool | None = False
    #: The sizes of the axes along which the tensor holds several weights. They come first.
    stack: Sizes = ()

    @staticmethod
    def bare(model_shape: Sequence[int]) -> View:
        """Returns the view of a weight as it is held. It is a matrix if it has several axes."""
        return View.whole(tuple(model_shape), SAME)

    @staticmethod
    @lru_cache(maxsize=4096)
    def whole(model_shape: Sizes, layout: Layout) -> View:
        """Returns the view of one weight in `layout`. It is a matrix if that has several axes."""
        shape = layout.shape_for(model_shape) or (1,)
        return View(model_shape, Layout(layout.axes_for(model_shape), (1, *shape)), len(shape) > 1)

    @staticmethod
    def read(saved: Fields) -> View:
        """Returns the view that `as_data` described. Any fault in the data is a ValueError."""
        model_shape, axes, shape = map(saved.sizes, ("native_shape", "axes", "shape"))
        parts = saved.integer("parts", at_least=1)
        if sorted(axes) != list(range(len(model_shape))):
            raise saved.fault("axes", "an order of the axes of native_shape")
        if not shape or parts * math.prod(shape) != math.prod(model_shape):
            raise saved.fault("shape", "that of one part of native_shape")
        stack = saved.sizes("stack") if "stack" in saved.value else ()
        is_matrix = saved.get("is_matrix", bool | None)
        view = View(model_shape, Layout(axes, (parts, *shape)), is_matrix, stack)
        if view.transposed_shape[: len(stack)] != stack or 0 in stack or parts % view.members:
            raise saved.fault("stack", "the sizes of the first axes, which divide the parts")
        return view

    def as_data(self) -> dict[str, object]:
        """Returns the view as the plain data that a `state_dict()` holds."""
        sizes = {"native_shape": self.model_shape, "axes": self.axes, "shape": self.shape}
        data: dict[str, object] = {key: list(each) for key, each in sizes.items()}
        data |= {"parts": self.parts, "is_matrix": self.is_matrix}
        return data | {"stack": list(self.stack)} if self.stack else data

    def in_parts(self, parts: int, shape: Sizes) -> View:
        """Returns the view that cuts the same order of values into `parts` weights of `shape`."""
        return self._replace(layout=Layout(self.axes, (parts, *shape)))

    def within_stack(self, model_shape: Sequence[int], stack_axes: Sequence[int]) -> View:
        """Returns the view of a tensor that holds this weight many times, along `stack_axes`."""
        whole = tuple(model_shape)
        if 0 in whole:  # There is nothing to update.
            return View.bare(whole)._replace(is_matrix=False)
        own = [axis for axis in range(len(whole)) if axis not in stack_axes]
        axes = (*stack_axes, *(own[axis] for axis in self.axes))
        sizes = tuple(whole[axis] for axis in stack_axes)
        layout = Layout(axes, (math.prod(sizes) * self.parts, *self.shape))
        return View(whole, layout, self.is_matrix, sizes + self.stack)

    def stacked(self, count: int | None) -> View:
        """Returns the view under a group's `stacked=count`, which overrides what the model says."""
        if count is None or count == len(self.stack):
            return self
        whole = self.model_shape
        if count > len(whole):
            raise ValueError(f"stacked={count} is more than the axes of the shape {whole}")
        member = View.bare(whole[count:])
        if self.is_matrix is False and not self.stack:
            member = member._replace(is_matrix=False)
        return member.within_stack(whole, range(count))

    def as_stored(self) -> View:
        """Returns the view of the same stack, with each member whole and as the model holds it."""
        stack_axes = self.axes[: len(self.stack)]
        member = [size for axis, size in enumerate(self.model_shape) if axis not in stack_axes]
        return View.bare(member).within_stack(self.model_shape, stack_axes)

    def split(self, cuts: int) -> View:
        """Cuts each member into equal parts along its first axis, unless it is cut already."""
        if cuts == 1 or self.cuts > 1:
            return self
        if self.shape[0] % cuts:
            raise ValueError(f"split={cuts} does not divide the first axis of {self.shape}")
        return self.in_parts(self.parts * cuts, (self.shape[0] // cuts, *self.shape[1:]))

    @property
    def axes(self) -> Sizes:
        """The order in which the rule sees the tensor's axes."""
        return self.layout.axes_for(self.model_shape)

    @property
    def parts(self) -> int:
        """The number of weights that a matrix rule sees."""
        return self.layout.shape_for(self.model_shape)[0]

    @property
    def shape(self) -> Sizes:
        """The shape of each of them."""
        return self.layout.shape_for(self.model_shape)[1:]

    @property
    def members(self) -> int:
        """The number of weights in the stack; 1 if it is no stack."""
        return math.prod(self.stack)

    @property
    def cuts(self) -> int:
        """The number of parts of each member."""
        return self.parts // self.members

    @property
    def whole_shape(self) -> Sizes:
        """The shape of one member, with its parts joined along the first axis."""
        return self.cuts * self.shape[0], *self.shape[1:]

    @property
    def transposed_shape(self) -> Sizes:
        """The tensor's shape after the transpose, and before the reshape."""
        return tuple(self.model_shape[axis] for axis in self.axes)

    @property
    def is_transposed(self) -> bool:
        return list(self.axes) != sorted(self.axes)

    @property
    def is_transposed_matrix(self) -> bool:
        """Whether each member is a matrix that the model holds the other way round."""
        first = len(self.stack)
        is_swapped = self.axes == (*range(first), first + 1, first)
        return is_swapped and self.transposed_shape[first:] == self.whole_shape

    def slot_shape(self, shape: Sizes) -> Sizes:
        """Returns the stored shape of a slot that has `shape` for each part."""
        return (self.parts, *shape) if self.parts > 1 else shape
