"""Keras 3's .weights.h5, alone or inside a .keras file, whose model is never built."""

import json
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import IO, Any, TypeAlias

import numpy as np

from tlx_optim.checkpoint.container import decoded
from tlx_optim.port.files import keras_names
from tlx_optim.port.files.keras_names import Config, LayerGroup, Place
from tlx_optim.port.files.stored import Array, Refusal, Stored
from tlx_optim.port.files.wrappers import left_behind

#: One of h5py's groups or datasets.
Node: TypeAlias = Any
#: The member of a .keras archive that has the weights.
WEIGHTS = "model.weights.h5"


def read_archive(archive: zipfile.ZipFile, stack: ExitStack) -> Stored:
    # HDF5 jumps about, and a zip member is read again from its start for each jump back.
    copy = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    with archive.open(WEIGHTS) as stream:
        shutil.copyfileobj(stream, copy)
    return read(copy, stack, json.loads(archive.read("config.json")))


def read(source: Path | IO[bytes], stack: ExitStack, config: Config = None) -> Stored:
    try:
        import h5py
    except ImportError:
        raise Refusal("Keras's format needs h5py: pip install h5py") from None

    root = stack.enter_context(h5py.File(source, "r"))
    groups = dict(_groups(h5py, root, (), set()))
    if not groups:
        raise Refusal(
            "it is an HDF5 file, but not of Keras 3. Load an older one with Keras, and save it as "
            ".weights.h5"
        )
    left = [place for place in groups if "optimizer" in place]
    # Before its first step, an optimizer has only a count and a rate.
    warnings = [left_behind(["optimizer"])] if any(len(groups[x].arrays) > 2 for x in left) else []
    if not any(group.name for group in groups.values()):
        warnings.append("Keras before 3.6 wrote no names of layers, so they were read by position")
    arrays, is_ordered = keras_names.named({x: groups[x] for x in groups if x not in left}, config)
    return Stored("Keras", arrays, "tensorflow", is_ordered, warnings)


def _groups(
    h5py: ModuleType, group: Node, place: Place, seen: set[object]
) -> Iterator[tuple[Place, LayerGroup]]:
    for name, member in _members(h5py, group, seen).items():
        if isinstance(member, h5py.Group) and name != "vars":
            yield from _groups(h5py, member, (*place, name), seen)
        elif isinstance(member, h5py.Group):
            datasets = _members(h5py, member, seen)
            arrays = {key: _array(datasets[key]) for key in sorted(datasets, key=_by_number)}
            written = max((h5py.h5o.get_info(x.id).addr for x in datasets.values()), default=0)
            yield place, LayerGroup(str(member.attrs.get("name", "")), arrays, written)


def _by_number(key: str) -> tuple[int, str]:
    return len(key), key


def _members(h5py: ModuleType, group: Node, seen: set[object]) -> dict[str, Node]:
    links = (group.get(name, getlink=True) for name in group)
    if group.id in seen or not all(isinstance(link, h5py.HardLink) for link in links):
        raise Refusal(f"its group {group.name!r:.200} has a link, which Keras never writes")
    seen.add(group.id)
    return dict(group.items())


def _array(dataset: Node) -> Array:
    if dataset.external or dataset.is_virtual:
        raise Refusal(f"its array {dataset.name!r:.200} is a link to another file")
    dtype = "bfloat16" if dataset.attrs.get("dtype") == "bfloat16" else dataset.dtype.name
    return Array(dataset.shape, dtype, partial(_value, dataset, dtype))


def _value(dataset: Node, dtype: str) -> np.ndarray:
    return decoded(np.asarray(dataset[()]), dtype)
