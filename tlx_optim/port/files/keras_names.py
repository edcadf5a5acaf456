"""Names for the variables in a Keras file, which only numbers them.

A layer's group is called after its attribute or, within a list, after its class ("dense_1").
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Set
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

from tlx_optim.layers.roles import dotted
from tlx_optim.layers.tables.keras import KERAS
from tlx_optim.port.files.stored import Array, Refusal

#: The names of the groups that lead to a layer in the file.
Place = tuple[str, ...]
#: The JSON that describes the model in a .keras file, or some of it. None for a .weights.h5.
Config: TypeAlias = Any


class LayerGroup(NamedTuple):
    """One layer's group in the file."""

    name: str  # the layer's own, which Keras writes from 3.6 on
    arrays: dict[str, Array]
    #: Grows in the order of writing, which HDF5's sorted names lose.
    written: int


_NORM = ("gamma", "beta")
PROJECTIONS = ("query", "key", "value", "output")
#: What Keras's own layers call the layers within them, in the order in which they hold them.
_INNER = (*(f"{x}_dense" for x in PROJECTIONS), "forward_layer", "backward_layer", "cell", "layer")


def layer_name(place: Place, names: Mapping[Place, str]) -> str:
    """Returns the dotted name of the layer at `place`.

    `names` has each layer's own name. In a list, a name that a user gave replaces the group's.
    """
    steps: list[str] = []
    for index, step in enumerate(place):
        own = names.get(place[: index + 1])
        if own is not None and place[:index] not in names:  # It is in a list.
            if steps[-1] == "layers" and own and _stem(own) != _stem(step):
                steps.pop()
                step = own
            elif steps[-1] != "layers" and _is_uniform(place[:index], names):
                step = str(_number(step))
        steps.append(step)
    return ".".join(steps)


def named(groups: Mapping[Place, LayerGroup], config: Config) -> tuple[dict[str, Array], bool]:
    """Returns the arrays by keys such as "fc.kernel", and whether that is the model's order."""
    names = {place: group.name for place, group in groups.items()}
    configs = {x["config"]["name"]: x for x in _layers(config)}
    places = _in_order({place: group for place, group in groups.items() if group.arrays})
    chains = {place for place, name in names.items() if _stem(name) == "sequential"}
    if _is_chain(config) or (isinstance(config, dict) and config.get("class_name") == "Sequential"):
        chains.add(())
    made = {} if () in chains else _order_made(places, names)
    arrays = {}
    for place in places:
        group, layer = groups[place], layer_name(place, names)
        settings = configs.get(group.name, {})
        is_listed = place[:-1] not in names
        stem = _stem(settings.get("class_name") or (place[-1] if is_listed else group.name))
        is_certain = bool(settings) or is_listed or not place
        layer_class, attributes, guess = _variables(stem, is_certain, group, settings)
        keys, chained = _keys(layer, attributes), tuple(_positions(place, names, chains))
        is_in_attention = (*place[:-1], "_softmax") in groups
        if is_in_attention and place and place[-1].lstrip("_") in _INNER[: len(PROJECTIONS)]:
            part = place[-1].lstrip("_").partition("_")[0].replace("output", "attention_output")
            keys = [dotted(layer_name(place[:-1], names), part, x) for x in ("kernel", "bias")]
            layer_class, guess = None, None
        for key, (index, array) in zip(keys, group.arrays.items()):
            if key in arrays:
                raise Refusal(f"two of its variables are named {key!r:.200}")
            array = replace(array, layer_class=layer_class, guess=guess, made=made.get(place))
            arrays[key] = replace(array, address=f"{layer}/{index}", chained=chained)
    # A subclass's attributes are written in the order of the alphabet.
    steps = {step.lstrip("_") for x in places for i, step in enumerate(x) if x[:i] in names}
    return arrays, steps <= {"layers", *_INNER} and _counts_up(places)


def _positions(place: Place, names: Mapping[Place, str], chains: Set[Place]) -> Iterator[int]:
    """Yields the index of each part of a layer's name that Keras made up, or that is in a chain."""
    for index, step in enumerate(place[:-1]):
        if step == "layers":
            start = layer_name(place[:index], names).count(".") + 1 if index else 0
            stop = layer_name(place[: index + 2], names).count(".") + 1
            if stop - start == 2 or place[:index] in chains:
                yield from range(start, stop)


def _variables(
    stem: str, is_certain: bool, group: LayerGroup, settings: Config
) -> tuple[str | None, tuple[str, ...], str | None]:
    """Returns a layer's class if it is known, its variables' names, and what was guessed."""
    shapes, guess = [x.shape for x in group.arrays.values()], None
    row = next((row for row in KERAS.file_rows() if row.is_named(stem) and not row.inputs), None)
    attributes = tuple(dotted(x[0].part, name) for name, x in row.roles().items()) if row else ()
    if row is None and not is_certain:
        attributes = _by_shapes(shapes)
        guess = "the file does not tell the class of some layers. These were read by their shapes"
    if attributes[:2] == _NORM and len(shapes) == len(attributes) - 1:
        has_scale = settings.get("config", {}).get("scale", len(attributes) == len(_NORM))
        attributes = tuple(x for x in attributes if x != _NORM[has_scale])
        if not settings:
            guess = (
                f"where a layer has only one of gamma and beta, it was taken for {attributes[0]}"
            )
    if len(shapes) > len(attributes) or any("float" not in x.dtype for x in group.arrays.values()):
        return None, tuple(f"variable_{index}" for index in group.arrays), None
    return stem if row else None, attributes, guess


