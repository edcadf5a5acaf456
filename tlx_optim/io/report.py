"""`LoadReport`, which tells what `load` did."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from tlx_optim.checkpoint.contents import Contents
from tlx_optim.checkpoint.metadata import Metadata
from tlx_optim.common.text import listed, printable, table
from tlx_optim.common.warn import later_warning
from tlx_optim.port.files.stored import WeightFile
from tlx_optim.port.mapping import Matching
from tlx_optim.port.probe.comparison import Comparison
from tlx_optim.port.replay.weight_mapping import WeightMapping
from tlx_optim.port.steps import sources_of
from tlx_optim.port.transfer import StateTransfer

_IS_NEW = "the model that was passed cannot be changed: the loaded one is report.model"
_NEVER_TAKEN = (
    "load could not change the model that it was given, and the loaded one was never used. Write "
    "model = tlx_optim.load(...).model"
)


class LoadedTensor(NamedTuple):
    """One row of a `LoadReport`, whose docstring explains the fields."""

    saved_name: str
    name: str
    matched_by: str
    layout: str
    slots: tuple[str, ...]


class _NewModel:
    """Holds the result of a load that has changed no model, and warns if nobody takes it."""

    def __init__(self, model: object) -> None:
        self._model, self._is_taken, self._warn = model, False, later_warning(_NEVER_TAKEN)

    def __del__(self) -> None:
        if not self._is_taken:
            self._warn()

    def take(self) -> object:
        self._is_taken = True
        return self._model


@dataclass(frozen=True, repr=False)
class LoadReport:
    """What `load` put where. Print it, or read its fields.

    Attributes:
        source: The framework that saved.
        target: The framework that loaded.
        optimizer: The name of the optimizer; None where only the model was loaded.
        iterations: The updates that it had made; None likewise.
        tensors: A row for each pair of a tensor in the file and one in the model. It has
            `saved_name`, `name`, `matched_by` ("name", "order", "probe", "mapping" or "names="),
            `layout` (how it changed on the way) and `slots` (the names of those that came with it).
        notes: What `allow=` let through, and whatever else was not simply copied.
        comparison: What the probe showed; None without one.

    Example:
        >>> import numpy as np, tlx_optim
        >>> tlx_optim.save("weights.safetensors", None, {"old": np.ones(3)})
        >>> tlx_optim.load("weights.safetensors", None, {"new": np.zeros(3)}, {"old": "new"})
        numpy -> numpy: 1 tensors
        file  model  matched by  layout     slots
        old   new    names=      unchanged
    """

    source: str
    target: str
    optimizer: str | None
    iterations: int | None
    tensors: tuple[LoadedTensor, ...]
    notes: tuple[str, ...]
    comparison: Comparison | None = field(default=None, compare=False)
    #: The framework's own names, where a name is only a position: in the file, and in the model.
    _labels: tuple[Mapping[str, str], Mapping[str, str]] = field(default=({}, {}), compare=False)

    #: The mapping, or what works it out. Most loads never ask for it.
    _mapping: WeightMapping | Callable[[], WeightMapping] | None = field(
        default=None, compare=False
    )

    _model: Any = field(default=None, compare=False)

    @property
    def model(self) -> Any:
        """The loaded model. It is the one that `load` got, unless that cannot be changed.

        A model of Linen or Equinox cannot, so this is a new one. A report warns if neither this
        nor its `mapping` is ever read.

        Example:
            >>> import numpy as np, tlx_optim
            >>> tlx_optim.save("weights.safetensors", None, {"w": np.ones(2)})
            >>> tlx_optim.load("weights.safetensors", None, {"w": np.zeros(2)}).model
            {'w': array([1., 1.])}
        """
        return self._model.take() if isinstance(self._model, _NewModel) else self._model

    @cached_property
    def mapping(self) -> WeightMapping:
        """How each tensor was made, as a value that `load` and `export` take for a larger model.

        Example:
            >>> import numpy as np, tlx_optim
            >>> tlx_optim.save("old.safetensors", None, {"old": np.ones(3)})
            >>> model = {"new": np.zeros(3)}
            >>> tlx_optim.load("old.safetensors", None, model, {"old": "new"}).mapping
            new <- old
        """
        if self._mapping is None:
            raise ValueError("only a report that load returned has a mapping")
        if isinstance(self._model, _NewModel):  # A proof on a tiny model has no use for the model.
            self._model.take()
        return self._mapping() if callable(self._mapping) else self._mapping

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
    file: WeightFile,
    contents: Contents,
    matching: Matching,
    notes: Sequence[str],
    with_state: bool,
    stored: WeightMapping | Callable[[], WeightMapping],
) -> LoadReport:
    metadata, rows = file.metadata, []
    for entry in matching.entries:
        slots = tuple(StateTransfer(file, entry).readers()) if with_state else ()
        for source in sources_of(entry.step) if entry.step and not entry.matches else ():
            layout = entry.description
            if source.dtype != entry.target.dtype:
                layout += f", {source.dtype} -> {entry.target.dtype}"
            rows.append(LoadedTensor(source.name, entry.target.name, "mapping", layout, slots))
        for match in entry.matches:
            layout = match.description
            if match.summed is not None:
                layout = "added to another bias" if match.summed else "zeros"
            if match.saved.dtype != entry.target.dtype:
                layout += f", {match.saved.dtype} -> {entry.target.dtype}"
            rows += [
                LoadedTensor(source.name, entry.target.name, match.by, layout, slots)
                for piece in match.terms or [match.saved]
                if not piece.left_out
                for source in sources_of(piece.step)
            ]
    state = (metadata.optimizer if with_state else None) or {}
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
        comparison=matching.comparison,
        _labels=(in_file, in_model),
        _mapping=stored,
        _model=_NewModel(contents.copy.result()) if contents.copy else contents.model,
    )


def notes_of(
    metadata: Metadata,
    contents: Contents,
    matching: Matching,
    skipped: Sequence[Collection[str]],
) -> Iterator[str]:
    """Yields a note for all that was not simply copied, but is no risk either."""
    summed = {
        x.wanted.labelled(x.wanted.owner_name) for x in matching.matches if x.summed is not None
    }
    notes = {
        "skip= left out the file's {}": [x.name for x in metadata.entries if x.name in skipped[0]],
        "skip= left alone the model's {}": [
            x.labelled(x.name) for x in contents.entries if x.name in skipped[1]
        ],
        "these were frozen and are not in the file, so they were left alone: {}": [
            x.target.labelled(x.target.name) for x in matching.entries if x.step is None
        ],
        "{}: two biases on one side are one on the other. The outputs carry over, but training "
        "will differ, since two biases move twice as far as one": sorted(summed),
        "only one side has these buffers, so they were left out: {}": [
            x.name for x in (*matching.unused, *matching.unfilled) if x.is_loose_buffer
        ],
        "the model has no such counts of batches, so these were skipped: {}": [
            x.name for x in matching.unused if x.is_optional
        ],
        "the file has no such counts of batches, so these did not come from it: {}": [
            x.name for x in matching.unfilled if x.is_optional
        ],
    }
    yield from matching.notes
    yield from (text.format(listed(names)) for text, names in notes.items() if names)
    bare = not metadata.container == contents.container == "model"
    if bare and matching.matches and metadata.framework != contents.framework:
        yield "bare weights have no known layout, so only declared layouts were converted"
    if matching.comparison is not None:
        yield matching.comparison._verdict()
    if contents.copy:
        yield _IS_NEW
