"""`tlx-optim convert`."""

import json
from collections.abc import Sequence
from pathlib import Path

from tlx_optim.checkpoint.file import Source
from tlx_optim.cli.outcome import Outcome
from tlx_optim.io.average import with_averaged_weights
from tlx_optim.port.allow import check_allowed, checked_allow
from tlx_optim.port.files.foreign import Foreign
from tlx_optim.port.files.origin import NEEDS_SOURCE, UNKNOWN
from tlx_optim.port.files.reading import open_weights
from tlx_optim.port.files.writing import Plan, planned, target_of, write
from tlx_optim.port.formats import index


def convert(
    path: Path, out: Path, to: str | None, source: str | None, allow: Sequence[str]
) -> Outcome:
    allow = checked_allow([word for words in allow for word in words.split(",")])
    with open_weights(path, source) as reader:
        metadata = reader.metadata
        try:
            if out.exists() and out.samefile(path):
                raise ValueError("they are the same file")
            if out.exists() and any(map(out.samefile, _shards(path, reader))):
                raise ValueError("that is one of its shards")
            if metadata.container == "list":
                raise ValueError("its weights have positions, and no names")
            if metadata.framework == UNKNOWN:
                raise ValueError(NEEDS_SOURCE)
            target = target_of(out, to, metadata.framework)
            plan = _plan(reader, target)
            check_allowed(plan.doubts, allow, in_command=True)
            reader.verify()
        except ValueError as error:
            raise ValueError(f"cannot convert {str(path)!r} to {str(out)!r}: {error}") from None
        write(out, plan.arrays, target)
    remarks = [*map(str, plan.doubts), *reader.warnings, *plan.notes]
    keys = list(plan.arrays)
    data = {"source": metadata.framework, "to": target, "keys": keys, "warnings": remarks}
    summary = f"{out}: {len(keys)} tensors, from {metadata.framework} for {target}"
    return Outcome(True, data, [summary, *(f"note: {remark}" for remark in remarks)])


def _plan(reader: Source, target: str) -> Plan:
    if isinstance(reader, Foreign) and target == reader.metadata.framework:
        # Nothing is rearranged, so it does not matter what each tensor is.
        return Plan(reader.stored.arrays, [], [])
    model = with_averaged_weights(reader)
    arrays, doubts, notes = planned(model.metadata, model.array, target)
    return Plan(arrays, [*model.doubts, *doubts], [*model.notes, *notes])


def _shards(path: Path, reader: Source) -> set[Path]:
    if not (isinstance(reader, Foreign) and reader.stored.format == index.FORMAT):
        return set()
    return {path.parent / name for name in json.loads(path.read_bytes())["weight_map"].values()}
