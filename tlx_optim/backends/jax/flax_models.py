"""How to walk the modules of Flax NNX, and watch their calls."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import wraps

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from tlx_optim.backends.jax import filling, flax_stacks, private, traces
from tlx_optim.backends.jax.trees import JaxModels
from tlx_optim.backends.jax.variables import is_transient
from tlx_optim.common.aliases import Param, Tensor
from tlx_optim.interface.models import After, Before, CallWrapper, Members, Unstacked
from tlx_optim.layers.description import ModelTensor
from tlx_optim.layers.layer_settings import Layer
from tlx_optim.layers.layout import Sizes
from tlx_optim.layers.roles import dotted
from tlx_optim.layers.tables.flax import FLAX
from tlx_optim.layers.view import View
from tlx_optim.layers.viewing import ModelFacts, views_of

#: The attribute that marks a watched module, and so also the copies that transformations make.
_WATCH = "_tlx_optim_watch"


@dataclass(eq=False, repr=False)
class _Watch:
    layer: Layer
    before: Before
    after: After
    #: The module, or the copy of it, whose call began last.
    called: Layer = None


class FlaxModels(JaxModels):
    table = FLAX
    model_type = nnx.Module
    chain_type = nnx.Sequential
    forward = "__call__"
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

    @contextmanager
    def wrapping_calls(self, layers: Sequence[Layer], wrap: CallWrapper) -> Iterator[None]:
        # Python looks for `__call__` on the class.
        classes = {base for layer in layers for base in type(layer).__mro__}
        with ExitStack() as stack:
            for cls in classes:
                if inspect.isfunction(call := vars(cls).get("__call__")):
                    stack.callback(setattr, cls, "__call__", call)
                    cls.__call__ = wrap(call)  # type: ignore[method-assign]
            yield

    def constants(self, model: Layer) -> list[tuple[Layer, str, Tensor]]:
        held = ((x, *member) for x in self.layers(model).values() for member in _members(x))
        return [each for each in held if isinstance(each[2], jax.Array)]

    def inputs(
        self, layer: Layer, args: Sequence[Tensor], kwargs: Mapping[str, Tensor]
    ) -> Sequence[Tensor]:
        if isinstance(layer, nnx.RNNCellBase):  # The carry comes first.
            return [kwargs["inputs"]] if "inputs" in kwargs else args[1:2]
        return super().inputs(layer, args, kwargs)

    @contextmanager
    def watching(self, layer: Layer, before: Before, after: After) -> Iterator[None]:
        # Python looks for `__call__` on the class, so the first layer of each class replaces that.
        cls = type(layer)
        with ExitStack() as stack:
            if callable(layer) and getattr(cls.__call__, "watches", None) is not cls:
                if "__call__" in vars(cls):
                    stack.callback(setattr, cls, "__call__", vars(cls)["__call__"])
                else:
                    stack.callback(delattr, cls, "__call__")
                cls.__call__ = self._watched(cls, cls.__call__)
            layer.__dict__[_WATCH] = _Watch(layer, before, after)
            stack.callback(lambda: layer.__dict__.pop(_WATCH, None))
            yield

    def being_called(self, layer: Layer) -> Layer:
        return vars(layer)[_WATCH].called

    def _watched(self, cls: type, call: Callable[..., Tensor]) -> Callable[..., Tensor]:
        @wraps(call)
        def watched(layer: Layer, *args: Tensor, **kwargs: Tensor) -> Tensor:
            watch = vars(layer).get(_WATCH)
            # Under vmap or grad the values are hidden, and the layer is judged by what follows it.
            if watch is None or type(layer) is not cls or not traces.is_outermost():
                return call(layer, *args, **kwargs)
            watch.called = layer
            watch.before(self.inputs(layer, args, kwargs))
            if layer is not watch.layer:
                _update_copy(layer, watch.layer)
            output = call(layer, *args, **kwargs)
            has_carry = isinstance(layer, nnx.RNNCellBase | nnx.RNN | nnx.Bidirectional)
            watch.after(output[-1] if has_carry and isinstance(output, tuple) else output)
            return output

        watched.watches = cls  # type: ignore[attr-defined]
        return watched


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


def _update_copy(copy: Layer, original: Layer) -> None:
    """`before` may have written the original's weights. A member of a stack it writes itself."""
    states = [nnx.state(x, nnx.Any(nnx.Param, nnx.BatchStat)) for x in (copy, original)]
    if all(a.shape == b.shape for a, b in zip(*map(jax.tree.leaves, states))):
        nnx.update(copy, states[1])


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
