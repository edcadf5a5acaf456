"""Lines up the keys of another tool's file with a model's names, before its layers are matched.

Such a file has only keys and shapes. So a prefix is dropped or added, a tied weight is kept as
often as the model has it, and a key that the model's own framework would write gets its entry.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from tlx_optim.checkpoint.contents import Contents
from tlx_optim.checkpoint.entry import Entry
from tlx_optim.checkpoint.file import Checkpoint
from tlx_optim.common.aliases import Param
from tlx_optim.common.text import listed
from tlx_optim.layers.roles import CONVOLUTIONS
from tlx_optim.port import lora
from tlx_optim.port.allow import Risk
from tlx_optim.port.files import foreign, origin, weight_norm
from tlx_optim.port.files.keras_names import layer_name
from tlx_optim.port.files.keys import Arrays, is_tied, renamed, split, tidied
from tlx_optim.port.files.reading import of_checkpoint
from tlx_optim.port.files.stored import Array, Stored, WeightFile
from tlx_optim.port.names import spelling

#: The model's entry for each key that has one. None marks what is no weight, such as a metric.
Known = dict[str, Entry | None]


def described_for(
    contents: Contents, opened: Checkpoint | Stored, source: str | None
) -> WeightFile:
    """Describes an open file for a load into `contents`. `source` is the user's `source=`."""
    if isinstance(opened, Stored):
        return _lined_up(contents, source, opened)
    file = of_checkpoint(opened, source)
    if (file.metadata.container, contents.container) != ("dict", "model"):
        return file
    # A dict may be the `state_dict()` of a model of another framework.
    framework = file.metadata.framework
    if framework != contents.framework and origin.is_state_dict(
        foreign.tensors_of(file), framework
    ):
        source = source or framework
    return foreign.by_its_keys(file, partial(_lined_up, contents, source)) if source else file


def _lined_up(contents: Contents, source: str | None, stored: Stored) -> WeightFile:
    arrays, entries = stored.arrays, contents.entries
    if stored.is_only_writer:
        counts = not source and _has_its_writers_layouts(stored, contents)
        writer = stored.framework if counts else None
        stored = replace(stored, framework=writer, is_only_writer=False)
    if stored.framework == "jax":
        arrays = _with_collections(arrays, entries)
    if stored.format != "Keras":
        arrays = tidied(arrays, keep_module=any(x.name.startswith("module.") for x in entries))
        arrays = weight_norm.with_plain_names(_with_the_models_prefix(arrays, entries), entries)
        arrays = _untied(arrays, entries)
    framework = _framework_of(replace(stored, arrays=arrays), source, contents)
    if contents.container != "model":
        return foreign.as_bare_weights(replace(stored, arrays=arrays), framework)
    known = _known_keys(arrays, contents) if framework == contents.framework else {}
    if foreign.is_list(arrays) and len(known) < len(arrays):
        raise ValueError(
            "it has positions in place of names, so it fits only a list, or the TensorLayerX model "
            'that saved it. Save that with format="npz_dict"'
        )
    adapters = list(_idle_adapters(known, contents)) if stored.format == "Keras" else []
    file = foreign.as_model(stored, arrays, framework, source is not None, entries, known, adapters)
    return replace(file, risks=[*_order_risks(arrays, known, contents), *file.risks])


def _framework_of(stored: Stored, source: str | None, contents: Contents) -> str:
    """Returns the framework whose layouts the file has. Only bare weights may do without one."""
    possible = origin.possible_frameworks(stored, source)
    if stored.framework == contents.backend.name == "jax" and _is_own_tree(stored.arrays, contents):
        return contents.framework
    is_flax_to_flax = (
        contents.framework == "jax" and not possible and origin.is_of_flax(stored.arrays)
    )
    may_be_its_own = contents.framework in possible or is_flax_to_flax
    if may_be_its_own and _can_only_be_its_own(stored.arrays, contents):
        return contents.framework
    framework = origin.framework_among(possible)
    if framework != origin.UNKNOWN or contents.container != "model":
        return framework
    if foreign.is_list(stored.arrays):
        return contents.framework
    if origin.is_of_flax(stored.arrays):
        raise ValueError(
            "it has Flax's names, but does not say whose layouts it has. If they are Flax's, pass "
            'source="flax"'
        )
    raise ValueError(origin.NEEDS_SOURCE)


