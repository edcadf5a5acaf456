"""The steps that make one tensor from those of a file, as plain data, and the code that runs them.

A step holds the steps that it takes its input from, so the last one describes the whole way. Keras
gets the key of PyTorch's fused attention by taking a third of the rows, and then undoing the layout
of its own kernel:

    key = Rearrange(Read(in_proj_weight), Layout(rows=((8, 16),)))
    Join(((Layout(axes=(1, 2, 0), shape=(8, 8)), key),), shape=(8, 2, 4))
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from operator import mul
from typing import NamedTuple

import numpy as np

from tlx_optim.checkpoint.entry import Entry
from tlx_optim.common.copying import copy_values, in_c_order
from tlx_optim.ir.operations import nearest_bfloat16
from tlx_optim.layers.layout import Layout, Sizes, join, taken_shape
from tlx_optim.port.regions import Region

#: Returns a tensor, or one of its slots, in the layout that its model gives it.
Reader = Callable[[Entry], np.ndarray]


@dataclass(frozen=True)
class Read:
    """A tensor of the file, as the saved model held it."""

    entry: Entry


@dataclass(frozen=True)
class Rearrange:
    """Transposes and reshapes its source, or splits some rows off it."""

    source: Step
    layout: Layout


@dataclass(frozen=True)
class Join:
    """The reverse of `Rearrange`: the tensor of `shape` from which each layout takes its source."""

    parts: tuple[tuple[Layout, Step], ...]
    shape: Sizes
    #: If the parts leave rows open: the model's tensor, which keeps its own values there.
    rest: Entry | None = None


class Copy(NamedTuple):
    """Takes one region of its source to another of the result. The two have the same size."""

    source: Step
    taken: Region
    placed: Region


@dataclass(frozen=True)
class Assemble:
    """Makes a tensor of `shape` from regions of others. What no copy fills is 0.

    This stacks and unstacks, reorders rows, and cuts or pads them.
    """

    copies: tuple[Copy, ...]
    shape: Sizes


@dataclass(frozen=True)
class Shift:
    """Adds a number, as for a norm that scales by `1 + weight`. Slots stay as they are."""

    source: Step
    by: float


@dataclass(frozen=True)
class Add:
    """Folds biases into their sum. They had one gradient, so the sum takes the first's slots."""

    terms: tuple[Step, ...]


@dataclass(frozen=True)
class Zeros:
    """A second bias that adds nothing. It has the gradient of `source`, and so takes its slots."""

    source: Step
    shape: Sizes


@dataclass(frozen=True)
class MergeAdapter:
    """Folds a LoRA adapter into its weight: `source + scale * a @ b`."""

    source: Step
    a: Entry
    b: Entry
    scale: float


@dataclass(frozen=True)
class Fold:
    """Computes one tensor from several, so that a layer of another form gives the same outputs.

    No slot or gradient can follow it. `name` is one of these, with these inputs:

    - "weight_norm" (v, g): `g * v / norm(v)`
    - "spectral_norm" (weight, u, v): `weight / (u @ weight @ v)`
    - "norm" (weight): its norms as a vector, which is the `g` of a `weight_norm`
    - "subtract" (a, b): `a - b`, as for a batch norm's mean less the bias before it
    - "add_row" (table, row): adds a table of one row to each row of another
    """

    name: str
    inputs: tuple[Step, ...]
    #: For a norm: the axis of the first input that is kept. None keeps none.
    axis: int | None = None


Step = Fold | Read | Rearrange | Join | Assemble | Shift | Add | Zeros | MergeAdapter


def run(step: Step, read: Reader, own: Reader | None = None, is_state: bool = False) -> np.ndarray:
    """Returns the array that `step` makes.

    Args:
        step: The last step.
        read: Reads the file's tensors, or else one slot of each, or their gradients.
        own: Reads the model's tensors, for rows that the file does not fill.
        is_state: Whether `read` gives slots or gradients, which move with values but never add up.
    """
    if isinstance(step, Read):
        return read(step.entry)
    return _run(step, _remembering_the_last(read), own, is_state)


