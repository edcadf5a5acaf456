"""The JSON that describes a checkpoint: writing it, and reading it without trusting it."""

import json
import math
from collections import Counter
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, get_args

import numpy as np

from tlx_optim.checkpoint.entry import Entry
from tlx_optim.fields import Fields
from tlx_optim.model.description import Kind

FORMAT_VERSION = 1
MAX_NESTING = 64
MAX_AXES = 32
# Each dtype that a model may hold, and the safetensors dtype that stores it.
STORED_AS = {
    "bfloat16": "F32",
    "complex64": "C64",
    "bool": "BOOL",
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
}


@dataclass(frozen=True)
class Metadata:
    framework: str
    container: str  # "model", "dict" or "list"
    entries: list[Entry]
    # The optimizer's state_dict, in which each weight names its "tensor" and lists its "slots".
    optimizer: dict[str, Any] | None

    @cached_property
    def tracked(self) -> dict[str, dict[str, Any]]:
        """The optimizer's record of each weight that it knows, by the tensor's name."""
        return {item["tensor"]: item for item in (self.optimizer or {}).get("weights", [])}

    def arrays(self) -> dict[str, tuple[tuple[int, ...], tuple[str, ...]]]:
        """The key of every array that the file must hold, with its shape and possible dtypes."""
        arrays: dict[str, tuple[tuple[int, ...], tuple[str, ...]]] = {}
        for entry in self.entries:
            arrays[tensor_key(entry.name)] = entry.shape, (STORED_AS[entry.dtype],)
            for slot in self.tracked.get(entry.name, {}).get("slots", ()):
                arrays[slot_key(entry.name, slot)] = entry.shape, ("F32", "F64")
        return arrays


def tensor_key(name: str) -> str:
    return f"model/{name}"


def slot_key(name: str, slot: str) -> str:
    return f"slot/{slot}/{name}"


def encode(metadata: Metadata) -> str:
    document = {
        "format_version": FORMAT_VERSION,
        "framework": metadata.framework,
        "container": metadata.container,
        "tensors": [asdict(entry) for entry in metadata.entries],
        "optimizer": metadata.optimizer,
    }
    return json.dumps(document, separators=(",", ":"))


def decode(text: str) -> Metadata:
    """Parse and check `text`. Whatever it holds, the only error is a ValueError."""
    if _nesting(text) > MAX_NESTING:
        raise ValueError(f"its metadata is nested more than {MAX_NESTING} levels deep")
    try:
        document = Fields(json.loads(text), "the metadata")
    except json.JSONDecodeError as error:
        raise ValueError(f"its metadata is not JSON ({error})") from None
    version = document.integer("format_version", at_least=1)
    if version > FORMAT_VERSION:
        raise ValueError(
            f"it has format version {version}, and this tlx_optim reads up to {FORMAT_VERSION}: "
            "upgrade tlx_optim"
        )
    entries = [_entry(item) for item in document.each("tensors")]
    _no_repeats("tensor", [entry.name for entry in entries])
    optimizer = document.get("optimizer", dict | None)
    if optimizer is not None:
        _check_optimizer(Fields(optimizer, "optimizer"), {entry.name for entry in entries})
    return Metadata(
        framework=document.get("framework", str),
        container=document.choice("container", ("model", "dict", "list")),
        entries=entries,
        optimizer=optimizer,
    )


def _nesting(text: str) -> int:
    """Measured before parsing, since the parser recurses."""
    unescaped = text.replace("\\\\", "").replace('\\"', "")
    codes = np.frombuffer(unescaped.encode(errors="replace"), np.uint8)
    outside = ~np.logical_xor.accumulate(codes == ord('"'))
    opens = ((codes == ord("[")) | (codes == ord("{"))) & outside
    closes = ((codes == ord("]")) | (codes == ord("}"))) & outside
    steps = np.where(opens[opens | closes], np.int8(1), np.int8(-1))
    return int(steps.cumsum(dtype=np.int32).max(initial=0))


def _entry(item: Fields) -> Entry:
    fields = {key: item.get(key, str) for key in ("name", "layer", "layer_type", "role")}
    fields |= {key: item.get(key, bool) for key in ("buffer", "declared", "channels_last")}
    fields |= {key: item.sizes(key, most=MAX_AXES) for key in ("shape", "native_shape", "axes")}
    entry = Entry(
        kind=item.choice("kind", (*get_args(Kind), None)),
        dtype=item.choice("dtype", tuple(STORED_AS)),
        channels=item.get("channels", int | None),
        **fields,
    )
    if sorted(entry.axes) != list(range(len(entry.native_shape))):
        raise item.fault("axes", "an order of the axes of native_shape")
    if math.prod(entry.shape) != math.prod(entry.native_shape):
        raise item.fault("shape", "of the same size as native_shape")
    if entry.channels is not None and not (
        entry.is_dense_weight and entry.channels > 0 and entry.shape[1] % entry.channels == 0
    ):
        raise item.fault("channels", "a divisor of a dense weight's inputs")
    return entry


def _check_optimizer(state: Fields, tensors: set[str]) -> None:
    """Check what ties the state to the file. The optimizer checks the rest as it loads."""
    state.get("optimizer", str)
    state.get("hyperparameters", dict)
    state.integer("iterations")
    weights = state.each("weights")
    for weight in weights:
        if weight.get("tensor", str) not in tensors:
            raise weight.fault("tensor", "the name of a tensor in the file")
        weight.integer("group")
        weight.integer("count")
        slots = weight.get("slots", list)
        if not all(isinstance(slot, str) and "/" not in slot for slot in slots):
            raise weight.fault("slots", "a list of names")
        _no_repeats("slot", slots)
    _no_repeats("optimizer weight", [weight.get("tensor", str) for weight in weights])


def _no_repeats(what: str, names: list[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise ValueError(f"the {what} {name!r:.200} is listed twice")
