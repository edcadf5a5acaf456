"""How to walk Paddle's layers, and watch their calls."""

import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import paddle
from paddle import nn

from tlx_optim.backends.paddle import private
from tlx_optim.common.aliases import Param, Tensor, Weight
from tlx_optim.interface.models import Models, WeightSettings
from tlx_optim.layers.layer_settings import Layer
from tlx_optim.layers.tables.paddle import PADDLE


class PaddleModels(Models):
    table = PADDLE
    model_type = nn.Layer
    chain_type = nn.Sequential
    half_dtypes = (paddle.bfloat16, paddle.float32), (paddle.float16, paddle.float32)
    has_autocast = True

    def children(self, layer: Layer) -> Iterator[tuple[str, Layer]]:
        for name, child in layer.named_children():
            yield ("" if isinstance(layer, paddle.DataParallel) else name), child

    def tensors(self, layer: Layer) -> Iterator[tuple[str, Param, bool]]:
        for name, parameter in layer.named_parameters(include_sublayers=False):
            yield name, parameter, False
        for name, buffer in layer.named_buffers(include_sublayers=False):
            if private.is_saved_buffer(layer, name):
                yield name, buffer, True

    def options(self, layer: Layer) -> Layer:
        return private.Attributes(layer)

    def weight_norm_dim(self, layer: Layer) -> int | None:
        hooks = private.forward_pre_hooks(layer)
        norms = (hook for hook in hooks if isinstance(hook, private.WeightNorm))
        return next((norm.dim for norm in norms if norm.name == "weight"), None)

    def why_empty(self, tensor: Tensor) -> str | None:
        if not private.is_lazy(tensor):
            return None
        return "was made under LazyGuard, and holds no values. Call each parameter's initialize()"

    def stand_in(self, tensor: Param, dtype: str, undo: ExitStack) -> Param:
        if not private.has_memory(tensor):
            return tensor
        value = self.backend.cast(tensor.detach(), dtype).clone()
        return private.parameter_like(tensor, value) if private.is_parameter(tensor) else value

    def without_autocast(self) -> AbstractContextManager[object]:
        return paddle.amp.auto_cast(enable=False)

    def buffers(self, model: Layer) -> list[tuple[Layer, str, Tensor]]:
        layers = model.sublayers(include_self=True)
        return [(x, *each) for x in layers for each in x.named_buffers(include_sublayers=False)]

    @contextmanager
    def probing(self) -> Iterator[None]:
        was_enabled = private.is_to_static_enabled()
        paddle.jit.enable_to_static(False)
        try:
            yield
        finally:
            paddle.jit.enable_to_static(was_enabled)

    def needs_view(self, param: Param, name: str | None) -> bool:
        return bool(re.fullmatch(r"(linear|embedding)_\d+\.w_\d+", param.name))

    def weight_settings(self, param: Param) -> WeightSettings:
        penalty: Any = getattr(param, "regularizer", None)
        is_l2 = type(penalty) is paddle.regularizer.L2Decay
        return WeightSettings(
            lr_scale=lr_scale(param),
            regularizer=None if penalty is None else type(penalty).__name__,
            l2_penalty=private.Attributes(penalty).coeff if is_l2 else None,
            is_clipped=getattr(param, "need_clip", True),
        )


def lr_scale(weight: Weight) -> float:
    """Returns the `learning_rate` of a weight's `ParamAttr`."""
    return float((getattr(weight, "optimize_attr", None) or {}).get("learning_rate", 1.0))
