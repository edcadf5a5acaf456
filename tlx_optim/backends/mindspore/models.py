"""How to walk MindSpore's cells, and watch their calls."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import mindspore
from mindspore import Parameter, nn

from tlx_optim.backends.mindspore import private
from tlx_optim.common.aliases import Param, Tensor
from tlx_optim.interface.models import CallWrapper, Models, replaced
from tlx_optim.layers.description import ModelTensor
from tlx_optim.layers.layer_settings import Layer
from tlx_optim.layers.tables.mindspore import MINDSPORE


class MindSporeModels(Models):
    table = MINDSPORE
    model_type = nn.Cell
    chain_type = nn.SequentialCell
    forward = "construct"
    half_dtypes = (mindspore.bfloat16, mindspore.float32), (mindspore.float16, mindspore.float32)
    has_autocast = True

    def children(self, layer: Layer) -> Iterator[tuple[str, Layer]]:
        for name, child in layer.name_cells().items():
            # BatchNorm3d only wraps a BatchNorm2d.
            yield ("" if isinstance(layer, nn.BatchNorm3d) else name), child

    def tensors(self, layer: Layer) -> Iterator[tuple[str, Param, bool]]:
        # The members of a ParameterTuple are registered under generated names, a list's not at all.
        listed = {
            id(item): (f"{attribute}.{index}", item, False)
            for attribute, value in (vars(layer) | private.parameter_lists(layer)).items()
            if isinstance(value, tuple | list)
            for index, item in enumerate(value)
            if isinstance(item, Parameter)
        }
        for name, parameter in layer.parameters_and_names(expand=False):
            yield listed.pop(id(parameter), (name, parameter, False))
        yield from listed.values()
        for name, buffer in layer.named_buffers(recurse=False):
            if private.is_saved_buffer(layer, name):
                yield name, buffer, True

    def why_empty(self, tensor: Tensor) -> str | None:
        if not (isinstance(tensor, Parameter) and tensor.has_init):
            return None
        return "holds no values yet. Call model.init_parameters_data() first"

    def stand_in(self, tensor: Param, dtype: str, undo: ExitStack) -> Param:
        value = self.backend.from_numpy(self.backend.to_numpy(tensor).astype(dtype))
        if not isinstance(tensor, Parameter):
            return value
        return Parameter(value, tensor.name, tensor.requires_grad)

    @contextmanager
    def wrapping_calls(self, layers: Sequence[Layer], wrap: CallWrapper) -> Iterator[None]:
        with super().wrapping_calls(layers, wrap), ExitStack() as stack:
            for layer in layers:  # This undoes `to_float`.
                stack.enter_context(replaced(layer, "mixed_precision_type", None))
            yield

    def buffers(self, model: Layer) -> list[tuple[Layer, str, Tensor]]:
        cells = (cell for _, cell in model.cells_and_names())
        return [(x, *each) for x in cells for each in x.named_buffers(recurse=False)]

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
