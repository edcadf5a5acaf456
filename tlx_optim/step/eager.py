"""A step that runs now. Its kernels are prepared first, and then all write, or none does."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, repeat
from typing import NamedTuple

import numpy as np

from tlx_optim.common.aliases import Gradient, Grads, Params, Tensor
from tlx_optim.common.scalars import Scalar, Traced, bare
from tlx_optim.interface.backend import Backend, Rows
from tlx_optim.ir.passes import GRADIENT_NORM
from tlx_optim.ir.update import StepContext
from tlx_optim.kernels.base import Located, Write
from tlx_optim.kernels.choice import kernels_of
from tlx_optim.kernels.interpreter import in_place
from tlx_optim.kernels.joint_norms import joint_norms, joint_sums
from tlx_optim.kernels.native import is_built_in
from tlx_optim.state.settings import checked_lr, lr_value
from tlx_optim.state.store import Store, damage_by
from tlx_optim.step.pipeline import Applied, Executor, ProgramOf, StepState
from tlx_optim.step.plan import Bucket, Use
from tlx_optim.step.plan_cache import plans_of
from tlx_optim.step.stats import Changes, norms_of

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
        self, backend: Backend, store: Store, grads: Grads, params: Params, rates: Sequence[float]
    ) -> None:
        self.backend, self._store, self._plans = backend, store, plans_of(store)
        self._find_plan = partial(self._plans.plan_for, backend, store, grads, params)
        self.plan = plan = self._find_plan()
        self._token = self._plans.token
        self.pairs, self.is_new, self.grads = plan.pairs, not plan.uses, plan.pairs.pick(grads)
        self.state = StepState(
            plan.slots,
            store.counts.at(plan.indices),
            store.counters(),
            numbers={name: store.numbers[name].at(plan.indices) for name in plan.number_names},
            shared=store.shared_numbers(),
        )
        self._changes: Changes | None = None
        self._launches: list[_Launch] | None = None
        self._rates: Sequence[Scalar] = rates
        self._skip: dict[str, Tensor] = {}

    @property
    def has_written(self) -> bool:
        """After the commit: whether the rule was applied, and the step not skipped."""
        return self._launches is not None

    def take(self, numbers: DeviceNumbers) -> bool:
        """Leaves `numbers` on the device if all the kernels can. False if there is no step."""
        recipe, options = self._store.recipe, self._store.options
        # A hook, a check, a sum or a user's own scalars() would need them on the host.
        needs_host = (
            recipe.clipping.early or recipe.has_sums or options.checks_finite or options.stats
        )
        stay = not needs_host and all(
            bucket.kernel.takes_device_numbers and is_built_in(bucket.kernel.case.update.rule)
            for bucket in self.plan.filled
        )
        self._rates = rates = list(self._rates)
        for group, rate in numbers.rates.items():
            if stay:
                wide = self.backend.scalar(rate.reshape(()), "float64", rate)
                rates[group] = Traced(wide, self.backend, rate)
            else:
                rates[group] = lr_value(checked_lr(float(rate)))
        if stay and numbers.skip is not None:
            self._skip = {"skip": numbers.skip}
        return stay or numbers.skip is None or not float(numbers.skip)

    def sparse_among(self, grads: list[Gradient]) -> Iterable[int]:
        return self.plan.sparse if grads is self.grads else super().sparse_among(grads)

    def readable(self, grads: list[Tensor], *, after_hooks: bool = False) -> list[Tensor]:
        if after_hooks:
            self._confirm_again()
        plan, given, grads = self.plan, grads, Located(grads)
        for index in plan.to_copy if given is self.grads else range(len(grads)):
            grads[index] = plan.members[index].conformed(grads[index])
        for index in plan.unsafe_to_read(grads):
            fault = self.backend.gradient_fault(grads[index], self.pairs.weights[index])
            if fault:
                raise ValueError(f"the gradient of {self.pairs.label(index)} {fault}")
            grads[index] = plan.members[index].conformed(self.backend.copy(grads[index]))
        # With stats, copies are queued after this, and only reading an address waits for them.
        grads.addresses = None if self._store.options.stats else plan.gradient_addresses
        return grads

    def _confirm_again(self) -> None:
        """A user's hook may have done anything to the weights and to the optimizer."""
        if self._token is not self._plans.token or not self.plan.holds(self.grads):
            self.plan, self._token = self._find_plan(), self._plans.token
        if self.plan.pairs.places != self.pairs.places:
            raise RuntimeError("a grad_clip hook froze or unfroze a weight; nothing was updated")
        has_other_counts = (self._store.counts.at(self.plan.indices) != self.state.counts).any()
        if has_other_counts or self._store.cells.iterations.get() != self.state.counters.iterations:
            raise RuntimeError("a grad_clip hook loaded a state or took a step: do that outside it")

    def number(self, value: Tensor) -> float:
        return float(value)

    def norms(self, tensors: Sequence[Tensor]) -> np.ndarray:
        return norms_of(self.plan, list(tensors))

    def gradient_norm(self, grads: Grads, order: float) -> Tensor:
        shares = [
            (bucket.kernel, GRADIENT_NORM, bucket.pick(grads), ()) for bucket in self.plan.filled
        ]
        return joint_norms(self.backend, shares, order)[0] if shares else 0.0

    def sums(self, program_of: ProgramOf, grads: Grads, context: StepContext) -> list[float]:
        shares = []
        for bucket in self.plan.filled:
            scalars = []
            for use, _, t, rate, own in self._cohorts(bucket, context):
                program = program_of(use.update, bucket.kernel.case.dtype)
                if program is not None:
                    scalars.append(program.scalars(use.update.scalars(t, rate, own)))
            if program is not None:
                shares.append((bucket.kernel, program.code, bucket.pick(grads), scalars))
        return joint_sums(self.backend, shares)

    def apply_rule(
        self, grads: Sequence[Tensor | Rows], context: StepContext, gate: bool | Traced
    ) -> Applied:
        plan, launches = self.plan, []
        if self._store.options.stats:
            # Before any address is taken, since only that waits for queued copies.
            self._changes = Changes(plan)
        numbers = {name: old.copy() for name, old in context.numbers.items()}
        for bucket in plan.filled:
            own_grads, scalars = bucket.pick(grads), []
            for use, index, t, rate, own in self._cohorts(bucket, context):
                scalars.append(use.formula(t, rate, own))
                if use.update.number_names:
                    step = use.update.scalars(t, rate, own)
                    for name in use.update.number_names:
                        numbers[name][index] = float(bare(step[name]))
            write = bucket.kernel.prepare(own_grads, scalars, **self._skip)
            launches.append(_Launch(bucket, own_grads, write))
        self._launches = launches
        numbers = {name: new[plan.leader_of] for name, new in numbers.items()}
        return Applied(self.pairs.weights, plan.slots, numbers)

    def _cohorts(
        self, bucket: Bucket, context: StepContext
    ) -> Iterator[tuple[Use, int, int, Scalar, StepContext]]:
        """Yields each cohort's use and first weight, with its step, its rate and its context."""
        records, counts, vectors = self.pairs.active, self.state.counts, context.numbers
        for use, index in bucket.leaders:
            rate, scale = self._rates[records[index].group], records[index].lr_scale
            if vectors:
                numbers = {name: float(vector[index]) for name, vector in vectors.items()}
                context = context._replace(numbers=numbers)
            yield use, index, int(counts[index]) + 1, rate if scale == 1 else rate * scale, context

    def commit(self, state: StepState, then: Callable[[], None]) -> None:
        """Writes the weights, slots and counts together, and calls `then`. Signals must wait."""
        plan, store = self.plan, self._store
        skipped = self._launches is None and bool(self.grads)
        first_run = not plan.uses and bool(plan.new_members)
        launches = self._launches or []
        risky = [each for each in launches if each.bucket.kernel.may_fail(first_run)]
        if sum(each.bucket.written_bytes for each in risky) > UNDO_BYTES:
            risky = []
        undo = self._undo(risky) if risky else None
        others = [each for each in launches if not any(each is x for x in risky)]
        in_turn = kernels_of(self.backend).in_turn
        try:
            in_turn([launch.write for launch in risky])
            undo = None
            in_turn([launch.write for launch in others])
        except BaseException as error:
            store.damage = damage_by(error)
            if undo is None:
                raise RuntimeError(store.damage) from error
            undo()
            store.damage = None
            raise
        if not skipped:
            self._plans.keep(store, plan)
            size = len(store.records) + len(store.waiting)
            store.counts.put(plan.indices, state.counts, size)
            for name, values in state.numbers.items():
                store.numbers[name].put(plan.indices, values, size)
            store.set_shared(state.shared)
        store.set_counters(state.counters)
        then()
        if self._changes is not None:
            stats = {**state.stats, "update_norm": self._changes.norms()}
            for name, values in stats.items():
                store.stats[name].put(plan.indices, values, len(store.records))
        if self._launches is not None:
            count, every = int(state.counters.iterations), store.options.param_sync_iter
            self.backend.after_update(self.pairs.weights, count, every)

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