def _has_its_writers_layouts(stored: Stored, contents: Contents) -> bool:
    """Whether to go by the framework that seems to have written a file, as it can write any arrays.

    Its kernels may be that framework's, with their channels last, or those of the common layout.
    """
    if stored.framework is None or not origin.may_be_of(stored.arrays, stored.framework):
        return False
    wanted = {x.shape for x in contents.entries if x.kind in CONVOLUTIONS}
    kernels = [x.shape for x in stored.arrays.values() if len(x.shape) > 2]
    fit = [x for x in kernels if x in wanted]
    if not fit or stored.framework == contents.framework:
        return True
    # As a convolution's, and as a transposed one's.
    if any({(x[0], x[-1], *x[1:-1]), (x[-1], *x[:-1])}.isdisjoint(wanted) for x in fit):
        return False
    if len(fit) < len(kernels):
        return True
    raise ValueError(
        f"it seems to be written by {stored.framework}, but its kernels of the shape {fit[0]} may "
        f'have their channels first or last. Pass source="{stored.framework}", or source="torch"'
    )


def _is_own_tree(arrays: Mapping[str, Array], contents: Contents) -> bool:
    """Returns whether a tree has the model's names and no kernel of Flax's, as Equinox's has."""
    names = {entry.name for entry in contents.entries}
    return not any(split(key)[1] == "kernel" for key in arrays) and not names.isdisjoint(arrays)


def _can_only_be_its_own(arrays: Mapping[str, Array], contents: Contents) -> bool:
    """Returns whether the file has the model's keys and shapes, and shows which way round it is."""
    shapes = {key: x.model_shape for x in contents.entries for key in (x.name, *x.keys)}
    shared = [x for x in contents.entries if arrays.keys() & {x.name, *x.keys}]
    if not shared or any(shapes.get(key, x.shape) != x.shape for key, x in arrays.items()):
        return False
    dense = [x.shape for x in shared if x.is_dense_weight]
    return not dense or any(rows != columns for rows, columns in dense)


def _with_collections(arrays: Arrays, entries: Sequence[Entry]) -> Arrays:
    """Puts back as much of each array's path in a tree, such as "params.", as the model has."""
    names = {entry.name for entry in entries}

    def name_of(key: str, address: str) -> str:
        ends = (address[found.end() :] for found in re.finditer(r"^|\.", address))
        return next((x for x in ends if x in names and x.endswith(key)), key)

    return renamed(arrays, [name_of(key, x.address or key) for key, x in arrays.items()])


