"""NumPy's .npz, which is what TensorLayerX and MLX save: arrays by name, or only by position."""

import re
import zipfile
from functools import partial

import numpy as np
from numpy.lib import format as npy

from tlx_optim.checkpoint.container import decoded
from tlx_optim.port.files.stored import Array, Stored, in_memory
from tlx_optim.port.formats import pickles

_END_OF_MLX_HEADER = re.compile(rb"'shape': \((\d+, )*\)}")


def read(archive: zipfile.ZipFile) -> Stored:
    with archive.open(archive.namelist()[0]) as stream:
        # MLX writes the headers itself, and ends a shape otherwise than NumPy does.
        is_of_mlx = _END_OF_MLX_HEADER.search(stream.read(256).partition(b"\n")[0]) is not None

    def dtype_name(dtype: np.dtype) -> str:
        return "bfloat16" if is_of_mlx and dtype == "V2" else dtype.name

    def array(name: str) -> np.ndarray:
        with archive.open(name) as stream:
            value = npy.read_array(stream, allow_pickle=False)
        return decoded(value, dtype_name(value.dtype))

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
        arrays[name.removesuffix(".npy")] = Array(shape, dtype_name(dtype), partial(array, name))
    if is_of_mlx:
        return Stored("npz", arrays, "mlx", is_ordered=False, is_only_writer=True)
    # Only TensorFlow's variables have such names.
    return Stored("npz", arrays, "tensorflow" if all(x.endswith(":0") for x in arrays) else None)
