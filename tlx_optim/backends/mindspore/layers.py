"""What MindSpore's cells hold, and in which axis order, for both `nn` and `mint.nn`."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from mindspore import Parameter, mint, nn

from tlx_optim.interface.models import Models
from tlx_optim.layers import anatomies
from tlx_optim.layers import layer_settings as common
from tlx_optim.layers.anatomies import simple
from tlx_optim.layers.description import ModelTensor, by_type
from tlx_optim.layers.roles import (
    AFFINE,
    BIAS,
    MEAN,
    RUNNING,
    VARIANCE,
    WEIGHT,
    Anatomy,
    KnownLayer,
    Role,
)


def _types(module: Any, names: str) -> tuple[Any, ...]:
    """The classes of `module` that this version has: `mint.nn` grows with each release."""
    return tuple(getattr(module, name) for name in names.split() if hasattr(module, name))


def _either(classic: str, newer: str = "") -> tuple[Any, ...]:
    return _types(nn, classic) + _types(mint.nn, newer or classic)


_NORM = AFFINE | {"gamma": WEIGHT, "beta": BIAS}
_STATISTICS = {"moving_mean": MEAN, "moving_variance": VARIANCE} | RUNNING
_BATCH_NORMS = _either("BatchNorm1d BatchNorm2d BatchNorm3d SyncBatchNorm")
_TRANSPOSED = _either("Conv1dTranspose Conv2dTranspose Conv3dTranspose", "ConvTranspose2d")
_CONV = _either("Conv1d Conv2d Conv3d")
_LAYER_NORMS, _GROUP_NORMS = _either("LayerNorm"), _either("GroupNorm")
_INSTANCE_NORMS = _types(nn, "InstanceNorm1d InstanceNorm2d InstanceNorm3d")
_RECURRENT = [(nn.LSTM, "lstm"), (nn.GRU, "gru"), (nn.RNN, "rnn")]
_CELLS = [(nn.LSTMCell, "lstm"), (nn.GRUCell, "gru"), (nn.RNNCell, "rnn")]
_ANATOMIES = [
    (nn.MultiheadAttention, anatomies.ATTENTION),
    *((base, simple(kind, anatomies.CELL)) for base, kind in _CELLS),
    (_either("PReLU"), simple("prelu", {"w": WEIGHT, "weight": WEIGHT})),
    (_INSTANCE_NORMS, simple("group_norm", _NORM | _STATISTICS)),
]


class MindSporeModels(Models):
    model_type = nn.Cell
    chain_type = nn.SequentialCell
    forward = "construct"
    attention_types = nn.MultiheadAttention
    known_layers = [
        (_either("Dense", "Linear"), KnownLayer("dense")),
        (_CONV, KnownLayer("conv")),
        (_TRANSPOSED, KnownLayer("conv_transpose")),
        (_either("Embedding"), KnownLayer("embedding", AFFINE | {"embedding_table": WEIGHT})),
        (_BATCH_NORMS, KnownLayer("batch_norm", _NORM | _STATISTICS)),
        (_LAYER_NORMS, KnownLayer("layer_norm", _NORM)),
        (_GROUP_NORMS, KnownLayer("group_norm", _NORM)),
    ]

    def children(self, layer: Any) -> Iterator[tuple[str, Any]]:
        for name, child in layer.name_cells().items():
            # BatchNorm3d only wraps a BatchNorm2d.
            yield ("" if isinstance(layer, nn.BatchNorm3d) else name), child

    def tensors(self, layer: Any) -> Iterator[tuple[str, Any, bool]]:
        # The members of a ParameterTuple are registered under generated names, a list's not at all.
        listed = {
            id(item): (f"{attribute}.{index}", item, False)
            for attribute, value in (vars(layer) | dict(layer._params_list)).items()
            if isinstance(value, tuple | list)
            for index, item in enumerate(value)
            if isinstance(item, Parameter)
        }
        for name, parameter in layer.parameters_and_names(expand=False):
            yield listed.pop(id(parameter), (name, parameter, False))
        yield from listed.values()
        for name, buffer in layer.named_buffers(recurse=False):
            if name not in layer._non_persistent_buffers_set:
                yield name, buffer, True

    def why_empty(self, tensor: Any) -> str | None:
        if not (isinstance(tensor, Parameter) and tensor.has_init):
            return None
        return "holds no values yet. Call model.init_parameters_data() first"

    def identify(self, layer: Any) -> KnownLayer | None:
        known = super().identify(layer)
        if known is None:
            return None
        if isinstance(layer, nn.Conv1d | nn.Conv1dTranspose):
            shape = layer.weight.shape  # These run as 2-D convolutions of height 1.
            weight = Role("weight", shape=(shape[0], shape[1], shape[-1]))
            return KnownLayer(known.kind, {"weight": weight, "bias": BIAS})
        if isinstance(layer, nn.Conv2d) and layer.data_format == "NHWC":
            weight = Role("weight", axes=(0, 3, 1, 2))
            return KnownLayer("conv", {"weight": weight, "bias": BIAS}, channels_last=True)
        return known

    def dissect(self, layer: Any) -> Anatomy | None:
        if kind := by_type(layer, _RECURRENT):
            lists = "w_ih_list", "w_hh_list", "b_ih_list", "b_hh_list"
            return anatomies.listed(kind, layer.num_layers, layer.bidirectional, lists)
        return by_type(layer, _ANATOMIES)

    def buffers(self, model: Any) -> list[tuple[Any, str, Any]]:
        cells = (cell for _, cell in model.cells_and_names())
        return [(x, *each) for x in cells for each in x.named_buffers(recurse=False)]

    def settings(self, layer: Any) -> common.Settings:
        return _settings(layer)

    def keys(self, item: ModelTensor) -> Sequence[str]:
        return [item.tensor.name] if isinstance(item.tensor, Parameter) else item.paths

    @contextmanager
    def probing(self) -> Iterator[None]:
        # With this, cells in graph mode and functions under `jit` run as Python.
        earlier = os.environ.get("MS_JIT")
        os.environ["MS_JIT"] = "0"
        try:
            yield
        finally:
            del os.environ["MS_JIT"]
            os.environ.update({} if earlier is None else {"MS_JIT": earlier})


@common.forgiving
def _settings(layer: Any) -> common.Settings:
    if isinstance(layer, _CONV + _TRANSPOSED):
        return _conv_settings(layer)
    if isinstance(layer, _BATCH_NORMS):
        # `nn` takes the share kept as its argument, but holds the share taken, as `mint.nn` does.
        return common.batch_norm(layer.eps, taken=layer.momentum)
    if isinstance(layer, nn.Embedding):  # Its `padding_idx` only sets that row's first value.
        return common.embedding()
    if isinstance(layer, _either("Embedding")):
        given = layer.weight.shape[0], layer.padding_idx, layer.max_norm, layer.norm_type
        return common.embedding(*given)
    if isinstance(layer, nn.LayerNorm):
        axes = common.statistics_axes(layer.begin_norm_axis, layer.begin_params_axis)
        return common.layer_norm(layer.epsilon) | axes
    if isinstance(layer, _LAYER_NORMS):
        return common.layer_norm(layer.eps)
    if isinstance(layer, _GROUP_NORMS):
        return common.group_norm(layer.eps, layer.num_groups)
    if isinstance(layer, _INSTANCE_NORMS):
        return common.group_norm(layer.eps, layer.num_features)
    if isinstance(layer, nn.MultiheadAttention):
        return common.attention(layer.num_heads, layer.add_zero_attn)
    if kind := by_type(layer, _RECURRENT):
        activation = "relu" if type(layer.rnn).__name__.endswith("Relu") else "tanh"
        return common.cell(kind, activation) | common.direction(layer.bidirectional)
    kind = by_type(layer, _CELLS)
    return common.cell(kind, getattr(layer, "nonlinearity", "tanh")) if kind else {}


def _conv_settings(layer: Any) -> common.Settings:
    if not hasattr(layer, "pad_mode"):  # It is of `mint.nn`.
        return common.torch_style_conv(layer, isinstance(layer, _TRANSPOSED))
    window, padding = [layer.kernel_size, layer.stride, layer.dilation], layer.padding
    if isinstance(layer, nn.Conv1d | nn.Conv1dTranspose):
        window, padding = [sizes[1:] for sizes in window], padding[2:]
    is_explicit = layer.pad_mode == "pad"
    kernel, stride, dilation = window
    given = kernel, stride, dilation, layer.group, padding if is_explicit else layer.pad_mode
    if isinstance(layer, _CONV):
        return common.conv(*given)
    extra = getattr(layer, "output_padding", 0) if is_explicit else None
    return common.conv_transpose(*given, extra)
