"""Our optimizer as an `mlx.optimizers.Optimizer`."""

from typing import Any

import mlx.core as mx
import numpy as np
from mlx import nn, optimizers
from mlx.utils import tree_flatten, tree_map_with_path

from tlx_optim.adapters.schedules import Schedules
from tlx_optim.adapters.takeover import as_written
from tlx_optim.adapters.trainer import Driver, NativeAdapter
from tlx_optim.backends.mlx.compiled import LOCKSTEP, CarriedArrays
from tlx_optim.backends.mlx.variables import ArrayEntry, copy_of, set_value, value_of
from tlx_optim.common.aliases import Number, Tensor, Tree, Weight, Weights
from tlx_optim.interface.backend import Backend
from tlx_optim.interface.registry import get_backend
from tlx_optim.lr import LRScheduler, ReduceOnPlateau
from tlx_optim.state.rates import FunctionOfCount, takes_count
from tlx_optim.state.settings import LearningRate
from tlx_optim.state.store import Edit
from tlx_optim.step.taking import StepRequest, take_step
from tlx_optim.step.variables import Carried, number_variables

#: The keys of `state` that say where the rates stand, so that a saved state can bring them back.
_RATES, _POSITIONS = "numbers.rates", "numbers.schedule_positions"
_USE_LOAD = "tlx_optim.save and tlx_optim.load take the optimizer with any settings and groups"


class MlxSchedules(Schedules):
    to_retrace = "Compile the function again"
    without_formula = "Pass step_schedules=False to to_native, and step it between the calls."

    def adopt(self, source: LearningRate) -> LearningRate:
        if takes_count(source):
            source = FunctionOfCount(source, "mlx", "uint64")
            source.follows = self._driver.store.cells.iterations
        return source


