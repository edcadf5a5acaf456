"""The patterns of a mapping: reading them, solving their sizes, and the moves that they stand for.

The notation is that of einops, with commas between tensors and "+" between the parts of an axis:

    (q + k + v) e -> e q, e k, e v

Choosing one term of each sum gives a box of a tensor. A box on the left goes to each box on the
right that has the same axes. One that has no partner is cut off on the left, or zeros on the right.
"""

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import product
from typing import NamedTuple

from tlx_optim.common.text import listed
from tlx_optim.layers.layout import Sizes
from tlx_optim.port.regions import Region
from tlx_optim.port.replay.moves import Run

#: The axes whose names tell their sizes.
NUMBERS = {"two": 2, "three": 3}
_MOST_BOXES, _MOST_DEPTH = 4096, 16
_TOKEN = re.compile(r"-?[A-Za-z_]\w*|[0-9]{1,18}|\S", re.ASCII)


class Name(NamedTuple):
    text: str
    is_reversed: bool = False


@dataclass(frozen=True)
class Bracket:
    """A product of axes, of which the first is the outermost, or a sum of parts."""

    is_sum: bool
    items: tuple["Term", ...]


Term = Name | int | Bracket
#: The term of each axis of a tensor.
Dims = tuple[Term, ...]
Equation = tuple[Term, Term]
#: Where a box starts, and the stride of each of its axes. A number among them has no partner.
Box = tuple[int, tuple[tuple[str | int, int], ...]]


def grouped(is_sum: bool, items: Sequence[Term]) -> Term:
    """Returns the sum or the product of `items`, with no needless brackets."""
    flat: list[Term] = []
    for item in items:
        flat += item.items if isinstance(item, Bracket) and item.is_sum == is_sum else [item]
    if len(flat) < 2:
        return flat[0] if flat else 1
    return Bracket(is_sum, tuple(flat))


def written(term: Term, in_brackets: bool = True) -> str:
    if isinstance(term, Bracket):
        parts = (written(item, in_brackets=not term.is_sum) for item in term.items)
        text = (" + " if term.is_sum else " ").join(parts)
        return f"({text})" if in_brackets else text
    return "-" * term.is_reversed + term.text if isinstance(term, Name) else str(term)


def within(terms: Iterable[Term]) -> Iterator[Term]:
    """Yields the terms, and all that they hold."""
    for term in terms:
        yield term
        if isinstance(term, Bracket):
            yield from within(term.items)


def names_in(terms: Iterable[Term]) -> list[str]:
    return list(dict.fromkeys(term.text for term in within(terms) if isinstance(term, Name)))


@dataclass(frozen=True)
class Pattern:
    """The axes of the file's tensors and of the model's, and the equations between their sizes."""

    file: tuple[Dims, ...]
    model: tuple[Dims, ...]
    where: tuple[Equation, ...] = ()

    def __str__(self) -> str:
        sides = (", ".join(" ".join(map(written, x)) for x in side) for side in self.sides)
        return " -> ".join(sides).strip()

    @property
    def sides(self) -> tuple[tuple[Dims, ...], tuple[Dims, ...]]:
        return self.file, self.model

    @cached_property
    def dims(self) -> list[Term]:
        return [term for tensor in (*self.file, *self.model) for term in tensor]

    @cached_property
    def axes(self) -> list[str]:
        return names_in(self.dims)

    @cached_property
    def named_sizes(self) -> list[str]:
        """The names that only the equations have, such as "head_size"."""
        names = names_in(term for equation in self.where for term in equation)
        return [name for name in names if name not in self.axes and name not in NUMBERS]

    @cached_property
    def one_sided(self) -> list[str]:
        """The axes that are cut off, or are padding."""
        left, right = ({*names_in(x for dims in side for x in dims)} for side in self.sides)
        return [name for name in self.axes if (name in left) != (name in right)]

    def solved(self, shapes: Sequence[Sizes | None], given: Mapping[str, int]) -> dict[str, int]:
        """Returns the sizes that follow from those `given` and from the shapes that are known.

        `shapes` are those of the file's tensors, and then of the model's. A misfit is a ValueError.
        """
        equations: list[Equation] = [(Name(x), size) for x, size in (NUMBERS | dict(given)).items()]
        for dims, shape in zip((*self.file, *self.model), shapes):
            if shape is not None and len(dims) != len(shape):
                raise ValueError(
                    f'"{" ".join(map(written, dims))}" does not have {len(shape)} axes'
                )
            equations += zip(dims, shape or ())
        solver = _Solver([*equations, *self.where])
        sizes = {name: solver.size(Name(name)) for name in (*self.axes, *self.named_sizes)}
        return {name: size for name, size in sizes.items() if size is not None}

    def copies(
        self, tensors: Sequence[Region], sizes: Mapping[str, int]
    ) -> Iterator[tuple[int, int, int, int, list[Run]]]:
        """Yields the number of a file's tensor, that of a model's, the start in each, and the runs.

        `tensors` are the regions of the file's tensors, and then of the model's.
        """
        count = len(self.file)
        taken = {
            _axes_of(box): (index, box)
            for index, (dims, region) in enumerate(zip(self.file, tensors))
            for box in _boxes_of_tensor(dims, region, sizes)
        }
        for index, (dims, region) in enumerate(zip(self.model, tensors[count:])):
            for box in _boxes_of_tensor(dims, region, sizes):
                axes = _axes_of(box)
                if axes is not None and axes in taken and all(sizes[name] for name in axes):
                    source, (start, strides) = taken[axes]
                    placed = dict(box[1])
                    runs = [Run(sizes[str(x)], stride, placed[x]) for x, stride in strides]
                    yield source, index, start, box[0], runs


