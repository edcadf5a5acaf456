"""What `torch.save` writes, by way of PyTorch itself."""

import importlib
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tlx_optim.backends.registry import get_backend
from tlx_optim.interop.files.stored import Array, Refusal, Stored
from tlx_optim.interop.files.wrappers import unwrapped


def read(path: Path, archive: zipfile.ZipFile | None) -> Stored:
    def check() -> None:
        # PyTorch never tests these, and can be told to leave them at zero.
        if archive and any(x.CRC for x in archive.infolist()) and (name := archive.testzip()):
            raise Refusal(f"it is damaged: {name!r:.200} does not have its checksum")

    arrays, doubts = unwrapped(_torch_files().load(path, is_zipped=archive is not None))
    return Stored("torch.save", arrays, "torch", doubts=doubts, check=check)


def write(path: Path, arrays: Mapping[str, Array], framework: str) -> None:
    _torch_files().save(path, arrays)


def _torch_files() -> Any:
    try:
        get_backend("torch")
    except RuntimeError as error:
        raise Refusal(f"PyTorch's format needs PyTorch, unlike .safetensors: {error}") from None
    return importlib.import_module("tlx_optim.backends.torch.files")
