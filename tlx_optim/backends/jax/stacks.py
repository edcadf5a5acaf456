"""Find the stacks of a model: the layers that a `vmap` or a `scan` has made as one."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import combinations

from tlx_optim.layers.description import ModelTensor
from tlx_optim.layers.layer_settings import Layer

Axes = tuple[int, ...]
#: The shape of one member, with None for a size that its layer does not record.
Built = Sequence[int | None]


def stack_axes(
    tensors: Sequence[ModelTensor],
    layers: dict[str, Layer],
    shape_as_built: Callable[[Layer, str], Built | None],
) -> dict[str, Axes]:
    """Returns the axes along which each stack holds its members, by the tensor's name.

    A known layer has more axes than it was built with. A tensor of the user's own is a stack if
    all the weights around it are stacked alike, and it is too.
    """
    possible: dict[str, list[Axes]] = {}
    for item in tensors:
        holder, _, attribute = item.name.rpartition(".")
        member = shape_as_built(layers.get(holder), attribute)
        if member is not None:
            possible[item.name] = _further_axes(item.tensor.shape, member)
    known = _settled(possible)
    if not any(known.values()):
        return {}
    within: dict[str, list[ModelTensor]] = defaultdict(list)
    for item in tensors:
        # The members may share a buffer of the user's own, which then says nothing of the weights.
        if item.name in known or not item.is_buffer:
            for layer in _layers_around(item.name):
                within[layer].append(item)
    shared = {
        layer: _shared_axes(items, known)
        for layer, items in within.items()
        if any(item.name in known for item in items)
    }
    found = {}
    for item in tensors:
        layer = next(layer for layer in _layers_around(item.name) if layer in shared)
        found[item.name] = _alike_along(shared[layer], [item, within[layer][0]])
    return {name: axes for name, axes in (found | known).items() if axes}


def _further_axes(shape: Axes, member: Built) -> list[Axes]:
    """Returns each set of axes without which `shape` is `member`. They may lie anywhere."""
    found = []
    for axes in combinations(range(len(shape)), max(len(shape) - len(member), 0)):
        rest = [size for axis, size in enumerate(shape) if axis not in axes]
        if all(built in (None, size) for built, size in zip(member, rest)):
            found.append(axes)
    return found or [()]


def _settled(possible: dict[str, list[Axes]]) -> dict[str, Axes]:
    """Where equal sizes leave a choice, the nearest tensor that leaves none decides."""
    certain: dict[str, set[Axes]] = defaultdict(set)
    for name, options in possible.items():
        for layer in _layers_around(name) if len(options) == 1 else ():
            certain[layer].update(options)

    def choice(name: str, options: list[Axes]) -> Axes:
        seen = (x for layer in _layers_around(name) for x in options if x in certain[layer])
        return next(seen, options[0])

    return {name: choice(name, options) for name, options in possible.items()}


def _layers_around(name: str) -> Iterator[str]:
    """Yields the layers from the tensor's own layer out to the model, whose name is empty."""
    while name:
        name = name.rpartition(".")[0]
        yield name


def _shared_axes(items: Sequence[ModelTensor], known: dict[str, Axes]) -> Axes:
    """Returns the stack's axes that all these tensors have, with the same sizes."""
    axes = min((known[item.name] for item in items if item.name in known), key=len)
    return _alike_along(axes, items)


def _alike_along(axes: Axes, items: Sequence[ModelTensor]) -> Axes:
    """Returns as many of the first of `axes` as have one size in all these tensors."""
    while axes:
        shapes = [item.tensor.shape for item in items]
        has_axes = all(len(shape) > axes[-1] for shape in shapes)
        if has_axes and len({tuple(shape[axis] for axis in axes) for shape in shapes}) == 1:
            break
        axes = axes[:-1]
    return axes
