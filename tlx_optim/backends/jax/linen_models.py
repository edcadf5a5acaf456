"""A module of Flax Linen with its variables, as a model.

The variables have the layers' paths, but not their classes. A compact module makes its layers only
while it runs, so they are noted during one call.
"""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import Any

import jax
from flax import errors, linen
from jax.tree_util import GetAttrKey, keystr

from tlx_optim.backends.jax.working_copies import (
    CopiedModels,
    Interceptor,
    Leaf,
    TreeCopy,
    UnknownLayer,
    new_layer,
)
from tlx_optim.common.aliases import Tensor, Tree
from tlx_optim.interface.models import check_takes_the_model
from tlx_optim.layers.layer_settings import Layer
from tlx_optim.layers.roles import QKV
from tlx_optim.layers.tables.linen import LINEN, TRANSIENT
from tlx_optim.layers.viewing import ModelFacts

Path = tuple[str, ...]
_PROJECTIONS: dict[Path, int] = {(name,): place for place, name in enumerate(QKV)}
_FORMS = (
    "a model of Linen is a module with its variables: pass module.bind(variables), or the pair "
    "(module.bind(variables), lambda model: model(x))"
)
_NO_LAYERS = (
    "this Linen module makes its layers only when it is called, so their layouts are not known. "
    "Pass the model with a function that calls it, as (module.bind(variables), lambda model: "
    "model(x)), or pass probe= or mapping="
)


class LinenModels(CopiedModels):
    table = LINEN
    model_type = linen.Module
    chain_type = linen.Sequential
    cell_type = linen.RNNCellBase

    def working_copy(
        self, model: Any, probe: Callable[..., object] | None, *, with_values: bool
    ) -> "_LinenCopy | None":
        bound, call = model if type(model) is tuple and len(model) == 2 else (model, None)
        is_bound = isinstance(bound, linen.Module) and bound.scope is not None
        if not is_bound or not (call is None or callable(call)) or self.is_model(call):
            raise TypeError(_FORMS)
        if probe is not None:
            check_takes_the_model(probe)
        return _LinenCopy(self, bound, call, probe)

    def intercepting(
        self, layers: Sequence[Layer], interceptor: Interceptor
    ) -> AbstractContextManager[object]:
        def intercept(call: Callable[..., Tensor], args: Any, kwargs: Any, context: Any) -> Tensor:
            return interceptor(context.module, context.method_name, call)(*args, **kwargs)

        return linen.intercept_methods(intercept)

    def facts(self, model: Layer) -> ModelFacts:
        facts = super().facts(model)
        einsums = {name: x for name, x in facts.layers.items() if isinstance(x, linen.Einsum)}
        return facts._replace(
            equations={name: x.einsum_str for name, x in einsums.items() if x.einsum_str}
        )

    def update_copy(self, copy: Layer, original: Layer) -> None:
        """`setup` has run before the call, so what it has computed from a weight is out of date."""
        given = set(map(id, jax.tree.leaves(copy.variables)))
        arrays = [name for name, x in vars(copy).items() if isinstance(x, jax.Array)]
        if computed := [name for name in arrays if id(vars(copy)[name]) not in given]:
            again = copy.clone(parent=copy.scope.rewound())
            copy.__dict__.update({name: getattr(again, name) for name in computed})

    def watched_output(self, layer: Layer, output: Tensor) -> Tensor:
        has_carry = isinstance(layer, linen.RNNCellBase | linen.RNN | linen.Bidirectional)
        return output[-1] if has_carry and isinstance(output, tuple) else output


