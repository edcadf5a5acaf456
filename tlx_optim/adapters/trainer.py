"""`to_native`: our optimizer as an object that a framework's trainers accept.

Each framework's `trainer.wrap` makes that object. This module has what all of them share.
"""

import importlib
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

from tlx_optim.common import arguments
from tlx_optim.common.aliases import Grads, Params
from tlx_optim.common.arguments import our_spelling
from tlx_optim.common.signals import uninterrupted
from tlx_optim.interface.compilers import outside_compilers
from tlx_optim.interface.registry import trainer_for
from tlx_optim.ir.rule import hyperparameters
from tlx_optim.lr import LRScheduler, ReduceOnPlateau
from tlx_optim.optimizer import Optimizer
from tlx_optim.state.store import Adapter, Edit, Store
from tlx_optim.step.eager import DeviceNumbers
from tlx_optim.step.taking import StepRequest, take_step

#: The key of our state in the state dict of an adapter.
OWN_STATE = "tlx_optim"
IN_BACKWARD = (
    "this optimizer never sees the loss, so in_backward=True cannot work. Build one of tlx_optim's "
    "with params=, and call opt.step(loss)."
)


def to_native(optimizer: Optimizer, *, step_schedules: bool = True) -> Any:
    """An optimizer of ours, in the form that its framework's trainers accept.

    `optimizer` still keeps all the state and does the updates, and is the result's `wrapped`. Only
    optax's form differs: its state is a tree that you hold, and `optimizer` is not used again.

    Args:
        optimizer: Built with `params=`, and with neither `loss_scale` nor `in_backward`. For optax
            `backend="jax"` is enough, and for Keras on TensorFlow `backend="tensorflow"`.
        step_schedules: Whether to step its schedules of `tlx_optim.lr` once after each update. With
            False, that is left to you, as a `ReduceOnPlateau` always is.

    Returns:
        A `torch.optim.Optimizer`; an optimizer of Keras, Paddle, MindSpore or MLX; or an
        `optax.GradientTransformation`.

    Example:
        >>> import torch, tlx_optim
        >>> model = torch.nn.Linear(2, 1)
        >>> optimizer = tlx_optim.to_native(tlx_optim.Lion(params=model))
        >>> model(torch.ones(2)).sum().backward()
        >>> optimizer.step()
        >>> optimizer.wrapped.iterations
        1
    """
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"to_native takes a tlx_optim optimizer, got {type(optimizer).__name__}")
    driver = Driver(optimizer, arguments.flag("step_schedules", step_schedules))
    store = optimizer._store
    name, needs_params = trainer_for(store.backend, store.params)
    if needs_params and not store.closed:
        raise ValueError(
            "to_native needs to know the weights: build the optimizer with params=. For optax "
            'backend="jax" is enough, and for Keras on TensorFlow backend="tensorflow".'
        )
    return importlib.import_module(f"tlx_optim.adapters.{name}.trainer").wrap(driver)


@outside_compilers
def uncompiled(action: Callable[..., None], *args: object) -> None:
    """Calls `action` outside any compiler.

    It serves modules that are imported after the compilers have been told what to leave out.
    """
    action(*args)


@outside_compilers
def to_native_step(adapter: Any, *args: object) -> None:
    """Runs an adapter's `_update` as Python. A compiler breaks its graph here, or raises."""
    store = adapter._driver.store
    with store.lock, uninterrupted(), Edit(store, adapter) as edit:
        adapter._update(edit, *args)


