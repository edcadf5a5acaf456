"""Writes the moves that a matcher found as entries, which then hold at any depth and width."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import count, pairwise
from typing import NamedTuple

import numpy as np

from tlx_optim.checkpoint.entry import Entry
from tlx_optim.common.text import listed
from tlx_optim.layers.layout import Sizes
from tlx_optim.port.regions import Region
from tlx_optim.port.replay import moves, patterns
from tlx_optim.port.replay.indices import with_indices
from tlx_optim.port.replay.moves import INNER, Move, Source, Subscript
from tlx_optim.port.replay.patterns import Bracket, Dims, Name, Pattern, Term
from tlx_optim.port.replay.templates import Indexed, Template, Tensors, split
from tlx_optim.port.replay.weight_mapping import StoredEntry

#: One head's rows in a pattern that reorders them for RoPE.
_ROTATED = r"(?:\((?:two half|half two) \+ rest\)|\(?(?:two half|half two)\)?)"
#: An axis along which the rows of two tensors alternate, and what its two parts are called.
_ALTERNATING, _PARITIES = re.compile(r"\((\w+) \(1 \+ 1\)\)"), ("even", "odd")


class _Link(NamedTuple):
    """A move between two members, whose starts and strides count within those."""

    source: Source
    in_file: Subscript
    target: Indexed
    move: Move


def entries_for(
    filled: Mapping[str, Sequence[Move]],
    file: Mapping[str, Entry],
    model: Mapping[str, Entry],
    left_out: tuple[Sequence[str], Sequence[str]] = ((), ()),
    is_for_hub: bool = False,
) -> list[StoredEntry]:
    """Returns the entries that make each of the model's tensors by the moves in `filled`.

    Args:
        filled: The moves, by the name of the model's tensor.
        file: The file's tensors, by their names.
        model: The same for the model.
        left_out: The tensors that have no partner: in the file, and in the model.
        is_for_hub: Whether the entries must do with the file's names and shapes alone.
    """
    names = _SizeNames("hub_" if is_for_hub else "")
    literal = [
        _entry(links, file, model, names, is_for_hub)
        for links in _connected(_links(filled, file, model))
    ]
    literal += [StoredEntry((), (Template.of(Indexed(name)),)) for name in left_out[0]]
    literal += [StoredEntry((Template.of(Indexed(name)),), ()) for name in left_out[1]]
    shapes = [{name: x.model_shape for name, x in side.items()} for side in (file, model)]
    return with_indices(literal, Tensors(shapes[0]), Tensors(shapes[1]), by_file=is_for_hub)


def _links(
    filled: Mapping[str, Sequence[Move]], file: Mapping[str, Entry], model: Mapping[str, Entry]
) -> list[_Link]:
    """Cuts the moves along the axes of both tensors, and then into the members of any stacks."""
    cut = {name: list(_along_axes(each, file, model[name])) for name, each in filled.items()}
    by_source = defaultdict(list)
    for move in (move for each in cut.values() for move in each):
        by_source[move.source].append(move.undone(INNER))
    in_file = {
        source: () if source.fold else _stack_axes(each, file[source.names[0]])
        for source, each in by_source.items()
    }
    links = []
    for name, each in cut.items():
        axes = _stack_axes(each, model[name])
        for move in each:
            shape = file[move.source.names[0]].model_shape
            subscript, move = _in_member(move, model[name].model_shape, axes)
            taken, back = _in_member(move.undone(move.source), shape, in_file[move.source])
            links.append(_Link(move.source, taken, Indexed(name, subscript), back.undone(INNER)))
    return links


def _along_axes(each: Sequence[Move], file: Mapping[str, Entry], target: Entry) -> Iterator[Move]:
    """Yields the simplest moves in which each run lies along one axis of each tensor."""
    names = {(x.source, *run[:3]): run.name for x in each for run in x.runs if run.name}
    for move in moves.simplified(each):
        shapes = file[move.source.names[0]].model_shape, target.model_shape
        for part in moves.along_axes(move, *shapes):
            runs = (run._replace(name=names.get((move.source, *run[:3]), "")) for run in part.runs)
            yield part._replace(runs=tuple(runs))


def _stack_axes(each: Sequence[Move], entry: Entry) -> Sizes:
    """Returns the axes of a tensor along which each of the moves that fill it has one place."""
    shape = entry.model_shape
    used = {moves.axis_of(run, shape) for move in each for run in move.runs}
    axes = [i for i, size in enumerate(shape) if i not in used and (size > 1 or i in entry.stack)]
    places = {tuple(np.unravel_index(x.placed, shape)[i] for i in axes) for x in each}
    return tuple(axes) if len(places) == math.prod(shape[axis] for axis in axes) else ()


def _in_member(move: Move, shape: Sizes, axes: Sizes) -> tuple[Subscript, Move]:
    if not axes:
        return (), move
    start = np.unravel_index(move.placed, shape)
    subscript = tuple(int(start[axis]) if axis in axes else None for axis in range(axes[-1] + 1))
    return subscript, moves.in_member(move, shape, subscript)


def _connected(links: Sequence[_Link]) -> list[list[_Link]]:
    """Groups the links that share a tensor. A second copy of the same values stands apart."""
    sets, copies = _Sets(), Counter[object]()
    for link in links:
        taken = link.source, link.in_file, link.move.undone(INNER).placed
        sets.unite(link.target, (link.source, link.in_file, copies[taken]))
        copies[taken] += 1
    groups = defaultdict(list)
    for link in links:
        groups[sets.find(link.target)].append(link)
    return list(groups.values())


class _Sets:
    """Disjoint sets of anything hashable."""

    def __init__(self) -> None:
        self._parents: dict[object, object] = {}

    def find(self, item: object) -> object:
        while item in self._parents:
            item = self._parents[item]
        return item

    def unite(self, a: object, b: object) -> None:
        if self.find(a) != self.find(b):
            self._parents[self.find(a)] = self.find(b)


def _entry(
    links: Sequence[_Link],
    file: Mapping[str, Entry],
    model: Mapping[str, Entry],
    names: "_SizeNames",
    is_for_hub: bool,
) -> StoredEntry:
    """Returns the entry of connected links, with every number as it is."""
    sources = list(dict.fromkeys(x[:2] for x in sorted(links, key=lambda x: x.move.placed)))
    targets = list(dict.fromkeys(x.target for x in sorted(links, key=lambda x: x.move.taken)))
    members = [Indexed(source.names[0], subscript) for source, subscript in sources] + targets
    tensors = [(file if i < len(sources) else model)[x.name] for i, x in enumerate(members)]
    shapes = [moves.member(x.model_shape, y.subscript).shape for x, y in zip(tensors, members)]
    ends = [(sources.index(x[:2]), len(sources) + targets.index(x.target)) for x in links]
    (_, fold, axis), add = links[0].source, links[0].move.add
    in_file = [Indexed(name, subscript) for source, subscript in sources for name in source.names]
    sides = tuple(map(Template.of, targets)), tuple(map(Template.of, in_file))
    entry = StoredEntry(*sides, add=add, fold=fold, axis=axis)
    found = [link.move._replace(source=INNER, add=0) for link in links]
    try:
        if any(x.move.add != add or (x.source.fold and len(sources) > 1) for x in links):
            raise ValueError("its parts are computed in different ways")
        if shapes == shapes[:1] * 2 and moves.simplified(found) == moves.whole(INNER, shapes[0]):
            return entry
        writer = _PatternWriter(found, ends, shapes)
        pattern, sizes = writer.pattern(len(sources), tensors, members)
    except ValueError as error:
        what = listed(list(map(str, targets)))
        raise ValueError(f"no pattern can say how {what} is made: {error}") from None
    known = [None if is_for_hub and i >= len(sources) else x for i, x in enumerate(shapes)]
    pattern, proven = _with_named_sizes(pattern, sizes, known, names, entry)
    file_shapes = (tuple(shapes[: len(sources)]),) if proven else ()
    return replace(entry, pattern=pattern, proven_sizes=proven, proven_shapes=file_shapes)


class _Span(NamedTuple):
    """What one move takes or fills along one axis of a tensor. Strides count along that axis."""

    start: int
    #: Each run's (number of the move, place in the move), size and stride.
    runs: tuple[tuple[tuple[int, int], int, int], ...]

    @property
    def stop(self) -> int:
        return self.start + sum((size - 1) * stride for _, size, stride in self.runs) + 1


class _PatternWriter:
    """Finds the pattern of some moves. `ends` has the numbers of each move's two tensors."""

    def __init__(
        self, found: Sequence[Move], ends: Sequence[tuple[int, int]], shapes: Sequence[Sizes]
    ) -> None:
        self._moves, self._ends, self._shapes = found, ends, shapes
        #: The runs that are one axis of the pattern, since several parts of a tensor share it.
        self._same = _Sets()
        #: Terms have a placeholder for each axis, until all are known and can be named.
        self._runs: dict[str, tuple[int, int]] = {}
        self._gaps: dict[str, tuple[str, int]] = {}

    def pattern(
        self, sources: int, tensors: Sequence[Entry], members: Sequence[Indexed]
    ) -> tuple[Pattern, dict[str, int]]:
        """Returns the pattern, and the size of each of its axes."""
        dims = [self._dims(tensor, tensor < sources) for tensor in range(len(tensors))]
        names, sizes = self._names(dims, tensors, members)
        text = str(Pattern(tuple(dims[:sources]), tuple(dims[sources:])))
        text = re.sub(r"#\d+", lambda found: names[found[0]], text)
        if "heads" not in sizes and len(re.findall(_ROTATED, text)) == 2:
            text, sizes["heads"] = _with_one_head(text), 1
        if found := _ALTERNATING.search(text):
            text, sizes = _with_parity(text, found), sizes | dict.fromkeys(_PARITIES, 1)
        pattern = patterns.parse(text)
        self._check(pattern, sizes)
        return pattern, sizes

    def _dims(self, tensor: int, is_source: bool) -> Dims:
        shape = self._shapes[tensor]
        spans: list[list[_Span]] = [[] for _ in shape]
        for number, move in enumerate(self._moves):
            if tensor not in self._ends[number]:
                continue
            start = move.undone(INNER).placed if is_source else move.placed
            runs = [run._replace(placed=abs(run.taken)) if is_source else run for run in move.runs]
            for axis, first in enumerate(np.unravel_index(start, shape)):
                along = [
                    ((number, place), run.size, run.placed // math.prod(shape[axis + 1 :]))
                    for place, run in enumerate(runs)
                    if moves.axis_of(run, shape) == axis
                ]
                spans[axis].append(_Span(int(first), tuple(sorted(along, key=lambda x: -x[2]))))
        return tuple(self._term(each, size, is_source) for each, size in zip(spans, shape))

    def _term(self, spans: Sequence[_Span], size: int, is_source: bool) -> Term:
        """Factors out an outermost axis that all spans share, or else writes them as a sum."""
        if size == 1:
            return 1
        outer = {span.runs[0][1:] if span.runs else (0, 0) for span in spans}
        length, stride = max(outer)
        inner = [_Span(span.start, span.runs[1:]) for span in spans]
        if len(outer) == 1 and length * stride == size and all(x.stop <= stride for x in inner):
            first, *others = (span.runs[0][0] for span in spans)
            for other in others:
                self._same.unite(other, first)
            is_reversed = is_source and self._moves[first[0]].runs[first[1]].taken < 0
            axis = Name(self._placeholder(), is_reversed)
            self._runs[axis.text] = first
            factors = [axis, self._term(inner, stride, is_source)] if stride > 1 else [axis]
            return patterns.grouped(False, factors)
        parts: list[list[_Span]] = []
        for span in sorted(spans):
            if not parts or span.start >= max(x.stop for x in parts[-1]):
                parts.append([])
            parts[-1].append(span)
        terms: list[Term] = []
        done = 0
        for part in parts:
            length = max(x.runs[0][1] * x.runs[0][2] if x.runs else 1 for x in part)
            start = min(part[0].start, size - length)
            if length >= size or start < done or max(x.stop for x in part) > start + length:
                raise ValueError("its values are shuffled")
            terms += [start - done] if start > done else []
            moved = [span._replace(start=span.start - start) for span in part]
            terms.append(self._term(moved, length, is_source))
            done = start + length
        if done < size:
            terms.append(Name(self._placeholder()))
            self._gaps[patterns.written(terms[-1])] = "cut" if is_source else "pad", size - done
        return patterns.grouped(True, terms)

    def _placeholder(self) -> str:
        return f"#{len(self._runs) + len(self._gaps)}"

    def _names(
        self, dims: Sequence[Dims], tensors: Sequence[Entry], members: Sequence[Indexed]
    ) -> tuple[dict[str, str], dict[str, int]]:
        """Names each axis as the matcher did, or after its one tensor, or by its layer's kind."""
        axis_of = {text: self._same.find(run) for text, run in self._runs.items()}
        runs = {
            (i, j): run for i, move in enumerate(self._moves) for j, run in enumerate(move.runs)
        }
        hints = {self._same.find(key): run.name for key, run in runs.items() if run.name}
        words = _words([member.name for member in members], self._ends)
        for terms, word in zip(dims, words):
            others = [x for other in dims if other is not terms for x in patterns.names_in(other)]
            uses = Counter(axis_of.get(text) for text in others)
            own = [axis_of.get(x) for x in patterns.names_in(terms)]
            own = [axis for axis in own if axis and uses[axis] == 1 and axis not in hints]
            if word and len(own) == 1:
                hints[own[0]] = word
        for terms, tensor in reversed(list(zip(dims, tensors))):
            for term, name in zip(terms, _axis_names(tensor, len(terms))):
                if isinstance(term, Name) and term.text in axis_of:
                    is_told = name == "head_size" and len(self._moves) > 1
                    hints.setdefault(axis_of[term.text], "size" if is_told else name)
        names: dict[object, str] = {}
        sizes: dict[str, int] = {}
        for text in patterns.names_in(term for terms in dims for term in terms):
            axis = axis_of.setdefault(text, text)
            if axis not in names:
                hint, size = self._gaps.get(text) or (hints.get(axis), runs[self._runs[text]].size)
                names[axis] = _unused_name(hint, size, sizes)
                sizes[names[axis]] = size
        return {text: names[axis] for text, axis in axis_of.items()}, sizes

    def _check(self, pattern: Pattern, sizes: Mapping[str, int]) -> None:
        regions = list(map(Region.whole, self._shapes))
        made = [
            ((source, len(pattern.file) + target), Move.of(INNER, taken, placed, runs))
            for source, target, taken, placed, runs in pattern.copies(regions, sizes)
        ]
        ours, theirs = (
            sorted((ends, moves.simplified([move])) for ends, move in each)
            for each in (made, zip(self._ends, self._moves))
        )
        if ours != theirs:
            raise ValueError("its parts do not share their axes")


def _with_one_head(text: str) -> str:
    """Adds the axis of heads to a RoPE pattern that had only one, and so no run along them."""

    def with_heads(found: re.Match[str]) -> str:
        head = found[2] if found[2].startswith("(") else f"({found[2]}"
        return f"heads {head}" if found[1] else f"(heads {head})"

    sides = text.split("->")
    if not all(re.search(rf"(^| )(?=\(){_ROTATED}(?<=\))( |$)", side) for side in sides):
        return text
    return re.sub(rf"(\b1 )?({_ROTATED})", with_heads, text)


def _with_parity(text: str, alternating: re.Match[str]) -> str:
    """Names the rows that alternate, since no run tells two parts of size 1 apart."""
    rows, parities = alternating[1], iter(_PARITIES)
    around = text[: alternating.start()], text[alternating.end() :]
    sides = [re.sub(rf"\b{rows}\b", lambda _: f"({rows} {next(parities, '')})", x) for x in around]
    return f"({rows} ({' + '.join(_PARITIES)}))".join(sides)


def _unused_name(hint: str | None, size: int, taken: Mapping[str, int]) -> str:
    if hint in patterns.NUMBERS:
        if patterns.NUMBERS[hint] == size and (hint == "two" or hint not in taken):
            return hint
        hint = None
    options = (f"{hint or 'axis'}_{number}" for number in count(2))
    first = [hint] if hint else "abcdefgh"
    return next(name for each in (first, options) for name in each if name not in taken)


def _words(names: Sequence[str], ends: Sequence[tuple[int, int]]) -> list[str]:
    """Returns the word in which each tensor's name differs from the others of its side, if any."""
    sources, words = max(source for source, _ in ends) + 1, []
    for side in (names[:sources], names[sources:]):
        columns = zip(*(reversed(re.split(r"\W", name, flags=re.A)) for name in side))
        found = next((x for x in columns if len(set(x)) == len(side) > 1), [""] * len(side))
        words += [word.strip("_") if word.strip("_").isidentifier() else "" for word in found]
    return words


def _axis_names(entry: Entry, rank: int) -> list[str]:
    """Returns what the kind of its layer tells of each axis of a tensor, or of one member."""
    entry = entry.member or entry
    kind, layout = (
        (entry.parts[0].kind, entry.parts[0].layout) if entry.parts else (entry.kind, entry.layout)
    )
    shape, shared = entry.model_shape, layout.shape_for(entry.model_shape)
    order = layout.axes_for(shape)
    names: Sequence[str] = ("rows", "width") if kind == "embedding" else ("out", "in")
    if kind in ("conv", "conv_transpose"):
        names = (*names, *("depth", "height", "width")[5 - len(shared) :])
    if kind == "dense" and len(shape) == len(shared) + 1:
        is_last = len(shared) == 2 and shape[order[0]] == shared[0]
        names = ("out", "heads", "head_size") if is_last else ("heads", "head_size", "in")
    if not kind or rank != len(shape) or rank > len(names):
        return []
    return [names[order.index(axis)] for axis in range(rank)]


class _SizeNames:
    """Gives one name to the sizes that are sure to be equal in a larger model too."""

    def __init__(self, prefix: str) -> None:
        self._prefix, self._names = prefix, dict[object, str]()

    def name(self, stem: str, size: int, owner: object) -> str:
        key = stem, size, owner
        if key not in self._names:
            taken = dict.fromkeys(self._names.values(), 0)
            self._names[key] = _unused_name(self._prefix + stem, size, taken)
        return self._names[key]


def _with_named_sizes(
    pattern: Pattern,
    sizes: Mapping[str, int],
    shapes: Sequence[Sizes | None],
    names: _SizeNames,
    entry: StoredEntry,
) -> tuple[Pattern, tuple[tuple[str, int], ...]]:
    """Adds named sizes until all others follow from the shapes. Also returns their values."""
    where = [f"{name} = 1" for name in _PARITIES if sizes.get(name) == 1]
    proven: dict[str, int] = {}
    # The blocks of one list have one head size. An encoder's and a decoder's may differ.
    in_file = entry.file[0].texts
    blocks = in_file[0] if len(in_file) > 1 else ""

    def unknown() -> list[str]:
        solved = patterns.parse(str(pattern), ", ".join(where)).solved(shapes, proven)
        return [name for name in pattern.axes if name not in solved]

    def pin(stem: str, terms: Sequence[Term], owner: object) -> None:
        least = min((patterns.size_of(term, sizes) for term in terms), default=0)
        for term in terms:
            axes = set(patterns.names_in([term]))
            if patterns.size_of(term, sizes) == least and (stem, axes) not in pinned:
                pinned.append((stem, axes))
                name = names.name(stem, least, owner)
                where.append(f"{name} = {patterns.written(term, in_brackets=False)}")
                proven[name] = least

    pinned: list[tuple[str, set[str]]] = []
    groups = [term for term in patterns.within(pattern.dims) if isinstance(term, Bracket)]
    rotated = [x for x in groups if not x.is_sum and Name("two") in x.items and len(x.items) == 2]
    if "two" in sizes or unknown():
        products = [group.items for group in groups if not group.is_sum]
        # A tensor may also have an axis of its own for the heads, before that of one head.
        products += [
            (heads, head)
            for dims in (*pattern.file, *pattern.model)
            for heads, head in pairwise(dims)
        ]
        pin("head_size", list(_heads(products)), blocks)
    if "two" in sizes and unknown():
        pin("rotary_size", rotated, blocks)
    if None in shapes:  # transformers cuts a fused tensor into equal parts.
        for parts in (x.items for x in groups if x.is_sum and unknown()):
            if len({patterns.size_of(x, sizes) for x in parts}) == 1:
                where += [
                    f"{patterns.written(x)} = {patterns.written(parts[0])}" for x in parts[1:]
                ]
    while unknown():
        layer = [x for x in re.split(r"\W", str(entry.model[0]), flags=re.A) if x.isidentifier()]
        axis, texts = unknown()[0], tuple(split(str(name))[0] for name in entry.model)
        pin("_".join([*layer[-2:-1], axis, "size"]), [Name(axis)], texts)
    return patterns.parse(str(pattern), ", ".join(where)), tuple(proven.items())


def _heads(products: Iterable[Sequence[Term]]) -> Iterator[Term]:
    """Yields what each axis of heads is multiplied by: one head, or the heads that are fused."""
    for first, *others in products:
        if isinstance(first, Name) and first.text.startswith("heads"):
            yield patterns.grouped(False, others)
