"""A checkpoint's file: replaced in one step, and read only once it has been checked."""

import stat
import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import numpy as np

from tlx_optim.checkpoint import container, migrate
from tlx_optim.checkpoint.atomic import replacing
from tlx_optim.checkpoint.container import LazyArray
from tlx_optim.checkpoint.entry import Entry
from tlx_optim.checkpoint.metadata import Metadata, encode, gradient_key, slot_key, tensor_key
from tlx_optim.common import versions
from tlx_optim.ir.packing import unpacked
from tlx_optim.ir.slots import SCALES

METADATA_KEY = "tlx_optim"
CHECKSUMS_KEY = "tlx_optim_crc32"
MAX_HEADER_BYTES = 32 * 2**20
_DIGITS = 8


class Checkpoint:
    """An open checkpoint whose metadata is sound and agrees with its arrays."""

    def __init__(self, handle: container.Container) -> None:
        self._handle, header = handle, handle.metadata
        if METADATA_KEY not in header:
            raise ValueError("it is damaged: its metadata is missing")
        upgraded = migrate.upgrade(header[METADATA_KEY])
        self.metadata, self.format_version = upgraded.metadata, upgraded.version
        expected = upgraded.arrays
        for key in sorted(expected.keys() ^ handle.arrays.keys()):
            fault = "is missing" if key in expected else "is not in its metadata"
            raise ValueError(f"the array {key!r:.200} {fault}")
        for key, (shape, dtypes) in expected.items():
            array = handle.arrays[key]
            if tuple(array["shape"]) != shape:
                raise ValueError(f"the array {key!r:.200} does not have its stated shape {shape}")
            if array["dtype"] not in dtypes:
                raise ValueError(f"the array {key!r:.200} is {array['dtype']}, not {dtypes[0]}")
        self._checksums: dict[str, str] = {}
        if upgraded.must_have_checksums or CHECKSUMS_KEY in header:
            text = header.get(CHECKSUMS_KEY, "")
            first, *rest = (text[i : i + _DIGITS] for i in range(0, max(len(text), 1), _DIGITS))
            if first != _checksum(header[METADATA_KEY].encode()) or len(rest) != len(expected):
                raise ValueError("it is damaged: its metadata does not have its checksum")
            self._checksums = dict(zip(sorted(expected), rest))
        self.keys = list(expected)
        self._entries = _laid_out_arrays(self.metadata)
        #: For each slot of 8 or 16 bits, the key of its scales, which only 8-bit slots use.
        self._scales = {
            slot_key(entry.name, slot): slot_key(entry.name, slot + SCALES)
            for entry in self.metadata.entries
            for slot in self.metadata.slot_dtypes(entry)
        }

    def array(self, key: str) -> np.ndarray:
        """Returns an array as the saved model held it. bfloat16 and small slots come as float32."""
        array = self._stored(key)
        if key in self._entries:
            entry = self._entries[key]
            array = entry.layout.undo(array, entry.model_shape)
        if key in self._scales:
            return unpacked(array, partial(self._stored, self._scales[key]))
        return container.decoded(array, container.DTYPES[self._handle.arrays[key]["dtype"]])

    def verify(self) -> None:
        """Reads every array, and raises a ValueError if one is not as it was written."""
        for key in self.keys:
            self._stored(key)

    def _stored(self, key: str) -> np.ndarray:
        array = self._handle.read(key)
        if self._checksums and _checksum(container.raw(array)) != self._checksums[key]:
            raise ValueError(f"it is damaged: the array {key!r:.200} does not have its checksum")
        return array


def _laid_out_arrays(metadata: Metadata) -> dict[str, Entry]:
    """Returns the key of each array that is stored in a tensor's layout, with that tensor."""
    arrays: dict[str, Entry] = {}
    for entry in metadata.entries:
        own_shapes = metadata.slot_shapes(entry)
        slots = [slot_key(entry.name, x) for x in metadata.slots(entry) if x not in own_shapes]
        arrays |= dict.fromkeys([tensor_key(entry.name), gradient_key(entry.name), *slots], entry)
    return arrays


@contextmanager
def open_if_ours(path: Path) -> Iterator[Checkpoint | None]:
    """Opens a checkpoint, or yields None if another tool wrote the file."""
    with ExitStack() as stack:
        checkpoint = None
        try:
            if _is_safetensors(path):
                handle = stack.enter_context(container.opened(path))
                if handle.metadata.keys() & {METADATA_KEY, CHECKSUMS_KEY}:
                    checkpoint = Checkpoint(handle)
        except ValueError as error:
            raise ValueError(f"cannot read {str(path)!r}: {error}") from None
        yield checkpoint


@contextmanager
def read(path: Path) -> Iterator[Checkpoint]:
    """Opens a checkpoint. Any other file is a ValueError."""
    with open_if_ours(path) as checkpoint:
        if checkpoint is None:
            raise ValueError(f"cannot read {str(path)!r}: tlx_optim.save did not write it")
        yield checkpoint


def write(path: Path, metadata: Metadata, arrays: Mapping[str, LazyArray]) -> None:
    """Replaces `path` in one step, and only by a complete file that `read` accepts.

    The arrays come as the model holds them. They are read once each, in `container.in_order`.
    """
    if any(array.dtype == "complex64" for array in arrays.values()):
        import safetensors  # noqa: F401

        versions.require("a complex array in a checkpoint", "safetensors", container.COMPLEX_SINCE)
    entries = _laid_out_arrays(metadata)
    arrays = {key: _laid_out(x, entries[key]) if key in entries else x for key, x in arrays.items()}
    with replacing(path) as draft:
        text, checksums = encode(metadata), dict.fromkeys(sorted(arrays), "0" * _DIGITS)
        size = len(_header(text, arrays, checksums))
        if size - 8 > MAX_HEADER_BYTES:
            raise ValueError(
                f"its header would have {size - 8} bytes for {len(metadata.entries)} tensors, over "
                f"the limit of {MAX_HEADER_BYTES} (32 MiB). Save the model in several files"
            )
        with draft.open("wb") as stream:
            stream.seek(size)
            for key in container.in_order(arrays):
                data = container.bytes_of(key, arrays[key])
                checksums[key] = _checksum(data)
                stream.write(data)
                del data  # It must not be held while the next array is made.
            stream.seek(0)
            stream.write(_header(text, arrays, checksums))
        with read(draft):
            pass


def _laid_out(array: LazyArray, entry: Entry) -> LazyArray:
    return LazyArray(entry.shape, array.dtype, lambda: entry.layout.apply(array.read()))


def _header(text: str, arrays: Mapping[str, LazyArray], checksums: Mapping[str, str]) -> bytes:
    sums = "".join([_checksum(text.encode()), *checksums.values()])
    return container.header(arrays, {METADATA_KEY: text, CHECKSUMS_KEY: sums})


def _checksum(data: bytes | memoryview) -> str:
    return f"{zlib.crc32(data):0{_DIGITS}x}"


def _is_safetensors(path: Path) -> bool:
    """Judges by the first bytes. A file that cannot be read in any format is a ValueError."""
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
        return False
    if size > MAX_HEADER_BYTES:
        raise ValueError(f"its header has {size} bytes, over the limit of {MAX_HEADER_BYTES}")
    if 8 + size > status.st_size:
        raise ValueError("it is truncated within its header")
    return True
