"""How to walk Jittor's modules."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack

import jittor as jt
from jittor import nn

from tlx_optim.common.aliases import Param, Tensor
from tlx_optim.interface.models import Models
from tlx_optim.layers.layer_settings import Layer
from tlx_optim.layers.tables.jittor import JITTOR


class JittorModels(Models):
    table = JITTOR
    model_type = jt.Module
    chain_type = nn.Sequential
    forward = "execute"
    has_autocast = True

    def children(self, layer: Layer) -> Iterator[tuple[str, Layer]]:
        members = layer.layers if isinstance(layer, nn.Sequential) else vars(layer)
        for name, member in members.items():
            if isinstance(member, jt.Module):
                yield str(name), member

    def tensors(self, layer: Layer) -> Iterator[tuple[str, Param, bool]]:
        members = layer.params if isinstance(layer, nn.ParameterList) else vars(layer)
        for name, member in members.items():
            # `register_buffer` sets `persistent`. Nothing else tells a buffer from a frozen weight.
            saved = isinstance(member, jt.Var) and getattr(member, "persistent", True)
            if saved and not str(name).startswith("_"):
                yield str(name), member, hasattr(member, "persistent")

    def stand_in(self, tensor: Param, dtype: str, undo: ExitStack) -> Param:
        value = self.backend.new_weight(self.backend.to_numpy(tensor), dtype)
        if hasattr(tensor, "persistent"):  # That marks a buffer.
            value.persistent = tensor.persistent
        return value.stop_grad() if tensor.is_stop_grad() else value

    def without_autocast(self) -> AbstractContextManager[object]:
        return jt.flag_scope(amp_reg=0)

    def buffers(self, model: Layer) -> list[tuple[Layer, str, Tensor]]:
        held = ((x, name, value) for x in model.modules() for name, value in vars(x).items())
        return [
            each for each in held if isinstance(each[2], jt.Var) and hasattr(each[2], "persistent")
        ]