def size_of(term: Term, sizes: Mapping[str, int]) -> int:
    if isinstance(term, Bracket):
        return (sum if term.is_sum else math.prod)([size_of(x, sizes) for x in term.items])
    return sizes[term.text] if isinstance(term, Name) else term


def _boxes_of_tensor(dims: Dims, region: Region, sizes: Mapping[str, int]) -> list[Box]:
    boxes = _combined([_boxes(x, axis.stride, sizes) for x, axis in zip(dims, region.axes)])
    return [(region.start + start, strides) for start, strides in boxes]


def _boxes(term: Term, stride: int, sizes: Mapping[str, int]) -> list[Box]:
    if isinstance(term, int):
        return [(0, () if term == 1 else ((term, stride),))]
    if isinstance(term, Name):
        last = (sizes[term.text] - 1) * stride
        return [
            (last, ((term.text, -stride),)) if term.is_reversed else (0, ((term.text, stride),))
        ]
    if term.is_sum:
        boxes, offset = [], 0
        for item in term.items:
            boxes += [(offset + start, axes) for start, axes in _boxes(item, stride, sizes)]
            offset += size_of(item, sizes) * stride
        return boxes
    factors = []
    for item in reversed(term.items):
        factors.append(_boxes(item, stride, sizes))
        stride *= size_of(item, sizes)
    return _combined(factors)


def _combined(factors: Sequence[list[Box]]) -> list[Box]:
    if math.prod(map(len, factors)) > _MOST_BOXES:
        raise ValueError(f"it cuts a tensor into more than {_MOST_BOXES} parts")
    return [
        (sum(start for start, _ in boxes), tuple(axis for _, axes in boxes for axis in axes))
        for boxes in product(*factors)
    ]


def _axes_of(box: Box) -> frozenset[str] | None:
    names = [name for name, _ in box[1] if isinstance(name, str)]
    return frozenset(names) if len(names) == len(box[1]) else None


