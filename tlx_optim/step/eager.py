"""A step that runs now. Its kernels are prepared first, and then all write, or none does."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain, repeat
from typing import NamedTuple

import numpy as np

from tlx_optim.common.aliases import Gradient, Grads, Params, Tensor
from tlx_optim.common.scalars import Scalar, Traced, bare
from tlx_optim.interface.backend import Backend, Rows
from tlx_optim.ir.passes import GRADIENT_NORM
from tlx_optim.ir.rule import is_built_in
from tlx_optim.ir.update import StepContext
from tlx_optim.kernels.base import Located, Write
from tlx_optim.kernels.choice import kernels_of
from tlx_optim.kernels.interpreter import in_place
from tlx_optim.kernels.joint_norms import joint_norms, joint_sums
from tlx_optim.state.settings import checked_lr, lr_value
from tlx_optim.state.store import Store, damage_by
from tlx_optim.step.pipeline import Applied, Executor, ProgramOf, StepState
from tlx_optim.step.plan import Bucket
from tlx_optim.step.plan_cache import plans_of
from tlx_optim.step.stats import Changes, norms_of

#: The most that a step copies so that it can be undone. More would cause the very lack of memory
#: that it guards against.
UNDO_BYTES = 64 << 20
#: NumPy adds an array in half the time that it takes for an int.
_ONE = np.array(1)


class DeviceNumbers(NamedTuple):
    """Inputs of a step that lie on a card, and that the host could read only by waiting for it."""

    #: The learning rates of some groups.
    rates: Mapping[int, Tensor]
    #: Unless it is 0, nothing is written.
    skip: Tensor = None


#: A bucket, its gradients, and its kernel's prepared write.
_Launch = tuple[Bucket, Sequence[Tensor | Rows], Write]


class EagerStep(Executor):
    """The weights and slots that `apply_rule` returns are those given, and change at `commit`."""

    _changes: Changes | None = None
    _launches: list[_Launch] | None = None
    _skip: Tensor = None

    def __init__(
        self, backend: Backend, store: Store, grads: Grads, params: Params, rates: Sequence[Scalar]
    ) -> None:
        self.backend, self._store, self._rates = backend, store, rates
        self._plans, self._listed = plans_of(store), (grads, params)
        self.plan, self.grads = self._plans.plan_for(backend, store, grads, params)
        self.pairs, self._counts = self.plan.pairs, self.plan.counts

    def enter(self) -> StepState:
        """Returns the state for the pipeline's stages."""
        store, plan = self._store, self.plan
        self._token, self._counters = self._plans.token, store.counters()
        numbers = {name: store.numbers[name].at(plan.indices) for name in plan.number_names}
        shared = store.shared_numbers() if store.recipe.has_sums else {}
        return StepState(plan.slots, self._counts, self._counters, numbers, shared=shared)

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
        if stay:
            self._skip = numbers.skip
        return stay or numbers.skip is None or not float(numbers.skip)

    def sparse_among(self, grads: list[Gradient]) -> list[int]:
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
        grads.addresses = None if self._store.recipe.options.stats else plan.gradient_addresses
        return grads

    def _confirm_again(self) -> None:
        """A user's hook may have done anything to the weights and to the optimizer."""
        if self._token is not self._plans.token or not self.plan.holds(self.grads):
            self.plan, _ = self._plans.plan_for(self.backend, self._store, *self._listed)
            self._token = self._plans.token
        if self.plan.pairs.places != self.pairs.places:
            raise RuntimeError("a grad_clip hook froze or unfroze a weight; nothing was updated")
        has_other_counts = (self._store.counts.at(self.plan.indices) != self._counts).any()
        if has_other_counts or self._store.cells.iterations.get() != self._counters.iterations:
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
            for use, index in bucket.leaders:
                program = program_of(use.update, bucket.kernel.case.dtype)
                if program is not None:
                    scalars.append(program.scalars(use.update.scalars(*self._at(index, context))))
            if program is not None:
                shares.append((bucket.kernel, program.code, bucket.pick(grads), scalars))
        return joint_sums(self.backend, shares)

    def apply_rule(
        self, grads: Sequence[Tensor | Rows], context: StepContext, gate: bool | Traced
    ) -> Applied:
        plan, launches = self.plan, []
        if self._store.recipe.options.stats:
            # Before any address is taken, since only that waits for queued copies.
            self._changes = Changes(plan)
        for bucket in plan.filled:
            own_grads, scalars = bucket.pick(grads), []
            for use, index in bucket.leaders:
                scalars.append(use.formula(*self._at(index, context)))
            if self._skip is None:
                write = bucket.kernel.prepare(own_grads, scalars)
            else:
                write = bucket.kernel.prepare(own_grads, scalars, skip=self._skip)  # type: ignore[call-arg]
            launches.append((bucket, own_grads, write))
        numbers = context.numbers and self._next_numbers(context)
        self._launches = launches
        return Applied(self.pairs.weights, plan.slots, numbers)

    def _next_numbers(self, context: StepContext) -> dict[str, np.ndarray]:
        numbers = {name: old.copy() for name, old in context.numbers.items()}
        for bucket in self.plan.filled:
            for use, index in bucket.leaders:
                if use.update.number_names:
                    step = use.update.scalars(*self._at(index, context))
                    for name in use.update.number_names:
                        numbers[name][index] = float(bare(step[name]))
        return {name: new[self.plan.leader_of] for name, new in numbers.items()}

    def _at(self, index: int, context: StepContext) -> tuple[int, Scalar, StepContext]:
        """Returns the step, the rate and the context of one weight, and so of its cohort."""
        record = self.pairs.active[index]
        rate, scale = self._rates[record.group], record.lr_scale
        if context.numbers:
            numbers = {name: float(vector[index]) for name, vector in context.numbers.items()}
            context = context._replace(numbers=numbers)
        return self._counts.item(index) + 1, rate if scale == 1 else rate * scale, context

    def commit(self, state: StepState | None, then: Callable[[], None]) -> None:
        """Writes the weights, slots and counts together, and calls `then`. Signals must wait.

        `state` is what the pipeline's stages gave. Without it, only the counts go up.
        """
        plan, store, launches = self.plan, self._store, self._launches
        if launches:
            self._write(launches)
        if launches is not None or not self.grads:  # Else the step is skipped.
            self._plans.keep(store, plan)
            size = len(store.records) + len(store.waiting)
            plan.counts = state.counts if state else self._counts + _ONE
            store.counts.put(plan.indices, plan.counts, size)
            if state:
                for name, values in state.numbers.items():
                    store.numbers[name].put(plan.indices, values, size)
                store.set_shared(state.shared)
        if state:
            store.set_counters(state.counters)
            iterations = state.counters.iterations
        else:
            iterations = store.cells.iterations.get() + 1
            store.cells.iterations.set(iterations)
        then()
        if state and self._changes is not None:
            stats = {**state.stats, "update_norm": self._changes.norms()}
            for name, values in stats.items():
                store.stats[name].put(plan.indices, values, len(store.records))
        if launches is not None:
            every = store.recipe.options.param_sync_iter
            self.backend.after_update(self.pairs.weights, int(iterations), every)

    def _write(self, launches: list[_Launch]) -> None:
        """Runs the kernels. Those that may fail go first, and are undone if one does."""
        store, undo, in_turn = self._store, None, kernels_of(self.backend).in_turn
        risky, first = self.plan.risky_buckets(), []
        if risky and sum(bucket.written_bytes for bucket in risky) <= UNDO_BYTES:
            first = [launch for launch in launches if launch[0] in risky]
            launches = [launch for launch in launches if launch[0] not in risky]
            undo = self._undo(first)
        try:
            if first:
                in_turn([write for _, _, write in first])
                undo = None
            in_turn([write for _, _, write in launches])
        except BaseException as error:
            store.damage = damage_by(error)
            if undo is None:
                raise RuntimeError(store.damage) from error
            undo()
            store.damage = None
            raise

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
