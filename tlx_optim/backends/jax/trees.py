"""The leaves of a tree of weights, by their dotted paths."""

import sys
from collections import Counter
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np
from jax.tree_util import GetAttrKey, keystr

from tlx_optim.backends.jax import private
from tlx_optim.backends.jax.variables import Place, is_transient, is_variable
from tlx_optim.common.aliases import Param
from tlx_optim.interface.models import Models, WorkingCopy
from tlx_optim.interface.registry import models_of
from tlx_optim.layers.description import ModelTensor, fitted
from tlx_optim.layers.layout import Sizes
from tlx_optim.layers.roles import INPUTS_FIRST, QKV, WEIGHT, Role, dotted
from tlx_optim.layers.tables.flax import ATTENTION
from tlx_optim.layers.tables.keras import KERNEL
from tlx_optim.layers.view import View
from tlx_optim.layers.viewing import ModelFacts, views_of

#: Nested containers of arrays, and the keys that lead to one of their leaves.
Tree: TypeAlias = Any
KeyPath: TypeAlias = tuple[Any, ...]
#: Flax's names for what it holds with the outputs last, and for a table.
_FLAX_NAMES = ("kernel", "embedding")
_IN_A_BOX = GetAttrKey("value")


class Leaves(NamedTuple):
    """A tree's leaves, with their paths. A variable counts as one leaf."""

    paths: list[KeyPath]
    names: tuple[str, ...]
    values: list[Param]
    structure: Any

    @classmethod
    def of(cls, tree: Tree, *, with_gaps: bool = False) -> "Leaves":
        """With `with_gaps`, a None counts as a leaf too."""
        is_leaf = (lambda x: x is None or is_variable(x)) if with_gaps else is_variable
        found, structure = jax.tree.flatten_with_path(tree, is_leaf)
        paths = [path for path, _ in found]
        names = tuple(keystr(path, simple=True, separator=".") for path in paths)
        if len(set(names)) < len(names):
            raise ValueError(f"two leaves have the path {Counter(names).most_common()[0][0]!r}")
        return cls(paths, names, [leaf for _, leaf in found], structure)

    def unboxed_names(self) -> list[str]:
        """Returns the names, less the step into a box, such as Linen's `Partitioned`."""
        return [
            name.removesuffix(".value") if path[-1:] == (_IN_A_BOX,) else name
            for path, name in zip(self.paths, self.names)
        ]

    def by_name(self) -> dict[str, Param]:
        return dict(zip(self.names, self.values))


class JaxModels(Models):
    """Reads plain trees. Flax's models and Keras's each have a class of their own."""

    marks_frozen = False

    def leaves(self, tree: Tree, *, with_values: bool) -> list[tuple[str, Param]] | None:
        if not _needs_flattening(tree) or models_of(self.backend, tree).is_model(tree):
            return None
        found = Leaves.of(tree)
        arrays = (self.backend.is_tensor(x) or isinstance(x, np.ndarray) for x in found.values)
        if found.paths == [()] or not all(arrays):
            return None

        def weight(path: KeyPath, leaf: Param) -> Param:
            if is_variable(leaf):
                return leaf
            if with_values:
                return Place(leaf, *_holder(tree, path))
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype)

        return [
            (name, weight(path, leaf))
            for path, name, leaf in zip(found.paths, found.names, found.values)
            if not is_transient(leaf)
        ]

    def working_copy(
        self, model: Tree, probe: Callable[..., object] | None, *, with_values: bool
    ) -> WorkingCopy | None:
        """A tree that has a module of Equinox anywhere is a model of that library."""
        if "equinox" not in sys.modules or self.is_model(model) or not _needs_flattening(model):
            return None
        for module in filter(_is_of_equinox, jax.tree.leaves(model, _is_of_equinox)):
            models = models_of(self.backend, module)
            return models.working_copy(model, probe, with_values=with_values)
        return None

    def needs_view(self, param: Param, name: str | None) -> bool:
        return (name or "").endswith(_FLAX_NAMES)

    @contextmanager
    def probing(self) -> Iterator[None]:
        # By default a GPU or a TPU rounds the factors of a float32 product.
        with (
            jax.disable_jit(),
            jax.default_matmul_precision("highest"),
            private.remat_without_tracing(),
        ):
            yield


