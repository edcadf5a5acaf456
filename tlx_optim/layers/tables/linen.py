"""The layers of Flax Linen. Most are those of NNX, under other names or with other attributes.

A layer here has its variables as attributes, as one of NNX has. Where `nn.scan` or `nn.vmap` has
made several layers as one, the rows' `when` leaves them unknown.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from tlx_optim.layers import layer_settings as settings
from tlx_optim.layers.layer_settings import Layer, Settings
from tlx_optim.layers.roles import BIAS, Role, of_gate
from tlx_optim.layers.table import Row, Table, Tensors
from tlx_optim.layers.tables import flax, keras
from tlx_optim.layers.tables.keras import HIDDEN_WEIGHT, INPUT_WEIGHT

#: The collections that a model has not learnt, and that no checkpoint holds.
TRANSIENT = ("cache", "intermediates", "perturbations")
_OF_NNX = {row.classes: row for row in flax.FLAX.rows}
_LSTM = {path.replace("if_", "if"): role for path, role in flax.BY_GATES.items()}
_GRU = {
    f"{side}{letter}.kernel": replace(role, name=of_gate(gate, role.name))
    for letter, gate in zip("rzn", ("reset", "update", "new"))
    for side, role in [("i", INPUT_WEIGHT), ("h", HIDDEN_WEIGHT)]
} | {
    "ir.bias": Role(of_gate("reset", "bias")),
    "iz.bias": Role(of_gate("update", "bias")),
    "in.bias": Role(of_gate("new", "input_bias")),
    "hn.bias": Role(of_gate("new", "hidden_bias")),
}
_SIMPLE = {"i.kernel": INPUT_WEIGHT, "h.kernel": HIDDEN_WEIGHT, "i.bias": BIAS}


def _as_in_nnx(name: str, **changes: Any) -> Row:
    return replace(_OF_NNX[name], **changes)


def _has_axes(path: str, count: int, layer: Layer) -> bool:
    for name in path.split("."):
        layer = getattr(layer, name, None)
    return len(getattr(layer, "shape", ())) == count


def _is_one_conv(layer: Layer) -> bool:
    return _has_axes("kernel", np.size(layer.kernel_size) + 2, layer)


def _is_one_general(layer: Layer) -> bool:
    return _has_axes("kernel", np.size(layer.axis) + np.size(layer.features), layer)


def _einsum(layer: Layer) -> Tensors:
    """The equation may be an argument of the call."""
    return keras.einsum(layer.einsum_str) if layer.einsum_str else {}


def _groups(layer: Layer) -> Settings:
    channels = (layer.scale if layer.use_scale else layer.bias).shape[-1]
    count = getattr(layer, "num_groups", None) or channels // getattr(layer, "group_size", 1)
    return settings.norm(layer) | {"groups": count}


_ROWS = [
    _as_in_nnx("Linear", classes="Dense", when=lambda x: _has_axes("kernel", 2, x)),
    _as_in_nnx(
        "LinearGeneral",
        classes="DenseGeneral",
        tensors=lambda x: flax.general(np.size(x.features)),
        when=_is_one_general,
    ),
    _as_in_nnx("Einsum", tensors=_einsum, when=lambda x: _has_axes("kernel", len(x.shape), x)),
    _as_in_nnx("Conv", when=_is_one_conv),
    _as_in_nnx("ConvTranspose", when=_is_one_conv),
    *map(_as_in_nnx, ("Embed", "BatchNorm", "LayerNorm", "RMSNorm", "PReLU")),
    _as_in_nnx("GroupNorm", classes="GroupNorm InstanceNorm", settings=_groups),
    _as_in_nnx(
        "MultiHeadAttention",
        classes="MultiHeadDotProductAttention",
        when=lambda x: _has_axes("query.kernel", 3, x),
    ),
    _as_in_nnx(
        "LSTMCell",
        classes="LSTMCell OptimizedLSTMCell",
        tensors=_LSTM,
        when=lambda x: _has_axes("hi.kernel", 2, x),
    ),
    _as_in_nnx("GRUCell", tensors=_GRU, when=lambda x: _has_axes("hn.kernel", 2, x)),
    _as_in_nnx("SimpleCell", tensors=_SIMPLE, when=lambda x: _has_axes("h.kernel", 2, x)),
    *map(_as_in_nnx, ("RNN", "Bidirectional")),
]
LINEN = Table("flax.linen", _ROWS, is_channels_last=lambda layer: True)
