"""`tlx-optim convert`."""

import re
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import numpy as np

from tlx_optim.checkpoint.contents import Contents
from tlx_optim.checkpoint.file import Checkpoint
from tlx_optim.checkpoint.metadata import Json, Metadata
from tlx_optim.cli.result import CommandResult
from tlx_optim.common.text import listed
from tlx_optim.interface.models import Models
from tlx_optim.interface.registry import get_backend
from tlx_optim.io.average import with_averaged_weights
from tlx_optim.io.reversing import reversal
from tlx_optim.port import lora
from tlx_optim.port.allow import check_allowed, checked_allow
from tlx_optim.port.files import foreign, writing
from tlx_optim.port.files.like import Likeness
from tlx_optim.port.files.origin import NEEDS_SOURCE, UNKNOWN
from tlx_optim.port.files.reading import describe, failing_as, file_at, framework_name, open_file
from tlx_optim.port.files.stored import Stored, WeightFile
from tlx_optim.port.files.targets import TARGETS
from tlx_optim.port.mapping import MappingEntry
from tlx_optim.port.replay import origins
from tlx_optim.port.replay.backward import MemberReader
from tlx_optim.port.replay.forward import Replay
from tlx_optim.port.replay.moves import as_index
from tlx_optim.port.replay.weight_mapping import WeightMapping, checked_mapping


def convert(
    path: Path, out: Path, to: str | None, source: str | None, allow: Sequence[str]
) -> CommandResult:
    """Writes the weights of the file at `path` to `out`, for the loader of the framework `to`."""
    allow, source = _words(allow), framework_name("source", source)
    with open_file(path) as opened:
        with failing_as(f"cannot read {str(path)!r}"):
            file = describe(opened, source)
        framework = file.metadata.framework
        with failing_as(f"cannot convert {str(path)!r} to {str(out)!r}"):
            _check_apart(out, path, opened)
            if file.metadata.container == "list":
                raise ValueError("its weights have positions, and no names")
            if framework == UNKNOWN:
                raise ValueError(NEEDS_SOURCE)
            target = writing.target_of(out, to, framework)
            if isinstance(opened, Stored) and target == framework:
                # Nothing is rearranged, so every key stays, whatever its tensor is.
                file = foreign.as_bare_weights(opened, framework)
            file = writing.with_layers(with_averaged_weights(file), target)
            matching = writing.matching_for(file, target)
            check_allowed(matching.risks, allow, in_command=True)
            file.verify()
        writing.write(out, matching, file, target)
    remarks = [*map(str, matching.risks), *file.warnings, *file.notes]
    keys = [entry.target.name for entry in matching.entries]
    return _result(out, keys, framework, target, remarks)


def replay(
    path: Path,
    out: Path,
    mapping: Path | None,
    like: Path | None,
    sizes: Sequence[str],
    to: str | None,
    source: str | None,
    allow: Sequence[str],
) -> CommandResult:
    """Writes the model that a mapping makes of `path`, or with `like` goes back from that model."""
    if sizes and not mapping:
        raise ValueError("--size is for the named sizes of a mapping: pass --mapping too")
    if like and to:
        raise ValueError("--like gives the names and layouts: leave out --to")
    allow, source = _words(allow), framework_name("source", source)
    stored, stated = checked_mapping(mapping, dict(map(_size, sizes)) or None, "--size")
    with ExitStack() as stack:
        opened = stack.enter_context(open_file(path))
        original = stack.enter_context(open_file(like)) if like else None
        stack.enter_context(failing_as(f"cannot convert {str(path)!r} to {str(out)!r}"))
        _check_apart(out, path, opened)
        is_matched = stored is None and isinstance(opened, Stored)  # Then its layers matter.
        file = describe(opened, source) if is_matched else origins.under_its_keys(opened, source)
        file = with_averaged_weights(file)
        file = replace(
            file, metadata=replace(file.metadata, entries=lora.merged(file.metadata.entries))
        )
        check_allowed(file.risks, allow, in_command=True)
        if original is None:
            assert stored is not None
            matching = Replay(stored, stated, file, None, in_command=True).matching()
            check_allowed(matching.risks, allow, in_command=True)
            target = _target_of(out, to, stored)
            file.verify()
            writing.write(out, matching, file, target)
            keys = [entry.target.name for entry in matching.entries]
            remarks = [*map(str, matching.risks), *matching.notes]
        else:
            likeness, contents = Likeness(out, original), _as_model(file.metadata)
            read = _member_reader(file)
            back = reversal(likeness.original, contents, read, stored, stated, (), allow, True)
            likeness.write(back.keys(), back.value, is_chief=True)
            target, keys, remarks = likeness.original.framework or UNKNOWN, back.keys(), []
    remarks += [*map(str, file.risks), *file.warnings, *file.notes]
    return _result(out, keys, file.metadata.framework, target, remarks)


