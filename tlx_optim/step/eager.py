"""A step that runs now. Its kernels are prepared first, and then all write, or none does."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import chain, repeat
from typing import Any, NamedTuple

import numpy as np

from tlx_optim.common.aliases import Gradient, Grads, Params, Tensor, Weights
from tlx_optim.common.scalars import Traced, bare
from tlx_optim.interface.backend import Backend, Rows
from tlx_optim.ir.programs import step_scalars
from tlx_optim.kernels.base import Located, Write
from tlx_optim.kernels.interpreter import in_place
from tlx_optim.kernels.native import is_built_in
from tlx_optim.state.recipe import Recipe
from tlx_optim.state.settings import checked_lr
from tlx_optim.state.store import State, Store, damage_by
from tlx_optim.step.pipeline import Applied, Executor
from tlx_optim.step.plan import Bucket
from tlx_optim.step.plan_cache import PlanCache
from tlx_optim.step.stats import Changes, norms_of
from tlx_optim.step.weight_settings import apply_constraints

#: The most that a step copies so that it can be undone. More would cause the very lack of memory
#: that it guards against.
UNDO_BYTES = 64 << 20


class DeviceNumbers(NamedTuple):
    """Inputs of a step that lie on a card, and that the host could read only by waiting for it."""

    #: The learning rates of some groups.
    rates: Mapping[int, Tensor]
    #: Unless it is 0, nothing is written.
    skip: Tensor = None


class _Launch(NamedTuple):
    bucket: Bucket
    grads: Sequence[Tensor | Rows]
    write: Write


class EagerStep(Executor):
    """The weights and slots that `apply_rule` returns are those given, and change at `commit`."""

    def __init__(
        self,
        backend: Backend,
        recipe: Recipe,
        store: Store,
        plans: PlanCache,
        grads: Grads,
        params: Params,
        rates: Sequence[float],
    ) -> None:
        self.backend, self._recipe, self._store, self._plans = backend, recipe, store, plans
        self._find_plan = partial(plans.plan_for, backend, grads, params)
        self._plan, self._token = self._find_plan(), plans.token
        self.pairs, self.is_new = self._plan.pairs, not self._plan.uses
        self.grads, self.buckets = self.pairs.pick(grads), self._plan.buckets
        indices = self._plan.indices
        tallies = {name: store.tallies[name].at(indices) for name in self._plan.tallies}
        self.state = State(self._plan.slots, store.counts.at(indices), store.counters(), tallies)
        self._changes: Changes | None = None
        self._launches: list[_Launch] | None = None
        self._rates: Sequence[Any] = rates
        self._skip: dict[str, Tensor] = {}

    def take(self, numbers: DeviceNumbers) -> bool:
        """Leave them on the device if all the kernels can. False if the step is to be left out."""
        recipe, filled = self._recipe, self._plan.filled
        # A hook, a check or a user's own scalars() would need them on the host.
        needs_host = recipe.clipping.early or recipe.policy.checks_finite or recipe.policy.stats
        stay = not needs_host and all(
            x.kernel.takes_device_numbers and is_built_in(x.kernel.case.rule._inner())
            for x in filled
        )
        self._rates = rates = list(self._rates)
        for group, rate in numbers.rates.items():
            if stay:
                wide = self.backend.scalar(rate.reshape(()), "float64", rate)
                rates[group] = Traced(wide, self.backend, rate)
            else:
                rates[group] = checked_lr(float(rate))
        if stay and numbers.skip is not None:
            self._skip = {"skip": numbers.skip}
        return stay or numbers.skip is None or not float(numbers.skip)

    def sparse_among(self, grads: list[Gradient]) -> Iterable[int]:
        return self._plan.sparse if grads is self.grads else super().sparse_among(grads)

    def readable(self, grads: list[Tensor], *, after_hooks: bool = False) -> list[Tensor]:
        if after_hooks:
            self._confirm_again()
        plan, given, grads = self._plan, grads, Located(grads)
        for index in plan.to_copy if given is self.grads else range(len(grads)):
            grads[index] = plan.members[index].conformed(grads[index])
        for index in plan.unsafe_to_read(grads):
            if fault := self.backend.gradient_fault(grads[index], self.pairs.weights[index]):
                raise ValueError(f"the gradient of {self.pairs.label(index)} {fault}")
            grads[index] = plan.members[index].conformed(self.backend.copy(grads[index]))
        # With stats, copies are queued after this, and only reading an address waits for them.
        grads.addresses = None if self._recipe.policy.stats else plan.gradient_addresses
        return grads

    def _confirm_again(self) -> None:
        """A user's hook may have done anything to the weights and to the optimizer."""
        if self._token is not self._plans.token or not self._plan.holds(self.grads):
            self._plan, self._token = self._find_plan(), self._plans.token
        if self._plan.pairs.places != self.pairs.places:
            raise RuntimeError("a grad_clip hook froze or thawed a weight; nothing was updated")
        counts, iterations = self._store.counts.at(self._plan.indices), self._store.cells.iterations
        if (
            counts != self.state.counts
        ).any() or iterations.get() != self.state.counters.iterations:
            raise RuntimeError("a grad_clip hook loaded a state or took a step: do that outside it")

    def global_norm(self, grads: list[Tensor], order: float) -> Any:
        buckets = self._plan.filled
        others = [x for each in buckets if not each.kernel.takes_norms for x in each.pick(grads)]
        norm = super().global_norm(others, order) if others else None
        for bucket in buckets:
            if bucket.kernel.takes_norms:
                norm = bucket.kernel.joint_norm(bucket.pick(grads), order, norm)
        return 0.0 if norm is None else norm

    def is_finite(self, grads: list[Tensor]) -> bool:
        return math.isfinite(float(self.global_norm(grads, 2)))

    def norms(self, tensors: Sequence[Tensor]) -> np.ndarray:
        return norms_of(self._plan, list(tensors))

    def apply_rule(
        self,
        weights: Weights,
        grads: list[Tensor | Rows],
        state: State,
        global_norm: Any,
        gate: Any,
    ) -> Applied:
        counts, rates, self._launches = state.counts.tolist(), self._rates, []
        plan, records = self._plan, self.pairs.active
        if self._recipe.policy.stats:
            # Before any address is taken, since only that waits for queued copies.
            self._changes = Changes(plan)
        tallies = {name: old.copy() for name, old in state.tallies.items()}
        past = {"iterations": float(state.counters.iterations)}
        for bucket in plan.filled:
            kernel, own, scalars = bucket.kernel, bucket.pick(grads), []
            for use, i in bucket.leaders:
                t, rate, scale = counts[i] + 1, rates[records[i].group], records[i].lr_scale
                rate = rate if scale == 1 else rate * scale
                if tallies:
                    past.update({name: float(old[i]) for name, old in state.tallies.items()})
                    step = step_scalars(use.rule, t, rate, past)
                    for name in use.rule.tallies():
                        tallies[name][i] = float(bare(step[name]))
                scalars.append(use.formula(t, rate, past))
            write = kernel.prepare(own, scalars, global_norm, **self._skip)
            self._launches.append(_Launch(bucket, own, write))
        tallies = {name: new[plan.leader_of] for name, new in tallies.items()}
        return Applied(weights, plan.slots, tallies)

    def commit(self, state: State, then: Callable[[], None]) -> None:
        """Write the weights, slots and counts together, and call `then`. Signals must wait."""
        plan, store = self._plan, self._store
        skipped = self._launches is None and bool(self.grads)
        first_run = not plan.uses and bool(plan.new_members)
        launches = self._launches or []
        risky = [each for each in launches if each.bucket.kernel.may_fail(first_run)]
        if sum(each.bucket.written_bytes for each in risky) > UNDO_BYTES:
            risky = []
        undo = self._undo(risky) if risky else None
        others = [each for each in launches if not any(each is x for x in risky)]
        try:
            for launch in risky:
                launch.write()
            undo = None
            for launch in others:
                launch.write()
        except BaseException as error:
            store.damage = damage_by(error)
            if undo is None:
                raise RuntimeError(store.damage) from error
            undo()
            store.damage = None
            raise
        if not skipped:
            self._plans.keep(plan)
            size = len(store.records) + len(store.waiting)
            store.counts.put(plan.indices, state.counts, size)
            for name, values in state.tallies.items():
                store.tallies[name].put(plan.indices, values, size)
        store.set_counters(state.counters)
        then()
        if self._changes is not None:
            stats = {**state.stats, "update_norm": self._changes.norms()}
            for name, values in stats.items():
                store.stats[name].put(plan.indices, values, len(store.records))
        if self._launches is not None:
            count, every = int(state.counters.iterations), self._recipe.policy.param_sync_iter
            self.backend.after_update(self.pairs.weights, count, every)

    def constrain(self) -> None:
        """After the commit."""
        if self._plan.constrained and self._launches is not None:
            apply_constraints(self._plan.constrained)

    def _undo(self, launches: list[_Launch]) -> Callable[[], None]:
        """Copy what these launches will overwrite, and return what puts it back."""
        backend = self.backend
        saved: list[Iterable[tuple[Tensor, Tensor | None, Tensor]]] = []
        for bucket, grads, _ in launches:
            for column in (bucket.kernel.weights, *bucket.kernel.slots):
                if isinstance(grads[0], Rows):
                    rows = [grad.indices for grad in grads]
                    saved.append(zip(column, rows, [*map(backend.take_rows, column, rows)]))
                else:
                    saved.append(zip(column, repeat(None), backend.copies(column)))

        def undo() -> None:
            for each in chain.from_iterable(saved):
                in_place(backend, *each)

        return undo
