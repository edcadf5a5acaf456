"""The safetensors container, read and written an array at a time.

The safetensors package only checks a file. Its own reader would keep a second copy of the file in
memory and cannot give NumPy bfloat16, and its writer needs every array in memory at once.
"""

import json
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from tlx_optim.common import versions
from tlx_optim.common.copying import copied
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
COMPLEX_SINCE = "0.7"
#: Arrays are written and checked in chunks of this many bytes, which stay in the processor's cache.
CHUNK_BYTES = 2**20
_UNKNOWN_DTYPE = "InvalidHeaderDeserialization|unknown variant"


@dataclass(frozen=True)
class LazyArray:
    """An array of a file, which is made only when it is needed."""

    shape: tuple[int, ...]
    #: The dtype's name, which may be "bfloat16".
    dtype: str
    #: Makes the array, with bfloat16 as float32. One that is only to be written may give its bits.
    read: Callable[[], np.ndarray]


class Container:
    """An open file whose header the safetensors package has accepted."""

    def __init__(self, streams: Sequence[BinaryIO]) -> None:
        """`streams` are on the same file: one for each thread that may read at a time."""
        stream, self._streams = streams[0], list(reversed(streams))
        size = int.from_bytes(stream.read(8), "little")
        self._start = 8 + size
        #: The "dtype", "shape" and "data_offsets" of each array.
        self.arrays: dict[str, dict[str, Any]] = json.loads(stream.read(size))
        self.metadata: dict[str, str] = self.arrays.pop("__metadata__", None) or {}

    def read(self, key: str) -> np.ndarray:
        """Returns an array in the `encoding` of its dtype."""
        item = self.arrays[key]
        array = np.empty(item["shape"], encoding(DTYPES[item["dtype"]]))
        self._fill(array, key, item["data_offsets"][0])
        return array

    def size(self, key: str) -> int:
        """Returns the number of an array's bytes."""
        start, stop = self.arrays[key]["data_offsets"]
        return stop - start

    def chunks(self, key: str, memory: np.ndarray | None = None) -> Iterator[np.ndarray]:
        """Reads an array a chunk at a time: into `memory`, if given, which must be in C order."""
        first, stop = self.arrays[key]["data_offsets"]
        flat = None if memory is None else memory.reshape(-1).view(np.uint8)
        for start in range(0, stop - first, CHUNK_BYTES):
            size = min(CHUNK_BYTES, stop - first - start)
            chunk = np.empty(size, np.uint8) if flat is None else flat[start : start + size]
            self._fill(chunk, key, first + start)
            yield chunk

    def _fill(self, array: np.ndarray, key: str, start: int) -> None:
        stream = self._streams.pop()
        try:
            stream.seek(self._start + start)
            size = stream.readinto(array)  # type: ignore[attr-defined]
        finally:
            self._streams.append(stream)
        if size != array.nbytes:
            raise OSError(f"cannot read the array {key!r:.200}: the file has become shorter")


@contextmanager
def opened(path: Path, threads: int = 1) -> Iterator[Container]:
    """Opens a safetensors file for so many threads. A damaged one is a ValueError."""
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "np"):
            pass
    except SafetensorError as error:
        cause = f"it is truncated or damaged ({printable(str(error)):.200})"
        knows_complex = versions.is_at_least("safetensors", COMPLEX_SINCE)
        if not knows_complex and re.search(_UNKNOWN_DTYPE, str(error)):
            cause += (
                f", or it holds a complex array, which takes safetensors {COMPLEX_SINCE} or later"
            )
        raise ValueError(cause) from None
    with ExitStack() as stack:
        yield Container([stack.enter_context(path.open("rb")) for _ in range(threads)])


@cache
def encoding(dtype: str) -> np.dtype:
    """Returns the NumPy dtype that holds the bytes of `dtype`. For bfloat16 that is uint16."""
    return np.dtype("uint16" if dtype == "bfloat16" else dtype).newbyteorder("<")


def decoded(array: np.ndarray, dtype: str) -> np.ndarray:
    """Returns the values of an array in the `encoding` of `dtype`. bfloat16 becomes float32."""
    # A parser may give bfloat16 as any dtype of two bytes.
    return from_bits(array.view("<u2")) if dtype == "bfloat16" else array.astype(dtype, copy=False)


def encoded(values: np.ndarray, dtype: str) -> np.ndarray:
    """Returns `values` in the `encoding` of `dtype`: the inverse of `decoded`. Bits stay bits."""
    if dtype == "bfloat16" and values.dtype != np.uint16:
        values = bits_of_bfloat16(np.asarray(values, np.float32))
    return np.asarray(values, encoding(dtype), order="C")


def in_order(arrays: Mapping[str, LazyArray]) -> list[str]:
    """Returns the keys in the order of writing: wide dtypes first, so that all are aligned."""
    return sorted(arrays, key=lambda key: -encoding(arrays[key].dtype).itemsize)


def header(arrays: Mapping[str, LazyArray], metadata: Mapping[str, str]) -> bytes:
    """Returns the bytes that come before the arrays, which follow `in_order`."""
    items: dict[str, object] = {"__metadata__": metadata}
    start = 0
    for key in in_order(arrays):
        shape, dtype = arrays[key].shape, arrays[key].dtype
        stop = start + math.prod(shape) * encoding(dtype).itemsize
        items[key] = {"dtype": CODES[dtype], "shape": shape, "data_offsets": (start, stop)}
        start = stop
    data = json.dumps(items, separators=(",", ":"), ensure_ascii=False).encode()
    data += b" " * (-len(data) % 8)
    return len(data).to_bytes(8, "little") + data


def copy_header(original: Path, path: Path) -> dict[str, int]:
    """Starts a file with the header of another. Returns where each array's bytes are to go."""
    with opened(original) as file, original.open("rb") as stream:
        path.write_bytes(stream.read(file._start))
        return {key: file._start + item["data_offsets"][0] for key, item in file.arrays.items()}


def chunks_of(key: str, array: LazyArray) -> Iterator[memoryview]:
    """Makes an array, and yields its bytes as a file has them, in chunks.

    Each chunk is a copy, so it keeps its checksum even if another thread changes the tensor.
    """
    value = array.read()
    if value.shape != array.shape:
        raise ValueError(f"{key!r} has the shape {value.shape}, not {array.shape}")
    for part in _cut(value):
        yield encoded(copied(part), array.dtype).reshape(-1).view(np.uint8).data


def _cut(array: np.ndarray) -> Iterator[np.ndarray]:
    if array.nbytes <= CHUNK_BYTES:
        yield array
    elif rows := CHUNK_BYTES // (array.nbytes // len(array)):
        yield from (array[start : start + rows] for start in range(0, len(array), rows))
    else:
        for row in array:
            yield from _cut(row)