def _by_shapes(shapes: list[tuple[int, ...]]) -> tuple[str, ...]:
    """Returns the likely names of the variables of a layer whose class is not known."""
    match [len(shape) for shape in shapes]:
        case [1, 1] | [1, 1, 1, 1] if len(set(shapes)) == 1:
            return (*_NORM, "moving_mean", "moving_variance")[: len(shapes)]
        case [rank] | [rank, 1] if rank > 1:
            return "kernel", "bias"
    return ()


def _keys(layer: str, attributes: tuple[str, ...]) -> list[str]:
    """Returns the keys of a layer's variables. A cell's go under the layer that runs the cell."""
    suffix = ""
    if "recurrent_kernel" in attributes:
        layer = re.sub(r"(^|\.)cell$", "", layer)
        suffix = "_reverse" * layer.endswith("backward_layer")
        layer = re.sub(r"(^|\.)(for|back)ward_layer$", "", layer)
    return [dotted(layer, attribute + suffix) for attribute in attributes]


def _in_order(groups: Mapping[Place, LayerGroup]) -> list[Place]:
    """Returns the places in the order in which the model holds its layers."""
    first: dict[Place, int] = {}
    for place, group in sorted(groups.items(), key=lambda item: item[1].written):
        for index in range(len(place)):
            first.setdefault(place[: index + 1], group.written)

    def rank(place: Place) -> tuple[int, int]:
        step = place[-1].lstrip("_")
        return (0, _INNER.index(step)) if step in _INNER else (1, first[place])

    return sorted(groups, key=lambda x: [rank(x[: i + 1]) for i in range(len(x))])


def _by_class(places: list[Place]) -> list[list[Place]]:
    """Returns a list for each set of sibling layers that are of one class."""
    classes: dict[tuple[Place, str], dict[Place, None]] = defaultdict(dict)
    for place in places:
        for index, step in enumerate(place):
            classes[place[:index], _stem(step)][place[: index + 1]] = None
    return [list(members) for members in classes.values()]


def _counts_up(places: list[Place]) -> bool:
    """Whether siblings of one class come in the order of their numbers."""
    return all(x == sorted(x, key=lambda place: _number(place[-1])) for x in _by_class(places))


def _order_made(places: list[Place], names: Mapping[Place, str]) -> dict[Place, int]:
    """Returns each layer's rank in the order of making, or nothing if that is the file's order.

    A functional model lists its layers as a graph, but the names that Keras makes up count them.
    """
    moved: dict[Place, Place] = {}
    for members in _by_class(places):
        unnamed = [x for x in members if x in names and _stem(names[x]) == _stem(x[-1])]
        moved |= dict(zip(sorted(unnamed, key=lambda x: _number(names[x])), unnamed))
    if all(place == other for place, other in moved.items()):
        return {}
    starts: dict[Place, int] = {}
    for rank, place in enumerate(places):
        for length in range(len(place) + 1):
            starts.setdefault(place[:length], rank)
    # The layers within one of the model's own layers move together with it.
    return {x: starts[moved.get(x[:2], x[:2])] + n - starts[x[:2]] for n, x in enumerate(places)}


def _is_chain(config: Config) -> bool:
    """Whether a .keras file shows that no tensor feeds two layers, and no layer takes two."""
    inputs = [
        re.findall(r"'keras_history': (.*?\])", str(x.get("inbound_nodes")))
        for x in _layers(config)
    ]
    sources = [source for each in inputs for source in each]
    return bool(sources) and max(map(len, inputs)) == 1 and len(set(sources)) == len(sources)


def _layers(config: Config) -> Iterator[Config]:
    """Yields the config of every layer, at any depth."""
    if isinstance(config, dict):
        inner = config.get("config")
        if "class_name" in config and isinstance(inner, dict) and {"trainable", "name"} <= {*inner}:
            yield config
        config = list(config.values())
    for item in config if isinstance(config, list) else ():
        yield from _layers(item)


def _is_uniform(container: Place, names: Mapping[Place, str]) -> bool:
    """Whether all the layers in a list are of one class."""
    return len({_stem(x[-1]) for x in names if x and x[:-1] == container}) == 1


def _stem(name: str) -> str:
    """Returns "layernormalization" for "layer_normalization_2" and for "LayerNormalization"."""
    return re.sub(r"_\d+$", "", name).replace("_", "").lower()


def _number(name: str) -> int:
    found = re.search(r"_(\d+)$", name)
    return int(found[1]) if found else 0
