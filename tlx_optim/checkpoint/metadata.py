"""The JSON that describes a checkpoint: writing it, and reading it without trusting it."""

import json
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, get_args

import numpy as np

from tlx_optim.checkpoint.container import CODES
from tlx_optim.checkpoint.entry import Entry, TensorPart
from tlx_optim.common.fields import Fields
from tlx_optim.ir.blocks import TOP_CODES, block_count
from tlx_optim.ir.packing import HELD_AS
from tlx_optim.ir.slots import SCALES
from tlx_optim.layers.layout import Layout, Sizes
from tlx_optim.layers.roles import Kind
from tlx_optim.layers.view import View

FORMAT_VERSION = 3
MAX_NESTING = 64
MAX_AXES = 32

#: A JSON object, such as the optimizer's state or what that says of one weight.
Json = dict[str, Any]

#: The fields of a tensor that a file leaves out if they are false, null or empty, with their types.
_OPTIONAL: Json = {
    **dict.fromkeys(("declared", "channels_last"), bool),
    **dict.fromkeys(("channels", "made"), int | None),
    **dict.fromkeys(("owner", "label"), str | None),
    "settings": dict,
    "member": dict | None,
}
#: The same for lists, with the types of their items.
_LISTS = {"keys": str, "left_out": float, "chained": int, "stack": int}
_NO_STRUCTURE = bytes(code for code in range(256) if code not in b'"[]{}')
_KINDS, _DTYPES = (*get_args(Kind), None), tuple(CODES)


class ArraySpec(NamedTuple):
    """The shape that an array of a checkpoint must have, and the dtypes that it may have."""

    shape: Sizes
    codes: tuple[str, ...]


class LayerCall(NamedTuple):
    """One call of a layer. Its inputs and outputs are indices of activations."""

    layer: str
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


@dataclass(frozen=True)
class ProbeRecord:
    """What a probe saw when the model was saved."""

    shapes: list[Sizes]  # The shape of each activation.
    calls: list[LayerCall]
    result: tuple[int, ...]  # The indices of the activations that the probe returned.
    gradients: list[str]  # The names of the tensors whose gradients were recorded.
    #: The numbers that the layers keep about their heads. A search tries these first.
    head_numbers: tuple[int, ...] = ()
    #: The names of the buffers that the model keeps in half precision, and that no file holds.
    half_constants: tuple[str, ...] = ()


