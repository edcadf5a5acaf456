"""Hand generated source to Triton, which compiles it on first use and keeps it on disk."""

import atexit
import hashlib
import linecache
import os
import shutil
import sys
import tempfile
import types
from functools import cache
from pathlib import Path
from typing import Any


@cache
def compiled(source: str) -> Any:
    """The Triton function `kernel` of `source`."""
    _ensure_writable_cache()
    name = f"tlx_optim_triton_{hashlib.sha256(source.encode()).hexdigest()[:24]}"
    # Triton reads a function's text through `inspect`, which looks here before it opens a file.
    path = f"{name}.py"
    linecache.cache[path] = len(source), None, source.splitlines(keepends=True), path
    module = sys.modules[name] = types.ModuleType(name)
    exec(compile(source, path, "exec"), module.__dict__)
    return module.kernel


@cache
def _ensure_writable_cache() -> None:
    """Give Triton a temporary folder to compile in, if it cannot write to its own."""
    home = os.environ.get("TRITON_HOME") or os.path.expanduser("~")
    folder = Path(os.environ.get("TRITON_CACHE_DIR") or Path(home, ".triton", "cache"))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        temporary = os.environ["TRITON_CACHE_DIR"] = tempfile.mkdtemp(prefix="tlx_optim_triton_")
        atexit.register(_remove, temporary, os.getpid())


def _remove(folder: str, owner: int) -> None:
    # A forked child inherits the handler, and may end before its parent.
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)
