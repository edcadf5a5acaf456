"""A checkpoint's file: replaced in one step, and read only once it has been checked."""

import os
import stat
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from tlx_optim.checkpoint import container
from tlx_optim.checkpoint.atomic import replacing
from tlx_optim.checkpoint.metadata import Metadata, decode, encode, slot_key, tensor_key
from tlx_optim.common.deferred import Deferred
from tlx_optim.ir.packing import unpacked
from tlx_optim.ir.slots import SCALES
from tlx_optim.port.allow import Doubt

METADATA_KEY = "tlx_optim"
CHECKSUMS_KEY = "tlx_optim_crc32"
MAX_HEADER_BYTES = 32 * 2**20
_DIGITS = 8


class ForeignFileError(ValueError):
    """`tlx_optim.save` did not write the file. It may be another tool's."""


class Source(Protocol):
    """An open file of weights, ours or another tool's."""

    metadata: Metadata
    #: What had to be guessed to read it.
    doubts: Sequence[Doubt]
    #: What it holds besides the weights, and was not read.
    warnings: Sequence[str]
    #: What was assumed with good reason. Each becomes a note in the report.
    notes: Sequence[str]

    def array(self, key: str) -> np.ndarray:
        """The array under one of the keys of `metadata.arrays()`. bfloat16 comes as float32."""

    def verify(self) -> None:
        """Raise a ValueError if some array cannot be read, or is not as it was written."""


@dataclass
class Derived:
    """A `Source` whose arrays are computed from those of another."""

    metadata: Metadata
    read: Callable[[str], np.ndarray]
    check: Callable[[], None]
    doubts: Sequence[Doubt]
    warnings: Sequence[str]
    notes: Sequence[str]

    def array(self, key: str) -> np.ndarray:
        return self.read(key)

    def verify(self) -> None:
        self.check()


class Reader:
    """An open checkpoint whose metadata is sound and agrees with its arrays."""

    doubts: Sequence[Doubt] = ()
    warnings: Sequence[str] = ()
    notes: Sequence[str] = ()

    def __init__(self, handle: container.Container) -> None:
        header = handle.metadata
        if METADATA_KEY not in header:
            if CHECKSUMS_KEY in header:
                raise ValueError("it is damaged: its metadata is missing")
            raise ForeignFileError("it is a safetensors file, but tlx_optim.save did not write it")
        self.metadata = decode(header[METADATA_KEY])
        self._handle = handle
        expected = self.metadata.arrays()
        for key in sorted(expected.keys() ^ handle.arrays.keys()):
            fault = "is missing" if key in expected else "is not in its metadata"
            raise ValueError(f"the array {key!r:.200} {fault}")
        for key, (shape, dtypes) in expected.items():
            array = handle.arrays[key]
            if tuple(array["shape"]) != shape:
                raise ValueError(f"the array {key!r:.200} does not have its stated shape {shape}")
            if array["dtype"] not in dtypes:
                raise ValueError(f"the array {key!r:.200} is {array['dtype']}, not {dtypes[0]}")
        #: The tensor of each small slot, and the key of any scales.
        self._small = {
            slot_key(entry.name, slot): (entry, slot_key(entry.name, slot + SCALES))
            for entry in self.metadata.entries
            for slot in self.metadata.slot_dtypes(entry)
        }
        self._checksums: dict[str, str] = {}
        if self.metadata.version > 1 or CHECKSUMS_KEY in header:
            text = header.get(CHECKSUMS_KEY, "")
            first, *rest = (text[i : i + _DIGITS] for i in range(0, max(len(text), 1), _DIGITS))
            if first != _checksum(header[METADATA_KEY].encode()) or len(rest) != len(expected):
                raise ValueError("it is damaged: its metadata does not have its checksum")
            self._checksums = dict(zip(sorted(expected), rest))

    def array(self, key: str) -> np.ndarray:
        """A small slot comes unpacked. Its blocks run in the order that the saved model had."""
        if key not in self._small:
            return container.decoded(self._stored(key), self._dtype(key))
        entry, scales = self._small[key]
        native = entry.to_native(self._stored(key))
        return entry.to_stored(unpacked(native, partial(self._stored, scales)))

    def _dtype(self, key: str) -> str:
        return container.DTYPES[self._handle.arrays[key]["dtype"]]

    def _stored(self, key: str) -> np.ndarray:
        array = self._handle.read(key, container.encoding(self._dtype(key)))
        if self._checksums and _checksum(container.raw(array)) != self._checksums[key]:
            raise ValueError(f"it is damaged: the array {key!r:.200} does not have its checksum")
        return array

    def verify(self) -> None:
        for key in self.metadata.arrays():
            self._stored(key)


