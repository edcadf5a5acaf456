"""How far a model's gradients are from those that a probe recorded."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from tlx_optim.port.transfer import Transfer
from tlx_optim.port.trial import owner_title

#: A gradient this far below the largest may be only rounding, as that of a key's bias is.
_NEGLIGIBLE = 1e-3


def gradient_errors(
    recorded: Collection[str],
    found: Mapping[str, np.ndarray],
    moves: Sequence[Transfer],
    order: Sequence[str],
) -> list[tuple[str, float]]:
    """Each tensor's layer, in that `order`, with the error as a share of the gradient's norm."""
    norms = []
    for move in moves:
        if move.wanted.name in found and all(x.saved.entry.name in recorded for x in move.matches):
            expected = move.gradient()
            error = np.linalg.norm(found[move.wanted.name] - expected)
            norms.append((owner_title(move.wanted), float(error), float(np.linalg.norm(expected))))
    floor = _NEGLIGIBLE * max((norm for *_, norm in norms), default=0) + 1e-300
    place = {layer: index for index, layer in enumerate(order)}
    norms.sort(key=lambda item: place.get(item[0], -1))
    return [(layer, error / max(norm, floor)) for layer, error, norm in norms]
