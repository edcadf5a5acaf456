"""The layers of MLX and mlx-lm. Feature maps have their channels last, as kernels their inputs."""

from dataclasses import replace
from functools import partial

from tlx_optim.layers import layer_settings as settings
from tlx_optim.layers.layer_settings import Layer, Settings, Window
from tlx_optim.layers.layout import SAME
from tlx_optim.layers.roles import BIAS, INPUTS_FIRST, WEIGHT, Role, of_gate
from tlx_optim.layers.table import Row, Table, Tensors
from tlx_optim.layers.tables.torch import AFFINE, RUNNING

_CONV = AFFINE | {"weight": Role("weight", "out ... in -> out in ...")}
_TRANSPOSED = AFFINE | {"weight": Role("weight", "out ... in -> in out ...")}
_BILINEAR = AFFINE | {"weight": Role("weight", "out second first -> out first second")}
_ATTENTION = {
    f"{part}.{name}": replace(role, part=part)
    for part in ("query_proj", "key_proj", "value_proj", "out_proj")
    for name, role in AFFINE.items()
}
_INPUTS = {name: name for name in ("queries", "keys", "values")}
_MATRICES = {"Wx": Role("input_weight"), "Wh": Role("hidden_weight")}
_RNN = {"Wxh": _MATRICES["Wx"], "Whh": _MATRICES["Wh"], "bias": BIAS}
# Only the new gate has two biases, since the reset gate scales one of them.
_BIASES = of_gate("reset", "bias"), of_gate("update", "bias"), of_gate("new", "input_bias")
_GRU: Tensors = {
    "b": [Role(name, layout=SAME.of_blocks([i], of=3)) for i, name in enumerate(_BIASES)],
    "bhn": Role(of_gate("new", "hidden_bias")),
}


def _window(layer: Layer) -> Window:
    return layer.weight.shape[1:-1], layer.stride, layer.dilation


def _conv(layer: Layer) -> Settings:
    return settings.conv(_window(layer), getattr(layer, "groups", 1), layer.padding)


def _transposed(layer: Layer) -> Settings:
    return settings.conv_transpose(_window(layer), 1, layer.padding, layer.output_padding)


def _group_norm(layer: Layer) -> Settings:
    is_usual = layer.pytorch_compatible or layer.num_groups in (1, layer.dims)
    return settings.group_norm(layer) | ({} if is_usual else {"interleaved_groups": True})


def _instance_norm(layer: Layer) -> Settings:
    return settings.norm(layer) | {"groups": layer.dims}


def _recurrent(kind: str, layer: Layer) -> Settings:
    activation = settings.name_of(getattr(layer, "nonlinearity", "tanh")).lower()
    return settings.cell(kind, activation) | settings.direction(both=False)


def _quantized(classes: str, module: str | None = None) -> Row:
    def how(layer: Layer) -> Settings:
        return {"quantization": [getattr(layer, x, None) for x in ("mode", "bits", "group_size")]}

    return Row(classes, settings=how, module=module)


def _adapter(classes: str, kind: str, role: Role, module: str) -> Row:
    """Its two factors are its parts, and the layer that it adapts is a sublayer."""
    factors = {name: replace(role, part=name) for name in ("lora_a", "lora_b")}
    row = Row(classes, kind, factors, lambda x: {"lora_scale": float(x.scale)}, module)
    return replace(row, stored_as_held=True, in_files=False)


_ROWS = [
    Row("Linear", "dense", AFFINE),
    Row("Bilinear", "bilinear", _BILINEAR, in_files=False),
    Row("Conv1d Conv2d Conv3d", "conv", _CONV, _conv),
    Row(
        "ConvTranspose1d ConvTranspose2d ConvTranspose3d",
        "conv_transpose",
        _TRANSPOSED,
        _transposed,
    ),
    Row("Embedding", "embedding", {"weight": WEIGHT}, settings.plain_embedding),
    Row("BatchNorm", "batch_norm", RUNNING, settings.taking_batch_norm),
    Row("LayerNorm", "layer_norm", AFFINE, settings.layer_norm),
    Row("GroupNorm", "group_norm", AFFINE, _group_norm),
    Row("InstanceNorm", "group_norm", AFFINE, _instance_norm),
    Row("RMSNorm", "rms_norm", {"weight": WEIGHT}, settings.norm),
    Row("PReLU", "prelu", {"weight": WEIGHT}),
    Row(
        "MultiHeadAttention",
        "dense",
        _ATTENTION,
        settings.attention,
        inputs=_INPUTS,
        stored_as_held=True,
    ),
    Row("LSTM", "lstm", _MATRICES | {"bias": BIAS}, partial(_recurrent, "lstm")),
    Row("GRU", "gru", {**_MATRICES, **_GRU}, partial(_recurrent, "gru")),
    Row("RNN", "rnn", _RNN, partial(_recurrent, "rnn")),
    _quantized("QuantizedLinear QuantizedEmbedding QQLinear"),
    _quantized("QuantizedAllToShardedLinear QuantizedShardedToAllLinear"),
    _quantized("QuantizedSwitchLinear", "mlx_lm.models.switch_layers"),
    _quantized("QuantizedMultiLinear", "mlx_lm.models.mla"),
    _quantized("BitLinear", "mlx_lm.models.bitlinear_layers"),
    _adapter("LoRALinear", "dense", INPUTS_FIRST, "mlx_lm.tuner.lora"),
    _adapter("DoRALinear", "dense", INPUTS_FIRST, "mlx_lm.tuner.dora"),
    _adapter("LoRAEmbedding", "embedding", WEIGHT, "mlx_lm.tuner.lora"),
    _adapter("DoRAEmbedding", "embedding", WEIGHT, "mlx_lm.tuner.dora"),
]
MLX = Table("mlx.nn", _ROWS, is_channels_last=lambda layer: True)
