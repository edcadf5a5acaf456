"""A safetensors file that another tool wrote, or will read."""

import json
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tlx_optim.checkpoint.metadata import STORED_AS
from tlx_optim.interop.files.stored import Array, Refusal, Stored, decoded, encoded, encoding

_DTYPES = {code: name for name, code in (STORED_AS | {"bfloat16": "BF16"}).items()}
#: What the header's "format" calls each framework.
_FORMATS = {"torch": "pt", "paddle": "pd", "mindspore": "ms", "tensorflow": "tf", "jittor": "jt"}
_FRAMEWORKS = {x: name for name, short in _FORMATS.items() for x in (name, short)}


def read(path: Path, stack: ExitStack) -> Stored:
    from safetensors import safe_open

    # The package checks the header against the file, but cannot give NumPy a bfloat16 array.
    with safe_open(path, "np", backend="pread") as handle:
        stated = (handle.metadata() or {}).get("format")
    if stated in ("flax", "mlx"):
        raise Refusal(f"it has the layouts of {stated}, which tlx_optim does not know")
    stream = stack.enter_context(path.open("rb"))
    size = int.from_bytes(stream.read(8), "little")
    header = json.loads(stream.read(size))
    header.pop("__metadata__", None)

    def array(item: dict[str, Any], dtype: str) -> np.ndarray:
        start, stop = item["data_offsets"]
        stream.seek(8 + size + start)
        data = np.frombuffer(stream.read(stop - start), encoding(dtype))
        return decoded(data, dtype).reshape(item["shape"])

    arrays = {}
    for key, item in sorted(header.items()):
        dtype = _DTYPES.get(item["dtype"], item["dtype"])
        arrays[key] = Array(tuple(item["shape"]), dtype, partial(array, item, dtype))
    return Stored("safetensors", arrays, _FRAMEWORKS.get(stated or ""), is_ordered=False)


def write(path: Path, arrays: Mapping[str, Array], framework: str) -> None:
    from safetensors import SafetensorError, TensorSpec, serialize_file

    values = {key: encoded(array.read(), array.dtype) for key, array in arrays.items()}
    specs = {
        key: TensorSpec(
            dtype=arrays[key].dtype, shape=x.shape, data_ptr=x.ctypes.data, data_len=x.nbytes
        )
        for key, x in values.items()
    }
    try:
        serialize_file(specs, path, {"format": _FORMATS.get(framework, "np")})
    except SafetensorError as error:
        raise OSError(str(error)) from None
