"""The safetensors container, read and written an array at a time.

The safetensors package only checks a file. Its own reader would keep a second copy of the file in
memory and cannot give NumPy bfloat16, and its writer needs every array in memory at once.
"""

import json
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from tlx_optim.common import versions
from tlx_optim.common.text import printable
from tlx_optim.ir.packing import bits_of_bfloat16, from_bits

#: The header's name for each dtype.
CODES = {
    "bfloat16": "BF16",
    "complex64": "C64",
    "bool": "BOOL",
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
}
DTYPES = {code: name for name, code in CODES.items()}
#: The release of safetensors that first knows "C64".
_COMPLEX = "0.7"
_UNKNOWN_DTYPE = "InvalidHeaderDeserialization|unknown variant"


class Spec(NamedTuple):
    """What the header says of an array that is to be written."""

    #: The header's name for the dtype, such as "F32".
    code: str
    shape: tuple[int, ...]
    itemsize: int


class Container:
    """An open file whose header the safetensors package has accepted."""

    def __init__(self, stream: BinaryIO) -> None:
        size = int.from_bytes(stream.read(8), "little")
        self._stream, self._start = stream, 8 + size
        #: The "dtype", "shape" and "data_offsets" of each array.
        self.arrays: dict[str, dict[str, Any]] = json.loads(stream.read(size))
        self.metadata: dict[str, str] = self.arrays.pop("__metadata__", None) or {}

    def read(self, key: str, dtype: np.dtype) -> np.ndarray:
        item = self.arrays[key]
        array = np.empty(item["shape"], dtype.newbyteorder("<"))
        self._stream.seek(self._start + item["data_offsets"][0])
        if self._stream.readinto(raw(array)) != array.nbytes:  # type: ignore[attr-defined]
            raise OSError(f"cannot read the array {key!r:.200}: the file has become shorter")
        return array


@contextmanager
def opened(path: Path) -> Iterator[Container]:
    """Opens a safetensors file. A damaged one is a ValueError."""
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "np"):
            pass
    except SafetensorError as error:
        cause = f"it is truncated or damaged ({printable(str(error)):.200})"
        knows_complex = versions.is_at_least("safetensors", _COMPLEX)
        if not knows_complex and re.search(_UNKNOWN_DTYPE, str(error)):
            cause += f", or it holds a complex array, which takes safetensors {_COMPLEX} or later"
        raise ValueError(cause) from None
    with path.open("rb") as stream:
        yield Container(stream)


def encoding(dtype: str) -> np.dtype:
    """Returns the NumPy dtype that holds the bytes of `dtype`. For bfloat16 that is uint16."""
    return np.dtype("uint16" if dtype == "bfloat16" else dtype)


def decoded(array: np.ndarray, dtype: str) -> np.ndarray:
    """Returns the values of an array in the `encoding` of `dtype`. bfloat16 becomes float32."""
    return from_bits(array) if dtype == "bfloat16" else array.astype(dtype, copy=False)


def encoded(values: np.ndarray, dtype: str) -> np.ndarray:
    """Returns `values` in the `encoding` of `dtype`: the inverse of `decoded`."""
    if dtype == "bfloat16":
        return bits_of_bfloat16(np.asarray(values, np.float32))
    return np.asarray(values, dtype)


def require_complex_arrays() -> None:
    import safetensors  # noqa: F401

    versions.require("a complex array in a checkpoint", "safetensors", _COMPLEX)


def in_order(itemsizes: Mapping[str, int]) -> list[str]:
    """Returns the keys in the order of writing: wide dtypes first, so that all are aligned."""
    return sorted(itemsizes, key=lambda key: -itemsizes[key])


def header(specs: Mapping[str, Spec], metadata: Mapping[str, str]) -> bytes:
    """Returns the bytes that come before the arrays, which follow in the order of `specs`."""
    items: dict[str, Any] = {"__metadata__": metadata}
    start = 0
    for key, (code, shape, itemsize) in specs.items():
        stop = start + math.prod(shape) * itemsize
        items[key] = {"dtype": code, "shape": shape, "data_offsets": (start, stop)}
        start = stop
    data = json.dumps(items, separators=(",", ":"), ensure_ascii=False).encode()
    data += b" " * (-len(data) % 8)
    return len(data).to_bytes(8, "little") + data


def raw(array: np.ndarray) -> Any:
    """Returns the array's bytes as a file has them. It copies only if they lie otherwise."""
    little = array.astype(array.dtype.newbyteorder("<"), copy=False)
    return np.asarray(little, order="C").reshape(-1).view(np.uint8)
