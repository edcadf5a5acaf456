"""What may be wrong with pairs whose shapes fit. `allow.py` makes each doubt an error."""

import json
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise, takewhile

import numpy as np

from tlx_optim.checkpoint.file import Source
from tlx_optim.checkpoint.metadata import Metadata, tensor_key
from tlx_optim.common.text import listed
from tlx_optim.layers.layer_settings import RARE
from tlx_optim.port import feature_maps
from tlx_optim.port.allow import Doubt
from tlx_optim.port.matches import Match
from tlx_optim.port.matching import Rules, as_made
from tlx_optim.port.names import spelling, words
from tlx_optim.port.pieces import Layer, Piece, layers_of
from tlx_optim.port.settings import Difference

Pair = tuple[Layer, Layer]
#: The frameworks of each group hold a dense layer's matrix the same way round.
_LAID_OUT_ALIKE = ({"torch", "jittor", "mindspore"}, {"tensorflow", "jax", "paddle"})
_MOST_SHOWN = 8
#: Names that say only what kind a layer is, so that "fc1" is as good as "dense1".
_SYNONYMS = {"dense": "fc|lin|linear", "norm": r"ln|bn|(layer|batch)\.?norm"}


def unproven(
    matches: Sequence[Match],
    in_file: Sequence[Piece],
    rules: Rules,
    metadata: Metadata,
    framework: str,
) -> Iterator[Doubt]:
    """For matches that no probe has checked. `framework` is the model's."""
    if rules.containers == ("model", "model"):
        yield from _guessed_by_order(matches, in_file, rules, metadata)
        yield from _unknown_layouts(matches, rules)
        yield from unknown_layers(matches, rules, metadata)
    elif not rules.same_framework:
        yield from _bare_squares(matches, (metadata.framework, framework))
    yield from feature_maps.doubts(matches)


def of_settings(
    differences: Iterable[Difference], metadata: Metadata
) -> tuple[list[Doubt], list[str]]:
    """Doubts for the settings that change an output, and notes for the rest."""
    layers: dict[str, list[Difference]] = {}
    for x in differences:
        is_unrecorded = metadata.version < 3 and x.setting in RARE
        if not is_unrecorded:
            layers.setdefault(str(x), []).append(x)
    doubts, notes = [], []
    for text, same in layers.items():
        finding = f"in {listed([x.layer or 'the model' for x in same], 4)}, {text}"
        if same[0].is_of_training:
            notes.append(finding)
        else:
            doubts.append(Doubt(same[0].setting, finding))
    return doubts, notes


def of_padding_rows(matches: Sequence[Match], file: Source, framework: str) -> Iterator[Doubt]:
    """Paddle's embedding gives zeros for its `padding_idx`, and all others give that row."""
    frameworks = file.metadata.framework, framework
    for match in matches:
        saved, wanted = match.saved, match.wanted
        is_unrecorded = frameworks[0] == framework and "padding_idx" not in saved.settings
        if saved.left_out or saved.shape != wanted.shape or is_unrecorded:
            continue
        rows = [zeroed_row(*side) for side in zip((saved, wanted), frameworks)]
        if rows[0] != rows[1]:
            yield from lost_rows(saved, rows, file.array)


def zeroed_row(piece: Piece, framework: str) -> int | None:
    """The row for which an embedding gives zeros, whatever that row holds."""
    row = piece.settings.get("padding_idx")
    is_table = framework == "paddle" and piece.kind == "embedding" and len(piece.shape) == 2
    return row if is_table and isinstance(row, int) and 0 <= row < piece.shape[0] else None


def lost_rows(
    table: Piece, rows: Iterable[int | None], read: Callable[[str], np.ndarray]
) -> Iterator[Doubt]:
    """One for each of `rows` that holds values, which only one of the two sides would give."""
    for row in rows:
        if row is not None and table.take(read(tensor_key(table.entry.name)))[row].any():
            yield Doubt(
                "padding_idx",
                f"row {row} of {table.name!r} is not 0. Paddle's Embedding gives zeros for its "
                "padding_idx, and the other side's gives that row",
                "Build Paddle's without padding_idx, or set the row to 0",
            )


