"""The layers of `mindspore.nn`. Those of `mindspore.mint.nn` are PyTorch's."""

from dataclasses import replace
from functools import partial

from tlx_optim.layers import layer_settings as settings
from tlx_optim.layers.layer_settings import Layer, Settings
from tlx_optim.layers.roles import BIAS, MEAN, VARIANCE, WEIGHT, Role, recurrent_part
from tlx_optim.layers.table import Row, Table, Tensors
from tlx_optim.layers.tables import torch
from tlx_optim.layers.tables.torch import AFFINE

NORM = {"gamma": WEIGHT, "beta": BIAS}
RUNNING = NORM | {"moving_mean": MEAN, "moving_variance": VARIANCE}
#: A 1-D convolution runs as a 2-D one of height 1.
_1D = {"weight": Role("weight", "a b 1 width -> a b width"), "bias": BIAS}
_2D_OR_3D = {"weight": Role("weight", "a b height width ... -> a b height width ..."), "bias": BIAS}
_NHWC = {"weight": Role("weight", "out height width in -> out in height width"), "bias": BIAS}


def listed(lists: str, layer: Layer) -> Tensors:
    """For a recurrent layer that has a list for each of a cell's four tensors, named in `lists`."""
    return {
        f"{name}.{index}": replace(role, part=recurrent_part(*level))
        for name, role in zip(lists.split(), torch.CELL.values())
        for index, level in enumerate(torch.levels(layer))
    }


def _recurrent(kind: str, layer: Layer) -> Settings:
    activation = "relu" if type(layer.rnn).__name__.endswith("Relu") else "tanh"
    return settings.cell(kind, activation) | settings.direction(layer.bidirectional)


def _convolution(layer: Layer, *, is_transposed: bool = False, is_1d: bool = False) -> Settings:
    window, padding = (layer.kernel_size, layer.stride, layer.dilation), layer.padding
    if is_1d:
        window, padding = (window[0][1:], window[1][1:], window[2][1:]), padding[2:]
    is_explicit = layer.pad_mode == "pad"
    padding = padding if is_explicit else layer.pad_mode
    if not is_transposed:
        return settings.conv(window, layer.group, padding)
    output_padding = getattr(layer, "output_padding", 0) if is_explicit else None
    return settings.conv_transpose(window, layer.group, padding, output_padding)


def _layer_norm(layer: Layer) -> Settings:
    axes = settings.statistics_axes(layer.begin_norm_axis, layer.begin_params_axis)
    return settings.layer_norm(layer) | axes


def _is_channels_last(layer: Layer) -> bool:
    return getattr(layer, "data_format", None) == "NHWC"


_transposed = partial(_convolution, is_transposed=True)
_BATCH_NORMS = "BatchNorm1d BatchNorm2d BatchNorm3d SyncBatchNorm"
_LISTS = "w_ih_list w_hh_list b_ih_list b_hh_list"
_ROWS = [
    Row("Dense", "dense", AFFINE),
    Row("Conv2d", "conv", _NHWC, _convolution, when=_is_channels_last, in_files=False),
    Row("Conv2d Conv3d", "conv", _2D_OR_3D, _convolution),
    Row("Conv1d", "conv", _1D, partial(_convolution, is_1d=True)),
    Row("Conv2dTranspose Conv3dTranspose", "conv_transpose", _2D_OR_3D, _transposed),
    Row("Conv1dTranspose", "conv_transpose", _1D, partial(_transposed, is_1d=True)),
    # Its `padding_idx` only sets that row's first value.
    Row("Embedding", "embedding", {"embedding_table": WEIGHT}, settings.plain_embedding),
    # MindSpore's batch norms store 1 - momentum.
    Row(_BATCH_NORMS, "batch_norm", RUNNING, settings.taking_batch_norm),
    Row("LayerNorm", "layer_norm", NORM, _layer_norm),
    Row("GroupNorm", "group_norm", NORM, settings.group_norm),
    Row(torch.INSTANCE_NORMS, "group_norm", RUNNING, settings.instance_norm, stored_as_held=True),
    Row("PReLU", "prelu", {"w": WEIGHT}),
    torch.ATTENTION,
    *torch.CELLS,
    *torch.recurrent_rows("LSTM GRU RNN", partial(listed, _LISTS), _recurrent),
    *(replace(row, module="mindspore.mint.nn") for row in torch.ROWS),
]
MINDSPORE = Table("mindspore.nn", _ROWS, _is_channels_last)
