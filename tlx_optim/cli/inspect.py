"""`tlx-optim inspect`."""

import json
import math
from pathlib import Path

import numpy as np

from tlx_optim.checkpoint.entry import Entry
from tlx_optim.checkpoint.metadata import Json, slot_key, tensor_key
from tlx_optim.cli.result import CommandResult
from tlx_optim.common.text import table
from tlx_optim.port.files.origin import UNKNOWN
from tlx_optim.port.files.reading import describe, failing_as, framework_name, open_file
from tlx_optim.port.files.stored import Stored, WeightFile
from tlx_optim.port.formats import orbax

_COLUMNS = ("kind", "shape", "dtype", "max_abs", "group", "count", "slots")


def inspect(path: Path, source: str | None = None) -> CommandResult:
    """Lists the settings and the tensors of a file. It is a finding if some are not finite."""
    source = framework_name("source", source)
    with open_file(path) as opened, failing_as(f"cannot read {str(path)!r}"):
        file = describe(opened, source)
        foreign = opened.format if isinstance(opened, Stored) else None
        with_values = foreign != orbax.FORMAT  # Such a folder may hold terabytes.
        if with_values:
            file.verify()
        metadata = file.metadata
        tensors = [_tensor(file, entry, with_values) for entry in metadata.entries]
    version = None if isinstance(opened, Stored) else opened.format_version
    settings = {key: value for key, value in (metadata.optimizer or {}).items() if key != "weights"}
    nonfinite = [key for tensor in tensors for key in tensor["nonfinite"]]
    notes = [*file.warnings, *map(str, file.risks), *file.notes]
    notes += [] if with_values else ["the arrays' values were not read, and so not checked"]
    values = sum(math.prod(entry.shape) for entry in metadata.entries)
    origin = f"a {metadata.framework} {metadata.container}"
    if metadata.backend:
        origin = f"a {metadata.backend} {metadata.container} with {metadata.framework}'s layouts"
    if metadata.framework == UNKNOWN:
        origin = f"a {metadata.container} of no known framework"
    rows = [_row(tensor, "left out" if with_values else "-") for tensor in tensors]
    lines = [
        f"{path}: {foreign or f'format {version}'}, {origin}, "
        f"{len(tensors)} tensors, {values:,} values",
        *(f"{key}: {json.dumps(v)}" for key, v in settings.items() if key != "format_version"),
        "",
        *table(("tensor", *(key.replace("_", " ") for key in _COLUMNS)), rows),
        *(f"note: {note}" for note in notes),
        *(f"NaN or infinity in {key}" for key in nonfinite),
    ]
    data = {
        "format": foreign or "tlx_optim",
        "format_version": version,
        "framework": metadata.framework,
        "container": metadata.container,
        "optimizer": settings or None,
        "tensors": tensors,
        "notes": notes,
    }
    return CommandResult(not nonfinite, data, lines)


def _tensor(file: WeightFile, entry: Entry, with_values: bool) -> Json:
    record = file.metadata.tracked.get(entry.name, {})
    slots = record.get("slots", [])
    keys = [] if entry.left_out or not with_values else [tensor_key(entry.name)]
    keys += [slot_key(entry.name, slot) for slot in slots]
    largest = {key: float(np.abs(file.array(key)).max(initial=0)) for key in keys}
    return {
        **{k: getattr(entry, k) for k in ("name", "kind", "role", "buffer", "shape", "dtype")},
        **({"kind": entry.parts[0].kind, "role": entry.parts[0].role} if entry.parts else {}),
        "max_abs": largest.get(tensor_key(entry.name)),
        "group": record.get("group"),
        "count": record.get("count"),
        "slots": slots,
        **({"slot_dtypes": record["slot_dtypes"]} if record.get("slot_dtypes") else {}),
        "nonfinite": [key for key in keys if not math.isfinite(largest[key])],
    }


def _row(tensor: Json, unread: str) -> list[object]:
    cells = {key: "-" if value is None else value for key, value in tensor.items()}
    cells["max_abs"] = unread if tensor["max_abs"] is None else f"{tensor['max_abs']:.3g}"
    small = tensor.get("slot_dtypes", {})
    cells["slots"] = " ".join(f"{x}:{small[x]}" if x in small else x for x in tensor["slots"])
    return [cells[column] for column in ("name", *_COLUMNS)]
