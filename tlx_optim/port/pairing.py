"""Pairing a file's tensors with a model's where there is no probe, and what any pairing leaves."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from tlx_optim.checkpoint.contents import Contents
from tlx_optim.checkpoint.entry import Entry
from tlx_optim.checkpoint.file import Source
from tlx_optim.checkpoint.metadata import Metadata
from tlx_optim.common.text import listed
from tlx_optim.port import doubts, feature_maps, lora, settings
from tlx_optim.port.allow import Doubt
from tlx_optim.port.comparison import Comparison, PortError
from tlx_optim.port.matches import HINT, Match, unmatched
from tlx_optim.port.matching import Rules, pair_up
from tlx_optim.port.pieces import Piece, pieces_of, whole
from tlx_optim.port.transfer import Transfer, transfers

Entries = Sequence[Entry]
_SKIP = "To leave tensors out on purpose, pass skip="


@dataclass
class Pairing:
    matches: list[Match]
    transfers: list[Transfer]
    #: What found no partner: in the file, and in the model.
    unused: list[Piece]
    unfilled: list[Piece]
    doubts: list[Doubt] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    is_probed: bool = False
    comparison: Comparison | None = None

    def check(self) -> None:
        """Raise a ValueError unless the model can compute what the saved one did."""
        if self.comparison is not None and not self.comparison.agrees:
            raise PortError(self.comparison._verdict(), self.comparison)
        _check_functions(self.matches)
        if fault := self.leftovers():
            raise ValueError(fault)

    def leftovers(self) -> str:
        # A mask or a table of positions is a buffer in one model, and made on the fly in another.
        unused = [x for x in self.unused if not (x.is_optional or is_spare(x))]
        unfilled = [
            x for x in self.unfilled if not (x.is_optional or (self.is_probed and is_spare(x)))
        ]
        faults = [
            f"{fault} {listed([x.labelled(x.name) for x in pieces])}"
            for fault, pieces in (
                ("the file has no value for", unfilled),
                ("the model has no place for", unused),
            )
            if pieces
        ]
        hints = []
        if unused and unfilled:
            hints.append(
                f"The first of each have the shapes {unfilled[0].shape} and {unused[0].shape}."
            )
            may_pair = {x.sizes for x in unused} & {x.sizes for x in unfilled}
            hints += [HINT] if may_pair and not self.is_probed else []
        tied = {x.sizes for m in self.matches for x in (m.saved, m.wanted) if len(x.keys) > 1}
        if any(piece.sizes in tied for piece in (*self.unused, *self.unfilled)):
            hints.append("Weights that are tied on one side must be tied on the other.")
        if lora.factors([*(x.saved for x in self.matches), *unused]) and unused:
            hints.append(
                "The file has LoRA adapters, which skip= would lose. To merge them, save the whole "
                "model, and load it with optimizer=None."
            )
        return " ".join([f"{', and '.join(faults)}.", *hints, _SKIP]) if faults else ""


def is_spare(piece: Piece) -> bool:
    return piece.buffer and not piece.kind


def _check_functions(matches: Sequence[Match]) -> None:
    for match in matches:
        # Whole tensors are paired with no regard to their parts.
        saved, wanted = (x.parts[0].kind if x.parts else None for x in (match.saved, match.wanted))
        if (
            saved
            and wanted
            and saved != wanted
            and not (match.wanted.declared or match.by == "names=")
        ):
            raise ValueError(
                f"{match.saved.name!r} is of a {saved} layer in the file, but "
                f"{match.wanted.name!r} is of a {wanted} layer in the model"
            )
    for difference in settings.differences(matches):
        if difference.is_decisive:
            raise ValueError(
                f"{difference.layer or 'the model'!r} cannot compute what the file's layer did: "
                f"{difference}"
            )


def rules_of(metadata: Metadata, container: str, framework: str) -> Rules:
    containers = metadata.container, container
    return Rules(containers, metadata.framework == framework, metadata.is_ordered)


def views(
    saved: Entries, wanted: Entries, rules: Rules, version: int
) -> Iterator[tuple[list[Piece], list[Piece], Rules]]:
    """The ways to see the two sides, in the order in which they are tried.

    Version 1 knew only whole tensors, and a declared layout speaks of a whole one.
    """
    as_stored = list(map(whole, saved)), list(map(whole, wanted))
    literal = *as_stored, replace(rules, literal=True)
    if rules.containers != ("model", "model"):
        yield *as_stored, rules
        return
    if version == 1 or any(entry.declared for entry in wanted):
        yield literal
    yield pieces_of(saved), pieces_of(wanted, cut_declared=False), rules
    yield literal


def by_names_and_order(
    file: Source, contents: Contents, saved: Entries, wanted: Entries, names: Mapping[str, str]
) -> Pairing:
    metadata, framework = file.metadata, contents.framework
    errors = {}
    for ours, theirs, rules in views(
        saved, wanted, rules_of(metadata, contents.container, framework), metadata.version
    ):
        try:
            # A buffer that nothing in the model could take must not disturb the order.
            sizes = {piece.sizes for piece in theirs if not piece.kind}
            needed = [x for x in ours if not is_spare(x) or x.sizes in sizes or rules.literal]
            matches = pair_up(needed, theirs, names, rules)
            matches, doubted = feature_maps.with_norms_reordered(matches, rules.same_framework)
            pairing = Pairing(matches, [], *unmatched(ours, theirs, matches), doubted)
            pairing.check()
            pairing.transfers = transfers(file, contents, matches, rules)
        except ValueError as error:
            errors[rules.literal] = error
            continue
        # Another tool's file does not mark buffers, so only those of known uses count as such.
        if (spare := [x.name for x in pairing.unused if is_spare(x)]) and not metadata.is_foreign:
            raise ValueError(
                f"the model has no place for the buffers {listed(spare)}. If it needs none, pass "
                f"skip={json.dumps(spare[:8])}"
            )
        doubted, pairing.notes = doubts.of_settings(settings.differences(matches), metadata)
        pairing.doubts += [*doubts.unproven(matches, ours, rules, metadata, framework), *doubted]
        return pairing
    raise errors[metadata.version == 1 and True in errors]
