"""PyTorch's layers. Their layouts are the common ones, and several frameworks copy their names."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from tlx_optim.layers import layer_settings as settings
from tlx_optim.layers.layer_settings import Layer, Settings
from tlx_optim.layers.layout import SAME
from tlx_optim.layers.roles import (
    BATCHES,
    BIAS,
    INPUTS_FIRST,
    MEAN,
    QKV,
    RECURRENT,
    VARIANCE,
    WEIGHT,
    Role,
    recurrent_part,
)
from tlx_optim.layers.table import Row, Table, Tensors

AFFINE = {"weight": WEIGHT, "bias": BIAS}
TRANSPOSED_DENSE = {"weight": INPUTS_FIRST, "bias": BIAS}
RUNNING = AFFINE | {"running_mean": MEAN, "running_var": VARIANCE}
_COUNTING = RUNNING | {"num_batches_tracked": BATCHES}
CELL = {
    "weight_ih": Role("input_weight"),
    "weight_hh": Role("hidden_weight"),
    "bias_ih": Role("input_bias"),
    "bias_hh": Role("hidden_bias"),
    "weight_hr": Role("projection"),
}


def _thirds(name: str) -> list[Role]:
    return [Role(name, "", SAME.of_blocks([i], of=3), part) for i, part in enumerate(QKV)]


_ATTENTION: Tensors = {
    "in_proj_weight": _thirds("weight"),
    # Where keys or values have another width, the three matrices lie apart.
    **{f"{part[0]}_proj_weight": Role("weight", part=part) for part in QKV},
    "in_proj_bias": _thirds("bias"),
    **{f"{part[0]}_proj_bias": Role("bias", part=part) for part in QKV},
    # `add_bias_kv` appends one learned position to the keys and to the values.
    **{f"bias_{part[0]}": Role("appended", "1 1 out -> out", part=part) for part in QKV[1:]},
    "out_proj.weight": Role("weight", part="out_proj"),
    "out_proj.bias": Role("bias", part="out_proj"),
}
ATTENTION = Row(
    "MultiheadAttention",
    "dense",
    _ATTENTION,
    settings.attention,
    inputs=dict.fromkeys(QKV, "query"),
    stored_as_held=True,
)


def recurrent_rows(
    classes: str,
    tensors: Tensors | Callable[[Layer], Tensors],
    read_settings: Callable[[str, Layer], Settings],
) -> list[Row]:
    """Returns the rows of three `classes`: an LSTM, a GRU and a simple RNN, in that order."""
    pairs = zip(classes.split(), RECURRENT, strict=True)
    return [Row(name, kind, tensors, partial(read_settings, kind)) for name, kind in pairs]


def levels(layer: Layer) -> list[tuple[int, bool]]:
    """Returns the depth of each cell of a recurrent layer, and whether it runs in reverse."""
    sides = (False, True) if layer.bidirectional else (False,)
    return [(depth, is_reverse) for depth in range(layer.num_layers) for is_reverse in sides]


def level_suffix(depth: int, is_reverse: bool) -> str:
    """Returns what follows the name of a cell's tensor in a recurrent layer, as "_l1_reverse"."""
    return f"_l{depth}{'_reverse' * is_reverse}"


def _stacked(layer: Layer) -> Tensors:
    return {
        name + level_suffix(*level): replace(role, part=recurrent_part(*level))
        for level in levels(layer)
        for name, role in CELL.items()
    }


def _cell(kind: str, layer: Layer) -> Settings:
    return settings.cell(kind, getattr(layer, "nonlinearity", None) or "tanh")


def _recurrent(kind: str, layer: Layer) -> Settings:
    return _cell(kind, layer) | settings.direction(layer.bidirectional)


def _conv(layer: Layer) -> Settings:
    window, mode = _window(layer), getattr(layer, "padding_mode", "zeros")
    return settings.conv(window, layer.groups, layer.padding, mode)


def _transposed(layer: Layer) -> Settings:
    groups = getattr(layer, "groups", 1)  # Jittor's ConvTranspose3d has none.
    return settings.conv_transpose(_window(layer), groups, layer.padding, layer.output_padding)


def _window(layer: Layer) -> settings.Window:
    return layer.kernel_size, layer.stride, layer.dilation


def _bag(layer: Layer) -> Settings:
    return settings.embedding(layer) | {"mode": layer.mode}


def _instance_norm(layer: Layer) -> Settings:
    running = settings.taking_batch_norm(layer) if layer.track_running_stats else {}
    return settings.instance_norm(layer) | running


def _rms_norm(layer: Layer) -> Settings:
    # The default is the epsilon of the dtype that it computes in: float64, or else float32.
    default = 2.0**-52 if layer.weight.element_size() == 8 else 2.0**-23
    return {"eps": default} if layer.eps is None else settings.norm(layer)


_BATCH_NORMS = "BatchNorm1d BatchNorm2d BatchNorm3d SyncBatchNorm"
INSTANCE_NORMS = "InstanceNorm1d InstanceNorm2d InstanceNorm3d"
CELLS = recurrent_rows("LSTMCell GRUCell RNNCell", CELL, _cell)
#: The layers of `torch.nn`. Jittor and `mindspore.mint.nn` have them too, under the same names.
ROWS = [
    Row("Linear", "dense", AFFINE),
    Row("Conv1d Conv2d Conv3d", "conv", AFFINE, _conv),
    Row("ConvTranspose1d ConvTranspose2d ConvTranspose3d", "conv_transpose", AFFINE, _transposed),
    Row("Embedding", "embedding", {"weight": WEIGHT}, settings.embedding),
    Row("EmbeddingBag", "embedding", {"weight": WEIGHT}, _bag),
    Row(_BATCH_NORMS, "batch_norm", _COUNTING, settings.taking_batch_norm),
    Row("LayerNorm", "layer_norm", AFFINE, settings.layer_norm),
    Row("GroupNorm", "group_norm", AFFINE, settings.group_norm),
    Row(INSTANCE_NORMS, "group_norm", _COUNTING, _instance_norm, stored_as_held=True),
    Row("RMSNorm", "rms_norm", AFFINE, _rms_norm),
    Row("PReLU", "prelu", {"weight": WEIGHT}),
    ATTENTION,
    *CELLS,
    *recurrent_rows("LSTM GRU RNNBase", _stacked, _recurrent),
]
#: transformers' dense layer for GPT-2. In a file, only its bias or its name tells it from `Linear`.
CONV1D = Row(
    "Conv1D",
    "dense",
    TRANSPOSED_DENSE,
    module="transformers.pytorch_utils",
    stored_as_held=True,
    in_files=False,
)
TORCH = Table("torch.nn", [*ROWS, CONV1D])
