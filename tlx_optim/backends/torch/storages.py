"""Read where many storages lie and how long they are, in one gather.

Asking each through Python misses the cache three times, and on small weights that is a fifth of a
step. A storage keeps its address and its size in two words of its C++ object, whose places are
found by looking.
"""

import ctypes
import weakref
from collections.abc import Callable, Sequence
from functools import cache
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from tlx_optim.backends.torch import private
from tlx_optim.common.aliases import Tensor

#: Fewer words than any release's object has: a table, counts, a pointer with its owner, a size.
_WORDS, _WORD = 8, ctypes.sizeof(ctypes.c_void_p)
_MANY = 4


class _StandInAddresses:
    """Gives each storage a range of numbers of its own, above all real addresses.

    On a device that hides its addresses, these still show which tensors overlap.
    """

    def __init__(self) -> None:
        self._ranges = weakref.WeakKeyDictionary[Any, range]()
        self._free = 1 << 60

    def __call__(self, storage: Any) -> int:
        own = self._ranges.get(storage)
        if own is None or len(own) < storage.nbytes():
            own = self._ranges[storage] = range(self._free, self._free + storage.nbytes())
            self._free = own.stop
        return own.start


stand_in_address = _StandInAddresses()


def watch_storages(tensors: Sequence[Tensor]) -> Callable[[], bool]:
    """A function that tells whether the storages of `tensors` have kept address and size.

    It does not keep their memory alive, so a weight that moves off a GPU frees its memory there.
    """
    expected = _addresses_and_sizes(tensors)
    fields = _address_and_size_words() if len(tensors) >= _MANY else None
    if fields:
        # A weak reference keeps the C++ object readable, and not its memory.
        references = [StorageWeakRef(tensor.untyped_storage()) for tensor in tensors]
        starts = np.array([reference.cdata for reference in references], np.intp) // _WORD
        first, offsets = int(starts.min()), np.add.outer(starts - starts.min(), fields).ravel()
        words = _words(first * _WORD, int(offsets.max()) + 1)
        found = words[offsets]
        if found.tolist() == list(chain.from_iterable(expected)):
            as_bytes = found.tobytes()
            return lambda alive=references: words[offsets].tobytes() == as_bytes  # type: ignore[misc]
    return lambda: _addresses_and_sizes(tensors) == expected


def _addresses_and_sizes(tensors: Sequence[Tensor]) -> list[tuple[int, int]]:
    return [(x.data_ptr(), x.nbytes()) for x in map(torch.Tensor.untyped_storage, tensors)]


@cache
def _address_and_size_words() -> list[int] | None:
    """Which words of a storage's C++ object hold its address and its size; None if none does."""
    storage = torch.UntypedStorage(72, device="cpu")
    words, follows = _words(private.storage_object(storage), _WORDS), np.ones((2, _WORDS), bool)
    for size in (136, 264):
        storage.resize_(size)
        follows &= words == np.array([[storage.data_ptr()], [size]])
    if not follows.any(axis=1).all():
        private.warn_of_slower_steps("the layout of a storage")
        return None
    return follows.argmax(axis=1).tolist()


def _words(address: int, count: int) -> np.ndarray:
    first = np.ctypeslib.as_array((ctypes.c_ssize_t * 1).from_address(address))
    return np.lib.stride_tricks.as_strided(first, (count,), (_WORD,), writeable=False)
