"""Jittor's layers: PyTorch's, but for these."""

from dataclasses import replace

from tlx_optim.layers import layer_settings as settings
from tlx_optim.layers.layer_settings import Layer, Settings
from tlx_optim.layers.roles import WEIGHT
from tlx_optim.layers.table import Row, Table
from tlx_optim.layers.tables import torch
from tlx_optim.layers.tables.torch import AFFINE, RUNNING


def _conv1d(layer: Layer) -> Settings:
    """It runs as a 2-D convolution of width 1."""
    window = layer.kernel_size[:1], layer.stride[0], layer.dilation[0]
    return settings.conv(window, layer.groups, layer.padding[0])


_ROWS = [
    Row("Conv1d", "conv", AFFINE, _conv1d),
    # Its `padding_idx` only sets that row's first value.
    Row("Embedding", "embedding", {"weight": WEIGHT}, settings.plain_embedding),
    Row("BatchNorm", "batch_norm", RUNNING, settings.taking_batch_norm),
    Row("InstanceNorm", "group_norm", RUNNING, settings.instance_norm, stored_as_held=True),
    replace(torch.ATTENTION, module="jittor.attention"),
    *torch.ROWS,
]
JITTOR = Table("jittor.nn", _ROWS)
