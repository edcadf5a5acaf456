"""Cuts the layers of two models into the units that a probe matches one to one."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, combinations_with_replacement, pairwise
from typing import Any, NamedTuple

from tlx_optim.checkpoint.entry import Entry, TensorPart
from tlx_optim.common.text import listed
from tlx_optim.layers.layout import Layout, Sizes
from tlx_optim.port.matches import GivenNames, Match
from tlx_optim.port.members import StackMember, along_first_axis, copy_of, real_tensor
from tlx_optim.port.names import stem
from tlx_optim.port.pieces import Layer, Piece, layers_of, pieces_of, whole

#: The most layers that one dense layer may be fused from, as it is from a query, key and value.
_MOST_FUSED = 4
#: The number of a block or an expert in a name: in "h.3.fc", "h_3.fc" and "h[3].fc", not in "fc3".
_INDEX = re.compile(r"(?<![^._\[])\d{1,9}(?![^._\]])")

#: By the shape of a fused matrix, with its outputs first: the rows of each of its shares.
Cuts = Mapping[Sizes, Sequence[int]]


class Family(NamedTuple):
    """What the same layer of every block, or of every expert, has in common."""

    name: str  # with "#" for each index
    share: int | None
    kind: str | None
    sizes: tuple[Sizes, ...]


@dataclass(frozen=True, eq=False)
class Unit:
    """A layer, a share of a fused layer or a single tensor, and where a probe can watch it.

    A probe sees only the calls of owners, and one owner, such as attention, may have several units.
    """

    layer: Layer
    #: Which of the owner's inputs it reads. The owner may have fewer. None if that is not known.
    input: int | None
    has_output: bool
    #: For a share of a fused layer: which one it is.
    share: int | None = None
    #: The owner's layers that run before it, and how many the owner has.
    earlier: tuple[Layer, ...] = ()
    siblings: int = 1
    #: Whether the other model has too few of its kind, so that an unknown layer may stand for it.
    is_surplus: bool = False

    @cached_property
    def family(self) -> Family:
        name = _INDEX.sub("#", self.layer.name or self.layer.title)
        return Family(name, self.share, self.layer.kind, self.layer.sizes)

    @cached_property
    def indices(self) -> tuple[int, ...]:
        """The numbers that tell it from the rest of its family."""
        return tuple(map(int, _INDEX.findall(self.layer.name)))

    @property
    def is_member(self) -> bool:
        entry = self.layer.pieces[0].entry
        return isinstance(entry, StackMember) and not entry.is_a_copy

    @property
    def called_with(self) -> str:
        """Its owner, or for the copy of a tied weight that of the original."""
        entry = self.layer.pieces[0].entry
        is_copy = isinstance(entry, StackMember) and entry.is_a_copy
        return (real_tensor(entry) if is_copy else self.layer.pieces[0]).owner_name

    @property
    def rows(self) -> int:
        """The number of its outputs, if it is a dense layer, and else 0."""
        return (_dense_shape(self.layer) or (0,))[0]


def all_sizes(layer: Layer) -> tuple[Sizes, ...]:
    """Returns the sizes of all of a layer's tensors, where `Layer.sizes` has only its weights'."""
    return tuple(sorted(piece.sizes for piece in layer.pieces if not piece.is_optional))


def last_word(unit: Unit) -> str:
    """Returns what a unit is called within its block: "query" for "h.0.attn.q_proj"."""
    pieces = unit.layer.pieces
    is_own = not (unit.layer.kind or is_weight_or_bias(pieces[0]))
    return stem(pieces[0].role if is_own else unit.layer.name)


def singles(layer: Layer) -> list[Layer]:
    """Returns a layer of unknown kind for each of a layer's tensors."""
    return [Layer(piece.name, None, [piece]) for piece in layer.pieces]


def is_bare(entry: Entry) -> bool:
    """Returns whether it is a weight of whose layout nothing is known."""
    return not (entry.kind or entry.parts or entry.declared or entry.buffer)


def may_hold_experts(entry: Entry) -> bool:
    return is_bare(entry) and len(entry.model_shape) == 3 and min(entry.model_shape) > 1


