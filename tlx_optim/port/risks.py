"""Finds what may be wrong with matches whose shapes fit. `allow.py` makes each risk an error."""

import json
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise, takewhile

from tlx_optim.common.text import listed
from tlx_optim.port import feature_maps, steps
from tlx_optim.port.allow import Risk
from tlx_optim.port.files.stored import WeightFile
from tlx_optim.port.matches import Match, Sides
from tlx_optim.port.names import spelling, words
from tlx_optim.port.pieces import Layer, Piece, in_order_made, layers_of

Pair = tuple[Layer, Layer]
#: The frameworks of each group hold a dense layer's matrix the same way round.
_LAID_OUT_ALIKE = (
    {"torch", "jittor", "mindspore", "equinox", "mlx"},
    {"tensorflow", "jax", "paddle"},
)
_MOST_SHOWN = 8
#: Names that say only what kind a layer is, so that "fc1" is as good as "dense1".
_SYNONYMS = {"dense": "fc|lin|linear", "norm": r"ln|bn|(layer|batch)\.?norm"}


def without_a_probe(
    matches: Sequence[Match], in_file: Sequence[Piece], sides: Sides
) -> Iterator[Risk]:
    """Yields the risks of matches that no probe has checked."""
    if sides.are_models:
        yield from _guessed_by_order(matches, in_file, sides)
        yield from _unknown_layouts(matches, sides)
        yield from unknown_layers(matches, sides)
    elif not sides.same_framework:
        # A library's own arrays, under its own names, are as it holds them.
        is_one_backend = len({x.backend or x.framework for x in (sides.saved, sides.wanted)}) == 1
        others = [x for x in matches if not (is_one_backend and x.saved.name == x.wanted.name)]
        yield from _bare_squares(others, (sides.saved.framework, sides.wanted.framework))
    yield from feature_maps.risks(matches)


def of_padding_rows(matches: Sequence[Match], file: WeightFile, framework: str) -> Iterator[Risk]:
    """Paddle's embedding gives zeros for its `padding_idx`, and all others give that row."""
    for match in matches:
        saved, wanted = match.saved, match.wanted
        is_unrecorded = file.metadata.framework == framework and "padding_idx" not in saved.settings
        if saved.left_out or saved.shape != wanted.shape or is_unrecorded:
            continue
        rows = [zeroed_row(saved, file.metadata.framework), zeroed_row(wanted, framework)]
        if rows[0] != rows[1]:
            yield from lost_rows(saved, rows, file)


def zeroed_row(piece: Piece, framework: str) -> int | None:
    """Returns the row for which an embedding gives zeros, whatever that row holds."""
    row = piece.settings.get("padding_idx")
    is_table = framework == "paddle" and piece.kind == "embedding" and len(piece.shape) == 2
    return row if is_table and isinstance(row, int) and 0 <= row < piece.shape[0] else None


def lost_rows(table: Piece, rows: Iterable[int | None], file: WeightFile) -> Iterator[Risk]:
    """Yields a risk for each of `rows` that holds values, since only one side would give them."""
    for row in rows:
        if row is not None and steps.run(table.step, file.tensor)[row].any():
            yield Risk(
                "padding_idx",
                f"row {row} of {table.name!r} is not 0. Paddle's Embedding gives zeros for its "
                "padding_idx, and the other side's gives that row",
                "Build Paddle's without padding_idx, or set the row to 0",
            )


