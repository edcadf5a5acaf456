"""Equinox's layers. Their layouts are mostly torch's.

Where `filter_vmap` has made several layers as one, each weight has a further axis. The rows' `when`
leaves those layers unknown.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from tlx_optim.layers import layer_settings as settings
from tlx_optim.layers.layer_settings import Layer, Padding, Settings, Window
from tlx_optim.layers.layout import SAME, Layout
from tlx_optim.layers.roles import BIAS, DEBIASING_COUNT, MEAN, VARIANCE, WEIGHT, Role, of_gate
from tlx_optim.layers.table import Row, Table, Tensors
from tlx_optim.layers.tables.keras import FLAT_BIAS, FLAT_WEIGHT
from tlx_optim.layers.tables.torch import AFFINE, CELL

_FLIPPED = Role("weight", "out in ... -> in out ...", Layout(flipped=True))
#: Its statistics are in the model's `State`, under no name.
_RUNNING = AFFINE | {"mean": MEAN, "var": VARIANCE, "batches": DEBIASING_COUNT}
_ATTENTION = {
    f"{part}.{name}": replace(role, part=part)
    for part in ("query_proj", "key_proj", "value_proj", "output_proj")
    for name, role in AFFINE.items()
}
_MATRICES = {name: CELL[name] for name in ("weight_ih", "weight_hh")}
# Only a GRU's new gate has two biases, since the reset gate scales one of them.
_BIASES = of_gate("reset", "bias"), of_gate("update", "bias"), of_gate("new", "input_bias")
_GRU: Tensors = {
    **_MATRICES,
    "bias": [Role(name, layout=SAME.of_blocks([i], of=3)) for i, name in enumerate(_BIASES)],
    "bias_n": Role(of_gate("new", "hidden_bias")),
}


def _has_axes(weight: Layer, count: int) -> bool:
    """A weight may be missing from a filtered tree, or be another layer's."""
    return not hasattr(weight, "shape") or len(weight.shape) == count


def _is_one_conv(layer: Layer) -> bool:
    return _has_axes(layer.weight, layer.num_spatial_dims + 2)


def _window(layer: Layer) -> Window:
    return layer.kernel_size, layer.stride, layer.dilation


def _padding(layer: Layer) -> Padding:
    return layer.padding if isinstance(layer.padding, str) else np.ravel(layer.padding).tolist()


def _conv(layer: Layer) -> Settings:
    window, mode = _window(layer), layer.padding_mode.lower()
    if layer.padding != "SAME_LOWER":
        return settings.conv(window, layer.groups, _padding(layer), mode)
    found = settings.conv(window, layer.groups, "same", mode)
    pairs = found["padding"]
    return found | {"padding": "same_lower" if pairs == "same" else [x[::-1] for x in pairs]}


def _transposed(layer: Layer) -> Settings:
    window, added = _window(layer), layer.output_padding
    if layer.padding not in ("SAME", "SAME_LOWER"):
        return settings.conv_transpose(window, 1, _padding(layer), added)
    cuts: list[int] = []
    for span, step, more in zip(settings.spans_of(window), layer.stride, added):
        total = span - step + more
        before = (max(total, 0) + (layer.padding == "SAME_LOWER")) // 2
        cuts += [before, total - before]
    found = settings.conv_transpose(window, 1, cuts, 0)
    return found | ({"padding": "circular"} if layer.padding_mode == "CIRCULAR" else {})


def _batch_norm(layer: Layer) -> Settings:
    """The mode "batch" is what every other framework does."""
    mode = {"batch_norm_mode": "ema"} if layer.mode == "ema" else {}
    return settings.keeping_batch_norm(layer) | mode


def _is_one_cell(layer: Layer) -> bool:
    return _has_axes(layer.weight_ih, 2)


def _cell(kind: str, layer: Layer) -> Settings:
    return settings.cell(kind)


_ROWS = [
    Row("Linear", "dense", AFFINE, when=lambda x: _has_axes(x.weight, 2)),
    Row("Conv", "conv", {"weight": WEIGHT, "bias": FLAT_BIAS}, _conv, when=_is_one_conv),
    Row(
        "ConvTranspose",
        "conv_transpose",
        {"weight": _FLIPPED, "bias": FLAT_BIAS},
        _transposed,
        # With groups, no transpose gives the common layout.
        when=lambda x: _is_one_conv(x) and x.groups == 1,
    ),
    Row("Embedding", "embedding", {"weight": WEIGHT}, settings.plain_embedding),
    Row("BatchNorm", "batch_norm", _RUNNING, _batch_norm),
    Row("LayerNorm", "layer_norm", AFFINE, settings.layer_norm),
    Row("GroupNorm", "group_norm", AFFINE, settings.group_norm),
    Row("RMSNorm", "rms_norm", AFFINE, settings.norm),
    Row("PReLU", "prelu", {"negative_slope": FLAT_WEIGHT}),
    Row(
        "MultiheadAttention",
        "dense",
        _ATTENTION,
        settings.attention,
        when=lambda x: _has_axes(x.query_proj.weight, 2),
        inputs=dict.fromkeys(("query", "key_", "value"), "query"),
        stored_as_held=True,
    ),
    Row("LSTMCell", "lstm", _MATRICES | {"bias": BIAS}, partial(_cell, "lstm"), when=_is_one_cell),
    Row("GRUCell", "gru", _GRU, partial(_cell, "gru"), when=_is_one_cell),
]
EQUINOX = Table("equinox.nn", _ROWS)
