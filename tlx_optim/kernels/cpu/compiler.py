"""Compile generated source with Numba, and keep the result on disk."""

import contextlib
import hashlib
import os
import pickle
import sys
import tempfile
import types
from collections.abc import Callable
from functools import cache
from pathlib import Path

import numba

from tlx_optim.ir import blocks, operations, rounding
from tlx_optim.kernels.cpu import intrinsics, noise, tiles

#: The modules whose numbers the intrinsics hold.
_CONSTANTS = blocks, operations, rounding
_INTEGERS, _FLOATS = numba.int64[:, ::1], numba.float64[:, ::1]
_SIGNATURE = numba.void(_INTEGERS, _INTEGERS, _FLOATS, _FLOATS, _FLOATS, numba.int64[::1])


@cache
def compiled(source: str) -> Callable[..., None]:
    """The function `kernel` of `source`. It releases the GIL, and uses no threads of its own."""
    inlined = [Path(str(x.__file__)).read_bytes() for x in (intrinsics, noise, tiles, *_CONSTANTS)]
    digest = hashlib.sha256(b"".join([*inlined, source.encode()])).hexdigest()
    name = f"tlx_optim_kernel_{digest[:24]}"
    try:
        path = _saved(_cache_folder() / f"{name}.py", source)
    except OSError:
        return _build(name, source, None)
    try:
        return _build(name, source, path)
    except (OSError, EOFError, RuntimeError, pickle.UnpicklingError):
        # Numba cannot write its cache, or finds it damaged. The next process gets a clean start.
        for entry in path.parent.glob(f"__pycache__/{name}.*"):
            with contextlib.suppress(OSError):
                entry.unlink()
        return _build(name, source, None)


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
    if not path.is_file():
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, path.name)
            draft.write_text(source)
            # With one fixed time, processes that race to write the file agree on its stamp.
            os.utime(draft, (1e9, 1e9))
            draft.replace(path)
    return path


def _build(name: str, source: str, path: Path | None) -> Callable[..., None]:
    module = sys.modules[name] = types.ModuleType(name)
    exec(compile(source, str(path or f"<{name}>"), "exec"), module.__dict__)
    # With Python's error model a division checks for zero, and the loop is not vectorised.
    options = {"nogil": True, "error_model": "numpy", "boundscheck": False}
    return numba.njit(_SIGNATURE, cache=path is not None, **options)(module.kernel)
