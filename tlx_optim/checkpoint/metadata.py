"""The JSON that describes a checkpoint: writing it, and reading it without trusting it."""

import json
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import MISSING, asdict, dataclass, fields
from functools import cached_property
from typing import Any, NamedTuple, get_args

import numpy as np

from tlx_optim.checkpoint.container import CODES
from tlx_optim.checkpoint.entry import Entry, Part
from tlx_optim.common.fields import Fields
from tlx_optim.ir.blocks import TOP_CODES, block_count
from tlx_optim.ir.packing import HELD_AS
from tlx_optim.ir.slots import SCALES
from tlx_optim.layers.roles import Kind
from tlx_optim.layers.view import View

FORMAT_VERSION = 3
MAX_NESTING = 64
MAX_AXES = 32
#: A file leaves out the fields of an entry that have these values.
_DEFAULTS: dict[str, Any] = {"settings": {}} | {
    x.name: x.default for x in fields(Entry) if x.default is not MISSING
}


class Call(NamedTuple):
    """A layer's first call. Its numbers are places in `Record.shapes`."""

    layer: str
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


@dataclass(frozen=True)
class Record:
    """What a probe saw."""

    shapes: list[tuple[int, ...]]  # of each activation
    calls: list[Call]
    result: tuple[int, ...]
    gradients: list[str]  # the tensors that have one


@dataclass(frozen=True)
class Metadata:
    framework: str
    container: str  # "model", "dict" or "list"
    entries: list[Entry]
    # The optimizer's state_dict, in which each weight names its "tensor" and lists its "slots".
    optimizer: dict[str, Any] | None = None
    probe: Record | None = None
    version: int = FORMAT_VERSION
    #: False for another tool's file that does not list its tensors as the model did.
    is_ordered: bool = True
    is_foreign: bool = False
    #: What ran the model, if that is not the framework whose layouts it has.
    backend: str | None = None

    @cached_property
    def tracked(self) -> dict[str, dict[str, Any]]:
        """The optimizer's record of each weight that it knows, by the tensor's name."""
        return {item["tensor"]: item for item in (self.optimizer or {}).get("weights", [])}

    def slots(self, entry: Entry) -> Sequence[str]:
        return self.tracked.get(entry.name, {}).get("slots", ())

    def slot_shapes(self, entry: Entry) -> dict[str, tuple[int, ...]]:
        """Those of the slots that are not laid out as the tensor is."""
        shapes = self.tracked.get(entry.name, {}).get("slot_shapes", {})
        return {slot: tuple(map(int, shape)) for slot, shape in shapes.items()}

    def slot_dtypes(self, entry: Entry) -> dict[str, str]:
        """Those of the small slots."""
        return self.tracked.get(entry.name, {}).get("slot_dtypes", {})

    def view(self, entry: Entry) -> View | None:
        """How a matrix rule saw the tensor."""
        saved = self.tracked.get(entry.name, {}).get("view")
        return None if saved is None else View.read(Fields(saved, f"the view of {entry.name!r}"))

    def split(self, group: int) -> int:
        """Into how many equal parts a group's matrix rule cuts each weight."""
        state = Fields(self.optimizer, "optimizer")
        settings = {"split": 1, **state.get("hyperparameters")}
        for own in state.each("groups")[group : group + 1]:
            settings.update(own.value)
        fields = Fields(settings, f"group {group}")
        if not isinstance(settings["split"], list):
            return fields.integer("split", at_least=1)
        sizes = fields.sizes("split")
        return len(sizes) if len(set(sizes)) == 1 else 1

    def arrays(self) -> dict[str, tuple[tuple[int, ...], tuple[str, ...]]]:
        """The key of every array that the file must hold, with its shape and possible dtypes."""
        arrays: dict[str, tuple[tuple[int, ...], tuple[str, ...]]] = {}
        floats, probe = ("F32", "F64"), self.probe or Record([], [], (), [])
        with_gradients = set(probe.gradients)
        codes = CODES if self.version >= 3 else CODES | {"bfloat16": "F32"}
        for entry in self.entries:
            if not entry.left_out:
                arrays[tensor_key(entry.name)] = entry.shape, (codes[entry.dtype],)
            own_shapes = self.slot_shapes(entry)
            for slot in self.slots(entry):
                arrays[slot_key(entry.name, slot)] = own_shapes.get(slot, entry.shape), floats
            for slot, dtype in self.slot_dtypes(entry).items():
                arrays[slot_key(entry.name, slot)] = entry.shape, (CODES[HELD_AS[dtype]],)
                if dtype in TOP_CODES:
                    blocks = (block_count(math.prod(entry.shape)),)
                    arrays[slot_key(entry.name, slot + SCALES)] = blocks, floats
            if entry.name in with_gradients:
                arrays[gradient_key(entry.name)] = entry.shape, floats
        return arrays | {activation_key(i): (x, floats) for i, x in enumerate(probe.shapes)}


def tensor_key(name: str) -> str:
    return f"model/{name}"


def slot_key(name: str, slot: str) -> str:
    return f"slot/{slot}/{name}"


def gradient_key(name: str) -> str:
    return f"gradient/{name}"


def activation_key(index: int) -> str:
    return f"activation/{index}"


