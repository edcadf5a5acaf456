"""A step that is added to the graph that a framework is tracing. A skipped step is a select."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from tlx_optim.common.aliases import Grads, Numbers, Params, Tensor
from tlx_optim.common.scalars import Scalar, Traced, bare, where
from tlx_optim.common.traced_settings import resolved
from tlx_optim.interface.backend import Backend, Rows
from tlx_optim.ir.code import WEIGHT, Code
from tlx_optim.ir.lowering import Program
from tlx_optim.ir.programs import Batching, batching_of, summed_tensors, update_program
from tlx_optim.ir.update import StepContext, Update
from tlx_optim.kernels.interpreter import (
    Keep,
    in_place,
    shared_values,
    sum_by_norms,
    sum_of_terms,
    update_one,
)
from tlx_optim.state.cells import PerWeight
from tlx_optim.state.overlap import Footprint
from tlx_optim.state.rates import RateReader
from tlx_optim.state.recipe import Recipe
from tlx_optim.state.store import Counters, Store
from tlx_optim.step.pairs import Pairs, checked_pairs
from tlx_optim.step.pipeline import Applied, Executor, ProgramOf, StepState
from tlx_optim.step.variables import make_variables, vectors_of


class _Alike(NamedTuple):
    """Weights of one group, update and dtype, which run the same code."""

    update: Update
    dtype: str
    #: The step's scalars. Those that depend on the step count are vectors, as the counts are.
    step: Numbers
    #: The weights' indices, by the place of their count in the state's vectors.
    by_place: Mapping[int, list[int]]


class OpsExecutor(Executor):
    """Runs the rule in ordinary operations, with the counts and rates as tensors.

    `keep` says what becomes of each new value. If it only returns it, the whole step is pure.
    `places` says where each weight's count is in the state's vectors, if some weights share one.
    Set `state` and `rates` before each step.
    """

    state: StepState
    rates: Mapping[int, Scalar]
    #: Whether all the weights are sure to have equal counts, so that one's scalars serve for all.
    in_lockstep = False

    def __init__(
        self, backend: Backend, recipe: Recipe, pairs: Pairs, keep: Keep, places: Sequence[int] = ()
    ) -> None:
        self.backend, self.pairs, self._recipe, self._keep = backend, pairs, recipe, keep
        self._places = places or range(len(pairs.active))

    def number(self, value: Tensor) -> Traced:
        return Traced(value, self.backend, self.pairs.weights[0])

    def norms(self, tensors: Sequence[Tensor]) -> Traced:
        return self.number(self.backend.norms(list(map(self.backend.read, tensors))))

    def gradient_norm(self, grads: Grads, order: float) -> Tensor:
        return self.backend.global_norm(grads, order)

    def sums(self, program_of: ProgramOf, grads: Grads, context: StepContext) -> list[Traced]:
        backend, parts = self.backend, defaultdict[int, list[Tensor]](list)
        for alike in self._alike(context):
            program = program_of(alike.update, alike.dtype)
            if program is None:
                continue
            for place, code in enumerate(summed_tensors(program.code)):
                for shared, indices in self._cohorts(program._replace(code=code), alike):
                    members = self._inputs(indices, grads)
                    parts[place] += [_sum_of_one(backend, code, shared, x) for x in members]
        # XLA would unroll a plain sum of the stack, and repeat it in the kernel of every weight.
        stacks = [backend.math.stack(each) for each in parts.values()]
        return [self.number(sum_by_norms(backend, stack)) for stack in stacks]

    def apply_rule(
        self, grads: Sequence[Tensor | Rows], context: StepContext, gate: bool | Traced
    ) -> Applied:
        clip, has_stats = self._recipe.clipping.transform, self._recipe.options.stats
        condition = gate.tensor if isinstance(gate, Traced) else None
        weights, slots = list(self.pairs.weights), list(self.state.slots)
        changes, numbers_at = list(weights), {}
        for alike in self._alike(context):
            update, dtype = alike.update, alike.dtype
            program = update_program(update, clip, dtype, simplify=True, with_change=has_stats)
            # A new number may be the same for all the weights, and so not yet a vector.
            numbers = {x: 0 * self.state.counts + alike.step[x] for x in update.number_names}
            numbers_at.update(dict.fromkeys(alike.by_place, numbers))
            for shared, indices in self._cohorts(program, alike):
                inputs, batching = self._inputs(indices, grads), batching_of(update, dtype)
                results = self.update_alike(program.code, batching, shared, inputs, condition)
                for index, values in zip(indices, results):
                    weights[index], changes[index], *new_slots = values
                    slots[index] = dict(zip(slots[index], new_slots))
        vectors = {x: self._vector(x, old, numbers_at) for x, old in context.numbers.items()}
        return Applied(weights, slots, vectors, self.norms(changes) if has_stats else None)

    def update_alike(
        self,
        code: Code,
        batching: Batching | None,
        shared: Mapping[int, Tensor],
        members: list[list[Tensor]],
        gate: Tensor,
    ) -> list[list[Tensor]]:
        """Runs `update_one` for each of some weights that differ in their tensors alone."""
        backend, keep = self.backend, self._keep
        return [update_one(backend, code, shared, x, gate, keep, batching) for x in members]

    def _alike(self, context: StepContext) -> Iterator[_Alike]:
        found: dict[tuple[int, Update, str, float], dict[int, list[int]]] = defaultdict(dict)
        for index, record in enumerate(self.pairs.active):
            update, dtype = self._recipe.update_of(record), self.backend.dtype(record.weight)
            by_place = found[record.group, update, dtype, record.lr_scale]
            by_place.setdefault(self._places[index], []).append(index)
        for (group, update, dtype, scale), by_place in found.items():
            rate = self.rates[group] if scale == 1 else self.rates[group] * scale
            yield _Alike(
                update, dtype, update.scalars(self.state.counts + 1, rate, context), by_place
            )

    def _cohorts(
        self, program: Program, alike: _Alike
    ) -> Iterator[tuple[dict[int, Tensor], list[int]]]:
        """Yields the values that the weights of one count share, and those weights unless empty."""
        backend, weights = self.backend, self.pairs.weights
        like = weights[next(iter(alike.by_place.values()))[0]]
        scalars = [bare(resolved(each)) for each in program.scalars(alike.step)]
        shared = shared_values(backend, program.code, scalars, like)
        by_place = alike.by_place
        if self.in_lockstep:
            by_place = {min(by_place): [index for each in by_place.values() for index in each]}
        for place, indices in by_place.items():
            filled = [index for index in indices if 0 not in backend.shape(weights[index])]
            if filled:
                yield (
                    {node: x[place] if backend.shape(x) else x for node, x in shared.items()},
                    filled,
                )

    def _inputs(self, indices: list[int], grads: Grads) -> list[list[Tensor]]:
        return [[self.pairs.weights[i], grads[i], *self.state.slots[i].values()] for i in indices]

    def _vector(self, name: str, old: Traced, numbers_at: Mapping[int, Numbers]) -> Traced:
        """Returns the new vector of one number, with each place from the rule of its weights."""
        vectors = [numbers_at[place].get(name, old) for place in sorted(numbers_at)]
        if all(each is vectors[0] for each in vectors):
            return vectors[0]
        return self.number(self.backend.math.stack([x.tensor[i] for i, x in enumerate(vectors)]))


def _sum_of_one(
    backend: Backend, code: Code, shared: Mapping[int, Tensor], inputs: Sequence[Tensor]
) -> Tensor:
    """`sum_of_terms`, with a factor or a condition of all the terms applied to their sum.

    XLA would first store such a number in a tensor as large as the weight.
    """
    ((position, index),) = code.outputs
    op, args = code.nodes[index][:2]
    is_shared, like = [arg in shared for arg in args], inputs[WEIGHT]

    def sum_of(arg: int) -> Tensor:
        return _sum_of_one(backend, replace(code, outputs=((position, arg),)), shared, inputs)

    def wide(arg: int) -> Tensor:
        return backend.cast(shared[arg], backend.widest_dtype(like))

    if op == "mul" and is_shared == [True, False]:
        return wide(args[0]) * sum_of(args[1])
    if op == "where" and is_shared == [True, False, True]:
        size = float(math.prod(backend.shape(like)))
        return backend.math.where(shared[args[0]], sum_of(args[1]), wide(args[2]) * size)
    return sum_of_terms(backend, code, shared, inputs)


class _Vector:
    """Some weights' numbers of a `PerWeight`, read from its variables inside a graph."""

    def __init__(self, backend: Backend, numbers: PerWeight, indices: list[int]) -> None:
        self._backend, self._indices, wanted = backend, indices, set(indices)
        # Copies, since a graph may refuse to assign to a variable that it has indexed.
        self._blocks = [
            (block, cell.variable, backend.copy(backend.read(cell.variable)))
            for block, cell in numbers.blocks
            if not wanted.isdisjoint(block)
        ]
        block, _, self.value = self._blocks[0]
        if block != indices:
            found = {i: old[place] for each, _, old in self._blocks for place, i in enumerate(each)}
            self.value = backend.math.stack([found[index] for index in indices])

    def assign(self, values: Tensor) -> None:
        places = {index: place for place, index in enumerate(self._indices)}
        for block, variable, old in self._blocks:
            new = values
            if block != self._indices:
                each = [new[places[i]] if i in places else old[k] for k, i in enumerate(block)]
                new = self._backend.math.stack(each)
            self._backend.assign(variable, new)


