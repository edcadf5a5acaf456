"""Orbax's folders, by way of Orbax itself.

Arrays are restored as NumPy's, so the devices that they were sharded over do not matter.
"""

import asyncio
import json
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from tlx_optim.checkpoint.container import decoded
from tlx_optim.port.files import trees
from tlx_optim.port.files.stored import Array, Refusal, Stored, check_size

FORMAT = "Orbax"
#: The files that describe one tree, and one save, which may have several trees as its items.
_OF_TREE, _OF_SAVE = "_METADATA", "_CHECKPOINT_METADATA"
_TEMPORARY = ".orbax-checkpoint-tmp"
#: Up to so many values are read in one call, and kept. More are read an array at a time.
_MOST_KEPT = 2**27


def is_checkpoint(folder: Path) -> bool:
    """Returns whether a folder is one save of Orbax's, or one item of a save."""
    is_marked = any((folder / name).exists() for name in (_OF_TREE, _OF_SAVE))
    return is_marked or (folder.is_dir() and _TEMPORARY in folder.name)


def is_unfinished(folder: Path) -> bool:
    """Orbax ends a save by renaming its folder, or where it cannot, by writing a file."""
    if _TEMPORARY in folder.name:
        return True
    try:
        times = json.loads((folder / _OF_SAVE).read_bytes())
        return times["commit_timestamp_nsecs"] is None and not any(folder.glob("commit_success*"))
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return False  # An item has no such file, and the weights do not need it.


def read(folder: Path) -> Stored:
    folder = folder.resolve()
    files = [x for x in folder.rglob("*") if not x.is_dir()]
    if odd := next((x for x in files if not x.is_file()), None):
        raise Refusal(f"it is damaged: {odd.name!r:.200} is a broken link, or not a plain file")
    if is_unfinished(folder) or is_unfinished(folder.parent):
        raise Refusal("Orbax has not finished writing it. Wait for that, or name an earlier step")
    reader = _Reader()
    if (folder / _OF_TREE).exists():
        tree = reader.tree(folder)
    else:
        items = sorted(x for x in folder.iterdir() if x.is_dir())
        tree = {x.name: reader.tree(x) if (x / _OF_TREE).exists() else "no tree" for x in items}
    arrays, warnings = trees.weights_of(tree, reader.array)
    values = sum(math.prod(x.shape) for x in arrays.values())
    check_size("the whole of it", (values,), sum(x.stat().st_size for x in files))
    if values <= _MOST_KEPT:
        arrays = reader.read_together(arrays)
    return Stored(FORMAT, arrays, "jax", is_ordered=False, warnings=warnings)


class _Reader:
    """Lists the trees of one save, and restores their arrays when they are asked for."""

    def __init__(self) -> None:
        try:
            import orbax.checkpoint
            from etils import epath
        except ImportError as error:
            remedy = f"pip install orbax-checkpoint ({error})"
            raise Refusal(f"Orbax's format needs Orbax: {remedy}") from None
        self._orbax, self._path_type = orbax.checkpoint, epath.Path
        #: For each tree's folder: the arguments of Orbax's `ParamInfo` that all its arrays share.
        self._options: dict[str, dict[str, Any]] = {}

    def tree(self, folder: Path) -> object:
        """Returns a tree of Orbax's descriptions of the leaves."""
        described = json.loads((folder / _OF_TREE).read_bytes())
        for leaf in described["tree_metadata"].values():
            name = ".".join(str(step["key"]) for step in leaf["key_metadata"])
            if Path(name).is_absolute() or ".." in Path(name).parts:
                raise Refusal(f"its array {name!r:.200} is not in the folder")
        handlers = self._orbax.type_handlers
        path = self._path_type(folder)
        self._options[str(folder)] = {
            "parent_dir": path,
            "is_ocdbt_checkpoint": handlers.is_ocdbt_checkpoint(path),
            "use_zarr3": described.get("use_zarr3", False),
            "ts_context": handlers.get_ts_context(),
            # Older releases wrote nothing for a chunk of zeros.
            "raise_array_data_missing_error": described.get(
                "store_array_data_equal_to_fill_value", False
            ),
        }
        return self._orbax.PyTreeCheckpointHandler().metadata(path).tree

    def array(self, leaf: Any) -> object:
        if not isinstance(leaf, self._orbax.metadata.ArrayMetadata):
            return leaf
        dtype, place = np.dtype(leaf.dtype).name, (str(leaf.directory), leaf.name)
        read = partial(_decoded, lambda: self._restore([place]), 0, dtype)
        return Array(tuple(leaf.shape), dtype, read, identity=place)

    def read_together(self, arrays: dict[str, Array]) -> dict[str, Array]:
        restore = cache(partial(self._restore, [x.identity for x in arrays.values()]))
        return {
            key: replace(array, read=partial(_decoded, restore, index, array.dtype))
            for index, (key, array) in enumerate(arrays.items())
        }

    def _restore(self, places: Sequence[Any]) -> Sequence[np.ndarray]:
        handlers = self._orbax.type_handlers
        infos = [handlers.ParamInfo(name=name, **self._options[folder]) for folder, name in places]
        with ThreadPoolExecutor(1) as thread:  # A notebook's own thread has an event loop already.
            return thread.submit(asyncio.run, handlers.NumpyHandler().deserialize(infos)).result()


def _decoded(restore: Callable[[], Sequence[np.ndarray]], index: int, dtype: str) -> np.ndarray:
    return decoded(restore()[index], dtype)
