"""A model in which a file's tensors can be tried out, and whose own are then put back."""

import tempfile
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import IO

import numpy as np

from tlx_optim.checkpoint.contents import Contents
from tlx_optim.checkpoint.entry import Entry
from tlx_optim.checkpoint.file import Source
from tlx_optim.port.matches import Match
from tlx_optim.port.matching import Rules
from tlx_optim.port.transfer import transfers


class Scratch:
    def __init__(self, file: Source, contents: Contents, rules: Rules, backup: IO[bytes]) -> None:
        self._file, self._contents, self._rules, self._backup = file, contents, rules, backup
        self._holds: dict[str, Hashable] = {}
        self._offsets = {}
        # All of them, since a forward pass may change even a weight.
        for entry in contents.entries:
            self._offsets[entry.name] = backup.tell()
            np.save(backup, contents.read(entry))

    def write(self, matches: Sequence[Match], spoiled: bool = False) -> None:
        for move in transfers(self._file, self._contents, matches, self._rules):
            entry = move.wanted
            key = (
                spoiled,
                tuple((x.saved.name, x.wanted.name, x.axes, x.outer) for x in move.matches),
            )
            # Each pass puts the buffers back.
            if entry.buffer or self._holds.get(entry.name) != key:
                if any(match.saved.left_out for match in move.matches):
                    self.put_back(entry)
                value = move.value() if move.has_value else self._contents.read(entry)
                if spoiled and value.dtype.kind == "f":
                    value = 0.1 - 0.5 * value  # No norm or symmetry undoes all three changes.
                self._contents.write(entry, value)
                self._holds[entry.name] = key

    def put_back(self, entry: Entry) -> None:
        self._backup.seek(self._offsets[entry.name])
        if (own := np.load(self._backup)).tobytes() != self._contents.read(entry).tobytes():
            self._contents.write(entry, own)


@contextmanager
def scratch(file: Source, contents: Contents, rules: Rules) -> Iterator[Scratch]:
    """The model's own values wait on the disk, so that they take no memory."""
    with tempfile.TemporaryFile(buffering=0) as backup:
        model = Scratch(file, contents, rules, backup)
        try:
            yield model
        finally:
            for entry in contents.entries:
                model.put_back(entry)
