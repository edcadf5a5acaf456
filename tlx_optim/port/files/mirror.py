"""A file of the model's own framework: its tensors are the model's, whatever their layers are."""

import importlib
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from tlx_optim.checkpoint.contents import Contents
from tlx_optim.checkpoint.entry import Entry
from tlx_optim.port import lora
from tlx_optim.port.files.keras_names import layer_name
from tlx_optim.port.files.keys import split
from tlx_optim.port.files.stored import Array

Arrays = Mapping[str, Array]


def mirrored(arrays: Arrays, contents: Contents) -> dict[str, Entry | None]:
    """The model's entry for each key that has one. None is for what is no weight, as a metric's."""
    if contents.framework == "tensorflow":
        found = _of_tensorflow(arrays, contents)
    else:
        known = {key: x for x in contents.entries for key in x.keys}
        known = {x.name: x for x in contents.entries} | known
        found = {key: known[key] for key in arrays if key in known}
    misfits = {key: x for key, x in found.items() if x and x.native_shape != arrays[key].shape}
    others = {split(key)[0] for key in misfits}
    # Where one matrix is the other way round, as in GPT-2 and nanoGPT, a square one may be too.
    if any(x.native_shape == arrays[key].shape[::-1] for key, x in misfits.items()):
        others |= {split(key)[0] for key in found if len(arrays[key].shape) == 2}
    found = {key: entry for key, entry in found.items() if split(key)[0] not in others}
    names = [x.name if (x := found.get(key)) else key for key in arrays]
    return found if len(set(names)) == len(names) else {}


def made_in_another_order(
    arrays: Arrays, found: Mapping[str, Entry | None], contents: Contents
) -> list[str]:
    """Unnamed twins that a graph's order pairs in one way, and that of their making in another."""
    if contents.models.is_chain(contents.model):
        return []
    listed = {x.name: index for index, x in enumerate(contents.entries)}
    twins = defaultdict(list)
    for index, (key, array) in enumerate(arrays.items()):
        # The file shows the order of making only for the model's own layers.
        if array.address and (x := found.get(key)) and x.label and "." not in x.layer:
            ours = index if array.made is None else array.made
            theirs = listed[x.name] if x.made is None else x.made
            twins[x.layer_type, x.role, x.shape].append((ours, theirs, x.labelled(x.layer)))
    pairs = (zip(sorted(x), sorted(x, key=lambda item: item[1])) for x in twins.values())
    return sorted({a[2] for each in pairs for a, b in each if a != b})


def unused_adapters(saved: Sequence[Entry], contents: Contents) -> Iterator[tuple[Entry, Array]]:
    """Keras's files have each LoRA adapter merged into its weight, so the model's must add 0."""
    names = {entry.name for entry in saved}
    for name, (a, b) in lora.factors(contents.entries).items():
        if name in names and not names & {a.name, b.name}:
            yield a, Array(a.native_shape, a.dtype, partial(contents.read, a))
            yield b, Array(b.native_shape, b.dtype, partial(np.zeros, b.native_shape, "float32"))


def _of_tensorflow(arrays: Arrays, contents: Contents) -> dict[str, Entry | None]:
    files = importlib.import_module("tlx_optim.backends.keras.files")
    entries = {id(contents.params[x.name]): x for x in contents.entries}
    if (weights := files.tensorlayerx_weights(contents.model)) is not None:
        keys = _tensorlayerx_keys(arrays, weights)
        return {key: entries[id(x)] for key, x in zip(keys, weights) if id(x) in entries}
    names, variables = files.places(contents.model)
    known = {
        f"{layer_name(place, names)}/{index}": entries.get(id(variable))
        for place, own in variables.items()
        for index, variable in own.items()
    }
    by_name = {x.name: x for x in contents.entries}
    return {
        key: known[x.address] if x.address else by_name[key]
        for key, x in arrays.items()
        if (x.address in known if x.address else key in by_name)
    }


def _tensorlayerx_keys(arrays: Arrays, weights: Sequence[Any]) -> list[str]:
    """The key of each weight, if all have one. TensorLayerX numbers layers across the process."""
    names = [x.name.removesuffix(":0").replace("/", ".") for x in weights]
    if sorted(names) == sorted(arrays):
        return names
    ours, theirs = ([re.sub(r"_\d+\.", ".", x) for x in side] for side in (arrays, names))
    is_list = list(arrays) == list(map(str, range(len(weights))))
    return list(arrays) if is_list or ours == theirs else []
