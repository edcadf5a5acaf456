"""How to walk the modules of Flax NNX, and watch their calls."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from tlx_optim.backends.jax import filling, flax_stacks, private, traces
from tlx_optim.backends.jax.trees import JaxModels
from tlx_optim.backends.jax.variables import is_transient
from tlx_optim.common.aliases import Param, Tensor
from tlx_optim.interface.callable_models import CallableModels
from tlx_optim.interface.models import Members, Unstacked
from tlx_optim.layers.description import ModelTensor
from tlx_optim.layers.layer_settings import Layer
from tlx_optim.layers.layout import Sizes
from tlx_optim.layers.roles import dotted
from tlx_optim.layers.tables.flax import FLAX
from tlx_optim.layers.view import View
from tlx_optim.layers.viewing import ModelFacts, views_of


class FlaxModels(CallableModels, JaxModels):
    table = FLAX
    model_type = nnx.Module
    chain_type = nnx.Sequential
    half_dtypes = (
        *(
            (x, jnp.float32)
            for x in (jnp.bfloat16, jnp.float16, jnp.bfloat16.dtype.type, np.float16)
        ),
        *((x.dtype, jnp.float32.dtype) for x in (jnp.bfloat16, jnp.float16)),
    )
    how_to_fill = (
        "Give them values first. For random keys and caches, if make() builds the model: "
        "nnx.update(model, nnx.jit(lambda: nnx.state(make(), nnx.Any(nnx.RngState, nnx.Cache)))())"
    )

    def children(self, layer: Layer) -> Iterator[tuple[str, Layer]]:
        return ((name, x) for name, x in _members(layer) if isinstance(x, nnx.Pytree))

    def tensors(self, layer: Layer) -> Iterator[tuple[str, Param, bool]]:
        for name, member in _members(layer):
            is_learnt = isinstance(member, nnx.Variable) and not is_transient(member)
            if is_learnt and member.get_raw_value() is not None:
                yield name, member, not isinstance(member, nnx.Param)

    def why_empty(self, tensor: Tensor) -> str | None:
        if not _is_abstract(tensor):
            return None
        return "has a shape and no values, as from eval_shape. Load a file into it without a probe"

    def why_unfillable(self, tensor: Tensor) -> str | None:
        sharding = _planned_sharding(tensor) if _is_abstract(tensor) else None
        if isinstance(sharding, jax.P):
            return f"is to be sharded as {sharding}: load it inside `with jax.set_mesh(mesh):`"
        return None

    def allocate(self, tensor: Tensor) -> None:
        sharding = _planned_sharding(tensor)
        tensor.set_raw_value(jax.ShapeDtypeStruct(tensor.shape, tensor.dtype, sharding=sharding))

    def empty_constants(self, model: Layer) -> list[str]:
        return [
            dotted(name, own)
            for name, layer in self.layers(model).items()
            for own, member in _members(layer)
            if _is_abstract(member)
            and (is_transient(member) or not isinstance(member, nnx.Variable))
        ]

    def write_members(self, tensor: Tensor, axes: Sizes, members: Members) -> None:
        filling.write_members(tensor, axes, members)

    def unstacked(self, model: Layer, described: Sequence[ModelTensor]) -> Unstacked | None:
        stacks = flax_stacks.stack_axes(described, self.layers(model))
        if not stacks:
            return None
        single = nnx.clone(model)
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

    def facts(self, model: Layer) -> ModelFacts:
        facts = super().facts(model)
        einsums = {name: x for name, x in facts.layers.items() if isinstance(x, nnx.Einsum)}
        return facts._replace(equations={name: x.einsum_str for name, x in einsums.items()})

    def dtype_held(self, value: object) -> str | None:
        array = value.get_raw_value() if isinstance(value, nnx.Variable) else value
        return str(array.dtype) if isinstance(array, jax.Array) else None

    def stand_in(self, tensor: Param, dtype: str, undo: ExitStack) -> Param:
        if not isinstance(tensor, nnx.Variable):
            return self.backend.cast(tensor, dtype)
        undo.callback(tensor.set_raw_value, tensor.get_raw_value())
        tensor.set_raw_value(self.backend.cast(tensor.get_raw_value(), dtype))
        return tensor

    def constants(self, model: Layer) -> list[tuple[Layer, str, Tensor]]:
        held = ((x, *member) for x in self.layers(model).values() for member in _members(x))
        return [each for each in held if isinstance(each[2], jax.Array)]

    def inputs(
        self, layer: Layer, args: Sequence[Tensor], kwargs: Mapping[str, Tensor]
    ) -> Sequence[Tensor]:
        if isinstance(layer, nnx.RNNCellBase):  # The carry comes first.
            return [kwargs["inputs"]] if "inputs" in kwargs else args[1:2]
        return super().inputs(layer, args, kwargs)

    def hides_values(self, args: Sequence[Tensor], kwargs: Mapping[str, Tensor]) -> bool:
        return not traces.is_outermost()

    def update_copy(self, copy: Layer, original: Layer) -> None:
        # `before` writes a member of a stack itself.
        states = [nnx.state(x, nnx.Any(nnx.Param, nnx.BatchStat)) for x in (copy, original)]
        if all(a.shape == b.shape for a, b in zip(*map(jax.tree.leaves, states))):
            nnx.update(copy, states[1])

    def watched_output(self, layer: Layer, output: Tensor) -> Tensor:
        has_carry = isinstance(layer, nnx.RNNCellBase | nnx.RNN | nnx.Bidirectional)
        return output[-1] if has_carry and isinstance(output, tuple) else output


def _is_abstract(value: object) -> bool:
    """`eval_shape` leaves a tracer where a module holds an array outside any variable."""
    if isinstance(value, nnx.Variable):
        return isinstance(value.get_raw_value(), jax.ShapeDtypeStruct)
    return isinstance(value, jax.ShapeDtypeStruct | jax.core.Tracer)


def _planned_sharding(variable: nnx.Variable) -> jax.sharding.Sharding | jax.P | None:
    """Returns an abstract variable's sharding, or only its spec if no mesh of devices fits that."""
    given = variable.get_raw_value().sharding
    if given is not None and not isinstance(
        getattr(given, "mesh", None), jax.sharding.AbstractMesh
    ):
        return given
    spec = (
        given.spec
        if given and any(given.spec)
        else nnx.get_partition_spec(variable).get_raw_value()
    )
    needed = set(jax.tree.leaves(tuple(spec))) | set(given.mesh.axis_names if given else ())
    if not needed:
        return None
    for mesh in variable.get_metadata().get("mesh"), jax.sharding.get_mesh():
        if isinstance(mesh, jax.sharding.Mesh) and needed <= set(mesh.axis_names):
            return jax.NamedSharding(mesh, spec)
    return spec


def _members(layer: Layer) -> Iterator[tuple[str, Layer]]:
    """Yields what a module holds, in the order in which it was made."""
    for name, value in private.attributes_as_made(layer).items():
        yield from _within(name, value)


def _within(name: str, value: Layer) -> Iterator[tuple[str, Layer]]:
    if isinstance(value, nnx.Pytree) or not isinstance(value, Mapping | list | tuple):
        yield name, value
        return
    keys = value if isinstance(value, Mapping) else getattr(value, "_fields", range(len(value)))
    for key, item in zip(keys, value.values() if isinstance(value, Mapping) else value):
        yield from _within(dotted(name, str(key)), item)
