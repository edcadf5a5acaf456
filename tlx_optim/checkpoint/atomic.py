"""Replaces a file in one step, and only by a complete one. The same goes for a new folder."""

import errno
import io
import os
import secrets
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from tlx_optim.common.signals import uninterrupted

#: How network and FUSE disks say that they do not allow, or do not have, chmod or fsync.
_REFUSALS = {"EPERM", "EACCES", "EINVAL", "EBADF", "ENOSYS", "ENOTSUP", "EOPNOTSUPP"}
#: The disk is asked to start writing after this many bytes.
_BATCH = 2**22


class DraftStream(io.BufferedWriter):
    """A new file that the disk writes while it is filled, so that `fsync` has little left to do."""

    def __init__(self, path: Path) -> None:
        super().__init__(io.FileIO(path, "w"), buffer_size=2**17)
        self._unsent = 0

    def write(self, data: Any) -> int:
        size = super().write(data)
        self._unsent += size
        if self._unsent >= _BATCH:
            _release(self.fileno(), max(self.tell() - self._unsent, 0), self._unsent)
            self._unsent = 0
        return size


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields the path to write to. That file replaces `path` if the block raises nothing."""
    path = path.resolve()  # Keep a symbolic link, and replace the file that it points to.
    if path.exists() and not path.is_file():
        raise ValueError(f"cannot save to {str(path)!r}: it is not a regular file")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot save to {str(path)!r}: its folder does not exist")
    # The new file can have the memory in which the system caches the old one.
    with suppress(OSError), path.open("rb") as old:
        _release(old.fileno())
    with _hidden_folder(path.parent) as folder:
        draft = Path(folder, f"draft{path.suffix}")
        try:
            yield draft
        except (OSError, ValueError) as error:
            kind = OSError if isinstance(error, OSError) else ValueError
            raise kind(f"cannot save to {str(path)!r}: {error}") from error
        # Some writers make their file private or read-only. It gets the old mode, or a new file's.
        ordinary = Path(folder, "ordinary")
        ordinary.touch()
        with _where_supported():
            shutil.copymode(ordinary, draft)
        _sync(draft, os.O_RDWR)
        if path.exists():
            with _where_supported():
                shutil.copymode(path, draft)
        os.replace(draft, path)
    if os.name == "posix":
        _sync(path.parent, os.O_RDONLY)


@contextmanager
def filling(path: Path, last: str) -> Iterator[Path]:
    """Yields a folder to write to. Its files move to the folder `path` if nothing is raised.

    A new folder appears in one step. In one that exists the files are replaced, `last` at the end.
    """
    path = path.resolve()
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot save to {str(path)!r}: its folder does not exist")
    with _hidden_folder(path if path.exists() else path.parent) as hidden:
        drafts = Path(hidden, "drafts")
        drafts.mkdir()
        yield drafts
        files = sorted(drafts.iterdir(), key=lambda file: file.name == last)
        for file in files:
            _sync(file, os.O_RDWR)
        with uninterrupted():
            if path.exists():
                for file in files:
                    os.replace(file, path / file.name)
            else:
                os.replace(drafts, path)
    if os.name == "posix":
        _sync(path, os.O_RDONLY)
        _sync(path.parent, os.O_RDONLY)


@contextmanager
def _hidden_folder(parent: Path) -> Iterator[Path]:
    folder = parent / f".tlx_optim-partial-{secrets.token_hex(6)}"
    # `tempfile` always asks for 0o700. Windows turns that mode into an owner-only access list,
    # which a file inherits from the folder and keeps when it is moved out.
    folder.mkdir(0o777 if sys.platform == "win32" else 0o700)
    try:
        yield folder
    finally:
        # A network disk may refuse to remove it, which is no reason to fail a finished save.
        with suppress(OSError):
            for file in folder.iterdir():
                file.chmod(0o700)  # Windows does not delete a read-only file.
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def _where_supported() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if errno.errorcode.get(error.errno or 0) not in _REFUSALS:
            raise


@_where_supported()
def _release(descriptor: int, start: int = 0, size: int = 0) -> None:
    """Linux drops the cached pages that are on disk, and starts to write the others."""
    if sys.platform == "linux":
        os.posix_fadvise(descriptor, start, size, os.POSIX_FADV_DONTNEED)


@_where_supported()
def _sync(path: Path, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
