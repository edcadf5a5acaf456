"""Take gradients for an optimizer, and keep those that wait for its next update."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from operator import is_
from typing import Any

from tlx_optim.backends.base import Backend
from tlx_optim.clip import ClipByGlobalNorm
from tlx_optim.engine.engine import Engine
from tlx_optim.engine.sparse import open_sparse
from tlx_optim.kernels.code import compute_dtype
from tlx_optim.weights import check_weights, is_trainable, label


@dataclass
class _Pending:
    #: The gradients and weights of the last `gradient()`.
    last: tuple[Sequence[Any], Sequence[Any]] | None = None
    #: What `backward()` has summed, by the id of the weight: still scaled, and this replica's own.
    raw: dict[int, Any] = field(default_factory=dict)
    #: The same after unscaling and summing across replicas, which a clip or a step needs.
    settled: dict[int, Any] = field(default_factory=dict)


class Gradients:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        # The tensors of a graph being traced must not meet those of another, or eager ones.
        # Within a trace, each replica has its own.
        self._by_trace: dict[Hashable | None, dict[Hashable | None, _Pending]] = {}
        self._checked: Sequence[Any] = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return Gradients, (self._engine,)

    def fresh(self, loss: Any, named: Sequence[tuple[str | None, Any]]) -> tuple[Any, list[Any]]:
        held = [weight for _, weight in named]
        host = self._engine.backend_for(held[0])
        backend = host.graph_ops()
        if backend is not host:
            held = list(map(backend.outside_graph, held))
        weights = list(map(backend.unwrap, held))
        # On many small weights the check costs more than an update, which checks again anyway.
        if len(weights) != len(self._checked) or not all(map(is_, weights, self._checked)):
            labels = [label(name, place) for place, (name, _) in enumerate(named)]
            check_weights(backend, weights, labels)
            self._checked = weights
        self._engine.backend = host
        self._pending().last = None
        value, grads = self._differentiate(backend, loss, held, None)
        grads = self._unscaled(backend, grads, weights)
        self._pending().last = list(grads), held
        return value, grads

    def last(self) -> tuple[Sequence[Any], Sequence[Any]] | None:
        return self._pending().last

    def forget_last(self) -> None:
        self._pending().last = None

    def accumulate(self, loss: Any) -> Any:
        backend, held, weights = self._params("backward")
        raw = self._pending().raw
        value, totals = self._differentiate(
            backend, loss, held, [raw.get(id(each)) for each in weights]
        )
        raw.update((id(each), total) for each, total in zip(weights, totals) if total is not None)
        return value

    def has_accumulated(self) -> bool:
        return bool(self._pending().raw or self._pending().settled)

    def accumulated(self, weight: Any) -> Any:
        backend, _, _ = self._params("find_grad")
        weight = backend.unwrap(weight)
        if id(weight) not in self._engine.store.states:
            raise ValueError("find_grad got a weight that is not among this optimizer's params")
        pending = self._pending()
        raw = self._unscaled(backend, [pending.raw.get(id(weight))], [weight])[0]
        settled = pending.settled.get(id(weight))
        return settled if raw is None else backend.added_to([settled], [raw])[0]

    def settle(self, method: str) -> tuple[list[Any], list[Any]]:
        """The accumulated gradients, ready to apply, and the weights."""
        backend, held, weights = self._params(method)
        pending = self._pending()
        if not self.has_accumulated():
            raise RuntimeError(f"{method}() has no gradients: call opt.backward(loss) first")
        if reached := [weight for weight in weights if id(weight) in pending.raw]:
            with backend.updating():
                grads = backend.reduce([pending.raw[id(weight)] for weight in reached], reached)
                grads = self._unscaled(backend, grads, reached)
                keys = list(map(id, reached))
                pending.settled.update(
                    zip(keys, backend.added_to(list(map(pending.settled.get, keys)), grads))
                )
            pending.raw.clear()
        return [pending.settled.get(id(weight)) for weight in weights], held

    def clip(self, clip: ClipByGlobalNorm) -> Any:
        self.settle("clip_grad_norm")
        backend, _, _ = self._params("clip_grad_norm")
        settled, states = self._pending().settled, self._engine.store.states
        grads = list(settled.values())
        sparse = [index for index, grad in enumerate(grads) if backend.is_sparse(grad)]
        if sparse and self._engine.policy.sparse == "rows":
            raise ValueError('with sparse="rows", pass grad_clip=ClipByGlobalNorm(...) instead')
        with backend.updating():
            open_sparse(
                backend, grads, [states[key].weight for key in settled], sparse, by_rows=False
            )
            norm = clip._measure(backend.global_norm, grads)
            settled.update(zip(list(settled), clip._apply(backend, grads, norm)))
        return norm

    def clear(self) -> None:
        """Outside the replicas, this drops the gradients of them all."""
        replica = self._replica()
        for owner, pending in self._by_replica().items():
            if replica in (None, owner):
                pending.last, pending.raw, pending.settled = None, {}, {}

    def _params(self, method: str) -> tuple[Backend, list[Any], list[Any]]:
        engine = self._engine
        if not engine.store.closed or engine.backend is None:
            raise RuntimeError(
                f"{method}() needs to know the weights: build the optimizer with params="
            )
        states = engine.store.states.values()
        backend = engine.backend.graph_ops()
        return backend, [state.held for state in states], [state.weight for state in states]

    def _pending(self) -> _Pending:
        return self._by_replica()[self._replica()]

    def _replica(self) -> Hashable | None:
        return None if self._engine.backend is None else self._engine.backend.replica()

    def _by_replica(self) -> dict[Hashable | None, _Pending]:
        trace = self._engine.trace()
        if trace not in self._by_trace:
            self._by_trace[trace] = defaultdict(_Pending)
            if trace is not None and self._engine.backend is not None:
                self._engine.backend.at_trace_end(lambda: self._end_trace(trace))
        return self._by_trace[trace]

    def _end_trace(self, trace: Hashable) -> None:
        if any(pending.raw or pending.settled for pending in self._by_trace.pop(trace).values()):
            raise RuntimeError(
                "what backward() sums inside a compiled step ends with that step: call step() in "
                "the same one, or return gradient() from it and sum the results outside"
            )

    def _differentiate(
        self, backend: Backend, loss: Any, held: Sequence[Any], totals: Sequence[Any] | None
    ) -> tuple[Any, list[Any]]:
        places = [place for place, weight in enumerate(held) if is_trainable(backend, weight)]
        if not places:
            raise ValueError("every weight is frozen, so the loss reaches none of them")
        weights = [backend.unwrap(held[place]) for place in places]
        scale = self._engine.loss_scale(backend, weights[0])
        value, grads = backend.gradients(
            loss, weights, scale, totals and [totals[i] for i in places]
        )
        if all(grad is None for grad in grads) and not (
            totals and backend.may_hold_back_gradients(weights)
        ):
            raise ValueError(
                "the loss reaches none of the weights. Compute it from them, with gradients "
                "enabled, inside the function that you pass or inside `with opt.record():`."
            )
        found = dict(zip(places, grads))
        return value, [found.get(place) for place in range(len(held))]

    def _unscaled(
        self, backend: Backend, grads: Sequence[Any], weights: Sequence[Any]
    ) -> list[Any]:
        scale = self._engine.loss_scale(backend, weights[0])
        if scale is None:
            return list(grads)
        with backend.updating():
            return [
                None
                if grad is None
                else backend.unscale(grad, scale, compute_dtype(backend.dtype(weight)))
                for grad, weight in zip(grads, weights)
            ]
