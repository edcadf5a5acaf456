"""How to walk MLX's modules, and watch their calls."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import mlx.core as mx
from mlx import nn
from mlx.utils import tree_flatten

from tlx_optim.backends.mlx.variables import (
    ArrayEntry,
    ModuleEntry,
    copy_of,
    entries_of,
    is_traced,
    members,
    set_value,
)
from tlx_optim.common.aliases import Param, Tensor, Tree
from tlx_optim.interface.callable_models import CallableModels
from tlx_optim.layers.description import ModelTensor
from tlx_optim.layers.layer_settings import Layer
from tlx_optim.layers.tables.mlx import MLX


class MlxModels(CallableModels):
    table = MLX
    model_type = nn.Module
    chain_type = nn.Sequential
    half_dtypes = ((mx.bfloat16, mx.float32), (mx.float16, mx.float32))

    def children(self, layer: Layer) -> Iterator[tuple[str, Layer]]:
        for name, container, key in members(layer):
            if isinstance(container[key], nn.Module) and not name.startswith("_"):
                yield name, container[key]

    def tensors(self, layer: Layer) -> Iterator[tuple[str, Param, bool]]:
        return ((x.name, x, False) for x in entries_of(layer) if not x.name.startswith("_"))

    def describe(self, model: Layer) -> list[ModelTensor]:
        described = super().describe(model)
        for item in described:
            item.tensor.model = model
        return described

    def leaves(self, tree: Tree, *, with_values: bool) -> list[tuple[str, Param]] | None:
        """Reads nested containers, as `Module.trainable_parameters` gives."""
        items = tree.values() if isinstance(tree, dict) else tree
        if type(tree) not in (dict, list) or not any(type(x) in (dict, list) for x in items):
            return None
        found = tree_flatten(tree)
        return found if all(isinstance(x, mx.array) for _, x in found) else None

    def needs_view(self, param: Param, name: str | None) -> bool:
        param = self.backend.unwrap(param)
        if not isinstance(param, ModuleEntry):
            return False
        kind, roles, *_ = self.description(param.module)
        return kind == "embedding" or any(role.pattern for role in roles.get(param.name, ()))

    def constants(self, model: Layer) -> list[tuple[Layer, str, Tensor]]:
        return [
            (layer, x.name, x) for layer in self.layers(model).values() for x in entries_of(layer)
        ]

    def layers_to_widen(self, model: Layer) -> list[Layer]:
        # A module's arrays are its items, and not its attributes.
        arrays = SimpleNamespace(entries=[entry for *_, entry in self.constants(model)])
        return [*self.layers(model).values(), arrays]

    def stand_in(self, tensor: Param, dtype: str, undo: ExitStack) -> Param:
        if not isinstance(tensor, ArrayEntry):
            return self.backend.cast(tensor, dtype)
        undo.callback(set_value, tensor, copy_of(tensor))
        set_value(tensor, self.backend.cast(tensor, dtype))
        return tensor

    @contextmanager
    def probing(self) -> Iterator[None]:
        with ExitStack() as stack:
            if _compiles():
                stack.callback(mx.enable_compile)
                mx.disable_compile()
            yield

    def hides_values(self, args: Sequence[Tensor], kwargs: Mapping[str, Tensor]) -> bool:
        return is_traced([args, kwargs])


def _compiles() -> bool:
    """Whether `mx.compile` is on, which MLX has no call to ask."""
    return bool(mx.compile(lambda x: mx.array(is_traced(x)))(mx.array(0)))
