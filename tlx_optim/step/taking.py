"""`take_step`: read an optimizer's state, run the pipeline, and commit the result."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

from tlx_optim.common.aliases import Grads, Params
from tlx_optim.common.signals import interruptibly, uninterrupted
from tlx_optim.interface.backend import Backend
from tlx_optim.ir.update import FIRST_STEP
from tlx_optim.state.rates import RateReader, read_rates
from tlx_optim.state.record import Record
from tlx_optim.state.settings import lr_value
from tlx_optim.state.store import Store, damage_by
from tlx_optim.step import checks
from tlx_optim.step.eager import DeviceNumbers, EagerStep
from tlx_optim.step.graph import GraphStep
from tlx_optim.step.pairs import Pairs, checked_pairs
from tlx_optim.step.pipeline import StepState, gathered, run_pipeline
from tlx_optim.step.plan import has_constraint
from tlx_optim.step.unknown_weights import refuse_unknown_weights


class StepRequest(NamedTuple):
    """A gradient or None for each of `params`, and what the caller has done or will do itself."""

    grads: Grads
    params: Params
    #: Called as a part of the step, if that is taken.
    then: Callable[[], None] = lambda: None
    #: Whether the replicas' gradients have been summed already.
    reduced: bool = False
    #: Whether the gradients still hold the loss scale.
    scaled: bool = False
    #: False if the caller applies the weights' constraints.
    constrain: bool = True
    #: How a step in a graph gets its learning rates.
    graph_rates: RateReader = read_rates
    #: For an eager step: inputs that lie on a card.
    on_device: DeviceNumbers | None = None


_interruptible_rate = partial(interruptibly, lr_value)


def take_step(store: Store, request: StepRequest) -> None:
    """Takes the step now, or adds it to the graph that is being traced."""
    backend = store.backend
    if backend is None:
        first = request.params[0]
        backend = store.backend_for(first if first is not None else request.grads[0])
    if backend.replica() is not None:
        _step_for_replicas(backend, store, request)
        return
    with store.lock:
        if not store.is_syncing and store.adapters():
            with store.edit():
                take_step(store, request)
            return
        checks.require_ready(store)
        recipe = store.recipe
        if backend.trace() is not None:
            _step_in_graph(backend, store, request, runs_now=False)
        elif recipe.options.capturable:
            with uninterrupted():
                _step_in_graph(backend, store, request, runs_now=True)
        else:
            # The rates come first, since a function of the user's may move a tensor.
            step_eagerly(backend, store, request, recipe.rates(_interruptible_rate))


def step_eagerly(
    backend: Backend,
    store: Store,
    request: StepRequest,
    rates: Sequence[float],
    is_first: bool = True,
) -> None:
    """Takes a step now. `is_first` is false for the later weights of an `in_backward` update.

    The caller holds the store's lock, though autograd may run this on a thread of its own.
    """
    on_device = request.on_device
    # Signals wait for the whole step, and not only for the commit. One could leave a compiler's
    # import broken, or the framework's context half entered, with gradients off.
    with uninterrupted(), backend.updating():
        step = EagerStep(backend, store, request.grads, request.params, rates)
        plan = step.plan
        if not plan.uses:
            _check_new_step(backend, store, step.pairs)
            checks.warn_of_broken_paths(store, plan.buckets)
        if on_device is not None and not step.take(on_device):
            return
        if is_first and not (on_device and on_device.rates):
            checks.warn_of_idle_steps(store, rates, step.pairs)
        if plan.is_plain:
            # Passing the state through stages that do nothing would be a fifth of a small step.
            grads, _ = gathered(step, store.recipe, step.grads, request.reduced, None)
            step.apply_rule(grads, FIRST_STEP, True)
            step.commit(None, request.then)
        else:
            state = step.enter()
            step.commit(_run(step, store, state, request) if step.grads else state, request.then)
        if step.plan.constrained and request.constrain and step.has_written:
            _apply_constraints(step.plan.constrained)


def _step_in_graph(host: Backend, store: Store, request: StepRequest, runs_now: bool) -> None:
    step = GraphStep(host, store, request.grads, request.params)
    active = step.pairs.active
    checks.check_weight_settings(host, store.recipe, active)
    store.take_weight_rates(host, active)
    _check_new_step(host, store, step.pairs)
    if step.grads:
        with step.backend.updating():
            state = step.enter(request.graph_rates)
            try:
                state = _run(step, store, state, request)
                step.commit(state)
                if request.constrain:
                    _apply_constraints(x for x in active if has_constraint(host, x))
            except BaseException as error:
                if runs_now and step.has_written:
                    store.damage = damage_by(error)
                raise
    request.then()


def _step_for_replicas(backend: Backend, store: Store, request: StepRequest) -> None:
    """Replicas that share this optimizer sum their gradients, and one of them takes the step.

    They are threads that wait for each other, so none of them may hold the lock.
    """
    checks.require_ready(store)
    grads = list(request.grads)
    if not request.reduced:
        pairs = checked_pairs(backend, store, grads, request.params)
        for place, grad in zip(pairs.places, backend.reduce(pairs.pick(grads), pairs.weights)):
            grads[place] = grad
    for_all = request._replace(grads=grads, reduced=True, then=lambda: None, on_device=None)
    backend.once_for_replicas(partial(take_step, store, for_all))
    request.then()


def _run(
    step: EagerStep | GraphStep, store: Store, state: StepState, request: StepRequest
) -> StepState:
    return run_pipeline(
        step, store.recipe, state, step.grads, reduced=request.reduced, scaled=request.scaled
    )[1]


def _check_new_step(backend: Backend, store: Store, pairs: Pairs) -> None:
    if backend.has_pure_steps:  # On any other, the constructor has refused traced settings.
        store.settings.require_numbers()
    checks.check_new_pairs(backend.graph_ops(), store, pairs)
    refuse_unknown_weights(backend, store.settings, pairs.active, store.records.values())
    checks.warn_of_unused_slot_dtype(store)


def _apply_constraints(records: Iterable[Record]) -> None:
    for record in records:
        if record.param.constraint is not None:
            record.param.assign(record.param.constraint(record.param))
