"""Layouts that users declare where a layer's type does not tell."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tlx_optim.checkpoint.entry import Entry, Part
from tlx_optim.common import arguments
from tlx_optim.layers.layout import Layout
from tlx_optim.layers.roles import Role, dotted
from tlx_optim.patterns import matches


def _selects(layout: Layout, entry: Entry, pattern: str) -> bool:
    names = [entry.name, entry.layer] if layout.channels else [entry.name]
    named = any(matches(x, pattern) or matches(entry.labelled(x), pattern) for x in names)
    return named and (entry.is_dense_weight or not layout.channels)


def _applied(layout: Layout, entry: Entry) -> Entry:
    if not layout.channels:
        return replace(arranged(entry, layout.axes, layout.shape), declared=True, flipped=False)
    layout.resolve(entry.shape, entry.name)
    return replace(entry, channels=layout.channels, channels_last=layout.channels_last)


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
        selected = [i for i, entry in enumerate(entries) if _selects(layout, entry, pattern)]
        if not selected:
            what = "dense layer" if layout.channels else "tensor"
            hint = arguments.suggestion(pattern, (entry.name for entry in entries))
            raise ValueError(f"the layout pattern {pattern!r} matches no {what}. {hint}")
        for index in selected:
            result[index] = _applied(layout, entries[index])
    return result


def arranged(entry: Entry, axes: Sequence[int] | None, shape: Sequence[int] | None) -> Entry:
    """`entry`, stored as `native.transpose(axes).reshape(shape)`."""
    source = entry.native_shape
    layout = Layout(axes, shape).resolve(source, entry.name)
    return replace(entry, axes=layout.axes_for(source), shape=layout.shape_for(source))


def part_of(entry: Entry, layer: str, kind: str, role: Role) -> Part:
    """What `role` makes of a tensor, in the layer of that dotted name."""
    whole = arranged(entry, role.layout.axes, role.layout.shape)
    rows = sum(role.layout.resolve(entry.native_shape).rows, ())
    return Part(dotted(layer, role.part), kind, role.name, whole.axes, whole.shape, rows)