class MlxOptimizer(optimizers.Optimizer, NativeAdapter):
    """What `to_native` gives for MLX. `state` is a flat dict, which stays the same object."""

    def __init__(self, driver: Driver) -> None:
        self._schedules, self._carried = MlxSchedules(driver), Carried(driver.store, self._traits)
        self._state = CarriedArrays()
        # `mx.compile` knows the arrays by their order, so these keep their places.
        self._state.arrays |= dict.fromkeys((_RATES, _POSITIONS), mx.array(0))
        self._entries: dict[str, ArrayEntry] = {}
        self._driver = driver
        with driver.store.edit(sync=False) as edit:
            self._schedules.adopt_all(edit)
        driver.store.attach(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._store.attach(self)

    @property
    def _backend(self) -> Backend:
        return get_backend("mlx")

    def __setattr__(self, name: str, value: object) -> None:
        if "_driver" in vars(self):
            self._driver.refuse_hyperparameter(name)
        super().__setattr__(name, value)

    def init(self, parameters: Tree) -> None:
        _ = self.state

    def update(self, model: nn.Module, gradients: Tree) -> None:
        weights, given = self._weights(gradients, model)
        if any(value_of(weights[name]) is not given[name] for name in weights):
            model.update(self.apply_gradients(gradients, model))
            return
        del given  # MLX reuses the memory of old weights that nothing holds.
        self._take_step(gradients, weights)

    def apply_gradients(self, gradients: Tree, parameters: Tree) -> Tree:
        """Returns the new parameters and leaves the old ones alone, as MLX's own does."""
        weights, given = self._weights(gradients, parameters)
        held = {name: (copy_of(weights[name]), copy_of(given[name])) for name in weights}
        try:
            for name, weight in weights.items():
                set_value(weight, held[name][1])
            self._take_step(gradients, weights)
            return tree_map_with_path(lambda name, _: copy_of(weights[name]), gradients)
        finally:
            for name, weight in weights.items():
                set_value(weight, held[name][0])

    @property
    def step(self) -> Tensor:
        self.init(None)
        return self._backend.cast(self._store.cells.iterations.variable, "uint64")

    @property
    def learning_rate(self) -> Tensor:
        return mx.array(self.wrapped.current_lr)

    @learning_rate.setter
    def learning_rate(self, lr: Number) -> None:
        with self._store.edit() as edit:
            lr = as_written(lr) if isinstance(lr, mx.array) else self._schedules.adopt(lr)
            self._driver.set_lr(edit, lr)

    @property
    def state(self) -> dict[str, Tensor]:
        if self._backend.trace() is None:
            self._store.take_edits()
            self._refresh()
        return self._state.arrays

    @state.setter
    def state(self, state: Tree) -> None:
        self._store.require_whole("setting the state")
        given, own = dict(tree_flatten(state)), self.state
        given[LOCKSTEP] = own[LOCKSTEP]
        forms = [{(key, x.shape, x.dtype) for key, x in each.items()} for each in (given, own)]
        if forms[0] != forms[1]:
            key = min(key for key, *_ in forms[0] ^ forms[1])
            raise ValueError(f"this state differs from the optimizer's in {key!r}. {_USE_LOAD}.")
        sources = self._store.settings.lr_sources()
        if any(isinstance(source, ReduceOnPlateau) for source in sources):
            raise ValueError(f"`state` lacks what a ReduceOnPlateau has seen. {_USE_LOAD}.")
        with self._store.edit() as edit:
            own.update(given)
            settings = self._store.settings
            rates = [as_written(rate) for rate in np.array(given[_RATES])]
            for index, (source, position) in enumerate(zip(sources, given[_POSITIONS].tolist())):
                if isinstance(source, LRScheduler):
                    source.load_state_dict(source.state_dict() | {"last_epoch": position})
                elif callable(source) or np.float32(source) == np.float32(rates[index]):
                    continue
                elif "lr" in settings.groups[index].overrides:
                    edit.set_group(index, settings.groups[index].edited({"lr": rates[index]}))
                else:
                    edit.set_lr(rates[index])
            edit.set_settings(self._store.settings)  # The graph's rates follow these again.
            self._driver.advance(0, self._schedules.stepped_to())
            self._schedules.catch_up()

    def _take_step(self, gradients: Tree, weights: dict[str, Weight]) -> None:
        # The weights of a module that the model uses twice are listed twice.
        sums: dict[int, tuple[Tensor, Weight]] = {}
        for name, grad in tree_flatten(gradients):
            earlier = sums.get(id(weights[name]))
            sums[id(weights[name])] = grad + earlier[0] if earlier else grad, weights[name]
        grads, listed = [x for x, _ in sums.values()], [x for _, x in sums.values()]
        if not grads:
            raise ValueError("there are no gradients: is the whole model frozen?")
        if self._backend.trace() is not None:
            take_step(self._store, StepRequest(grads, listed, graph_rates=self._schedules.rates))
            return
        with self._store.edit():
            self._driver.update(grads, listed)

    def _weights(self, gradients: Tree, parameters: Tree) -> tuple[dict[str, Weight], Tree]:
        """Returns our weight for each gradient, and each of `parameters`, by their paths."""
        records, given = self._store.records.values(), dict(tree_flatten(parameters))
        named = {record.name: record.weight for record in records}
        holders = {id(value_of(record.weight)): record.weight for record in records}
        weights = {}
        for name, _ in tree_flatten(gradients):
            weight = named.get(name, holders.get(id(given.get(name))))
            if weight is None or name not in given:
                raise ValueError(
                    f"there is a gradient for {name!r}, which is not among the optimizer's params "
                    "and the given parameters. Freeze it, or build the optimizer with params=model."
                )
            weights[name] = weight
        return weights, given

    def _traits(self, weights: Weights) -> object:
        return [(self._backend.dtype(x), self._backend.is_trainable(x)) for x in weights]

    def _refresh(self) -> None:
        """Makes all that a step needs, and brings `state` up to date."""
        store, arrays = self._store, self._state.arrays
        if self._carried.make(store.params):
            self._gather()
        history = store.history(np.array([record.index for record in self._trained], int))
        self._state.set_lockstep([x.weight for x in self._trained], (history == history[:1]).all())
        sources = store.settings.lr_sources()
        arrays[_POSITIONS] = mx.array([getattr(source, "last_epoch", 0) for source in sources])
        arrays[_RATES] = mx.array([0.0 if callable(source) else source for source in sources])

    def _gather(self) -> None:
        """Moves the optimizer's variables into `state`, in place of those that it had."""
        store, arrays = self._store, self._state.arrays
        for key, entry in self._entries.items():
            entry.move_to({}, key)
            del arrays[key]
        self._schedules.make_variables(self._backend, store.weights[0])
        numbers = [*(cell.variable for cell in self._schedules.cells), *number_variables(store)]
        self._entries = {f"numbers.n{place}": each for place, each in enumerate(numbers)}
        for record in store.records.values():
            name = record.name or record.index
            self._entries |= {f"slots.{name}.{key}": slot for key, slot in record.slots.items()}
        for key, entry in self._entries.items():
            entry.move_to(arrays, key)
        self._trained = [x for x in store.records.values() if self._backend.is_trainable(x.weight)]

    def _take_edits(self, edit: Edit) -> None:
        self._schedules.adopt_all(edit)
        self._schedules.catch_up()

    def _show(self, edit: Edit, loaded: bool = False) -> None:
        if self._entries:
            self._refresh()


wrap = MlxOptimizer
