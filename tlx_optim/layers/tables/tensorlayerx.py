"""TensorLayerX's layers on TensorFlow, where they have Keras's layouts.

Two of them compute other functions than their namesakes, and so stay unknown. Attention scales by
the whole width, and a bidirectional layer reverses the batch, not time.
"""

from tlx_optim.layers import layer_settings as settings
from tlx_optim.layers.layer_settings import Layer, Settings, Window
from tlx_optim.layers.roles import BIAS, INPUTS_FIRST, MEAN, VARIANCE, WEIGHT
from tlx_optim.layers.table import Row, Table, Tensors
from tlx_optim.layers.tables import keras, torch
from tlx_optim.layers.tables.mindspore import NORM, listed

_CONV = {"filters": keras.KERNEL, "biases": BIAS}
_RUNNING = NORM | {"moving_mean": MEAN, "moving_var": VARIANCE}


def _window(layer: Layer) -> Window:
    return layer.filter_shape[:-2], layer.stride, layer.dilation


def _conv(layer: Layer) -> Settings:
    return settings.conv(_window(layer), getattr(layer, "n_group", 1), layer.padding)


def _transposed(layer: Layer) -> Settings:
    extra = None if isinstance(layer.padding, str) else getattr(layer, "output_padding", 0)
    groups = getattr(layer, "groups", 1)
    return settings.conv_transpose(_window(layer), groups, layer.padding, extra)


def _cell(kind: str, layer: Layer) -> Settings:
    return settings.cell(kind, layer.act if kind == "rnn" else "tanh")


def _one_way(layer: Layer) -> Tensors:
    return {} if layer.bidirectional else listed(" ".join(torch.CELL), layer)


def _recurrent(kind: str, layer: Layer) -> Settings:
    activation = "relu" if layer.mode == "RNN_RELU" else "tanh"
    return settings.cell(kind, activation) | settings.direction(layer.bidirectional)


def _is_channels_last(layer: Layer) -> bool:
    return getattr(layer, "data_format", "channels_last").endswith(("C", "last"))


_ROWS = [
    Row("Linear", "dense", {"weights": INPUTS_FIRST, "biases": BIAS}),
    Row("Conv1d Conv2d Conv3d GroupConv2d", "conv", _CONV, _conv),
    Row("ConvTranspose1d ConvTranspose2d ConvTranspose3d", "conv_transpose", _CONV, _transposed),
    Row("", "conv", {"filters": keras.DEPTHWISE, "biases": BIAS}),  # Known only in files.
    Row("Embedding", "embedding", {"embeddings": WEIGHT}, settings.plain_embedding),
    Row("BatchNorm", "batch_norm", _RUNNING, settings.keeping_batch_norm),
    Row("LayerNorm", "layer_norm", NORM, settings.layer_norm),
    Row("PRelu", "prelu", {"alpha": WEIGHT}),
    *torch.recurrent_rows("LSTMCell GRUCell RNNCell", torch.CELL, _cell),
    *torch.recurrent_rows("LSTM GRU RNN", _one_way, _recurrent),
]
TENSORLAYERX = Table("tensorlayerx.nn", _ROWS, _is_channels_last)
