"""Paddle's layers. Paddle's walker lets these functions read `_epsilon` as `epsilon`, and so on."""

from dataclasses import replace

from tlx_optim.layers import layer_settings as settings
from tlx_optim.layers.layer_settings import Layer, Padding, Settings, Window, direction
from tlx_optim.layers.layout import Layout
from tlx_optim.layers.roles import BIAS, INPUTS_FIRST, MEAN, VARIANCE, WEIGHT, Role, recurrent_part
from tlx_optim.layers.table import Row, Table, Tensors
from tlx_optim.layers.tables import torch
from tlx_optim.layers.tables.torch import AFFINE, TRANSPOSED_DENSE

#: Since Paddle 3.3, this module has some layers with PyTorch's layouts.
_COMPAT = "paddle.compat.nn"
_STATISTICS = {"_mean": MEAN, "_variance": VARIANCE}
_SCALED = {"scale": WEIGHT, "bias": BIAS} | _STATISTICS
_FLAT = {name: Role(name, "(...) -> ...") for name in AFFINE}
_CELL = {"weight_ho": replace(INPUTS_FIRST, name="projection")} | torch.CELL
_ATTENTION = {
    f"{part}.{name}": replace(role, part=part)
    for part in ("q_proj", "k_proj", "v_proj", "out_proj")
    for name, role in TRANSPOSED_DENSE.items()
}
#: The part that the cell of each direction plays.
SIDES = {"cell_fw": "", "cell_bw": "reverse"}


def _normalized(layer: Layer) -> Tensors:
    """A layer norm keeps both tensors flat, whatever shape it normalises."""
    return {name: Role(name, layout=Layout(shape=list(layer.normalized_shape))) for name in AFFINE}


def _is_channels_last(layer: Layer) -> bool:
    return getattr(layer, "data_format", "").endswith("C")


def _window_and_padding(layer: Layer) -> tuple[Window, Padding]:
    padding, dilation = layer.padding, layer.dilation
    if settings.is_same(padding):
        dilation = 1  # Paddle ignores the dilation then.
    elif isinstance(padding, list | tuple) and isinstance(padding[0], list | tuple):
        # A pair for each axis of the input, the batch's and the channels' too.
        pairs = padding[1:-1] if _is_channels_last(layer) else padding[2:]
        padding = [size for pair in pairs for size in pair]
    return (layer.kernel_size, layer.stride, dilation), padding


def _conv(layer: Layer) -> Settings:
    window, padding = _window_and_padding(layer)
    return settings.conv(window, layer.groups, padding, layer.padding_mode)


def _transposed(layer: Layer) -> Settings:
    window, padding = _window_and_padding(layer)
    if not settings.is_same(padding):
        return settings.conv_transpose(window, layer.groups, padding, layer.output_padding)
    # It cuts what a convolution would add to this input, unlike Keras.
    return {key: value for key, value in _conv(layer).items() if key != "padding_mode"}


def _cell(kind: str, layer: Layer) -> Settings:
    return settings.cell(kind, layer.activation if kind == "rnn" else "tanh")


def _levels(layer: Layer) -> dict[str, str]:
    return {str(depth): recurrent_part(depth) for depth in range(layer.num_layers)}


_BATCH_NORMS = "BatchNorm BatchNorm1D BatchNorm2D BatchNorm3D SyncBatchNorm"
_INSTANCE_NORMS = "InstanceNorm1D InstanceNorm2D InstanceNorm3D"
_ROWS = [
    Row("Linear", "dense", TRANSPOSED_DENSE),
    Row("Linear", "dense", AFFINE, module=_COMPAT, stored_as_held=True, in_files=False),
    Row("Conv1D Conv2D Conv3D", "conv", AFFINE, _conv),
    Row("Conv1DTranspose Conv2DTranspose Conv3DTranspose", "conv_transpose", AFFINE, _transposed),
    Row("Embedding", "embedding", {"weight": WEIGHT}, settings.embedding),
    Row(_BATCH_NORMS, "batch_norm", AFFINE | _STATISTICS, settings.keeping_batch_norm),
    Row("LayerNorm", "layer_norm", _normalized, settings.layer_norm),
    Row("LayerNorm", "layer_norm", _FLAT),  # For files, which do not record that shape.
    Row("GroupNorm", "group_norm", AFFINE, settings.group_norm),
    Row(_INSTANCE_NORMS, "group_norm", _SCALED, settings.instance_norm, stored_as_held=True),
    Row("PReLU", "prelu", {"_weight": WEIGHT}),
    replace(torch.ATTENTION, classes="MultiHeadAttention", tensors=_ATTENTION),
    replace(torch.ATTENTION, module=_COMPAT),
    *torch.recurrent_rows("LSTMCell GRUCell SimpleRNNCell", _CELL, _cell),
    Row("RNN", members=lambda _: {"cell": ""}, settings=lambda x: direction(False, x.is_reverse)),
    Row("BiRNN", members=lambda _: SIDES, settings=lambda _: direction(True)),
    Row("LSTM GRU SimpleRNN", members=_levels),
]
PADDLE = Table("paddle.nn", _ROWS, _is_channels_last)
