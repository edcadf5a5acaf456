"""Compile generated source with Numba, and keep the result on disk."""

import contextlib
import hashlib
import os
import sys
import tempfile
import types
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import numba

from tlx_optim.ir import blocks, operations, rounding
from tlx_optim.kernels.cpu import intrinsics, tiles

#: A generated kernel. `source.HEADER` shows its arguments.
Compiled = Callable[..., None]

#: The modules whose numbers the intrinsics hold.
_CONSTANTS = blocks, operations, rounding
_INTEGERS, _FLOATS = numba.int64[:, ::1], numba.float64[:, ::1]
_SIGNATURE = numba.void(_INTEGERS, _INTEGERS, _FLOATS, _FLOATS, _FLOATS, numba.int64[::1])


@cache
def compiled(source: str) -> Compiled:
    """The function `kernel` of `source`. It releases the GIL, and uses no threads of its own."""
    inlined = [Path(str(x.__file__)).read_bytes() for x in (intrinsics, tiles, *_CONSTANTS)]
    digest = hashlib.sha256(b"".join([*inlined, source.encode()])).hexdigest()
    name = f"tlx_optim_kernel_{digest[:24]}"
    try:
        return _from_disk(name, source)
    except (OSError, RuntimeError):  # Numba raises the latter if it has no folder to write to.
        return _ready(_declared(name, source, None))


def _from_disk(name: str, source: str) -> Compiled:
    """Numba runs whatever its cache holds, so each of its files is checked against a checksum.

    A checksum is the name of an empty file, so processes that race cannot damage each other's.
    """
    kernel = _declared(name, source, _saved(_cache_folder() / f"{name}.py", source))
    folder = Path(kernel.stats.cache_path)
    entries = partial(folder.glob, f"{name}.*.nb[ic]")
    if not all(_checksum_file(entry).exists() for entry in entries()):
        for entry in [*entries(), *folder.glob(f"{name}.*.sha256")]:
            entry.unlink(missing_ok=True)
    _ready(kernel)
    if kernel.stats.cache_misses:
        with contextlib.suppress(OSError):
            for entry in entries():
                _checksum_file(entry).touch()
    return kernel


def _checksum_file(entry: Path) -> Path:
    digest = hashlib.sha256(entry.read_bytes()).hexdigest()
    return entry.with_name(f"{entry.name}.{digest[:24]}.sha256")


def _cache_folder() -> Path:
    chosen = os.environ.get("TLX_OPTIM_CACHE")
    if chosen:
        return Path(chosen).absolute()
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    if not os.path.isabs(home):
        raise FileNotFoundError("there is no home folder to keep compiled kernels in")
    return Path(home, "tlx_optim")


def _saved(path: Path, source: str) -> Path:
    """Numba caches a function beside its file, and for as long as the file is unchanged."""
    if not path.is_file() or path.read_bytes() != source.encode():
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, path.name)
            draft.write_bytes(source.encode())
            # With one fixed time, processes that race to write the file agree on its stamp.
            os.utime(draft, (1e9, 1e9))
            draft.replace(path)
    return path


def _declared(name: str, source: str, path: Path | None) -> Any:
    """A Numba function that is not yet compiled. With a `path`, it is cached beside that."""
    module = sys.modules[name] = types.ModuleType(name)
    exec(compile(source, str(path or f"<{name}>"), "exec"), module.__dict__)
    # With Python's error model a division checks for zero, and the loop is not vectorised.
    options = {"nogil": True, "error_model": "numpy", "boundscheck": False}
    return numba.njit(cache=path is not None, **options)(module.kernel)


def _ready(kernel: Any) -> Compiled:
    kernel.compile(_SIGNATURE)
    kernel.disable_compile()
    return kernel
