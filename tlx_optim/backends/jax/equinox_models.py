"""A module of Equinox as a model: alone, beside its `State`, or in a container of several."""

from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import keystr

from tlx_optim.backends.jax.stacks import Built
from tlx_optim.backends.jax.trees import KeyPath
from tlx_optim.backends.jax.working_copies import (
    CopiedModels,
    Leaf,
    TreeCopy,
    UnknownLayer,
    new_layer,
    parts_of,
)
from tlx_optim.common.aliases import Tensor, Tree
from tlx_optim.interface.models import check_takes_the_model
from tlx_optim.layers.description import ModelTensor
from tlx_optim.layers.layer_settings import Layer
from tlx_optim.layers.roles import dotted
from tlx_optim.layers.tables.equinox import EQUINOX
from tlx_optim.layers.view import View

#: After so many batches, a batch norm holds its statistics as they are.
_MANY_BATCHES = 2**30


class EquinoxModels(CopiedModels):
    table = EQUINOX
    library = "equinox"
    model_type = eqx.Module
    chain_type = eqx.nn.Sequential

    def working_copy(
        self, model: Any, probe: Callable[..., object] | None, *, with_values: bool
    ) -> "_EquinoxCopy | None":
        outermost = jax.tree.leaves(model, _is_module_or_state)
        if not (self.is_model(model) or jax.tree.leaves([*filter(_is_module_or_state, outermost)])):
            return None  # Its modules hold nothing, so it is a plain tree, and can be written.
        if probe is not None:
            check_takes_the_model(probe)
        # Whoever has filtered a model down to its arrays has chosen which of them count.
        is_filtered = all(map(_is_kept, jax.tree.leaves(model)))
        return _EquinoxCopy(self, model, needs_state=with_values and not is_filtered)

    def is_chain(self, layer: Layer) -> bool:
        return super().is_chain(layer) or type(layer) is eqx.nn.MLP

    def views(self, model: Layer, described: Sequence[ModelTensor]) -> dict[str, View]:
        """`eqx.filter` hides the ties of `Shared`. An embedding with no table shows one."""
        tables = {
            (layer.num_embeddings, layer.embedding_size)
            for layer in self.layers(model).values()
            if isinstance(layer, eqx.nn.Embedding) and not parts_of(layer)
        }
        return {
            name: view._replace(is_matrix=None) if view.is_matrix and view.shape in tables else view
            for name, view in super().views(model, described).items()
        }


class _Statistics:
    """A batch norm's part of the state, as the `mean`, `var` and `batches` that others keep.

    In the mode "batch", the state has a count, and holds the statistics times
    1 - momentum ** count. In the mode "ema" it has a flag for the first batch, which replaces the
    statistics. Later batches move them as in other frameworks, which is as after very many.
    """

    def __init__(self, layer: eqx.nn.BatchNorm, state: eqx.nn.State) -> None:
        self._momentum, self._is_scaled = layer.momentum, layer.mode == "batch"
        mean, var = state.get(layer.batch_state_index or layer.ema_state_index)
        self._progress = state.get(layer.batch_counter or layer.ema_first_time_index)
        self._given = {leaf: leaf.get() for leaf in (mean, var, self._progress)}
        count = self._progress.get()
        if isinstance(count, jax.ShapeDtypeStruct):
            count = jnp.zeros(count.shape, int)
        elif self._is_scaled:
            for leaf in mean, var:
                leaf.set(leaf.get() / self._scale(count, leaf))
        else:
            count = jnp.where(count, 0, _MANY_BATCHES)
        self.parts = {"mean": mean, "var": var, "batches": Leaf(count, is_buffer=True)}
        self._unwritten = [leaf.get() for leaf in self.parts.values()]

    def finish_load(self, written: Container[Leaf]) -> None:
        """Statistics that came without this count go on as a plain moving average."""
        mean, var, batches = self.parts.values()
        if batches not in written and (mean in written or var in written):
            batches.set(jnp.full_like(batches.get(), _MANY_BATCHES))

    def held(self, *, for_probe: bool) -> dict[Leaf, Tensor]:
        """Returns the arrays that the state must hold in place of these leaves' own."""
        mean, var, batches = self.parts.values()
        if for_probe and self._is_scaled:  # It then holds the statistics as they are written.
            return {self._progress: jnp.full_like(batches.get(), _MANY_BATCHES)}
        if all(leaf.get() is x for leaf, x in zip(self.parts.values(), self._unwritten)):
            return {self._progress: self._given[self._progress]} if for_probe else self._given
        count = batches.get()
        if for_probe:  # It may have written statistics, and no count.
            return {self._progress: (count == 0) & (var.get() == 0).all(-1)}
        if not self._is_scaled:
            return {self._progress: count == 0}
        return {self._progress: count} | {x: x.get() * self._scale(count, x) for x in (mean, var)}

    def _scale(self, count: Tensor, like: Leaf) -> Tensor:
        return jnp.where(count == 0, 1, 1 - self._momentum**count).astype(like.dtype)[..., None]


