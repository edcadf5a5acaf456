"""An array that is made only when it is needed, so that a whole state is never held twice."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

#: Returns the memory of a tensor that is to be written, or None, as `memory_to_write` does.
FindMemory = Callable[[], np.ndarray | None]
#: Returns the call that reads an array straight into such memory, or None if that cannot be done.
Filler = Callable[[FindMemory], Callable[[], None] | None]


@dataclass(frozen=True)
class Deferred:
    shape: tuple[int, ...]
    dtype: np.dtype
    #: Makes the array afresh on every call.
    read: Callable[[], np.ndarray]
    #: Gives it as it is held, only to be read: with no copy if it can, and bfloat16 as uint16.
    peek: Callable[[], np.ndarray] | None = None
    filler: Filler | None = None

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self.read(), dtype)
