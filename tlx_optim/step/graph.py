"""A step that is added to the graph that a framework is tracing. A skipped step is a select."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from tlx_optim.aliases import Grads, Params, Tensor, Weights
from tlx_optim.backends.base import Backend
from tlx_optim.backends.parts import Rows
from tlx_optim.ir.programs import step_scalars, update_program
from tlx_optim.kernels.interpreter import Keep, in_place, shared_values, update_one
from tlx_optim.scalars import Traced, bare
from tlx_optim.step.pairs import Pairs, checked_pairs
from tlx_optim.step.rates import GraphRate, RateReader, check_graph_rate
from tlx_optim.step.recipe import Recipe
from tlx_optim.step.state import Counters, State, Store
from tlx_optim.step.update import Executor


class OpsExecutor(Executor):
    """Runs the rule in ordinary operations, with the counts and rates as tensors.

    `keep` says what becomes of each new value. If it only returns it, the whole step is pure.
    """

    def __init__(
        self, backend: Backend, recipe: Recipe, pairs: Pairs, rates: Mapping[int, Any], keep: Keep
    ) -> None:
        self.backend, self.pairs = backend, pairs
        self._recipe, self._rates, self._keep = recipe, rates, keep

    def traced(self, tensor: Tensor) -> Traced:
        return Traced(tensor, self.backend, self.pairs.weights[0])

    def is_finite(self, grads: list[Tensor]) -> Traced:
        return self.traced(self.global_norm(grads, 2)) < math.inf

    def apply_rule(
        self,
        weights: Weights,
        grads: list[Tensor | Rows],
        state: State,
        global_norm: Any,
        gate: bool | Traced,
    ) -> tuple[Weights, Sequence[Mapping[str, Tensor]]]:
        backend, recipe, t = self.backend, self._recipe, state.counts + 1
        condition = gate.tensor if isinstance(gate, Traced) else None
        new_weights, new_slots = list(weights), list(state.slots)
        programs: dict[tuple[int, str, float], Any] = {}
        for index, (record, weight) in enumerate(zip(self.pairs.active, weights)):
            if 0 in backend.shape(weight):
                continue
            if (key := (record.group, backend.dtype(weight), record.lr_scale)) not in programs:
                rule = recipe.settings.groups[record.group].rule
                program = update_program(rule, recipe.clipping.transform, key[1], simplify=True)
                rate, scale = self._rates[record.group], record.lr_scale
                step = step_scalars(rule, t, rate if scale == 1 else rate * scale)
                scalars = list(map(bare, program.scalars(step)))
                shared = shared_values(backend, program.code, scalars, global_norm, weight)
                programs[key] = program.code, shared
            code, shared = programs[key]
            # What depends on the step count is a vector over the weights.
            own = {node: x[index] if backend.shape(x) else x for node, x in shared.items()}
            inputs = [weight, grads[index], *state.slots[index].values()]
            results = update_one(backend, code, own, inputs, condition, self._keep)
            new_weights[index] = results[0]
            new_slots[index] = dict(zip(state.slots[index], results[2:]))
        return new_weights, new_slots


class GraphStep(OpsExecutor):
    """For a framework whose graphs read and assign variables. The state moves into those."""

    def __init__(
        self, host: Backend, recipe: Recipe, store: Store, grads: Grads, params: Params
    ) -> None:
        _check_recipe(recipe)
        backend = host.tracer.graph_ops()
        pairs = checked_pairs(backend, store, grads, list(map(host.tracer.outside_graph, params)))
        # Each value is assigned as soon as it is known, so that the graph need not hold them all.
        super().__init__(backend, recipe, pairs, {}, in_place)
        self._host, self._store = host, store
        self.grads = pairs.pick(grads)
        self._indices = [record.index for record in pairs.active]

    def enter(self, read_rates: RateReader) -> State:
        """Make the slots and the variables, outside the graph, and read them inside it."""
        read = self.backend.read
        rates = self._host.tracer.eagerly(self._make_variables)
        wanted = set(self._indices)
        self._blocks = [
            (indices, cell.variable, read(cell.variable))
            for indices, cell in self._store.counts.blocks
            if not wanted.isdisjoint(indices)
        ]
        indices, _, counts = self._blocks[0]
        if indices != self._indices:
            found = {i: old[place] for each, _, old in self._blocks for place, i in enumerate(each)}
            counts = self.backend.math.stack([found[index] for index in self._indices])
        self._counters = Counters._make(self.traced(read(x.variable)) for x in self._store.cells)
        self._rates = read_rates(rates, self._counters.iterations)
        return State(
            [each.slots for each in self.pairs.active], self.traced(counts), self._counters
        )

    def commit(self, state: State) -> None:
        backend, groups = self.backend, self._recipe.settings.groups
        places = {index: place for place, index in enumerate(self._indices)}
        for indices, variable, old in self._blocks:
            new = state.counts.tensor
            if indices != self._indices:
                each = [new[places[i]] if i in places else old[k] for k, i in enumerate(indices)]
                new = backend.math.stack(each)
            backend.assign(variable, new)
        for cell, before, after in zip(self._store.cells, self._counters, state.counters):
            if after is not before:
                backend.assign(cell.variable, before.operand(after))
        self._recipe.traced_rules |= {group: groups[group].rule for group in self._rates}

    def _make_variables(self) -> dict[int, GraphRate]:
        host, store, pairs, recipe = self._host, self._store, self.pairs, self._recipe
        like = pairs.weights[0]
        with host.updating():
            slots = [
                record.fitted_slots(host, recipe.settings.groups[record.group].rule, pairs.label(i))
                for i, record in enumerate(pairs.active)
            ]
        for record, fitted in zip(pairs.active, slots):
            record.set_slots(host, fitted)
        store.note_step(host, pairs.listed)
        store.counts.move_to(host, like, self._indices)
        for cell in store.cells:
            cell.move_to(host, like)
        return {each.group: recipe.graph_rate(each.group, host, like) for each in pairs.active}


def _check_recipe(recipe: Recipe) -> None:
    if recipe.policy.on_nonfinite == "raise":
        raise ValueError(
            'a compiled step cannot raise from inside its graph: use on_nonfinite="skip" and read '
            "opt.skipped_steps"
        )
    if recipe.policy.kernel not in ("auto", "ops"):
        raise ValueError(
            f"kernel={recipe.policy.kernel!r} does not exist inside a compiled step, where the "
            'rule becomes part of your graph: use kernel="auto"'
        )
    for source in recipe.settings.lr_sources():
        check_graph_rate(source)
