"""A step that is added to the graph that a framework is tracing. A skipped step is a select."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tlx_optim.common.aliases import Grads, Params, Tensor, Weights
from tlx_optim.common.scalars import Traced, bare, where
from tlx_optim.interface.backend import Backend, Rows
from tlx_optim.ir.code import Code
from tlx_optim.ir.programs import Framing, framing_of, step_scalars, update_program
from tlx_optim.kernels.interpreter import Keep, in_place, shared_values, update_one
from tlx_optim.rule import Rule
from tlx_optim.state.cells import PerWeight
from tlx_optim.state.overlap import Footprint
from tlx_optim.state.rates import RateReader, check_graph_rate
from tlx_optim.state.recipe import Recipe
from tlx_optim.state.settings import Settings
from tlx_optim.state.store import Counters, Record, State, Store
from tlx_optim.step.averaging import keeps_average
from tlx_optim.step.pairs import Pairs, checked_pairs
from tlx_optim.step.pipeline import Applied, Executor
from tlx_optim.step.variables import make_variables, vectors_of


class _Prepared(NamedTuple):
    """A rule as it serves weights of one group and dtype."""

    code: Code
    shared: Mapping[int, Tensor]
    framing: Framing | None
    tallies: Mapping[str, Traced]


class OpsExecutor(Executor):
    """Runs the rule in ordinary operations, with the counts and rates as tensors.

    `keep` says what becomes of each new value. If it only returns it, the whole step is pure.
    `places` says where each weight's count and tallies are in the state's vectors, if some share.
    """

    def __init__(
        self,
        backend: Backend,
        recipe: Recipe,
        pairs: Pairs,
        rates: Mapping[int, Any],
        keep: Keep,
        places: Sequence[int] = (),
    ) -> None:
        self.backend, self.pairs = backend, pairs
        self._places = places or range(len(pairs.active))
        self._recipe, self._rates, self._keep = recipe, rates, keep

    def traced(self, tensor: Tensor) -> Traced:
        return Traced(tensor, self.backend, self.pairs.weights[0])

    def is_finite(self, grads: list[Tensor]) -> Traced:
        return self.traced(self.global_norm(grads, 2)) < math.inf

    def norms(self, tensors: Sequence[Tensor]) -> Traced:
        return self.traced(self.backend.norms(list(map(self.backend.read, tensors))))

    def apply_rule(
        self,
        weights: Weights,
        grads: list[Tensor | Rows],
        state: State,
        global_norm: Any,
        gate: bool | Traced,
    ) -> Applied:
        backend, condition = self.backend, gate.tensor if isinstance(gate, Traced) else None
        new_weights, new_slots, changes = list(weights), list(state.slots), list(weights)
        prepared: dict[Any, _Prepared] = {}
        by_place: dict[int, _Prepared] = {}
        alike: dict[Any, list[int]] = {}
        for index, (record, weight) in enumerate(zip(self.pairs.active, weights)):
            rule, dtype = self._recipe.rule_of(record), backend.dtype(weight)
            if (key := (record.group, rule, dtype, record.lr_scale)) not in prepared:
                prepared[key] = self._prepare(record, rule, state, global_norm)
            by_place[self._places[index]] = prepared[key]
            if 0 not in backend.shape(weight):
                alike.setdefault((key, self._places[index]), []).append(index)
        for (key, place), indices in alike.items():
            code, shared, framing, _ = prepared[key]
            # What depends on the step count is a vector, as the counts are.
            own = {node: x[place] if backend.shape(x) else x for node, x in shared.items()}
            members = [[weights[i], grads[i], *state.slots[i].values()] for i in indices]
            results = self.update_alike(code, framing, own, members, condition)
            for index, values in zip(indices, results):
                new_weights[index], changes[index], *slots = values
                new_slots[index] = dict(zip(state.slots[index], slots))
        tallies = {name: self._tally(name, old, by_place) for name, old in state.tallies.items()}
        norms = self.norms(changes) if self._recipe.policy.stats else None
        return Applied(new_weights, new_slots, tallies, norms)

    def update_alike(
        self,
        code: Code,
        framing: Framing | None,
        shared: Mapping[int, Tensor],
        members: list[list[Any]],
        gate: Tensor,
    ) -> list[list[Tensor]]:
        """`update_one` for each of some weights that differ in their tensors alone."""
        backend, keep = self.backend, self._keep
        return [update_one(backend, code, shared, x, gate, keep, framing) for x in members]

    def _prepare(self, record: Record, rule: Rule, state: State, global_norm: Any) -> _Prepared:
        recipe, dtype = self._recipe, self.backend.dtype(record.weight)
        clip, with_change = recipe.clipping.transform, recipe.policy.stats
        program = update_program(rule, clip, dtype, simplify=True, with_change=with_change)
        rate, scale = self._rates[record.group], record.lr_scale
        past = {**state.tallies, "iterations": state.counters.iterations}
        step = step_scalars(rule, state.counts + 1, rate if scale == 1 else rate * scale, past)
        scalars = list(map(bare, program.scalars(step)))
        shared = shared_values(self.backend, program.code, scalars, global_norm, record.weight)
        # A new tally may be one number for all the weights.
        tallies = {name: 0 * state.counts + step[name] for name in rule.tallies()}
        return _Prepared(program.code, shared, framing_of(rule, dtype), tallies)

    def _tally(self, name: str, old: Traced, by_place: Mapping[int, _Prepared]) -> Traced:
        vectors = [by_place[place].tallies.get(name, old) for place in sorted(by_place)]
        if all(each is vectors[0] for each in vectors):
            return vectors[0]
        return self.traced(self.backend.math.stack([x.tensor[i] for i, x in enumerate(vectors)]))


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

    def __init__(
        self, host: Backend, recipe: Recipe, store: Store, grads: Grads, params: Params
    ) -> None:
        check_recipe(recipe, recipe.settings)
        backend = host.graph_ops()
        pairs = checked_pairs(backend, store, grads, list(map(host.outside_graph, params)))
        if recipe.policy.capturable:
            _check_one_device(host, store, pairs)
        # Each value is assigned as soon as it is known, so that the graph need not hold them all.
        super().__init__(backend, recipe, pairs, {}, self._assign)
        self._host, self._store = host, store
        self.grads, self.has_written = pairs.pick(grads), False

    def _assign(self, *where_and_what: Any) -> Tensor:
        self.has_written = True
        return in_place(*where_and_what)

    def readable(self, grads: list[Tensor], *, after_hooks: bool = False) -> list[Tensor]:
        """Where the step runs on the tensors themselves, a view of a weight can be told too."""
        backend, grads = self.backend, super().readable(grads)
        if not backend.has_addresses or backend is not self._host:
            return grads
        written = [x for each in self.pairs.active for x in (each.weight, *each.slots.values())]
        footprint = Footprint([at for x in written if (at := backend.extent(x))])
        return [
            backend.copy(x) if (at := backend.extent(x)) and footprint.touches(*at) else x
            for x in grads
        ]

    def gate(self, finite: bool | Traced) -> bool | Traced:
        if not keeps_average(self._recipe):
            return finite
        paused = self.traced(self.backend.read(self._store.paused.variable))
        return where(finite, 1 - paused, 0) > 0

    def enter(self, read_rates: RateReader) -> State:
        """Make the slots and the variables, outside the graph, and read them inside it."""
        read, parts = self.backend.read, (self._recipe, self._store, self.pairs)
        rates = self._host.eagerly(lambda: make_variables(self._host, *parts))
        indices = [record.index for record in self.pairs.active]
        self._vectors = [
            {name: _Vector(self.backend, numbers, indices) for name, numbers in each.items()}
            for each in vectors_of(*parts)
        ]
        counts, tallies, stats = (
            {name: self.traced(vector.value) for name, vector in each.items()}
            for each in self._vectors
        )
        self._counters = Counters._make(self.traced(read(x.variable)) for x in self._store.cells)
        self._rates = read_rates(rates, self._counters.iterations)
        slots = [each.slots for each in self.pairs.active]
        return State(slots, counts["counts"], self._counters, tallies, stats)

    def commit(self, state: State) -> None:
        backend, groups = self.backend, self._recipe.settings.groups
        for vectors, new in zip(
            self._vectors, ({"counts": state.counts}, state.tallies, state.stats)
        ):
            for name, vector in vectors.items():
                vector.assign(new[name].tensor)
        for cell, before, after in zip(self._store.cells, self._counters, state.counters):
            if after is not before:
                backend.assign(cell.variable, before.operand(after))
        self._recipe.traced_rules |= {group: groups[group].rule for group in self._rates}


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


def check_recipe(recipe: Recipe, settings: Settings) -> None:
    step = "a step with capturable=True" if recipe.policy.capturable else "a compiled step"
    if recipe.policy.on_nonfinite == "raise":
        raise ValueError(
            f'{step} cannot raise from inside its graph: use on_nonfinite="skip" and read '
            "opt.skipped_steps"
        )
    if recipe.policy.kernel not in ("auto", "ops"):
        raise ValueError(
            f"kernel={recipe.policy.kernel!r} does not exist inside {step}, where the "
            'rule becomes part of your graph: use kernel="auto"'
        )
    for source in settings.lr_sources():
        check_graph_rate(source)
