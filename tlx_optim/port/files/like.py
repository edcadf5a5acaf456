"""Writes new values in the form of an original: its keys, dtypes, shards, config and tokenizer."""

import filecmp
import math
import re
import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from tlx_optim.checkpoint import container
from tlx_optim.checkpoint.atomic import filling, replacing
from tlx_optim.checkpoint.file import Checkpoint
from tlx_optim.common.progress import progress_bar
from tlx_optim.common.text import listed
from tlx_optim.port.files.stored import Array, Stored
from tlx_optim.port.files.writing import FORMATS
from tlx_optim.port.formats import folder, plain

#: The files beside the weights that a model needs: its config, tokenizer, code and licence.
_COMPANIONS = re.compile(
    r"(?!\.)(?!.*\.index\.json$).*\.(json|txt|model(\.v\d+)?|spm|tiktoken|jinja|codes|bpe|vocab|py)"
    r"|(LICENSE|NOTICE).*"
)


class Likeness:
    """The files that are to be written at `path`. It is a ValueError if they cannot be."""

    def __init__(self, path: Path, original: Checkpoint | Stored) -> None:
        if not isinstance(original, Stored):
            raise ValueError(
                "like= takes the file or folder that a framework's own loader reads, and "
                "tlx_optim.save wrote this one. To write another of those, call save"
            )
        assert original.path is not None
        self.original, self._path, self._first = original, path, original.path
        self._shards = list(original.shards) or [original.path]
        self._is_folder = bool(original.folder or original.shards)
        if any(shard.suffix.lower() not in FORMATS for shard in self._shards):
            raise ValueError(f"like= must hold its weights as one of {', '.join(FORMATS)}")
        if original.warnings:
            raise ValueError(f"like= must hold nothing but weights: {original.warnings[0]}")
        own = [self._first.parent, self._first, *self._shards]
        if path.exists() and any(map(path.samefile, own if self._is_folder else own[1:])):
            raise ValueError("that is the original itself, which is never written over")
        if self._is_folder:
            self._check_folder()
        elif path.suffix.lower() != self._first.suffix.lower() or path.is_dir():
            raise ValueError(
                f"like= is one file, so the path must be a {self._first.suffix} file too. To get a "
                "folder with the config and the tokenizer, pass the original's folder"
            )

    def _check_folder(self) -> None:
        path, written = self._path, [self._first, *self._shards]
        if path.is_file() or (not path.exists() and path.suffix.lower() in FORMATS):
            raise ValueError("like= is a folder or has shards, so the path must be a folder too")
        # The hub's cache holds links, whose targets may be anywhere.
        if any(path.resolve() == each.resolve().parent for each in written):
            raise ValueError("that folder holds the original's files, which are never written over")
        names = {each.name for each in written}
        stale = [x.name for x in path.glob("*") if folder.holds_weights(x.name)]
        if stale := sorted(set(stale) - names):
            raise ValueError(
                f"it has other weights, which a loader might take for the new ones: "
                f"{listed(stale)}. Remove them, or name a new folder"
            )
        own, theirs = path / "config.json", self._first.with_name("config.json")
        if own.is_file() and theirs.is_file() and not filecmp.cmp(own, theirs, shallow=False):
            raise ValueError(
                "it has another config.json than the original. Remove that, or name a new folder"
            )

    def write(
        self, keys: Sequence[str], value: Callable[[str], np.ndarray], is_chief: bool
    ) -> None:
        """Makes each array once, in the order of `keys` if the format allows, and writes them.

        Reading a sharded tensor takes every process, so those that do not write make them too.
        """
        arrays = self.original.arrays
        if any(FORMATS[shard.suffix.lower()][0] is not plain for shard in self._shards):
            keys = sorted(arrays, key=lambda key: self._shards.index(self._shard_of(key)))
        unmade = dict.fromkeys(keys)
        with progress_bar("exporting", sum(map(_bytes, arrays.values())), "B") as bar:

            def make(key: str) -> np.ndarray:
                unmade.pop(key, None)
                bar.update(_bytes(arrays[key]))
                return value(key)

            new = {key: replace(arrays[key], read=partial(make, key)) for key in keys}
            try:
                if is_chief:
                    self._write(new)
            except OSError:
                with suppress(OSError, ValueError):  # The other processes must not be left waiting.
                    _make_all(list(unmade), make)
                raise
            _make_all(list(unmade), make)

    def _shard_of(self, key: str) -> Path:
        return self.original.arrays[key].shard or self._first

    def _write(self, arrays: dict[str, Array]) -> None:
        if not self._is_folder:
            with replacing(self._path) as draft:
                self._write_shards({self._first: draft}, arrays)
            return
        with filling(self._path, last=self._first.name) as drafts:
            self._write_shards({shard: drafts / shard.name for shard in self._shards}, arrays)
            companions = [x for x in self._first.parent.iterdir() if _COMPANIONS.fullmatch(x.name)]
            # A tokenizer that the user has saved there may have new tokens.
            companions = [x for x in companions if not (self._path / x.name).exists()]
            for each in [*companions, self._first] if self.original.shards else companions:
                if each.is_file():
                    shutil.copyfile(each, drafts / each.name)

    def _write_shards(self, drafts: dict[Path, Path], arrays: dict[str, Array]) -> None:
        offsets: dict[str, int] = {}
        for shard, draft in drafts.items():
            module, framework = FORMATS[shard.suffix.lower()]
            if module is plain:
                offsets |= container.copy_header(shard, draft)
            else:
                own = {key: x for key, x in arrays.items() if self._shard_of(key) == shard}
                module.write(draft, own, framework)
        for key in filter(offsets.__contains__, arrays):
            with drafts[self._shard_of(key)].open("r+b") as stream:
                stream.seek(offsets[key])
                stream.writelines(container.chunks_of(key, arrays[key]))


def _make_all(keys: Sequence[str], make: Callable[[str], np.ndarray]) -> None:
    for key in keys:
        make(key)


def _bytes(array: Array) -> int:
    return math.prod(array.shape) * container.encoding(array.dtype).itemsize