class _EquinoxCopy(TreeCopy):
    def __init__(self, models: EquinoxModels, model: Tree, *, needs_state: bool) -> None:
        self.models, self._needs_state = models, needs_state
        self.tree = jax.tree.map(_leaf, model)
        has_state = type(model) is tuple and isinstance(model[-1], eqx.nn.State) and len(model) == 2
        outermost = self.tree[0] if has_state else self.tree
        self._state: Any = self.tree[1] if has_state else None
        self._names = {
            leaf: _name(path)
            for path, leaf in jax.tree.leaves_with_path(outermost)
            if isinstance(leaf, Leaf)
        }
        for leaf in _leaves_of(self._state):
            leaf.is_buffer = True
        self._statistics: list[_Statistics] = []
        #: The layers, by their class and their leaves.
        self._layers: dict[tuple[type, tuple[Leaf, ...]], Layer] = {}
        #: Each array that the running model is known to have, and its leaf, by the array's id.
        self._origins: dict[int, tuple[Tensor, Leaf]] = {}
        self.keep(self._layer(outermost, ""))

    def build(self, arrays: Tree, *, for_probe: bool) -> object:
        if for_probe:
            self._origins = {id(leaf.shown): (leaf.shown, leaf) for leaf in self.leaves}
        held = {
            leaf: leaf.typed(array)
            for each in self._statistics
            for leaf, array in each.held(for_probe=for_probe).items()
        }
        if not held:
            return arrays
        return arrays[0], jax.tree.map(held.get, self._state, arrays[1])

    def finish_load(self, written: Sequence[Leaf]) -> None:
        leaves = set(written)
        for each in self._statistics:
            each.finish_load(leaves)

    def find(self, layer: Layer) -> tuple[Layer, dict[Leaf, Tensor]] | None:
        arrays = [x for x in jax.tree.leaves(layer) if _is_kept(x)]
        known = [self._origins[id(x)] for x in arrays if id(x) in self._origins]
        leaves = tuple(leaf for _, leaf in known)
        if leaves and (type(layer), leaves) in self._layers:
            return self._layers[type(layer), leaves], {leaf: array for array, leaf in known}
        # A scan has cut these out. Its sublayers, even two norms with equal values, are then known.
        stacks = [x for x in self._stacked[type(layer)] if self._could_be(x, arrays)]
        if len(stacks) > 1:
            stacks = [x for x in stacks if all(map(self._holds, x, arrays))]
        if len(stacks) != 1:
            return None
        self._origins |= {id(array): (array, leaf) for array, leaf in zip(arrays, stacks[0])}
        return self._layers[type(layer), stacks[0]], dict(zip(stacks[0], arrays))

    @cached_property
    def _stacked(self) -> dict[type, list[tuple[Leaf, ...]]]:
        """The leaves of each layer that has a stack, by its class."""
        found = defaultdict(list)
        for kind, leaves in self._layers:
            if any(leaf in self.stacks for leaf in leaves):
                found[kind].append(leaves)
        return found

    def _cut_axes(self, leaf: Leaf, array: Tensor) -> Sequence[int]:
        return self.stacks.get(leaf, ())[: len(leaf.shape) - array.ndim]

    def _could_be(self, leaves: Sequence[Leaf], arrays: Sequence[Tensor]) -> bool:
        return len(leaves) == len(arrays) and all(
            not isinstance(array, jax.core.Tracer)
            and array.shape == tuple(np.delete(leaf.shape, list(self._cut_axes(leaf, array))))
            for leaf, array in zip(leaves, arrays)
        )

    def _holds(self, leaf: Leaf, array: Tensor) -> bool:
        """Whether one of a stack's members has the values of `array`."""
        axes = self._cut_axes(leaf, array)
        members = np.moveaxis(np.asarray(leaf.get()), axes, range(len(axes)))
        values = np.asarray(array)
        return any(np.array_equal(x, values) for x in members.reshape(-1, *array.shape))

    def _layer(self, module: Tree, name: str, *, is_known: bool = True) -> Layer:
        """Returns the copy's layer for a module or a container of `tree`."""
        parts, is_module = dict(self._parts(module, name)), isinstance(module, eqx.Module)
        if isinstance(module, eqx.nn.BatchNorm) and self._state is not None:
            self._statistics.append(_Statistics(module, self._state))
            parts = {k: x for k, x in parts.items() if k in ("weight", "bias") or ".init" in k}
            parts |= self._statistics[-1].parts
        kind = type(module) if is_module and is_known else UnknownLayer
        layer = new_layer(kind, vars(module) if is_module else {}, parts)
        for attribute, shape in _shapes_as_built(module).items():
            if attribute in parts:
                parts[attribute].built = shape
        self._layers.setdefault((type(module), tuple(_leaves_of(module))), layer)
        return layer

    def _parts(self, module: Tree, name: str) -> Iterator[tuple[str, Leaf | Layer]]:
        holder = module
        if isinstance(module, eqx.nn.Shared):
            # A tie that computes, as with a transpose, leaves the layer with no weight of its own.
            with suppress(AttributeError, TypeError):
                holder = {"pytree": module()}
        # These compute with another weight than their layer has.
        is_plain = not isinstance(module, eqx.nn.SpectralNorm | eqx.nn.WeightNorm)
        is_layer = lambda x: isinstance(x, eqx.Module) and x is not holder  # noqa: E731
        found = [(_name(path), x) for path, x in jax.tree.leaves_with_path(holder, is_layer)]
        # A tied weight is named after its first layer, and an optimizer knows it by its own path.
        for own, value in sorted(found, key=lambda x: self._is_tied(x[1], dotted(name, x[0]))):
            if isinstance(value, eqx.nn.StateIndex):
                yield from self._of_state(value, own, name)
            elif isinstance(value, eqx.Module):
                yield own, self._layer(value, dotted(name, own), is_known=is_plain)
            elif isinstance(value, Leaf):
                yield own, value

    def _is_tied(self, part: Tree, name: str) -> bool:
        """Whether it has a weight that `Shared` has put there from another place."""
        return any(not f"{self._names[x]}.".startswith(f"{name}.") for x in _leaves_of(part))

    def _of_state(self, index: Any, own: str, layer: str) -> Iterator[tuple[str, Leaf]]:
        """A model that `make_with_state` has not made also holds the state's first values."""
        if self._state is None and self._needs_state:
            raise TypeError(
                f"{dotted(layer, own)!r} stands for a part of an eqx.nn.State, which would be left "
                "out. Pass the model as the pair (model, state)"
            )
        state = None if self._state is None else self._state.get(index)
        for path, leaf in jax.tree.leaves_with_path({own: state, f"{own}.init": index.init}):
            if isinstance(leaf, Leaf):
                yield _name(path), leaf


