"""An optimizer's state as the variables that Flax or Keras passes in and out of a graph."""

from collections.abc import Callable, Sequence

from tlx_optim.common.aliases import Params, Tensor, Weight
from tlx_optim.state.store import Store
from tlx_optim.step.variables import make_variables_ahead, variables_of


class Carried:
    def __init__(self, store: Store, new_home: Callable[[Tensor], Weight]) -> None:
        self._store, self._new_home = store, new_home
        self._made_for: object = None

    def make(self, params: Params) -> None:
        """Make the variables that a step of `params` needs. This runs before each graph call."""
        recipe, store = self._store.recipe, self._store
        backend = store.backend_for(params[0])

        def needs() -> object:
            slots = [id(record.slots) for record in store.records.values()]
            weights = [(id(x), x.dtype, backend.is_trainable(x)) for x in params]
            updates = [group.arithmetic for group in recipe.settings.groups]
            return recipe.options, updates, weights, slots

        if needs() != self._made_for:
            make_variables_ahead(backend, store, params)
            self._made_for = needs()

    def homes(self, others: Sequence[Tensor] = ()) -> list[Weight]:
        variables = [*others, *variables_of(self._store)]
        for variable in variables:
            if variable.home is None:
                variable.move_to(self._new_home(variable.stored()))
        return [variable.home for variable in variables]
