"""Replays a mapping on a file and a model, and checks that no tensor of either is left over."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cache

import numpy as np

from tlx_optim.checkpoint.entry import Entry, plain_entry
from tlx_optim.checkpoint.metadata import Metadata
from tlx_optim.common.text import listed
from tlx_optim.layers.layout import Sizes
from tlx_optim.port import steps
from tlx_optim.port.files.origin import LIKE_TORCH, UNKNOWN
from tlx_optim.port.files.stored import WeightFile
from tlx_optim.port.mapping import MappingEntry, Matching
from tlx_optim.port.pieces import whole
from tlx_optim.port.quantized import check_quantized
from tlx_optim.port.replay import hub, moves
from tlx_optim.port.replay.folding import source_step
from tlx_optim.port.replay.moves import Source
from tlx_optim.port.replay.resolving import Instance, Resolver, entry_naming, instances
from tlx_optim.port.replay.templates import Tensors
from tlx_optim.port.replay.weight_mapping import WeightMapping
from tlx_optim.port.steps import Step


class Replay:
    """A mapping, as it applies to one file and one model. It is a ValueError if it does not fit.

    Args:
        mapping: The mapping.
        sizes: The sizes that the user has stated.
        file: The file, whose entries have its own keys as their names.
        model: The model's tensors; None if they are to be whatever the mapping makes of the file.
        skipped: The names that `skip=` leaves out of the file, and of the model.
        in_command: Whether messages are to name a command's options.
    """

    def __init__(
        self,
        mapping: WeightMapping,
        sizes: Mapping[str, int],
        file: WeightFile,
        model: Metadata | None,
        skipped: Sequence[Collection[str]] = ((), ()),
        in_command: bool = False,
    ) -> None:
        _check_frameworks(mapping, file.metadata, model)
        if model:
            check_quantized(file.metadata, model, skipped)
        self._mapping, self._file, self._in_command = mapping, file, in_command
        self._saved = {entry.name: entry for entry in file.metadata.entries}
        self._wanted = {entry.name: entry for entry in model.entries} if model else {}
        #: The names that `skip=` leaves out of each side, with the partners that it gives them.
        self.skipped = [set(skipped[0]), set(skipped[1])]
        #: The names that entries with only one side leave out.
        self.left_out: list[set[str]] = [set(), set()]
        shapes = {name: entry.model_shape for name, entry in self._saved.items()}
        live = [name for entry in mapping._entries for name in entry.file]
        named = hub.lined_up(shapes, live, mapping._hub)
        self._renamed = hub.converted(named, mapping._hub, sizes, in_command) or named
        wanted = {name: entry.model_shape for name, entry in self._wanted.items()}
        found = self._instances(Tensors(wanted) if model else None)
        resolver = Resolver(self._renamed.shapes, wanted if model else None, sizes, in_command)
        self._resolved = resolver.resolve(found, self.skipped[1])
        self.risks = self._resolved.risks
        #: The moves that fill each of the model's tensors from those of the file.
        self.moves = {x: self._renamed.from_keys(each) for x, each in self._resolved.moves.items()}
        self._used = self._renamed.keys_of(x.name for each in found for x in each.file)
        self._check_filled()

    def _instances(self, model: Tensors | None) -> list[Instance]:
        """Returns the instances to apply, and notes the tensors of the others."""
        entries, file = self._mapping._entries, Tensors(self._renamed.shapes)
        for _, _, members in instances([x for x in entries if not x.model], file, False):
            self.left_out[0] |= self._renamed.keys_of(member.name for member in members)
        whole = [x for x in entries if x.model and (x.file or model)]
        found = []
        for instance in instances(whole, model or file, is_model=model is not None):
            names = {member.name for member in instance.model}
            keys = self._renamed.keys_of(member.name for member in instance.file)
            if not instance.file:
                self.left_out[1] |= names
            elif names <= self.skipped[1] or (keys and keys <= self.skipped[0]):
                self.skipped[0] |= keys
                self.skipped[1] |= names & self._wanted.keys()
            else:
                found.append(instance)
        return found

    def _check_filled(self) -> None:
        if both := sorted(self.left_out[1] & self.moves.keys()):
            raise ValueError(f"the mapping both fills and leaves out the model's {listed(both)}")
        if frozen := [x for x in self._saved if x in self._used and self._saved[x].left_out]:
            raise ValueError(
                f"the file leaves out the frozen {listed(frozen)}. To keep the model's own values "
                "there, name them in skip="
            )
        settled = self.moves.keys() | self.skipped[1] | self.left_out[1]
        unfilled = [
            name
            for name, entry in self._wanted.items()
            if name not in settled and 0 not in entry.model_shape
        ]
        if unfilled:
            raise ValueError(
                f"no entry of the mapping fills the model's {listed(unfilled)}. Add one, or to "
                f"leave tensors as they are, pass skip={json.dumps(unfilled[:8])}"
            )
        if not self.moves:
            raise ValueError("no tensor is left for the mapping to fill")
        self.skipped[0] -= self._used

    def check_used(self) -> dict[str, str]:
        """Raises a ValueError if a tensor of the file has no place. Returns its `duplicates`."""
        settled = self._used | self.skipped[0] | self.left_out[0]
        unused = [
            x for x in self._saved.values() if x.name not in settled and 0 not in x.model_shape
        ]
        self.left_out[0] |= {
            x.name for x in map(whole, unused) if x.is_loose_buffer or x.is_optional
        }
        unused = [entry for entry in unused if entry.name not in self.left_out[0]]
        names = {
            key: name for name in self._renamed.shapes for key in self._renamed.keys_of([name])
        }
        entries = (*self._mapping._entries, *self._mapping._hub)
        found = duplicates(self._file, unused, [self._saved[key] for key in sorted(self._used)])
        left = [entry.name for entry in unused if entry.name not in found]
        if left:
            entry = entry_naming([x for x in entries if x.model], names.get(left[0], left[0]))
            cause = f", although the mapping has the entry {entry.title!r:.400}" if entry else ""
            remedy = f"To leave tensors out on purpose, pass skip={json.dumps(left[:8])}"
            if self._in_command:
                remedy = 'To leave one out on purpose, add an entry whose "model" is []'
            raise ValueError(f"the model has no place for {listed(left)}{cause}. {remedy}")
        return found

    def matching(self) -> Matching:
        """Returns the steps that make each tensor."""
        tied = self.check_used()

        @cache
        def read(source: Source) -> Step:
            return source_step(source, self._saved)

        entries = []
        for name in self._wanted or self.moves:
            each, shape = self.moves.get(name), self._resolved.shapes.get(name, ())
            if each:
                step = moves.step_of(each, shape, read)
                dtype = steps.sources_of(step)[0].dtype
                target = self._wanted.get(name) or plain_entry(name, shape, dtype)
                entries.append(MappingEntry(target, step, description=self._described(name)))
        notes = {
            "no shape gives {}, so the proof's sizes were kept. If they differ, pass sizes=": [
                f"{name} = {size}" for name, size in self._resolved.assumed.items()
            ],
            "the mapping leaves out the file's {}": sorted(self.left_out[0]),
            "the mapping leaves alone the model's {}": sorted(self.left_out[1]),
            "these equal other tensors of the file, and were taken as tied to them: {}": list(tied),
            "these were folded, so the outputs carry over, but training will differ: {}": [
                name for name, each in self.moves.items() if any(x.source.fold for x in each)
            ],
        }
        texts = [text.format(listed(names)) for text, names in notes.items() if names]
        return Matching(entries, risks=self.risks, notes=texts)

    def _described(self, name: str) -> str:
        entry = self._resolved.entries[name][0]
        words = [entry.fold, str(entry.pattern or ""), f"+ {entry.add}" if entry.add else ""]
        return ", ".join(filter(None, words)) or "unchanged"


def duplicates(file: WeightFile, unused: Sequence[Entry], used: Iterable[Entry]) -> dict[str, str]:
    """Returns the one of `used` that each of `unused` equals, as a tied weight's copy does."""
    alike: dict[tuple[Sizes, str], list[Entry]] = defaultdict(list)
    for entry in used:
        alike[entry.model_shape, entry.dtype].append(entry)

    def digest(entry: Entry) -> bytes | None:
        value = np.ascontiguousarray(file.tensor(entry)).reshape(-1)
        # Two biases that are all zeros are equal, and need not be tied.
        return None if (value == value[0]).all() else hashlib.sha1(value.data).digest()

    @cache
    def by_digest(shape: Sizes, dtype: str) -> dict[bytes | None, str]:
        return {digest(entry): entry.name for entry in reversed(alike[shape, dtype])}

    found = {}
    for entry in unused:
        key = entry.model_shape, entry.dtype
        own = digest(entry) if alike[key] and not entry.left_out else None
        if own and own in by_digest(*key):
            found[entry.name] = by_digest(*key)[own]
    return found


