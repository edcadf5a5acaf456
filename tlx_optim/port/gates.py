"""Recurrent layers whose tensors do not divide as those of the other side do."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from tlx_optim.checkpoint.entry import Entry, Part
from tlx_optim.layers.roles import GATES, of_gate
from tlx_optim.port.matches import Match


def cut_alike(
    saved: Sequence[Entry], wanted: Sequence[Entry]
) -> tuple[Sequence[Entry], Sequence[Entry]]:
    """If some LSTM has a tensor for each gate, every LSTM's tensors are cut into their gates."""
    if not any(map(_is_one_gate, (x for entry in (*saved, *wanted) for x in entry.parts))):
        return saved, wanted
    saved, wanted = (
        [replace(x, parts=tuple(gate for part in x.parts for gate in _gates(part))) for x in side]
        for side in (saved, wanted)
    )
    return saved, wanted


def check_bias(match: Match, read: Callable[[Entry], np.ndarray]) -> None:
    """A GRU's reset gate scales the last third of its hidden bias, which no other can take in."""
    if match.saved.kind == "gru" and match.summed and not match.summed[-1].left_out:
        hidden = match.summed[-1]
        if np.split(hidden.take(read(hidden.entry)), 3)[-1].any():
            raise ValueError(
                f"{match.wanted.owner_name or 'the model'!r} cannot compute what the file's layer "
                f"did: it has no hidden bias, and that of the new gate in {hidden.name!r} is not 0"
            )


def _is_one_gate(part: Part) -> bool:
    return part.kind == "lstm" and part.role.startswith(tuple(of_gate(x, "") for x in GATES))


def _gates(part: Part) -> list[Part]:
    if part.kind != "lstm" or part.role == "projection" or _is_one_gate(part):
        return [part]
    size = part.shape[0] // len(GATES)
    return [
        replace(part, role=of_gate(gate, part.role), rows=(index * size, (index + 1) * size))
        for index, gate in enumerate(GATES)
    ]
