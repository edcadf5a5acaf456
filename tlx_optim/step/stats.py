"""The norms that `stats=True` keeps of each weight's last update."""

from collections import Counter
from collections.abc import Sequence
from operator import attrgetter

import numpy as np

from tlx_optim.common.aliases import Tensor
from tlx_optim.interface.backend import Backend
from tlx_optim.ir.code import HALF_DTYPES
from tlx_optim.ir.slots import RESIDUAL
from tlx_optim.state.store import MEASURED_AT, NORMS, Store
from tlx_optim.step.plan import Plan


def norms_of(plan: Plan, tensors: list[Tensor]) -> np.ndarray:
    """Returns the norm of each of a plan's weights, or of each of their conformed gradients."""
    norms = np.zeros(len(tensors))
    for bucket in plan.filled:
        own = bucket.pick(tensors)
        found = bucket.kernel.norms(own, 2)
        norms[bucket.indices] = _on_host(plan.backend, own) if found is None else found
    return norms


class Changes:
    """How far an eager step moves the weights. Those whose kernel cannot tell are copied first."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        copied = [index for each in plan.filled if not each.measures for index in each.indices]
        self._before = {index: plan.backend.copy(self._exact(index)) for index in copied}

    def norms(self) -> np.ndarray:
        """Call it after the writes."""
        plan, changes = self._plan, self._before
        norms = np.zeros(len(plan.members))
        for bucket in filter(attrgetter("measures"), plan.filled):
            norms[bucket.indices] = bucket.kernel.change_norms
        for index in changes:
            changes[index] = self._exact(index) - changes[index]
        if changes:
            norms[list(changes)] = _on_host(plan.backend, list(changes.values()))
        return norms

    def _exact(self, index: int) -> Tensor:
        backend, weight = self._plan.backend, self._plan.pairs.weights[index]
        if backend.dtype(weight) not in HALF_DTYPES:
            return backend.read(weight)
        wide = backend.cast(backend.read(weight), "float32")
        residual = self._plan.slots[index].get(RESIDUAL)
        return wide if residual is None else wide + backend.read(residual)


def _on_host(backend: Backend, tensors: Sequence[Tensor]) -> np.ndarray:
    return backend.to_numpy(backend.norms(list(map(backend.read, tensors)))).reshape(-1)


def stats_of(store: Store) -> dict[str, dict[str, float]]:
    records, now = list(store.records.values()), store.counters().iterations
    at, *norms = (store.stats[key].get(len(records)).tolist() for key in (MEASURED_AT, *NORMS))
    uses = Counter(record.name for record in records)

    def key(name: str | None, index: int) -> str:
        if name is None:
            return str(index)
        return name if uses[name] == 1 else f"{name}#{index}"

    return {
        key(record.name, index): {norm: values[index] for norm, values in zip(NORMS, norms)}
        for index, record in enumerate(records)
        if at[index] == now > 0
    }
