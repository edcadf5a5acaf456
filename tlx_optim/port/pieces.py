"""Tensors cut into what each is to a layer, so that a fused one can meet several split ones."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tlx_optim.checkpoint.entry import Entry, Part, unarranged


@dataclass(frozen=True, kw_only=True)
class Piece(Entry):
    """A part of `entry`, described as if it were a tensor in the common layout; or all of it."""

    entry: Entry
    part: Part | None = None

    @property
    def is_known(self) -> bool:
        return bool(self.kind or self.declared)

    @property
    def sizes(self) -> tuple[int, ...]:
        """What no transposing or squeezing changes."""
        return tuple(sorted(size for size in self.shape if size != 1))

    def take(self, stored: np.ndarray) -> np.ndarray:
        """This piece of the stored array of `entry`."""
        return stored if self.part is None else self.take_native(self.entry.to_native(stored))

    def take_native(self, native: np.ndarray) -> np.ndarray:
        if self.part is None:
            return self.entry.to_stored(native)
        common = native.transpose(self.part.axes).reshape(self.part.shape)
        return np.concatenate([common[x] for x in self.part.ranges]) if self.part.rows else common


@dataclass(eq=False)
class Layer:
    """The pieces that compute one thing: a dense layer, or one direction of a recurrent one."""

    name: str
    kind: str | None
    pieces: list[Piece] = field(default_factory=list)

    @property
    def label(self) -> str:
        return self.pieces[0].labelled(self.name)

    @property
    def title(self) -> str:
        """For messages. The tensors of the model itself are in no named layer."""
        return self.label or ", ".join(piece.name for piece in self.pieces)

    @property
    def owner(self) -> str:
        return self.pieces[0].owner_name

    @property
    def sizes(self) -> tuple[tuple[int, ...], ...]:
        """Those of its tensors, less biases and statistics, which frameworks count differently."""
        main = [x for x in self.pieces if not self.kind or x.role.endswith("weight")]
        return tuple(sorted(x.sizes for x in main or self.pieces[:1]))


def pieces_of(entries: Iterable[Entry], *, cut_declared: bool = True) -> list[Piece]:
    """Each layer's pieces together, and layers in the order of their first tensors."""
    pieces = []
    for entry in entries:
        if entry.parts and not entry.channels and (cut_declared or not entry.declared):
            pieces += [_cut(entry, part) for part in entry.parts]
        else:
            pieces.append(whole(entry))
    return [piece for layer in layers_of(pieces) for piece in layer.pieces]


def whole(entry: Entry) -> Piece:
    return Piece(**_fields(entry), entry=entry)


def layers_of(pieces: Iterable[Piece]) -> list[Layer]:
    layers: dict[tuple[str, str | None], Layer] = {}
    for piece in pieces:
        key = (piece.layer, piece.kind)
        layers.setdefault(key, Layer(*key)).pieces.append(piece)
    return list(layers.values())


def joined(filled: Sequence[tuple[Piece, np.ndarray]], rest: np.ndarray | None) -> np.ndarray:
    """The native tensor that has these pieces, and elsewhere the values of `rest`."""
    entry, part = filled[0][0].entry, filled[0][0].part
    if part is None:
        return filled[0][1]
    if not part.rows:
        return unarranged(filled[0][1], part.axes, entry.native_shape)
    common = np.empty(part.shape, np.result_type(*(array for _, array in filled)))
    if rest is not None:
        common[:] = rest.transpose(part.axes).reshape(part.shape)
    for piece, array in filled:
        assert piece.part
        common[np.r_[tuple(piece.part.ranges)]] = array
    return unarranged(common, part.axes, entry.native_shape)


def is_whole(pieces: Sequence[Piece]) -> bool:
    """Whether these pieces of one tensor are all of it."""
    return sum(math.prod(x.shape) for x in pieces) == math.prod(pieces[0].entry.shape)


def _cut(entry: Entry, part: Part) -> Piece:
    shape, name = part.own_shape, entry.name
    if len(entry.parts) > 1:
        is_one_layer = len({x.layer for x in entry.parts}) == 1
        name += f"[{part.role if is_one_layer else part.layer.rpartition('.')[2]}]"
    own = {"name": name, "layer": part.layer, "kind": part.kind, "role": part.role}
    layout = {"shape": shape, "native_shape": shape, "axes": tuple(range(len(shape)))}
    fields: Any = _fields(entry) | own | layout | {"declared": False, "owner": entry.owner_name}
    return Piece(**fields, entry=entry, part=part)


def _fields(entry: Entry) -> dict[str, Any]:
    return {name: getattr(entry, name) for name in Entry.__dataclass_fields__}
