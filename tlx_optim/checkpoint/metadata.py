"""The JSON that describes a checkpoint: writing it, and reading it without trusting it."""

from __future__ import annotations

import json
import math
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, get_args

import numpy as np

from tlx_optim.backends.model import Kind
from tlx_optim.checkpoint.entry import Entry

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
        document = _Object(json.loads(text), "the metadata")
    except json.JSONDecodeError as error:
        raise ValueError(f"its metadata is not JSON ({error})") from None
    version = document.integer("format_version", at_least=1)
    if version > FORMAT_VERSION:
        raise ValueError(
            f"it has format version {version}, and this tlx_optim reads up to {FORMAT_VERSION}: "
            "upgrade tlx_optim"
        )
    entries = [_entry(item) for item in document.objects("tensors")]
    _no_repeats("tensor", [entry.name for entry in entries])
    optimizer = document.field("optimizer", dict, optional=True)
    if optimizer is not None:
        _check_optimizer(_Object(optimizer, "optimizer"), {entry.name for entry in entries})
    return Metadata(
        framework=document.field("framework", str),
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


def _entry(item: _Object) -> Entry:
    entry = Entry(
        name=item.field("name", str),
        layer=item.field("layer", str),
        layer_type=item.field("layer_type", str),
        kind=item.choice("kind", (*get_args(Kind), None)),
        role=item.field("role", str),
        buffer=item.field("buffer", bool),
        dtype=item.choice("dtype", tuple(STORED_AS)),
        shape=item.sizes("shape"),
        native_shape=item.sizes("native_shape"),
        axes=item.sizes("axes"),
        declared=item.field("declared", bool),
        channels=item.field("channels", int, optional=True),
        channels_last=item.field("channels_last", bool),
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


def _check_optimizer(state: _Object, tensors: set[str]) -> None:
    """Check what ties the state to the file. The optimizer checks the rest as it loads."""
    state.field("optimizer", str)
    state.field("hyperparameters", dict)
    state.integer("iterations", at_least=0)
    weights = state.objects("weights")
    for weight in weights:
        if weight.field("tensor", str) not in tensors:
            raise weight.fault("tensor", "the name of a tensor in the file")
        weight.integer("group", at_least=0)
        weight.integer("count", at_least=0)
        slots = weight.field("slots", list)
        if not all(isinstance(slot, str) and "/" not in slot for slot in slots):
            raise weight.fault("slots", "a list of names")
        _no_repeats("slot", slots)
    _no_repeats("optimizer weight", [weight.field("tensor", str) for weight in weights])


def _no_repeats(what: str, names: list[str]) -> None:
    seen = set()
    for name in names:
        if name in seen:
            raise ValueError(f"the {what} {name!r:.200} is listed twice")
        seen.add(name)


class _Object:
    """A JSON object whose fields are checked as they are read."""

    def __init__(self, value: Any, where: str) -> None:
        if not isinstance(value, dict):
            raise ValueError(f"{where} must be an object, got {value!r:.60}")
        self._value, self._where = value, where

    def fault(self, key: str, expected: str) -> ValueError:
        found = f"got {self._value[key]!r:.60}" if key in self._value else "but it is missing"
        return ValueError(f"{key!r} of {self._where} must be {expected}, {found}")

    def field(self, key: str, kind: type, *, optional: bool = False) -> Any:
        value = self._value.get(key, ...)
        if type(value) is not kind and not (optional and value is None):
            raise self.fault(key, f"of type {kind.__name__}")
        return value

    def choice(self, key: str, options: tuple[str | None, ...]) -> Any:
        if self._value.get(key, ...) not in options:
            raise self.fault(key, f"one of {options}")
        return self._value[key]

    def integer(self, key: str, *, at_least: int) -> int:
        if not at_least <= self.field(key, int) < 2**63:
            raise self.fault(key, f"from {at_least} to 2**63 - 1")
        return self._value[key]

    def sizes(self, key: str) -> tuple[int, ...]:
        sizes = self.field(key, list)
        if len(sizes) > MAX_AXES or not all(type(n) is int and 0 <= n < 2**63 for n in sizes):
            raise self.fault(key, f"at most {MAX_AXES} sizes")
        return tuple(sizes)

    def objects(self, key: str) -> list[_Object]:
        return [_Object(item, f"{key}[{i}]") for i, item in enumerate(self.field(key, list))]
