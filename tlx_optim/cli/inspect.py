"""`tlx-optim inspect`."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np

from tlx_optim.checkpoint import file
from tlx_optim.checkpoint.entry import Entry
from tlx_optim.checkpoint.metadata import FORMAT_VERSION, slot_key, tensor_key
from tlx_optim.checkpoint.text import table
from tlx_optim.cli.outcome import Outcome

_COLUMNS = ("kind", "shape", "dtype", "max_abs", "group", "count", "slots")


def inspect(path: Path) -> Outcome:
    with file.read(path) as reader:
        metadata, tracked = reader.metadata, reader.metadata.tracked
        tensors = [_tensor(reader, e, tracked.get(e.name, {})) for e in metadata.entries]
    settings = {key: value for key, value in (metadata.optimizer or {}).items() if key != "weights"}
    nonfinite = [key for tensor in tensors for key in tensor["nonfinite"]]
    values = sum(math.prod(entry.shape) for entry in metadata.entries)
    lines = [
        f"{path}: format {FORMAT_VERSION}, a {metadata.framework} {metadata.container}, "
        f"{len(tensors)} tensors, {values:,} values",
        *(f"{key}: {json.dumps(v)}" for key, v in settings.items() if key != "format_version"),
        "",
        *table(("tensor", *(key.replace("_", " ") for key in _COLUMNS)), map(_row, tensors)),
        *(f"NaN or infinity in {key}" for key in nonfinite),
    ]
    data = {
        "format_version": FORMAT_VERSION,
        "framework": metadata.framework,
        "container": metadata.container,
        "optimizer": settings or None,
        "tensors": tensors,
    }
    return Outcome(not nonfinite, data, lines)


def _tensor(reader: file.Reader, entry: Entry, record: dict[str, Any]) -> dict[str, Any]:
    slots = record.get("slots", [])
    keys = [tensor_key(entry.name), *(slot_key(entry.name, slot) for slot in slots)]
    largest = {key: float(np.abs(reader.array(key)).max(initial=0)) for key in keys}
    return {
        **{k: getattr(entry, k) for k in ("name", "kind", "role", "buffer", "shape", "dtype")},
        "max_abs": largest[keys[0]],
        "group": record.get("group"),
        "count": record.get("count"),
        "slots": slots,
        "nonfinite": [key for key in keys if not math.isfinite(largest[key])],
    }


def _row(tensor: dict[str, Any]) -> list[object]:
    cells = {key: "-" if value is None else value for key, value in tensor.items()}
    cells |= {"max_abs": f"{tensor['max_abs']:.3g}", "slots": " ".join(tensor["slots"])}
    return [cells[column] for column in ("name", *_COLUMNS)]
