"""Ties what a matcher found to the file's own keys, which is what a mapping names."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial

from tlx_optim.checkpoint.contents import Contents
from tlx_optim.checkpoint.entry import plain_entry
from tlx_optim.checkpoint.file import Checkpoint
from tlx_optim.checkpoint.metadata import Json, Metadata, tensor_key
from tlx_optim.common.fields import Fields
from tlx_optim.common.text import listed
from tlx_optim.port import by_key, lora, steps
from tlx_optim.port.files import foreign
from tlx_optim.port.files.origin import UNKNOWN, stated_framework
from tlx_optim.port.files.reading import of_checkpoint
from tlx_optim.port.files.stored import Array, Stored, WeightFile
from tlx_optim.port.mapping import Matching
from tlx_optim.port.replay import hub, moves
from tlx_optim.port.replay.deriving import entries_for
from tlx_optim.port.replay.folding import source_step
from tlx_optim.port.replay.hub import Renamed
from tlx_optim.port.replay.moves import Move
from tlx_optim.port.replay.templates import Indexed, Template
from tlx_optim.port.replay.weight_mapping import StoredEntry, WeightMapping


def under_its_keys(opened: Checkpoint | Stored, source: str | None) -> WeightFile:
    """Describes a file for a replay, which needs no guess at its layers."""
    if isinstance(opened, Checkpoint):
        return of_checkpoint(opened, source)
    return foreign.as_bare_weights(opened, stated_framework(opened, source) or source or UNKNOWN)


def hub_entries(contents: Contents) -> list[Json]:
    """Returns the entries that make the tensors of a live model from those of its hub files."""
    if contents.container != "model":
        return []
    tensors = {tuple(dict.fromkeys((x.name, *x.keys))): x.model_shape for x in contents.entries}
    return contents.models.hub_entries(contents.model, tensors)


@dataclass(frozen=True)
class Origins:
    """Where the tensors that a matcher saw came from. It holds no values."""

    #: The file, as the matcher saw it.
    described: Metadata
    #: The shape of each of the file's keys.
    keys: Mapping[str, tuple[int, ...]]
    #: None if the matcher saw each tensor under its key.
    changed: Renamed | None = None

    @cached_property
    def renamed(self) -> Renamed:
        """The moves from the file's keys to each of the tensors that the matcher saw."""
        return self.changed or hub.as_they_are(self.keys)

    def moves(self, matching: Matching) -> dict[str, list[Move]]:
        """Returns the moves that fill each tensor of the model from the file's keys."""
        filled = {}
        for entry in matching.entries:
            if any(x.saved.kind == "gru" and x.summed for x in entry.matches):
                raise ValueError(
                    f"the model's {entry.target.name!r} is the sum of a GRU's two biases, which "
                    "is right only for some values"
                )
            if entry.step and steps.keeps_own_values(entry.step):
                raise ValueError(f"the file fills only a part of the model's {entry.target.name!r}")
            names = [x.name for x in steps.sources_of(entry.step)] if entry.step else []
            if made := [name for name in names if name not in self.renamed.moves]:
                raise ValueError(f"{listed(made)} were computed as the file was read")
            if entry.step:
                filled[entry.target.name] = self.renamed.from_keys(moves.moves_of(entry.step))
        return filled

    def mapping(self, matching: Matching, model: Metadata) -> WeightMapping:
        """Returns the mapping that would load the file as `matching` does."""
        try:
            filled = self.moves(matching)
            file = {key: plain_entry(key, shape, "float32") for key, shape in self.keys.items()}
            for entry in self.described.entries:
                key = self.renamed.key_of(entry.name) if entry.name in self.renamed.moves else ""
                if key and self.keys[key] == entry.model_shape:
                    file[key] = entry  # It knows what its axes are.
            wanted = {entry.name: entry for entry in model.entries}
            matched = {entry.target.name for entry in matching.entries}
            used = {x for each in filled.values() for move in each for x in move.source.names}
            unused = [key for key in self._keys_to_place() if key not in used]
            left_out = unused, [name for name in wanted if name not in matched]
            entries = entries_for(filled, file, wanted, left_out)
            on_hub = [StoredEntry.read(Fields(x, "a hub entry")) for x in self.described.hub]
        except ValueError as error:
            raise ValueError(f"this load cannot be written as a mapping: {error}") from None
        return WeightMapping(
            {
                "from": self.described.framework if self.described.framework != UNKNOWN else "",
                "to": model.framework,
                "sizes": dict(pair for entry in (*entries, *on_hub) for pair in entry.proven_sizes),
                "entries": [entry.as_data() for entry in entries],
                "hub": list(self.described.hub),
            }
        )

    def _keys_to_place(self) -> list[str]:
        """Returns the keys that the matcher saw, less frozen ones and adapters that merge."""
        entries = self.described.entries
        adapters = {x.name for pair in lora.factors(entries).values() for x in pair}
        names = (x.name for x in entries if not x.left_out and x.name not in adapters)
        found = self.renamed.keys_of(names)
        return [key for key in self.keys if key in found]


def described_for(
    contents: Contents, opened: Checkpoint | Stored, source: str | None
) -> tuple[WeightFile, Origins]:
    """Describes an open file for a matcher, as the model's own library would present it."""
    if isinstance(opened, Checkpoint):
        file = by_key.described_for(contents, opened, source)
        shapes = {entry.name: entry.model_shape for entry in file.metadata.entries}
        return file, Origins(file.metadata, shapes)
    shapes = {key: array.shape for key, array in opened.arrays.items()}
    renamed = _as_its_library_loads(contents, shapes)
    if renamed is None:
        renamed = hub.as_they_are(shapes)
    else:
        opened = replace(opened, arrays=_arrays(renamed, opened))
    file = by_key.described_for(contents, opened, source)
    by_reader = {array.read: name for name, array in opened.arrays.items()}
    found = {x.name: by_reader.get(file.arrays[tensor_key(x.name)]) for x in file.metadata.entries}
    names = {name: old for name, old in found.items() if old is not None}
    renamed = Renamed(
        {name: renamed.shapes[old] for name, old in names.items()},
        {name: renamed.moves[old] for name, old in names.items()},
    )
    return file, Origins(file.metadata, shapes, renamed)


def _as_its_library_loads(
    contents: Contents, shapes: Mapping[str, tuple[int, ...]]
) -> Renamed | None:
    """Returns the file's tensors under the model's names, if its library would change them."""
    if all(shapes.keys() & {entry.name, *entry.keys} for entry in contents.entries):
        return None
    keys = {entry.name: entry.keys for entry in contents.entries}
    entries = [StoredEntry.read(Fields(x, "a hub entry")) for x in hub_entries(contents)]
    # `by_key` sees to the keys of a tied weight.
    entries = [x for x in entries if str(x.file[0]) not in keys.get(str(x.model[0]), ())]
    if not entries:
        return None
    live = [Template.of(Indexed(key)) for name, more in keys.items() for key in (name, *more)]
    return hub.converted(hub.lined_up(shapes, live, entries), entries, {})


def _arrays(renamed: Renamed, stored: Stored) -> dict[str, Array]:
    file = under_its_keys(stored, None)
    read = partial(source_step, file={entry.name: entry for entry in file.metadata.entries})
    arrays = {}
    for name, shape in renamed.shapes.items():
        step = moves.step_of(renamed.moves[name], shape, read)
        first = stored.arrays[steps.sources_of(step)[0].name]
        made = Array(shape, first.dtype, partial(steps.run, step, file.tensor))
        arrays[name] = first if isinstance(step, steps.Read) else made
    return arrays
