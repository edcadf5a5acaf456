"""Keras's layers. A row lists its variables in the order in which Keras's files number them."""

import math
import sys
from dataclasses import replace
from functools import partial

from tlx_optim.layers import layer_settings as settings
from tlx_optim.layers.layer_settings import Layer, Settings, Window
from tlx_optim.layers.layout import SAME
from tlx_optim.layers.roles import (
    BIAS,
    FLATTEN,
    INPUTS_FIRST,
    QKV,
    WEIGHT,
    Role,
    einsum_terms,
    recurrent_part,
)
from tlx_optim.layers.table import Row, Table, Tensors
from tlx_optim.layers.tables.mindspore import NORM, RUNNING

DENSE = {"kernel": INPUTS_FIRST, "bias": BIAS}
#: A transposed convolution's kernel is (*window, out, in), which this takes to (in, out, *window).
KERNEL = Role("weight", "... in out -> out in ...")
CONV = {"kernel": KERNEL, "bias": BIAS}
#: Each input channel has `copies` output channels, side by side.
DEPTHWISE = Role("weight", "... in copies -> (in copies) 1 ...")
_SEPARABLE = {
    "depthwise_kernel": replace(DEPTHWISE, part="depthwise"),
    "pointwise_kernel": replace(KERNEL, part="pointwise"),
    "bias": replace(BIAS, part="pointwise"),
}
FLAT_WEIGHT, FLAT_BIAS = Role("weight", FLATTEN), Role("bias", FLATTEN)

INPUT_WEIGHT = replace(INPUTS_FIRST, name="input_weight")
HIDDEN_WEIGHT = replace(INPUTS_FIRST, name="hidden_weight")
_CELL = {"kernel": INPUT_WEIGHT, "recurrent_kernel": HIDDEN_WEIGHT, "bias": BIAS}
# A GRU's gates are (update, reset, new) here, and (reset, update, new) everywhere else.
_GRU = {name: replace(x, layout=SAME.of_blocks((1, 0, 2), of=3)) for name, x in _CELL.items()}
_TWO_BIASES = [
    Role("input_bias", "two gates -> (two gates)", SAME.of_blocks((1, 0, 2), of=6)),
    Role("hidden_bias", "two gates -> (two gates)", SAME.of_blocks((4, 3, 5), of=6)),
]


def attention(output: str) -> dict[str, Role]:
    """For attention whose four sublayers have an axis for the heads. `output` names the last."""
    patterns = dict.fromkeys(QKV, "in heads size -> (heads size) in")
    patterns[output] = "heads size ... -> (...) (heads size)"
    return {
        f"{part}.{name}": replace(role, part=part)
        for part, pattern in patterns.items()
        for name, role in {"kernel": Role("weight", pattern), "bias": FLAT_BIAS}.items()
    }


def einsum(equation: str, bias_axes: str | None = None) -> Tensors:
    """It is dense if the kernel maps some axes to new ones, alike at every place on the rest."""
    given, kernel, result = einsum_terms(equation)
    summed = [axis for axis in given if axis not in result]
    made = [axis for axis in result if axis not in given]
    if sorted(kernel) != sorted(summed + made) or set(bias_axes or made) != set(made):
        return {}
    pattern = f"{' '.join(kernel)} -> ({' '.join(made)}) ({' '.join(summed)})"
    return {"kernel": Role("weight", pattern), "bias": FLAT_BIAS}


def _is_channels_last(layer: Layer) -> bool:
    default = sys.modules["keras"].config.image_data_format()
    return bool(getattr(layer, "data_format", default) == "channels_last")


def _has_slopes_by_channel(layer: Layer) -> bool:
    """Other frameworks have one slope, or one for each channel, and never one for each position."""
    shape = tuple(layer.alpha.shape) if hasattr(layer, "alpha") else ()
    return math.prod(shape[:-1] if _is_channels_last(layer) else shape[1:]) == 1


