"""How to walk Paddle's layers, and watch their calls."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import paddle
from paddle import nn
from paddle.jit.dy2static.program_translator import ProgramTranslator
from paddle.nn.utils.weight_norm_hook import WeightNorm

from tlx_optim.common.aliases import Param, Tensor, Weight
from tlx_optim.interface.models import Models, WeightSettings
from tlx_optim.layers.layer_settings import Layer
from tlx_optim.layers.tables.paddle import PADDLE


class _Options:
    """Reads a layer's arguments, most of which Paddle keeps under names such as `_epsilon`."""

    def __init__(self, layer: Layer) -> None:
        self._layer = layer

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, f"_{name}" if f"_{name}" in vars(self._layer) else name)


class PaddleModels(Models):
    table = PADDLE
    model_type = nn.Layer
    chain_type = nn.Sequential

    def children(self, layer: Layer) -> Iterator[tuple[str, Layer]]:
        for name, child in layer.named_children():
            yield ("" if isinstance(layer, paddle.DataParallel) else name), child

    def tensors(self, layer: Layer) -> Iterator[tuple[str, Param, bool]]:
        for name, parameter in layer.named_parameters(include_sublayers=False):
            yield name, parameter, False
        for name, buffer in layer.named_buffers(include_sublayers=False):
            if name not in layer._non_persistable_buffer_names_set:
                yield name, buffer, True

    def options(self, layer: Layer) -> Layer:
        return _Options(layer)

    def weight_norm_dim(self, layer: Layer) -> int | None:
        hooks = layer._forward_pre_hooks.values()
        return next(
            (x.dim for x in hooks if isinstance(x, WeightNorm) and x.name == "weight"), None
        )

    def why_empty(self, tensor: Tensor) -> str | None:
        if getattr(tensor, "_init_func", None) is None or tensor._is_initialized():
            return None
        return "was made under LazyGuard, and holds no values. Call each parameter's initialize()"

    def buffers(self, model: Layer) -> list[tuple[Layer, str, Tensor]]:
        layers = model.sublayers(include_self=True)
        return [(x, *each) for x in layers for each in x.named_buffers(include_sublayers=False)]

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
    """Returns the `learning_rate` of a weight's `ParamAttr`."""
    return float((getattr(weight, "optimize_attr", None) or {}).get("learning_rate", 1.0))
