"""What `load` did."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tlx_optim.checkpoint.contents import Contents
from tlx_optim.checkpoint.metadata import Metadata
from tlx_optim.common.text import listed, printable, table
from tlx_optim.port.comparison import Comparison
from tlx_optim.port.pairing import Pairing, is_spare


class LoadedTensor(NamedTuple):
    saved_name: str
    name: str
    matched_by: str  # "name", "order", "probe" or "names="
    layout: str  # how it changed on the way, in words
    slots: tuple[str, ...]


@dataclass(frozen=True, repr=False)
class LoadReport:
    """What `load` put where. Print it, or read its fields.

    Attributes:
        source: The framework that saved.
        target: The framework that loaded.
        optimizer: The name of the optimizer; None where only the model was loaded.
        iterations: The updates that it had made; None likewise.
        tensors: A row for each pair of a tensor in the file and one in the model. It has
            `saved_name`, `name`, `matched_by` ("name", "order", "probe" or "names="), `layout` (how
            it changed on the way, in words) and `slots` (the names of those that came with it).
        notes: What `allow=` let through, and whatever else was not simply copied.
        comparison: What the probe showed; None without one.
    """

    source: str  # the framework that saved
    target: str  # the framework that loaded
    optimizer: str | None  # None where only the model was loaded
    iterations: int | None
    tensors: tuple[LoadedTensor, ...]
    notes: tuple[str, ...]
    comparison: Comparison | None = field(default=None, compare=False)  # what a probe showed
    #: The framework's own names, where a name is only a position: in the file, and in the model.
    _labels: tuple[Mapping[str, str], Mapping[str, str]] = field(default=({}, {}), compare=False)

    def __repr__(self) -> str:
        state = f", {self.optimizer} at step {self.iterations}" if self.optimizer else ""
        title = f"{self.source} -> {self.target}: {len(self.tensors)} tensors{state}"
        in_file, in_model = self._labels
        rows = [
            (in_file.get(saved, saved), in_model.get(name, name), by, layout, " ".join(slots))
            for saved, name, by, layout, slots in self.tensors
        ]
        return "\n".join(
            [
                printable(title),
                *table(("file", "model", "matched by", "layout", "slots"), rows),
                *(f"note: {printable(note)}" for note in self.notes),
            ]
        )


def report_of(
    metadata: Metadata, contents: Contents, pairing: Pairing, notes: Sequence[str], with_state: bool
) -> LoadReport:
    rows = []
    for move in pairing.transfers:
        slots = tuple(move.slots()) if with_state else ()
        for match, (_, layout) in zip(move.matches, move.conversions):
            if match.summed is not None:
                layout = "added to another bias" if match.summed else "zeros"
            if match.saved.dtype != move.wanted.dtype:
                layout += f", {match.saved.dtype} -> {move.wanted.dtype}"
            rows += [
                LoadedTensor(piece.entry.name, move.wanted.name, match.by, layout, slots)
                for piece in match.terms or [match.saved]
                if not piece.left_out
            ]
    state = metadata.optimizer or {} if with_state else {}
    in_file, in_model = (
        {x.name: x.labelled(x.name) for x in side if x.label}
        for side in (metadata.entries, contents.entries)
    )
    return LoadReport(
        source=metadata.backend or metadata.framework,
        target=contents.backend.name,
        optimizer=state.get("optimizer"),
        iterations=state.get("iterations"),
        tensors=tuple(dict.fromkeys(rows)),
        notes=tuple(notes),
        comparison=pairing.comparison,
        _labels=(in_file, in_model),
    )


def notes_of(
    metadata: Metadata, contents: Contents, pairing: Pairing, skipped: Sequence[Collection[str]]
) -> Iterator[str]:
    """What was not simply copied, and is no cause for doubt."""
    summed = {
        x.wanted.labelled(x.wanted.owner_name) for x in pairing.matches if x.summed is not None
    }
    notes = {
        "skip= left out the file's {}": [x.name for x in metadata.entries if x.name in skipped[0]],
        "skip= left alone the model's {}": [
            x.labelled(x.name) for x in contents.entries if x.name in skipped[1]
        ],
        "these were frozen and are not in the file, so they were left alone: {}": [
            move.wanted.labelled(move.wanted.name)
            for move in pairing.transfers
            if not move.has_value
        ],
        "{}: two biases on one side are one on the other. The outputs carry over, but training "
        "will differ, since two biases move twice as far as one": sorted(summed),
        "only one side has these buffers, so they were left out: {}": [
            x.name for x in (*pairing.unused, *pairing.unfilled) if is_spare(x)
        ],
        "the model keeps no batch counts, so these were skipped: {}": [
            x.name for x in pairing.unused if x.is_optional
        ],
        "the file has no batch counts, so these were left alone: {}": [
            x.name for x in pairing.unfilled if x.is_optional
        ],
    }
    yield from pairing.notes
    yield from (text.format(listed(names)) for text, names in notes.items() if names)
    bare = not metadata.container == contents.container == "model"
    if bare and metadata.framework != contents.framework:
        yield "bare weights have no known layout, so only declared layouts were converted"
    if pairing.comparison is not None:
        yield pairing.comparison._verdict()
