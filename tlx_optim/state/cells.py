"""Numbers of the state. They are on the host until a graph needs them, and then in variables."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tlx_optim.common.aliases import Tensor
from tlx_optim.interface.backend import Backend


class Cell:
    """A number or a vector. It moves into a variable of the framework when a graph needs it."""

    def __init__(self, value: Any) -> None:
        self._value = value
        self.variable: Tensor = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Cell, (float(self.get()),)

    def move_to(self, backend: Backend, like: Tensor) -> None:
        if self.variable is None:
            self._backend, self._dtype = backend, backend.widest_dtype(like)
            self.variable = backend.variable(self._array(self._value), like)
            self._value = None

    def get(self) -> Any:
        return self._value if self.variable is None else self._backend.to_numpy(self.variable)[()]

    def set(self, value: Any) -> None:
        if self.variable is None:
            self._value = value
        else:
            self._backend.write(self.variable, self._array(value))

    def _array(self, value: Any) -> np.ndarray:
        return np.array(value if isinstance(value, np.ndarray) else float(value), self._dtype)


class PerWeight:
    """A number for each weight, such as its count of updates. One that was never set is 0."""

    def __init__(self, values: Any = (), dtype: Any = np.float64) -> None:
        self._on_host = np.array(values, dtype)
        #: The indices whose numbers have moved into a variable together, and that variable.
        self.blocks: list[tuple[list[int], Cell]] = []
        #: The very values of the last `put`, for as long as nothing can have changed them.
        self.last_put: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return PerWeight, (self.get(), self._on_host.dtype)

    def get(self, size: int = 0) -> np.ndarray:
        values = self._on_host.copy()
        if size > len(values):
            values = np.pad(values, (0, size - len(values)))
        for indices, cell in self.blocks:
            values[indices] = cell.get()
        return values

    def set(self, values: np.ndarray) -> None:
        self._on_host, self.last_put = values, None
        for indices, cell in self.blocks:
            cell.set(values[indices])

    def at(self, indices: np.ndarray) -> np.ndarray:
        """The numbers of some weights. The cost does not grow with the number of the others."""
        try:
            return (self.get() if self.blocks else self._on_host)[indices]
        except IndexError:
            return self.get(indices.max() + 1)[indices]

    def put(self, indices: Any, values: Any, size: int) -> None:
        """Set some of `size` numbers."""
        if self.blocks or size > len(self._on_host):
            every = self.get(size)
            every[indices] = values
            self.set(every)
        else:
            self._on_host[indices] = self.last_put = values

    def reordered(self, indices: Sequence[int | None], size: int) -> "PerWeight":
        old = self.get(size)
        return PerWeight([0 if i is None else old[i] for i in indices], old.dtype)

    def move_to(self, backend: Backend, like: Tensor, indices: Sequence[int]) -> None:
        moved = {index for block, _ in self.blocks for index in block}
        new = [index for index in indices if index not in moved]
        if new:
            self._on_host, self.last_put = self.get(max(new) + 1), None
            cell = Cell(self._on_host[new])
            cell.move_to(backend, like)
            self.blocks.append((new, cell))