class _LinenCopy(TreeCopy):
    def __init__(
        self,
        models: LinenModels,
        bound: linen.Module,
        call: Callable[..., object] | None,
        probe: Callable[..., object] | None,
    ) -> None:
        self.models, self._scope = models, bound.scope
        self._module, variables = bound.unbind()
        self.tree = {
            collection: tree if collection in TRANSIENT else _with_leaves(tree, collection)
            for collection, tree in variables.items()
        }
        self._leaves = dict(_by_path(self.tree))
        #: The modules in the order of their first calls, and the layers that stand for them.
        self._seen: dict[Path, linen.Module | None] = {}
        self._layers: dict[Path, Layer] = {}
        with models.probing(), models.intercepting((), self._note):
            if call or not probe:
                jax.eval_shape(partial(self._trace, call), variables)
            elif not any(map(models.is_abstract, self.leaves)):
                probe(self.result())  # It may turn its result into NumPy's.
        self.keep(self._assembled())
        if not (call or probe or self._is_complete()):
            self.why_no_layers = _NO_LAYERS

    def build(self, arrays: Tree, *, for_probe: bool = False) -> linen.Module:
        rngs = {name: rng.as_jax_rng() for name, rng in self._scope.rngs.items()}
        return self._module.bind(arrays, rngs=rngs, mutable=self._scope.mutable)

    def find(self, layer: Layer) -> tuple[Layer, dict[Leaf, Tensor]] | None:
        own = self._layers.get(layer.path) if layer.scope is not None else None
        # A transformation calls a subclass first, which then calls the layer itself.
        if type(own) is not type(layer) or not self.is_watched(own):
            return None
        return own, self._arrays_of(layer)

    def _arrays_of(self, module: linen.Module) -> dict[Leaf, Tensor]:
        found = (((key[0], *module.path, *key[1:]), x) for key, x in _by_path(module.variables))
        return {self._leaves[key]: array for key, array in found if key in self._leaves}

    def _note(self, module: linen.Module, method: str, call: Any) -> Any:
        """Notes a module that is being called, and the shapes that its variables have there."""
        if module.scope is None or not self._is_of_this_model(module):
            return call
        if self._seen.get(module.path, module) is not None:
            self._seen[module.path] = module
        if isinstance(module, linen.SpectralNorm | linen.WeightNorm):
            self._seen[module.layer_instance.path] = None  # It computes with another kernel.
        for leaf, array in self._arrays_of(module).items():
            if leaf.built is None or array.ndim < len(leaf.built):
                leaf.built = array.shape
        return call

    def _is_of_this_model(self, module: linen.Module) -> bool:
        """A probe may run a second model too, such as a loss, whose layers have the same paths."""
        for (_, *path), array in _by_path({"params": module.variables.get("params", {})}):
            leaf = self._leaves.get(("params", *module.path, *path))
            if leaf is None or Counter(array.shape) - Counter(leaf.shape):
                return False
        return True

    def _trace(self, call: Callable[..., object] | None, variables: Tree) -> None:
        if call:
            call(self.build(variables))
            return
        # A layer under scan or vmap finds the whole stack in `setup`, and may refuse it.
        with suppress(errors.ScopeParamShapeError):
            self._set_up(self.build(variables))

    def _set_up(self, module: linen.Module) -> None:
        """Notes the modules that exist without a call: those of `setup`, and those in fields."""
        dir(module)  # This runs `setup`.
        self._note(module, "setup", None)
        for child in jax.tree.leaves(list(vars(module).values())):
            is_bound = isinstance(child, linen.Module) and child.scope is not None
            if is_bound and len(child.path) > len(module.path):
                self._set_up(child)

    def _assembled(self) -> Layer:
        """Returns the copy's outermost layer. Sublayers are in the order of their first calls."""
        parts: dict[Path, dict[str, Any]] = defaultdict(dict)
        for (collection, *steps, name), leaf in self._leaves.items():
            own = parts[tuple(steps)]
            own[f"{name}_{collection}" if name in own else name] = leaf
        children: dict[Path, dict[str, None]] = defaultdict(dict)
        # The variables are sorted by name, and attention's parts are matched by their order.
        for path in *self._seen, *sorted(parts, key=lambda x: _PROJECTIONS.get(x[-1:], 3)):
            for depth, name in enumerate(path):
                children[path[:depth]][name] = None

        def layer(path: Path) -> Layer:
            module, inner = self._seen.get(path), {x: layer((*path, x)) for x in children[path]}
            fields = dataclasses.fields(module) if module is not None else ()
            settings = {x.name: getattr(module, x.name) for x in fields if x.init}
            settings.pop("parent", None)
            kind = UnknownLayer if module is None else type(module)
            self._layers[path] = new_layer(kind, settings, parts[path] | inner)
            return self._layers[path]

        return layer(())

    def _is_complete(self) -> bool:
        """Whether each tensor is in a layer that has been seen, and is no stack."""
        for item in self.models.walk(self.model):
            layer = item.owner.layer
            is_users = type(layer) is not UnknownLayer and not LINEN.rows_of(layer)
            if not (item.kind or item.parts or is_users):
                return False
        return True


def _with_leaves(collection: Tree, name: str) -> Tree:
    """Puts a `Leaf` for each array. An abstract one gets the sharding that its box names."""

    def leaf(value: Any) -> Any:
        if isinstance(value, linen.Partitioned) and isinstance(value.value, jax.ShapeDtypeStruct):
            mesh = value.mesh or jax.sharding.get_mesh()
            is_placed = isinstance(getattr(value.value.sharding, "mesh", None), jax.sharding.Mesh)
            names = set(jax.tree.leaves(value.names))
            if not (is_placed or mesh.empty) and names <= set(mesh.axis_names):
                value = value.replace(value=value.value.update(sharding=value.get_sharding(mesh)))
        return jax.tree.map(lambda x: Leaf(x, is_buffer=name != "params"), value)

    return jax.tree.map(leaf, collection, is_leaf=lambda x: isinstance(x, linen.Partitioned))


def _by_path(variables: Tree) -> Iterator[tuple[Path, Any]]:
    """Yields each learnt array after its collection and its path, in which a box has no part."""
    for path, value in jax.tree.leaves_with_path(variables):
        steps = path[:-1] if path[-1] == GetAttrKey("value") else path
        if steps[0].key not in TRANSIENT:
            yield tuple(keystr((step,), simple=True) for step in steps), value