@dataclass(frozen=True)
class Metadata:
    """Describes the tensors of a file or of a model, and the optimizer that trained them."""

    framework: str
    container: str  # "model", "dict" or "list"
    entries: list[Entry]
    #: The optimizer's state dict, in which each weight names its "tensor" and lists its "slots".
    optimizer: Json | None = None
    probe: ProbeRecord | None = None
    #: What ran the model, if that is not the framework whose layouts it has.
    backend: str | None = None
    #: False for another tool's file that does not list its tensors as the model did.
    is_ordered: bool = True
    #: Whether another tool wrote the file, so that its entries are guesses from names and shapes.
    is_foreign: bool = False
    #: The fields of `Entry`, and the layer settings, that the file's writer never recorded.
    unrecorded: frozenset[str] = frozenset()
    #: A mapping's entries that make the tensors from those of the model's files on the hub.
    hub: Sequence[Json] = ()

    @cached_property
    def tracked(self) -> dict[str, Json]:
        """The optimizer's record of each weight that it knows, by the tensor's name."""
        return {item["tensor"]: item for item in (self.optimizer or {}).get("weights", [])}

    def slots(self, entry: Entry) -> Sequence[str]:
        """Returns the names of a tensor's slots."""
        return self.tracked.get(entry.name, {}).get("slots", ())

    def slot_shapes(self, entry: Entry) -> dict[str, Sizes]:
        """Returns the shape of each slot that is not laid out as its tensor is."""
        shapes = self.tracked.get(entry.name, {}).get("slot_shapes", {})
        return {slot: tuple(map(int, shape)) for slot, shape in shapes.items()}

    def slot_dtypes(self, entry: Entry) -> dict[str, str]:
        """Returns the dtype of each slot that is stored in 8 or 16 bits."""
        return self.tracked.get(entry.name, {}).get("slot_dtypes", {})

    def view(self, entry: Entry) -> View | None:
        """Returns how a matrix rule saw the tensor, or None if no such rule trained it."""
        saved = self.tracked.get(entry.name, {}).get("view")
        return None if saved is None else View.read(Fields(saved, f"the view of {entry.name!r}"))

    def split(self, group: int) -> int:
        """Returns into how many equal parts the matrix rule of a group cuts each weight."""
        state = Fields(self.optimizer, "optimizer")
        settings = {"split": 1, **state.get("hyperparameters")}
        for own in state.each("groups")[group : group + 1]:
            settings.update(own.value)
        fields = Fields(settings, f"group {group}")
        if not isinstance(settings["split"], list):
            return fields.integer("split", at_least=1)
        sizes = fields.sizes("split")
        return len(sizes) if len(set(sizes)) == 1 else 1

    def arrays(self) -> dict[str, ArraySpec]:
        """Returns every array that a checkpoint with this metadata holds, by its key."""
        arrays, floats = {}, ("F32", "F64")
        probe = self.probe or ProbeRecord([], [], (), [])
        with_gradients = set(probe.gradients)
        for entry in self.entries:
            name, shape = entry.name, entry.shape
            if not entry.left_out:
                arrays[tensor_key(name)] = ArraySpec(shape, (CODES[entry.dtype],))
            own_shapes = self.slot_shapes(entry)
            for slot in self.slots(entry):
                arrays[slot_key(name, slot)] = ArraySpec(own_shapes.get(slot, shape), floats)
            for slot, dtype in self.slot_dtypes(entry).items():
                arrays[slot_key(name, slot)] = ArraySpec(shape, (CODES[HELD_AS[dtype]],))
                if dtype in TOP_CODES:
                    blocks = block_count(math.prod(shape))
                    arrays[slot_key(name, slot + SCALES)] = ArraySpec((blocks,), floats)
            if name in with_gradients:
                arrays[gradient_key(name)] = ArraySpec(shape, floats)
        for index, shape in enumerate(probe.shapes):
            arrays[activation_key(index)] = ArraySpec(shape, floats)
        return arrays


def tensor_key(name: str) -> str:
    return f"model/{name}"


def slot_key(name: str, slot: str) -> str:
    return f"slot/{slot}/{name}"


def gradient_key(name: str) -> str:
    return f"gradient/{name}"


def activation_key(index: int) -> str:
    return f"activation/{index}"


def encode(metadata: Metadata) -> str:
    """Returns the JSON text that a checkpoint holds for `metadata`."""
    document: Json = {
        "format_version": FORMAT_VERSION,
        "framework": metadata.framework,
        **({"backend": metadata.backend} if metadata.backend else {}),
        "container": metadata.container,
        "tensors": [_encode_entry(entry) for entry in metadata.entries],
        "optimizer": metadata.optimizer,
        **({"hub": metadata.hub} if metadata.hub else {}),
    }
    if metadata.probe is not None:
        document["probe"] = {
            "activations": [{"shape": shape} for shape in metadata.probe.shapes],
            "calls": [call._asdict() for call in metadata.probe.calls],
            "result": metadata.probe.result,
            "gradients": metadata.probe.gradients,
            "head_numbers": metadata.probe.head_numbers,
            "half_constants": metadata.probe.half_constants,
        }
    return json.dumps(document, separators=(",", ":"))


def _encode_entry(entry: Entry) -> Json:
    item: Json = {
        "name": entry.name,
        "layer": entry.layer,
        "layer_type": entry.layer_type,
        "kind": entry.kind,
        "role": entry.role,
        "buffer": entry.buffer,
        "dtype": entry.dtype,
        "native_shape": entry.model_shape,
        **_encode_layout(entry.layout),
    }
    for key in (*_OPTIONAL, *_LISTS):
        value = getattr(entry, key)
        if value or type(value) in (int, str):  # 0 is a place, and "" the name of the model.
            item[key] = _encode_entry(value) if key == "member" else value
    if entry.parts:
        item["parts"] = list(map(_encode_part, entry.parts))
    return item