def unknown_layers(matches: Sequence[Match], rules: Rules, metadata: Metadata) -> Iterator[Doubt]:
    """An unknown layer may use a weight in any way: Gemma's RMS norm scales by 1 + weight."""
    pairs: dict[str, None] = {}
    for match in matches:
        saved, wanted = match.saved, match.wanted
        is_known = [bool(x.kind or x.parts) for x in (saved, wanted)]
        # The same class may be registered on one side only, and format 1 knew fewer classes.
        is_same_class = (
            rules.same_framework
            and saved.layer_type == wanted.layer_type
            and (metadata.version == 1 or saved.settings == wanted.settings)
        )
        is_only_guessed = metadata.is_foreign and is_known[0]
        is_settled = is_same_class or is_only_guessed or saved.declared or wanted.declared
        if is_known[0] != is_known[1] and not is_settled:
            layers = (
                f"{x.labelled(x.layer or x.name)} ({x.layer_type or 'no type'})"
                for x in (saved, wanted)
            )
            pairs[" -> ".join(layers)] = None
    if pairs:
        yield Doubt(
            "layer_type",
            f"in {listed(list(pairs))}, only one of the two layers is of a known type, so they may "
            "compute different things from the same weights",
            "To check them, save and load with probe=, or describe the other with register_layer",
        )


def _names_argument(pairs: Sequence[tuple[str, str]]) -> str:
    shown = json.dumps({a[:200]: b[:200] for a, b in pairs[:_MOST_SHOWN]}, ensure_ascii=False)
    return f"names={shown[:-1]}, ...}}" if len(pairs) > _MOST_SHOWN else f"names={shown}"


def _guessed_by_order(
    matches: Sequence[Match], in_file: Sequence[Piece], rules: Rules, metadata: Metadata
) -> Iterator[Doubt]:
    # Format 1 does not record the order in which a graph's layers were made.
    by_graph = metadata.version == 1 and rules.same_framework
    marks_chains = metadata.version >= 3 and not metadata.is_foreign
    sides = layers_of(in_file), layers_of(x.wanted for x in matches)
    saved, wanted = ({x.name: layer for layer in side for x in layer.pieces} for side in sides)
    pairs: dict[Pair, str] = {}
    for match in matches:
        pairs.setdefault((saved[match.saved.name], wanted[match.wanted.name]), match.by)
    twins: dict[object, list[Pair]] = {}
    for (a, b), by in pairs.items():
        is_placed = by == "name" and a.label != a.name and b.label != b.name
        if by == "order" or (is_placed and not by_graph):
            twins.setdefault((b.kind, b.sizes), []).append((a, b))
    parts = [Counter(layer.owner for layer in side if layer.kind) for side in sides]

    def names(a: Layer, b: Layer) -> tuple[tuple[str, ...], ...]:
        """The words in which the two names differ, less those that only give a position."""
        # The parts of one attention or recurrent layer always come in the same order.
        is_part = parts[0][a.owner] > 1 and parts[1][b.owner] > 1
        layers = [(x.owner if is_part else x.name, x.pieces[0].chained) for x in (a, b)]
        if _words(layers[0][0]) == _words(layers[1][0]) or a.label == b.label:
            return (), ()
        steps = zip(*(map(spelling, name.split(".")) for name, _ in layers))
        shared = range(len(list(takewhile(lambda x: x[0] == x[1], steps))))
        return tuple(_words(name, [*shared, *chained]) for name, chained in layers)

    doubtful, rivalled, namesakes = set(), set(), dict[Layer, Layer]()
    for group in twins.values():
        named = [names(*pair) for pair in group]
        has_told_apart = len(set(named)) > 1
        ours, theirs = zip(*group)
        is_counted = (all(map(_is_step, theirs)) and _count_up(ours)) or (
            all(_is_step(x, by_number=not marks_chains) for x in ours) and _count_up(theirs)
        )
        for pair, both in zip(group, named):
            # "features.0" may be "conv", but "pooler.0" is not "mlm_head.0".
            is_renamed = all(both) and len({_is_step(x, by_number=True) for x in pair}) == 1
            if any(both) and (is_renamed or has_told_apart) and not is_counted:
                doubtful.add(pair)
        namesakes.update(_namesakes(group))
        rivalled |= _in_another_order(group, sides[0])
    doubtful |= rivalled | {(a, b) for a, b in pairs if a in namesakes}
    shown = [pair for a, b in pairs if (a, b) in doubtful for pair in _names_of(a, b, matches)]
    shown += [
        (x.saved.name, x.wanted.labelled(x.wanted.name))
        for x in matches
        if x.by != "names=" and not (x.saved.is_known or x.wanted.is_known)
        if spelling(x.saved.role) != spelling(x.wanted.role)
    ]
    others = [f"{a.title} -> {b.title}" for a, b in rivalled if (a, b) not in pairs]
    rival = (
        ". The order of the graph and the order in which its layers were made disagree, and the "
        f"other gives {listed(sorted(others))}"
    )
    if shown := list(dict.fromkeys(shown)):
        finding = f"these match only by their order: {listed([' -> '.join(x) for x in shown])}"
        by_name = {a.label: b.label for a, b in namesakes.items()}
        likely = [(old, by_name.get(old, new)) for old, new in shown]
        is_distinct = len({new for _, new in likely}) == len(likely)
        argument = _names_argument(likely if is_distinct else shown)
        yield Doubt(
            "order",
            finding + (rival if others else ""),
            f"Check and pass {argument}, or save and load with probe=",
        )


