"""Say what each of a file's arrays is to its layer, where the file has only names and shapes."""

import math
import re
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace

from tlx_optim.checkpoint.entry import Entry
from tlx_optim.layers.description import fitted
from tlx_optim.layers.layout import SAME, TRANSPOSED, Layout, Sizes
from tlx_optim.layers.roles import BIAS, NORMED, STATISTICS, Role, dotted
from tlx_optim.layers.tables import file_layers
from tlx_optim.port.files import readings
from tlx_optim.port.files.dense import Orientations
from tlx_optim.port.files.keys import split
from tlx_optim.port.files.origin import LIKE_TORCH
from tlx_optim.port.files.readings import PlainLayers, Reading
from tlx_optim.port.files.stored import Array
from tlx_optim.port.names import spelling
from tlx_optim.port.pieces import Piece, layers_of, pieces_of

#: Buffers that older releases of transformers saved.
_LEFTOVERS = re.compile("masked_bias|inv_freq|causal_mask|attn_mask")
#: The kind that a layer's own name suggests. The first match counts.
_SUGGESTED = {
    "embedding": r"wte|wpe|shared|embed_(tokens|positions|in)|.*emb(ed(ding)?s?)?",
    "dense": r".*(proj|head|fc|lin|dense|classifier|score|lora_[ab]).*|w?[qkvo]|w\d",
    "rms_norm": r".*norm.*|(.*_)?ln.*",
    "prelu": r".*(relu|act).*",
}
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
_MIRRORED = (
    "a transposed convolution with as many inputs as outputs does not show its transpose_kernel. "
    "These would be taken for Flax's default, False"
)
_MATRIX = "a matrix with no bias may be a dense layer's or an embedding's. These were taken for "
_VECTOR = "a vector with no bias may be a norm's or a PReLU's. These were taken for "
_KERNEL = "a kernel of such a shape has two readings. These were taken for "


@dataclass
class _PlainLayer:
    """A layer of the file that is neither attention nor recurrent."""

    name: str
    keys: dict[str, str]  # by attribute
    #: The key of its main tensor, which is usually its weight, and that tensor's shape.
    main: str
    shape: Sizes
    readings: list[Reading]


def bare(key: str, array: Array) -> Entry:
    """Returns the entry of an array whose layer is not known."""
    (layer, attribute), shape = split(key), array.shape
    is_mask = attribute == "bias" and len(shape) == 4 and shape[:3] == (1, 1, shape[3])
    is_buffer = is_mask or bool(_LEFTOVERS.fullmatch(attribute)) or "float" not in array.dtype
    layout = SAME.resolve(shape)
    return Entry(key, layer, "", None, attribute, is_buffer, array.dtype, shape, layout)