def is_weight_or_bias(piece: Piece) -> bool:
    """Returns whether a tensor is plainly its layer's, and not a token or a table beside others."""
    return bool(piece.kind) or stem(piece.role) in ("weight", "bias", "scale")


def with_experts_apart(
    saved: list[Entry], wanted: list[Entry], named: Collection[str], cuts: Cuts
) -> tuple[list[Entry], list[Entry]]:
    """Takes apart the unknown tensors that hold several matrices, if the other side's differ."""
    counts = [Counter(piece.sizes for piece in pieces_of(side)) for side in (saved, wanted)]

    def may_be_a_stack(entry: Entry) -> bool:
        return may_hold_experts(entry) and entry.name not in named

    def needs_it(entry: Entry) -> bool:
        sizes, matrix = tuple(sorted(entry.model_shape)), entry.model_shape[1:]
        return counts[0][sizes] != counts[1][sizes] or matrix in cuts or matrix[::-1] in cuts

    lengths = {x.model_shape[0] for x in (*saved, *wanted) if may_be_a_stack(x) and needs_it(x)}

    holders = {x.layer for x in (*saved, *wanted) if may_be_a_stack(x)}

    def are_biases(entry: Entry) -> bool:
        is_beside = is_bare(entry) and entry.layer in holders and entry.name not in named
        return is_beside and len(entry.model_shape) == 2 and needs_it(entry)

    def apart(entry: Entry) -> Sequence[Entry]:
        is_stack = (may_be_a_stack(entry) or are_biases(entry)) and entry.model_shape[0] in lengths
        return along_first_axis(entry) if is_stack else [entry]

    ours, theirs = ([x for entry in side for x in apart(entry)] for side in (saved, wanted))
    return ours, theirs


def copies_of_tied(saved: list[Entry], wanted: list[Entry]) -> list[Entry]:
    """Returns a copy of a tied weight for each further tensor of its sizes that the model has."""
    counts = [Counter(piece.sizes for piece in pieces_of(side)) for side in (saved, wanted)]
    lacking, copies = counts[1] - counts[0], []
    for entry in saved:
        sizes = whole(entry).sizes
        for key in () if entry.left_out or entry.parts else entry.keys:
            if key != entry.name and lacking[sizes]:
                lacking[sizes] -= 1
                copies.append(copy_of(entry, key))
    return copies


def units_of(
    saved: list[Layer], wanted: list[Layer], pinned: Collection[Layer], cuts: Cuts
) -> tuple[list[Unit], list[Unit]]:
    """Returns the units of the file and those of the model. `cuts` are made on both sides."""
    heads = _heads(saved, wanted) | _heads(wanted, saved)
    left, right = ([x for x in side if x not in heads] for side in (saved, wanted))
    dense = dict(_dense_cuts(left, right)) | dict(_dense_cuts(right, left)) | dict(cuts)
    shares: dict[Layer, int] = {}
    uncut = {*pinned, *heads}
    saved, wanted = (_cut(side, dense, uncut, shares, known=True) for side in (saved, wanted))
    bare = dict(_member_cuts(saved, wanted)) | dict(_member_cuts(wanted, saved)) | dict(cuts)
    saved, wanted = (_cut(side, bare, pinned, shares, known=False) for side in (saved, wanted))
    surplus = _surplus(saved, wanted) | _surplus(wanted, saved) | set(pinned)

    def open_sizes(layers: list[Layer]) -> set[object]:
        return {all_sizes(x) for x in layers if not x.kind or x in surplus}

    ours, theirs = (
        [
            replace(x, is_surplus=x.layer in surplus, share=shares.get(x.layer))
            for x in _units(side, open_sizes(other), pinned, shares)
        ]
        for side, other in ((saved, wanted), (wanted, saved))
    )
    return ours, theirs


def _heads(ours: list[Layer], theirs: list[Layer]) -> set[Layer]:
    """Returns the dense layers outside the blocks that `theirs` may hold as bare matrices."""
    bare = {x.sizes for layer in theirs if not layer.kind for x in layer.pieces}
    outside = (x for x in ours if _dense_shape(x) and not _INDEX.search(x.name))
    return {x for x in outside if x.sizes[0] in bare}


