"""Measures how far apart two activations are, in whatever order each model has their axes."""

import math
from collections.abc import Iterator
from itertools import islice, permutations
from typing import NamedTuple

import numpy as np

from tlx_optim.layers.layout import swap_inputs

_GROWTH = 10
_EXTREMES = 16
_MOST_ORDERS = 24
#: A repeated value this low fills a mask. As the largest value, it would hide every error.
_MASKED = -1e4


class Gap(NamedTuple):
    """The largest and the mean difference of two arrays, as shares of the largest value."""

    largest: float
    mean: float
    #: False if the shapes differ so much that the two may not be meant to agree at all.
    is_conclusive: bool = True
    #: True if they have the same shape, but agree only with its axes in another order.
    is_transposed: bool = False


class Tolerance(NamedTuple):
    """Rounding errors grow little by little along a model, while a mistake shows as a jump."""

    least: float
    most: float

    def after(self, error: float) -> float:
        """Returns the error that a layer may have, given the largest error of those before it."""
        return min(max(self.least, _GROWTH * error), self.most)


DEFAULT_TOLERANCE = Tolerance(2e-5, 1e-4)


def gap(expected: np.ndarray, found: np.ndarray, tolerance: float) -> Gap:
    """Returns the least gap between two arrays, over the orders of axes that fit."""
    best = Gap(math.inf, math.inf, is_conclusive=False)
    for place, (a, b, is_conclusive) in enumerate(_alignments(expected, found)):
        each = Gap(*_distance(a, b), is_conclusive)
        if each.largest <= tolerance:
            return each._replace(
                is_conclusive=True, is_transposed=place > 0 and expected.shape == found.shape
            )
        best = min(best, each, key=lambda x: (not x.is_conclusive, x.largest))
    return best


def profile(array: np.ndarray) -> np.ndarray:
    """Returns the norm and the extreme values, which neither order nor zero padding changes."""
    values = np.sort(np.append(array[_is_unmasked(array)], np.zeros(_EXTREMES, array.dtype)))
    norm = math.sqrt(np.square(values, dtype="float64").sum())
    return np.array([norm, *values[:_EXTREMES], *values[-_EXTREMES:]])


def profile_gaps(expected: np.ndarray, found: np.ndarray) -> np.ndarray:
    """Returns the gap from the profile `found` to another, or to each of a stack of them."""
    errors, sizes = np.abs(expected - found), np.maximum(np.abs(expected), np.abs(found)) + 1e-300
    return np.maximum(
        errors[..., 0] / sizes[..., 0], errors[..., 1:].max(-1) / sizes[..., 1:].max(-1)
    )


def relation(expected: np.ndarray, found: np.ndarray, tolerance: float) -> str:
    """Returns what accounts for the whole difference of two arrays, as "is ...", or else ""."""
    ours, theirs = profile(found), profile(expected)
    if not (ours[0] and theirs[0]):
        return ""
    ratio = ours[0] / theirs[0]
    if gap(expected, found / ratio, tolerance).largest <= tolerance:
        return f"is {ratio:.6g} times the file's"
    if expected.size == found.size and profile_gaps(theirs, ours) <= tolerance:
        return "has the file's values in another order"
    return ""


def half_precision(array: np.ndarray) -> str | None:
    """Returns the 16-bit dtype that holds all of an array's values, unless they are too simple."""
    if np.unique(array).size < 8 or np.array_equal(array, np.round(array)):
        return None
    with np.errstate(over="ignore"):
        values = array.astype("float32")
        if not (values.view("uint32") & 0xFFFF).any():
            return "bfloat16"
        return "float16" if np.array_equal(values.astype("float16"), values) else None


def columns(array: np.ndarray, width: int, taken: np.ndarray) -> np.ndarray | None:
    """Returns some of a layer's `width` outputs, or None unless those are the last axes."""
    for axis in range(array.ndim):
        if math.prod(array.shape[axis:]) == width:
            return array.reshape(*array.shape[:axis], width)[..., taken]
    return None


def flatten_order(expected: np.ndarray, found: np.ndarray, tolerance: float) -> int | None:
    """Returns the `outer` with which `swap_inputs` turns `expected` into `found`, if one does."""
    if not expected.ndim or expected.shape != found.shape:
        return None
    size = expected.shape[-1]
    plain = _distance(expected, found)[0]
    if plain <= tolerance:
        return None
    outers = [outer for outer in range(2, size // 2 + 1) if size % outer == 0]
    gaps = {outer: _distance(swap_inputs(expected, outer), found)[0] for outer in outers}
    best = min(gaps, key=gaps.__getitem__, default=None)
    return best if best and gaps[best] < plain / 4 else None


def _alignments(a: np.ndarray, b: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray, bool]]:
    """Yields each way to lay `a` beside `b`, and whether a difference in it is conclusive."""
    x, y = a.squeeze(), b.squeeze()
    if sorted(x.shape) == sorted(y.shape) and x.ndim <= 6:
        turned = (y.transpose(axes) for axes in permutations(range(y.ndim)))
        fitting = (each for each in turned if each.shape == x.shape)
        yield from ((x, each, True) for each in islice(fitting, _MOST_ORDERS))
    if x.shape != y.shape and x.size == y.size:
        yield x, y.reshape(x.shape), False
    elif x.size != y.size and all(
        m == n or 1 in (m, n) for m, n in zip(a.shape[::-1], b.shape[::-1])
    ):
        yield a, b, False  # Such as positions that one model repeats for each of the batch.


def _is_unmasked(array: np.ndarray) -> np.ndarray:
    is_finite = np.isfinite(array)
    lowest = array.min(initial=0, where=is_finite)
    is_mask = float(lowest) <= _MASKED and np.count_nonzero(array == lowest) > 1
    return is_finite & (array != lowest) if is_mask else is_finite


def _distance(a: np.ndarray, b: np.ndarray) -> tuple[float, float]:
    with np.errstate(invalid="ignore", over="ignore"):
        errors = np.where(a == b, 0, np.abs(a - b))  # Equal infinities, as of masks, agree.
    largest = float(errors.max(initial=0))
    if not largest:
        return 0.0, 0.0
    scale = float(np.abs(a).max(initial=0, where=_is_unmasked(a))) or largest
    if not math.isfinite(largest):
        return math.inf, math.inf
    return largest / scale, float(errors.mean()) / scale
