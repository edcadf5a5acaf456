"""An optimizer's state as the variables that Flax or Keras passes in and out of a graph."""

from tlx_optim.backends.jax.variables import traits_of
from tlx_optim.common.aliases import Params
from tlx_optim.state.store import Store
from tlx_optim.step.variables import make_variables_ahead


class Carried:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._made_for: object = None

    def make(self, params: Params) -> None:
        """Make the variables that a step of `params` needs. This runs before each graph call."""
        recipe, store = self._store.recipe, self._store
        backend = store.backend_for(params[0])

        def needs() -> object:
            slots = [id(record.slots) for record in store.records.values()]
            weights = list(map(id, params)), traits_of(params)
            updates = [group.arithmetic for group in recipe.settings.groups]
            return recipe.options, updates, weights, slots

        if needs() != self._made_for:
            make_variables_ahead(backend, store, params)
            self._made_for = needs()
