"""An optimizer's state as the variables that Flax or Keras passes in and out of a graph."""

from collections.abc import Callable, Sequence
from typing import Any

from tlx_optim.common.aliases import Params, Tensor
from tlx_optim.step.stepper import Stepper
from tlx_optim.step.variables import make_variables_ahead, variables_of


class Carried:
    def __init__(self, stepper: Stepper, new_home: Callable[[Tensor], Any]) -> None:
        self._stepper, self._new_home = stepper, new_home
        self._made_for: Any = None

    def make(self, params: Params) -> None:
        """The variables that a step of `params` needs. This runs before each call of a graph."""
        recipe, store = self._stepper.recipe, self._stepper.store
        backend = self._stepper.backend_for(params[0])

        def needs() -> Any:
            slots = [id(record.slots) for record in store.records.values()]
            weights = [(id(x), x.dtype, backend.is_trainable(x)) for x in params]
            return recipe.policy, [group.rule for group in recipe.settings.groups], weights, slots

        if needs() != self._made_for:
            self._stepper.plans.clear()
            make_variables_ahead(backend, recipe, store, params)
            self._made_for = needs()

    def homes(self, others: Sequence[Tensor] = ()) -> list[Any]:
        variables = [*others, *variables_of(self._stepper.recipe, self._stepper.store)]
        for variable in variables:
            if variable.home is None:
                variable.move_to(self._new_home(variable.stored()))
        return [variable.home for variable in variables]
