"""What every matcher works with: the two sides, matches of their pieces, and `names=`."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from tlx_optim.checkpoint.metadata import Metadata
from tlx_optim.common.text import listed
from tlx_optim.layers.roles import GATES_OF, NORMED, RECURRENT, of_gate
from tlx_optim.port.names import spelling
from tlx_optim.port.pieces import Layer, Piece, cut_into_gates, is_one_gate
from tlx_optim.port.quantized import check_quantized
from tlx_optim.port.repairs import NO_REPAIR, Repair

T = TypeVar("T")
LayerPairs = list[tuple[Layer, Layer]]
HINT = (
    'Pair them with names={"name in the file": "name in the model"}, or save and load with probe=.'
)


@dataclass(frozen=True)
class Sides:
    """The tensors to be matched: those that a file has saved, and those that a model wants."""

    saved: Metadata
    wanted: Metadata

    @classmethod
    def of(
        cls, file: Metadata, model: Metadata, skipped: Sequence[Collection[str]] = ((), ())
    ) -> "Sides":
        """Leaves out the `skipped` names of each side, and cuts both sides' tensors alike."""
        check_quantized(file, model, skipped)
        saved = [x for x in file.entries if x.name not in skipped[0]]
        wanted = [x for x in model.entries if x.name not in skipped[1]]
        if kinds := {x.kind for entry in (*saved, *wanted) for x in entry.parts if is_one_gate(x)}:
            saved, wanted = ([cut_into_gates(x, kinds) for x in side] for side in (saved, wanted))
        if (
            norms := NORMED.keys() & file.unrecorded
        ):  # Then the file has no parts for their tensors.
            wanted = [replace(x, parts=()) if norms & x.settings.keys() else x for x in wanted]
        return cls(replace(file, entries=saved), replace(model, entries=wanted))

    @property
    def are_models(self) -> bool:
        """False if either side is a dict or a list of bare weights, which has no layers."""
        return self.saved.container == self.wanted.container == "model"

    @property
    def same_framework(self) -> bool:
        return self.saved.framework == self.wanted.framework


@dataclass(frozen=True)
class Match:
    """Says that a piece of the file becomes a piece of the model."""

    saved: Piece  # The optimizer's state comes from this one.
    wanted: Piece
    by: str  # "names=", "name", "order", "probe" or "siblings"
    #: The pieces that add up to the value, where that is not `saved` alone. None of them is zeros.
    summed: tuple[Piece, ...] | None = None
    #: For a tensor of unknown layout: the order of its axes that a probe has found.
    axes: tuple[int, ...] | None = None
    #: If the inputs come flattened in another order: the size of the file's outer axis.
    outer: int | None = None
    repair: Repair = NO_REPAIR
    #: For two tables of different lengths: the row of the longer at which the shorter starts.
    first_row: int | None = None
    #: For a batch norm's mean: the bias of the layer before it, which the model does not have.
    less: Piece | None = None
    #: For a table: another with a single row, which the model does not have, to add to each row.
    plus: Piece | None = None

    @property
    def terms(self) -> tuple[Piece, ...]:
        folded = self.less or self.plus
        if folded:
            return self.saved, folded
        return (self.saved,) if self.summed is None else self.summed


def match_roles(saved: Layer, wanted: Layer, by: str) -> list[Match]:
    """Matches the pieces of two layers that belong together."""
    matches = [Match(*pair, by) for pair in unique(saved.pieces, wanted.pieces, lambda x: x.role)]
    rest = unmatched(saved.pieces, wanted.pieces, matches)
    if saved.kind and wanted.kind:
        gates = [""] * (saved.kind in RECURRENT)
        gates += [of_gate(gate, "") for gate in GATES_OF.get(saved.kind, ())]
        return matches + [match for gate in gates for match in _biases(*rest, by, gate)]
    # An unknown layer's roles are only its attribute names, which frameworks spell differently.
    matches += [Match(*pair, by) for pair in unique(*rest, lambda x: spelling(x.role))]
    unused, unfilled = unmatched(*rest, matches)
    if len(unused) == len(unfilled) == 1:
        matches.append(Match(unused[0], unfilled[0], "order"))
    return matches


def _biases(saved: Sequence[Piece], wanted: Sequence[Piece], by: str, gate: str) -> list[Match]:
    """Matches a recurrent layer's input and hidden biases with the single one of another."""
    in_file, in_model = (
        {x.role.removeprefix(gate): x for x in side if x.role.startswith(gate)}
        for side in (saved, wanted)
    )
    both = {"input_bias", "hidden_bias"}
    if both <= in_file.keys() and "bias" in in_model:
        first, second = in_file["input_bias"], in_file["hidden_bias"]
        return [Match(first, in_model["bias"], by, summed=(first, second))]
    if "bias" in in_file and both <= in_model.keys():
        return [
            Match(in_file["bias"], in_model["input_bias"], by),
            Match(in_file["bias"], in_model["hidden_bias"], by, summed=()),
        ]
    return []


