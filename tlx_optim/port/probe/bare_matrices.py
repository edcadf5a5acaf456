"""Presents a tensor of an unknown layer in the form in which the other model has its matrices.

Shapes only suggest each form. The search then proves it, or the port is refused.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import product

from tlx_optim.checkpoint.entry import Entry, TensorPart
from tlx_optim.layers.layout import Layout, Sizes
from tlx_optim.port.members import in_blocks_of_rows
from tlx_optim.port.pieces import Piece, pieces_of
from tlx_optim.port.probe.units import Cuts, is_bare, may_hold_experts

#: The most tensors with an axis for the heads that one dense layer may stand for.
_MOST_SHARES = 3


def with_heads_joined(
    ours: Sequence[Entry], theirs: Sequence[Entry], named: Collection[str]
) -> tuple[list[Entry], Cuts]:
    """Takes tensors with a matrix for each head as dense layers, if one of `theirs` fuses them.

    Latent attention holds the projection of its keys and values in either form.

    Returns:
        `ours`, and the cuts of those fused layers.
    """
    fused = {x.shape for x in _surplus(theirs, ours) if x.is_dense_weight}
    lone = {x.name for x in _surplus(ours, theirs)}
    blocks: dict[tuple[str, int], list[Entry]] = {}
    for entry in ours:
        if may_hold_experts(entry) and entry.name in lone and entry.name not in named:
            block = entry.layer.rpartition(".")[0], entry.model_shape[0]
            blocks.setdefault(block, []).append(entry)
    joined: dict[str, Entry] = {}
    cuts: dict[Sizes, Sizes] = {}
    for entries in (x for x in blocks.values() if 1 < len(x) <= _MOST_SHARES):
        for layouts in product(*map(_as_one_matrix, entries)):
            rows, columns = zip(*(x.shape_for(y.model_shape) for x, y in zip(layouts, entries)))
            if len(set(columns)) == 1 and (sum(rows), columns[0]) in fused:
                cuts[sum(rows), columns[0]] = rows
                joined |= {x.name: _as_dense(x, layout) for x, layout in zip(entries, layouts)}
                break
    return [joined.get(entry.name, entry) for entry in ours], cuts


def with_rows_apart(
    ours: Sequence[Entry], theirs: Sequence[Entry], named: Collection[str]
) -> list[Entry]:
    """Takes apart the bare matrices that hold several of `theirs`, one below the other."""
    lone = [x for x in _surplus(ours, theirs) if is_bare(x.entry) and len(x.shape) == 2]
    counts = Counter(x.sizes for x in _surplus(theirs, ours) if x.is_dense_weight)
    members: dict[Sizes, int] = {}
    for (rows, columns), alike in Counter(x.shape for x in lone).items():
        for sizes, count in counts.items():
            each, rest = divmod(count, alike)
            if (
                each > 1
                and not (rest or rows % each)
                and sorted(sizes) == sorted((rows // each, columns))
            ):
                members[rows, columns] = each
    apart = {x.name: members[x.shape] for x in lone if x.shape in members and x.name not in named}
    return [
        member
        for x in ours
        for member in (in_blocks_of_rows(x, apart[x.name]) if x.name in apart else [x])
    ]


def _surplus(ours: Sequence[Entry], theirs: Sequence[Entry]) -> list[Piece]:
    """Returns the pieces of `ours` of whose sizes `theirs` has fewer."""
    pieces = pieces_of(ours)
    more = Counter(x.sizes for x in pieces) - Counter(x.sizes for x in pieces_of(theirs))
    return [x for x in pieces if x.sizes in more]


def _as_one_matrix(entry: Entry) -> list[Layout]:
    """Returns the layouts that put the heads' rows one below the other, and their columns."""
    heads, rows, columns = entry.model_shape
    return [Layout((0, 1, 2), (heads * rows, columns)), Layout((0, 2, 1), (heads * columns, rows))]


def _as_dense(entry: Entry, layout: Layout) -> Entry:
    part = TensorPart(entry.layer, "dense", "weight", layout.resolve(entry.model_shape))
    return replace(entry, parts=(part,))
