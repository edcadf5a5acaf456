"""A checkpoint's file: replaced in one step, and read only once it has been checked."""

import stat
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from zlib_ng.zlib_ng import crc32

from tlx_optim.checkpoint import container, migrate
from tlx_optim.checkpoint.atomic import DraftStream, replacing
from tlx_optim.checkpoint.container import LazyArray
from tlx_optim.checkpoint.entry import Entry
from tlx_optim.checkpoint.metadata import Metadata, encode, gradient_key, slot_key, tensor_key
from tlx_optim.common import versions
from tlx_optim.common.deferred import FindMemory
from tlx_optim.common.threads import THREADS, run_in_threads
from tlx_optim.ir.packing import unpacked
from tlx_optim.ir.slots import SCALES

METADATA_KEY = "tlx_optim"
CHECKSUMS_KEY = "tlx_optim_crc32"
MAX_HEADER_BYTES = 32 * 2**20
_DIGITS = 8
#: A smaller array is read sooner than a thread could take it over.
_LARGE_BYTES = 2**17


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
            if first != _checksum([header[METADATA_KEY].encode()]) or len(rest) != len(expected):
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
        array = self.encoded(key)
        if key in self._scales:
            return unpacked(array, partial(self._stored, self._scales[key]))
        return container.decoded(array, container.DTYPES[self._handle.arrays[key]["dtype"]])

    def encoded(self, key: str) -> np.ndarray:
        """Returns an array in the saved model's layout and the file's `container.encoding`."""
        array, entry = self._stored(key), self._entries.get(key)
        return array if entry is None else entry.layout.undo(array, entry.model_shape)

    def is_bfloat16(self, key: str) -> bool:
        code = self._handle.arrays[key]["dtype"]
        return code == "BF16" or (code == "U16" and key in self._scales)

    def verify(self) -> None:
        """Reads every array, and raises a ValueError if one is not as it was written."""
        large = []
        for key in self.keys:
            if self._handle.size(key) < _LARGE_BYTES:
                self._stored(key)
            else:
                large.append(partial(self._check, key, self._handle.chunks(key)))
        run_in_threads(large)

    def filler(self, key: str, find_memory: FindMemory) -> Callable[[], None] | None:
        """Returns a call that reads an array straight into a tensor, and may run in any thread.

        Returns None for a small array, and for one that the tensor does not hold as the file does.
        """
        if key in self._entries or self._handle.size(key) < _LARGE_BYTES:
            return None
        memory, item = find_memory(), self._handle.arrays[key]
        stored = container.encoding(container.DTYPES[item["dtype"]]), tuple(item["shape"])
        if memory is None or (memory.dtype, memory.shape) != stored:
            return None
        return partial(self._check, key, self._handle.chunks(key, memory))

    def _stored(self, key: str) -> np.ndarray:
        array = self._handle.read(key)
        self._check(key, [array])
        return array

    def _check(self, key: str, chunks: Iterable[np.ndarray]) -> None:
        found = _checksum(chunks)
        if self._checksums and found != self._checksums[key]:
            raise ValueError(f"it is damaged: the array {key!r:.200} does not have its checksum")


def _laid_out_arrays(metadata: Metadata) -> dict[str, Entry]:
    """Returns the key of each array that a tensor's layout rearranges, with that tensor."""
    arrays: dict[str, Entry] = {}
    for entry in metadata.entries:
        if entry.is_stored_as_held:
            continue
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
                handle = stack.enter_context(container.opened(path, THREADS))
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


def write(
    path: Path,
    metadata: Metadata,
    arrays: Mapping[str, LazyArray],
    check: Callable[[], None] = lambda: None,
) -> None:
    """Replaces `path` in one step, and only by a complete file that `read` accepts.

    The arrays come as the model holds them. They are read once each, in `container.in_order`.
    After the last one `check` runs, and may raise to keep the old file.
    """
    if any(array.dtype == "complex64" for array in arrays.values()):
        import safetensors  # noqa: F401

        versions.require("a complex array in a checkpoint", "safetensors", container.COMPLEX_SINCE)
    entries = _laid_out_arrays(metadata)
    arrays = {key: _laid_out(x, entries[key]) if key in entries else x for key, x in arrays.items()}
    with replacing(path) as draft:
        text, checksums = encode(metadata), dict.fromkeys(sorted(arrays), "0" * _DIGITS)
        blank = _sums(text, checksums)
        header = container.header(arrays, {CHECKSUMS_KEY: blank, METADATA_KEY: text})
        if len(header) - 8 > MAX_HEADER_BYTES:
            raise ValueError(
                f"its header would have {len(header) - 8} bytes for {len(metadata.entries)} "
                f"tensors, over the limit of {MAX_HEADER_BYTES} (32 MiB). Save the model in "
                "several files"
            )
        with DraftStream(draft) as stream:
            stream.write(header)
            for key in container.in_order(arrays):
                checksums[key] = _checksum(_written(container.chunks_of(key, arrays[key]), stream))
            check()
            stream.seek(header.index(blank.encode()))
            stream.write(_sums(text, checksums).encode())
        with read(draft):
            pass


def _laid_out(array: LazyArray, entry: Entry) -> LazyArray:
    return LazyArray(entry.shape, array.dtype, lambda: entry.layout.apply(array.read()))


def _written(chunks: Iterable[memoryview], stream: DraftStream) -> Iterator[memoryview]:
    for chunk in chunks:
        stream.write(chunk)
        yield chunk


def _sums(text: str, checksums: Mapping[str, str]) -> str:
    return "".join([_checksum([text.encode()]), *checksums.values()])


def _checksum(chunks: Iterable[Any]) -> str:
    """Returns the CRC-32 of some buffers. zlib-ng gives zlib's sum ten times as fast."""
    total = 0
    for chunk in chunks:
        total = crc32(chunk, total)
    return f"{total:0{_DIGITS}x}"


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
