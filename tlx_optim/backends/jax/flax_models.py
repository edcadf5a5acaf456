"""How to walk the modules of Flax NNX, and watch their calls."""

from collections.abc import Iterator, Mapping, Sequence

import jax
from flax import nnx

from tlx_optim.backends.jax import private, traces
from tlx_optim.backends.jax.layer_models import LayerModels
from tlx_optim.backends.jax.stacks import Built
from tlx_optim.backends.jax.variables import is_transient
from tlx_optim.common.aliases import Param, Tensor
from tlx_optim.layers.layer_settings import Layer
from tlx_optim.layers.roles import dotted
from tlx_optim.layers.tables.flax import FLAX
from tlx_optim.layers.viewing import ModelFacts

_NORMS = (nnx.BatchNorm, nnx.LayerNorm, nnx.RMSNorm, nnx.GroupNorm, nnx.InstanceNorm)
_OF_NORMS = ("scale", "bias", "mean", "var")


class FlaxModels(LayerModels):
    table = FLAX
    model_type = nnx.Module
    chain_type = nnx.Sequential
    cell_type = nnx.RNNCellBase
    variable_type = nnx.Variable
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

    def why_unfillable(self, tensor: Tensor) -> str | None:
        sharding = _planned_sharding(tensor) if self.is_abstract(tensor) else None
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
            if self.is_abstract(member)
            and (is_transient(member) or not isinstance(member, nnx.Variable))
        ]

    def clone(self, model: Layer) -> Layer:
        return nnx.clone(model)

    def shape_as_built(self, layer: Layer, attribute: str) -> Built | None:
        shapes: dict[str, Built | None] = {}
        if isinstance(layer, nnx.Linear):
            shapes = {
                "kernel": (layer.in_features, layer.out_features),
                "bias": (layer.out_features,),
            }
        elif isinstance(layer, nnx.LinearGeneral) and not layer.batch_axis:
            shapes = {
                "kernel": (*layer.in_features, *layer.out_features),
                "bias": layer.out_features,
            }
        elif isinstance(layer, nnx.Conv | nnx.ConvTranspose):
            shapes = {"kernel": layer.kernel_shape, "bias": (layer.out_features,)}
        elif isinstance(layer, nnx.Einsum):
            shapes = {"kernel": layer.kernel_shape, "bias": layer.bias_shape}
        elif isinstance(layer, nnx.Embed):
            shapes = {"embedding": (layer.num_embeddings, layer.features)}
        elif isinstance(layer, nnx.LoRA):
            shapes = {"lora_a": (layer.in_features, None), "lora_b": (None, layer.out_features)}
        elif isinstance(layer, _NORMS):
            shapes = dict.fromkeys(_OF_NORMS, (getattr(layer, "num_features", None),))
        return shapes.get(attribute)

    def facts(self, model: Layer) -> ModelFacts:
        facts = super().facts(model)
        einsums = {name: x for name, x in facts.layers.items() if isinstance(x, nnx.Einsum)}
        return facts._replace(equations={name: x.einsum_str for name, x in einsums.items()})

    def constants(self, model: Layer) -> list[tuple[Layer, str, Tensor]]:
        held = ((x, *member) for x in self.layers(model).values() for member in _members(x))
        return [each for each in held if isinstance(each[2], jax.Array)]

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
