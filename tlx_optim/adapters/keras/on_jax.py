"""The Keras optimizer on JAX, whose step is pure: all its state must be among its `variables`."""

import keras

from tlx_optim.adapters.keras.engine import Engine
from tlx_optim.adapters.trainer import Driver
from tlx_optim.backends.jax import traces
from tlx_optim.backends.jax.variables import Variable, has_value, sharding_of, traits_of
from tlx_optim.backends.keras import private
from tlx_optim.step.variables import Carried, variables_of


class JaxEngine(Engine):
    def __init__(self, adapter: keras.optimizers.Optimizer, driver: Driver) -> None:
        super().__init__(adapter, driver)
        self._carried = Carried(driver.store, traits_of)
        self._variables: list[keras.Variable] = []

    def variables(self) -> list[keras.Variable]:
        """Also makes any that are missing, since Keras calls this just before a run of updates."""
        if self.adapter.built and self.is_at_rest():
            store, weights = self.driver.store, private.trained_variables(self.adapter)
            store.take_edits()
            self._carried.make(weights)
            self.schedules.make_variables(store.backend_for(weights[0]), weights[0])
            self.driver.check_schedules()
            self.driver.advance(0)  # From here on, any other step of a schedule is noticed.
            own = [cell.variable for cell in self.schedules.cells]
            self._variables = list(map(_home_of, [*own, *variables_of(store)]))
        return self._variables

    def is_at_rest(self) -> bool:
        count = private.call_count(self.adapter)
        is_inside = traces.keras_scope() or not traces.is_outermost()
        return not is_inside and has_value(count) and not count.value.is_deleted()


def _home_of(variable: Variable) -> keras.Variable:
    if variable.home is None:
        array = variable.stored()
        options = {"trainable": False, "autocast": False, "layout": sharding_of(array)}
        variable.move_to(keras.Variable(array, name="state", **options))
    return variable.home


create = JaxEngine