def of_cut_rows(smaller: int, larger: int, name: str) -> Iterator[Risk]:
    """Yields a risk unless the last rows of the larger of two tables look like mere padding.

    A vocabulary is padded to the next multiple of a power of two, or by a few rows in a hundred.
    """
    is_rounded_up = larger < 2 * smaller and any(
        larger == -(-smaller // 2**x) * 2**x for x in range(3, 8)
    )
    if not (is_rounded_up or (larger % 64 == 0 and larger < 1.01 * smaller) or larger == smaller):
        yield Risk(
            "rows",
            f"{name!r} has {smaller} rows on one side and {larger} on the other, which is more "
            "than a padded vocabulary explains. The others would be lost, or be 0",
            "Give both tables the same size",
        )


def unknown_layers(matches: Sequence[Match], sides: Sides) -> Iterator[Risk]:
    """An unknown layer may use a weight in any way: Gemma's RMS norm scales by 1 + weight."""
    pairs: dict[str, None] = {}
    for match in matches:
        saved, wanted = match.saved, match.wanted
        is_known = [bool(x.kind or x.parts) for x in (saved, wanted)]
        # The same class may be registered on one side only, or be new to tlx_optim.
        is_same_class = (
            sides.same_framework
            and saved.layer_type == wanted.layer_type
            and ("settings" in sides.saved.unrecorded or saved.settings == wanted.settings)
        )
        is_only_guessed = sides.saved.is_foreign and is_known[0]
        is_settled = is_same_class or is_only_guessed or saved.declared or wanted.declared
        if is_known[0] != is_known[1] and not is_settled:
            layers = (
                f"{x.labelled(x.layer or x.name)} ({x.layer_type or 'no type'})"
                for x in (saved, wanted)
            )
            pairs[" -> ".join(layers)] = None
    if pairs:
        yield Risk(
            "layer_type",
            f"in {listed(list(pairs))}, only one of the two layers is of a known type, so they may "
            "compute different things from the same weights",
            "To check them, save and load with probe=, or describe the other with register_layer",
        )


def _names_argument(pairs: Sequence[tuple[str, str]]) -> str:
    shown = json.dumps({a[:200]: b[:200] for a, b in pairs[:_MOST_SHOWN]}, ensure_ascii=False)
    return f"names={shown[:-1]}, ...}}" if len(pairs) > _MOST_SHOWN else f"names={shown}"


def _guessed_by_order(
    matches: Sequence[Match], in_file: Sequence[Piece], sides: Sides
) -> Iterator[Risk]:
    """Yields a risk if some layers were paired by their order, and their names speak against it."""
    layers = layers_of(in_file), layers_of(x.wanted for x in matches)
    saved, wanted = ({x.name: layer for layer in side for x in layer.pieces} for side in layers)
    pairs: dict[Pair, str] = {}
    for match in matches:
        pairs.setdefault((saved[match.saved.name], wanted[match.wanted.name]), match.by)
    # A pair can only be mixed up with others of the same kind and sizes.
    lookalikes: dict[object, list[Pair]] = {}
    for (a, b), by in pairs.items():
        names_are_positions = by == "name" and a.label != a.name and b.label != b.name
        if by == "order" or names_are_positions:
            lookalikes.setdefault((b.kind, b.sizes), []).append((a, b))
    owned = [Counter(layer.owner for layer in side if layer.kind) for side in layers]
    unsure, disputed, suggested = set[Pair](), set[Pair](), dict[Layer, Layer]()
    for group in lookalikes.values():
        unsure.update(_with_other_names(group, owned, "chained" not in sides.saved.unrecorded))
        suggested.update(_suggested_by_names(group))
        disputed |= _in_another_order(group, layers[0])
    unsure |= disputed | {(a, b) for a, b in pairs if a in suggested}
    shown = [names for a, b in pairs if (a, b) in unsure for names in _names_of(a, b, matches)]
    shown += [
        (x.saved.name, x.wanted.labelled(x.wanted.name))
        for x in matches
        if x.by != "names=" and not (x.saved.is_known or x.wanted.is_known)
        if spelling(x.saved.role) != spelling(x.wanted.role)
    ]
    if not shown:
        return
    shown = list(dict.fromkeys(shown))
    finding = f"these match only by their order: {listed([' -> '.join(x) for x in shown])}"
    if others := [f"{a.title} -> {b.title}" for a, b in disputed if (a, b) not in pairs]:
        finding += (
            ". The order of the graph and the order in which its layers were made disagree, and "
            f"the other gives {listed(sorted(others))}"
        )
    by_name = {a.label: b.label for a, b in suggested.items()}
    likely = [(old, by_name.get(old, new)) for old, new in shown]
    is_distinct = len({new for _, new in likely}) == len(likely)
    argument = _names_argument(likely if is_distinct else shown)
    yield Risk("order", finding, f"Check and pass {argument}, or save and load with probe=")


def _with_other_names(
    group: Sequence[Pair], owned: Sequence[Counter[str]], file_marks_chains: bool
) -> Iterator[Pair]:
    """Yields those of some look-alike pairs whose two names differ in more than a position.

    `owned` counts, for each side, the known layers that each owner has.
    """
    saved, wanted = zip(*group)
    if all(map(_is_step, wanted)) and _count_up(saved):
        return
    if all(_is_step(x, by_number=not file_marks_chains) for x in saved) and _count_up(wanted):
        return
    # The parts of one attention or recurrent layer always come in the same order.
    differing = [
        _differing_words(a, b, by_owner=owned[0][a.owner] > 1 and owned[1][b.owner] > 1)
        for a, b in group
    ]
    names_tell_pairs_apart = len(set(differing)) > 1
    for pair, both in zip(group, differing):
        # "features.0" may be "conv", but "pooler.0" is not "mlm_head.0".
        is_renamed = all(both) and len({_is_step(x, by_number=True) for x in pair}) == 1
        if any(both) and (is_renamed or names_tell_pairs_apart):
            yield pair


def _differing_words(a: Layer, b: Layer, by_owner: bool) -> tuple[tuple[str, ...], ...]:
    """Returns the words in which two layers' names differ, less those that give a position."""
    names = [x.owner if by_owner else x.name for x in (a, b)]
    if _words(names[0]) == _words(names[1]) or a.label == b.label:
        return (), ()
    parts = zip(*(map(spelling, name.split(".")) for name in names))
    shared = range(len(list(takewhile(lambda x: x[0] == x[1], parts))))
    return tuple(_words(name, [*shared, *x.pieces[0].chained]) for name, x in zip(names, (a, b)))


def _words(name: str, left_out: Sequence[int] = ()) -> tuple[str, ...]:
    # The halves of a separable convolution always come in the same order.
    found = tuple(x for x in words(name, left_out) if x not in ("depthwise", "pointwise"))
    for word, pattern in _SYNONYMS.items():
        found = tuple(re.sub(rf"^({pattern})(?=[.\d]*$)", word, x) for x in found)
    return found


def _is_step(layer: Layer, by_number: bool = False) -> bool:
    """Returns whether a chain calls the layer. With `by_number`, a numbered name shows that too."""
    piece = layer.pieces[0]
    is_numbered = layer.owner.rpartition(".")[2].isdigit() and piece.made is None
    return layer.owner.count(".") in piece.chained or (by_number and is_numbered)


def _count_up(layers: Sequence[Layer]) -> bool:
    """Returns whether their names, like "fc1", "fc2" and "fc3", say in which order they run."""
    found = [re.fullmatch(r"(.*?)(\d{1,9})", x.owner) for x in layers]
    keys = [(x[1], int(x[2])) for x in found if x]
    in_order = all(a[0] == b[0] and a[1] <= b[1] for a, b in pairwise(keys))
    return len(keys) == len(layers) > 1 and in_order and not keys[0][0].endswith(".")


def _names_of(saved: Layer, wanted: Layer, matches: Sequence[Match]) -> list[tuple[str, str]]:
    """Returns what `names=` takes for a pair: its tensors' names, if the layers have none."""
    if saved.label and wanted.label:
        return [(saved.label, wanted.label)]
    own = {x.name for x in saved.pieces}
    return [
        (x.saved.name, x.wanted.labelled(x.wanted.name)) for x in matches if x.saved.name in own
    ]


def _suggested_by_names(group: Sequence[Pair]) -> Iterator[Pair]:
    """Yields the pairs that names suggest against the order, such as "gate" and "gate_proj"."""

    def terms(layer: Layer) -> frozenset[str]:
        return frozenset(x for x in spelling(layer.label).split(".") if x and not x.isdigit())

    def are_alike(a: frozenset[str], b: frozenset[str]) -> bool:
        return bool(a and b) and (a <= b or b <= a)

    in_model = {terms(b): b for _, b in group}
    for a, b in group:
        own = terms(a)
        if not are_alike(own, terms(b)):
            yield from ((a, other) for x, other in in_model.items() if are_alike(own, x))


def _in_another_order(group: Sequence[Pair], in_file: Sequence[Layer]) -> set[Pair]:
    """Returns the pairs on which a graph's order and the order of making disagree."""
    saved = {a for a, _ in group}
    listings = [x for x in in_file if x in saved], [b for _, b in group]
    return set(zip(*listings)) ^ set(zip(*map(in_order_made, listings)))


def _unknown_layouts(matches: Sequence[Match], sides: Sides) -> Iterator[Risk]:
    assumed, as_declared = [], []
    for match in matches:
        saved, wanted = match.saved, match.wanted
        if len(saved.sizes) < 2 or wanted.declared:
            continue
        if sides.same_framework and saved.kind == wanted.kind:
            continue
        if not (saved.is_known and wanted.kind) and spelling(saved.role) != spelling(wanted.role):
            assumed.append(wanted.labelled(wanted.name))
        elif (
            saved.declared
            and not saved.kind
            and saved.layout.axes == (0, 1)
            and _is_square(saved.shape)
        ):
            as_declared.append(wanted.labelled(wanted.name))
    if assumed:
        yield Risk(
            "layout",
            f"the layouts of {listed(assumed)} are unknown, and their names differ in the file",
            f"To take one as the file holds it, pass {_layouts(assumed[0])}. Or describe its layer "
            "with register_layer, or save and load with probe=",
        )
    if as_declared:
        yield Risk(
            "layout",
            f"{listed(as_declared)} are square, and were saved with Layout(), which says that "
            "their layer holds them as (out, in)",
            "If it holds (in, out), save with Layout(axes=(1, 0)), or describe it with "
            "register_layer",
        )


def _bare_squares(matches: Sequence[Match], frameworks: tuple[str, str]) -> Iterator[Risk]:
    squares = [
        x.wanted.labelled(x.wanted.name)
        for x in matches
        if len(x.saved.shape) == 2 and _is_square(x.saved.shape)
        if not (x.saved.declared or x.wanted.declared)
    ]
    are_alike = "numpy" in frameworks or any(set(frameworks) <= x for x in _LAID_OUT_ALIKE)
    if squares and not are_alike:
        yield Risk(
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
