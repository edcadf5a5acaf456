"""`Move`: the one form to which every step that only moves values is reduced.

A tensor is described by the moves that fill it. They are worked out from strides, so no value is
read. Two lists of moves compose into one, and swapping the two ends of each move undoes them.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tlx_optim.common.text import listed
from tlx_optim.layers.layout import Layout, Sizes
from tlx_optim.port import steps
from tlx_optim.port.regions import Axis, Region
from tlx_optim.port.steps import Step

#: A subscript of a tensor. None takes the whole axis, as ":" does.
Subscript = tuple[int | None, ...]


class Source(NamedTuple):
    """What a move takes its values from: one tensor, or what `fold` computes from several."""

    names: tuple[str, ...]
    fold: str = ""
    #: For a fold of a norm: the axis of the first tensor that the norm keeps.
    axis: int | None = None


class Run(NamedTuple):
    """One axis of a move, with its stride in the source and its stride in the result."""

    size: int
    taken: int
    placed: int
    name: str = ""


class Move(NamedTuple):
    """Copies a region that starts at `taken` in its source to one that starts at `placed`."""

    source: Source
    taken: int
    placed: int
    #: In the order of the result, in which each runs forwards. None has the size 1.
    runs: tuple[Run, ...]
    add: float = 0

    @staticmethod
    def of(source: Source, taken: int, placed: int, runs: Iterable[Run], add: float = 0) -> "Move":
        """Returns the move with these runs, which may come in any order and direction."""
        forwards = []
        for run in runs:
            if run.size > 1 and run.placed < 0:
                taken += (run.size - 1) * run.taken
                placed += (run.size - 1) * run.placed
                forwards.append(run._replace(taken=-run.taken, placed=-run.placed))
            elif run.size > 1:
                forwards.append(run)
        return Move(source, taken, placed, tuple(sorted(forwards, key=lambda x: -x.placed)), add)

    @property
    def size(self) -> int:
        return math.prod(run.size for run in self.runs)

    @property
    def regions(self) -> tuple[Region, Region]:
        """The region that it takes, and the one that it fills."""
        taken = tuple(Axis(run.size, run.taken) for run in self.runs)
        placed = tuple(Axis(run.size, run.placed) for run in self.runs)
        return Region(self.taken, taken), Region(self.placed, placed)

    def undone(self, result: Source) -> "Move":
        """Returns the move that takes the values back from `result`."""
        return Move.of(result, self.placed, self.taken, map(_swapped, self.runs), -self.add)


#: Stands for the result of an inner step, until `composed` puts the real sources in its place.
INNER = Source(())


def whole(source: Source, shape: Sizes) -> list[Move]:
    """Returns the moves that leave a tensor as it is."""
    size = math.prod(shape)
    return [Move.of(source, 0, 0, [Run(size, 1, 1)])] if size else []


def member(shape: Sizes, subscript: Subscript) -> Region:
    """Returns the region that a subscript selects."""
    fixed = {axis: place for axis, place in enumerate(subscript) if place is not None}
    return Region.member(shape, list(fixed), list(fixed.values()))


def as_index(subscript: Subscript) -> tuple[int | slice, ...]:
    return tuple(slice(None) if place is None else place for place in subscript)


def along_axes(move: Move, source: Sizes, result: Sizes) -> list[Move]:
    """Cuts a move into those whose runs each lie along one axis of the source and of the result."""
    first, last = (of_regions(move.source, *[Region.whole(x)] * 2) for x in (source, result))
    return composed(last, composed([move], first))


def in_member(move: Move, shape: Sizes, subscript: Subscript) -> Move:
    """Counts within one member of the result, for a move that fills it and is `along_axes`."""
    whole, region = Region.whole(shape), member(shape, subscript)
    axes = [axis for axis in range(len(shape)) if axis >= len(subscript) or subscript[axis] is None]
    strides = dict(zip(axes, (axis.stride for axis in Region.whole(region.shape).axes)))

    def within(offset: int) -> int:
        return sum(offset // whole.axes[x].stride % shape[x] * strides[x] for x in axes)

    runs = tuple(run._replace(placed=within(run.placed)) for run in move.runs)
    return move._replace(placed=within(move.placed), runs=runs)


def axis_of(run: Run, shape: Sizes) -> int:
    """Returns along which axis of a tensor a run fills it, if the run stays within one."""
    axes = enumerate(Region.whole(shape).axes)
    return next(index for index, axis in axes if axis.size > 1 and axis.stride <= run.placed)


def of_regions(source: Source, taken: Region, placed: Region) -> list[Move]:
    """Returns the moves that copy one region to another of its size, value by value."""
    if taken.shape == placed.shape:
        runs = (
            Run(a.size, a.stride, b.stride, a.name or b.name) for a, b in zip(taken[1], placed[1])
        )
        return [Move.of(source, taken.start, placed.start, runs)] if taken.size else []
    [into] = of_regions(source, taken, Region.whole(taken.shape))
    [out_of] = of_regions(INNER, Region.whole(placed.shape), placed)
    return composed([_flat(out_of, keeps_names=True)], [_flat(into, keeps_names=True)])


def moves_of(step: Step) -> list[Move]:
    """Returns the moves that make what `step` makes. It is a ValueError if there are none."""
    match step:
        case steps.Read(entry):
            return whole(Source((entry.name,)), entry.model_shape)
        case steps.MergeAdapter():  # A replay merges a file's adapters before it reads the weights.
            return moves_of(step.source)
        case steps.Rearrange(source, layout):
            return composed(of_layout(layout, steps.shape_of(source)), moves_of(source))
        case steps.Join(parts, shape):
            undone = [([x.undone(INNER) for x in of_layout(a, shape)], b) for a, b in parts]
            return [move for outer, part in undone for move in composed(outer, moves_of(part))]
        case steps.Assemble(copies):
            by_source: dict[int, tuple[Step, list[Move]]] = {}
            for source, taken, placed in copies:
                outer = by_source.setdefault(id(source), (source, []))[1]
                outer += of_regions(INNER, taken, placed)
            return [
                x for each, outer in by_source.values() for x in composed(outer, moves_of(each))
            ]
        case steps.Shift(source, by):
            moves = moves_of(source)
            if sum(move.size for move in moves) == math.prod(steps.shape_of(source)):
                return [move._replace(add=move.add + by) for move in moves]
        case steps.Zeros(source):
            return [x._replace(source=Source(x.source.names, "zeros")) for x in moves_of(source)]
        case steps.Add(terms) | steps.Fold("subtract", terms):
            each_term = [simplified(moves_of(term)) for term in terms]
            if len({tuple(move._replace(source=INNER) for move in x) for x in each_term}) == 1:
                fold = "sum" if isinstance(step, steps.Add) else "subtract"
                return [_folded(moves, fold) for moves in zip(*each_term)]
        case steps.Fold(name, (steps.Rearrange(steps.Read(entry), layout), *_), axis):
            # A mapping folds the file's tensors as they are, and moves the result.
            order = layout.axes_for(entry.model_shape)
            others = [x for place, x in enumerate(order) if place != axis]
            is_transposed = steps.shape_of(step) == tuple(entry.model_shape[x] for x in order)
            if name != "norm" and is_transposed and others == sorted(others) and not layout.flipped:
                names = tuple(x.name for x in steps.sources_of(step))
                folded = Source(names, name, None if axis is None else order[axis])
                return [move._replace(source=folded) for move in moves_of(step.inputs[0])]
    what = listed(list(dict.fromkeys(entry.name for entry in steps.sources_of(step))))
    if isinstance(step, steps.Fold):
        raise ValueError(f"a mapping has no fold that computes the model's form of {what}")
    raise ValueError(f"no pattern can say what is made of {what}")


def _folded(moves: Sequence[Move], fold: str) -> Move:
    names = tuple(name for move in moves for name in move.source.names)
    return moves[0]._replace(source=Source(names, fold))


def of_layout(layout: Layout, shape: Sizes) -> list[Move]:
    """Returns the moves of `layout.apply`, from the source `INNER`."""
    if 0 in shape:
        return []
    layout, axes = layout.resolve(shape), Region.whole(shape).axes
    result = layout.shape_for(shape)
    stages = [[Region(0, tuple(axes[axis] for axis in layout.axes_for(shape)))]]
    axes = Region.whole(result).axes
    if layout.flipped:
        start = sum((axis.size - 1) * axis.stride for axis in axes[2:])
        stages.append([Region(start, (*axes[:2], *(Axis(x.size, -x.stride) for x in axes[2:])))])
    if layout.channels and layout.channels_last:
        inputs = Axis(layout.channels, 1), Axis(result[-1] // layout.channels, layout.channels)
        stages.append([Region(0, (*axes[:-1], *inputs))])
    if layout.rows:
        rows = (Region(start, (Axis(stop - start, 1),)) for start, stop in layout.rows)
        stages.append([region.of_rows(result[1:]) for region in rows])
    moves = whole(INNER, shape)
    for regions in stages:
        outer, start = [], 0
        for region in regions:
            outer += of_regions(INNER, region, Region.whole(region.shape)._replace(start=start))
            start += region.size
        moves = composed(list(map(_flat, outer)), moves)
    return moves


def step_of(moves: Sequence[Move], shape: Sizes, read: Callable[[Source], Step]) -> Step:
    """Returns the step that makes a tensor of `shape`. `read` gives the step of a source."""
    inputs = {(move.source, move.add): read(move.source) for move in moves}
    inputs = {key: steps.Shift(step, key[1]) if key[1] else step for key, step in inputs.items()}
    first = next(iter(inputs.values()))
    is_as_it_is = [_flat(x)._replace(source=INNER, add=0) for x in moves] == whole(INNER, shape)
    if is_as_it_is and steps.shape_of(first) == shape:
        return first
    copies = (steps.Copy(inputs[move.source, move.add], *move.regions) for move in moves)
    return steps.Assemble(tuple(copies), shape)


def composed(outer: Sequence[Move], inner: Sequence[Move]) -> list[Move]:
    """Returns the moves that do `inner` and then `outer`, which takes from what `inner` made."""
    starts = np.array([move.placed for move in inner])
    stops = starts + [_span(move.runs) for move in inner]
    result = []
    for move in outer:
        back = move.undone(INNER)
        is_near = (starts < back.placed + _span(back.runs)) & (stops > back.placed)
        for first in (inner[index] for index in np.flatnonzero(is_near).tolist()):
            for taken, placed, runs in _overlaps(first.runs, back.runs, back.placed - first.placed):
                ends = first.taken + taken, back.taken + placed
                result.append(Move.of(first.source, *ends, runs, first.add + move.add))
    return result


def _overlaps(
    a: tuple[Run, ...], b: tuple[Run, ...], gap: int
) -> Iterator[tuple[int, int, tuple[Run, ...]]]:
    """Yields the regions that two moves both fill, if `b` starts `gap` values after `a`.

    Each comes as a move from the source of `a` to the source of `b`: two starts, and the runs.
    """
    if gap >= _span(a) or -gap >= _span(b):
        return
    if not a and not b:
        yield 0, 0, ()
        return
    if not a or (b and b[0].placed > a[0].placed):
        for in_b, in_a, runs in _overlaps(b, a, -gap):
            yield in_a, in_b, tuple(map(_swapped, runs))
        return
    outer, inner = a[0], a[1:]
    for start, taken, (blocks, *rest) in _in_blocks(b, gap, a):
        # The block `j` of `b` meets the block `j + ahead` of `a`.
        least = max((start - _span(inner)) // outer.placed + 1, 1 - blocks.size)
        most = min((start + _span(rest) - 1) // outer.placed, outer.size - 1)
        for ahead in range(least, most + 1):
            first = max(0, -ahead)
            count = min(blocks.size, outer.size - ahead) - first
            name = (outer.name if count == outer.size else "") or blocks.name
            run = Run(count, outer.taken, blocks.taken, name)
            for in_a, in_b, runs in _overlaps(inner, tuple(rest), start - ahead * outer.placed):
                in_a += (first + ahead) * outer.taken
                yield in_a, in_b + taken + first * blocks.taken, (run, *runs)


def _in_blocks(
    b: tuple[Run, ...], gap: int, a: tuple[Run, ...]
) -> Iterator[tuple[int, int, tuple[Run, ...]]]:
    """Cuts `b` into pieces whose first run has the stride of that of `a`.

    Each comes with its start from that of `a`, and with its start in its own source.
    """
    stride, single = a[0].placed, Run(1, 0, a[0].placed)
    if not b or stride % b[0].placed:
        yield gap, 0, (single, *b)
        return
    run, length = b[0], stride // b[0].placed
    if length == 1:
        yield gap, 0, b
        return
    # Where `b` reaches past an end of `a`, that end may move. This avoids cutting a run of `a`.
    skipped, size = 0, run.size
    if gap < 0 and -gap % stride + _span(a[1:]) > stride:
        skipped = -gap // run.placed
    if gap + size * run.placed >= _span(a):
        size += (skipped - size) % length
    count, left = divmod(size - skipped, length)
    if count:
        blocks = Run(count, length * run.taken, stride)
        within = Run(length, run.taken, run.placed, run.name if length == run.size else "")
        yield gap + skipped * run.placed, skipped * run.taken, (blocks, within, *b[1:])
    if left:
        done = size - left
        last = [Run(left, run.taken, run.placed, "" if done else run.name)] if left > 1 else []
        yield gap + done * run.placed, done * run.taken, (single, *last, *b[1:])


def simplified(moves: Iterable[Move]) -> list[Move]:
    """Returns as few moves as it finds, each with as few runs as can be, in the result's order.

    Runs lose their names. Moves that had named runs stay apart, since a pattern names each.
    """
    result: list[tuple[Move, bool]] = []
    for move in sorted(moves, key=lambda x: x.placed):
        result.append((_flat(move), any(run.name for run in move.runs)))
        while len(result) > 1 and not (result[-2][1] or result[-1][1]):
            joined = _joined(result[-2][0], result[-1][0])
            if joined is None:
                break
            result[-2:] = [(joined, False)]
    return [move for move, _ in result]


def _joined(a: Move, b: Move) -> Move | None:
    """Returns the one move that does both, if `b` goes on where one run of `a` ends."""
    if (a.source, a.add) != (b.source, b.add):
        return None
    for strides in dict.fromkeys((run.taken, run.placed) for run in (*a.runs, *b.runs)):
        sizes = [{(run.taken, run.placed): run.size for run in x.runs} for x in (a, b)]
        first, second = (each.pop(strides, 1) for each in sizes)
        end = a.taken + first * strides[0], a.placed + first * strides[1]
        if sizes[0] == sizes[1] and end == (b.taken, b.placed):
            runs = [Run(size, *key) for key, size in (sizes[0] | {strides: first + second}).items()]
            move = Move.of(a.source, a.taken, a.placed, runs, a.add)
            if _is_nested(move) and _is_nested(move.undone(INNER)):
                return _flat(move)
    return None


def _is_nested(move: Move) -> bool:
    return all(a.placed >= b.size * b.placed for a, b in pairwise(move.runs))


def _flat(move: Move, keeps_names: bool = False) -> Move:
    """Returns the move with one run for any two of which the inner one fills the outer's step."""
    runs: list[Run] = []
    for run in move.runs:
        run = run if keeps_names else run._replace(name="")
        is_plain = runs and not (run.name or runs[-1].name)
        if is_plain and runs[-1][1:3] == (run.size * run.taken, run.size * run.placed):
            run = run._replace(size=runs.pop().size * run.size)
        runs.append(run)
    return move._replace(runs=tuple(runs))


def _span(runs: Iterable[Run]) -> int:
    """Returns the distance from the first value that the runs fill to just past the last."""
    return sum((run.size - 1) * run.placed for run in runs) + 1


def _swapped(run: Run) -> Run:
    return run._replace(taken=run.placed, placed=run.taken)