def encode(metadata: Metadata) -> str:
    document: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "framework": metadata.framework,
        **({"backend": metadata.backend} if metadata.backend else {}),
        "container": metadata.container,
        "tensors": [
            {key: x for key, x in asdict(entry).items() if _DEFAULTS.get(key, MISSING) != x}
            for entry in metadata.entries
        ],
        "optimizer": metadata.optimizer,
    }
    if probe := metadata.probe:
        document["probe"] = {
            "activations": [{"shape": shape} for shape in probe.shapes],
            "calls": [call._asdict() for call in probe.calls],
            "result": probe.result,
            "gradients": probe.gradients,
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
        _check_optimizer(Fields(optimizer, "optimizer"), {entry.name: entry for entry in entries})
    probe = document.value.get("probe")
    return Metadata(
        framework=document.get("framework", str),
        container=document.choice("container", ("model", "dict", "list")),
        entries=entries,
        optimizer=optimizer,
        probe=None if probe is None else _record(Fields(probe, "probe")),
        version=version,
        backend=document.get("backend", str) if "backend" in document.value else None,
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


def _entry(given: Fields) -> Entry:
    item = Fields({**_DEFAULTS, "parts": [], **given.value}, given.where)
    plain = {key: item.get(key, str) for key in ("name", "layer", "layer_type", "role")}
    plain |= {
        key: item.get(key, bool) for key in ("buffer", "declared", "channels_last", "flipped")
    }
    plain |= {key: item.sizes(key, most=MAX_AXES) for key in ("shape", "native_shape", "axes")}
    plain |= {key: item.get(key, str | None) for key in ("owner", "label")}
    plain |= {key: item.get(key, int | None) for key in ("channels", "made")}
    entry = Entry(
        kind=item.choice("kind", (*get_args(Kind), None)),
        dtype=item.choice("dtype", tuple(CODES)),
        parts=tuple(map(_part, item.each("parts"))),
        settings=item.get("settings", dict),
        keys=item.items("keys", str),
        left_out=item.items("left_out", float),
        chained=item.items("chained", int),
        **plain,
    )
    layouts: list[Entry | Part] = [entry, *entry.parts]
    for layout in layouts:
        if sorted(layout.axes) != list(range(len(entry.native_shape))):
            raise item.fault("axes", "an order of the axes of native_shape")
        if math.prod(layout.shape) != math.prod(entry.native_shape):
            raise item.fault("shape", "of the same size as native_shape")
    if entry.parts and not _cover(entry.parts):
        raise item.fault("parts", "of one layout, and hold each of its rows once")
    if entry.channels is not None and not (
        entry.is_dense_weight and entry.channels > 0 and entry.shape[1] % entry.channels == 0
    ):
        raise item.fault("channels", "a divisor of a dense weight's inputs")
    return entry


def _part(item: Fields) -> Part:
    layer, kind, role = (item.get(key, str) for key in ("layer", "kind", "role"))
    axes, shape = (item.sizes(key, most=MAX_AXES) for key in ("axes", "shape"))
    return Part(layer, kind, role, axes, shape, item.sizes("rows"))


def _cover(parts: tuple[Part, ...]) -> bool:
    if not all(part.rows for part in parts):
        return len(parts) == 1
    if len({(x.axes, x.shape) for x in parts}) > 1 or any(len(x.rows) % 2 for x in parts):
        return False
    starts, stops = zip(*sorted((x.start, x.stop) for part in parts for x in part.ranges))
    return (*starts, *parts[0].shape[:1]) == (0, *stops) and list(stops) == sorted(stops)


def _record(probe: Fields) -> Record:
    shapes = [item.sizes("shape", most=MAX_AXES) for item in probe.each("activations")]

    def places(item: Fields, key: str) -> tuple[int, ...]:
        found = item.sizes(key, most=len(item.get(key, list)))
        if max(found, default=-1) >= len(shapes):
            raise item.fault(key, "places in activations")
        return found

    calls = [
        Call(item.get("layer", str), places(item, "inputs"), places(item, "outputs"))
        for item in probe.each("calls")
    ]
    return Record(shapes, calls, places(probe, "result"), list(probe.items("gradients", str)))


def _check_optimizer(state: Fields, tensors: dict[str, Entry]) -> None:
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
        if weight.value.keys() & {"view", "slot_shapes"}:
            _check_view(weight, tensors[weight.get("tensor")])
        small = Fields(weight.value.get("slot_dtypes", {}), f"slot_dtypes of {weight.where}")
        for slot in small.value:
            small.choice(slot, tuple(HELD_AS))
            if slot not in slots or slot in weight.value.get("slot_shapes", ()):
                raise weight.fault("slot_dtypes", "of slots that have the shape of the tensor")
        if "slots_of_weights" in weight.value:
            weight.items("slots_of_weights", str)
        Fields(weight.value.get("tallies", {}), f"the tallies of {weight.where}")
    _no_repeats("optimizer weight", [weight.get("tensor", str) for weight in weights])


def _check_view(weight: Fields, entry: Entry) -> None:
    view = View.read(Fields(weight.get("view"), f"the view of {weight.where}"))
    if view.native_shape != entry.native_shape:
        raise weight.fault("view", "of the tensor's native_shape")
    shapes = Fields(weight.value.get("slot_shapes", {}), f"slot_shapes of {weight.where}")
    if not shapes.value.keys() <= set(weight.get("slots")):
        raise weight.fault("slot_shapes", "of slots that it has")
    for slot in shapes.value:
        shape = shapes.sizes(slot, most=MAX_AXES)
        if view.parts > 1 and shape[:1] != (view.parts,):
            raise shapes.fault(slot, f"a shape that starts with the view's {view.parts} parts")


def _no_repeats(what: str, names: list[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise ValueError(f"the {what} {name!r:.200} is listed twice")
