"""The keys of another tool's file, without what wrappers and frameworks have added to them."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from tlx_optim.checkpoint.entry import Entry
from tlx_optim.layers.description import TORCH_WRAPPED
from tlx_optim.layers.roles import RECURRENT
from tlx_optim.port.files.stored import Array

Arrays = dict[str, Array]
_WRAPPERS = re.compile(rf"(?<![^.])({'|'.join(TORCH_WRAPPED)})\.")
#: TensorLayerX numbers its layers as they are made.
_OF_TENSORLAYERX = re.compile(r"[a-z\d]+_\d+\.(weights|biases|filters|gamma|beta|moving_\w+)")
_OF_A_CELL = re.compile(r"((?:.+\.)?)\d+\.cell(_fw|_bw)?\.\w+")
_OF_A_STACK = re.compile(r"((?:.+\.)?)(weight|bias)_[ih]h_l\d+(_reverse)?")


def split(key: str) -> tuple[str, str]:
    """Returns the layer and the attribute of a key."""
    layer, _, attribute = key.rpartition(".")
    return layer, attribute


def tidied(arrays: Arrays, keep_module: bool = False) -> Arrays:
    """Returns the arrays under plain keys. With `keep_module`, a leading "module." stays."""
    keys = [_WRAPPERS.sub("", key) for key in arrays]
    keys = [key[:-2].replace("/", ".") if key.endswith(":0") else key for key in keys]
    while not keep_module and all(key.startswith("module.") for key in keys):
        keys = [key.removeprefix("module.") for key in keys]
    arrays = _by_cells(renamed(arrays, keys))
    if all(_OF_TENSORLAYERX.fullmatch(key) for key in arrays):
        return {key: replace(array, chained=(0,)) for key, array in arrays.items()}
    return arrays


def _by_cells(arrays: Arrays) -> Arrays:
    """Paddle lists an LSTM's weights twice. Only the names under its cells are always right."""
    cells, stacks = (
        {key: found[1] for key in arrays if (found := pattern.fullmatch(key))}
        for pattern in (_OF_A_CELL, _OF_A_STACK)
    )
    both = set(cells.values()) & set(stacks.values())
    return {
        key: replace(array, is_in_stack=True) if cells.get(key) in both else array
        for key, array in arrays.items()
        if stacks.get(key) not in both
    }


def is_tied(entry: Entry) -> bool:
    """Returns whether several layers share the tensor. Paddle lists an untied LSTM's twice."""
    return len(entry.keys) > 1 and not any(part.kind in RECURRENT for part in entry.parts)


def renamed(arrays: Mapping[str, Array], keys: list[str]) -> Arrays:
    if len(set(keys)) < len(keys):
        raise ValueError(
            f"two of its tensors are named {Counter(keys).most_common(1)[0][0]!r:.200}"
        )
    return dict(zip(keys, arrays.values()))
