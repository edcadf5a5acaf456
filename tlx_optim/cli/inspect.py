"""`tlx-optim inspect`."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np

from tlx_optim.checkpoint import file
from tlx_optim.checkpoint.entry import Entry
from tlx_optim.checkpoint.metadata import slot_key, tensor_key
from tlx_optim.cli.outcome import Outcome
from tlx_optim.common.text import table
from tlx_optim.port.files.foreign import Foreign
from tlx_optim.port.files.origin import UNKNOWN
from tlx_optim.port.files.reading import open_weights

_COLUMNS = ("kind", "shape", "dtype", "max_abs", "group", "count", "slots")


def inspect(path: Path, source: str | None = None) -> Outcome:
    with open_weights(path, source) as reader:
        metadata, tracked = reader.metadata, reader.metadata.tracked
        try:
            reader.verify()
        except ValueError as error:
            raise ValueError(f"cannot read {str(path)!r}: {error}") from None
        tensors = [_tensor(reader, e, tracked.get(e.name, {})) for e in metadata.entries]
    foreign = reader.stored.format if isinstance(reader, Foreign) else None
    settings = {key: value for key, value in (metadata.optimizer or {}).items() if key != "weights"}
    nonfinite = [key for tensor in tensors for key in tensor["nonfinite"]]
    notes = [*reader.warnings, *map(str, reader.doubts), *reader.notes]
    values = sum(math.prod(entry.shape) for entry in metadata.entries)
    origin = f"a {metadata.framework} {metadata.container}"
    if metadata.backend:
        origin = f"a {metadata.backend} {metadata.container} with {metadata.framework}'s layouts"
    if metadata.framework == UNKNOWN:
        origin = f"a {metadata.container} of no known framework"
    lines = [
        f"{path}: {foreign or f'format {metadata.version}'}, {origin}, "
        f"{len(tensors)} tensors, {values:,} values",
        *(f"{key}: {json.dumps(v)}" for key, v in settings.items() if key != "format_version"),
        "",
        *table(("tensor", *(key.replace("_", " ") for key in _COLUMNS)), map(_row, tensors)),
        *(f"note: {note}" for note in notes),
        *(f"NaN or infinity in {key}" for key in nonfinite),
    ]
    data = {
        "format": foreign or "tlx_optim",
        "format_version": None if foreign else metadata.version,
        "framework": metadata.framework,
        "container": metadata.container,
        "optimizer": settings or None,
        "tensors": tensors,
        "notes": notes,
    }
    return Outcome(not nonfinite, data, lines)


def _tensor(reader: file.Source, entry: Entry, record: dict[str, Any]) -> dict[str, Any]:
    slots = record.get("slots", [])
    keys = [] if entry.left_out else [tensor_key(entry.name)]
    keys += [slot_key(entry.name, slot) for slot in slots]
    largest = {key: float(np.abs(reader.array(key)).max(initial=0)) for key in keys}
    return {
        **{k: getattr(entry, k) for k in ("name", "kind", "role", "buffer", "shape", "dtype")},
        **({"kind": entry.parts[0].kind, "role": entry.parts[0].role} if entry.parts else {}),
        "max_abs": largest.get(tensor_key(entry.name)),
        "group": record.get("group"),
        "count": record.get("count"),
        "slots": slots,
        **({"slot_dtypes": small} if (small := record.get("slot_dtypes")) else {}),
        "nonfinite": [key for key in keys if not math.isfinite(largest[key])],
    }


def _row(tensor: dict[str, Any]) -> list[object]:
    cells = {key: "-" if value is None else value for key, value in tensor.items()}
    cells["max_abs"] = "left out" if tensor["max_abs"] is None else f"{tensor['max_abs']:.3g}"
    small = tensor.get("slot_dtypes", {})
    cells["slots"] = " ".join(f"{x}:{small[x]}" if x in small else x for x in tensor["slots"])
    return [cells[column] for column in ("name", *_COLUMNS)]
