"""How a stored array becomes the one that the loading model holds."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tlx_optim.checkpoint.entry import Entry, channels_to_front
from tlx_optim.checkpoint.matching import Match


class Conversion(NamedTuple):
    apply: Callable[[np.ndarray], np.ndarray]
    description: str


def plan(saved: Entry, wanted: Entry, *, same_framework: bool, bare: bool) -> Conversion:
    """Decide from the layers' types and the declarations. Shapes only confirm the decision."""
    if _keeps_native_layout(saved, wanted, same_framework, bare):
        _check_shape(saved, wanted, saved.native_shape, wanted.native_shape)
        return Conversion(saved.to_native, "unchanged")
    if not wanted.declared:
        if not (saved.kind or saved.declared):
            raise _unknown_layout(saved, "the file's", wanted)
        if not (wanted.kind or bare):
            raise _unknown_layout(wanted, "the model's", wanted)
    _check_shape(saved, wanted, saved.shape, wanted.shape)
    channels = wanted.channels or saved.channels
    if channels:
        return _after_flatten(saved, wanted, channels, same_framework)
    return Conversion(wanted.to_native, _described(saved, wanted))


def _keeps_native_layout(saved: Entry, wanted: Entry, same_framework: bool, bare: bool) -> bool:
    """Whether the model gets the array exactly as the saving side held it."""
    if wanted.declared:
        # A script may declare layouts for one port, and later resume from files of its own.
        same_type = bare or saved.layer_type == wanted.layer_type
        return same_framework and same_type and not saved.declared
    if bare:
        return same_framework or not saved.declared
    return same_framework and saved.kind == wanted.kind and (saved.declared or not saved.kind)


def _after_flatten(saved: Entry, wanted: Entry, channels: int, same_framework: bool) -> Conversion:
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
        description = moved if description == "unchanged" else f"{description}, {moved}"
    return Conversion(apply, description)


def undeclared_flattens(matches: Sequence[Match]) -> Iterator[str]:
    """A warning for each dense layer that seems to read feature maps in another channel order."""
    channels = None
    for saved, wanted, _ in matches:
        if wanted.kind in ("conv", "conv_transpose") and len(wanted.shape) > 2:
            channels = wanted.shape[0 if wanted.kind == "conv" else 1]
        elif wanted.is_dense_weight:
            inputs = wanted.shape[1]
            declared = saved.channels or wanted.channels or saved.declared or wanted.declared
            differ = saved.is_dense_weight and saved.channels_last != wanted.channels_last
            flattens = channels and inputs > channels and inputs % channels == 0
            if flattens and differ and not declared:
                yield (
                    f"{wanted.name!r} follows a convolution, and the two models order their "
                    "channels differently. If it reads flattened feature maps, its inputs arrive "
                    f"in the wrong order: load with layouts={{{wanted.name!r}: tlx_optim.Layout."
                    f"after_flatten({channels}, channels_last={wanted.channels_last})}}"
                )
            channels = None


def _described(saved: Entry, wanted: Entry) -> str:
    if saved.axes == wanted.axes and saved.native_shape == wanted.native_shape:
        return "unchanged"
    in_order = all(list(entry.axes) == sorted(entry.axes) for entry in (saved, wanted))
    verb = "reshaped" if in_order else "transposed"
    return f"{verb} {saved.native_shape} -> {wanted.native_shape}"


def _check_shape(
    saved: Entry, wanted: Entry, found: tuple[int, ...], needed: tuple[int, ...]
) -> None:
    if found != needed:
        layout = "" if needed == wanted.native_shape else " in the file's layout"
        raise ValueError(
            f"{saved.name!r} has the shape {found} in the file, but the model's {wanted.name!r} "
            f"needs {needed}{layout}"
        )


def _unknown_layout(entry: Entry, whose: str, wanted: Entry) -> ValueError:
    return ValueError(
        f"the layout of {whose} {entry.name!r}, in a layer of type {entry.layer_type!r}, is "
        "unknown, so it cannot move to another framework or kind of layer. Declare it: load with "
        f"layouts={{{wanted.name!r}: tlx_optim.Layout()}} if the model takes it as the file holds "
        "it, or give Layout the axes that turn the model's tensor into the file's"
    )
