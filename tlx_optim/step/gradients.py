"""Take gradients for an optimizer, and keep those that wait for its next update."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from operator import is_
from typing import Any

from tlx_optim.aliases import Gradient, Grads, Param, Params, Tensor, Weight, Weights
from tlx_optim.backends.base import Backend
from tlx_optim.clip import ClipByGlobalNorm
from tlx_optim.model.weights import check_weights, is_trainable, label
from tlx_optim.signals import uninterrupted
from tlx_optim.step.doubts import warn
from tlx_optim.step.in_backward import PartialSteps
from tlx_optim.step.stepper import Stepper
from tlx_optim.step.update import unscaled

_NOT_IN_GRAD = (
    "This optimizer keeps its own sums and does not read .grad, so clip them with "
    "opt.clip_grad_norm(max_norm) or grad_clip=, not with the framework's clip_grad_norm_. For a "
    "loop that calls loss.backward(), use tlx_optim.torch in place of torch.optim, or on Paddle "
    "tlx_optim.to_native(opt)."
)
_REACHES_NONE = (
    "the loss reaches none of the weights. Compute it from them, with gradients enabled, inside "
    "the function that you pass or inside `with opt.record():`."
)


def _trainable(backend: Backend, params: Params) -> list[int]:
    if places := [place for place, param in enumerate(params) if is_trainable(backend, param)]:
        return places
    raise ValueError("every weight is frozen, so the loss reaches none of them")


@dataclass
class _Pending:
    #: The gradients and weights of the last `gradient()`.
    last: tuple[Grads, Params] | None = None
    #: What `backward()` has summed for each of the params. It is this replica's own, and scaled.
    sums: dict[int, Gradient] = field(default_factory=dict)
    #: What `clip_grad_norm()` has made of earlier sums: true gradients of all the replicas.
    clipped: dict[int, Gradient] = field(default_factory=dict)


class Gradients:
    def __init__(self, stepper: Stepper) -> None:
        self._stepper, self._store = stepper, stepper.store
        # The tensors of a graph being traced must not meet those of another, or eager ones.
        # Within a trace, each replica has its own.
        self._by_trace: dict[Hashable | None, dict[Hashable | None, _Pending]] = {}
        self._checked: Weights = ()

    def __reduce__(self) -> tuple[Any, ...]:
        self.warn_if_left_out("a copy of the optimizer")
        return Gradients, (self._stepper,)

    def warn_if_left_out(self, what: str) -> None:
        if any(each.sums or each.clipped for each in self._by_trace.get(None, {}).values()):
            warn(f"{what} leaves out the gradients that backward() has summed: call step() first")

    def fresh(
        self, loss: Any, named: Sequence[tuple[str | None, Param]]
    ) -> tuple[Tensor, list[Gradient]]:
        params = [param for _, param in named]
        host = self._stepper.backend_for(params[0])
        backend = host.tracer.graph_ops()
        if host.tracer.trace() is not None:
            params = list(map(host.tracer.outside_graph, params))
        weights = list(map(backend.unwrap, params))
        # On many small weights the check costs more than an update, which checks again anyway.
        if len(weights) != len(self._checked) or not all(map(is_, weights, self._checked)):
            labels = [label(name, place) for place, (name, _) in enumerate(named)]
            check_weights(backend, weights, labels)
            self._checked = weights
        self._store.backend = host
        self.forget_last()
        value, grads = self._differentiate(backend, loss, params, None)
        grads = self._unscaled(backend, grads, weights)
        self._pending().last = list(grads), params
        return value, grads

    def last(self) -> tuple[Grads, Params] | None:
        return self._pending().last

    def forget_last(self) -> None:
        self._pending().last = None

    def accumulate(self, loss: Any) -> Tensor:
        backend, pending = self._summing_backend("backward"), self._pending()
        self._check_grad_attributes(
            backend, f"call opt.backward(loss) on every micro-batch. {_NOT_IN_GRAD}"
        )
        totals = list(map(pending.sums.get, range(len(self._store.records))))
        versions = pending.sums and backend.autodiff.versions(totals)
        try:
            value, summed = self._differentiate(backend, loss, self._store.params, totals)
            new = {place: total for place, total in enumerate(summed) if total is not None}
            pending.sums = pending.sums | new
        except BaseException:
            if pending.sums and backend.autodiff.versions(totals) != versions:
                self.clear()
                warn("this backward pass had added to some of the sums, so all were dropped")
            raise
        return value

    def apply_as_they_come(self, loss: Any) -> Tensor:
        backend, store = self._backend("step"), self._store
        store.require_whole("a step with in_backward=True")
        self._check_grad_attributes(backend, "in_backward=True cannot sum micro-batches.")
        params = list(map(store.params.__getitem__, _trainable(backend, store.params)))
        self.forget_last()
        with PartialSteps(self._stepper, backend, params) as parts:
            value = backend.autodiff.hand_over(loss, list(map(backend.unwrap, params)), parts.take)
        if not parts.done:
            raise ValueError(_REACHES_NONE)
        return value

    def mark(self) -> object:
        """An object that is replaced whenever the sums change."""
        return self._pending().sums

    def has_accumulated(self) -> bool:
        return bool(self._pending().sums or self._pending().clipped)

    def accumulated(self, param: Param) -> Gradient:
        backend, pending = self._summing_backend("find_grad"), self._pending()
        if (record := self._store.records.get(id(backend.unwrap(param)))) is None:
            raise ValueError("find_grad got a weight that is not among this optimizer's params")
        (new,) = self._unscaled(backend, [pending.sums.get(record.index)], [record.weight])
        clipped = pending.clipped.get(record.index)
        return clipped if new is None else backend.autodiff.added_to([clipped], [new])[0]

    def apply_accumulated(self) -> None:
        backend, pending = self._require_accumulated("step"), self._pending()
        ready = bool(pending.clipped)
        found = self._true_gradients(backend) if ready else pending.sums
        grads = list(map(found.get, range(len(self._store.records))))
        self._stepper.step(grads, self._store.params, self.clear, reduced=ready, scaled=not ready)

    def clip(self, clip: ClipByGlobalNorm) -> Tensor:
        backend, pending = self._require_accumulated("clip_grad_norm"), self._pending()
        found, weights = self._true_gradients(backend), self._store.weights
        with uninterrupted(), backend.updating():
            for place, grad in found.items():
                if backend.sparse.is_sparse(grad):
                    if self._stepper.recipe.policy.sparse == "rows":
                        raise ValueError(
                            'with sparse="rows", pass grad_clip=ClipByGlobalNorm(...) instead'
                        )
                    found[place] = backend.sparse.densify(grad, weights[place])
            grads = list(found.values())
            norm = clip._measure(backend.norms.global_norm, grads)
            pending.sums, pending.clipped = {}, dict(zip(found, clip._apply(backend, grads, norm)))
        return norm

    def clear(self) -> None:
        """Outside the replicas, this drops the gradients of them all."""
        replica = self._replica()
        for owner, pending in self._by_replica().items():
            if replica in (None, owner):
                pending.last, pending.sums, pending.clipped = None, {}, {}

    def _backend(self, method: str) -> Backend:
        if not self._store.closed or self._store.backend is None:
            raise RuntimeError(
                f"{method}() needs to know the weights: build the optimizer with params="
            )
        return self._store.backend.tracer.graph_ops()

    def _summing_backend(self, method: str) -> Backend:
        if self._stepper.recipe.policy.in_backward:
            raise RuntimeError(
                f"{method}() needs all the gradients to be kept, and in_backward=True frees each "
                "as soon as it has been applied. Call opt.step(loss), or leave in_backward out."
            )
        return self._backend(method)

    def _require_accumulated(self, method: str) -> Backend:
        backend = self._summing_backend(method)
        if not self.has_accumulated():
            raise RuntimeError(
                f"{method}() has no gradients: call opt.backward(loss) first. {_NOT_IN_GRAD}"
            )
        return backend

    def _check_grad_attributes(self, backend: Backend, advice: str) -> None:
        doubts = self._stepper.doubts
        if "grad" not in doubts.raised and backend.autodiff.has_grad_attributes(
            self._store.weights
        ):
            doubts.warn_once("grad", f"the gradients in the weights' .grad are left out: {advice}")

    def _true_gradients(self, backend: Backend) -> dict[int, Gradient]:
        """The first stages of an update, for a clip that comes between backward() and step()."""
        pending, weights = self._pending(), self._store.weights
        if not (places := sorted(pending.sums)):
            return dict(pending.clipped)
        reached = [weights[place] for place in places]
        with uninterrupted(), backend.updating():
            grads = backend.replicas.reduce([pending.sums[place] for place in places], reached)
            grads = self._unscaled(backend, grads, reached)
            grads = backend.autodiff.added_to(list(map(pending.clipped.get, places)), grads)
        return pending.clipped | dict(zip(places, grads))

    def _pending(self) -> _Pending:
        return self._by_replica()[self._replica()]

    def _replica(self) -> Hashable | None:
        return None if self._store.backend is None else self._store.backend.replicas.replica()

    def _by_replica(self) -> dict[Hashable | None, _Pending]:
        trace = self._store.trace()
        if trace not in self._by_trace:
            self._by_trace[trace] = defaultdict(_Pending)
            if trace is not None and self._store.backend is not None:
                self._store.backend.tracer.at_trace_end(lambda: self._end_trace(trace))
        return self._by_trace[trace]

    def _end_trace(self, trace: Hashable) -> None:
        if any(pending.sums or pending.clipped for pending in self._by_trace.pop(trace).values()):
            raise RuntimeError(
                "what backward() sums inside a compiled step ends with that step: call step() in "
                "the same one, or return gradient() from it and sum the results outside"
            )

    def _differentiate(
        self, backend: Backend, loss: Any, params: Params, totals: Grads | None
    ) -> tuple[Tensor, list[Gradient]]:
        places = _trainable(backend, params)
        weights = [backend.unwrap(params[place]) for place in places]
        scale = self._loss_scale(backend, weights[0])
        value, grads = backend.autodiff.gradients(
            loss, weights, scale, totals and [totals[i] for i in places]
        )
        if all(grad is None for grad in grads) and not (
            totals and backend.replicas.may_hold_back_gradients(weights)
        ):
            raise ValueError(_REACHES_NONE)
        return value, list(map(dict(zip(places, grads)).get, range(len(params))))

    def _unscaled(self, backend: Backend, grads: Grads, weights: Weights) -> list[Gradient]:
        if (scale := self._loss_scale(backend, weights[0])) is None:
            return list(grads)
        with uninterrupted(), backend.updating():
            return unscaled(backend, grads, weights, scale)

    def _loss_scale(self, backend: Backend, like: Weight) -> Any:
        """What to multiply the loss by: None, a float, or a tensor in a compiled step."""
        if self._stepper.recipe.policy.loss_scale is None:
            return None
        cell, host = self._store.cells.loss_scale, self._stepper.backend_for(like)
        if host.tracer.trace() is None:
            return float(cell.get())
        host.tracer.eagerly(lambda: cell.move_to(host, like))
        return backend.read(cell.variable)