def _with_the_models_prefix(arrays: Arrays, entries: Sequence[Entry]) -> Arrays:
    """Drops or adds the prefix of a base model, if exactly one makes most names agree."""
    ours = {split(key)[0] for key in arrays}
    theirs = {split(key)[0] for entry in entries for key in (entry.name, *entry.keys)}
    spelled = set(map(spelling, theirs))
    plain = len(set(map(spelling, ours)) & spelled)
    if plain >= min(len(ours), len(spelled)):
        return arrays

    def moved(name: str, drop: str, add: str) -> str:
        if drop:
            return name.removeprefix(drop)
        return add + name if (add + name.partition(".")[0]) in starts else name

    starts = {".".join(x.split(".")[:i]) for x in theirs for i in range(1, 6)}
    changes = [(x, "") for x in _prefixes(ours)] + [("", x) for x in _prefixes(theirs)]
    scores = {x: len({spelling(moved(name, *x)) for name in ours} & spelled) for x in changes}
    most, second = [*sorted(scores.values(), reverse=True), 0, 0][:2]
    if most <= max(plain, second, min(len(ours), len(theirs)) // 2):
        return arrays
    best = max(scores, key=scores.__getitem__)
    keys = [moved(key, *best) for key in arrays]
    return renamed(arrays, keys) if len(set(keys)) == len(keys) else arrays


def _prefixes(layers: Iterable[str]) -> list[str]:
    """Returns prefixes of up to three words. One with a number is for `names=` to choose."""
    found = (re.match(rf"([^.\d][^.]*\.){{{n}}}", layer) for layer in layers for n in (1, 2, 3))
    return sorted({match[0] for match in found if match})


def _untied(arrays: Arrays, entries: Sequence[Entry]) -> Arrays:
    """Keeps each weight as often as the model has it, and a tied one under the model's name."""
    tied = {key: x.name for x in entries if is_tied(x) for key in x.keys}
    result: Arrays = {}
    for key, array in arrays.items():
        name = tied.get(key, key)
        if name not in result:
            result[name] = array
        elif not _equal(result[name], array):
            raise ValueError(
                f"the model's {name!r} is tied, and the file has different values under its "
                f"names, such as {key!r}"
            )
    wanted = Counter(_sizes(x.model_shape) for x in entries)
    surplus = Counter(_sizes(x.shape) for x in result.values()) - wanted
    layers = {spelling(x.layer) for x in entries}
    copies: dict[Hashable, list[str]] = defaultdict(list)
    for key, array in result.items():
        copies[array.identity].append(key)
    copies.pop(None, None)
    for keys in copies.values():
        for key in sorted(keys, key=lambda x: spelling(split(x)[0]) not in layers)[1:]:
            sizes = _sizes(result[key].shape)
            if surplus[sizes] > 0:
                surplus[sizes] -= 1
                del result[key]
    return result


def _equal(a: Array, b: Array) -> bool:
    if a.identity is not None and a.identity == b.identity:
        return True
    return np.array_equal(a.read(), b.read(), equal_nan=True)


def _sizes(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(sorted(shape))


def _known_keys(arrays: Arrays, contents: Contents) -> Known:
    """For a file of the model's own framework: finds the keys that are the model's own tensors."""
    if contents.framework == "tensorflow":
        found = _of_tensorflow(arrays, contents)
    else:
        known = {key: x for x in contents.entries for key in x.keys}
        known = {x.name: x for x in contents.entries} | known
        found = {key: known[key] for key in arrays if key in known}
    other_shapes = {key: x for key, x in found.items() if x and x.model_shape != arrays[key].shape}
    others = {split(key)[0] for key in other_shapes}
    # Where one matrix is the other way round, as in GPT-2 and nanoGPT, a square one may be too.
    if any(x.model_shape == arrays[key].shape[::-1] for key, x in other_shapes.items()):
        others |= {split(key)[0] for key in found if len(arrays[key].shape) == 2}
    found = {key: entry for key, entry in found.items() if split(key)[0] not in others}
    names = [getattr(found.get(key), "name", key) for key in arrays]
    return found if len(set(names)) == len(names) else {}


def _order_risks(arrays: Arrays, known: Known, contents: Contents) -> Iterator[Risk]:
    """Yields a risk if unnamed Keras layers of one shape were made in another order in the file."""
    if not known or contents.models.is_chain(contents.model):
        return
    place = {entry.name: index for index, entry in enumerate(contents.entries)}
    lookalikes: dict[Hashable, list[tuple[int, int, str]]] = defaultdict(list)
    for index, (key, array) in enumerate(arrays.items()):
        entry = known.get(key)
        # The file shows the order of making only for the model's outermost layers.
        if array.address and entry and entry.label and "." not in entry.layer:
            in_file = index if array.made is None else array.made
            in_model = place[entry.name] if entry.made is None else entry.made
            group = lookalikes[entry.layer_type, entry.role, entry.shape]
            group.append((in_file, in_model, entry.labelled(entry.layer)))
    pairs = (zip(sorted(x), sorted(x, key=lambda item: item[1])) for x in lookalikes.values())
    if layers := sorted({a[2] for each in pairs for a, b in each if a != b}):
        yield Risk(
            "order",
            "these unnamed layers pair up by their places in the graph, as Keras pairs them, but "
            f"the file's were made in another order: {listed(layers)}",
            "Name them in both models",
        )


def _idle_adapters(known: Known, contents: Contents) -> Iterator[tuple[Entry, Array]]:
    """Yields values with which the model's LoRA adapters add 0, as Keras saves them merged."""
    names = {entry.name for entry in known.values() if entry}
    for name, (a, b) in lora.factors(contents.entries).items():
        if name in names and not names & {a.name, b.name}:
            yield a, Array(a.model_shape, a.dtype, partial(contents.read, a))
            yield b, Array(b.model_shape, b.dtype, partial(np.zeros, b.model_shape, "float32"))


def _of_tensorflow(arrays: Arrays, contents: Contents) -> Known:
    entries = {id(contents.params[x.name]): x for x in contents.entries}
    places = contents.models.file_places(contents.model)
    if places is None:  # It is TensorLayerX's.
        weights = list(contents.model.all_weights)
        keys = _tensorlayerx_keys(arrays, weights)
        return {key: entries[id(x)] for key, x in zip(keys, weights) if id(x) in entries}
    names, variables = places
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


def _tensorlayerx_keys(arrays: Arrays, weights: Sequence[Param]) -> list[str]:
    """Returns each weight's key, if all have one. TensorLayerX numbers layers per process."""
    names = [x.name.removesuffix(":0").replace("/", ".") for x in weights]
    if sorted(names) == sorted(arrays):
        return names
    ours, theirs = ([re.sub(r"_\d+\.", ".", x) for x in side] for side in (arrays, names))
    is_list = foreign.is_list(arrays) and len(arrays) == len(weights)
    return list(arrays) if is_list or ours == theirs else []
