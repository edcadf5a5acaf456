"""The folds that a mapping can name. Each makes one tensor in the shape of the first it takes."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from tlx_optim.checkpoint.entry import Entry
from tlx_optim.layers.layout import Layout, Sizes
from tlx_optim.port import lora, steps
from tlx_optim.port.replay.moves import Source

#: How many of the file's tensors each fold takes; None for any number.
FOLDS: dict[str, int | None] = {
    "sum": None,
    "subtract": 2,
    "zeros": 1,
    "add_row": 2,
    "weight_norm": 2,
    "spectral_norm": 3,
}
#: The folds that have an axis.
NORMS = "weight_norm", "spectral_norm"
#: The folds that can give any values, and so have a way back.
REVERSIBLE = "sum", "subtract", "add_row", "weight_norm"


def source_step(source: Source, file: Mapping[str, Entry]) -> steps.Step:
    """Returns the step that gives the whole of a source."""
    first, *others = (lora.read_step(file[name]) for name in source.names)
    if not source.fold:
        return first
    if source.fold == "sum":
        return steps.Add((first, *others))
    if source.fold == "zeros":
        return steps.Zeros(first, steps.shape_of(first))
    if source.fold in NORMS:
        others = [steps.Rearrange(vector, Layout(shape=(-1,))) for vector in others]
    return steps.Fold(source.fold, (first, *others), source.axis)


def unfolded(
    source: Source, place: int, tensor: np.ndarray, before: np.ndarray, after: np.ndarray
) -> np.ndarray:
    """Returns a new value for one tensor of a fold, so that the fold gives `after`.

    Args:
        source: The fold, which is one of `REVERSIBLE`.
        place: Which of its tensors this is.
        tensor: The old value of that.
        before: What the fold made of the old values.
        after: What it is to make.
    """
    if np.array_equal(before, after):
        return tensor
    if source.fold != "weight_norm":  # The first term takes the whole change.
        return tensor + (after - before) if place == 0 else tensor
    if place == 0:
        return after
    others = tuple(axis for axis in range(after.ndim) if axis != source.axis)
    norms = np.sqrt(np.square(after).sum(others))
    if not norms.all():
        raise ValueError(f"some of {source.names[0]!r} would be all 0, and its weight_norm NaN")
    return np.reshape(norms, tensor.shape)


def check_shapes(fold: str, axis: int | None, shapes: Sequence[Sizes]) -> None:
    """Raises a ValueError unless the fold can take tensors of these shapes."""
    first, sizes = shapes[0], [math.prod(shape) for shape in shapes[1:]]
    if fold == "add_row":
        fits = len(first) == 2 and sizes == [first[1]]
    elif fold not in NORMS:
        fits = len(set(shapes)) == 1
    elif axis is not None and axis >= len(first):
        fits = False
    else:
        rows = 1 if axis is None else first[axis]
        fits = sizes == [rows, math.prod(first) // max(rows, 1)][: len(sizes)]
    if not fits:
        along = "" if axis is None else f" along axis {axis}"
        raise ValueError(f"{fold!r}{along} cannot fold the shapes {', '.join(map(str, shapes))}")