def _name(path: KeyPath) -> str:
    return keystr(path, simple=True, separator=".")


def _is_module_or_state(value: object) -> bool:
    return isinstance(value, eqx.Module | eqx.nn.State)


def _is_kept(value: object) -> bool:
    """Whether it is an array that a file can hold, and so no random key."""
    is_array = isinstance(value, jax.Array | np.ndarray | jax.ShapeDtypeStruct)
    return is_array and not jnp.issubdtype(value.dtype, jax.dtypes.prng_key)  # type: ignore[attr-defined]


def _leaf(value: Any) -> Any:
    if not _is_kept(value):
        return value
    return Leaf(value, is_buffer=not jnp.issubdtype(value.dtype, jnp.inexact))


def _leaves_of(tree: Tree) -> list[Leaf]:
    return [x for x in jax.tree.leaves(tree) if isinstance(x, Leaf)]


def _shapes_as_built(layer: Layer) -> dict[str, Built]:
    nn = eqx.nn
    if isinstance(layer, nn.Linear):
        shape = [1 if x == "scalar" else x for x in (layer.out_features, layer.in_features)]
        return {"weight": shape, "bias": shape[:1]}
    if isinstance(layer, nn.Conv | nn.ConvTranspose):
        weight = layer.out_channels, layer.in_channels // layer.groups, *layer.kernel_size
        return {"weight": weight, "bias": (weight[0], *(1 for _ in layer.kernel_size))}
    if isinstance(layer, nn.Embedding):
        return {"weight": (layer.num_embeddings, layer.embedding_size)}
    if isinstance(layer, nn.LayerNorm | nn.RMSNorm):
        return dict.fromkeys(("weight", "bias"), layer.shape)
    if isinstance(layer, nn.GroupNorm):
        return dict.fromkeys(("weight", "bias"), (layer.channels,))
    if isinstance(layer, nn.BatchNorm):
        return {"batches": ()} | dict.fromkeys(
            ("weight", "bias", "mean", "var"), (layer.input_size,)
        )
    if isinstance(layer, nn.LSTMCell | nn.GRUCell):
        return {"weight_ih": (None, layer.input_size), "weight_hh": (None, layer.hidden_size)}
    return {}
