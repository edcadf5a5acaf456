"""The norms that `stats=True` keeps of each weight's last update."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from tlx_optim.aliases import Tensor, Weight, Weights
from tlx_optim.backends.base import Backend
from tlx_optim.ir.code import HALF_DTYPES
from tlx_optim.ir.programs import RESIDUAL
from tlx_optim.step.state import MEASURED_AT, NORMS, Store


class Changes:
    """Kernels write in place, so an eager step copies the weights to see how far they move."""

    def __init__(
        self, backend: Backend, weights: Weights, slots: Sequence[Mapping[str, Tensor]]
    ) -> None:
        self._backend, self._pairs = backend, list(zip(weights, slots))
        self._before = [
            weight if 0 in backend.shape(weight) else backend.copy(self._exact(weight, own))
            for weight, own in self._pairs
        ]

    def norms(self) -> np.ndarray:
        backend, changes = self._backend, self._before
        for place, pair in enumerate(self._pairs):
            if 0 not in backend.shape(pair[0]):
                changes[place] = self._exact(*pair) - changes[place]
        return backend.to_numpy(backend.norms.each(changes)).reshape(-1)

    def _exact(self, weight: Weight, slots: Mapping[str, Tensor]) -> Tensor:
        backend, value = self._backend, self._backend.read(weight)
        if backend.dtype(weight) not in HALF_DTYPES:
            return value
        return backend.cast(value, "float32") + backend.read(slots[RESIDUAL])


def stats_of(store: Store) -> dict[str, dict[str, float]]:
    records, now = list(store.records.values()), store.counters().iterations
    at, *norms = (store.stats[key].get(len(records)).tolist() for key in (MEASURED_AT, *NORMS))
    uses = Counter(record.name for record in records)

    def key(name: str | None, index: int) -> str:
        return str(index) if name is None else name if uses[name] == 1 else f"{name}#{index}"

    return {
        key(record.name, index): {norm: values[index] for norm, values in zip(NORMS, norms)}
        for index, record in enumerate(records)
        if at[index] == now > 0
    }
