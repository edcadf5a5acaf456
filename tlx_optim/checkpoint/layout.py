"""Layouts that users declare where a layer's type does not tell."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from tlx_optim.checkpoint.entry import Entry, Part
from tlx_optim.common import arguments
from tlx_optim.layers.arrangement import arrangement
from tlx_optim.layers.description import dotted
from tlx_optim.layers.roles import Role
from tlx_optim.patterns import matches


@dataclass(frozen=True)
class Layout:
    """Says that a checkpoint holds a tensor as `tensor.transpose(axes).reshape(shape)`.

    `Layout()` means "as it is", and `Layout(axes=(1, 0))` "transposed". Pass layouts to `save` and
    `load` as `layouts={"name pattern": layout}`, or to `register_layer`.

    Args:
        axes: A permutation of the tensor's axes; None keeps their order.
        shape: The shape after that, which may hold one -1; None keeps it.
    """

    axes: Sequence[int] | None = None
    shape: Sequence[int] | None = None

    def __post_init__(self) -> None:
        axes, shape = _integers("axes", self.axes, 0), _integers("shape", self.shape, -1)
        if axes is not None and sorted(axes) != list(range(len(axes))):
            raise ValueError(f"axes must hold each of 0 to {len(axes) - 1} once, got {axes}")
        if shape is not None and shape.count(-1) > 1:
            raise ValueError(f"shape may hold only one -1, got {shape}")
        object.__setattr__(self, "axes", axes)
        object.__setattr__(self, "shape", shape)

    @staticmethod
    def after_flatten(channels: int, *, channels_last: bool) -> Layout:
        """The layout of a dense layer that reads flattened feature maps.

        Args:
            channels: The number of feature maps.
            channels_last: Whether this model flattens (height, width, channels), as Keras usually
                does, or (channels, height, width), as the other frameworks usually do.
        """
        return _AfterFlatten(
            channels=arguments.integer("channels", channels, at_least=1),
            channels_last=arguments.flag("channels_last", channels_last),
        )

    def _selects(self, entry: Entry, pattern: str) -> bool:
        return matches(entry.name, pattern) or matches(entry.labelled(entry.name), pattern)

    def _applied_to(self, entry: Entry) -> Entry:
        return replace(arranged(entry, self.axes, self.shape), declared=True, flipped=False)


@dataclass(frozen=True, repr=False)
class _AfterFlatten(Layout):
    channels: int = 1
    channels_last: bool = False

    def __repr__(self) -> str:
        return f"Layout.after_flatten({self.channels}, channels_last={self.channels_last})"

    def _selects(self, entry: Entry, pattern: str) -> bool:
        layers = entry.layer, entry.labelled(entry.layer)
        named = super()._selects(entry, pattern) or any(matches(x, pattern) for x in layers)
        return named and entry.is_dense_weight

    def _applied_to(self, entry: Entry) -> Entry:
        if entry.shape[1] % self.channels:
            raise ValueError(
                f"{entry.name!r} has {entry.shape[1]} inputs, which {self.channels} channels "
                "cannot fill"
            )
        return replace(entry, channels=self.channels, channels_last=self.channels_last)


def declare(entries: Sequence[Entry], layouts: Mapping[str, Layout] | None) -> list[Entry]:
    """Apply `layouts` to the entries that their patterns match. The last match wins."""
    if layouts is not None and not isinstance(layouts, Mapping):
        raise TypeError(f"layouts must be a dict of name pattern -> Layout, got {layouts!r}")
    result = list(entries)
    for pattern, layout in (layouts or {}).items():
        if not isinstance(pattern, str) or not isinstance(layout, Layout):
            raise TypeError(
                f"layouts must map name patterns to Layouts, got {pattern!r}: {layout!r}"
            )
        selected = [i for i, entry in enumerate(entries) if layout._selects(entry, pattern)]
        if not selected:
            what = "dense layer" if isinstance(layout, _AfterFlatten) else "tensor"
            hint = arguments.suggestion(pattern, (entry.name for entry in entries))
            raise ValueError(f"the layout pattern {pattern!r} matches no {what}. {hint}")
        for index in selected:
            result[index] = layout._applied_to(entries[index])
    return result


def arranged(entry: Entry, axes: Sequence[int] | None, shape: Sequence[int] | None) -> Entry:
    """`entry`, stored as `native.transpose(axes).reshape(shape)`."""
    axes, stored = arrangement(entry.name, entry.native_shape, axes, shape)
    return replace(entry, axes=axes, shape=stored)


def part_of(entry: Entry, layer: str, kind: str, role: Role) -> Part:
    """What `role` makes of a tensor, in the layer of that dotted name."""
    whole = arranged(entry, role.axes, role.shape)
    rows: tuple[int, ...] = ()
    if role.of > 1:
        size = whole.shape[0] // role.of
        rows = tuple(size * edge for block in role.blocks for edge in (block, block + 1))
    return Part(dotted(layer, role.part), kind, role.name, whole.axes, whole.shape, rows)


def _integers(name: str, values: Sequence[int] | None, at_least: int) -> tuple[int, ...] | None:
    if values is None:
        return None
    if not isinstance(values, tuple | list):
        raise TypeError(f"{name} must be a tuple of integers, got {values!r}")
    return tuple(arguments.integer(name, value, at_least=at_least) for value in values)
