"""One update, taken a weight at a time while the backward pass runs."""

from threading import Lock

from tlx_optim.common.aliases import Gradient, Params
from tlx_optim.interface.backend import Backend
from tlx_optim.state.store import STEP_UNDER_WAY, Store
from tlx_optim.step.checks import require_ready
from tlx_optim.step.taking import StepRequest, step_eagerly


class PartialSteps:
    """A step for each weight, all with the same rates and counters. They count as one update."""

    def __init__(self, store: Store, backend: Backend, params: Params) -> None:
        self._store, self._backend, self._params = store, backend, params
        self._lock = Lock()  # Each device has a thread of its own.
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
            is_first = not self.done
            if is_first:  # Not before: the loss function may set the rate.
                require_ready(self._store)
                self._rates = self._store.recipe.rates()
                self._counters = self._store.counters()
            request = StepRequest([grad], (self._params[place],), then)
            step_eagerly(self._backend, self._store, request, self._rates, is_first)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if not self.done:
            return
        if error is None:
            self._store.cells.iterations.set(self._counters.iterations + 1)
            self._store.damage = None
            return
        self._store.damage = (
            f"with in_backward=True, {len(self.done)} of {len(self._params)} weights were updated "
            f"before the backward pass raised {type(error).__name__}: {error}\nLoad a "
            "checkpoint, or a state and its weights. If a tensor was modified in place, the model "
            "also uses a weight detached, and cannot have in_backward."
        )
        raise RuntimeError(self._store.damage) from error
