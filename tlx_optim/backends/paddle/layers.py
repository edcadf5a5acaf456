"""What Paddle's layers hold, and in which axis order."""

from collections.abc import Iterator
from typing import Any

import paddle
from paddle import nn

from tlx_optim.aliases import Param, Weight
from tlx_optim.backends.parts import Models
from tlx_optim.model.description import BIAS, MEAN, VARIANCE, WEIGHT, KnownLayer, Role

_CONV = (nn.Conv1D, nn.Conv2D, nn.Conv3D)
_CONV_TRANSPOSE = (nn.Conv1DTranspose, nn.Conv2DTranspose, nn.Conv3DTranspose)
_BATCH_NORM = (nn.BatchNorm, nn.BatchNorm1D, nn.BatchNorm2D, nn.BatchNorm3D, nn.SyncBatchNorm)
_BATCH_NORM_ROLES = {"weight": WEIGHT, "bias": BIAS, "_mean": MEAN, "_variance": VARIANCE}


class PaddleModels(Models):
    model_type = nn.Layer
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

    def identify(self, layer: Any) -> KnownLayer | None:
        if isinstance(layer, _CONV):
            return KnownLayer("conv", channels_last=layer._data_format.endswith("C"))
        if isinstance(layer, _CONV_TRANSPOSE):
            return KnownLayer("conv_transpose", channels_last=layer._data_format.endswith("C"))
        if isinstance(layer, nn.LayerNorm):
            shape = tuple(map(int, layer._normalized_shape))  # Paddle keeps both tensors flat.
            return KnownLayer("layer_norm", {n: Role(n, shape=shape) for n in ("weight", "bias")})
        return super().identify(layer)

    def weight_settings(self, param: Param, clips: bool) -> dict[str, str]:
        found = {}
        if (scale := lr_scale(param)) != 1:
            found["learning_rate"] = f"put it in a group with lr_scale={scale:g}"
        if getattr(param, "regularizer", None) is not None:
            found["regularizer"] = "put it in a group with its own weight_decay"
        if clips and not getattr(param, "need_clip", True):
            found["need_clip=False"] = "clip the other gradients with a tlx_optim.GradClip"
        return found


def lr_scale(weight: Weight) -> float:
    """The `learning_rate` of its `ParamAttr`."""
    return float((getattr(weight, "optimize_attr", None) or {}).get("learning_rate", 1.0))
