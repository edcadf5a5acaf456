"""Read where many storages lie, in one gather.

Asking each through Python misses the cache three times, and on small weights that is a fifth of a
step. A storage keeps its address in one word of its C++ object, whose place is found by looking.
"""

import ctypes
import weakref
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch

#: Fewer words than any release's object has: a table, counts, a pointer with its owner, a size.
_WORDS, _WORD = 8, ctypes.sizeof(ctypes.c_void_p)
_MANY = 32
_DATA_PTR = torch.UntypedStorage.data_ptr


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


def watch_storages(storages: Sequence[Any]) -> Callable[[], bool]:
    """A test of whether none has moved. It keeps them alive, and so their objects readable."""
    were_at = list(map(_DATA_PTR, storages))
    if len(storages) >= _MANY and (word := _address_word()) is not None:
        places = np.array([storage._cdata for storage in storages], np.intp) // _WORD + word
        first, offsets = int(places.min()), places - places.min()
        words = _words(first * _WORD, int(offsets.max()) + 1)
        if (found := words[offsets]).tolist() == were_at:
            expected = found.tobytes()
            return lambda alive=storages: words[offsets].tobytes() == expected  # type: ignore[misc]
    return lambda: list(map(_DATA_PTR, storages)) == were_at


@cache
def _address_word() -> int | None:
    """None unless a word is seen to follow a storage as it moves."""
    storage = torch.UntypedStorage(64, device="cpu")
    words = _words(storage._cdata, _WORDS)
    follows = words == storage.data_ptr()
    storage.resize_(128)
    found = np.flatnonzero(follows & (words == storage.data_ptr()))
    return int(found[0]) if found.size else None


def _words(address: int, count: int) -> np.ndarray:
    first = np.ctypeslib.as_array((ctypes.c_ssize_t * 1).from_address(address))
    return np.lib.stride_tricks.as_strided(first, (count,), (_WORD,), writeable=False)