def _surplus(ours: list[Layer], theirs: list[Layer]) -> set[Layer]:
    """Returns those of `ours` of whose kind and sizes `theirs` has fewer."""
    counts = [Counter((x.kind, x.sizes) for x in side) for side in (ours, theirs)]
    return {x for x in ours if counts[0][x.kind, x.sizes] > counts[1][x.kind, x.sizes]}


def _units(
    layers: list[Layer],
    other_sizes: Collection[object],
    pinned: Collection[Layer],
    shares: Collection[Layer],
) -> Iterator[Unit]:
    owned: dict[str, list[Layer]] = {}
    for layer in layers:
        if layer.kind:
            owned.setdefault(layer.owner, []).append(layer)
    for layer in layers:
        if _is_bare_member(layer):  # Its owner's input and output are those of all the members.
            yield Unit(layer, None, has_output=False)
        elif not layer.kind:
            # One model may keep a class token and positions in one layer, and another in two.
            is_alone = layer not in pinned and all_sizes(layer) not in other_sizes
            yield from (
                Unit(x, 0, has_output=True) for x in (singles(layer) if is_alone else [layer])
            )
        elif layer in shares:
            yield Unit(layer, 0, has_output=True)
        else:
            siblings = owned[layer.owner]
            place = siblings.index(layer)
            # Attention's parts read the query, key and value. Both directions of an RNN read one.
            reads = 0 if layer.name.removeprefix(layer.owner).strip(".") == "reverse" else place
            yield Unit(
                layer, reads, layer is siblings[-1], None, tuple(siblings[:place]), len(siblings)
            )


def _dense_shape(layer: Layer) -> Sizes:
    return next((piece.shape for piece in layer.pieces if piece.is_dense_weight), ())


def _fusable_shape(layer: Layer) -> Sizes:
    """Returns the shape of a weight whose rows may be those of several layers."""
    kernels = (x.shape for x in layer.pieces if (x.kind, x.role) == ("conv", "weight"))
    return next(kernels, _dense_shape(layer))


def _is_bare_member(layer: Layer) -> bool:
    entry = layer.pieces[0].entry
    return isinstance(entry, StackMember) and not (entry.is_of_a_layer or entry.is_a_copy)


def _is_splittable(layer: Layer) -> bool:
    is_plain = not any(x.channels or x.declared or len(x.parts) > 1 for x in layer.pieces)
    return bool(_fusable_shape(layer)) and layer.name == layer.owner and is_plain


def _dense_cuts(ours: list[Layer], theirs: list[Layer]) -> Iterator[tuple[Sizes, Sequence[int]]]:
    """Yields the shape of each layer that fuses several of `theirs`, and their heights."""
    counts = [Counter(filter(None, map(_fusable_shape, side))) for side in (ours, theirs)]
    surplus = counts[1] - counts[0]
    for shape, count in (counts[0] - counts[1]).items():
        heights = {other[0]: x for other, x in surplus.items() if other[1:] == shape[1:]}
        if way := _heights_that_add_up(shape[0], count, heights):
            surplus.subtract([(size, *shape[1:]) for size in way] * count)
            yield shape, way


def _member_cuts(ours: list[Layer], theirs: list[Layer]) -> Iterator[tuple[Sizes, Sequence[int]]]:
    """The same for the members of a bare stack, whose outputs may be on either axis."""
    counts = [Counter(x.sizes for y in side for x in y.pieces) for side in (ours, theirs)]
    surplus, fused = counts[1] - counts[0], counts[0] - counts[1]
    for sizes in dict.fromkeys(x.sizes[0] for x in ours if _is_bare_member(x)):
        for rows, *columns in (sizes[::-1], sizes) if fused[sizes] else ():
            alike = (x for x in surplus if len(x) == len(sizes) and set(columns) <= set(x))
            heights = {sum(x) - sum(columns): surplus[x] for x in alike}
            if way := _heights_that_add_up(rows, fused[sizes], heights):
                yield (rows, *columns), way
                break