def _check_apart(out: Path, path: Path, opened: Checkpoint | Stored) -> None:
    if out.exists() and (out.samefile(file_at(path)) or out.samefile(path)):
        raise ValueError("they are the same file")
    if out.exists() and isinstance(opened, Stored) and any(map(out.samefile, opened.shards)):
        raise ValueError("that is one of its shards")
    if out.is_dir() and out.samefile(file_at(path).parent):
        raise ValueError("that folder holds the input, which is never written over")


def _size(text: str) -> tuple[str, int]:
    found = re.fullmatch(r"(\w+)=([0-9]{1,18})", text)
    if not found:
        raise ValueError(f"--size takes a name and a number, as in head_size=64, got {text!r}")
    return found[1], int(found[2])


def _target_of(out: Path, to: str | None, mapping: WeightMapping) -> str:
    """Returns the framework to write for. The tensors have the layouts of the mapping's model."""
    own = mapping._frameworks[1]
    has_no_loader = own not in TARGETS
    target = writing.target_of(out, to, "numpy" if has_no_loader else own)
    if own not in ("", "numpy", target) and not (has_no_loader and target == "numpy"):
        raise ValueError(
            f"the mapping makes a model of {own!r:.40}, and not of {target}. Write a .safetensors "
            "file, with no --to"
        )
    return target


class _Saved(Models):
    """Stands in for the framework of a model that is only a file."""

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(get_backend("numpy"))
        self._metadata = metadata
        vars(self)["library"] = metadata.framework

    def hub_entries(self, model: object, tensors: object) -> list[Json]:
        return list(self._metadata.hub)


def _as_model(metadata: Metadata) -> Contents:
    if frozen := [entry.name for entry in metadata.entries if entry.left_out]:
        raise ValueError(
            f"it leaves out the frozen {listed(frozen)}. Load it onto its base model, and export "
            "that"
        )
    models = _Saved(metadata)
    return Contents(
        models.backend, None, metadata.container, metadata.entries, {}, {}, dict, models
    )


def _member_reader(file: WeightFile) -> MemberReader:
    """Returns a reader that holds the last few tensors, since each member needs its whole stack."""
    entries = {entry.name: entry for entry in file.metadata.entries}

    @lru_cache(maxsize=3)
    def whole(name: str) -> np.ndarray:
        entry = MappingEntry(entries[name], lora.read_step(entries[name]))
        return entry.value(file.tensor)

    return lambda entry, subscript: whole(entry.name)[as_index(subscript)]


def _words(allow: Sequence[str]) -> list[str]:
    return checked_allow([word for words in allow for word in words.split(",")])


def _result(
    out: Path, keys: Sequence[str], source: str, target: str, remarks: Sequence[str]
) -> CommandResult:
    data = {"source": source, "to": target, "keys": keys, "warnings": remarks}
    summary = f"{out}: {len(keys)} tensors, from {source} for {target}"
    return CommandResult(True, data, [summary, *(f"note: {remark}" for remark in remarks)])
