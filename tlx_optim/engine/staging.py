"""The optimizer's state in a graph that a framework traces once and runs many times.

No Python runs on later calls. So the learning rates and the counters get twins in the framework's
variables: the graph reads and writes those, and the host copies values in and out between calls.
"""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tlx_optim.backends.base import Backend
from tlx_optim.engine.policy import Policy
from tlx_optim.engine.state import Counters, WeightState
from tlx_optim.kernels.interpreter import shared_values, update_one
from tlx_optim.kernels.programs import Transform, step_scalars, update_program
from tlx_optim.lr.base import LRScheduler
from tlx_optim.param_groups import Settings

_COUNTERS = ("iterations", "skipped_steps", "grad_norm", "loss_scale", "good_steps")
_NO_NORM = -1.0


def check_rates(settings: Settings) -> None:
    for source in settings.lr_sources():
        # A schedule tells of a new `last_lr`. One that computes its value when called cannot.
        if callable(source) and type(source).__call__ is not LRScheduler.__call__:
            raise TypeError(
                f"a compiled step would call lr={source!r} once and keep that value for ever. Use "
                "a schedule from tlx_optim.lr, or set opt.lr between the calls."
            )


def _operators(operation: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    return (
        lambda a, b: _Wide(operation(a.tensor, a.operand(b)), a.number),
        lambda a, b: _Wide(operation(a.operand(b), a.tensor), a.number),
    )


@dataclass(frozen=True)
class _Wide:
    """A tensor in a rule's `scalars`. Some graphs would round the numbers it meets to float32."""

    tensor: Any
    number: Callable[[Any], Any]

    __add__, __radd__ = _operators(operator.add)
    __sub__, __rsub__ = _operators(operator.sub)
    __mul__, __rmul__ = _operators(operator.mul)
    __truediv__, __rtruediv__ = _operators(operator.truediv)
    __pow__, __rpow__ = _operators(operator.pow)

    def __neg__(self) -> _Wide:
        return _Wide(-self.tensor, self.number)

    def __abs__(self) -> _Wide:
        return _Wide(abs(self.tensor), self.number)

    def operand(self, value: Any) -> Any:
        return value.tensor if isinstance(value, _Wide) else self.number(value)


class Stage:
    """The twins. All methods but `read`, `update` and `count` run outside the graph."""

    def __init__(self, backend: Backend, settings: Settings, counters: Counters, like: Any) -> None:
        self._backend, self._counters, self._like = backend, counters, like
        self._dtype = backend.widest_dtype(like)
        self._twins = {name: self._variable(0.0) for name in _COUNTERS}
        self._rates: list[Any] = []
        #: A vector of counts for the weights that each trace was the first to update.
        self._counts: list[tuple[list[WeightState], Any]] = []
        self._traced_rules: dict[int, Any] = {}
        self.set_settings(settings)
        self.push()

    def check_settings(self, settings: Settings) -> None:
        check_rates(settings)
        for group, rule in self._traced_rules.items():
            if group >= len(settings.groups) or settings.groups[group].rule != rule:
                raise RuntimeError(
                    "this optimizer runs in a compiled step, which holds its hyperparameters as "
                    "they were when it was traced. Only learning rates can change now."
                )

    def set_settings(self, settings: Settings) -> None:
        self.check_settings(settings)
        self._settings = settings
        while len(self._rates) < len(settings.groups):
            self._rates.append(self._variable(0.0))
        for source in settings.lr_sources():
            if isinstance(source, LRScheduler):
                source._watch(self.push_rates)
        self.push_rates()

    def add(self, states: Sequence[WeightState]) -> None:
        known = {id(state) for block, _ in self._counts for state in block}
        if new := [state for state in states if id(state) not in known]:
            self._counts.append((new, self._variable([state.count for state in new])))
        self._traced_rules |= {
            state.group: self._settings.groups[state.group].rule for state in states
        }

    def push_rates(self) -> None:
        for variable, rate in zip(self._rates, self._settings.rates()):
            self._backend.write(variable, np.array(rate, self._dtype))

    def push(self) -> None:
        """Copy the host's counters to the twins."""
        for name, variable in self._twins.items():
            value = getattr(self._counters, name)
            self._backend.write(
                variable, np.array(_NO_NORM if value is None else float(value), self._dtype)
            )
        for states, variable in self._counts:
            self._backend.write(variable, np.array([state.count for state in states], self._dtype))

    def pull(self) -> None:
        """Copy the twins to the host's counters."""
        values = {name: float(self._backend.to_numpy(twin)) for name, twin in self._twins.items()}
        counters = self._counters
        counters.grad_norm = None if values["grad_norm"] == _NO_NORM else values["grad_norm"]
        counters.loss_scale = values["loss_scale"]
        for name in ("iterations", "skipped_steps", "good_steps"):
            setattr(counters, name, int(values[name]))
        for states, variable in self._counts:
            for state, count in zip(states, self._backend.to_numpy(variable)):
                state.count = int(count)

    @property
    def _graph(self) -> Backend:
        return self._backend.graph_ops()

    def read(self, counter: str) -> Any:
        return self._graph.read(self._twins[counter])

    def update(
        self,
        states: Sequence[WeightState],
        grads: Sequence[Any],
        clip: Transform | None,
        global_norm: Any,
        gate: Any,
    ) -> None:
        """Add the update to the graph. `gate` is a boolean tensor, or None to always update."""
        backend = self._graph
        grad_of = {id(state): grad for state, grad in zip(states, grads)}
        for block, variable in self._counts:
            alike = defaultdict(list)
            for place, state in enumerate(block):
                if id(state) in grad_of and 0 not in state.shape:
                    alike[state.group, backend.dtype(state.weight)].append(place)
            counts = backend.read(variable)
            for (group, dtype), places in alike.items():
                rule = self._traced_rules[group]
                program = update_program(rule, clip, dtype, simplify=True)
                rate = _Wide(backend.read(self._rates[group]), self._number)
                step = step_scalars(rule, _Wide(counts + 1, self._number), rate)
                scalars = [x.tensor if isinstance(x, _Wide) else x for x in program.scalars(step)]
                like = block[places[0]].weight
                shared = shared_values(backend, program.code, scalars, global_norm, like)
                for place in places:
                    # What depends on the step count is a vector over the block.
                    own = {i: v[place] if backend.shape(v) else v for i, v in shared.items()}
                    state = block[place]
                    inputs = [state.weight, grad_of[id(state)], *state.slots.values()]
                    update_one(backend, program.code, own, inputs, gate)
            stepped = np.array([id(state) in grad_of for state in block], self._dtype)
            steps = backend.from_numpy(stepped, self._like)
            backend.assign(
                variable, counts + (steps if gate is None else steps * self._taken(gate))
            )

    def count(self, policy: Policy, grad_norm: Any, gate: Any) -> None:
        """Add the bookkeeping of one step to the graph."""
        taken = self._taken(gate)
        new = {"iterations": self.read("iterations") + taken}
        if gate is not None:
            new["skipped_steps"] = self.read("skipped_steps") + (1 - taken)
        if grad_norm is not None and gate is not None:
            grad_norm = self._graph.math.where(gate, grad_norm, self.read("grad_norm"))
        if grad_norm is not None:
            new["grad_norm"] = grad_norm
        if policy.loss_scale:
            new["loss_scale"], new["good_steps"] = policy.loss_scale._next(
                self.read("loss_scale"),
                self.read("good_steps"),
                taken,
                lambda a, b: self._graph.math.maximum(a, self._number(b)),
            )
        for name, value in new.items():
            self._graph.assign(self._twins[name], value)

    def _taken(self, gate: Any) -> Any:
        return self._number(1.0 if gate is None else gate)

    def _number(self, value: Any) -> Any:
        return self._graph.scalar(value, self._dtype, self._like)

    def _variable(self, values: Any) -> Any:
        return self._backend.variable(np.array(values, self._dtype), self._like)
