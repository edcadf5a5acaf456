"""How to walk MLX's modules."""

from collections.abc import Iterator
from typing import Any

import mlx.core as mx
from mlx import nn

from tlx_optim.backends.mlx.variables import module_entry
from tlx_optim.common.aliases import Param
from tlx_optim.interface.models import Models
from tlx_optim.layers.description import ModelTensor
from tlx_optim.layers.layer_settings import Layer
from tlx_optim.layers.roles import dotted
from tlx_optim.layers.tables.mlx import MLX


class MlxModels(Models):
    table = MLX
    model_type = nn.Module
    chain_type = nn.Sequential
    forward = "__call__"

    def children(self, layer: Layer) -> Iterator[tuple[str, Layer]]:
        for name, container, key in _members(layer):
            if isinstance(container[key], nn.Module):
                yield name, container[key]

    def tensors(self, layer: Layer) -> Iterator[tuple[str, Param, bool]]:
        for name, container, key in _members(layer):
            if isinstance(container[key], mx.array):
                yield name, module_entry(container, key, layer, name), False

    def describe(self, model: Layer) -> list[ModelTensor]:
        described = super().describe(model)
        for item in described:
            item.tensor.model = model
        return described


def _members(container: Any, prefix: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Yields the (name, container, key) of all that `Module.parameters` would look at."""
    for key in container if isinstance(container, dict) else range(len(container)):
        name, member = dotted(prefix, str(key)), container[key]
        if name.startswith("_"):
            continue
        if isinstance(member, dict | list) and not isinstance(member, nn.Module):
            yield from _members(member, name)
        else:
            yield name, container, key
