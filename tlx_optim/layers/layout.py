"""`Layout`: how a model's tensor is rearranged into the form that all frameworks share."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, fields, replace
from functools import lru_cache

import numpy as np

from tlx_optim.common import arguments

Sizes = tuple[int, ...]
Ranges = tuple[tuple[int, int], ...]


def _integers(name: str, values: Sequence[int] | None, at_least: int) -> Sizes | None:
    if values is None:
        return None
    if not isinstance(values, tuple | list):
        raise TypeError(f"{name} must be a tuple of integers, got {values!r}")
    if all(type(value) is int and value >= at_least for value in values):  # The quick, usual case.
        return tuple(values)
    return tuple(arguments.integer(name, value, at_least=at_least) for value in values)


@dataclass(frozen=True, repr=False)
class Layout:
    """Says that a checkpoint holds a tensor as `tensor.transpose(axes).reshape(shape)`.

    `Layout()` means "as it is", and `Layout(axes=(1, 0))` "transposed". Pass layouts to `save` and
    `load` as `layouts={"name pattern": layout}`, or to `register_layer`.

    Args:
        axes: A permutation of the tensor's axes; None keeps their order.
        shape: The shape after that, which may hold one -1; None keeps it.
        flipped: Whether to reverse each spatial axis of an (out, in, *window) kernel after that.
        channels: For a dense weight that reads flattened feature maps, how many maps there are.
            `after_flatten` sets it.
        channels_last: Whether the model flattens those maps channels last. If it does, the weight's
            inputs are put channels first.
        rows: For one part of a fused tensor, the (start, stop) ranges of the first axis that it
            takes in the end. It is for the built-in layers, and `layouts=` does not take it.
        blocks: If set, `rows` counts in blocks, of which the first axis holds this many.

    Example:
        >>> import numpy as np, tlx_optim
        >>> heads = tlx_optim.Layout(axes=(1, 2, 0), shape=(-1, 8))
        >>> heads.apply(np.zeros((8, 2, 3))).shape
        (6, 8)
    """

    axes: Sequence[int] | None = None
    shape: Sequence[int] | None = None
    _: KW_ONLY
    flipped: bool = False
    channels: int | None = None
    channels_last: bool = False
    rows: Ranges = ()
    blocks: int | None = None

    def __post_init__(self) -> None:
        axes, shape = _integers("axes", self.axes, 0), _integers("shape", self.shape, -1)
        if axes is not None and sorted(axes) != list(range(len(axes))):
            raise ValueError(f"axes must hold each of 0 to {len(axes) - 1} once, got {axes}")
        if shape is not None and shape.count(-1) > 1:
            raise ValueError(f"shape may hold only one -1, got {shape}")
        object.__setattr__(self, "axes", axes)
        object.__setattr__(self, "shape", shape)

    def __repr__(self) -> str:
        given = {x.name: getattr(self, x.name) for x in fields(self)}
        shown = {x.name: given[x.name] for x in fields(self) if given[x.name] != x.default}
        if "channels" in shown and shown.keys() <= {"channels", "channels_last"}:
            return f"Layout.after_flatten({self.channels}, channels_last={self.channels_last})"
        return f"Layout({', '.join(f'{name}={value}' for name, value in shown.items())})"

    @staticmethod
    def after_flatten(channels: int, *, channels_last: bool) -> Layout:
        """Returns the layout of a dense layer that reads flattened feature maps.

        Args:
            channels: The number of feature maps.
            channels_last: Whether this model flattens (height, width, channels), as Keras usually
                does, or (channels, height, width), as the other frameworks usually do.

        Example:
            >>> import numpy as np, tlx_optim
            >>> layout = tlx_optim.Layout.after_flatten(2, channels_last=True)
            >>> layout.apply(np.array([[0, 10, 1, 11, 2, 12]])).tolist()
            [[0, 1, 2, 10, 11, 12]]
        """
        return Layout(
            channels=arguments.integer("channels", channels, at_least=1),
            channels_last=arguments.flag("channels_last", channels_last),
        )

    def of_blocks(self, taken: Sequence[int], of: int) -> Layout:
        """Returns the layout that cuts the first axis into `of` blocks, and keeps those `taken`.

        Example:
            >>> import numpy as np, tlx_optim
            >>> tlx_optim.Layout().of_blocks((2, 0), of=3).apply(np.arange(6)).tolist()
            [4, 5, 0, 1]
        """
        return replace(self, rows=tuple((block, block + 1) for block in taken), blocks=of)

    def resolve(self, source: Sizes, name: str = "the tensor") -> Layout:
        """Returns this layout for a tensor of the shape `source`, with no None, -1 or blocks left.

        Raises:
            ValueError: If the layout does not fit that shape. The message calls the tensor `name`.

        Example:
            >>> import tlx_optim
            >>> tlx_optim.Layout(shape=(-1, 4)).resolve((2, 3, 4))
            Layout(axes=(0, 1, 2), shape=(6, 4))
        """
        if self is SAME:
            return _unchanged(tuple(source))
        axes = self.axes_for(source)
        if len(axes) != len(source):
            raise ValueError(f"axes {axes} do not fit {name!r}, of shape {source}")
        shape = self.shape_for(source)
        if math.prod(shape) != math.prod(source):
            raise ValueError(f"shape {self.shape} does not fit {name!r}, of shape {source}")
        if self.channels and shape[-1] % self.channels:
            raise ValueError(
                f"{name!r} has {shape[-1]} inputs, which {self.channels} channels cannot fill"
            )
        size = shape[0] // self.blocks if self.blocks else 1
        rows = tuple((start * size, stop * size) for start, stop in self.rows)
        return _resolved(self, axes, shape, rows)

    def axes_for(self, source: Sizes) -> Sizes:
        """Returns `axes`, or the axes of the shape `source` in their own order if that is None.

        Example:
            >>> import tlx_optim
            >>> tlx_optim.Layout().axes_for((5, 7))
            (0, 1)
        """
        return tuple(range(len(source)) if self.axes is None else self.axes)

    def shape_for(self, source: Sizes) -> Sizes:
        """Returns what a tensor of the shape `source` is reshaped to, before any rows are taken.

        Example:
            >>> import tlx_optim
            >>> tlx_optim.Layout(axes=(1, 0)).shape_for((5, 7))
            (7, 5)
        """
        if self.shape is None:
            return tuple(source[axis] for axis in self.axes_for(source))
        return filled_in(self.shape, math.prod(source)) if -1 in self.shape else tuple(self.shape)

    def apply(self, tensor: np.ndarray) -> np.ndarray:
        """Returns `tensor` rearranged. The result shares its memory where NumPy can.

        Example:
            >>> import numpy as np, tlx_optim
            >>> tlx_optim.Layout(axes=(1, 0)).apply(np.array([[1, 2]])).tolist()
            [[1], [2]]
        """
        layout = self.resolve(tensor.shape)
        result = tensor.transpose(layout.axes).reshape(layout.shape_for(tensor.shape))
        if self.flipped:
            result = np.flip(result, tuple(range(2, result.ndim)))
        if self.channels and self.channels_last:
            result = swap_inputs(result, result.shape[-1] // self.channels)
        if self.rows:
            result = np.concatenate([result[start:stop] for start, stop in layout.rows])
        return result

    def undo(self, array: np.ndarray, source: Sizes) -> np.ndarray:
        """Returns the tensor of the shape `source` that this layout turns into `array`.

        `array` must have all of its rows: `join` puts the parts of a fused tensor together.

        Example:
            >>> import numpy as np, tlx_optim
            >>> tlx_optim.Layout(axes=(1, 0), shape=(-1,)).undo(np.arange(4), (2, 2)).tolist()
            [[0, 2], [1, 3]]
        """
        if self.channels and self.channels_last:
            array = swap_inputs(array, self.channels)
        if self.flipped:
            array = np.flip(array, tuple(range(2, array.ndim)))
        axes = self.axes_for(source)
        return array.reshape([source[axis] for axis in axes]).transpose(inverse_axes(axes))


@lru_cache(maxsize=4096)
def _resolved(layout: Layout, axes: Sizes, shape: Sizes, rows: Ranges) -> Layout:
    """A model repeats a few layouts many times, and finding one is quicker than making it."""
    return replace(layout, axes=axes, shape=shape, rows=rows, blocks=None)


@lru_cache(maxsize=4096)
def _unchanged(shape: Sizes) -> Layout:
    return Layout(tuple(range(len(shape))), shape)


#: Leaves a tensor as it is.
SAME = Layout()
#: Turns an (in, out) matrix into the shared (out, in).
TRANSPOSED = Layout((1, 0))


def join(
    parts: Sequence[tuple[Layout, np.ndarray]], source: Sizes, rest: np.ndarray | None = None
) -> np.ndarray:
    """Returns the tensor of the shape `source` from which each layout takes its array.

    The layouts may differ only in their rows. Rows that none takes come from the tensor `rest`.
    """
    first, array = parts[0]
    if not first.rows:
        return first.undo(array, source)
    whole = replace(first, rows=(), blocks=None)
    joined = np.empty(whole.shape_for(source), np.result_type(*(array for _, array in parts)))
    if rest is not None:
        joined[:] = whole.apply(rest)
    for layout, array in parts:
        rows = [np.arange(start, stop) for start, stop in layout.resolve(source).rows]
        joined[np.concatenate(rows)] = array
    return whole.undo(joined, source)


def taken_shape(layout: Layout, source: Sizes) -> Sizes:
    """Returns the shape of what `layout.apply` returns for a tensor of the shape `source`."""
    shape = layout.shape_for(source)
    if not layout.rows:
        return shape
    return sum(stop - start for start, stop in layout.resolve(source).rows), *shape[1:]


def filled_in(shape: Sequence[int], size: int) -> Sizes:
    """Returns `shape` with a -1 replaced by what is left of `size` values, if they divide."""
    rest = size // max(math.prod(each for each in shape if each != -1), 1)
    return tuple(rest if each == -1 else int(each) for each in shape)


def inverse_axes(axes: Sequence[int]) -> Sizes:
    """Returns the axes of the transpose that undoes `transpose(axes)`."""
    return tuple(sorted(range(len(axes)), key=axes.__getitem__))


def swap_inputs(array: np.ndarray, outer: int) -> np.ndarray:
    """Reorders a last axis that runs over (outer, inner) to run over (inner, outer)."""
    split = array.reshape(*array.shape[:-1], outer, array.shape[-1] // outer)
    return split.swapaxes(-1, -2).reshape(array.shape)
