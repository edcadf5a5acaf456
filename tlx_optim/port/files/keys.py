"""Bring a file's keys in line with a model's: prefixes, and weights that are listed twice."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from tlx_optim.checkpoint.entry import Entry
from tlx_optim.layers.description import TORCH_WRAPPED
from tlx_optim.layers.roles import RECURRENT
from tlx_optim.port.files.stored import Array
from tlx_optim.port.names import spelling

Arrays = dict[str, Array]
_WRAPPERS = re.compile(rf"(?<![^.])({'|'.join(TORCH_WRAPPED)})\.")
_OF_A_CELL = re.compile(r"((?:.+\.)?)\d+\.cell(_fw|_bw)?\.\w+")
_OF_A_STACK = re.compile(r"((?:.+\.)?)(weight|bias)_[ih]h_l\d+(_reverse)?")


def split(key: str) -> tuple[str, str]:
    """The layer and the attribute."""
    layer, _, attribute = key.rpartition(".")
    return layer, attribute


def tidied(arrays: Arrays, entries: Sequence[Entry]) -> Arrays:
    """Without what wrappers and TensorFlow added to the keys."""
    keys = [_WRAPPERS.sub("", key) for key in arrays]
    keys = [key[:-2].replace("/", ".") if key.endswith(":0") else key for key in keys]
    has_module = any(entry.name.startswith("module.") for entry in entries)
    while not has_module and all(key.startswith("module.") for key in keys):
        keys = [key.removeprefix("module.") for key in keys]
    return _by_cells(_renamed(arrays, keys))


def _by_cells(arrays: Arrays) -> Arrays:
    """Paddle lists an LSTM's weights twice. Only the names under its cells are always right."""
    cells, stacks = (
        {key: found[1] for key in arrays if (found := pattern.fullmatch(key))}
        for pattern in (_OF_A_CELL, _OF_A_STACK)
    )
    both = set(cells.values()) & set(stacks.values())
    return {
        key: replace(array, kind="stacked") if cells.get(key) in both else array
        for key, array in arrays.items()
        if stacks.get(key) not in both
    }


def aligned(arrays: Arrays, entries: Sequence[Entry]) -> Arrays:
    """Drop or add the prefix of a base model, if just one makes most names agree."""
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
    scores = Counter(
        {x: len({spelling(moved(name, *x)) for name in ours} & spelled) for x in changes}
    )
    (best, most), (_, second) = [*scores.most_common(2), *[(("", ""), 0)] * 2][:2]
    if most <= max(plain, second, min(len(ours), len(theirs)) // 2):
        return arrays
    keys = [moved(key, *best) for key in arrays]
    return _renamed(arrays, keys) if len(set(keys)) == len(keys) else arrays


def _prefixes(layers: Iterable[str]) -> list[str]:
    """A number picks one block of several, which is for `names=` to do."""
    found = (re.match(rf"([^.\d][^.]*\.){{{n}}}", layer) for layer in layers for n in (1, 2, 3))
    return sorted({match[0] for match in found if match})


def untied(arrays: Arrays, entries: Sequence[Entry]) -> Arrays:
    """Each weight as often as the model has it, and under the model's name if it has several."""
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
    wanted = Counter(_sizes(x.native_shape) for x in entries)
    surplus = Counter(_sizes(x.shape) for x in result.values()) - wanted
    layers = {spelling(x.layer) for x in entries}
    copies: dict[Hashable, list[str]] = defaultdict(list)
    for key, array in result.items():
        copies[array.identity].append(key)
    copies.pop(None, None)
    for keys in copies.values():
        for key in sorted(keys, key=lambda x: spelling(split(x)[0]) not in layers)[1:]:
            if surplus[sizes := _sizes(result[key].shape)] > 0:
                surplus[sizes] -= 1
                del result[key]
    return result


def is_tied(entry: Entry) -> bool:
    return len(entry.keys) > 1 and not any(part.kind in RECURRENT for part in entry.parts)


def _equal(a: Array, b: Array) -> bool:
    if a.identity is not None and a.identity == b.identity:
        return True
    return np.array_equal(a.read(), b.read(), equal_nan=True)


def _sizes(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(sorted(shape))


def _renamed(arrays: Mapping[str, Array], keys: list[str]) -> Arrays:
    if len(set(keys)) < len(keys):
        raise ValueError(
            f"two of its tensors are named {Counter(keys).most_common(1)[0][0]!r:.200}"
        )
    return dict(zip(keys, arrays.values()))
