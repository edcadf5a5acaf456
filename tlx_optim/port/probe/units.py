"""Cuts the layers of two models into the units that a probe matches one to one."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, combinations_with_replacement, pairwise

from tlx_optim.checkpoint.entry import TensorPart
from tlx_optim.common.text import listed
from tlx_optim.layers.layout import Sizes
from tlx_optim.port.matches import GivenNames, Match
from tlx_optim.port.pieces import Layer, Piece, layers_of, pieces_of

#: The most layers that one dense layer may be fused from, as it is from a query, key and value.
_MOST_FUSED = 4


@dataclass(frozen=True, eq=False)
class Unit:
    """A layer, a share of a fused layer or a single tensor, and where a probe can watch it.

    A probe sees only the calls of owners, and one owner, such as attention, may have several units.
    """

    layer: Layer
    input: int  # Which of the owner's inputs it reads. The owner may have fewer.
    has_output: bool
    #: For a share of a fused layer: its own columns of the owner's output.
    columns: slice | None = None
    #: The owner's layers that run before it, and how many the owner has.
    earlier: tuple[Layer, ...] = ()
    siblings: int = 1
    #: Whether the other model has too few of its kind, so that an unknown layer may stand for it.
    is_surplus: bool = False


def all_sizes(layer: Layer) -> tuple[Sizes, ...]:
    """Returns the sizes of all of a layer's tensors, where `Layer.sizes` has only its weights'."""
    return tuple(sorted(piece.sizes for piece in layer.pieces if not piece.is_optional))


def singles(layer: Layer) -> list[Layer]:
    """Returns a layer of unknown kind for each of a layer's tensors."""
    return [Layer(piece.name, None, [piece]) for piece in layer.pieces]


def units_of(
    saved: list[Layer], wanted: list[Layer], pinned: Collection[Layer]
) -> tuple[list[Unit], list[Unit]]:
    """Returns the units of the file and those of the model."""
    splits = dict(_splits(saved, wanted)) | dict(_splits(wanted, saved))
    surplus = _surplus(saved, wanted) | _surplus(wanted, saved) | set(pinned)

    def open_sizes(layers: list[Layer]) -> set[object]:
        return {all_sizes(x) for x in layers if not x.kind or x in surplus}

    ours, theirs = (
        [
            replace(x, is_surplus=x.layer in surplus)
            for x in _units(side, splits, open_sizes(other), pinned)
        ]
        for side, other in ((saved, wanted), (wanted, saved))
    )
    return ours, theirs


def _surplus(ours: list[Layer], theirs: list[Layer]) -> set[Layer]:
    """Returns those of `ours` of whose kind and sizes `theirs` has fewer."""
    counts = [Counter((x.kind, x.sizes) for x in side) for side in (ours, theirs)]
    return {x for x in ours if counts[0][x.kind, x.sizes] > counts[1][x.kind, x.sizes]}


def _units(
    layers: list[Layer],
    splits: dict[Sizes, Sequence[int]],
    other_sizes: Collection[object],
    pinned: Collection[Layer],
) -> Iterator[Unit]:
    owned: dict[str, list[Layer]] = {}
    for layer in layers:
        if layer.kind:
            owned.setdefault(layer.owner, []).append(layer)
    for layer in layers:
        if not layer.kind:
            # One model may keep a class token and positions in one layer, and another in two.
            is_alone = layer not in pinned and all_sizes(layer) not in other_sizes
            yield from (
                Unit(x, 0, has_output=True) for x in (singles(layer) if is_alone else [layer])
            )
        elif _is_splittable(layer) and layer not in pinned and _dense_shape(layer) in splits:
            yield from _shares(layer, splits[_dense_shape(layer)])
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


def _is_splittable(layer: Layer) -> bool:
    is_plain = not any(x.channels or x.declared or len(x.parts) > 1 for x in layer.pieces)
    return bool(_dense_shape(layer)) and layer.name == layer.owner and is_plain


def _splits(ours: list[Layer], theirs: list[Layer]) -> Iterator[tuple[Sizes, Sequence[int]]]:
    """Yields the shape of each dense layer that fuses several of `theirs`, and their heights."""
    counts = [Counter(filter(None, map(_dense_shape, side))) for side in (ours, theirs)]
    surplus = counts[1] - counts[0]
    for (rows, columns), count in (counts[0] - counts[1]).items():
        sizes = sorted((shape[0] for shape in surplus if shape[1] == columns), reverse=True)
        ways = (
            way
            for shares in range(_MOST_FUSED, 1, -1)
            for way in combinations_with_replacement(sizes, shares)
            if sum(way) == rows and all(surplus[x, columns] >= count * way.count(x) for x in way)
        )
        if way := next(ways, None):
            surplus.subtract([(size, columns) for size in way] * count)
            yield (rows, columns), way


def _shares(layer: Layer, sizes: Sequence[int]) -> Iterator[Unit]:
    """Yields a unit for each share of a fused dense layer. The shares have `sizes` rows."""
    rows = list(pairwise(accumulate(sizes, initial=0)))

    def parts(piece: Piece) -> tuple[TensorPart, ...]:
        layouts = [replace(piece.layout, rows=(each,)) for each in rows]
        return tuple(
            TensorPart(f"{layer.name}.{index}", "dense", piece.role, layout)
            for index, layout in enumerate(layouts)
        )

    shares = layers_of(pieces_of(replace(x.entry, parts=parts(x)) for x in layer.pieces))
    for share, each in zip(shares, rows):
        yield Unit(share, 0, has_output=True, columns=slice(*each))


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