def known_as(name: str, known: Container[str | None]) -> str:
    """Returns a leaf's name in `known`, if it has one there, and else its own.

    A model of Linen has neither the collection nor the box in its weights' names.
    """
    inner = name.removeprefix("params.")
    names = name, inner, name.removesuffix(".value"), inner.removesuffix(".value")
    return next((x for x in names if x in known), name)


def views_in_tree(
    shapes: Mapping[str, Sizes], stacked: Mapping[str, int | None]
) -> dict[str, View]:
    """Returns the view of each leaf of a tree that has Flax's names, and else nothing.

    `stacked` has the number of stack axes that each leaf's group gives it, or None.
    """
    if not any(name.endswith(_FLAX_NAMES) for name in shapes):
        return {}
    members = {name: shape[stacked[name] or 0 :] for name, shape in shapes.items()}
    items = [_described(name, members, stacked[name] is not None) for name in shapes]
    facts = ModelFacts({x.layer: None for x in items}, has_inputs_first=True)
    views = views_of(items, members, facts)
    for name, count in stacked.items():
        if count:
            views[name] = views[name].within_stack(shapes[name], range(count))
    return views


def looks_stacked(name: str, shapes: Mapping[str, Sizes]) -> bool:
    """Whether a leaf has more axes than one layer of Flax's would give it, as under `scan`."""
    layer, _, own = name.rpartition(".")
    shape, bias = shapes[name], shapes.get(dotted(layer, "bias"), ())
    if own == "kernel" and layer.rpartition(".")[2] in QKV:
        return len(shape) > 3
    if own == "kernel":
        return 1 < len(bias) < len(shape) and bias == (*shape[: len(bias) - 1], shape[-1])
    return own == "scale" and len(shape) > 1


def _described(name: str, shapes: Mapping[str, Sizes], is_one_weight: bool) -> ModelTensor:
    layer, _, own = name.rpartition(".")
    label, shape = layer.rpartition(".")[2].lower(), shapes[name]
    bias = shapes.get(dotted(layer, "bias"))
    # A stack of matrices has a stack of biases, where a convolution has a vector.
    is_conv = "conv" in label and len(shape) == 4 if bias is None else len(bias) == 1
    is_output = f"{layer.removesuffix('out')}query.kernel" in shapes
    kind, role = None, Role(own)
    if own == "embedding":
        kind, role = "embedding", WEIGHT
    elif own == "kernel" and len(shape) == 2:
        kind, role = "dense", INPUTS_FIRST
    elif own == "kernel" and len(shape) == 3 and (label in QKV or is_output):
        kind, role = "dense", ATTENTION["query.kernel" if label in QKV else "out.kernel"]
    elif own == "kernel" and len(shape) > 2 and (is_one_weight or is_conv):
        kind, role = "conv", KERNEL
    (role,) = fitted([role], shape)
    return ModelTensor(name, None, False, layer, "", kind, role, paths=[name])


def _needs_flattening(value: object) -> bool:
    """JAX warns if it is given an iterator, such as a generator of torch's weights."""
    return jax.tree_util.is_tree_node(type(value)) and not _is_plain(value)


def _is_of_equinox(value: object) -> bool:
    return isinstance(value, sys.modules["equinox"].Module)


def _is_plain(tree: Tree) -> bool:
    """Whether it is a list or a dict of variables, as on any backend, and so keeps its order."""
    if type(tree) not in (list, tuple, dict):
        return False
    return all(map(is_variable, tree.values() if isinstance(tree, Mapping) else tree))


def _holder(tree: Tree, path: KeyPath) -> tuple[Tree, object]:
    """Returns the container of the leaf at `path`, or of its box, and the key there."""
    container, key = None, None
    for step in path:
        if hasattr(tree, "replace_boxed"):
            break
        container = tree
        if isinstance(step, GetAttrKey):
            key, tree = step.name, getattr(tree, step.name)
        else:
            key = step.idx if hasattr(step, "idx") else step.key
            tree = tree[key]
    return container, key