def _encode_part(part: TensorPart) -> Json:
    names = {"layer": part.layer, "kind": part.kind, "role": part.role}
    rows = [edge for edges in part.layout.rows for edge in edges]
    return {**names, **_encode_layout(part.layout), "rows": rows}


def _encode_layout(layout: Layout) -> Json:
    item = {"shape": layout.shape, "axes": layout.axes}
    return {**item, "flipped": True} if layout.flipped else item


def parse(text: str) -> Fields:
    """Returns the JSON object in `text`, which may be anything that a file holds."""
    if nesting(text) > MAX_NESTING:
        raise ValueError(f"its metadata is nested more than {MAX_NESTING} levels deep")
    try:
        return Fields(json.loads(text), "the metadata")
    except json.JSONDecodeError as error:
        raise ValueError(f"its metadata is not JSON ({error})") from None


def decode(document: Fields) -> Metadata:
    """Checks a parsed document and returns its metadata. Any fault in it is a ValueError."""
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
        probe=None if probe is None else _probe_record(Fields(probe, "probe")),
        backend=document.get("backend", str) if "backend" in document.value else None,
        hub=document.items("hub", dict) if "hub" in document.value else (),
    )


def nesting(text: str) -> int:
    """Returns how deep the JSON nests. This runs before the parser, which would recurse."""
    unescaped = text.encode(errors="replace").replace(b"\\\\", b"").replace(b'\\"', b"")
    codes = np.frombuffer(unescaped.translate(None, _NO_STRUCTURE), np.uint8)
    brackets = codes[~np.logical_xor.accumulate(codes == ord('"')) & (codes != ord('"'))]
    steps = np.where((brackets == ord("[")) | (brackets == ord("{")), np.int8(1), np.int8(-1))
    return int(steps.cumsum(dtype=np.int32).max(initial=0))


def _entry(item: Fields) -> Entry:
    model_shape, given = item.sizes("native_shape", most=MAX_AXES), item.value
    optional = {key: item.get(key, _OPTIONAL[key]) for key in _OPTIONAL if key in given}
    optional |= {key: item.items(key, _LISTS[key]) for key in _LISTS if key in given}
    channels, channels_last = optional.pop("channels", None), optional.get("channels_last", False)
    flatten: Json = {"channels": channels, "channels_last": channels_last} if channels else {}
    if "parts" in given:
        optional["parts"] = tuple(_part(part, model_shape) for part in item.each("parts"))
    if optional.get("member") is not None:
        optional["member"] = _entry(Fields(given["member"], f"the member of {item.where}"))
    entry = Entry(
        name=item.get("name", str),
        layer=item.get("layer", str),
        layer_type=item.get("layer_type", str),
        kind=item.choice("kind", _KINDS),
        role=item.get("role", str),
        buffer=item.get("buffer", bool),
        dtype=item.choice("dtype", _DTYPES),
        model_shape=model_shape,
        layout=_layout(item, model_shape, **flatten),
        **optional,
    )
    if entry.stack or entry.member:
        _check_stack(item, entry)
    if entry.parts and not _cover_once([part.layout for part in entry.parts]):
        raise item.fault("parts", "of one layout, and hold each of its rows once")
    if channels is not None and not (
        entry.is_dense_weight and channels > 0 and entry.shape[1] % channels == 0
    ):
        raise item.fault("channels", "a divisor of a dense weight's inputs")
    return entry


def _check_stack(item: Fields, entry: Entry) -> None:
    item = Fields({"stack": [], "member": None, **item.value}, item.where)
    member, axes = entry.member, range(len(entry.model_shape))
    if not entry.stack or entry.stack != tuple(axis for axis in axes if axis in entry.stack):
        raise item.fault("stack", "some of the axes of native_shape, in order")
    shape = tuple(entry.model_shape[axis] for axis in axes if axis not in entry.stack)
    expected = entry.name, entry.dtype, shape, ()
    if not member or (member.name, member.dtype, member.model_shape, member.stack) != expected:
        raise item.fault("member", "the same tensor without the axes of its stack")


#: A model repeats a few layouts many times, and finding one is quicker than making it.
_shared_layout = lru_cache(maxsize=4096)(Layout)