class _Solver:
    """Finds the sizes that equations give one by one, each with a single unknown left in it."""

    def __init__(self, equations: Sequence[Equation]) -> None:
        #: For a name that equals another: that one. Then "(a + b) = 6, a = b" has one unknown.
        self._same: dict[str, str] = {}
        self._sizes: dict[str, int] = {}
        for a, b in equations:
            if isinstance(a, Name) and isinstance(b, Name) and self._key(a) != self._key(b):
                self._same[self._key(a)] = self._key(b)
        count = None
        while count != len(self._sizes):
            count = len(self._sizes)
            for a, b in equations:
                self._set(a, self.size(b))
                self._set(b, self.size(a))

    def size(self, term: Term) -> int | None:
        if isinstance(term, int):
            return term
        items = [self.size(item) for item in term.items] if isinstance(term, Bracket) else [None]
        if isinstance(term, Bracket) and None not in items:
            return (sum if term.is_sum else math.prod)([size or 0 for size in items])
        return self._sizes.get(self._key(term))

    def _key(self, term: Term) -> str:
        if isinstance(term, Bracket):
            return f"({'*+'[term.is_sum].join(sorted(map(self._key, term.items)))})"
        key = term.text if isinstance(term, Name) else str(term)
        while key in self._same:
            key = self._same[key]
        return key

    def _set(self, term: Term, size: int | None) -> None:
        known = self.size(term)
        if size is None or isinstance(term, int):
            if size not in (None, known):
                raise ValueError(f"an axis of {size} stands where the pattern has {term}")
            return
        if known not in (None, size):
            raise ValueError(f"{written(term)} would be both {known} and {size}")
        self._sizes[self._key(term)] = size
        if isinstance(term, Name):
            return
        sizes = [self.size(item) for item in term.items]
        unknown = [item for item, each in zip(term.items, sizes) if each is None]
        found = [each for each in sizes if each is not None]
        if term.is_sum and len(set(map(self._key, unknown))) == 1:
            total, parts = size - sum(found), len(unknown)
        elif not term.is_sum and len(unknown) == 1 and (size or 0 not in found):
            total, parts = size, math.prod(found)
        else:
            return
        if total < 0 or not parts or total % parts:
            raise ValueError(f"no whole {written(unknown[0])} makes {written(term)} equal {size}")
        self._set(unknown[0], total // parts)


@lru_cache(maxsize=1024)
def parse(text: str, where: str = "") -> Pattern:
    """Reads a pattern and its equations. Any fault in them is a ValueError."""
    if text.count("->") != 1:
        raise ValueError('a pattern has one "->", with the file\'s axes before it')
    file, model = (tuple(map(_dims, side.split(","))) for side in text.split("->"))
    equations = []
    for equation in where.split(",") if where.strip() else ():
        sides = [_dims(f"({side})") for side in equation.split("=")]
        if list(map(len, sides)) != [1, 1]:
            raise ValueError(f'{equation.strip()!r:.80} is no equation such as "size = a b"')
        equations.append((sides[0][0], sides[1][0]))
    pattern = Pattern(file, model, tuple(equations))
    _check(pattern)
    return pattern


def _dims(text: str) -> Dims:
    #: For each open bracket, the terms of its sum so far. Each is a list of factors.
    levels: list[list[list[Term]]] = [[[]]]
    for token in _TOKEN.findall(text):
        terms = levels[-1]
        if token == "(" and len(levels) <= _MOST_DEPTH:
            levels.append([[]])
        elif token == "+" and len(levels) > 1 and terms[-1]:
            terms.append([])
        elif token == ")" and len(levels) > 1 and terms[-1]:
            levels.pop()
            levels[-1][-1].append(grouped(True, [grouped(False, x) for x in terms]))
        elif token.isascii() and token.isdigit():
            terms[-1].append(int(token))
        elif token.isascii() and token.removeprefix("-").isidentifier():
            terms[-1].append(Name(token.removeprefix("-"), token.startswith("-")))
        else:
            hint = ": a sum goes in brackets" if token == "+" and len(levels) == 1 else ""
            raise ValueError(f"{token!r} is out of place in {text.strip()!r:.80}{hint}")
    if len(levels) > 1:
        raise ValueError(f"a bracket is left open in {text.strip()!r:.80}")
    return tuple(levels[0][0])


def _check(pattern: Pattern) -> None:
    """Refuses a pattern in which a misspelt axis would lose values, or leave zeros."""
    sums = [term for term in within(pattern.dims) if isinstance(term, Bracket) and term.is_sum]
    products = (term for term in within(pattern.dims) if isinstance(term, Bracket))
    factors = [*pattern.dims, *(x for term in products if not term.is_sum for x in term.items)]
    if numbers := [x for x in factors if isinstance(x, int) and x != 1]:
        raise ValueError(f'give the axis of {numbers[0]} a name, and its size in "where"')
    if lone := [x.text for x in factors if isinstance(x, Name) and x.text in pattern.one_sided]:
        raise ValueError(f'only one side of "->" has {listed(list(dict.fromkeys(lone)))}')
    if sum(len(term.items) for term in sums) > _MOST_BOXES:
        raise ValueError(f"it has more than {_MOST_BOXES} parts")
    ones = dict.fromkeys(pattern.axes, 1)
    left, right = (
        [_combined([_boxes(term, 1, ones) for term in dims]) for dims in side]
        for side in pattern.sides
    )
    for box in (box for tensor in (*left, *right) for box in tensor):
        if len(_axes_of(box) or box[1]) < len(box[1]):
            raise ValueError("a tensor has two axes of one name")
    taken, placed = ([_axes_of(box) for x in side for box in x] for side in (left, right))
    shared = (set(taken) & set(placed)) - {None}
    if sum(axes in shared for axes in taken) > len(shared):
        raise ValueError("two parts of the file have the same axes, so name each part's own")
    for dims, boxes in zip((*pattern.file, *pattern.model), (*left, *right)):
        if shared.isdisjoint(map(_axes_of, boxes)):
            raise ValueError(f'nothing on the other side has "{" ".join(map(written, dims))}"')
