"""What Jittor's modules hold. Their axis orders are the checkpoint's."""

from collections.abc import Iterator
from typing import Any

import jittor as jt
from jittor import nn
from jittor.attention import MultiheadAttention

from tlx_optim.interface.models import Models
from tlx_optim.layers import anatomies
from tlx_optim.layers import layer_settings as common
from tlx_optim.layers.anatomies import simple
from tlx_optim.layers.description import by_type
from tlx_optim.layers.roles import AFFINE, RUNNING, Anatomy, KnownLayer

_CONV = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_TRANSPOSED = (nn.ConvTranspose2d, nn.ConvTranspose3d)
_CELLS = [(nn.LSTMCell, "lstm"), (nn.GRUCell, "gru"), (nn.RNNCell, "rnn")]
_ANATOMIES = [
    (MultiheadAttention, anatomies.ATTENTION),
    *((base, simple(kind, anatomies.CELL)) for base, kind in _CELLS),
    (nn.PReLU, simple("prelu")),
    (nn.InstanceNorm, simple("group_norm")),
]


class JittorModels(Models):
    model_type = jt.Module
    chain_type = nn.Sequential
    forward = "execute"
    attention_types = MultiheadAttention
    known_layers = [
        (nn.Linear, KnownLayer("dense")),
        (_CONV, KnownLayer("conv")),
        (_TRANSPOSED, KnownLayer("conv_transpose")),
        (nn.Embedding, KnownLayer("embedding")),
        (nn.BatchNorm, KnownLayer("batch_norm", AFFINE | RUNNING)),
        (nn.LayerNorm, KnownLayer("layer_norm")),
        (nn.GroupNorm, KnownLayer("group_norm")),
    ]

    def children(self, layer: Any) -> Iterator[tuple[str, Any]]:
        members = layer.layers if isinstance(layer, nn.Sequential) else vars(layer)
        for name, member in members.items():
            if isinstance(member, jt.Module):
                yield str(name), member

    def tensors(self, layer: Any) -> Iterator[tuple[str, Any, bool]]:
        members = layer.params if isinstance(layer, nn.ParameterList) else vars(layer)
        for name, member in members.items():
            # `register_buffer` sets `persistent`. Nothing else tells a buffer from a frozen weight.
            saved = isinstance(member, jt.Var) and getattr(member, "persistent", True)
            if saved and not str(name).startswith("_"):
                yield str(name), member, hasattr(member, "persistent")

    def dissect(self, layer: Any) -> Anatomy | None:
        if isinstance(layer, nn.RNNBase):
            return anatomies.stacked(layer.mode.lower(), layer.num_layers, layer.bidirectional)
        return by_type(layer, _ANATOMIES)

    def buffers(self, model: Any) -> list[tuple[Any, str, Any]]:
        held = ((x, name, value) for x in model.modules() for name, value in vars(x).items())
        return [
            each for each in held if isinstance(each[2], jt.Var) and hasattr(each[2], "persistent")
        ]

    def settings(self, layer: Any) -> common.Settings:
        return _settings(layer)


@common.forgiving
def _settings(layer: Any) -> common.Settings:
    if isinstance(layer, nn.Conv1d):  # It runs as a 2-D convolution of width 1.
        window = layer.kernel_size[:1], layer.stride[0], layer.dilation[0]
        return common.conv(*window, layer.groups, layer.padding[0])
    if isinstance(layer, nn.ConvTranspose3d):  # It has no groups.
        given = layer.kernel_size, layer.stride, layer.dilation, 1, layer.padding
        return common.conv_transpose(*given, layer.output_padding)
    if isinstance(layer, _CONV + _TRANSPOSED):
        return common.torch_style_conv(layer, isinstance(layer, _TRANSPOSED))
    if isinstance(layer, nn.Embedding):  # Its `padding_idx` only sets that row's first value.
        return common.embedding()
    if isinstance(layer, nn.BatchNorm):
        return common.batch_norm(layer.eps, taken=layer.momentum)
    if isinstance(layer, nn.LayerNorm):
        return common.layer_norm(layer.eps)
    if isinstance(layer, nn.GroupNorm):
        return common.group_norm(layer.eps, layer.num_groups)
    if isinstance(layer, nn.InstanceNorm):
        return common.group_norm(layer.eps, layer.num_features)
    if isinstance(layer, MultiheadAttention):
        return common.attention(layer.num_heads, layer.add_zero_attn)
    activation = getattr(layer, "nonlinearity", None) or "tanh"
    if isinstance(layer, nn.RNNBase):
        return common.cell(layer.mode.lower(), activation) | common.direction(layer.bidirectional)
    kind = by_type(layer, _CELLS)
    return common.cell(kind, activation) if kind else {}