def _window(layer: Layer) -> Window:
    return layer.kernel_size, layer.strides, layer.dilation_rate


def _conv(layer: Layer, groups: int | None = None) -> Settings:
    padding = layer.padding
    if padding == "causal":
        padding = (settings.spans_of(_window(layer))[0] - 1, 0)
    return settings.conv(_window(layer), groups or layer.groups, padding)


def _depthwise(layer: Layer) -> Settings:
    return _conv(layer, layer.kernel.shape[-2])


def _separable(layer: Layer) -> Settings:
    """The settings say nothing of its pointwise half."""
    found = _conv(layer, layer.depthwise_kernel.shape[-2])
    return {f"depthwise.{key}": value for key, value in found.items()}


def _transposed(layer: Layer) -> Settings:
    return settings.conv_transpose(_window(layer), 1, layer.padding, layer.output_padding)


def _cell(kind: str, cell: Layer) -> Settings:
    gates = getattr(cell, "recurrent_activation", "")
    return settings.cell(kind, cell.activation, gates, getattr(cell, "reset_after", True))


def _one_way(layer: Layer) -> Settings:
    return settings.direction(False, layer.go_backwards)


def _levels(layer: Layer) -> dict[str, str]:
    return {f"cells.{depth}": recurrent_part(depth) for depth in range(len(layer.cells))}


_gru = partial(_cell, "gru")
_ROWS = [
    Row("EinsumDense", "dense", lambda x: einsum(x.equation, x.bias_axes), stored_as_held=True),
    # A file has no equation, so there an `EinsumDense` is known only if it looks like a `Dense`.
    Row("Dense EinsumDense", "dense", DENSE),
    Row("Conv1D Conv2D Conv3D", "conv", CONV, _conv),
    Row("Conv1DTranspose Conv2DTranspose Conv3DTranspose", "conv_transpose", CONV, _transposed),
    Row("DepthwiseConv1D DepthwiseConv2D", "conv", {"kernel": DEPTHWISE, "bias": BIAS}, _depthwise),
    Row("SeparableConv1D SeparableConv2D", "conv", _SEPARABLE, _separable),
    Row("Embedding", "embedding", {"embeddings": WEIGHT}, settings.plain_embedding),
    Row("BatchNormalization", "batch_norm", RUNNING, settings.keeping_batch_norm),
    Row("LayerNormalization", "layer_norm", NORM, settings.layer_norm),
    Row("GroupNormalization", "group_norm", NORM, settings.group_norm),
    Row("RMSNormalization", "rms_norm", {"scale": WEIGHT}, settings.norm),
    Row("PReLU", "prelu", {"alpha": FLAT_WEIGHT}, when=_has_slopes_by_channel),
    Row(
        "MultiHeadAttention GroupQueryAttention",
        "dense",
        attention("attention_output"),
        settings.attention,
        inputs={"query": "query", "key": "value", "value": "query"},
        stored_as_held=True,
    ),
    Row("LSTMCell", "lstm", _CELL, partial(_cell, "lstm")),
    Row("GRUCell", "gru", {**_GRU, "bias": _TWO_BIASES}, _gru, when=lambda x: x.reset_after),
    Row("GRUCell", "gru", _GRU, _gru, in_files=False),  # No other framework's computes this.
    Row("SimpleRNNCell", "rnn", _CELL, partial(_cell, "rnn")),
    Row("StackedRNNCells", members=_levels),
    Row("RNN", members=lambda _: {"cell": ""}, settings=_one_way),
    Row(
        "Bidirectional",
        members=lambda _: {"forward_layer": "", "backward_layer": "reverse"},
        settings=lambda x: settings.direction(True, merge=x.merge_mode),
        when=lambda x: not getattr(x.forward_layer, "go_backwards", True),
    ),
]
KERAS = Table("keras.layers", _ROWS, _is_channels_last)
