"""Move the state into variables of the framework, which a graph can read and assign."""

from tlx_optim.common.aliases import Params, Tensor
from tlx_optim.interface.backend import Backend
from tlx_optim.state.cells import PerWeight
from tlx_optim.state.rates import GraphRate
from tlx_optim.state.recipe import Recipe
from tlx_optim.state.store import MEASURED_AT, NORMS, Store
from tlx_optim.step.averaging import keeps_average
from tlx_optim.step.pairs import Pairs, checked_pairs


def vectors_of(recipe: Recipe, store: Store, pairs: Pairs) -> list[dict[str, PerWeight]]:
    """The counts, the tallies and the statistics that a step of these weights changes."""
    tallies = (name for record in pairs.active for name in recipe.rule_of(record).tallies())
    return [
        {"counts": store.counts},
        {name: store.tallies[name] for name in tallies},
        {name: store.stats[name] for name in (*NORMS, MEASURED_AT) if recipe.policy.stats},
    ]


def make_variables(
    host: Backend, recipe: Recipe, store: Store, pairs: Pairs
) -> dict[int, GraphRate]:
    """Make those that a step of these weights lacks. Returns the rate of each of their groups."""
    like, indices = pairs.weights[0], [record.index for record in pairs.active]
    with host.updating():
        slots = [
            record.fitted_slots(host, recipe.rule_of(record), pairs.label(index))
            for index, record in enumerate(pairs.active)
        ]
    for record, fitted in zip(pairs.active, slots):
        record.set_slots(host, fitted)
    store.note_step(host, pairs.listed)
    for vectors in vectors_of(recipe, store, pairs):
        for numbers in vectors.values():
            numbers.move_to(host, like, indices)
    for cell in (*store.cells, *[store.paused] * keeps_average(recipe)):
        cell.move_to(host, like)
    return {each.group: recipe.graph_rate(each.group, host, like) for each in pairs.active}


def make_variables_ahead(host: Backend, recipe: Recipe, store: Store, params: Params) -> None:
    """For a graph that takes the state as an argument, and so cannot add to it."""
    pairs = checked_pairs(host, store, list(map(host.unwrap, params)), params)
    for rate in make_variables(host, recipe, store, pairs).values() if pairs.active else ():
        rate.expect_formula()


def variables_of(recipe: Recipe, store: Store) -> list[Tensor]:
    """All that there are, in an order that changes only when one is added or dropped."""
    slots = [slot for record in store.records.values() for slot in record.slots.values()]
    return numbers_of(recipe, store) + slots


def numbers_of(recipe: Recipe, store: Store) -> list[Tensor]:
    """The variables that are no slots."""
    vectors = store.counts, *store.tallies.values(), *store.stats.values()
    cells = [*store.cells, store.paused, *(cell for each in vectors for _, cell in each.blocks)]
    cells += [cell for rate in recipe.graph_rates.values() for cell in rate.cells]
    return [cell.variable for cell in cells if cell.variable is not None]
