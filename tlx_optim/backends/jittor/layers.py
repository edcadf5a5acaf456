"""What Jittor's modules hold. Their axis orders are the checkpoint's."""

from collections.abc import Iterator
from typing import Any

import jittor as jt
from jittor import nn

from tlx_optim.backends.parts import Models
from tlx_optim.model.description import AFFINE, RUNNING, KnownLayer


class JittorModels(Models):
    model_type = jt.Module
    known_layers = [
        (nn.Linear, KnownLayer("dense")),
        ((nn.Conv1d, nn.Conv2d, nn.Conv3d), KnownLayer("conv")),
        ((nn.ConvTranspose2d, nn.ConvTranspose3d), KnownLayer("conv_transpose")),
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
