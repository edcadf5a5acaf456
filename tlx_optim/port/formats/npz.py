"""NumPy's .npz, which is what TensorLayerX saves: arrays by name, or only by position."""

import zipfile
from functools import partial

import numpy as np
from numpy.lib import format as npy

from tlx_optim.checkpoint.container import decoded
from tlx_optim.port.files.stored import Array, Stored, in_memory
from tlx_optim.port.formats import pickles


def read(archive: zipfile.ZipFile) -> Stored:
    def array(name: str) -> np.ndarray:
        with archive.open(name) as stream:
            value = npy.read_array(stream, allow_pickle=False)
        return decoded(value, value.dtype.name)

    arrays = {}
    for name in archive.namelist():
        with archive.open(name) as stream:
            is_first = npy.read_magic(stream) == (1, 0)
            header = npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
            shape, _, dtype = header(stream)
            if dtype.hasobject and archive.namelist() == ["params.npy"]:  # Older releases' list.
                items = enumerate(pickles.load(stream).value)
                return Stored("npz", {str(i): in_memory(item.value) for i, item in items})
        if dtype.hasobject:
            raise pickles.needs_code(f"the pickled objects of {name!r}")
        arrays[name.removesuffix(".npy")] = Array(shape, dtype.name, partial(array, name))
    # Only TensorFlow's variables have such names.
    return Stored("npz", arrays, "tensorflow" if all(x.endswith(":0") for x in arrays) else None)