def _run(step: Step, read: Reader, own: Reader | None, is_state: bool) -> np.ndarray:
    if isinstance(step, Read):
        return read(step.entry)
    if is_state and isinstance(step, Shift | Add | Zeros | MergeAdapter):
        return _run(inputs_of(step)[0], read, own, is_state)
    if is_state and isinstance(step, Fold):
        raise ValueError(f"no state can follow the {step.name} fold: pass optimizer=None")
    if isinstance(step, Assemble):
        return _assembled(step, lambda source: _run(source, read, own, is_state))
    arrays = [_run(each, read, own, is_state) for each in inputs_of(step)]
    match step:
        case Rearrange(_, layout):
            return layout.apply(arrays[0])
        case Join(parts, shape, rest):
            filled = [(layout, array) for (layout, _), array in zip(parts, arrays)]
            return join(filled, shape, own(rest) if own and rest else None)
        case Shift(_, by):
            return shifted(arrays[0], by)
        case Add():
            return sum(arrays[1:], arrays[0])
        case Zeros(_, shape):
            return np.zeros(shape, arrays[0].dtype)
        case MergeAdapter(_, a, b, scale):
            return arrays[0] + scale * (read(a) @ read(b))
        case Fold():
            with np.errstate(divide="ignore", invalid="ignore"):
                return _folded(step, *(array.astype("float64") for array in arrays))


def _folded(step: Fold, first: np.ndarray, *others: np.ndarray) -> np.ndarray:
    if step.name == "subtract":
        return first - others[0].reshape(first.shape)
    if step.name == "add_row":
        return first + others[0].ravel()
    rows = first[None] if step.axis is None else np.moveaxis(first, step.axis, 0)
    matrix = rows.reshape(len(rows), -1)
    if step.name == "spectral_norm":
        return first / (others[0] @ matrix @ others[1])
    norms = np.linalg.norm(matrix, axis=1)
    if step.name == "norm":
        if not norms.all():
            name = sources_of(step)[0].name
            raise ValueError(f"some of {name!r} is all 0, which a weight_norm would turn into NaN")
        return norms
    shape = [size if axis == step.axis else 1 for axis, size in enumerate(first.shape)]
    return first * (others[0].ravel() / norms).reshape(shape)


def shifted(array: np.ndarray, by: float) -> np.ndarray:
    return array.astype(np.promote_types(array.dtype, "float32")) + by


def _assembled(step: Assemble, make: Callable[[Step], np.ndarray]) -> np.ndarray:
    """Holds one source at a time, since a stack may have hundreds."""
    if _is_a_view(step):
        (only,) = step.copies
        return only.taken.view(in_c_order(make(only.source))).reshape(step.shape)
    result, source, array = None, None, np.empty(0)
    for copy in step.copies:
        if copy.source is not source:
            source, array = copy.source, in_c_order(make(copy.source))
        if result is None:
            result = np.zeros(step.shape, array.dtype)
        result = result.astype(np.promote_types(result.dtype, array.dtype), copy=False)
        copy_values(copy.placed.view(result), copy.taken.view(array).reshape(copy.placed.shape))
    assert result is not None
    return result


def _is_a_view(step: Assemble) -> bool:
    """Returns whether other strides are all that it takes, as for a transpose."""
    placed = step.copies[0].placed
    if len(step.copies) > 1 or placed.start or placed.size != math.prod(step.shape):
        return False
    in_order = Region.whole(placed.shape)
    is_dense = all(a.stride == b.stride for a, b in zip(placed.axes, in_order.axes))
    # A reshape needs no copy if it only splits axes.
    return is_dense and {*accumulate(placed.shape, mul)} <= {*accumulate(step.shape, mul)}


def _remembering_the_last(read: Reader) -> Reader:
    """Returns a reader with which the parts of a fused tensor cost one read together."""
    last: dict[str, np.ndarray] = {}

    def remembered(entry: Entry) -> np.ndarray:
        if entry.name not in last:
            last.clear()
            last[entry.name] = read(entry)
        return last[entry.name]

    return remembered


def inputs_of(step: Step) -> Sequence[Step]:
    """Returns the steps whose results `step` takes."""
    if isinstance(step, Join):
        return [source for _, source in step.parts]
    if isinstance(step, Assemble):
        return [copy.source for copy in step.copies]
    if isinstance(step, Add):
        return step.terms
    if isinstance(step, Fold):
        return step.inputs
    return [] if isinstance(step, Read) else [step.source]