class Inference:
    """Describes the arrays of another tool's file by the table of the file's framework.

    Args:
        arrays: The file's arrays, by their keys.
        framework: The framework whose names and layouts they have.
        wanted: The entries of the model, which settles what the file leaves open.
        is_ordered: Whether the file has its layers in the model's order.
        is_stated: Whether the user, or a checkpoint of ours, named the framework.
    """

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
        #: The main tensor of each known layer of the model: its weight, or else its first.
        self._weights = [
            next((x for x in layer.pieces if x.role == "weight"), layer.pieces[0])
            for layer in layers_of(pieces)
            if layer.kind
        ]
        self._named = {spelling(x.layer): x for x in self._weights}
        self._bare = {spelling(x.name) for x in pieces if not x.is_known and len(x.shape) == 1}
        self._declared = {spelling(x.name) for x in wanted if x.declared}
        self._biases = {spelling(x.name): x for x in pieces if x.kind and x.role == "bias"}
        is_last = file_layers(framework).is_channels_last
        self.entries = {
            key: replace(bare(key, x), channels_last=is_last, made=x.made, chained=x.chained)
            for key, x in arrays.items()
        }
        for key in filter(self._is_quantized, arrays):
            entry = replace(self.entries[key], layer_type="packed codes and their scales")
            self.entries[key] = replace(entry, settings={"quantization": []})
        #: For each square weight whose layout is a guess, the sentence that its name completes.
        self.guesses: dict[str, str] = {}
        #: The same where the kind of layer is a guess, which a model's layer confirms or refutes.
        self.kinds: dict[str, str] = {}
        #: The same for the layouts that the rest of the file supports, but cannot prove.
        self.assumptions: dict[str, str] = {}
        finders = readings.attention_layers, readings.recurrent_cells, readings.cells_of_sublayers
        for fused in (layer for find in finders for layer in find(arrays, framework)):
            for key, roles in fused.roles.items():
                self._set(key, fused.owner, fused.kind, roles)
                if fused.kind == "dense" and roles[0].layout.axes == TRANSPOSED.axes:
                    self._check_for_compat(key)
        self._layers = self._plain_layers()
        self._weights_by_size: dict[int, list[Piece]] = defaultdict(list)
        for piece in self._weights:
            self._weights_by_size[math.prod(piece.shape)].append(piece)
        self._layers_by_shape: dict[Sizes, list[_PlainLayer]] = defaultdict(list)
        for layer in self._layers:
            self._layers_by_shape[layer.shape].append(layer)
        self._by_shape: dict[Hashable, dict[str, Reading]] = {}
        for layer in self._layers:
            self._describe(layer, self._choice(layer))

    def _is_quantized(self, key: str) -> bool:
        layer, attribute = split(key)
        is_packed = attribute == "weight" and "float" not in self._arrays[key].dtype
        return is_packed and dotted(layer, "scales") in self._arrays

    def _plain_layers(self) -> list[_PlainLayer]:
        grouped: dict[str, dict[str, str]] = defaultdict(dict)
        for key, entry in self.entries.items():
            is_count = not self._arrays[key].shape
            if not entry.parts and (is_count or not entry.buffer):
                grouped[entry.layer][entry.role] = key
        reader, layers = PlainLayers(self._framework), []
        for name, keys in grouped.items():
            for weight, others in NORMED.values():
                if keys.keys() >= {weight, *others}:
                    keys["weight"] = keys[weight]
            tensors = {attribute: self._arrays[key] for attribute, key in keys.items()}
            main = reader.main_attribute(tensors)
            if main is None:  # The weight may have another name, as under pruning.
                for key in keys.values():
                    if spelling(key) in self._biases:
                        self._set(key, name, self._biases[spelling(key)].kind or "", [BIAS])
                continue
            options = reader.readings(tensors, main)
            if options and not all(spelling(keys[x]) in self._bare for x in options[0].roles):
                layers.append(_PlainLayer(name, keys, keys[main], tensors[main].shape, options))
        return layers

    def _choice(self, layer: _PlainLayer) -> Reading:
        options, shape = layer.readings, layer.shape
        if options[0].kind == "dense":
            self._check_for_compat(layer.main)
            if self._framework in LIKE_TORCH and len(options[0].roles) > 1:  # It has a bias.
                return self._square(layer) if shape[0] == shape[1] else options[0]
            is_conv1d = self._orientations.is_outputs_first_conv1d(layer.name)
            if self._framework == "jax" and is_conv1d and shape[0] == shape[1]:
                self.assumptions[layer.main] = _LIKE_THE_REST + "(out, in), as FlaxConv1D has it"
                self.guesses.pop(layer.main, None)
                return replace(options[0], layout=SAME)
        found = self._in_the_model(layer)
        if found is not None:
            return found
        own_name = split(layer.name)[1]
        hints = (kind for kind, words in _SUGGESTED.items() if re.fullmatch(words, own_name, re.I))
        hint = next(hints, None)
        choice = next((x for x in options if x.kind == hint), options[0])
        if choice.kind == "dense" and len(options) > 1 and hint != "dense":
            self.kinds[layer.main] = _MATRIX + "dense layers"
        elif choice.kind == "rms_norm" and len(options) > 1 and hint != "rms_norm":
            self.kinds[layer.main] = _VECTOR + "RMS norms"
        elif len({x.layout for x in options}) > 1 and len(shape) > 2:
            is_alike = file_layers(self._framework).hides_transposed
            if choice.kind == "conv" if is_alike else 1 in shape[-2:]:
                self.kinds[layer.main] = _KERNEL + f"plain {len(shape) - 2}-D convolutions"
        return choice

    def _check_for_compat(self, key: str) -> None:
        rows, columns = self._arrays[key].shape
        is_mixed = self._framework in ("paddle", "jax") and self._orientations.has_outputs_first
        if rows == columns and is_mixed:
            self.guesses[key] = _COMPAT

    def _square(self, layer: _PlainLayer) -> Reading:
        """Chooses the layout of a square dense weight that has a bias, in a file like PyTorch's."""
        linear = layer.readings[0]
        if any(layer.keys.get(weight) == layer.main for weight, _ in NORMED.values()):
            return linear
        if spelling(layer.main) in self._declared:  # `layouts=` says how the file holds it.
            return linear
        is_transposed, is_shown = self._orientations.of_square(layer.name, self._is_stated)
        taken = "(out, in), as a Linear has it"
        if is_transposed:
            taken = "(in, out), as a Conv1D has it"
        if self._framework == "torch" and is_shown:
            self.assumptions[layer.main] = _LIKE_THE_REST + taken
        elif self._framework == "torch":
            _, would_be_shown = self._orientations.of_square(layer.name, is_stated=True)
            self.guesses[layer.main] = _SQUARE + taken + (_IF_STATED if would_be_shown else "")
        return replace(linear, layout=TRANSPOSED if is_transposed else SAME)

    def _in_the_model(self, layer: _PlainLayer) -> Reading | None:
        """Chooses by the model's layer of that name; else by those of that shape, if they tell."""
        namesake = self._named.get(spelling(layer.name))
        found = _fitting(layer, namesake) if namesake else None
        if found and not split(layer.name)[1].isdigit():
            return found
        key = layer.shape, tuple(layer.readings)
        if key not in self._by_shape:
            self._by_shape[key] = self._for_that_shape(layer)
        return self._by_shape[key].get(layer.name, found)

    def _for_that_shape(self, layer: _PlainLayer) -> dict[str, Reading]:
        """Returns what the model's layers of that shape tell about the file's, by their names."""
        # Any reading keeps the number of values.
        weights = self._weights_by_size[math.prod(layer.shape)]
        fits = list(filter(None, (_fitting(layer, piece) for piece in weights)))
        kinds = {x.kind for x in layer.readings}
        shaped = self._layers_by_shape[layer.shape]
        alike = [x.name for x in shaped if kinds & {y.kind for y in x.readings}]
        if len(set(fits)) == 1:
            return dict.fromkeys(alike, fits[0])
        return dict(zip(alike, fits)) if self._is_ordered and len(alike) == len(fits) else {}

    def _describe(self, layer: _PlainLayer, reading: Reading) -> None:
        shape = reading.layout.shape_for(layer.shape)
        alike = [x for x in layer.readings if x.kind == reading.kind == "conv_transpose"]
        if sum(x.layout.shape_for(layer.shape) == shape for x in alike) > 1:
            self.guesses[layer.main] = _MIRRORED
        for attribute, role in reading.roles.items():
            key = layer.keys[attribute]
            if key == layer.main or reading.kind == "layer_norm":
                role = replace(role, layout=reading.layout)
            self._set(key, layer.name, reading.kind, [role])
        for weight, others in NORMED.values():
            for attribute, role in others.items() if layer.keys.get(weight) == layer.main else ():
                key = layer.keys[attribute]
                self._set(key, layer.name, reading.kind, fitted([role], self._arrays[key].shape))

    def _set(self, key: str, owner: str, kind: str, roles: Sequence[Role]) -> None:
        entry = self.entries[key]
        self.entries[key] = replace(
            entry,
            parts=tuple(entry.as_part(owner, kind, role) for role in roles),
            owner=None if owner == entry.layer else owner,
            buffer=roles[0].name in STATISTICS,
        )


def _fitting(layer: _PlainLayer, piece: Piece) -> Reading | None:
    """Returns the reading by which `layer` has the kind and the shape of the model's piece."""
    for reading in layer.readings:
        if reading.kind == piece.kind:
            shape = reading.layout.shape_for(layer.shape)
            if shape == piece.shape:
                return reading
            # Paddle keeps a layer norm's tensors flat.
            if piece.kind == "layer_norm" and shape == (math.prod(piece.shape),):
                return replace(reading, layout=Layout(shape=piece.shape))
    return None
