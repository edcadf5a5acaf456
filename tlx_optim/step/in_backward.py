"""One update, taken a weight at a time while the backward pass runs."""

from threading import Lock
from typing import Any

from tlx_optim.common.aliases import Gradient, Params
from tlx_optim.interface.backend import Backend
from tlx_optim.step.stepper import Stepper

STEP_UNDER_WAY = (
    "a step with in_backward=True is under way, and only some weights have had it. Wait until "
    "opt.step(loss) has returned."
)


class PartialSteps:
    """All have the same rates and counters. From the first to the last, the store is not whole."""

    def __init__(self, stepper: Stepper, backend: Backend, params: Params) -> None:
        self._stepper, self._backend, self._params = stepper, backend, params
        self._store, self._lock = stepper.store, Lock()  # Each device has a thread of its own.
        self.done: set[int] = set()

    def __enter__(self) -> "PartialSteps":
        return self

    def take(self, place: int, grad: Gradient) -> None:
        def then() -> None:
            self.done.add(place)
            self._store.set_counters(self._counters)
            self._store.damage = STEP_UNDER_WAY

        with self._lock:
            if place in self.done:
                raise RuntimeError(
                    "a weight got a second gradient after its update, as under reentrant "
                    "activation checkpointing. Checkpoint with use_reentrant=False."
                )
            if is_first := not self.done:  # Not before: the loss function may set the rate.
                self._stepper.require_ready()
                self._rates = self._stepper.recipe.settings.rates()
                self._counters = self._store.counters()
            pair = [grad], (self._params[place],)
            self._stepper.step_now(self._backend, *pair, self._rates, then, {}, is_first=is_first)

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if not self.done:
            return
        if error is None:
            self._store.cells.iterations.set(self._counters.iterations + 1)
            self._store.damage = None
            return
        self._store.damage = (
            f"with in_backward=True, {len(self.done)} of {len(self._params)} weights were updated "
            f"before the backward pass raised {kind.__name__}: {error}\nLoad a checkpoint, or a "
            "state and its weights. If a tensor was modified in place, the model also uses a "
            "weight detached, and cannot have in_backward."
        )
        raise RuntimeError(self._store.damage) from error