class GraphStep(OpsExecutor):
    """For a framework whose graphs read and assign variables. The state moves into those."""

    def __init__(self, host: Backend, store: Store, grads: Grads, params: Params) -> None:
        store.recipe.check_for_graph(store.settings)
        backend = host.graph_ops()
        pairs = checked_pairs(backend, store, grads, list(map(host.outside_graph, params)))
        if store.options.capturable:
            _check_one_device(host, store, pairs)
        # Each value is assigned as soon as it is known, so that the graph need not hold them all.
        super().__init__(backend, store.recipe, pairs, self._assign)
        self._host, self._store = host, store
        self.grads, self.has_written = pairs.pick(grads), False

    def _assign(self, backend: Backend, target: Tensor, rows: Tensor, value: Tensor) -> Tensor:
        self.has_written = True
        return in_place(backend, target, rows, value)

    def readable(self, grads: list[Tensor], *, after_hooks: bool = False) -> list[Tensor]:
        """Where the step runs on the tensors themselves, a view of a weight is copied too."""
        backend, grads = self.backend, super().readable(grads)
        if not backend.has_addresses or backend is not self._host:
            return grads
        written = [x for each in self.pairs.active for x in (each.weight, *each.slots.values())]
        footprint = Footprint(list(filter(None, map(backend.extent, written))))
        return [
            backend.copy(grad) if extent and footprint.touches(*extent) else grad
            for grad, extent in zip(grads, map(backend.extent, grads))
        ]

    def gate(self, finite: bool | Traced) -> bool | Traced:
        if not self._recipe.keeps_average():
            return finite
        paused = self.number(self.backend.read(self._store.paused.variable))
        return where(finite, 1 - paused, 0) > 0

    def enter(self, read_rates: RateReader) -> StepState:
        """Makes the slots and the variables outside the graph, and reads them inside it."""
        store, pairs = self._store, self.pairs
        rates = self._host.eagerly(lambda: make_variables(self._host, store, pairs))
        self.in_lockstep = self._host.steps_in_lockstep(pairs.weights)
        indices = [record.index for record in pairs.active]
        self._vectors = [
            {name: _Vector(self.backend, numbers, indices) for name, numbers in each.items()}
            for each in vectors_of(store, pairs)
        ]
        counts, numbers, stats = (
            {name: self.number(vector.value) for name, vector in each.items()}
            for each in self._vectors
        )
        counters = Counters._make(self.number(self.backend.read(x.variable)) for x in store.cells)
        shared = {
            name: self.number(self.backend.read(store.shared[name].variable))
            for name in store.recipe.first_shared_numbers()
        }
        self.rates = read_rates(rates, counters.iterations)
        slots = [record.slots for record in pairs.active]
        self.state = StepState(slots, counts["counts"], counters, numbers, stats, shared)
        return self.state

    def commit(self, new: StepState) -> None:
        store, old = self._store, self.state
        for vectors, values in zip(self._vectors, [{"counts": new.counts}, new.numbers, new.stats]):
            for name, vector in vectors.items():
                vector.assign(values[name].tensor)
        cells = list(zip(store.cells, old.counters, new.counters))
        cells += [(store.shared[name], old.shared[name], new.shared[name]) for name in old.shared]
        for cell, before, after in cells:
            if after is not before:
                self.backend.assign(cell.variable, before.operand(after))
        store.recipe.note_traced(self.rates)


def _check_one_device(host: Backend, store: Store, pairs: Pairs) -> None:
    """A capture records one device, and all the weights read the same counters and rates."""
    if not pairs.active:
        return
    counter = store.cells.iterations.variable
    device = host.device(pairs.weights[0] if counter is None else counter)
    for index, weight in enumerate(pairs.weights):
        if host.device(weight) != device:
            other = pairs.label(0) if counter is None else "the optimizer's state"
            raise ValueError(
                f"capturable=True works on one device, but {pairs.label(index)} is on "
                f"{host.device(weight)} and {other} on {device}. Build an optimizer for each "
                "device. To move a run, load its state_dict() into a new optimizer."
            )