def unmatched(
    saved: Sequence[Piece], wanted: Sequence[Piece], matches: Sequence[Match]
) -> tuple[list[Piece], list[Piece]]:
    """Returns the pieces of each side that are in none of `matches`."""
    used = {piece.name for match in matches for piece in (match.saved, *match.terms)}
    filled = {match.wanted.name for match in matches}
    return [x for x in saved if x.name not in used], [x for x in wanted if x.name not in filled]


def unpaired(
    saved: Sequence[Layer], wanted: Sequence[Layer], pairs: LayerPairs
) -> tuple[list[Layer], list[Layer]]:
    """Returns the layers of each side that are in none of `pairs`."""
    taken = {layer for pair in pairs for layer in pair}
    return [x for x in saved if x not in taken], [x for x in wanted if x not in taken]


def unique(
    saved: Sequence[T], wanted: Sequence[T], key: Callable[[T], Hashable]
) -> list[tuple[T, T]]:
    """Returns the pairs whose key occurs exactly once on each side."""
    sides: dict[Hashable, tuple[list[T], list[T]]] = defaultdict(lambda: ([], []))
    for side, items in enumerate((saved, wanted)):
        for item in items:
            sides[key(item)][side].append(item)
    return [(a[0], b[0]) for a, b in sides.values() if len(a) == len(b) == 1]


def namesakes(
    saved: Sequence[Layer], wanted: Sequence[Layer], name: Callable[[Layer], str]
) -> LayerPairs:
    """Returns the pairs of layers that have the same `name`."""
    # A known layer with extra tensors counts as two layers of one name, so the kind goes first.
    pairs = unique(saved, wanted, lambda layer: (name(layer), layer.kind))
    return pairs + unique(*unpaired(saved, wanted, pairs), name)


class GivenNames:
    """The pairs that the user has fixed with `names=`: of tensors, and of layers or containers."""

    def __init__(
        self, names: Mapping[str, str], saved: Sequence[Piece], wanted: Sequence[Piece]
    ) -> None:
        #: What is wrong with `names=`, as far as it has been used.
        self.problems: list[str] = []
        #: The matches of the tensors that it names.
        self.tensors: list[Match] = []
        in_file, in_model = _by_tensor(saved), _by_tensor(wanted)
        in_model = {x[0].labelled(name): x for name, x in in_model.items()} | in_model
        self._prefixes = {old: new for old, new in names.items() if old not in in_file}
        for old, new in names.items():
            if old in in_file and len(in_model.get(new, ())) == len(in_file[old]):
                self.tensors += [Match(*x, "names=") for x in zip(in_file[old], in_model[new])]
            elif old in in_file:
                self.problems.append(
                    f"names= sends {old!r} to {new!r}, but the model's tensors are "
                    f"{listed([x.name for x in wanted])}"
                )
        self._require_distinct(match.wanted.name for match in self.tensors)

    def layers(self, saved: Sequence[Layer], wanted: Sequence[Layer]) -> LayerPairs:
        """Returns the pairs of layers that `names=` fixes."""
        new = self.renamed({x.name: x.label for x in saved}, {x.name: x.label for x in wanted})
        name = {x: x.name for x in wanted} | {x: new[x.name] for x in saved if x.name in new}
        return namesakes([x for x in saved if x in name], wanted, name.__getitem__)

    def renamed(self, saved: Mapping[str, str], wanted: Mapping[str, str]) -> dict[str, str]:
        """Returns the model's name for each saved name under a prefix in `names=`.

        The longest prefix wins. Each side maps its names to its labels, which users may give too.
        """
        if not self._prefixes:
            return {}
        spelled = {spelling(x): name for name, label in wanted.items() for x in (label, name)}
        result, used = {}, set()
        for aliases in saved.items():
            under = [(old, x) for old in self._prefixes for x in aliases if _is_under(x, old)]
            if not under:
                continue
            old, alias = max(under, key=lambda pair: len(pair[0]))
            new = f"{self._prefixes[old]}.{alias[len(old) :].lstrip('.')}".strip(".")
            if new in wanted or spelling(new) in spelled:
                result[aliases[0]] = new if new in wanted else spelled[spelling(new)]
                used.add(old)
        self.problems += [
            f"names= sends {old!r} to {new!r}, which pairs nothing up. The file has "
            f"{listed(list(saved.values()))}, and the model {listed(list(wanted.values()))}"
            for old, new in self._prefixes.items()
            if old not in used
        ]
        self._require_distinct(result.values())
        return result

    def check(self) -> None:
        if self.problems:
            raise ValueError(self.problems[0])

    def _require_distinct(self, targets: Iterable[str]) -> None:
        for target, count in Counter(targets).items():
            if count > 1:
                self.problems.append(f"names= sends {count} things of the file to {target!r}")


def _by_tensor(pieces: Sequence[Piece]) -> dict[str, list[Piece]]:
    """The name of a fused tensor stands for all of its pieces, and each has its own name too."""
    tensors: dict[str, list[Piece]] = {}
    for piece in pieces:
        tensors.setdefault(piece.entry.name, []).append(piece)
    return tensors | {piece.name: [piece] for piece in pieces}


def _is_under(name: str, container: str) -> bool:
    return not container or f"{name}.".startswith(f"{container}.")
