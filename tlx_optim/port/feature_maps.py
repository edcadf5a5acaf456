"""Finds dense layers that read or write feature maps, which frameworks flatten differently."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tlx_optim.common.text import listed
from tlx_optim.layers.roles import CONVOLUTIONS, ELEMENTWISE, RECURRENT
from tlx_optim.port.allow import Risk
from tlx_optim.port.matches import Match
from tlx_optim.port.pieces import Piece

_COLOURS, _SMALLEST_IMAGE = 3, 8
#: Far more often the width of a transformer than a colour image of 16 x 16.
_NO_IMAGE = 768
_PROBE = "save and load with probe="


def with_norms_reordered(
    matches: Sequence[Match], same_framework: bool
) -> tuple[list[Match], list[Risk]]:
    """Reorders each norm that lies between a declared flatten and its dense layer.

    Returns the new matches, and a risk for each norm that may as well lie somewhere else.
    """
    result, risks = list(matches), []
    kinds = ("dense", *CONVOLUTIONS)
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
            names = listed([matches[place].wanted.name for place in norms])
            finding = (
                f"{names} keep the file's order, which is wrong if they lie between the flatten "
                f"and {wanted.name!r}"
            )
            risks.append(Risk("flatten", finding, f"To find out, {_PROBE}"))
            continue
        for place in norms:
            outer = size // channels if saved.channels_last else channels
            result[place] = replace(matches[place], outer=outer)
    return result, risks


def risks(matches: Sequence[Match]) -> Iterator[Risk]:
    """Yields a risk for each layer that seems to use feature maps in another order of channels."""
    by_name = {x.wanted.name: x for x in matches}
    pieces = [x.wanted for x in matches]
    weights = _weights(pieces)
    for piece, channels, evidence in readers(pieces):
        match, saved = by_name[piece.name], by_name[piece.name].saved
        is_settled = match.outer or any(x.channels or x.declared for x in (saved, piece))
        differ = saved.kind == piece.kind and saved.channels_last != piece.channels_last
        if differ and not is_settled:
            yield _flatten(piece, channels, evidence)
    for first, second in zip(weights, weights[1:]):
        if first.is_dense_weight and second.kind in CONVOLUTIONS:
            yield from _unflatten(first, by_name[second.name])


def readers(pieces: Sequence[Piece]) -> Iterator[tuple[Piece, int, str]]:
    """Yields each weight that may read flattened maps, with their channels and the evidence."""
    weights = _weights(pieces)
    convolutions = [x for x in weights if x.kind in CONVOLUTIONS]
    if weights and weights[0].is_dense_weight:
        size = weights[0].shape[1]
        pixels, rest = divmod(size, _COLOURS)
        is_square = not rest and math.isqrt(pixels) ** 2 == pixels >= _SMALLEST_IMAGE**2
        if is_square and size != _NO_IMAGE:
            yield weights[0], _COLOURS, "has the inputs of a colour image"
    # The widths that other layers put out, with half of a gated one's, and both of an RNN's.
    widths = {x.shape[0] // n for x in weights if x.is_dense_weight for n in (1, 2)}
    widths |= {x.shape[1] for x in weights if x.kind == "embedding"}
    widths |= {x.shape[1] * n for x in pieces if _is_hidden(x) for n in (1, 2)}
    # Outside a chain, a layer may be listed before the convolution that it follows.
    last = convolutions[-1] if convolutions and not weights[0].chained else None
    for before, piece in zip([None, *weights], weights):
        if piece.kind in CONVOLUTIONS:
            last = piece
        elif last and piece.kind in ("dense", *RECURRENT):
            channels, size = _channels(last), piece.shape[1]
            if _is_multiple(size, channels) and (before is last or size not in widths):
                yield piece, channels, "follows a convolution"


def _weights(pieces: Sequence[Piece]) -> list[Piece]:
    """Returns the pieces that multiply a layer's input."""
    return [
        x for x in pieces if len(x.shape) > 1 and (x.role == "weight" or "input_weight" in x.role)
    ]


def _is_hidden(piece: Piece) -> bool:
    return piece.role.endswith("hidden_weight") and len(piece.shape) == 2


def _channels(conv: Piece) -> int:
    """Returns the number of a convolution's output channels."""
    groups = conv.settings.get("groups")
    if conv.kind == "conv":
        return conv.shape[0]
    return conv.shape[1] * (groups if isinstance(groups, int) else 1)


def declaration(dense: Piece, channels: int) -> str:
    """Returns the argument with which a user declares that `dense` follows a flatten."""
    layout = f"tlx_optim.Layout.after_flatten({channels}, channels_last={dense.channels_last})"
    return f"layouts={{{dense.labelled(dense.entry.name)!r}: {layout}}}"


def _flatten(piece: Piece, channels: int, evidence: str) -> Risk:
    finding = (
        f"{piece.labelled(piece.name)!r} {evidence}, and the two models order their channels "
        "differently. If it reads flattened feature maps, its inputs arrive in the wrong order"
    )
    if piece.entry.is_dense_weight:
        remedy = f"To reorder them, pass {declaration(piece, channels)}, or {_PROBE}"
    else:
        remedy = f"Flatten them as the saved model did, and {_PROBE}"
    return Risk("flatten", finding, remedy)


def _unflatten(dense: Piece, conv: Match) -> Iterator[Risk]:
    channels = conv.wanted.shape[1 if conv.wanted.kind == "conv" else 0]
    differ = conv.saved.channels_last != conv.wanted.channels_last
    if differ and _is_multiple(dense.shape[0], channels):
        yield Risk(
            "flatten",
            f"{dense.labelled(dense.layer)!r} comes before a convolution, and the two models order "
            "their channels differently. If its outputs become feature maps, the model must "
            "reshape them as the saved one did, and then move the channels",
            f"To check that, {_PROBE}",
        )


def _is_multiple(size: int, channels: int) -> bool:
    return 1 < channels < size and size % channels == 0
