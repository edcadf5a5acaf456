"""The working copy of a model of Linen or Equinox, which is a tree of arrays that never change.

Each layer of the copy is an object of the real layer's class that is never called. It has that
layer's settings, and a `Leaf` for each array. A probe gets a real model that is built from them.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from copy import copy
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp

from tlx_optim.backends.jax import private
from tlx_optim.backends.jax.layer_models import LayerModels
from tlx_optim.backends.jax.stacks import Axes, Built, stack_axes
from tlx_optim.backends.jax.variables import Variable
from tlx_optim.common.aliases import Param, Tensor, Tree
from tlx_optim.interface.models import After, Before, CallWrapper, WorkingCopy, replaced
from tlx_optim.layers.layer_settings import Layer

#: The attributes in which a layer of the copy has its leaves and sublayers, and its watchers.
_PARTS, _WATCH = "_tlx_optim_parts", "_tlx_optim_watch"
#: The attribute in which the outermost layer has its `empty_constants`.
_EMPTY = "_tlx_optim_empty"
#: Takes a real layer, the name of a method that is being called, and that method with its layer
#: bound. Returns what to call in its place.
Interceptor = Callable[[Layer, str, Callable[..., Tensor]], Callable[..., Tensor]]


class Leaf(Variable):
    """One array of the model.

    A probe gives each layer its weights as it is called, but the running model may have copied its
    layers any number of times. All copies hold the object `shown`, so a write goes into that too.
    """

    shown: Tensor = None

    def __init__(self, array: Tensor, *, is_buffer: bool = False) -> None:
        super().__init__(array)
        self.is_buffer, self._is_weak = is_buffer, getattr(array, "weak_type", False)
        #: Its shape outside any stack, if its layer tells.
        self.built: Built | None = None

    def typed(self, array: Tensor) -> Tensor:
        """Returns `array`, weakly typed if the user's was. Equinox's `State` insists on that."""
        if not isinstance(array, jax.Array) or array.weak_type == self._is_weak:
            return array
        if self._is_weak:  # Only a number of Python makes such an array.
            return jnp.full(array.shape, array.dtype.type(0).item()).at[...].set(array)
        return array.astype(array.dtype)

    def set(self, array: Tensor) -> None:
        array = self.typed(array)
        self._array, self.shape, self.dtype = array, array.shape, array.dtype
        if self.shown is not None:
            private.overwrite(self.shown, array)

    get_raw_value, set_raw_value = Variable.get, set


class UnknownLayer:
    """The class of a layer whose own class is not known, or does not say what it computes."""


def new_layer(kind: type, settings: Mapping[str, Any], parts: Mapping[str, Leaf | Layer]) -> Layer:
    """Returns a layer of a working copy. A table finds its parts among its attributes too."""
    layer: Layer = object.__new__(kind)
    layer.__dict__.update({**parts, **settings, _PARTS: dict(parts)})
    return layer


def parts_of(layer: Layer) -> dict[str, Leaf | Layer]:
    return getattr(layer, "__dict__", {}).get(_PARTS, {})


def _with_leaves(layer: Layer, change: Callable[[Leaf], Leaf]) -> Layer:
    """Returns a copy of a layer in which `change` has replaced each leaf."""
    old = parts_of(layer)
    new = {k: change(x) if isinstance(x, Leaf) else _with_leaves(x, change) for k, x in old.items()}
    settings = {k: x for k, x in vars(layer).items() if k not in old or old[k] is not x}
    return new_layer(type(layer), settings, new)


@dataclass(eq=False, repr=False)
class _Watchers:
    before: Before
    after: After
    #: The members of stacks that the call which began last has, by the stack.
    members: dict[Leaf, Leaf] = field(default_factory=dict)


class CopiedModels(LayerModels):
    """Reads working copies. A subclass makes them, and shows the calls of its real layers."""

    variable_type = Leaf
    how_to_fill = "Put arrays in their places first. No file holds a random key or a cache."

    def intercepting(
        self, layers: Sequence[Layer], interceptor: Interceptor
    ) -> AbstractContextManager[object]:
        """Returns a context in which `interceptor` sees the calls of real layers like these."""
        return super().wrapping_calls(layers, lambda x: interceptor(x.args[0], "__call__", x))  # type: ignore[attr-defined]

    def children(self, layer: Layer) -> Iterator[tuple[str, Layer]]:
        return ((name, x) for name, x in parts_of(layer).items() if not isinstance(x, Leaf))

    def tensors(self, layer: Layer) -> Iterator[tuple[str, Param, bool]]:
        return ((k, x, x.is_buffer) for k, x in parts_of(layer).items() if isinstance(x, Leaf))

    def is_model(self, value: object) -> bool:
        return isinstance(value, self.model_type | UnknownLayer)

    def clone(self, model: Layer) -> Layer:
        copies: dict[Leaf, Leaf] = {}
        return _with_leaves(model, lambda leaf: copies.setdefault(leaf, copy(leaf)))

    def shape_as_built(self, layer: Layer, attribute: str) -> Built | None:
        return getattr(parts_of(layer).get(attribute), "built", None)

    def why_unfillable(self, tensor: Tensor) -> str | None:
        return None

    def allocate(self, tensor: Tensor) -> None:
        """A write puts an array in the place of its shape, so nothing needs to be made ready."""

    def empty_constants(self, model: Layer) -> list[str]:
        return vars(model)[_EMPTY]

    def as_param(self, tensor: Param) -> Param:
        # A step that wrote into the copy would leave the user's model as it is.
        return jax.ShapeDtypeStruct(tensor.shape, tensor.dtype)

    def wrapping_calls(self, layers: Sequence[Layer], wrap: CallWrapper) -> Any:
        def widening(layer: Layer, _: str, call: Callable[..., Tensor]) -> Callable[..., Tensor]:
            def widened(*args: object, **kwargs: object) -> Tensor:
                with ExitStack() as stack:
                    for name, value in list(vars(layer).items()):
                        if (wide := self.widened(name, value)) is not value:
                            stack.enter_context(replaced(layer, name, wide))
                    return call(*args, **kwargs)

            return wrap(widened)

        return self.intercepting(layers, widening)

    @contextmanager
    def watching(self, layer: Layer, before: Before, after: After) -> Iterator[None]:
        with replaced(layer, _WATCH, _Watchers(before, after)):
            yield

    def being_called(self, layer: Layer) -> Layer:
        members = vars(layer)[_WATCH].members
        return _with_leaves(layer, lambda leaf: members.get(leaf, leaf))


class TreeCopy(WorkingCopy):
    """A subclass sets `models` and `tree`, and then calls `keep`."""

    models: CopiedModels
    #: The user's tree, with a `Leaf` for each array that a file holds.
    tree: Tree

    def keep(self, model: Layer) -> None:
        """Takes the outermost layer, and notes in it the other arrays that have no values."""
        self.model, others = model, jax.tree.leaves_with_path(self.tree)
        model.__dict__[_EMPTY] = [
            jax.tree_util.keystr(path, simple=True, separator=".")
            for path, value in others
            if isinstance(value, jax.ShapeDtypeStruct)
        ]

    def build(self, arrays: Tree, *, for_probe: bool) -> object:
        """Returns the user's kind of model, from `tree` with an array for each `Leaf`."""
        raise NotImplementedError

    def find(self, layer: Layer) -> tuple[Layer, Mapping[Leaf, Tensor]] | None:
        """Returns the copy's layer for a real one, and the array that this has for each leaf."""
        raise NotImplementedError

    def result(self) -> object:
        arrays = jax.tree.map(lambda x: x.get() if isinstance(x, Leaf) else x, self.tree)
        return self.build(arrays, for_probe=False)

    def run(self, probe: Callable[..., object]) -> object:
        layers = list(self.models.layers(self.model).values())
        if not any(map(self.is_watched, layers)):
            return probe(self.result())
        with ExitStack() as stack:
            for leaf in self.leaves:
                leaf.shown = private.alias(jnp.asarray(leaf.get()))  # The user's is never written.
                stack.callback(delattr, leaf, "shown")
            arrays = jax.tree.map(lambda x: x.shown if isinstance(x, Leaf) else x, self.tree)
            model = self.build(arrays, for_probe=True)
            stack.enter_context(self.models.intercepting(layers, partial(self._watched, set())))
            return probe(model)

    @cached_property
    def leaves(self) -> list[Leaf]:
        return [x for x in jax.tree.leaves(self.tree) if isinstance(x, Leaf)]

    @cached_property
    def stacks(self) -> dict[Leaf, Axes]:
        """The axes along which each stack holds its members."""
        models, described = self.models, self.models.walk(self.model)
        axes = stack_axes(described, models.layers(self.model), models.shape_as_built)
        return {item.tensor: axes[item.name] for item in described if item.name in axes}

    def is_watched(self, layer: Layer) -> bool:
        return _WATCH in vars(layer)

    def _watched(
        self, running: set[int], layer: Layer, method: str, call: Callable[..., Tensor]
    ) -> Callable[..., Tensor]:
        """`running` has the layers that are in a call, which may go on in that of their base."""
        if method != "__call__" or id(layer) in running or not private.is_eager_but_for_vmap():
            return call
        own, arrays = self.find(layer) or (self.model, None)
        if arrays is None or not self.is_watched(own):
            return call
        others = {leaf: x for leaf, x in arrays.items() if x is not leaf.shown}
        members = {leaf: x for leaf, x in others.items() if self._is_member(leaf, x)}
        # No write would reach a weight that the model has computed, or that is under vmap.
        if not all(leaf in members or leaf.is_buffer for leaf in others):
            return call
        watch = vars(own)[_WATCH]

        def watched(*args: Tensor, **kwargs: Tensor) -> Tensor:
            with ExitStack() as undo:
                with jax.core.eval_context():
                    watch.members = {leaf: _member(x, undo) for leaf, x in members.items()}
                    inputs = self.models.inputs(layer, args, kwargs)
                    watch.before(jax.tree.map(private.whole_batch, inputs))
                running.add(id(layer))
                undo.callback(running.remove, id(layer))
                self.models.update_copy(layer, own)
                returned = call(*args, **kwargs)
            with jax.core.eval_context():
                output = self.models.watched_output(layer, returned)
                watch.after(jax.tree.map(private.whole_batch, output))
            return returned

        return watched

    def _is_member(self, leaf: Leaf, array: Tensor) -> bool:
        has_values = isinstance(array, jax.Array) and not isinstance(array, jax.core.Tracer)
        return has_values and leaf in self.stacks and array.ndim < len(leaf.shape)


def _member(array: Tensor, undo: ExitStack) -> Leaf:
    """Returns the leaf of an array that a scan has cut out of a stack.

    It may be another model's array with the same values, so `undo` puts those back.
    """
    leaf = Leaf(private.alias(array))
    leaf.shown = array
    undo.callback(private.overwrite, array, leaf.get())
    return leaf