def _heights_that_add_up(rows: int, count: int, heights: Mapping[int, int]) -> Sequence[int]:
    """Returns the shares of `count` matrices of `rows`, given the count of each height."""
    ways = (
        way
        for shares in range(_MOST_FUSED, 1, -1)
        for way in combinations_with_replacement(sorted(heights, reverse=True), shares)
        if sum(way) == rows and all(heights[x] >= count * way.count(x) for x in way)
    )
    return next(ways, ())


def _cut(
    layers: list[Layer],
    cuts: Cuts,
    pinned: Collection[Layer],
    shares: dict[Layer, int],
    known: bool,
) -> list[Layer]:
    """Cuts the fused known layers, or else the fused bare members. It notes each in `shares`."""
    result = []
    for layer in layers:
        shape, pieces = layer.pieces[0].shape, layer.pieces
        if known and _is_splittable(layer):
            shape = _fusable_shape(layer)
        elif known or not _is_bare_member(layer):
            shape = ()
        elif shape not in cuts:
            shape, pieces = shape[::-1], [replace(pieces[0], layout=Layout((1, 0), shape[::-1]))]
        if shape in cuts and layer not in pinned:
            each = _shares(layer, pieces, cuts[shape])
            shares.update(zip(each, range(len(each))))
            result += each
        else:
            result.append(layer)
    return result


def _shares(layer: Layer, pieces: Sequence[Piece], sizes: Sequence[int]) -> list[Layer]:
    """Returns the shares of a fused layer, which have `sizes` rows."""
    rows = list(pairwise(accumulate(sizes, initial=0)))
    kind: Any = layer.kind  # None for a bare member.

    def parts(piece: Piece) -> tuple[TensorPart, ...]:
        layouts = [replace(piece.layout, rows=(each,)) for each in rows]
        return tuple(
            TensorPart(f"{layer.name}.{index}", kind, piece.role, layout)
            for index, layout in enumerate(layouts)
        )

    return layers_of(pieces_of(replace(x.entry, parts=parts(x)) for x in pieces))


class PinnedLayers:
    """The pairs of layers that `names=` has fixed, which the probe then only checks."""

    def __init__(self, saved: list[Layer], wanted: list[Layer], names: Mapping[str, str]) -> None:
        # The tensors of an unknown layer may go to different places.
        saved, wanted = self.sides = _parted(saved, names.keys()), _parted(wanted, names.values())
        ours, theirs = ([x for layer in side for x in layer.pieces] for side in (saved, wanted))
        given = GivenNames(names, ours, theirs)
        in_file, in_model = (
            {piece.name: layer for layer in side for piece in layer.pieces}
            for side in (saved, wanted)
        )
        pairs = {(in_file[x.saved.name], in_model[x.wanted.name]) for x in given.tensors}
        pairs.update(given.layers(saved, wanted))
        given.check()
        self.layers = {layer for pair in pairs for layer in pair}
        counts = Counter(layer for pair in pairs for layer in pair)
        if divided := [layer.title for layer, count in counts.items() if count > 1]:
            raise ValueError(
                f"names= pairs the tensors of {listed(sorted(divided))} with those of several "
                "layers, which a probe cannot follow. Name whole layers, or leave them to the probe"
            )
        self._pairs = pairs
        self._tensors = {x.saved.name: x.wanted.name for x in given.tensors}

    def allow(self, saved: Layer, wanted: Layer, matches: Sequence[Match]) -> bool:
        """Returns whether `names=` permits these matches between two layers."""
        if (saved in self.layers or wanted in self.layers) and (saved, wanted) not in self._pairs:
            return False
        return all(self._tensors.get(x.saved.name, x.wanted.name) == x.wanted.name for x in matches)


def _parted(layers: list[Layer], named: Collection[str]) -> list[Layer]:
    """Cuts each unknown layer that has a `named` tensor into its single tensors."""

    def is_named(layer: Layer) -> bool:
        return not layer.kind and any(piece.name in named for piece in layer.pieces)

    return [x for layer in layers for x in (singles(layer) if is_named(layer) else [layer])]
