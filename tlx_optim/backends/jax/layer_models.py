"""What the models of Flax NNX, Flax Linen and Equinox have in common: stacks, and precision."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from tlx_optim.backends.jax import filling
from tlx_optim.backends.jax.stacks import Built, stack_axes
from tlx_optim.backends.jax.trees import JaxModels
from tlx_optim.common.aliases import Param, Tensor
from tlx_optim.interface.callable_models import CallableModels
from tlx_optim.interface.models import Members, Unstacked
from tlx_optim.layers.description import ModelTensor
from tlx_optim.layers.layer_settings import Layer
from tlx_optim.layers.layout import Sizes
from tlx_optim.layers.view import View
from tlx_optim.layers.viewing import views_of


class LayerModels(CallableModels, JaxModels):
    """Reads a model whose layers hold their arrays in variables."""

    #: The class of those variables. It has `get_raw_value` and `set_raw_value`.
    variable_type: ClassVar[Any]
    #: The base class of the recurrent cells that are called with `(carry, inputs)`.
    cell_type: ClassVar[Any] = ()
    half_dtypes = (
        *(
            (x, jnp.float32)
            for x in (jnp.bfloat16, jnp.float16, jnp.bfloat16.dtype.type, np.float16)
        ),
        *((x.dtype, jnp.float32.dtype) for x in (jnp.bfloat16, jnp.float16)),
    )

    def clone(self, model: Layer) -> Layer:
        """Returns a model with new variables, which hold the same arrays."""
        raise NotImplementedError

    def shape_as_built(self, layer: Layer, attribute: str) -> Built | None:
        """Returns the shape that a tensor has outside any stack, if its layer tells."""
        raise NotImplementedError

    def is_abstract(self, value: object) -> bool:
        """`eval_shape` leaves a tracer where a module holds an array outside any variable."""
        if isinstance(value, self.variable_type):
            return isinstance(value.get_raw_value(), jax.ShapeDtypeStruct)
        return isinstance(value, jax.ShapeDtypeStruct | jax.core.Tracer)

    def why_empty(self, tensor: Tensor) -> str | None:
        if not self.is_abstract(tensor):
            return None
        return "has a shape and no values, as from eval_shape. Load a file into it without a probe"

    def write_members(self, tensor: Tensor, axes: Sizes, members: Members) -> None:
        filling.write_members(tensor, axes, members)

    def unstacked(self, model: Layer, described: Sequence[ModelTensor]) -> Unstacked | None:
        stacks = stack_axes(described, self.layers(model), self.shape_as_built)
        if not stacks:
            return None
        single = self.clone(model)
        tensors = {path: item.tensor for item in self.walk(single) for path in item.paths}
        for name, axes in stacks.items():
            shape = [size for axis, size in enumerate(tensors[name].shape) if axis not in axes]
            tensors[name].set_raw_value(jax.ShapeDtypeStruct(shape, tensors[name].dtype))
        by_path = {path: item for item in self.walk(single) for path in item.paths}
        return Unstacked(single, [replace(by_path[x.name], name=x.name) for x in described], stacks)

    def views(self, model: Layer, described: Sequence[ModelTensor]) -> dict[str, View]:
        unstacked = self.unstacked(model, described)
        if unstacked is None:
            return super().views(model, described)
        single, members, stacks = unstacked
        shapes = {item.name: tuple(item.tensor.shape) for item in members}
        views = views_of(members, shapes, self.facts(single))
        return views | {
            item.name: views[item.name].within_stack(item.tensor.shape, stacks[item.name])
            for item in described
            if item.name in stacks
        }

    def inputs(
        self, layer: Layer, args: Sequence[Tensor], kwargs: Mapping[str, Tensor]
    ) -> Sequence[Tensor]:
        if isinstance(layer, self.cell_type):  # The carry comes first.
            return [kwargs["inputs"]] if "inputs" in kwargs else args[1:2]
        return super().inputs(layer, args, kwargs)

    def dtype_held(self, value: object) -> str | None:
        is_variable = isinstance(value, self.variable_type)
        array: Any = value.get_raw_value() if is_variable else value  # type: ignore[attr-defined]
        is_array = isinstance(array, jax.Array) or (is_variable and isinstance(array, np.ndarray))
        return str(array.dtype) if is_array else None

    def stand_in(self, tensor: Param, dtype: str, undo: ExitStack) -> Param:
        if not isinstance(tensor, self.variable_type):
            return self.backend.cast(tensor, dtype)
        undo.callback(tensor.set_raw_value, tensor.get_raw_value())
        tensor.set_raw_value(self.backend.cast(tensor.get_raw_value(), dtype))
        return tensor
