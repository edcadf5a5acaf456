"""An array that is made only when it is needed, so that a whole state is never held twice."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Deferred:
    shape: tuple[int, ...]
    dtype: np.dtype
    #: Makes the array afresh on every call.
    read: Callable[[], np.ndarray]
    #: Gives it as it is held, only to be read: with no copy if it can, and bfloat16 as uint16.
    peek: Callable[[], np.ndarray] | None = None

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self.read(), dtype)
