"""What may be wrong with a port that no error has stopped. Each doubt becomes a warning."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from tlx_optim.checkpoint.text import listed
from tlx_optim.port import feature_maps
from tlx_optim.port.matches import Match
from tlx_optim.port.matching import Rules, as_made
from tlx_optim.port.names import spelling, words
from tlx_optim.port.pieces import Layer, Piece, layers_of
from tlx_optim.port.settings import Difference

Pair = tuple[Layer, Layer]
_CHECK = "To check the port, save and load with probe=; or confirm the pairs with names="


def unproven(
    matches: Sequence[Match], in_file: Sequence[Piece], rules: Rules, frameworks: tuple[str, str]
) -> Iterator[str]:
    """For matches that no probe has checked."""
    if rules.containers == ("model", "model"):
        yield from _guessed_by_order(matches, in_file)
        yield from _unknown_layouts(matches, rules)
    elif not rules.same_framework:
        yield from _bare_squares(matches, frameworks)
    yield from feature_maps.doubts(matches)


def of_settings(differences: Iterable[Difference]) -> Iterator[str]:
    layers: dict[str, list[str]] = {}
    for difference in differences:
        layers.setdefault(str(difference), []).append(difference.layer)
    for text, names in layers.items():
        yield f"in {listed(names, 4)}, {text}"


def _guessed_by_order(matches: Sequence[Match], in_file: Sequence[Piece]) -> Iterator[str]:
    sides = layers_of(in_file), layers_of(x.wanted for x in matches)
    saved, wanted = ({x.name: layer for layer in side for x in layer.pieces} for side in sides)
    pairs: dict[Pair, str] = {}
    for match in matches:
        pairs.setdefault((saved[match.saved.name], wanted[match.wanted.name]), match.by)
    twins: dict[object, list[Pair]] = {}
    for (a, b), by in pairs.items():
        if by == "order" or (by == "name" and a.label != a.name and b.label != b.name):
            twins.setdefault((b.kind, b.sizes), []).append((a, b))
    parts = [Counter(layer.owner for layer in side if layer.kind) for side in sides]

    def names(a: Layer, b: Layer) -> tuple[tuple[str, ...], ...]:
        # The parts of one attention or recurrent layer always come in the same order.
        is_part = parts[0][a.owner] > 1 and parts[1][b.owner] > 1
        return tuple(words(x.owner if is_part else x.name) for x in (a, b))

    doubtful, rivalled = set(), set()
    for group in twins.values():
        named = [names(*pair) for pair in group]
        has_told_apart = len(set(named)) > 1
        for pair, (ours, theirs) in zip(group, named):
            if ours != theirs and ((ours and theirs) or has_told_apart):
                doubtful.add(pair)
        rivalled |= _in_another_order(group, sides[0])
    doubtful |= rivalled
    shown = [f"{a.title} -> {b.title}" for a, b in pairs if (a, b) in doubtful]
    shown += [
        f"{x.saved.name} -> {x.wanted.labelled(x.wanted.name)}"
        for x in matches
        if x.by != "names=" and not (x.saved.is_known or x.wanted.is_known)
        if spelling(x.saved.role) != spelling(x.wanted.role)
    ]
    others = [f"{a.title} -> {b.title}" for a, b in rivalled if (a, b) not in pairs]
    rival = (
        " The order of the graph and the order in which its layers were made disagree, and the "
        f"other gives {listed(sorted(others))}."
    )
    if shown:
        finding = f"these were matched only by their order: {listed(shown)}."
        yield f"{finding}{rival if others else ''} {_CHECK}"


def _in_another_order(twins: Sequence[Pair], in_file: Sequence[Layer]) -> set[Pair]:
    """Those that a graph pairs in one way, and the order of their making in another."""
    ours = {a for a, _ in twins}
    listings = [x for x in in_file if x in ours], [b for _, b in twins]
    return set(zip(*listings)) ^ set(zip(*map(as_made, listings)))


def _unknown_layouts(matches: Sequence[Match], rules: Rules) -> Iterator[str]:
    assumed, as_declared = [], []
    for match in matches:
        saved, wanted = match.saved, match.wanted
        if len(saved.sizes) < 2 or wanted.declared:
            continue
        if rules.same_framework and saved.kind == wanted.kind:
            continue
        if not (saved.is_known and wanted.kind) and spelling(saved.role) != spelling(wanted.role):
            assumed.append(wanted.labelled(wanted.name))
        elif saved.declared and not saved.kind and saved.axes == (0, 1) and _is_square(saved.shape):
            as_declared.append(wanted.labelled(wanted.name))
    if assumed:
        yield (
            f"the layouts of {listed(assumed)} are unknown, so they were taken as the file holds "
            "them. To confirm that, pass layouts= or probe=, or call tlx_optim.register_layer"
        )
    if as_declared:
        yield (
            f"{listed(as_declared)} are square, and were saved with Layout(), which says that "
            "their layer holds them as (out, in). If it holds (in, out), save with "
            "Layout(axes=(1, 0)). tlx_optim.register_layer says it once for all"
        )


def _bare_squares(matches: Sequence[Match], frameworks: tuple[str, str]) -> Iterator[str]:
    squares = [
        x.wanted.labelled(x.wanted.name)
        for x in matches
        if len(x.saved.shape) == 2 and _is_square(x.saved.shape)
        if not (x.saved.declared or x.wanted.declared)
    ]
    if squares and "numpy" not in frameworks:
        yield (
            f"the square matrices {listed(squares)} arrive as {frameworks[0]} held them, and "
            f"{frameworks[1]} may need them transposed. Save and load models instead of bare "
            f"weights, pass source={frameworks[0]!r} for a state dict, or declare layouts="
        )


def _is_square(shape: Sequence[int]) -> bool:
    return len(set(shape)) == 1 and math.prod(shape) > 1