@contextmanager
def read(path: str | os.PathLike[str]) -> Iterator[Reader]:
    path = Path(path)
    with ExitStack() as stack:
        try:
            _check_header(path)
            reader = Reader(stack.enter_context(container.opened(path)))
        except ValueError as error:
            kind = ForeignFileError if isinstance(error, ForeignFileError) else ValueError
            raise kind(f"cannot read {str(path)!r}: {error}") from None
        yield reader


def in_order(arrays: Mapping[str, Deferred]) -> list[str]:
    """The order in which `write` reads them."""
    return container.in_order({key: array.dtype.itemsize for key, array in arrays.items()})


def write(path: Path, metadata: Metadata, arrays: Mapping[str, Deferred]) -> None:
    """Replace `path` in one step, and only by a complete file that `read` accepts.

    The model's tensors come in their `container.encoding`.
    """
    if any(array.dtype.kind == "c" for array in arrays.values()):
        container.require_complex_arrays()
    with replacing(path) as draft:
        text, specs = encode(metadata), _specs(metadata, arrays)
        checksums = dict.fromkeys(sorted(arrays), "0" * _DIGITS)
        size = len(_header(text, specs, checksums))
        if size - 8 > MAX_HEADER_BYTES:
            raise ValueError(
                f"its header would have {size - 8} bytes for {len(metadata.entries)} tensors, over "
                f"the limit of {MAX_HEADER_BYTES} (32 MiB). Save the model in several files"
            )
        with draft.open("wb") as stream:
            stream.seek(size)
            for key in specs:
                data = container.raw(arrays[key].read())
                checksums[key] = _checksum(data)
                stream.write(data)
                del data
            stream.seek(0)
            stream.write(_header(text, specs, checksums))
        with read(draft):
            pass


def _specs(metadata: Metadata, arrays: Mapping[str, Deferred]) -> dict[str, container.Spec]:
    # Only its entry tells a bfloat16 tensor from one of uint16.
    dtypes, specs = {tensor_key(entry.name): entry.dtype for entry in metadata.entries}, {}
    for key in in_order(arrays):
        array = arrays[key]
        code = container.CODES[dtypes.get(key, array.dtype.name)]
        specs[key] = container.Spec(code, array.shape, array.dtype.itemsize)
    return specs


def _header(text: str, specs: Mapping[str, container.Spec], checksums: Mapping[str, str]) -> bytes:
    sums = "".join([_checksum(text.encode()), *checksums.values()])
    return container.header(specs, {METADATA_KEY: text, CHECKSUMS_KEY: sums})


def _checksum(data: Any) -> str:
    return f"{zlib.crc32(data):0{_DIGITS}x}"


def _check_header(path: Path) -> None:
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise ValueError("it is not a regular file")
    with path.open("rb") as stream:
        start = stream.read(9)
    if len(start) < 9:
        raise ValueError(f"it is truncated: it has only {len(start)} bytes")
    size = int.from_bytes(start[:8], "little")
    # No header is as long as 4 GiB, so other formats that have a brace here are told apart.
    if start[8:] != b"{" or size >= 2**32:
        raise ForeignFileError("it is not a safetensors file, so tlx_optim.save did not write it")
    if size > MAX_HEADER_BYTES:
        raise ValueError(f"its header has {size} bytes, over the limit of {MAX_HEADER_BYTES}")
    if 8 + size > status.st_size:
        raise ValueError("it is truncated within its header")
