"""Say what each of a file's arrays is to its layer, where the file has only names and shapes."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from tlx_optim.checkpoint.entry import Entry
from tlx_optim.checkpoint.layout import arranged, part_of
from tlx_optim.layers.anatomies import MAGNITUDE
from tlx_optim.layers.roles import STATISTICS, Role
from tlx_optim.port.files import fused
from tlx_optim.port.files.dense import Orientations
from tlx_optim.port.files.keys import split
from tlx_optim.port.files.origin import LIKE_TORCH
from tlx_optim.port.files.readings import ATTRIBUTES, Reading, by_name, readings
from tlx_optim.port.files.stored import Array
from tlx_optim.port.files.weight_norm import is_weight_normed
from tlx_optim.port.names import spelling
from tlx_optim.port.pieces import Piece, pieces_of

_ROLES = {name: role for role, names in ATTRIBUTES.items() for name in names.split()}
#: Buffers that older releases of transformers saved.
_LEFTOVERS = re.compile("masked_bias|inv_freq|causal_mask|attn_mask")
_SQUARE = (
    "a square weight may be held as (out, in), or as (in, out) like that of transformers' Conv1D, "
    "and the file does not show which. These would be taken for "
)
_IF_STATED = ', which source="torch" confirms (--source in a command)'
_LIKE_THE_REST = "these square weights go by their names and neighbours, and were taken for "
_COMPAT = (
    "some of the file's dense weights are (out, in), as in paddle.compat, and a square one may be "
    "too. These would be taken for (in, out)"
)
_MATRIX = "a matrix with no bias may be a dense layer's or an embedding's. These were taken for "
_VECTOR = "a vector with no bias may be a norm's or a PReLU's. These were taken for "
_KERNEL = "a kernel of such a shape has two readings. These were taken for "


@dataclass
class _Layer:
    name: str
    keys: dict[str, str]  # by role
    readings: list[Reading]
    weight: Entry


def bare(key: str, array: Array) -> Entry:
    (layer, attribute), shape = split(key), array.shape
    is_mask = attribute == "bias" and len(shape) == 4 and shape[:3] == (1, 1, shape[3])
    is_buffer = is_mask or bool(_LEFTOVERS.fullmatch(attribute)) or "float" not in array.dtype
    axes = tuple(range(len(shape)))
    return Entry(key, layer, "", None, attribute, is_buffer, array.dtype, shape, shape, axes)


class Inference:
    """`wanted` are the entries of the model, which settles what the file leaves open."""

    def __init__(
        self,
        arrays: Mapping[str, Array],
        framework: str,
        wanted: Sequence[Entry],
        is_ordered: bool,
        is_stated: bool,
    ) -> None:
        self._is_stated = is_stated
        self._arrays, self._framework, self._is_ordered = arrays, framework, is_ordered
        self._orientations = Orientations(arrays)
        pieces = pieces_of(wanted)
        self._weights = [x for x in pieces if x.kind and x.role == "weight"]
        self._named = {spelling(x.layer): x for x in self._weights}
        self._bare = {spelling(x.name) for x in pieces if not x.is_known and len(x.shape) == 1}
        self._declared = {spelling(x.name) for x in wanted if x.declared}
        self._biases = {spelling(x.name): x for x in pieces if x.kind and x.role == "bias"}
        is_keras = framework == "tensorflow"
        self.entries = {
            key: replace(bare(key, x), channels_last=is_keras, made=x.made, chained=x.chained)
            for key, x in arrays.items()
        }
        #: For each square weight whose layout is a guess, the sentence that its name completes.
        self.guesses: dict[str, str] = {}
        #: The same where the kind of layer is a guess, which a model's layer confirms or refutes.
        self.kinds: dict[str, str] = {}
        #: The same for those that the rest of the file supports, but cannot prove.
        self.assumptions: dict[str, str] = {}
        self._layers = self._plain_layers()
        for layer in self._layers:
            self._describe(layer, self._choice(layer))

    def _plain_layers(self) -> list[_Layer]:
        grouped: dict[str, dict[str, str]] = defaultdict(dict)
        for key, entry in self.entries.items():
            if found := fused.meaning(key, self._arrays):
                self._set(key, *found)
            elif is_weight_normed(key, self._arrays):
                grouped[entry.layer]["weight" if entry.role == "weight_v" else "magnitude"] = key
            elif (role := _ROLES.get(entry.role)) and (role == "batches" or not entry.buffer):
                grouped[entry.layer].setdefault(role, key)
                if entry.role == role:  # Then a "scale" or a "beta" beside it is something else.
                    grouped[entry.layer][role] = key
        layers = []
        for name, keys in grouped.items():
            has_statistics = "mean" in keys and "variance" in keys
            key = keys.get("weight") or (keys["mean"] if has_statistics else "")
            if not key and "bias" in keys and (known := self._biases.get(spelling(keys["bias"]))):
                # Its weight has another name, as under `spectral_norm`.
                self._set(keys["bias"], name, known.kind or "", [Role("bias")])
            if not key or all(spelling(x) in self._bare for x in keys.values()):
                continue
            bias = self._arrays.get(keys.get("bias", ""))
            weight, attribute = self._arrays[key], split(key)[1].removesuffix("_v")
            if options := readings(self._framework, attribute, weight, bias, has_statistics):
                layers.append(_Layer(name, keys, options, self.entries[key]))
        return layers

    def _choice(self, layer: _Layer) -> Reading:
        options, shape = layer.readings, layer.weight.shape
        if options[0].kind == "dense" and self._framework in LIKE_TORCH and "bias" in layer.keys:
            return self._square(layer) if shape[0] == shape[1] else options[0]
        is_square = options[0].kind == "dense" and shape[0] == shape[1]
        if is_square and self._framework == "paddle" and self._orientations.has_outputs_first:
            self.guesses[layer.weight.name] = _COMPAT
        if found := self._in_the_model(layer):
            return found
        hint = by_name(split(layer.name)[1])
        choice = next((x for x in options if x.kind == hint), options[0])
        if len(shape) == 2 and len(options) == 2 and choice.kind != hint:
            self.kinds[layer.weight.name] = _MATRIX + "dense layers"
        elif choice.kind == "rms_norm" != hint and len(options) > 1:
            self.kinds[layer.weight.name] = _VECTOR + "RMS norms"
        elif len({x.weight for x in options}) > 1 and len(shape) > 2 and 1 in shape[-2:]:
            self.kinds[layer.weight.name] = _KERNEL + f"plain {len(shape) - 2}-D convolutions"
        return choice

    def _square(self, layer: _Layer) -> Reading:
        if fused.attention_of(layer.name, self._arrays, self._framework) is not None:
            return Reading("dense")
        if "magnitude" in layer.keys:
            return Reading("dense")
        if spelling(layer.weight.name) in self._declared:  # `layouts=` says how the file holds it.
            return Reading("dense")
        is_transposed, is_shown = self._orientations.of_square(layer.name, self._is_stated)
        taken = "(out, in), as a Linear has it"
        if is_transposed:
            taken = "(in, out), as a Conv1D has it"
        if self._framework == "torch" and is_shown:
            self.assumptions[layer.weight.name] = _LIKE_THE_REST + taken
        elif self._framework == "torch":
            would_do = self._orientations.of_square(layer.name, True)[1]
            self.guesses[layer.weight.name] = _SQUARE + taken + _IF_STATED * would_do
        return Reading("dense", Role("weight", (1, 0) if is_transposed else None))

    def _in_the_model(self, layer: _Layer) -> Reading | None:
        """By the model's layer of that name; else by those of that shape, if they tell."""
        namesake = self._named.get(spelling(layer.name))
        found = _fitting(layer, namesake) if namesake else None
        if found and not split(layer.name)[1].isdigit():
            return found
        fits = [x for piece in self._weights if (x := _fitting(layer, piece))]
        if len(set(fits)) == 1:
            return fits[0]
        kinds = {x.kind for x in layer.readings}
        twins = [
            x
            for x in self._layers
            if x.weight.shape == layer.weight.shape and kinds & {y.kind for y in x.readings}
        ]
        if self._is_ordered and len(twins) == len(fits):
            return next(fit for twin, fit in zip(twins, fits) if twin is layer)
        return found

    def _describe(self, layer: _Layer, reading: Reading) -> None:
        owner = fused.attention_of(layer.name, self._arrays, self._framework)
        for name, key in layer.keys.items():
            if name not in STATISTICS or "mean" in layer.keys:
                is_like_weight = name == "weight" or reading.kind == "layer_norm"
                role = replace(reading.weight, name=name) if is_like_weight else Role(name)
                role = MAGNITUDE if name == MAGNITUDE.name else role
                if owner is not None:
                    role = replace(role, part=split(layer.name)[1])
                self._set(key, layer.name if owner is None else owner, reading.kind, [role])

    def _set(self, key: str, owner: str, kind: str, roles: Sequence[Role]) -> None:
        entry = self.entries[key]
        self.entries[key] = replace(
            entry,
            parts=tuple(part_of(entry, owner, kind, role) for role in roles),
            owner=None if owner == entry.layer else owner,
            buffer=roles[0].name in STATISTICS,
        )


def _fitting(layer: _Layer, piece: Piece) -> Reading | None:
    """The reading by which `layer` has the kind and the shape of the model's piece."""
    for reading in layer.readings:
        if reading.kind == piece.kind:
            shape = arranged(layer.weight, reading.weight.axes, reading.weight.shape).shape
            if shape == piece.shape:
                return reading
            if piece.kind == "layer_norm" and shape == (math.prod(piece.shape),):  # Paddle's.
                return Reading("layer_norm", Role("weight", shape=piece.shape))
    return None
