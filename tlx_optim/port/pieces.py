"""Cuts tensors into what each is to a layer, so that a fused one can match several split ones."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Any

from tlx_optim.checkpoint.entry import Entry, TensorPart
from tlx_optim.layers.layout import Sizes
from tlx_optim.layers.roles import GATES_OF, of_gate
from tlx_optim.port import lora
from tlx_optim.port.steps import Rearrange, Step

_FIELDS = tuple(Entry.__dataclass_fields__)
_values_of = attrgetter(*_FIELDS)


@dataclass(frozen=True, kw_only=True)
class Piece(Entry):
    """One part of the tensor `entry`, or all of it, described as if it were a tensor of its own.

    Its `layout` takes it from the whole tensor, and its `shape` is the shape of the result.
    """

    entry: Entry
    part: TensorPart | None = None

    @property
    def is_known(self) -> bool:
        """Whether its layer's type or the user tells how it is laid out."""
        return bool(self.kind or self.declared)

    @property
    def is_loose_buffer(self) -> bool:
        """Whether it is a buffer such as a mask, which another model may make on the fly."""
        return self.buffer and not self.kind

    @property
    def sizes(self) -> Sizes:
        """Its shape, in a form that no transposing or squeezing changes."""
        return tuple(sorted(size for size in self.shape if size != 1))

    @property
    def step(self) -> Step:
        """The step that takes this piece from a file."""
        return Rearrange(lora.read_step(self.entry), self.layout)


@dataclass(eq=False)
class Layer:
    """The pieces that compute one thing: a dense layer, or one direction of a recurrent one."""

    name: str
    kind: str | None
    pieces: list[Piece] = field(default_factory=list)

    @property
    def label(self) -> str:
        """The layer's name as its framework would spell it."""
        return self.pieces[0].labelled(self.name)

    @property
    def title(self) -> str:
        """Its name in messages. Tensors that the model holds directly are in no named layer."""
        return self.label or ", ".join(piece.name for piece in self.pieces)

    @property
    def owner(self) -> str:
        return self.pieces[0].owner_name

    @property
    def is_in_graph(self) -> bool:
        """Whether its model lists layers as a graph runs them, and not as they were made."""
        return self.pieces[0].made is not None

    @property
    def sizes(self) -> tuple[Sizes, ...]:
        """Its weights' sizes. Biases and statistics do not count, as frameworks differ in those."""
        weights = [x for x in self.pieces if not self.kind or x.role.endswith("weight")]
        return tuple(sorted(x.sizes for x in weights or self.pieces[:1]))


def pieces_of(entries: Iterable[Entry], uncut: Collection[str] = ()) -> list[Piece]:
    """Returns the pieces of `entries`, layer by layer. The tensors named in `uncut` stay whole."""
    pieces = []
    for entry in entries:
        if entry.parts and not entry.channels and entry.name not in uncut:
            pieces += [_cut(entry, part) for part in entry.parts]
        else:
            pieces.append(whole(entry))
    return [piece for layer in layers_of(pieces) for piece in layer.pieces]


def whole(entry: Entry) -> Piece:
    """Returns the piece that is all of a tensor, in the layout that a checkpoint stores."""
    return Piece(**_fields(entry), entry=entry)


def layers_of(pieces: Iterable[Piece]) -> list[Layer]:
    """Groups pieces into layers, which come in the order of their first pieces."""
    layers: dict[tuple[str, str | None], Layer] = {}
    for piece in pieces:
        key = (piece.layer, piece.kind)
        layers.setdefault(key, Layer(*key)).pieces.append(piece)
    return list(layers.values())


def in_order_made(layers: Sequence[Layer]) -> list[Layer]:
    """Sorts layers by their kinds, and those of one kind in the order in which they were made."""
    in_graph = [x for x in layers if x.is_in_graph]
    made = iter(sorted(in_graph, key=lambda x: min(piece.made or 0 for piece in x.pieces)))
    ordered = [next(made) if x.is_in_graph else x for x in layers]
    return sorted(ordered, key=lambda x: x.kind or "")


def is_one_gate(part: TensorPart) -> bool:
    """Returns whether a part belongs to one gate, as each tensor of Flax's LSTM does."""
    return part.role.startswith(tuple(of_gate(x, "") for x in GATES_OF.get(part.kind, ())))


def cut_into_gates(entry: Entry, kinds: Collection[str]) -> Entry:
    """Returns the entry with a part for each gate, if its layer is of `kinds` and it holds all."""
    parts = []
    for part in entry.parts:
        if part.kind not in kinds or part.role == "projection" or is_one_gate(part):
            parts.append(part)
            continue
        gates, rows = GATES_OF[part.kind], part.layout.rows
        for index, gate in enumerate(gates):
            if len(rows) == len(gates):  # The tensor holds its gates in another order.
                layout = replace(part.layout, rows=(rows[index],))
            else:
                layout = part.layout.of_blocks([index], len(gates)).resolve(entry.model_shape)
            parts.append(replace(part, role=of_gate(gate, part.role), layout=layout))
    return replace(entry, parts=tuple(parts))


def _cut(entry: Entry, part: TensorPart) -> Piece:
    name = entry.name
    if len(entry.parts) > 1:
        is_one_layer = len({x.layer for x in entry.parts}) == 1
        name += f"[{part.role if is_one_layer else part.layer.rpartition('.')[2]}]"
    fields = _fields(entry) | vars(part)
    fields.update(name=name, declared=False, owner=entry.owner_name)
    return Piece(**fields, entry=entry, part=part)


def _fields(entry: Entry) -> dict[str, Any]:
    return dict(zip(_FIELDS, _values_of(entry)))
