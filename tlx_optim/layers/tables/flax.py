"""The layers of Flax NNX.

Where `nnx.vmap` has made several layers as one, each kernel has a further axis. The rows' `when`
leaves those layers unknown.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from tlx_optim.layers import layer_settings as settings
from tlx_optim.layers.layer_settings import Layer, Padding, Settings, Window, direction
from tlx_optim.layers.layout import Layout
from tlx_optim.layers.roles import BIAS, GATES, MEAN, VARIANCE, WEIGHT, Role, einsum_terms, of_gate
from tlx_optim.layers.table import Row, Table, Tensors
from tlx_optim.layers.tables import keras
from tlx_optim.layers.tables.keras import CONV, HIDDEN_WEIGHT, INPUT_WEIGHT

_NORM = {"scale": WEIGHT, "bias": BIAS}
_RUNNING = _NORM | {"mean": MEAN, "var": VARIANCE}
FLIPPED = Role("weight", "... in out -> in out ...", Layout(flipped=True))
ATTENTION = keras.attention("out")
_CELL = {
    "dense_i.kernel": INPUT_WEIGHT,
    "dense_h.kernel": HIDDEN_WEIGHT,
    "dense_i.bias": BIAS,
    "dense_h.bias": BIAS,
}
BY_GATES = {
    path: replace(role, name=of_gate(gate, role.name))
    for gate, of_input, of_hidden in zip(GATES, ("ii", "if_", "ig", "io"), ("hi", "hf", "hg", "ho"))
    for path, role in [
        (f"{of_input}.kernel", INPUT_WEIGHT),
        (f"{of_hidden}.kernel", HIDDEN_WEIGHT),
        (f"{of_hidden}.bias", BIAS),
    ]
}


def _is_one_layer(layer: Layer) -> bool:
    """Whether its kernel, or that of its first sublayer, has the axes that it was built with."""
    for holder in layer, *vars(layer).values():
        if hasattr(holder, "kernel"):
            sides = [getattr(holder, name, 1) for name in ("in_features", "out_features")]
            built_shape = getattr(holder, "kernel_shape", np.hstack(sides))
            return bool(holder.kernel.ndim == len(built_shape))
    return False


def general(output_axes: int) -> Tensors:
    """For a dense layer whose kernel may have several axes for its inputs and for its outputs."""
    outputs = " ".join(f"out{axis}" for axis in range(output_axes))
    kernel = Role("weight", f"... {outputs} -> ({outputs}) (...)")
    return {"kernel": kernel, "bias": keras.FLAT_BIAS}


def _einsum(layer: Layer) -> Tensors:
    """Flax takes a shape for the bias, and not its axes."""
    given, kernel, _ = einsum_terms(layer.einsum_str)
    outputs = np.prod([size for axis, size in zip(kernel, layer.kernel.shape) if axis not in given])
    is_shared = layer.bias is None or layer.bias.size == outputs
    return keras.einsum(layer.einsum_str) if is_shared else {}


def _transposed_kernel(layer: Layer) -> Tensors:
    return CONV if layer.transpose_kernel else {"kernel": FLIPPED, "bias": BIAS}


def _window(layer: Layer) -> Window:
    return np.ravel(layer.kernel_size).tolist(), layer.strides or 1, layer.kernel_dilation or 1


def _in_a_row(padding: Layer) -> Padding:
    if isinstance(padding, str | int):
        return padding
    return [size for x in padding for size in ((x, x) if isinstance(x, int) else x)]


def _conv(layer: Layer) -> Settings:
    padding, mode, spans = layer.padding, "zeros", settings.spans_of(_window(layer))
    if padding == "CAUSAL":
        padding = [(spans[0] - 1, 0)]
    elif padding in ("CIRCULAR", "REFLECT"):
        mode, padding = padding.lower(), [((span - 1) // 2, span // 2) for span in spans]
    found = settings.conv(_window(layer), layer.feature_group_count, _in_a_row(padding), mode)
    return found | _rare(layer)


def _transposed(layer: Layer) -> Settings:
    if isinstance(layer.padding, str):
        return settings.conv_transpose(_window(layer), 1, layer.padding, None) | _rare(layer)
    # Flax's padding is added to the spread input, where others' is cut from the full output.
    found = settings.conv_transpose(_window(layer), 1, _in_a_row(layer.padding), 0)
    pairs = zip(settings.spans_of(_window(layer)), found["padding"])
    cuts = [[span - 1 - size for size in pair] for span, pair in pairs]
    return found | {"padding": cuts} | _rare(layer)


def _rare(layer: Layer) -> Settings:
    found: Settings = {} if layer.mask is None else {"mask": True}
    gaps = np.ravel(getattr(layer, "input_dilation", None) or 1).tolist()
    return found if set(gaps) == {1} else found | {"input_dilation": gaps}


def _axes(layer: Layer) -> Settings:
    return settings.statistics_axes(layer.reduction_axes, layer.feature_axes)


def _cell(kind: str, cell: Layer) -> Settings:
    activation = settings.name_of(cell.activation_fn)
    if getattr(cell, "residual", False):
        activation += " with a residual"
    return settings.cell(kind, activation, getattr(cell, "gate_fn", ""))


def _both_ways(layer: Layer) -> Settings:
    return direction(True, merge=settings.name_of(layer.merge_fn).replace("_concatenate", "concat"))


#: A row that leaves a stack of such layers unknown.
_single = partial(Row, when=_is_one_layer)
_ROWS = [
    _single("Linear", "dense", keras.DENSE),
    _single("LinearGeneral", "dense", lambda x: general(len(x.out_features)), stored_as_held=True),
    _single("Einsum", "dense", _einsum, stored_as_held=True),
    _single("Conv", "conv", CONV, _conv),
    _single("ConvTranspose", "conv_transpose", _transposed_kernel, _transposed),
    Row("Embed", "embedding", {"embedding": WEIGHT}, settings.plain_embedding),
    Row("BatchNorm", "batch_norm", _RUNNING, settings.keeping_batch_norm),
    Row("LayerNorm", "layer_norm", _NORM, lambda x: settings.layer_norm(x) | _axes(x)),
    Row("GroupNorm", "group_norm", _NORM, settings.group_norm),
    Row("InstanceNorm", "group_norm", _NORM, settings.instance_norm),
    Row("RMSNorm", "rms_norm", {"scale": WEIGHT}, lambda x: settings.norm(x) | _axes(x)),
    Row("PReLU", "prelu", {"negative_slope": keras.FLAT_WEIGHT}),
    _single(
        "MultiHeadAttention",
        "dense",
        ATTENTION,
        settings.attention,
        inputs={"inputs_q": "inputs_q", "inputs_k": "inputs_q", "inputs_v": "inputs_k"},
        stored_as_held=True,
    ),
    _single("LSTMCell", "lstm", BY_GATES, partial(_cell, "lstm")),
    _single("OptimizedLSTMCell", "lstm", _CELL, partial(_cell, "lstm")),
    _single("GRUCell", "gru", _CELL, partial(_cell, "gru")),
    _single("SimpleCell", "rnn", _CELL, partial(_cell, "rnn")),
    Row("RNN", members=lambda _: {"cell": ""}, settings=lambda x: direction(False, x.reverse)),
    Row(
        "Bidirectional",
        members=lambda _: {"forward_rnn": "", "backward_rnn": "reverse"},
        settings=_both_ways,
    ),
]
FLAX = Table("flax.nnx", _ROWS, is_channels_last=lambda layer: True)
