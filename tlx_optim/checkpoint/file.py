"""The safetensors file: an atomic write, and a read that checks before it trusts."""

import errno
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from tlx_optim.checkpoint.metadata import Metadata, decode, encode
from tlx_optim.checkpoint.text import printable

METADATA_KEY = "tlx_optim"
MAX_HEADER_BYTES = 32 * 2**20
#: How network and FUSE disks say that they do not allow, or do not have, chmod or fsync.
_REFUSALS = {"EPERM", "EACCES", "EINVAL", "EBADF", "ENOSYS", "ENOTSUP", "EOPNOTSUPP"}


class Reader:
    """An open checkpoint whose metadata is sound and agrees with its arrays."""

    def __init__(self, handle: Any) -> None:
        text = (handle.metadata() or {}).get(METADATA_KEY)
        if text is None:
            raise ValueError("it is a safetensors file, but tlx_optim.save did not write it")
        self.metadata = decode(text)
        self._handle = handle
        expected = self.metadata.arrays()
        for key in sorted(expected.keys() ^ set(handle.keys())):
            fault = "is missing" if key in expected else "is not in its metadata"
            raise ValueError(f"the array {key!r:.200} {fault}")
        for key, (shape, dtypes) in expected.items():
            array = handle.get_slice(key)
            if tuple(array.get_shape()) != shape:
                raise ValueError(f"the array {key!r:.200} does not have its stated shape {shape}")
            if array.get_dtype() not in dtypes:
                raise ValueError(f"the array {key!r:.200} is {array.get_dtype()}, not {dtypes[0]}")

    def array(self, key: str) -> np.ndarray:
        from safetensors import SafetensorError

        try:
            return self._handle.get_tensor(key)
        except SafetensorError as error:
            raise OSError(f"cannot read the array {key!r}: {printable(str(error))}") from None


@contextmanager
def read(path: str | os.PathLike[str]) -> Iterator[Reader]:
    from safetensors import SafetensorError, safe_open

    path = Path(path)
    with ExitStack() as stack:
        try:
            _check_header(path)
            # Mapping the file would keep a second copy of it resident.
            reader = Reader(stack.enter_context(safe_open(path, "np", backend="pread")))
        except SafetensorError as error:
            cause = f"it is truncated or damaged ({printable(str(error)):.200})"
            raise ValueError(f"cannot read {str(path)!r}: {cause}") from None
        except ValueError as error:
            raise ValueError(f"cannot read {str(path)!r}: {error}") from None
        yield reader


def write(path: Path, metadata: Metadata, arrays: Mapping[str, np.ndarray]) -> None:
    """Replace `path` in one step, and only by a complete file that `read` accepts."""
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    path = path.resolve()  # Keep a symbolic link, and replace the file that it points to.
    if path.exists() and not path.is_file():
        raise ValueError(f"cannot save to {str(path)!r}: it is not a regular file")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot save to {str(path)!r}: its folder does not exist")
    # A network disk may refuse to remove the folder, which is no reason to fail a finished save.
    with tempfile.TemporaryDirectory(
        prefix=".tlx_optim-partial-", dir=path.parent, ignore_cleanup_errors=True
    ) as folder:
        draft = Path(folder, "draft")
        try:
            save_file(dict(arrays), draft, {METADATA_KEY: encode(metadata)})
            with read(draft):
                pass
        except (SafetensorError, ValueError) as error:
            kind = OSError if isinstance(error, SafetensorError) else ValueError
            raise kind(f"cannot save to {str(path)!r}: {error}") from None
        _sync(draft, os.O_RDWR)
        # safetensors makes its file private. Give it the old file's mode, or a new file's.
        ordinary = Path(folder, "ordinary")
        ordinary.touch()
        with _where_supported():
            shutil.copymode(path if path.exists() else ordinary, draft)
        os.replace(draft, path)
    if os.name == "posix":
        _sync(path.parent, os.O_RDONLY)


@contextmanager
def _where_supported() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if errno.errorcode.get(error.errno or 0) not in _REFUSALS:
            raise


@_where_supported()
def _sync(path: Path, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _check_header(path: Path) -> None:
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise ValueError("it is not a regular file")
    with path.open("rb") as stream:
        start = stream.read(9)
    if len(start) < 9:
        raise ValueError(f"it is truncated: it has only {len(start)} bytes")
    if start[8:] != b"{":
        raise ValueError("it is not a safetensors file, so tlx_optim.save did not write it")
    size = int.from_bytes(start[:8], "little")
    if size > MAX_HEADER_BYTES:
        raise ValueError(f"its header has {size} bytes, over the limit of {MAX_HEADER_BYTES}")
    if 8 + size > status.st_size:
        raise ValueError("it is truncated within its header")
