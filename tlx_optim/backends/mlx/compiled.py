"""`mx.compile` runs a step's Python once, on stand-ins for the arrays of its `inputs`."""

from collections.abc import Callable, Hashable
from weakref import WeakSet

import mlx.core as mx

from tlx_optim.common.aliases import Tensor, Weights
from tlx_optim.interface.backend import Backend

PASS_THE_STATE = (
    "mx.compile changes only the state that it is given. Use optimizer = tlx_optim.to_native(opt) "
    "and state = [model.state, optimizer.state], and compile with inputs=state, outputs=state"
)
#: No step writes the first. The second's shape says whether the weights' counts are all equal, so
#: that `mx.compile` traces again once they are not.
_MARKER, LOCKSTEP = "numbers.marker", "numbers.lockstep"


class CarriedArrays:
    """An optimizer's state, as the dict that a compiled function is given."""

    def __init__(self) -> None:
        self.arrays = {_MARKER: mx.array(0)}
        self.set_lockstep([], False)
        _carried.add(self)

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state, weights=set())
        _carried.add(self)

    def set_lockstep(self, weights: Weights, is_in_lockstep: bool) -> None:
        self.weights = set(map(id, weights))
        self.arrays[LOCKSTEP] = mx.array(0 if is_in_lockstep else [0])

    def tracer(self) -> Tensor | None:
        try:
            mx.async_eval(self.arrays[_MARKER])
        except ValueError:
            return self.arrays[_MARKER]
        except RuntimeError:
            pass  # A compiled function that has raised leaves its inputs with no values.
        return None


_carried = WeakSet[CarriedArrays]()


def is_tracing() -> bool:
    return any(each.tracer() is not None for each in _carried)


class MlxGraphs(Backend):
    def __init__(self) -> None:
        self._tracer: Tensor = None
        self._checks: list[Callable[[], None]] = []

    def trace(self) -> Hashable | None:
        tracer = next((x for x in map(CarriedArrays.tracer, _carried) if x is not None), None)
        if tracer is not self._tracer:  # No hook tells when a trace ends, but the last one has.
            self._tracer = tracer
            while self._checks:
                self._checks.pop()()
        return None if tracer is None else id(tracer)

    def at_trace_end(self, check: Callable[[], None]) -> None:
        self._checks.append(check)

    def steps_in_lockstep(self, weights: Weights) -> bool:
        """Each operation on one weight's count would cost as much as a small weight's update."""
        stepped = set(map(id, weights))
        states = [each for each in _carried if each.weights & stepped]
        for each in states:
            if each.weights != stepped:
                each.arrays[LOCKSTEP] = mx.array([0])
        return bool(states) and not any(each.arrays[LOCKSTEP].ndim for each in states)
