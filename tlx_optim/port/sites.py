"""The layers of two models, cut so that they can pair up, and where a probe sees each."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, combinations_with_replacement

from tlx_optim.checkpoint.entry import Part
from tlx_optim.port.pieces import Layer, Piece, layers_of, pieces_of

#: Such as a query, a key and a value, or a gate and an up projection.
_MOST_FUSED = 4


@dataclass(frozen=True, eq=False)
class Site:
    """A layer as part of the call of its owner, which may do the work of several."""

    layer: Layer
    input: int  # its place among the owner's inputs, which may have none there
    has_output: bool
    #: Those of the owner's output that are its own, where it is a share of a fused layer.
    columns: slice | None = None
    #: The owner's layers that run before it, and how many the owner has.
    earlier: tuple[Layer, ...] = ()
    siblings: int = 1
    #: Whether the other model has too few of its kind, so that an unknown layer may stand for it.
    is_spare: bool = False


def all_sizes(layer: Layer) -> tuple[tuple[int, ...], ...]:
    return tuple(sorted(piece.sizes for piece in layer.pieces if not piece.is_optional))


def singles(layer: Layer) -> list[Layer]:
    return [Layer(piece.name, None, [piece]) for piece in layer.pieces]


def by_owner(sites: Sequence[Site]) -> dict[str, list[Site]]:
    owners: dict[str, list[Site]] = {}
    for site in sites:
        owners.setdefault(site.layer.owner, []).append(site)
    return owners


def sites_of(
    saved: list[Layer], wanted: list[Layer], pinned: Collection[Layer]
) -> tuple[list[Site], list[Site]]:
    splits = dict(_splits(saved, wanted)) | dict(_splits(wanted, saved))
    spare = _spare(saved, wanted) | _spare(wanted, saved) | set(pinned)

    def open_sizes(layers: list[Layer]) -> set[object]:
        return {all_sizes(x) for x in layers if not x.kind or x in spare}

    ours, theirs = (
        [
            replace(x, is_spare=x.layer in spare)
            for x in _sites(side, splits, open_sizes(other), pinned)
        ]
        for side, other in ((saved, wanted), (wanted, saved))
    )
    return ours, theirs


def _spare(ours: list[Layer], theirs: list[Layer]) -> set[Layer]:
    counts = [Counter((x.kind, x.sizes) for x in side) for side in (ours, theirs)]
    return {x for x in ours if counts[0][x.kind, x.sizes] > counts[1][x.kind, x.sizes]}


def _sites(
    layers: list[Layer],
    splits: dict[tuple[int, ...], Sequence[int]],
    other_sizes: Collection[object],
    pinned: Collection[Layer],
) -> Iterator[Site]:
    owned: dict[str, list[Layer]] = {}
    for layer in layers:
        if layer.kind:
            owned.setdefault(layer.owner, []).append(layer)
    for layer in layers:
        if not layer.kind:
            # One model may keep a class token and positions in one layer, and another in two.
            is_alone = layer not in pinned and all_sizes(layer) not in other_sizes
            yield from (
                Site(x, 0, has_output=True) for x in (singles(layer) if is_alone else [layer])
            )
        elif _is_splittable(layer) and layer not in pinned and _dense_shape(layer) in splits:
            yield from _shares(layer, splits[_dense_shape(layer)])
        else:
            family = owned[layer.owner]
            place = family.index(layer)
            reads = 0 if layer.name.removeprefix(layer.owner).strip(".") == "reverse" else place
            yield Site(layer, reads, layer is family[-1], None, tuple(family[:place]), len(family))


def _dense_shape(layer: Layer) -> tuple[int, ...]:
    return next((piece.shape for piece in layer.pieces if piece.is_dense_weight), ())


def _is_splittable(layer: Layer) -> bool:
    is_plain = not any(x.channels or x.declared or len(x.parts) > 1 for x in layer.pieces)
    return bool(_dense_shape(layer)) and layer.name == layer.owner and is_plain


def _splits(
    ours: list[Layer], theirs: list[Layer]
) -> Iterator[tuple[tuple[int, ...], Sequence[int]]]:
    """The shapes of our spare dense layers that are several of their spare ones, and those rows."""
    counts = [Counter(filter(None, map(_dense_shape, side))) for side in (ours, theirs)]
    spare = counts[1] - counts[0]
    for (rows, columns), count in (counts[0] - counts[1]).items():
        sizes = sorted((shape[0] for shape in spare if shape[1] == columns), reverse=True)
        ways = (
            way
            for shares in range(_MOST_FUSED, 1, -1)
            for way in combinations_with_replacement(sizes, shares)
            if sum(way) == rows and all(spare[x, columns] >= count * way.count(x) for x in way)
        )
        if way := next(ways, None):
            spare.subtract([(size, columns) for size in way] * count)
            yield (rows, columns), way


def _shares(layer: Layer, sizes: Sequence[int]) -> Iterator[Site]:
    edges = list(accumulate(sizes, initial=0))
    rows = list(zip(edges, edges[1:]))

    def parts(piece: Piece) -> tuple[Part, ...]:
        layout = piece.part or piece
        return tuple(
            Part(f"{layer.name}.{index}", "dense", piece.role, layout.axes, layout.shape, each)
            for index, each in enumerate(rows)
        )

    shares = layers_of(pieces_of(replace(x.entry, parts=parts(x)) for x in layer.pieces))
    for share, each in zip(shares, rows):
        yield Site(share, 0, has_output=True, columns=slice(*each))
