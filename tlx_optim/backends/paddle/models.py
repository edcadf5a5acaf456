"""How to walk Paddle's layers, and watch their calls."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import paddle
from paddle import nn

from tlx_optim.backends.paddle import private
from tlx_optim.common.aliases import Param, Tensor, Weight
from tlx_optim.interface.models import Models, WeightSettings, replaced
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

    def norm_of_weight(self, layer: Layer) -> tuple[str, int | None] | None:
        for hook in private.forward_pre_hooks(layer):
            norm = private.NORMS.get(type(hook))
            if norm and hook.name == "weight":
                return norm, None if (norm, hook.dim) == ("weight_norm", -1) else hook.dim
        return None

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

    def constants(self, model: Layer) -> list[tuple[Layer, str, Tensor]]:
        # Under a norm, `weight` is a buffer that each call makes anew.
        return [x for x in self.buffers(model) if x[1] != "weight" or not self.norm_of_weight(x[0])]

    @contextmanager
    def unfused(self, model: Layer) -> Iterator[None]:
        # A norm's hook would make the weight before a probe has written what it is made from.
        with ExitStack() as stack:
            for layer in filter(self.norm_of_weight, model.sublayers(include_self=True)):
                hooks = stack.enter_context(private.without_norm_hooks(layer))
                stack.enter_context(replaced(layer, "forward", _after_hooks(layer, hooks)))
            yield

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


def _after_hooks(layer: Layer, hooks: Sequence[Callable[..., None]]) -> Callable[..., Tensor]:
    forward = layer.forward

    def after_hooks(*args: object, **kwargs: object) -> Tensor:
        for hook in hooks:
            hook(layer, args)
        return forward(*args, **kwargs)

    return after_hooks


def lr_scale(weight: Weight) -> float:
    """Returns the `learning_rate` of a weight's `ParamAttr`."""
    return float((getattr(weight, "optimize_attr", None) or {}).get("learning_rate", 1.0))