def _layout(item: Fields, model_shape: Sizes, **more: Any) -> Layout:
    axes, shape = item.sizes("axes", most=MAX_AXES), item.sizes("shape", most=MAX_AXES)
    if sorted(axes) != list(range(len(model_shape))):
        raise item.fault("axes", "an order of the axes of native_shape")
    if math.prod(shape) != math.prod(model_shape):
        raise item.fault("shape", "of the same size as native_shape")
    flipped = "flipped" in item.value and item.get("flipped", bool)
    return _shared_layout(axes, shape, flipped=flipped, **more)


def _part(item: Fields, model_shape: Sizes) -> TensorPart:
    layer, kind, role = (item.get(key, str) for key in ("layer", "kind", "role"))
    edges = item.sizes("rows")
    if len(edges) % 2:
        raise item.fault("rows", "starts and stops in turn")
    rows = tuple(zip(edges[::2], edges[1::2]))
    return TensorPart(layer, kind, role, _layout(item, model_shape, rows=rows))


def _cover_once(layouts: Sequence[Layout]) -> bool:
    """Returns whether the parts of a tensor, together, hold each of its values exactly once."""
    if not all(layout.rows for layout in layouts):
        return len(layouts) == 1
    shape = layouts[0].shape
    if not shape or len({(layout.axes, layout.shape) for layout in layouts}) > 1:
        return False
    starts, stops = zip(*sorted(edges for layout in layouts for edges in layout.rows))
    return (*starts, shape[0]) == (0, *stops) and list(stops) == sorted(stops)


def _probe_record(probe: Fields) -> ProbeRecord:
    shapes = [item.sizes("shape", most=MAX_AXES) for item in probe.each("activations")]

    def places(item: Fields, key: str) -> tuple[int, ...]:
        found = item.sizes(key, most=len(item.get(key, list)))
        if max(found, default=-1) >= len(shapes):
            raise item.fault(key, "places in activations")
        return found

    calls = [
        LayerCall(item.get("layer", str), places(item, "inputs"), places(item, "outputs"))
        for item in probe.each("calls")
    ]
    gradients = list(probe.items("gradients", str))
    more = Fields({"head_numbers": [], "half_constants": [], **probe.value}, probe.where)
    hints = more.items("head_numbers", int), more.items("half_constants", str)
    return ProbeRecord(shapes, calls, places(probe, "result"), gradients, *hints)


def _check_optimizer(state: Fields, tensors: dict[str, Entry]) -> None:
    """Checks what ties the state to the file. The optimizer checks the rest as it loads."""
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
        if "slot_dtypes" in weight.value:
            _check_small_slots(weight)
        if "slots_of_weights" in weight.value:
            weight.items("slots_of_weights", str)
        if "tallies" in weight.value:
            Fields(weight.get("tallies"), f"the tallies of {weight.where}")
    _no_repeats("optimizer weight", [weight.get("tensor", str) for weight in weights])


def _check_small_slots(weight: Fields) -> None:
    small = Fields(weight.get("slot_dtypes"), f"slot_dtypes of {weight.where}")
    for slot in small.value:
        small.choice(slot, tuple(HELD_AS))
        if slot not in weight.get("slots") or slot in weight.value.get("slot_shapes", ()):
            raise weight.fault("slot_dtypes", "of slots that have the shape of the tensor")


def _check_view(weight: Fields, entry: Entry) -> None:
    view = View.read(Fields(weight.get("view"), f"the view of {weight.where}"))
    if view.model_shape != entry.model_shape:
        raise weight.fault("view", "of the tensor's native_shape")
    shapes = Fields(weight.value.get("slot_shapes", {}), f"slot_shapes of {weight.where}")
    if not shapes.value.keys() <= set(weight.get("slots")):
        raise weight.fault("slot_shapes", "of slots that it has")
    for slot in shapes.value:
        shape = shapes.sizes(slot, most=MAX_AXES)
        if view.parts > 1 and shape[:1] != (view.parts,):
            raise shapes.fault(slot, f"a shape that starts with the view's {view.parts} parts")


def _no_repeats(what: str, names: list[str]) -> None:
    if len(set(names)) < len(names):
        name, _ = Counter(names).most_common(1)[0]
        raise ValueError(f"the {what} {name!r:.200} is listed twice")