def _words(name: str, left_out: Sequence[int] = ()) -> tuple[str, ...]:
    # The halves of a separable convolution always come in the same order.
    found = tuple(x for x in words(name, left_out) if x not in ("depthwise", "pointwise"))
    for word, pattern in _SYNONYMS.items():
        found = tuple(re.sub(rf"^({pattern})(?=[.\d]*$)", word, x) for x in found)
    return found


def _is_step(layer: Layer, by_number: bool = False) -> bool:
    """Whether a chain calls it. A file that does not mark chains has only numbers to show that."""
    piece = layer.pieces[0]
    is_numbered = layer.owner.rpartition(".")[2].isdigit() and piece.made is None
    return layer.owner.count(".") in piece.chained or (by_number and is_numbered)


def _count_up(layers: Sequence[Layer]) -> bool:
    """Whether they are named as "fc1", "fc2" and "fc3" are, and so say in which order they run."""
    found = [re.fullmatch(r"(.*?)(\d{1,9})", x.owner) for x in layers]
    keys = [(x[1], int(x[2])) for x in found if x]
    in_order = all(a[0] == b[0] and a[1] <= b[1] for a, b in pairwise(keys))
    return len(keys) == len(layers) > 1 and in_order and not keys[0][0].endswith(".")


def _names_of(saved: Layer, wanted: Layer, matches: Sequence[Match]) -> list[tuple[str, str]]:
    """What `names=` takes for a pair. The tensors of the model itself are in no named layer."""
    if saved.label and wanted.label:
        return [(saved.label, wanted.label)]
    own = {x.name for x in saved.pieces}
    return [
        (x.saved.name, x.wanted.labelled(x.wanted.name)) for x in matches if x.saved.name in own
    ]


def _namesakes(twins: Sequence[Pair]) -> Iterator[Pair]:
    """The pairs that names suggest against the order, as they do "gate" and "gate_proj"."""

    def terms(layer: Layer) -> frozenset[str]:
        return frozenset(x for x in spelling(layer.label).split(".") if x and not x.isdigit())

    def are_alike(a: frozenset[str], b: frozenset[str]) -> bool:
        return bool(a and b) and (a <= b or b <= a)

    in_model = {terms(b): b for _, b in twins}
    for a, b in twins:
        if not are_alike(own := terms(a), terms(b)):
            yield from ((a, other) for x, other in in_model.items() if are_alike(own, x))


def _in_another_order(twins: Sequence[Pair], in_file: Sequence[Layer]) -> set[Pair]:
    """Those that a graph pairs in one way, and the order of their making in another."""
    ours = {a for a, _ in twins}
    listings = [x for x in in_file if x in ours], [b for _, b in twins]
    return set(zip(*listings)) ^ set(zip(*map(as_made, listings)))


def _unknown_layouts(matches: Sequence[Match], rules: Rules) -> Iterator[Doubt]:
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
        yield Doubt(
            "layout",
            f"the layouts of {listed(assumed)} are unknown, and their names differ in the file",
            f"To take one as the file holds it, pass {_layouts(assumed[0])}. Or describe its layer "
            "with register_layer, or save and load with probe=",
        )
    if as_declared:
        yield Doubt(
            "layout",
            f"{listed(as_declared)} are square, and were saved with Layout(), which says that "
            "their layer holds them as (out, in)",
            "If it holds (in, out), save with Layout(axes=(1, 0)), or describe it with "
            "register_layer",
        )


def _bare_squares(matches: Sequence[Match], frameworks: tuple[str, str]) -> Iterator[Doubt]:
    squares = [
        x.wanted.labelled(x.wanted.name)
        for x in matches
        if len(x.saved.shape) == 2 and _is_square(x.saved.shape)
        if not (x.saved.declared or x.wanted.declared)
    ]
    are_alike = "numpy" in frameworks or any(set(frameworks) <= x for x in _LAID_OUT_ALIKE)
    if squares and not are_alike:
        yield Doubt(
            "layout",
            f"the square matrices {listed(squares)} arrive as {frameworks[0]} held them, and "
            f"{frameworks[1]} may need them transposed",
            "Save and load models instead of bare weights, or transpose one with "
            f"{_layouts(squares[0], 'axes=(1, 0)')}",
        )


def _layouts(name: str, arguments: str = "") -> str:
    return f"layouts={{{name!r}: tlx_optim.Layout({arguments})}}"


def _is_square(shape: Sequence[int]) -> bool:
    return len(set(shape)) == 1 and math.prod(shape) > 1
