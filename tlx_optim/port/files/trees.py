"""Finds the model's weights in a tree that a JAX program saved.

Other tools' files have one flat dict of weights, which `wrappers.py` finds. A tree's layers are
dicts too, so here the names must tell where the training state ends and the model begins.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from tlx_optim.common.text import listed
from tlx_optim.layers.tables.linen import TRANSIENT
from tlx_optim.port.files.keys import renamed
from tlx_optim.port.files.stored import Array, Refusal
from tlx_optim.port.files.wrappers import MOST_ENTRIES, left_behind, several_sets

KeyPath = tuple[str, ...]
Leaves = dict[KeyPath, object]

_OPTIMIZER = re.compile(r"(^|_)(opt|optim|optimi[sz]ers?)($|_)", re.I)
#: Linen names a layer after its class, unless the user gives a name.
_AUTOMATIC_NAME = re.compile(r"([A-Z]\w*)_\d+")
_MOST_LEVELS = 200


def weights_of(
    tree: object, convert: Callable[[Any], object]
) -> tuple[dict[str, Array], list[str]]:
    """Returns the weights by their dotted names, and a warning if that leaves something behind.

    `convert` turns each leaf that is an array into an `Array`. An array's `address` is its whole
    path in the tree.
    """
    leaves: Leaves = {}
    for path, leaf in _leaves(tree, ()):
        if len(leaves) == MOST_ENTRIES or path in leaves:
            raise Refusal(f"it has a key twice, or more than the limit of {MOST_ENTRIES:,} entries")
        leaves[path] = convert(leaf)
    arrays = {
        path: leaf
        for path, leaf in leaves.items()
        if isinstance(leaf, Array) and not _is_random_state(path, leaves)
    }
    names = _names(arrays, list(leaves))
    if not names:
        found = list(dict.fromkeys(path[0] for path in leaves if path))
        raise Refusal(f"it holds no weights of a model, only {listed(found) or 'an empty tree'}")
    weights = {}
    for path in names:
        layer = _AUTOMATIC_NAME.fullmatch(("", *path)[-2])
        address = ".".join(path)
        weights[str(path)] = replace(arrays[path], address=address, layer_class=layer and layer[1])
    used = {path[:end] for path in names for end in range(len(path) + 1)}
    left = [_first_outside(path, used) for path in leaves if path not in names]
    warnings = [left_behind(list(dict.fromkeys(left)))] if left else []
    return renamed(weights, [".".join(name) for name in names.values()]), warnings


def _leaves(node: Any, path: KeyPath) -> Iterator[tuple[KeyPath, object]]:
    if len(path) > _MOST_LEVELS:
        raise Refusal(f"it is nested past the limit of {_MOST_LEVELS} levels")
    if isinstance(node, list | tuple):
        node = dict(enumerate(node))
    if not isinstance(node, Mapping):
        yield from [] if node is None else [(path, node)]
        return
    for key, child in node.items():
        # NNX's variables and Linen's boxes hold their array as "value".
        is_box = path and len(node) == 1 and key in ("value", "raw_value")
        is_array = is_box and not isinstance(child, Mapping | list | tuple)
        yield from _leaves(child, path if is_array else (*path, str(key)))


def _is_random_state(path: KeyPath, leaves: Leaves) -> bool:
    """Returns whether a leaf is the key or the count of one of NNX's random streams."""
    pair = [leaves.get((*path[:-1], name)) for name in ("key", "count")]
    is_stream = all(isinstance(x, Array) and x.dtype == "uint32" for x in pair)
    return is_stream and path[-1] in ("key", "count")


def _names(arrays: Mapping[KeyPath, Array], every: list[KeyPath]) -> dict[KeyPath, KeyPath]:
    """Returns the name in the model of each array that is a weight or a buffer."""
    roots = {path[: path.index("params")] for path in arrays if "params" in path[:-1]}
    roots = {root for root in roots if not any(map(_OPTIMIZER.search, root))}
    if roots:
        return _of_collections(arrays, min(sorted(roots), key=len))
    root: KeyPath = ()
    while True:
        depth = len(root)
        here = [path for path in arrays if path[:depth] == root]
        state = {x[depth] for x in every if x[:depth] == root and _is_state(x, depth, arrays)}
        kept = [path for path in here if path[depth] not in state]
        parts = {path[depth] for path in kept if arrays[path].shape or len(path) > depth + 1}
        is_model_inside = len(parts) == 1 and any(len(path) > depth + 2 for path in kept)
        # Orbax calls the only item of a save "default" or "state".
        if not (is_model_inside and (state or parts <= {"default", "state"})):
            return {path: path[depth:] for path in kept}
        root = (*root, *parts)


def _is_state(path: KeyPath, depth: int, arrays: Mapping[KeyPath, Array]) -> bool:
    """Returns whether a leaf shows that its key at `depth` is the optimizer's, a step or a note."""
    is_loose = len(path) == depth + 1
    is_count = is_loose and (path not in arrays or not _is_float(arrays[path]))
    return is_count or bool(_OPTIMIZER.search(path[depth]))


def _of_collections(arrays: Mapping[KeyPath, Array], root: KeyPath) -> dict[KeyPath, KeyPath]:
    """Joins Linen's "params" at `root` with the same layers' other collections."""
    depth, sets = len(root), ["/".join((*root, "params"))]
    groups: dict[KeyPath, dict[KeyPath, KeyPath]] = {}
    for path in arrays:
        start = depth + 1
        # A train state may hold all the collections under one key.
        while path[start:-1] and path[start] in ("params", "batch_stats", *TRANSIENT):
            start += 1
        group = path[:start] if path[:depth] == root else path[:1]
        if not any(_OPTIMIZER.search(key) or key in TRANSIENT for key in group):
            groups.setdefault(group, {})[path] = path[start:]
    is_own = [group for group in groups if set(group[depth:]) == {"params"}][:1]
    names = groups.pop(is_own[0]) if is_own else {}
    taken = set(names.values())
    layers = {name[0] for name in taken}
    for group, members in groups.items():
        own = [name for name in members.values() if name]
        has_kernels = any(path[-1] == "kernel" or "params" in path[:-1] for path in members)
        is_beside = group[:depth] == root
        if is_beside and "batch_stats" in group[depth:] and taken.isdisjoint(own):
            names |= members
        elif has_kernels or (is_beside and not taken.isdisjoint(own)):
            sets.append("/".join(group))
        elif is_beside and own and all(name[0] in layers for name in own):
            names |= members
    if len(sets) > 1:
        raise several_sets(sets)
    return names


def _is_float(array: Array) -> bool:
    return "float" in array.dtype or "complex" in array.dtype


def _first_outside(path: KeyPath, used: set[KeyPath]) -> str:
    """Returns the outermost part of the tree that holds this leaf, and nothing that was read."""
    return "/".join(next((path[:i] for i in range(len(path)) if path[:i] not in used), path))
