"""Move the state into variables of the framework, which a graph can read and assign."""

from collections.abc import Callable

from tlx_optim.common.aliases import Params, Tensor
from tlx_optim.interface.backend import Backend
from tlx_optim.state.cells import PerWeight
from tlx_optim.state.rates import GraphRate
from tlx_optim.state.store import MEASURED_AT, NORMS, Store
from tlx_optim.step.pairs import Pairs, checked_pairs


def vectors_of(store: Store, pairs: Pairs) -> list[dict[str, PerWeight]]:
    """Returns the counts, the numbers and the statistics that a step of these weights changes."""
    updates = map(store.recipe.update_of, pairs.active)
    return [
        {"counts": store.counts},
        {name: store.numbers[name] for update in updates for name in update.number_names},
        {name: store.stats[name] for name in (*NORMS, MEASURED_AT) if store.options.stats},
    ]


def make_variables(host: Backend, store: Store, pairs: Pairs) -> dict[int, GraphRate]:
    """Makes the variables that a step of these weights lacks, and returns their groups' rates."""
    recipe, like = store.recipe, pairs.weights[0]
    with host.updating():
        slots = [
            record.fitted_slots(host, recipe.update_of(record), pairs.label(index))
            for index, record in enumerate(pairs.active)
        ]
    store.forget_plans()  # Some slots may be new ones.
    for record, fitted in zip(pairs.active, slots):
        record.set_slots(host, fitted)
    store.note_step(host, pairs.listed)
    indices = [record.index for record in pairs.active]
    for vectors in vectors_of(store, pairs):
        for numbers in vectors.values():
            numbers.move_to(host, like, indices)
    first = recipe.first_shared_numbers()
    store.set_shared({name: value for name, value in first.items() if name not in store.shared})
    for cell in (*store.cells, *store.shared.values()):
        cell.move_to(host, like)
    if recipe.keeps_average():
        store.paused.move_to(host, like)
    return {each.group: recipe.graph_rate(each.group, host, like) for each in pairs.active}


def make_variables_ahead(host: Backend, store: Store, params: Params) -> None:
    """For a graph that takes the state as an argument, and so cannot add to it."""
    pairs = checked_pairs(host, store, list(map(host.unwrap, params)), params)
    if pairs.active:
        for rate in make_variables(host, store, pairs).values():
            rate.expect_formula()


class Carried:
    """An optimizer's state as the variables that a framework passes in and out of a graph."""

    def __init__(self, store: Store, traits_of: Callable[[Params], object]) -> None:
        """`traits_of` gives what can change of some weights: their dtypes, and which are frozen."""
        self._store, self._traits_of = store, traits_of
        self._made_for: object = None

    def make(self, params: Params) -> bool:
        """Makes the variables that a step of `params` needs. Returns False if nothing has changed.

        This runs before each call of the graph.
        """
        recipe, store = self._store.recipe, self._store
        backend = store.backend_for(params[0])

        def needs() -> object:
            slots = [id(record.slots) for record in store.records.values()]
            weights = list(map(id, params)), self._traits_of(params)
            updates = [group.arithmetic for group in recipe.settings.groups]
            return recipe.options, updates, weights, slots

        if needs() == self._made_for:
            return False
        make_variables_ahead(backend, store, params)
        self._made_for = needs()
        return True


def variables_of(store: Store) -> list[Tensor]:
    """Returns all the variables, in an order that changes only when one is added or dropped."""
    slots = [slot for record in store.records.values() for slot in record.slots.values()]
    return number_variables(store) + slots


def number_variables(store: Store) -> list[Tensor]:
    """Returns the variables that are not slots."""
    vectors = store.counts, *store.numbers.values(), *store.stats.values()
    cells = [*store.cells, store.paused, *store.shared.values()]
    cells += [cell for each in vectors for _, cell in each.blocks]
    cells += [cell for rate in store.recipe.graph_rates.values() for cell in rate.cells]
    return [cell.variable for cell in cells if cell.variable is not None]
