"""One update, from checked pairs to new weights.

The order: check the input, resolve the learning rates, sum across replicas, look for non-finite
gradients, clip, update. Nothing is written before the last of these. While a compiler traces the
step, `in_graph` takes over.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tlx_optim import compilers
from tlx_optim.backends.base import Backend
from tlx_optim.backends.registry import backend_of, get_backend
from tlx_optim.engine.batch import Batch, select
from tlx_optim.engine.hooks import Clipping
from tlx_optim.engine.in_graph import GraphUpdate
from tlx_optim.engine.plan import Plan
from tlx_optim.engine.planner import Planner
from tlx_optim.engine.policy import Policy
from tlx_optim.engine.sparse import with_rows
from tlx_optim.engine.staging import Stage
from tlx_optim.engine.state import Counters, Store, WeightState
from tlx_optim.param_groups import Settings
from tlx_optim.weights import check_weights, label, named_weights


class NonFiniteGradientError(RuntimeError):
    """A gradient holds a NaN or an infinity, and `on_nonfinite="raise"`."""


class Engine:
    def __init__(
        self,
        settings: Settings,
        hooks: Sequence[Callable[..., Any]],
        policy: Policy,
        backend: str | None,
    ) -> None:
        self.settings, self.policy, self.hooks = settings, policy, tuple(hooks)
        self.store = Store()
        self.counters = Counters(
            loss_scale=policy.loss_scale.initial_scale if policy.loss_scale else 1.0
        )
        self._start(backend)

    def _start(self, backend: str | None) -> None:
        """Set what belongs to this process, and is left out of a copy."""
        self.backend = (
            None if backend is None else self.policy.checked_backend(get_backend(backend))
        )
        self.stage: Stage | None = None
        self.last_plan: Plan | None = None
        self.planner = Planner()
        self.clipping = Clipping(self.hooks, self.settings.rule._max_grad_norm())

    def __getstate__(self) -> dict[str, Any]:
        self.pull()
        kept = {
            name: getattr(self, name)
            for name in ("settings", "policy", "hooks", "store", "counters")
        }
        return kept | {"backend": self.backend and self.backend.name}

    def __setstate__(self, fields: dict[str, Any]) -> None:
        self.__dict__.update(fields)
        self._start(fields["backend"])

    def backend_for(self, weight: Any) -> Backend:
        return self.backend or self.policy.checked_backend(backend_of(weight))

    # Settings

    def change_settings(self, settings: Settings) -> None:
        self.require_eager("changing an optimizer's settings")
        if self.stage is not None:
            self.stage.set_settings(settings)
        if settings.rule._max_grad_norm() != self.settings.rule._max_grad_norm():
            self._change_clipping(self.hooks, settings)
        self.settings = settings

    def change_hooks(self, hooks: Sequence[Callable[..., Any]]) -> None:
        if self.stage is not None:
            raise RuntimeError("grad_clip cannot change once a compiled step holds it")
        self._change_clipping(hooks, self.settings)

    def _change_clipping(self, hooks: Sequence[Callable[..., Any]], settings: Settings) -> None:
        self.hooks, self.clipping = tuple(hooks), Clipping(hooks, settings.rule._max_grad_norm())
        self.planner.clear()

    def add_group(self, group: Mapping[str, Any]) -> None:
        if not isinstance(group, Mapping) or "params" not in group:
            raise TypeError('a group is a dict with "params" and the settings to override')
        names, held = zip(*named_weights(group["params"], "a group's params"))
        backend = self.backend_for(held[0])
        weights = list(map(backend.unwrap, held))
        labels = [label(name, place) for place, name in enumerate(names)]
        check_weights(backend, weights, labels)
        for weight, what in zip(weights, labels):
            if id(weight) in self.store.states:
                raise ValueError(f"{what} of this group is already in another group")
        if self.store.waiting:
            raise RuntimeError("add groups before load_state_dict(), as the saved run had them")
        first = not self.store.states
        overrides = [] if first else self.settings.overrides
        overrides.append({key: value for key, value in group.items() if key != "params"})
        self.change_settings(Settings.checked(self.settings.rule, self.settings.lr, overrides))
        self.store.closed |= first
        self.backend, self.last_plan = backend, None
        self.store.add(
            WeightState(each, weight, backend.shape(weight), name, len(overrides) - 1)
            for name, each, weight in zip(names, held, weights)
        )

    # Compiled steps

    def trace(self) -> Any:
        return None if self.backend is None else self.backend.trace()

    def require_eager(self, action: str) -> None:
        compilers.require_eager(action)
        if self.trace() is not None:
            raise RuntimeError(compilers.only_once(action))

    def pull(self) -> Counters:
        """The counters, and every weight's count, brought up to date with any compiled step."""
        if self.stage is not None:
            self.require_eager("reading an optimizer's state")
            self.stage.pull()
        return self.counters

    def push(self) -> None:
        if self.stage is not None:
            self.stage.push()

    def loss_scale(self, backend: Backend, like: Any) -> Any:
        """What to multiply the loss by: None, a float, or a tensor in a compiled step."""
        if self.policy.loss_scale is None:
            return None
        if backend.trace() is None:
            return self.pull().loss_scale
        host = self.backend_for(like)
        return host.eagerly(lambda: self._stage_for(host, like)).read("loss_scale")

    def _stage_for(self, backend: Backend, like: Any) -> Stage:
        if self.stage is None:
            self.stage = Stage(backend, self.settings, self.counters, like)
        return self.stage

    def _enter_graph(self, backend: Backend, batch: Batch) -> Stage:
        self.backend, self.last_plan = backend, None
        self.store.add(batch.listed)
        states = [self.store.states[id(state.weight)] for state in batch.active]
        outdated = [
            state.fit_slots(backend, self.settings.groups[state.group].rule) for state in states
        ]
        if any(outdated):
            self.planner.clear()
        stage = self._stage_for(backend, states[0].weight)
        stage.add(states)
        return stage

    # Updates

    def plan(self, backend: Backend, grads: Sequence[Any], held: Sequence[Any]) -> Plan:
        batch = select(backend, self.store, grads, held)
        with backend.updating():
            return Plan(backend, self.settings, self.policy, self.clipping, batch, grads)

    def apply(self, grads: Sequence[Any], held: Sequence[Any], *, reduced: bool = False) -> None:
        """Update the weights. `reduced` says that the replicas have already been summed."""
        backend = self.backend_for(held[0] if held[0] is not None else grads[0])
        if backend.replica() is not None:
            self._apply_for_replicas(backend, list(grads), held, reduced)
            return
        if backend.trace() is not None:
            update = GraphUpdate(self.settings, self.policy, self.clipping, self.store)
            update.add(backend, grads, held, reduced, self._enter_graph)
            return
        self.pull()
        plan = self.planner.plan_for(
            grads, held, self.settings, lambda: self.plan(backend, grads, held)
        )
        rates = self.settings.rates()
        with backend.updating():
            self._run(plan, plan.pick(grads), rates, reduced)
        self.backend, self.last_plan = backend, plan
        self.push()

    def _apply_for_replicas(
        self, backend: Backend, grads: list[Any], held: Sequence[Any], reduced: bool
    ) -> None:
        if not reduced:
            batch = select(backend, self.store, grads, held)
            own = [grads[place] for place in batch.places]
            summed = backend.reduce(own, [state.weight for state in batch.active])
            for place, grad in zip(batch.places, summed):
                grads[place] = grad
        backend.once_for_replicas(lambda: self.apply(grads, held, reduced=True))

    def _run(self, plan: Plan, grads: list[Any], rates: list[float], reduced: bool) -> None:
        backend, clipping, counters = plan.backend, self.clipping, self.counters
        if not grads:
            self._bind(plan)
            return
        summed = grads if reduced else backend.reduce(grads, plan.weights)
        rows = plan.prepare(summed, replaced=summed is not grads)
        grads = summed
        if self.policy.checks_finite and not math.isfinite(float(plan.global_norm(grads, 2))):
            self._refuse_nonfinite(plan, grads)
            return
        grads, early_norm = clipping.run_early(backend, plan.batch, grads, has_rows=bool(rows))
        if clipping.early:
            plan.conform(grads, range(len(grads)))
        norm = clipping.folded and clipping.folded._measure(plan.global_norm, grads)
        self._bind(plan)
        plan.run(with_rows(grads, rows), rates, norm)
        counters.iterations += 1
        if norm is not None or early_norm is not None:
            counters.grad_norm = early_norm if norm is None else norm
        self._rescale(finite=True)
        backend.after_update(plan.weights, counters.iterations, self.policy.param_sync_iter)

    def _bind(self, plan: Plan) -> None:
        if not plan.bound:
            if plan.fit_slots():
                self.planner.clear(keep=plan)
            plan.bind()
            self.store.add(plan.batch.listed)

    def _refuse_nonfinite(self, plan: Plan, grads: list[Any]) -> None:
        if self.policy.on_nonfinite != "raise":
            self.counters.skipped_steps += 1
            self._rescale(finite=False)
            return
        peaks = [float(plan.backend.norm(grad, math.inf)) for grad in grads]
        first = next((index for index, peak in enumerate(peaks) if not math.isfinite(peak)), 0)
        raise NonFiniteGradientError(
            f"the gradient of {plan.batch.label(first)} is not finite; nothing was updated"
        )

    def _rescale(self, *, finite: bool) -> None:
        if self.policy.loss_scale:
            counters = self.counters
            scale, good = self.policy.loss_scale._next(
                counters.loss_scale, counters.good_steps, int(finite), max
            )
            counters.loss_scale, counters.good_steps = scale, int(good)
