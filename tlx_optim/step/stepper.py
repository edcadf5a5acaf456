"""Take a step for an optimizer: read its state, call `update`, and commit the result."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

from tlx_optim.common.aliases import Gradient, Grads, Param, Params
from tlx_optim.common.signals import uninterrupted
from tlx_optim.interface.backend import Backend
from tlx_optim.interface.registry import backend_of
from tlx_optim.state.rates import RateReader, read_rates
from tlx_optim.state.recipe import Recipe
from tlx_optim.state.store import Record, Store, damage_by, while_averaged
from tlx_optim.step.checks import Doubts
from tlx_optim.step.eager import DeviceNumbers, EagerStep
from tlx_optim.step.graph import GraphStep
from tlx_optim.step.pairs import checked_pairs
from tlx_optim.step.pipeline import update
from tlx_optim.step.plan_cache import PlanCache
from tlx_optim.step.unknown_weights import refuse_unknown_weights
from tlx_optim.step.weight_settings import (
    apply_constraints,
    check_weight_settings,
    constrained,
    take_weight_rates,
)


class Stepper:
    #: The calls of Keras's `apply` that are under way. It applies weights' constraints itself.
    calls_of_keras = 0
    _by_group: tuple[object, dict[int, list[Param]]] = (None, {})

    def __init__(self, recipe: Recipe, store: Store) -> None:
        self.recipe, self.store = recipe, store
        self.plans, self.doubts = PlanCache(recipe, store), Doubts()

    def backend_for(self, param: Param) -> Backend:
        return self.store.backend or self.recipe.policy.checked_backend(backend_of(param))

    def refuse_unknown_weights(self, backend: Backend, records: Sequence[Record]) -> None:
        refuse_unknown_weights(backend, self.recipe.settings, records, self.store.records.values())

    def weights_by_group(self) -> dict[int, list[Param]]:
        """It is kept while no weight joins or moves, so that a loop over the groups is linear."""
        version = self.plans.token, len(self.store.records)
        if version != self._by_group[0]:
            found = defaultdict(list)
            for record in self.store.records.values():
                found[record.group].append(record.param)
            self._by_group = version, found
        return self._by_group[1]

    def lend_slots(self) -> list[Record]:
        """The records, for a caller that hands their slots on."""
        for record in self.store.records.values():
            if not record.lent:
                record.lent = self.store.has_lent_slots = True
                self.plans.clear()
        return list(self.store.records.values())

    def step(
        self,
        grads: Grads,
        params: Params,
        then: Callable[[], None] = lambda: None,
        rates: RateReader = read_rates,
        on_device: DeviceNumbers | None = None,
        **flags: bool,
    ) -> None:
        """`then` is called as a part of the step, if that is taken. `flags` are `update`'s.

        `rates` is for a step in a graph, and `on_device` for an eager one.
        """
        backend = self.backend_for(params[0] if params[0] is not None else grads[0])
        if backend.replica() is not None:
            # Replicas are threads that wait for each other, so none of them may hold the lock.
            self.require_ready()
            self._for_replicas(backend, list(grads), params, rates, flags)
            then()
            return
        with self.store.lock:
            self.require_ready()
            if backend.trace() is not None:
                self._in_graph(backend, grads, params, rates, flags)
                then()
            elif self.recipe.policy.capturable:
                with uninterrupted():
                    self._in_graph(backend, grads, params, rates, flags, runs_now=True)
                    then()
            else:
                # The rates come first, since a function of the user's may move a tensor.
                now = self.recipe.settings.rates()
                self.step_now(backend, grads, params, now, then, flags, on_device=on_device)

    def require_ready(self) -> None:
        store = self.store
        store.settle()
        if store.damage:
            raise RuntimeError(store.damage)
        if store.handed_over:
            store.require_eager("a step")
        if store.is_paused:
            raise RuntimeError(while_averaged("a step"))
        if store.stopped_rates:
            self.require_rates()

    def stopped_groups(self) -> list[int]:
        """The groups whose rate is still the number at which a loaded run's schedule stopped."""
        settings, stopped = self.recipe.settings, self.store.stopped_rates
        return [
            index
            for index, (lr, own) in enumerate(zip(settings.lr_sources(), settings.overrides))
            if not callable(lr) and lr == stopped.get(index if "lr" in own else None)
        ]

    def require_rates(self) -> None:
        groups, overrides = self.stopped_groups(), self.recipe.settings.overrides
        if not groups:
            self.store.stopped_rates = {}
            return
        remedy = (
            "Set opt.lr after the load, and before to_native: to a schedule that has "
            "last_epoch=opt.iterations - 1, or to a number if the rate is to stay constant"
        )
        if all("lr" in overrides[index] for index in groups):
            remedy = (
                f"The groups {groups} have rates of their own. In opt.param_groups, set each one's "
                '"lr", or delete that key and set "lr_scale" to make it follow opt.lr'
            )
        raise RuntimeError(
            "in the saved run a torch scheduler or a function set the learning rate. It is code, "
            f"so it was not saved, and the rate would stay where it is for ever. {remedy}. If the "
            "scheduler also cycled the momentum, as OneCycleLR does, go on setting that each step."
        )

    def step_now(
        self,
        backend: Backend,
        grads: Grads,
        params: Params,
        rates: Sequence[float],
        then: Callable[[], None],
        flags: dict[str, bool],
        is_first: bool = True,
        on_device: DeviceNumbers | None = None,
    ) -> None:
        """`is_first` is false for the later parts of an update that is taken in several.

        The caller holds the store's lock, though autograd may run this on a thread of its own.
        """
        recipe = self.recipe
        # Not only over the commit: a signal could leave a compiler's import broken, or the
        # framework's context half entered, with gradients off.
        with uninterrupted(), backend.updating():
            step = EagerStep(backend, recipe, self.store, self.plans, grads, params, rates)
            if step.is_new:
                self.doubts.check_pairs(backend, self.store, step.pairs)
                self.refuse_unknown_weights(backend, step.pairs.active)
                self.doubts.check_slot_dtype(recipe)
                self.doubts.check_paths(step.buckets)
            if on_device is not None and not step.take(on_device):
                return
            if is_first and not (on_device and on_device.rates):
                self.doubts.check_progress(recipe.settings, rates, step.pairs)
            state = step.state
            if step.grads:
                _, state = update(step, recipe, state, step.pairs.weights, step.grads, **flags)
            step.commit(state, then)
            if not self.calls_of_keras:
                step.constrain()

    def _in_graph(
        self,
        host: Backend,
        grads: Grads,
        params: Params,
        rates: RateReader,
        flags: dict[str, bool],
        runs_now: bool = False,
    ) -> None:
        step = GraphStep(host, self.recipe, self.store, grads, params)
        self.doubts.check_pairs(step.backend, self.store, step.pairs)
        check_weight_settings(host, self.recipe, step.pairs.active)
        take_weight_rates(host, self.recipe, step.pairs.active)
        self.refuse_unknown_weights(host, step.pairs.active)
        self.doubts.check_slot_dtype(self.recipe)
        if step.grads:
            self.plans.clear()  # The slots may be replaced.
            with step.backend.updating():
                weights, state = step.pairs.weights, step.enter(rates)
                try:
                    _, state = update(step, self.recipe, state, weights, step.grads, **flags)
                    step.commit(state)
                    if not self.calls_of_keras:
                        apply_constraints(constrained(host, step.pairs.active))
                except BaseException as error:
                    if runs_now and step.has_written:
                        self.store.damage = damage_by(error)
                    raise

    def _for_replicas(
        self,
        backend: Backend,
        grads: list[Gradient],
        params: Params,
        rates: RateReader,
        flags: dict[str, bool],
    ) -> None:
        """Replicas that share this optimizer sum their gradients, and one takes the step."""
        if not flags.get("reduced"):
            pairs = checked_pairs(backend, self.store, grads, params)
            summed = backend.reduce(pairs.pick(grads), pairs.weights)
            for place, grad in zip(pairs.places, summed):
                grads[place] = grad
        once = partial(
            self.step, grads, params, lambda: None, rates, None, **flags | {"reduced": True}
        )
        backend.once_for_replicas(once)