def _check_frameworks(mapping: WeightMapping, file: Metadata, model: Metadata | None) -> None:
    """A square matrix would fit in either layout, so no shape need show such a mistake."""
    (start, end), found = mapping._frameworks, (file.framework, model.framework if model else "")
    fits, fits_reversed = (not any(map(_differ, x, found)) for x in ((start, end), (end, start)))
    if fits_reversed and not fits and start and end:
        raise ValueError(
            f"the mapping goes the other way: it makes a model of {end!r:.40} from a file of "
            f"{start!r:.40}. To go back, give such a model to export(path, model, like=original, "
            "mapping=...), or its file to tlx-optim convert --like. Those write the weights alone. "
            "To bring the optimizer too, save and load with probe="
        )
    for key, word, stated, own in zip(("from", "to"), ("file", "model"), (start, end), found):
        if _differ(stated, own):
            raise ValueError(
                f"the mapping goes {key} {stated!r:.40}, but the {word} has the layouts of {own}. "
                f'If its entries hold all the same, take "{key}" out of it'
            )


def _differ(*frameworks: str) -> bool:
    """Whether two frameworks are both known, and have other layouts."""
    pair = set(frameworks)
    return len(pair) > 1 and pair.isdisjoint(("", "numpy", UNKNOWN)) and not pair <= {*LIKE_TORCH}
