"""How a piece of a file becomes the one that the loading model holds."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tlx_optim.checkpoint.entry import Entry, channels_to_front, swap_inputs
from tlx_optim.port.matches import Match
from tlx_optim.port.matching import Rules
from tlx_optim.port.pieces import Piece

UNCHANGED = "unchanged"


class Conversion(NamedTuple):
    apply: Callable[[np.ndarray], np.ndarray]
    description: str


def plan(match: Match, rules: Rules) -> Conversion:
    """Decide from the layers' types and the declarations. Shapes only confirm the decision."""
    saved, wanted = match.saved, match.wanted
    if match.axes is not None:
        return _as_found(saved, wanted, match.axes)
    if (outer := match.outer) is not None:
        description = _and(_described(saved, wanted), "another flatten order")
        return Conversion(lambda x: wanted.to_native(swap_inputs(x, outer)), description)
    bare = rules.containers != ("model", "model")
    if _keeps_native_layout(saved, wanted, rules.same_framework, bare) and not saved.part:
        _check_shape(saved, wanted, saved.native_shape, wanted.native_shape)
        return Conversion(saved.to_native, UNCHANGED)
    if not wanted.declared and not (saved.is_known and (wanted.kind or bare)):
        return _by_shape(saved, wanted)
    _check_shape(saved, wanted, saved.shape, wanted.shape)
    channels = wanted.channels or saved.channels
    if channels:
        return _after_flatten(saved, wanted, channels, rules.same_framework)
    return Conversion(wanted.to_native, _described(saved, wanted))


def _by_shape(saved: Piece, wanted: Piece) -> Conversion:
    """A tensor of an unknown layer moves only if its shape leaves one way to take it."""
    ours, theirs = ([size for size in x.shape if size != 1] for x in (saved, wanted))
    is_plain = all(x.part or not x.parts for x in (saved, wanted))
    if ours != theirs or len(set(ours)) < len(ours) or not is_plain:
        if saved.sizes != wanted.sizes and len(ours) == len(theirs) <= 1:
            _check_shape(saved, wanted, saved.shape, wanted.shape)
        if saved.is_known:
            raise _unknown_layout(wanted, "the model's", wanted)
        raise _unknown_layout(saved, "the file's", wanted)
    return _as_found(saved, wanted, tuple(range(len(ours))))


def _as_found(saved: Piece, wanted: Piece, axes: tuple[int, ...]) -> Conversion:
    def apply(stored: np.ndarray) -> np.ndarray:
        return wanted.to_native(stored.squeeze().transpose(axes).reshape(wanted.shape))

    if list(axes) == sorted(axes):
        description = _described(saved, wanted)
        orders = {x.channels if x.channels_last else None for x in (saved, wanted)}
        if len(orders) > 1:  # One side's declared flatten reorders the inputs.
            description = _and(description, "another flatten order")
        return Conversion(apply, description)
    return Conversion(apply, f"axes {axes} of {saved.shape}")


def _and(description: str, more: str) -> str:
    return more if description is UNCHANGED else f"{description}, {more}"


def _keeps_native_layout(saved: Entry, wanted: Entry, same_framework: bool, bare: bool) -> bool:
    """Whether the model gets the array exactly as the saving side held it."""
    if wanted.declared:
        # A script may declare layouts for one port, and later resume from files of its own.
        same_type = bare or saved.layer_type == wanted.layer_type
        return same_framework and same_type and not saved.declared
    if bare:
        return same_framework or not saved.declared
    return same_framework and saved.kind == wanted.kind and (saved.declared or not saved.kind)


def _after_flatten(saved: Piece, wanted: Piece, channels: int, same_framework: bool) -> Conversion:
    if saved.channels not in (None, channels):
        raise ValueError(
            f"{wanted.name!r} is declared to read {channels} channels, but {saved.name!r} was "
            f"saved with {saved.channels}"
        )
    if same_framework and not (saved.channels and wanted.channels):
        # One declaration within one framework: both sides are taken to flatten alike.
        order = (saved if saved.channels else wanted).channels_last
        saved, wanted = replace(saved, channels_last=order), replace(wanted, channels_last=order)
    target = replace(wanted, channels=channels)

    def apply(stored: np.ndarray) -> np.ndarray:
        if saved.channels_last and not saved.channels:
            stored = channels_to_front(stored, channels)
        return target.to_native(stored)

    description = _described(saved, wanted)
    if saved.channels_last != wanted.channels_last:
        moved = f"inputs to channels {'last' if wanted.channels_last else 'first'}"
        description = _and(description, moved)
    return Conversion(apply, description)


def _described(saved: Piece, wanted: Piece) -> str:
    """What happens to the whole tensors."""
    layouts = [(x.entry.native_shape, (x.part or x).axes) for x in (saved, wanted)]
    rows = [x.part.rows if x.part else () for x in (saved, wanted)]
    if layouts[0] == layouts[1] and rows[0] == rows[1]:
        return UNCHANGED if saved.flipped == wanted.flipped else "flipped"
    verb = "reshaped" if all(list(axes) == sorted(axes) for _, axes in layouts) else "transposed"
    if any(rows):
        counts = [len(x.parts) for x in (saved, wanted)]
        verb = (
            "split" if counts[0] > counts[1] else "joined" if counts[0] < counts[1] else "reordered"
        )
    verb = verb if saved.flipped == wanted.flipped else f"flipped and {verb}"
    return f"{verb} {layouts[0][0]} -> {layouts[1][0]}"


def _check_shape(
    saved: Entry, wanted: Entry, found: tuple[int, ...], needed: tuple[int, ...]
) -> None:
    if found != needed:
        layout = "" if needed == wanted.native_shape else " in the file's layout"
        raise ValueError(
            f"{saved.name!r} has the shape {found} in the file, but the model's {wanted.name!r} "
            f"needs {needed}{layout}. To keep a new layer as it is, name it in skip="
        )


def _unknown_layout(entry: Entry, whose: str, wanted: Entry) -> ValueError:
    return ValueError(
        f"the layout of {whose} {entry.name!r}, in a layer of type {entry.layer_type!r}, is "
        "unknown, so it cannot move to another framework or kind of layer. Declare it: load with "
        f"layouts={{{wanted.name!r}: tlx_optim.Layout()}} if the model takes it as the file holds "
        "it, or give Layout the axes that turn the model's tensor into the file's. Or describe the "
        "layer with tlx_optim.register_layer, or save and load with probe="
    )