class Driver:
    """Takes the steps that a trainer asks for, and steps our schedules after each one."""

    def __init__(self, optimizer: Optimizer, step_schedules: bool) -> None:
        if optimizer._store.options.loss_scale:
            raise ValueError(
                "a trainer takes the gradients itself, so loss_scale would never see the loss. "
                "Build the optimizer without it, and use the trainer's own loss scaling."
            )
        if optimizer._store.options.in_backward:
            raise ValueError(IN_BACKWARD)
        self.optimizer, self.step_schedules = optimizer, step_schedules
        self.store: Store = optimizer._store
        #: The count of updates, and each schedule's position, as `advance` left them.
        self._advanced_to: tuple[int, list[tuple[LRScheduler, int]]] = -1, []

    def schedules(self) -> list[LRScheduler]:
        """Returns the schedules to step. A `ReduceOnPlateau` needs a metric, so users step it."""
        return [
            source
            for source in (self.store.settings.rate_functions() if self.step_schedules else [])
            if isinstance(source, LRScheduler) and not isinstance(source, ReduceOnPlateau)
        ]

    def update(self, grads: Grads, params: Params, on_device: DeviceNumbers | None = None) -> None:
        """Apply a gradient or None for each weight. The trainer has summed them across replicas."""
        if self._advanced_to[1]:
            self.check_schedules()
        take_step(self.store, StepRequest(grads, params, self.advance, True, on_device=on_device))

    def check_schedules(self, iterations: int | None = None) -> None:
        """Raises if something else has stepped a schedule since `advance` did.

        `iterations` is the count that the schedules stand at, if that is not the optimizer's own.
        """
        # A load, or the user's own loop, moves a schedule too, but along with the count.
        left_at, positions = self._advanced_to
        moved = any(schedule.last_epoch != position for schedule, position in positions)
        if moved and left_at == self._iterations(iterations):
            self._advanced_to = -1, []
            raise RuntimeError(
                "to_native steps the schedule after each update, and something else has stepped "
                "it too. To step it yourself, pass step_schedules=False."
            )

    def advance(self, steps: int = 1, iterations: int | None = None) -> None:
        """Steps the schedules, which then stand at `iterations` or at the optimizer's count."""
        schedules = self.store.recipe.fixed_rates is None and self.schedules()
        if schedules:
            for schedule in schedules * steps:
                schedule.step()
            positions = [(each, each.last_epoch) for each in schedules]
            self._advanced_to = self._iterations(iterations), positions

    def _iterations(self, given: int | None) -> int:
        return int(self.store.cells.iterations.get()) if given is None else given

    def set_lr(self, edit: Edit, lr: object) -> None:
        """Sets the rate for a trainer. A number is refused while `lr` is a schedule."""
        if not callable(lr):
            refuse_second_schedule(self.store.settings.lr)
        edit.set_settings(self.store.settings.with_shared_lr(lr))

    def refuse_hyperparameter(self, name: str) -> None:
        """Raises if `name`, which is being set on an adapter, is a hyperparameter."""
        known, bare = hyperparameters(self.store.settings.rule), name.lstrip("_")
        ours = [bare] if bare in known else our_spelling(bare, known)
        if ours:
            raise ValueError(f"{name} has no effect here: set optimizer.wrapped.{ours[0]} instead")


class NativeAdapter(Adapter):
    """What every result of `to_native` has, whichever framework's optimizer it also is."""

    _driver: Driver
    _takes_gradients = True

    @property
    def _store(self) -> Store:
        return self._driver.store

    @property
    def wrapped(self) -> Optimizer:
        """The tlx_optim optimizer that does the updates."""
        return self._driver.optimizer

    def averaged(self) -> AbstractContextManager[None]:
        """A block in which the model holds its averaged weights: see `Optimizer.averaged`."""
        return self.wrapped.averaged()

    def stats(self) -> dict[str, dict[str, float]]:
        """Each weight's norms in the last update: see `Optimizer.stats`."""
        return self.wrapped.stats()


def own_state(state_dict: Mapping[str, Any], framework: str) -> dict[str, Any]:
    if OWN_STATE not in state_dict:
        raise ValueError(
            f"this is not the state of an optimizer from to_native. To go on from a {framework} "
            "state, load it into that optimizer and pass that to tlx_optim.from_native."
        )
    return state_dict[OWN_STATE]


def refuse_second_schedule(source: object) -> None:
    if callable(source):
        raise RuntimeError(
            "the trainer or its scheduler set the learning rate, which already follows "
            f"{source!r}. Use one of the two: drop that scheduler, or make lr a number. If a file "
            "brought the schedule, set optimizer.wrapped.lr after the load."
        )
