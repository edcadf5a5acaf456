"""What `torch.save` writes, by way of PyTorch itself."""

import importlib
import io
import sys
import zipfile
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from types import ModuleType
from typing import BinaryIO

from tlx_optim.interface.registry import get_backend
from tlx_optim.port.files.stored import Array, Refusal, Stored
from tlx_optim.port.files.wrappers import unwrapped
from tlx_optim.port.formats.pickles import check_nesting
from tlx_optim.port.formats.unmapped import read_at

#: A magic number, a version, facts of the machine, the saved object, and its storages' keys.
_PICKLES_OF_OLD_FORMAT = 5


def read(path: Path, archive: zipfile.ZipFile | None, stack: ExitStack) -> Stored:
    def check() -> None:
        # PyTorch never tests these, and can be told to leave them at zero.
        name = archive.testzip() if archive and any(x.CRC for x in archive.infolist()) else None
        if name:
            raise Refusal(f"it is damaged: {name!r:.200} does not have its checksum")

    stream = stack.enter_context(path.open("rb"))
    if archive is None:
        for _ in range(_PICKLES_OF_OLD_FORMAT):
            check_nesting(stream)
    else:
        with archive.open(next(x for x in archive.namelist() if x.endswith("/data.pkl"))) as data:
            check_nesting(io.BytesIO(data.read()))
    first_storage = _first_storage(stream, archive) if archive else None
    arrays, warnings = unwrapped(_torch_files().load(path, stream, first_storage))
    return Stored("torch.save", arrays, "torch", warnings=warnings, check=check)


def _first_storage(stream: BinaryIO, archive: zipfile.ZipFile) -> int | None:
    """Returns where the first tensor's bytes lie, or None if they cannot be read in place."""
    members = archive.infolist()
    orders = [archive.read(x) for x in members if x.filename.endswith("/byteorder")]
    storages = [x for x in members if x.filename.split("/")[1:2] == ["data"] and x.file_size]
    is_compressed = any(x.compress_type != zipfile.ZIP_STORED for x in members)
    if is_compressed or not storages or orders not in ([], [sys.byteorder.encode()]):
        return None
    # A member's header has 30 bytes, and ends with the lengths of two more fields.
    header = min(x.header_offset for x in storages)
    return header + 30 + int(read_at(stream, header + 26, 4).view("<u2").sum())


def write(path: Path, arrays: Mapping[str, Array], framework: str) -> None:
    _torch_files().save(path, arrays)


def _torch_files() -> ModuleType:
    try:
        get_backend("torch")
    except RuntimeError as error:
        raise Refusal(f"PyTorch's format needs PyTorch, unlike .safetensors: {error}") from None
    return importlib.import_module("tlx_optim.port.formats.through_torch")
