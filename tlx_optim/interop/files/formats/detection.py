"""Tell a file's format by its content."""

import zipfile
from contextlib import ExitStack
from pathlib import Path

from tlx_optim.interop.files.formats import ckpt, hdf5, index, npz, pdparams, plain, pt
from tlx_optim.interop.files.stored import Refusal, Stored

_OLD_TORCH = bytes.fromhex("8a0a6cfc9c46f9206aa85019")
_REFUSED = {
    b"version https://git-lfs": "a Git LFS pointer, in place of the weights: run `git lfs pull`",
    b"<": "a web page, which a failed download may have left",
    b"gguf": "a GGUF file, which tlx_optim does not read",
    b"\x93numpy": "a single NumPy array, with no name",
    b"\x1f\x8b": "compressed with gzip: unpack it first",
}


def read(path: Path, stack: ExitStack, *, may_be_index: bool = True) -> Stored:
    """`stack` closes what is left open for the arrays to be read."""
    with path.open("rb") as stream:
        start = stream.read(512)
    if start[8:9] == b"{" and start[4:8] == bytes(4):
        return plain.read(path, stack)
    if start.startswith(b"PK"):
        return _zipped(path, stack)
    if start.startswith(b"\x89HDF"):
        return hdf5.read(path, stack)
    if start.startswith(b"\x80"):
        return pt.read(path, None) if _OLD_TORCH in start[:32] else pdparams.read(path)
    if ckpt.starts_like(start):
        return ckpt.read(path, stack)
    text = start.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if text.startswith(b"{") and may_be_index:
        return index.read(path, lambda shard: read(shard, stack, may_be_index=False))
    for mark, what in _REFUSED.items():
        if text.startswith(mark):
            raise Refusal(f"it is not a safetensors file, but {what}")
    raise Refusal(
        "it is not a safetensors file, nor one of PyTorch, Paddle, MindSpore, Keras or TensorLayerX"
    )


def _zipped(path: Path, stack: ExitStack) -> Stored:
    archive = stack.enter_context(zipfile.ZipFile(path))
    names = archive.namelist()
    inner = {name.partition("/")[2] for name in names}
    if "constants.pkl" in inner:
        raise Refusal("it is a TorchScript program, which is code. Save its state_dict()")
    if "data.pkl" in inner:
        return pt.read(path, archive)
    if hdf5.WEIGHTS in names:
        return hdf5.read_archive(archive, stack)
    if names and all(name.endswith(".npy") for name in names):
        return npz.read(archive)
    raise Refusal("it is a zip archive, but not one of PyTorch, Keras or NumPy")
