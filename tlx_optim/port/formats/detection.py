"""Tell a file's format by its content."""

import zipfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from tlx_optim.port.files.stored import Refusal, Stored, check_size
from tlx_optim.port.formats import ckpt, hdf5, index, msgpack, npz, orbax, pdparams, plain, pt
from tlx_optim.port.formats.unmapped import CHANGED, version_of

T = TypeVar("T")

_OLD_TORCH = bytes.fromhex("8a0a6cfc9c46f9206aa85019")
_REFUSED = {
    b"version https://git-lfs": "a Git LFS pointer, in place of the weights: run `git lfs pull`",
    b"<": "a web page, which a failed download may have left",
    b"gguf": "a GGUF file, which tlx_optim does not read",
    b"\x93numpy": "a single NumPy array, with no name",
    b"\x1f\x8b": "compressed with gzip: unpack it first",
}


def read(path: Path, stack: ExitStack, *, may_be_index: bool = True) -> Stored:
    """Lists a file's arrays, whatever its format. The file stays open until `stack` closes."""
    if path.is_dir():
        return orbax.read(path)
    stream = stack.enter_context(path.open("rb"))
    version = version_of(stream)

    def unless_changed(action: Callable[[], T]) -> T:
        """A file that is written over in place would give some old arrays and some new ones."""
        try:
            return action()
        finally:
            if version_of(stream) != version:
                raise Refusal(CHANGED)

    stored = unless_changed(partial(_by_format, path, stream.read(512), stack, may_be_index))
    if stored.format == index.FORMAT:  # Each shard has come through here.
        return stored
    for key, array in stored.arrays.items():
        check_size(f"{key!r:.200}", array.shape, version[0])
    arrays = {key: array.guarded(unless_changed) for key, array in stored.arrays.items()}
    return replace(stored, arrays=arrays, check=partial(unless_changed, stored.check))


def _by_format(path: Path, start: bytes, stack: ExitStack, may_be_index: bool) -> Stored:
    if start[8:9] == b"{" and start[4:8] == bytes(4):
        return plain.read(path, stack)
    if start.startswith(b"PK"):
        return _zipped(path, stack)
    if start.startswith(b"\x89HDF"):
        return hdf5.read(path, stack)
    if start.startswith(b"\x80"):
        return pt.read(path, None, stack) if _OLD_TORCH in start[:32] else pdparams.read(path)
    if ckpt.starts_like(start):
        return ckpt.read(path, stack)
    if msgpack.starts_like(start):
        return msgpack.read(path)
    text = start.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if text.startswith(b"{") and may_be_index:
        return index.read(path, lambda shard: read(shard, stack, may_be_index=False))
    for mark, what in _REFUSED.items():
        if text.startswith(mark):
            raise Refusal(f"it is not a safetensors file, but {what}")
    raise Refusal(
        "it is not a safetensors file, nor one of PyTorch, Paddle, MindSpore, Keras, Flax or "
        "TensorLayerX"
    )


def _zipped(path: Path, stack: ExitStack) -> Stored:
    archive = stack.enter_context(zipfile.ZipFile(path))
    names = archive.namelist()
    inner = {name.partition("/")[2] for name in names}
    if "constants.pkl" in inner:
        raise Refusal("it is a TorchScript program, which is code. Save its state_dict()")
    if "data.pkl" in inner:
        return pt.read(path, archive, stack)
    if hdf5.WEIGHTS in names:
        return hdf5.read_archive(archive, stack)
    if names and all(name.endswith(".npy") for name in names):
        return npz.read(archive)
    raise Refusal("it is a zip archive, but not one of PyTorch, Keras or NumPy")