def shape_of(step: Step) -> Sizes:
    """Returns the shape of the array that `step` makes."""
    if isinstance(step, Read):
        return step.entry.model_shape
    if isinstance(step, Join | Assemble | Zeros):
        return step.shape
    shape = shape_of(inputs_of(step)[0])
    if isinstance(step, Fold) and step.name == "norm":
        return (1 if step.axis is None else shape[step.axis],)
    return taken_shape(step.layout, shape) if isinstance(step, Rearrange) else shape


def sources_of(step: Step) -> list[Entry]:
    """Returns the file's tensors that `step` starts from, less any adapters."""
    if isinstance(step, Read):
        return [step.entry]
    return [entry for each in inputs_of(step) for entry in sources_of(each)]


def does_arithmetic(step: Step) -> bool:
    """Returns whether `step` computes new values, which must then be rounded."""
    computes = isinstance(step, Shift | Add | MergeAdapter | Fold)
    return computes or any(map(does_arithmetic, inputs_of(step)))


def keeps_own_values(step: Step) -> bool:
    """Returns whether `step` leaves some of the model's tensor as it is."""
    is_partial = isinstance(step, Join) and step.rest is not None
    return is_partial or any(map(keeps_own_values, inputs_of(step)))


def by_member(step: Step, axes: Sizes) -> dict[Sizes, Step] | None:
    """Returns the step that makes each member of a stack along `axes`, by the member's index.

    Returns None unless each member is assembled from tensors that no other member needs.
    """
    if not isinstance(step, Assemble):
        return None
    copies: dict[Sizes, list[Copy]] = {}
    users: dict[str, Sizes] = {}
    for copy in step.copies:
        found = copy.placed.in_member(step.shape, axes)
        if found is None:
            return None
        index, placed = found
        if any(users.setdefault(x.name, index) != index for x in sources_of(copy.source)):
            return None
        copies.setdefault(index, []).append(copy._replace(placed=placed))
    if len(copies) < math.prod(step.shape[axis] for axis in axes):
        return None
    shape = tuple(size for axis, size in enumerate(step.shape) if axis not in axes)
    return {index: Assemble(tuple(each), shape) for index, each in copies.items()}


def only_moves(step: Step) -> bool:
    """Returns whether `step` does to values just what it does to slots."""
    moves = isinstance(step, Read | Rearrange | Join | Assemble)
    return moves and all(map(only_moves, inputs_of(step)))


def concatenated(sources: Sequence[Step]) -> Step:
    """Returns the step that puts `sources` one below the other."""
    if len(sources) == 1:
        return sources[0]
    edges = list(accumulate((shape_of(source)[0] for source in sources), initial=0))
    layouts = [Layout(rows=(rows,)) for rows in pairwise(edges)]
    return Join(tuple(zip(layouts, sources)), (edges[-1], *shape_of(sources[0])[1:]))


def retyped(value: np.ndarray, saved: Entry, wanted: Entry) -> np.ndarray:
    """Returns the value of `saved`, rounded to the dtype of `wanted`. Overflow is a ValueError."""
    if "float" not in wanted.dtype and value.dtype.kind in "biu":
        result = value.astype(wanted.dtype)
        fits = np.array_equal(result, value)
    elif "float" in wanted.dtype and value.dtype.kind == "f":
        result = _rounded(value, wanted.dtype)
        fits = not np.any(np.isinf(result) & np.isfinite(value))
    else:
        raise ValueError(
            f"{saved.name!r} is {saved.dtype!r} in the file, but the model's {wanted.name!r} is "
            f"{wanted.dtype!r}"
        )
    if not fits:
        raise ValueError(
            f"{saved.name!r} holds values that do not fit the model's {wanted.name!r}, which is "
            f"{wanted.dtype}"
        )
    return result


def _rounded(value: np.ndarray, dtype: str) -> np.ndarray:
    with np.errstate(over="ignore"):
        if dtype != "bfloat16":
            return np.asarray(value, dtype)
        # NumPy has no bfloat16, which is the upper half of a float32.
        bits = np.asarray(value, np.float32).view(np.uint32)
        nearest = np.asarray(nearest_bfloat16(bits) << 16, np.uint32)
    return np.where(np.isnan(value), np.float32("nan"), nearest.view(np.float32))
