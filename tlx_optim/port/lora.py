"""Keras's `enable_lora`, whose layer computes with `kernel + lora_scale * a @ b`."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from tlx_optim.checkpoint.entry import Entry
from tlx_optim.checkpoint.metadata import tensor_key
from tlx_optim.layers.description import dotted
from tlx_optim.port.precision import retyped

Read = Callable[[str], np.ndarray]


def factors(entries: Sequence[Entry]) -> dict[str, tuple[Entry, Entry]]:
    """The adapter's two matrices, by the name of each weight that has one."""
    by_name, found = {entry.name: entry for entry in entries}, {}
    for entry in entries:
        attribute = entry.name.rpartition(".")[2]
        a, b = (by_name.get(dotted(entry.layer, f"lora_{attribute}_{x}")) for x in "ab")
        if a and b:
            found[entry.name] = a, b
    return found


def merged(entries: Sequence[Entry], read: Read) -> tuple[list[Entry], Read]:
    """The entries without adapters, and a `read` that adds each adapter to its weight."""
    by_name = {entry.name: entry for entry in entries}
    adapted = {
        tensor_key(name): (by_name[name], a, b)
        for name, (a, b) in factors(entries).items()
        if "lora_scale" in a.settings and not any(x.left_out for x in (by_name[name], a, b))
    }

    def read_merged(key: str) -> np.ndarray:
        if key not in adapted:
            return read(key)
        base, first, _ = adapted[key]
        weight, a, b = (x.to_native(read(tensor_key(x.name))) for x in adapted[key])
        scale = first.settings["lora_scale"]
        if type(scale) is not float or (*a.shape[:-1], *b.shape[1:]) != weight.shape:
            raise ValueError(f"the LoRA adapter of {base.name!r} does not fit it")
        return base.to_stored(retyped(weight + scale * (a @ b), base, base))

    gone = {x.name for _, *adapter in adapted.values() for x in adapter}
    plain = {base.layer for base, *_ in adapted.values()}
    return [
        _without_scale(x) if x.layer in plain else x for x in entries if x.name not in gone
    ], read_merged


def _without_scale(entry: Entry) -> Entry:
    return replace(entry, settings={k: v for k, v in entry.settings.items() if k != "lora_scale"})
