"""`Entry`: the description of one tensor, in a file or in a model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from tlx_optim.common import arguments
from tlx_optim.layers.layout import SAME, Layout, Sizes, taken_shape
from tlx_optim.layers.roles import COUNTS, Role, dotted
from tlx_optim.patterns import matches


@dataclass(frozen=True)
class TensorPart:
    """What a tensor, or some of its rows, is to a layer: a fused projection has three parts."""

    layer: str
    kind: str
    role: str
    #: Takes the part from the model's tensor, in the layout that all frameworks share.
    layout: Layout


@dataclass(frozen=True)
class Entry:
    """Describes one tensor. docs/checkpoints.md explains each field, as a file stores them all."""

    name: str
    layer: str
    layer_type: str
    kind: str | None
    role: str
    buffer: bool
    dtype: str
    #: The shape that the model gives it. A file calls this "native_shape".
    model_shape: Sizes
    #: Turns the model's tensor into the array that a checkpoint stores.
    layout: Layout
    #: Whether the user gave `layout`, with `layouts=`.
    declared: bool = False
    channels_last: bool = False
    parts: tuple[TensorPart, ...] = ()
    owner: str | None = None  # None means `layer`.
    label: str | None = None  # None means the owner's name.
    settings: Mapping[str, Any] = field(default_factory=dict)
    keys: tuple[str, ...] = ()  # Empty means `name` alone.
    made: int | None = None
    #: For a frozen weight that the file leaves out: the sums that recognize it in a model.
    left_out: tuple[float, ...] = ()
    #: Which parts of its dotted name, by index, name a step of a chain of layers.
    chained: tuple[int, ...] = ()
    #: For a stack, which holds this tensor of several layers: the axes that count its members.
    stack: tuple[int, ...] = ()
    #: For a stack: the entry that one member would have if it stood alone, under the same name.
    member: "Entry | None" = None

    @cached_property
    def shape(self) -> Sizes:
        """The shape after `layout`."""
        return taken_shape(self.layout, self.model_shape)

    @property
    def is_stored_as_held(self) -> bool:
        """Whether `layout` leaves the tensor as it is."""
        return self.layout == SAME.resolve(self.model_shape)

    @property
    def channels(self) -> int | None:
        """The number of feature maps, if the user declared that the layer reads them flattened."""
        return self.layout.channels

    @property
    def is_dense_weight(self) -> bool:
        return self.kind == "dense" and self.role == "weight" and len(self.shape) == 2

    @property
    def is_optional(self) -> bool:
        """Whether it is a batch norm's count of batches, which only some frameworks keep."""
        return self.role in COUNTS and self.kind == "batch_norm"

    @property
    def owner_name(self) -> str:
        """The name of the layer whose call uses the tensor."""
        return self.layer if self.owner is None else self.owner

    def labelled(self, name: str) -> str:
        """Returns the name of this tensor or of its layer as its framework would spell it."""
        if self.label is None or not f"{name}.".startswith(f"{self.owner_name}."):
            return name
        return dotted(self.label, name[len(self.owner_name) + 1 :])

    def with_layout(self, layout: Layout) -> "Entry":
        """Returns this entry with another layout. It is a ValueError if that does not fit."""
        return replace(self, layout=layout.resolve(self.model_shape, self.name))

    def as_part(self, owner: str, kind: str, role: Role) -> TensorPart:
        """Returns the part that this tensor is if it has `role` in the layer named `owner`."""
        layout = role.layout.resolve(self.model_shape, self.name)
        return TensorPart(dotted(owner, role.part), kind, role.name, layout)


def plain_entry(name: str, shape: Sizes, dtype: str) -> Entry:
    """Returns the entry of a tensor that belongs to no layer, and is stored as it is."""
    return Entry(name, "", "", None, name, False, dtype, shape, SAME.resolve(shape))


def declare(entries: Sequence[Entry], layouts: Mapping[str, Layout] | None) -> list[Entry]:
    """Applies the user's `layouts=` to the entries that its patterns match. The last match wins."""
    if layouts is not None and not isinstance(layouts, Mapping):
        raise TypeError(f"layouts must be a dict of name pattern -> Layout, got {layouts!r}")
    result = list(entries)
    for pattern, layout in (layouts or {}).items():
        if not isinstance(pattern, str) or not isinstance(layout, Layout):
            raise TypeError(
                f"layouts must map name patterns to Layouts, got {pattern!r}: {layout!r}"
            )
        if layout.rows or (layout.channels and (layout.axes or layout.shape or layout.flipped)):
            raise ValueError(
                f"layouts takes a Layout(axes, shape) or a Layout.after_flatten(...), got {layout}"
            )
        selected = [i for i, entry in enumerate(entries) if _selects(pattern, layout, entry)]
        if not selected:
            what = "dense layer" if layout.channels else "tensor"
            hint = arguments.suggestion(pattern, (entry.name for entry in entries))
            raise ValueError(f"the layout pattern {pattern!r} matches no {what}. {hint}")
        for index in selected:
            result[index] = _declared(entries[index], layout)
    return result


def _selects(pattern: str, layout: Layout, entry: Entry) -> bool:
    """A flatten is declared for a dense layer or its weight, and any other layout for a tensor."""
    if layout.channels and not entry.is_dense_weight:
        return False
    names = [entry.name, entry.layer] if layout.channels else [entry.name]
    return any(matches(name, pattern) or matches(entry.labelled(name), pattern) for name in names)


def _declared(entry: Entry, layout: Layout) -> Entry:
    if not layout.channels:
        return replace(entry.with_layout(layout), declared=True)
    after_flatten = replace(layout, axes=entry.layout.axes, shape=entry.layout.shape)
    return replace(entry.with_layout(after_flatten), channels_last=layout.channels_last)
