"""What Paddle's layers hold, and in which axis order."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import paddle
from paddle import nn
from paddle.jit.dy2static.program_translator import ProgramTranslator

from tlx_optim.backends.paddle import anatomies
from tlx_optim.common.aliases import Param, Weight
from tlx_optim.interface.models import Models, WeightSettings
from tlx_optim.layers import layer_settings as common
from tlx_optim.layers.roles import BIAS, MEAN, VARIANCE, WEIGHT, Anatomy, KnownLayer, Role

_CONV = (nn.Conv1D, nn.Conv2D, nn.Conv3D)
_CONV_TRANSPOSE = (nn.Conv1DTranspose, nn.Conv2DTranspose, nn.Conv3DTranspose)
_BATCH_NORM = (nn.BatchNorm, nn.BatchNorm1D, nn.BatchNorm2D, nn.BatchNorm3D, nn.SyncBatchNorm)
_BATCH_NORM_ROLES = {"weight": WEIGHT, "bias": BIAS, "_mean": MEAN, "_variance": VARIANCE}


class PaddleModels(Models):
    model_type = nn.Layer
    has_inputs_first = True
    chain_type = nn.Sequential
    attention_types = anatomies.ATTENTION
    known_layers = [
        (nn.Linear, KnownLayer("dense", {"weight": Role("weight", axes=(1, 0)), "bias": BIAS})),
        (nn.Embedding, KnownLayer("embedding")),
        (_BATCH_NORM, KnownLayer("batch_norm", _BATCH_NORM_ROLES)),
        (nn.GroupNorm, KnownLayer("group_norm")),
    ]

    def children(self, layer: Any) -> Iterator[tuple[str, Any]]:
        for name, child in layer.named_children():
            yield ("" if isinstance(layer, paddle.DataParallel) else name), child

    def tensors(self, layer: Any) -> Iterator[tuple[str, Any, bool]]:
        for name, parameter in layer.named_parameters(include_sublayers=False):
            yield name, parameter, False
        for name, buffer in layer.named_buffers(include_sublayers=False):
            if name not in layer._non_persistable_buffer_names_set:
                yield name, buffer, True

    def why_empty(self, tensor: Any) -> str | None:
        if getattr(tensor, "_init_func", None) is None or tensor._is_initialized():
            return None
        return "was made under LazyGuard, and holds no values. Call each parameter's initialize()"

    def identify(self, layer: Any) -> KnownLayer | None:
        if isinstance(layer, _CONV):
            return KnownLayer("conv", channels_last=layer._data_format.endswith("C"))
        if isinstance(layer, _CONV_TRANSPOSE):
            return KnownLayer("conv_transpose", channels_last=layer._data_format.endswith("C"))
        if isinstance(layer, nn.LayerNorm):
            shape = tuple(map(int, layer._normalized_shape))  # Paddle keeps both tensors flat.
            return KnownLayer("layer_norm", {n: Role(n, shape=shape) for n in ("weight", "bias")})
        return super().identify(layer)

    def dissect(self, layer: Any) -> Anatomy | None:
        return anatomies.dissect(layer)

    def buffers(self, model: Any) -> list[tuple[Any, str, Any]]:
        layers = model.sublayers(include_self=True)
        return [(x, *each) for x in layers for each in x.named_buffers(include_sublayers=False)]

    def settings(self, layer: Any) -> common.Settings:
        return _settings(layer) | anatomies.weight_norm_settings(layer)

    @contextmanager
    def probing(self) -> Iterator[None]:
        was_enabled = ProgramTranslator().enable_to_static
        paddle.jit.enable_to_static(False)
        try:
            yield
        finally:
            paddle.jit.enable_to_static(was_enabled)

    def needs_view(self, param: Param, name: str | None) -> bool:
        return bool(re.fullmatch(r"(linear|embedding)_\d+\.w_\d+", param.name))

    def weight_settings(self, param: Param) -> WeightSettings:
        penalty: Any = getattr(param, "regularizer", None)
        return WeightSettings(
            lr_scale=lr_scale(param),
            regularizer=None if penalty is None else type(penalty).__name__,
            l2_penalty=penalty._coeff if type(penalty) is paddle.regularizer.L2Decay else None,
            is_clipped=getattr(param, "need_clip", True),
        )


def lr_scale(weight: Weight) -> float:
    """The `learning_rate` of its `ParamAttr`."""
    return float((getattr(weight, "optimize_attr", None) or {}).get("learning_rate", 1.0))


@common.forgiving
def _settings(layer: Any) -> common.Settings:
    if isinstance(layer, _CONV + _CONV_TRANSPOSE):
        return _conv_settings(layer)
    if isinstance(layer, nn.Embedding):
        norm = getattr(layer, "_max_norm", None), getattr(layer, "_norm_type", 2)
        return common.embedding(layer._num_embeddings, layer._padding_idx, *norm)
    if isinstance(layer, _BATCH_NORM):
        return common.batch_norm(layer._epsilon, kept=layer._momentum)
    if isinstance(layer, nn.LayerNorm):
        return common.layer_norm(layer._epsilon)
    if isinstance(layer, nn.GroupNorm):
        return common.group_norm(layer._epsilon, layer._num_groups)
    if isinstance(layer, anatomies.INSTANCE_NORMS):
        return common.group_norm(layer._epsilon, layer._num_features)
    if isinstance(layer, anatomies.ATTENTION):
        return common.attention(layer.num_heads, getattr(layer, "add_zero_attn", False))
    cells = anatomies.cells(layer)
    found = anatomies.cell_settings(cells[0][2]) if cells else {}
    if not cells or cells[0][2] is layer:
        return found
    both = any(part == "reverse" for _, part, _ in cells)
    return found | common.direction(both, getattr(layer, "is_reverse", False))


def _conv_settings(layer: Any) -> common.Settings:
    padding, dilation = layer._padding, layer._dilation
    is_same = isinstance(padding, str) and padding.lower() == "same"
    if is_same:
        dilation = 1  # Paddle ignores the dilation then.
    elif isinstance(padding, list | tuple) and isinstance(padding[0], list | tuple):
        # A pair for each axis of the input, the batch's and the channels' too.
        pairs = padding[1:-1] if layer._data_format.endswith("C") else padding[2:]
        padding = [size for pair in pairs for size in pair]
    window = layer._kernel_size, layer._stride, dilation, layer._groups
    if isinstance(layer, _CONV):
        return common.conv(*window, padding, layer._padding_mode)
    if is_same:  # It cuts what a convolution would add to this input, unlike Keras.
        found = common.conv(*window, padding)
        return {key: value for key, value in found.items() if key != "padding_mode"}
    return common.conv_transpose(*window, padding, layer.output_padding)
