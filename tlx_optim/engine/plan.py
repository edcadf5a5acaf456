"""Decide once which kernel serves which weights, and reuse that for as long as it holds.

On a model of many small tensors, checking and sorting them costs more than updating them. So a
step only compares a fingerprint of its tensors with that of the plan.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from operator import attrgetter
from typing import Any

from tlx_optim.backends.base import Backend
from tlx_optim.engine.batch import Batch
from tlx_optim.engine.hooks import Clipping
from tlx_optim.engine.policy import Policy
from tlx_optim.engine.sparse import BY_ROWS, check_rows, open_sparse
from tlx_optim.engine.state import WeightState
from tlx_optim.kernels.base import Case, HostNorm, Job, Kernel, Offer, Unavailable, combine_norms
from tlx_optim.kernels.code import compute_dtype
from tlx_optim.kernels.programs import slot_defaults
from tlx_optim.param_groups import Settings

_COUNT = attrgetter("count")


@dataclass(frozen=True)
class Choice:
    path: str
    offer: Offer
    #: Why each faster path could not serve.
    passed_over: dict[str, str]


def choose(backend: Backend, kernel: str, case: Case) -> Choice:
    passed_over = backend.held_back(case) if kernel == "auto" else {}
    for path in backend.preference(case) if kernel == "auto" else [kernel]:
        try:
            return Choice(path, getattr(backend, f"{path}_kernel")(case), passed_over)
        except Unavailable as reason:
            passed_over[path] = str(reason)
    raise Unavailable("; ".join(passed_over.values()))


@dataclass(eq=False)
class Bucket:
    """Weights that one call of one kernel updates: alike in group, case and step count."""

    group: int
    case: Case
    grad_dtype: str
    choice: Choice
    states: list[WeightState]
    #: Where those of `states` that are not empty stand among the active weights.
    indices: list[int]
    kernel: Kernel | None = None
    norm: HostNorm | None = None

    def pick(self, values: Sequence[Any]) -> Sequence[Any]:
        return values if len(values) == len(self.indices) else [values[i] for i in self.indices]


class Plan:
    def __init__(
        self,
        backend: Backend,
        settings: Settings,
        policy: Policy,
        clipping: Clipping,
        batch: Batch,
        grads: Sequence[Any],
    ) -> None:
        self.backend, self.batch, self.states = backend, batch, batch.active
        self.weights = [state.weight for state in self.states]
        self.bound = False
        self._settings, self._clipping = settings, clipping
        self._by_rows = policy.sparse == "rows"
        grads = self.pick(grads)
        self._sparse = [index for index, grad in enumerate(grads) if backend.is_sparse(grad)]
        self._rows = set(self._sparse if self._by_rows else ())
        check_rows(settings, batch, self._rows)
        self._grad_dtypes = list(map(self._grad_dtype, grads, self.weights))
        self.buckets = self._buckets(policy.kernel)
        self._misfits = [
            index
            for index, grad in enumerate(grads)
            if index in self._sparse or self._conformed(index, grad) is not grad
        ]

    def pick(self, grads: Sequence[Any]) -> list[Any]:
        """The gradients of the active weights."""
        places = self.batch.places
        return list(grads) if len(grads) == len(places) else [grads[place] for place in places]

    def follow(self, settings: Settings) -> bool:
        """Whether the plan still serves, now that the counts and the settings are as they are."""
        if any(len(set(map(_COUNT, bucket.states))) > 1 for bucket in self.buckets):
            return False
        if settings is self._settings:
            return True
        for bucket in self.buckets:
            old, new = (each.groups[bucket.group].rule for each in (self._settings, settings))
            if new != old and not (
                list(new.slots()) == list(old.slots())
                and bucket.kernel
                and bucket.kernel.adopt(new)
            ):
                return False
        self._settings = settings
        return True

    def prepare(self, grads: list[Any], *, replaced: bool) -> dict[int, Any]:
        """Turn `grads` into what the kernels read, and return the indices of sparse rows.

        `replaced` says that they are not the tensors that the fingerprint was taken of.
        """
        sparse = self._sparse
        if replaced:
            sparse = [index for index in sparse if self.backend.is_sparse(grads[index])]
        rows = open_sparse(self.backend, grads, self.weights, sparse, by_rows=self._by_rows)
        self.conform(grads, range(len(grads)) if replaced else self._misfits)
        self._copy_aliases(grads)
        return rows

    def conform(self, grads: list[Any], indices: Sequence[int]) -> None:
        for index in indices:
            grads[index] = self._conformed(index, grads[index])

    def global_norm(self, grads: list[Any], order: float) -> Any:
        """The norm of conformed gradients."""
        filled = [bucket for bucket in self.buckets if bucket.indices]
        norms = []
        for bucket in filled:
            if bucket.choice.offer.bind_norm is None:
                return self.backend.global_norm(grads, order)
        for bucket in filled:
            if bucket.norm is None and (bind := bucket.choice.offer.bind_norm):
                bucket.norm = bind(bucket.pick(self.weights), bucket.grad_dtype)
            assert bucket.norm is not None
            norms.append(bucket.norm(bucket.pick(grads), order))
        return combine_norms(norms, order)

    def fit_slots(self) -> bool:
        """Make the slots. Returns whether that outdates other plans."""
        groups = self._settings.groups
        outdated = [
            state.fit_slots(self.backend, groups[state.group].rule) for state in self.states
        ]
        return any(outdated)

    def bind(self) -> None:
        for bucket in self.buckets:
            if bucket.indices:
                states = bucket.pick(self.states)
                names = slot_defaults(bucket.case.rule, bucket.case.dtype)
                slots = [[state.slots[name] for state in states] for name in names]
                weights = list(bucket.pick(self.weights))
                job = Job(bucket.case, self._clipping.transform, weights, slots, bucket.grad_dtype)
                bucket.kernel = bucket.choice.offer.bind(job)
        self.bound = True

    def run(self, grads: list[Any], rates: Sequence[float], global_norm: Any) -> None:
        calls: list[Callable[[], None]] = []
        for bucket in self.buckets:
            if bucket.kernel is not None:
                scalars = bucket.kernel.scalars(bucket.states[0].count + 1, rates[bucket.group])
                calls.append(partial(bucket.kernel.run, bucket.pick(grads), scalars, global_norm))
        for call in calls:
            call()
        for state in self.states:
            state.count += 1

    def _grad_dtype(self, grad: Any, weight: Any) -> str:
        dtype = self.backend.dtype(weight)
        as_it_is = self.backend.dtype(grad) == dtype and not self._clipping.early
        return dtype if as_it_is else compute_dtype(dtype)

    def _conformed(self, index: int, grad: Any) -> Any:
        backend = self.backend
        grad = backend.cast(backend.read(grad), self._grad_dtypes[index])
        return grad if index in self._rows else backend.align(grad, self.weights[index])

    def _buckets(self, kernel: str) -> list[Bucket]:
        backend = self.backend
        shared = self._sharing_memory()
        alike = defaultdict(list)
        for index, state in enumerate(self.states):
            irregularity = BY_ROWS if index in self._rows else backend.irregularity(state.weight)
            if irregularity is None and index in shared:
                irregularity = "the weight shares memory with another"
            traits = backend.dtype(state.weight), backend.device(state.weight), irregularity
            alike[state.group, state.count, self._grad_dtypes[index], traits].append(index)
        choice_for = cache(partial(choose, backend, kernel))
        buckets = []
        for (group, _, grad_dtype, traits), indices in alike.items():
            case = Case(self._settings.groups[group].rule, *traits)
            try:
                choice = choice_for(case)
            except Unavailable as reason:
                label = self.batch.label(indices[0])
                raise ValueError(f"kernel={kernel!r} cannot update {label}: {reason}") from None
            states = [self.states[index] for index in indices]
            filled = [index for index in indices if 0 not in backend.shape(self.weights[index])]
            buckets.append(Bucket(group, case, grad_dtype, choice, states, filled))
        return buckets

    @cached_property
    def _extents(self) -> list[tuple[str, int, int, int]]:
        """The device, start, end and index of each weight whose memory is known, in that order."""
        backend = self.backend
        return sorted(
            (backend.device(weight), *extent, index)
            for index, weight in enumerate(self.weights)
            if 0 not in backend.shape(weight) and (extent := backend.extent(weight))
        )

    def _sharing_memory(self) -> set[int]:
        shared: set[int] = set()
        furthest = ("", 0, -1)
        for device, start, end, index in self._extents:
            if device == furthest[0] and start < furthest[1]:
                shared |= {index, furthest[2]}
            if device != furthest[0] or end > furthest[1]:
                furthest = device, end, index
        return shared

    @cached_property
    def _identities(self) -> tuple[Callable[[Sequence[Any]], Any], set[int]]:
        """How to tell that a gradient is one of the weights: by address if all have one."""
        filled = sum(len(bucket.indices) for bucket in self.buckets)
        if self.backend.has_addresses and len(self._extents) == filled and not self._rows:
            return self.backend.addresses, {0, *self.backend.addresses(self.weights)}
        return partial(map, id), set(map(id, self.weights))

    def _copy_aliases(self, grads: list[Any]) -> None:
        """Copy gradients that are weights, and would change while read, or have no memory yet."""
        identify, weights = self._identities
        if not weights.isdisjoint(identify(grads)):
            for index, identity in enumerate(list(identify(grads))):
                if identity == 0 and (
                    fault := self.backend.gradient_fault(grads[index], self.weights[index])
                ):
                    raise ValueError(f"the gradient of {self.batch.label(index)} {fault}")
                if identity in weights:
                    grads[index] = self._conformed(index, self.backend.copy(grads[index]))
