"""Pairs of a file's pieces and a model's, and how two layers that belong together make them."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from tlx_optim.layers.roles import GATES, RECURRENT, of_gate
from tlx_optim.port.names import spelling
from tlx_optim.port.pieces import Layer, Piece

T = TypeVar("T")
HINT = (
    'Pair them with names={"name in the file": "name in the model"}, or save and load with probe=.'
)


@dataclass(frozen=True)
class Match:
    saved: Piece  # gives the optimizer's state
    wanted: Piece
    by: str
    #: The pieces that add up to the value, where that is not `saved` alone.
    summed: tuple[Piece, ...] | None = None
    #: What a probe found: the order in which to take the axes of a tensor of unknown layout...
    axes: tuple[int, ...] | None = None
    #: ...or, after a flatten, the size of the axis that the file has outside and the model inside.
    outer: int | None = None

    @property
    def terms(self) -> tuple[Piece, ...]:
        return (self.saved,) if self.summed is None else self.summed


def match_roles(saved: Layer, wanted: Layer, by: str) -> list[Match]:
    if saved.kind and wanted.kind and saved.kind != wanted.kind:
        raise ValueError(
            f"{saved.label!r} is a {saved.kind} layer in the file, but {wanted.label!r} is a "
            f"{wanted.kind} layer in the model"
        )
    matches = [Match(*pair, by) for pair in unique(saved.pieces, wanted.pieces, lambda x: x.role)]
    rest = unmatched(saved.pieces, wanted.pieces, matches)
    if saved.kind and wanted.kind:
        gates = ["", *(of_gate(gate, "") for gate in GATES)] if saved.kind in RECURRENT else []
        return matches + [match for gate in gates for match in _biases(*rest, by, gate)]
    # An unknown layer's roles are only its attribute names, which frameworks spell differently.
    matches += [Match(*pair, by) for pair in unique(*rest, lambda x: spelling(x.role))]
    ours, theirs = unmatched(*rest, matches)
    if len(ours) == len(theirs) == 1:
        matches.append(Match(ours[0], theirs[0], "order"))
    return matches


def _biases(saved: Sequence[Piece], wanted: Sequence[Piece], by: str, gate: str) -> list[Match]:
    """Two biases that are only ever added have one gradient, and so the same slots."""
    ours, theirs = (
        {x.role.removeprefix(gate): x for x in side if x.role.startswith(gate)}
        for side in (saved, wanted)
    )
    both = {"input_bias", "hidden_bias"}
    if both <= ours.keys() and "bias" in theirs:
        first, second = ours["input_bias"], ours["hidden_bias"]
        return [Match(first, theirs["bias"], by, summed=(first, second))]
    if "bias" in ours and both <= theirs.keys():
        return [
            Match(ours["bias"], theirs["input_bias"], by),
            Match(ours["bias"], theirs["hidden_bias"], by, summed=()),
        ]
    return []


def unmatched(
    saved: Sequence[Piece], wanted: Sequence[Piece], matches: Sequence[Match]
) -> tuple[list[Piece], list[Piece]]:
    used = {piece.name for item in matches for piece in (item.saved, *item.terms)}
    filled = {item.wanted.name for item in matches}
    return [x for x in saved if x.name not in used], [x for x in wanted if x.name not in filled]


def unique(
    saved: Sequence[T], wanted: Sequence[T], key: Callable[[T], Hashable]
) -> list[tuple[T, T]]:
    """The pairs whose key occurs exactly once on each side."""
    sides: dict[Hashable, tuple[list[T], list[T]]] = defaultdict(lambda: ([], []))
    for side, items in enumerate((saved, wanted)):
        for item in items:
            sides[key(item)][side].append(item)
    return [(a[0], b[0]) for a, b in sides.values() if len(a) == len(b) == 1]
