"""PyTorch's own files, through its loader that runs no code."""

import pickle
import re
from collections import OrderedDict
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np
import torch

from tlx_optim.checkpoint.atomic import DraftStream
from tlx_optim.checkpoint.container import encoded
from tlx_optim.common import versions
from tlx_optim.common.aliases import Tensor
from tlx_optim.port.files.stored import Array, Refusal
from tlx_optim.port.files.wrappers import converted
from tlx_optim.port.formats.pickles import needs_code
from tlx_optim.port.formats.unmapped import read_at

#: Training scripts leave their arguments and their scores beside the weights.
_UNREAD = (
    "argparse.Namespace",
    "numpy.dtype",
    "numpy.core.multiarray.scalar",
    "numpy._core.multiarray.scalar",
)


class _Unread:
    """Stands in for an object that is passed over, so that its class never runs."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


def _stand_ins() -> list[tuple[type, str]]:
    return [(type(name, (_Unread,), {}), name) for name in _UNREAD]


def load(path: Path, stream: BinaryIO, first_storage: int | None) -> object:
    """Returns what the file holds, with an `Array` for each tensor.

    Given where the first storage lies in `stream`, each tensor is read only when it is needed.
    """
    if not versions.is_at_least("torch", "2.6"):  # CVE-2025-32434
        raise Refusal(
            f"{versions.shortfall('reading this format safely', 'torch', '2.6')}, whose loader "
            "can be made to run code. If you trust the file, convert it: "
            "safetensors.torch.save_file(torch.load(path), 'model.safetensors')"
        )
    # Only a path can be mapped, and PyTorch takes a path's extension at its word.
    mapped = first_storage is not None and path.suffix != ".safetensors"
    addresses = []

    def on_cpu(storage: torch.UntypedStorage, location: str) -> torch.UntypedStorage:
        if storage.nbytes():
            addresses.append(storage.data_ptr())
        return storage

    stream.seek(0)
    try:
        with torch.serialization.safe_globals(_stand_ins()):
            saved = torch.load(path if mapped else stream, on_cpu, weights_only=True, mmap=mapped)
    except pickle.UnpicklingError as error:
        needed = re.search(r"GLOBAL (\S+)", str(error))
        if needed:
            raise needs_code(needed[1]) from None
        cause = str(error).rpartition("WeightsUnpickler error:")[2].strip().partition("\n")[0]
        raise Refusal(f"PyTorch's safe loader refuses it ({cause:.200})") from None
    if not (mapped and first_storage and addresses):
        return converted(saved, partial(_array, _value))
    # The mapping only tells where each tensor lies. Its pages are never touched.
    read = partial(_from_file, stream, min(addresses) - first_storage)
    return converted(saved, partial(_array, read))


def _array(read: Callable[[Tensor], np.ndarray], value: Tensor) -> object:
    if not isinstance(value, torch.Tensor):
        return value
    if value.is_meta or value.layout != torch.strided:
        raise Refusal("it holds a sparse tensor, or one with no values")
    dtype, shape = str(value.dtype).removeprefix("torch."), tuple(value.shape)
    identity = (value.data_ptr(), dtype, shape, value.stride()) if value.numel() else None
    return Array(shape, dtype, partial(read, value), identity=identity)


def _value(tensor: Tensor) -> np.ndarray:
    wide = torch.float32 if tensor.dtype == torch.bfloat16 else tensor.dtype
    return tensor.detach().to(wide, copy=True).numpy()


def _from_file(stream: BinaryIO, mapped_at: int, tensor: Tensor) -> np.ndarray:
    if not tensor.numel():
        return _value(tensor)
    span = 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride()))
    data = read_at(stream, tensor.data_ptr() - mapped_at, span * tensor.element_size())
    own = torch.from_numpy(data).view(tensor.dtype).as_strided(tensor.shape, tensor.stride())
    own = own.conj() if tensor.is_conj() else own
    return _value(-own if tensor.is_neg() else own)


def _tensor(array: Array) -> Tensor:
    values = np.require(encoded(array.read(), array.dtype), requirements="W")
    return torch.from_numpy(values.ravel()).view(getattr(torch, array.dtype)).view(array.shape)


def save(path: Path, arrays: Mapping[str, Array]) -> None:
    distinct = {id(array): array for array in arrays.values()}  # A tied weight stays one tensor.
    tensors = {key: _tensor(array) for key, array in distinct.items()}
    with DraftStream(path) as stream:
        try:
            torch.save(OrderedDict((key, tensors[id(x)]) for key, x in arrays.items()), stream)
        except RuntimeError as error:  # After a failed write, torch fails to close its archive.
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise
