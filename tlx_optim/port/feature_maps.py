"""Dense layers beside feature maps, which frameworks flatten in different orders."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

from tlx_optim.checkpoint.text import listed
from tlx_optim.port.matches import Match

_CONVOLUTIONS = ("conv", "conv_transpose")
#: Besides dense layers, the kinds whose tensors run along the last axis of their input.
ELEMENTWISE = ("batch_norm", "layer_norm", "rms_norm", "prelu")
_COLOURS, _SMALLEST_IMAGE = 3, 8


def with_norms_reordered(
    matches: Sequence[Match], same_framework: bool
) -> tuple[list[Match], list[str]]:
    """A norm between a declared flatten and its dense layer takes the same order; and doubts."""
    result, doubts = list(matches), []
    kinds = ("dense", *_CONVOLUTIONS)
    widths = {x.wanted.shape[0] for x in matches if x.wanted.kind in kinds}
    for dense in matches:
        saved, wanted = dense.saved, dense.wanted
        channels = saved.channels or wanted.channels
        if not channels or saved.channels_last == wanted.channels_last:
            continue
        size = wanted.shape[-1]
        if (same_framework and not (saved.channels and wanted.channels)) or size == channels:
            continue
        norms = [
            place
            for place, x in enumerate(matches)
            if x.wanted.kind in ELEMENTWISE and x.saved.shape == x.wanted.shape == (size,)
        ]
        if norms and size in widths:
            doubts.append(
                f"{listed([matches[place].wanted.name for place in norms])} were not reordered, "
                f"which is wrong if they lie between the flatten and {wanted.name!r}. Save and "
                "load with probe="
            )
        for place in () if size in widths else norms:
            outer = size // channels if saved.channels_last else channels
            result[place] = replace(matches[place], outer=outer)
    return result, doubts


def doubts(matches: Sequence[Match]) -> Iterator[str]:
    """One for each dense layer that seems to read or write them in another order of channels."""
    weights = [x for x in matches if x.wanted.role == "weight" and len(x.wanted.shape) > 1]
    if weights and weights[0].wanted.is_dense_weight:
        pixels, rest = divmod(weights[0].wanted.shape[1], _COLOURS)
        if not rest and math.isqrt(pixels) ** 2 == pixels >= _SMALLEST_IMAGE**2:
            yield from _flatten(weights[0], _COLOURS, "has the inputs of a colour image")
    for first, second in pairwise(weights):
        if first.wanted.kind in _CONVOLUTIONS and second.wanted.is_dense_weight:
            channels = first.wanted.shape[first.wanted.kind != "conv"]
            yield from _flatten(second, channels, "follows a convolution")
        elif first.wanted.is_dense_weight and second.wanted.kind in _CONVOLUTIONS:
            yield from _unflatten(first, second)


def _flatten(dense: Match, channels: int, sign: str) -> Iterator[str]:
    saved, wanted = dense.saved, dense.wanted
    is_settled = dense.outer or any(x.channels or x.declared for x in (saved, wanted))
    differ = saved.is_dense_weight and saved.channels_last != wanted.channels_last
    if differ and _is_multiple(wanted.shape[1], channels) and not is_settled:
        yield (
            f"{wanted.name!r} {sign}, and the two models order their channels differently. If it "
            "reads flattened feature maps, its inputs arrive in the wrong order: load with "
            f"layouts={{{wanted.name!r}: tlx_optim.Layout.after_flatten({channels}, "
            f"channels_last={wanted.channels_last})}}, or save and load with probe="
        )


def _unflatten(dense: Match, conv: Match) -> Iterator[str]:
    channels = conv.wanted.shape[conv.wanted.kind == "conv"]
    differ = conv.saved.channels_last != conv.wanted.channels_last
    if differ and _is_multiple(dense.wanted.shape[0], channels):
        yield (
            f"{dense.wanted.labelled(dense.wanted.layer)!r} comes before a convolution, and the "
            "two models order their channels differently. If its outputs become feature maps, "
            "reshape them as the saved model did, and then move the channels. A probe= checks that"
        )


def _is_multiple(size: int, channels: int) -> bool:
    return 0 < channels < size and size % channels == 0
