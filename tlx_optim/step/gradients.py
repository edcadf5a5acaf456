"""Take gradients for an optimizer, and keep those that wait for its next update."""

import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from operator import is_
from typing import TypeVar

from tlx_optim.clip import ClipByGlobalNorm
from tlx_optim.common.aliases import (
    Gradient,
    Grads,
    Loss,
    Number,
    Param,
    Params,
    Tensor,
    Weight,
    Weights,
)
from tlx_optim.common.signals import interruptibly, uninterrupted
from tlx_optim.interface.backend import Backend
from tlx_optim.state.store import Store
from tlx_optim.step import grad_attributes
from tlx_optim.step.in_backward import PartialSteps
from tlx_optim.step.pipeline import NonFiniteGradientError, unscaled
from tlx_optim.step.taking import StepRequest, take_step
from tlx_optim.weights import NamedWeight, check_weights, is_trainable, label

T = TypeVar("T")

_FOR_LOSS_BACKWARD = (
    "For a loop that calls loss.backward(), use tlx_optim.torch in place of torch.optim, or on "
    "Paddle tlx_optim.to_native(opt)."
)
_LEFT_IN_GRAD = (
    "the weights' .grad holds gradients that this optimizer's backward() did not make, and they "
    "may be stale. To drop them, call opt.zero_grad(). To have them count, pass their loss to "
    f"opt.backward(loss) instead. {_FOR_LOSS_BACKWARD}"
)
_SUMS_LOST = (
    "an earlier call failed after it had added to the gradients that backward() had summed, so "
    "the sums were dropped. Call opt.zero_grad(), and then start this update's micro-batches again."
)
_REACHES_NONE = (
    "the loss reaches none of the weights. Compute it from them, with gradients enabled, inside "
    "the function that you pass or inside `with opt.record():`."
)


def _trainable(backend: Backend, params: Params) -> list[int]:
    places = [place for place, param in enumerate(params) if is_trainable(backend, param)]
    if not places:
        raise ValueError("every weight is frozen, so the loss reaches none of them")
    return places


@dataclass
class _Pending:
    #: The gradients and weights of the last `gradient()`.
    last: tuple[Grads, Params] | None = None
    #: What `backward()` has summed for each of the params. It is this replica's own, and scaled.
    sums: dict[int, Gradient] = field(default_factory=dict)
    #: What `clip_grad_norm()` has made of earlier sums: true gradients of all the replicas.
    clipped: dict[int, Gradient] = field(default_factory=dict)
    #: Whether an error has cost sums that the caller still counts on.
    is_lost: bool = False

    def has_sums(self) -> bool:
        return bool(self.sums or self.clipped)


#: The `Gradients` of every optimizer, and of those whose sums wait for a step beside `.grad`.
_all: "weakref.WeakSet[Gradients]" = weakref.WeakSet()
_showing: "weakref.WeakSet[Gradients]" = weakref.WeakSet()
_sets_lock = threading.RLock()


class Gradients:
    """One optimizer's gradients. Call each method that uses the sums through `with_sums`."""

    def __init__(self, store: Store) -> None:
        self._store = store
        # The tensors of a graph being traced must not meet those of another, or eager ones.
        # Within a trace, each replica has its own.
        self._by_trace: dict[Hashable | None, dict[Hashable | None, _Pending]] = {}
        self._by_trace[None] = defaultdict(_Pending)
        #: The gradients outside any graph or replica.
        self._eager = self._by_trace[None][None]
        self._checked: Weights = ()
        #: The weights whose `.grad` has their eager sums now, in place of `_Pending`.
        self._shown: list[grad_attributes.Shown] = []
        #: Held while a thread differentiates, or uses the sums. It comes before the store's lock.
        self._lock = threading.RLock()
        self._is_in_use = False
        #: True during a `step(loss)` that found no earlier sums. Saving is then allowed.
        self._is_one_step = False
        with _sets_lock:
            _all.add(self)

    def __reduce__(self) -> tuple[object, ...]:
        self.require_no_sums("a copy of the optimizer")
        return Gradients, (self._store,)

    def require_no_sums(self, what: str) -> None:
        shown = [each.weight for each in self._shown]
        if not self._is_one_step and (
            any(each.has_sums() for each in list(self._by_trace[None].values()))
            or (shown and self._host().has_grad_attributes(shown))
        ):
            raise RuntimeError(
                f"{what} would leave out the gradients that backward() has summed. First call "
                "opt.step() to apply them, or opt.zero_grad() to drop them."
            )

    def with_sums(self, action: Callable[..., T], *args: object) -> T:
        """Call `action` while the sums are out of `.grad`, and no other thread uses them."""
        backend = self._store.backend
        if backend is None or backend.replica() is not None:
            return action(*args)  # Each replica has its own sums, and they wait for each other.
        with self._lock:
            has_attributes = backend.uses_grad_attributes
            if self._is_in_use or not has_attributes or backend.trace() is not None:
                return action(*args)
            holders = self._holders() if _showing else []
            try:
                self._is_in_use = True
                for each in holders:
                    each._move_sums(each._take_back)
                return action(*args)
            finally:
                self._is_in_use = False
                for each in (self, *holders):
                    if each._eager.has_sums() and not (each._shown or each._is_in_use):
                        each._move_sums(each._show)

    def _move_sums(self, move: Callable[[Backend], None]) -> None:
        """Marks the sums as lost if a move is interrupted. Holding signals back would cost more."""
        try:
            move(self._host())
        except BaseException:
            self._eager.is_lost = True
            raise

    def _holders(self) -> list["Gradients"]:
        """Returns each `Gradients` that shows a sum in the `.grad` of one of our weights."""
        own = self._store.records.keys()
        with _sets_lock:
            return [x for x in list(_showing) if not own.isdisjoint(x._store.records)]

    def _show(self, backend: Backend) -> None:
        pending, sums = self._eager, self._eager.sums
        if pending.clipped or self._store.options.loss_scale:
            sums = self._true_gradients(backend, pending, reduce=False)
        taken = {id(x.weight) for each in self._holders() for x in each._shown} if _showing else ()
        with _sets_lock:
            _showing.add(self)
        self._shown = grad_attributes.show(backend, self._store.weights, sums, taken)
        # Where another optimizer shows its sum, this one's stays here.
        places = {each.place for each in self._shown}
        pending.sums = {i: x for i, x in pending.sums.items() if i not in places}
        pending.clipped = {i: x for i, x in pending.clipped.items() if i not in places}

    def _take_back(self, backend: Backend) -> None:
        sums, self._shown = grad_attributes.take_back(backend, self._shown), []
        if self._store.options.loss_scale:
            weights = list(map(self._store.weights.__getitem__, sums))
            inverse = 1 / float(self._store.cells.loss_scale.get())
            sums = dict(zip(sums, unscaled(backend, list(sums.values()), weights, inverse)))
        self._eager.sums = self._eager.sums | sums
        with _sets_lock:
            _showing.discard(self)

    @contextmanager
    def _keeping_other_grads(self, backend: Backend, weights: Weights) -> Iterator[None]:
        """Wraps a pass that adds to every `.grad`, and puts back other optimizers' ones."""
        asked = set(map(id, weights))
        with _sets_lock:
            stores = [
                each._store
                for each in list(_all)
                if each._store.backend is backend
                and each._store.closed
                # An optimizer from to_native reads `.grad`.
                and not any(adapter._takes_gradients for adapter in each._store.adapters())
            ]
        others = {id(x): x for store in stores for x in store.weights if id(x) not in asked}
        kept = list(filter(backend.is_trainable, others.values()))
        before = backend.take_grad_attributes(kept)
        try:
            yield
        finally:
            backend.take_grad_attributes(kept)
            backend.set_grad_attributes(kept, before)

    def fresh(self, loss: Loss, named: Sequence[NamedWeight]) -> tuple[Tensor, list[Gradient]]:
        """Returns the loss and its gradients, which are added to no sum."""
        params = [each.param for each in named]
        host = self._store.backend_for(params[0])
        backend = host.graph_ops()
        if host.trace() is not None:
            params = list(map(host.outside_graph, params))
        weights = backend.unwrap_each(params)
        # On many small weights the check costs more than an update, which checks again anyway.
        if len(weights) != len(self._checked) or not all(map(is_, weights, self._checked)):
            labels = [label(each.name, place) for place, each in enumerate(named)]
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

    def accumulate(self, loss: Loss) -> Tensor:
        backend, pending = self._summing("backward")
        if pending is not self._eager and self._store.trace() is not None:
            self.require_no_sums("a compiled step")
        self._refuse_other_gradients(backend)
        totals = list(map(pending.sums.get, range(len(self._store.records))))
        versions = pending.sums and backend.gradient_versions(totals)
        try:
            value, summed = self._differentiate(backend, loss, self._store.params, totals)
            new = {place: total for place, total in enumerate(summed) if total is not None}
            pending.sums = pending.sums | new
        except BaseException:
            if pending.sums and backend.gradient_versions(totals) != versions:
                self.clear()
                pending.is_lost = True
            raise
        return value

    def step(self, backward: Callable[[], Tensor]) -> Tensor:
        """Call `backward`, and apply the sums. A retry after an error counts no loss twice."""
        pending = self._pending()
        before, had_sums = pending.sums, pending.has_sums()
        try:
            self._is_one_step = not had_sums and pending is self._eager
            value = backward()
            self.apply_accumulated()
        except BaseException as error:
            if isinstance(error, NonFiniteGradientError):
                self.clear()
            elif pending.sums is not before and pending.has_sums():
                self.clear()
                pending.is_lost = had_sums
            raise
        finally:
            self._is_one_step = False
        return value

    def apply_as_they_come(self, loss: Loss) -> Tensor:
        """Takes a step with `in_backward=True`, and returns the loss."""
        backend, store = self._backend("step"), self._store
        params = list(map(store.params.__getitem__, _trainable(backend, store.params)))
        weights = list(map(backend.unwrap, params))
        fills_others = backend.fills_other_grad_attributes(handing_over=True)
        # From the first update to the last, signals and other threads must wait.
        with store.edit(), uninterrupted():
            store.require_whole("a step with in_backward=True")
            self._refuse_other_gradients(backend)
            self.forget_last()
            loss = partial(interruptibly, loss) if callable(loss) else loss
            with (
                self._keeping_other_grads(backend, weights) if fills_others else nullcontext(),
                PartialSteps(store, backend, params) as parts,
            ):
                value = backend.hand_over(loss, weights, parts.take)
        if not parts.done:
            raise ValueError(_REACHES_NONE)
        return value

    def has_accumulated(self) -> bool:
        return self._pending().has_sums()

    def accumulated(self, param: Param) -> Gradient:
        backend, pending = self._summing("find_grad")
        record = self._store.records.get(id(backend.unwrap(param)))
        if record is None:
            raise ValueError("find_grad got a weight that is not among this optimizer's params")
        (new,) = self._unscaled(backend, [pending.sums.get(record.index)], [record.weight])
        clipped = pending.clipped.get(record.index)
        return clipped if new is None else backend.added_to([clipped], [new])[0]

    def apply_accumulated(self) -> None:
        backend, pending = self._require_accumulated("step")
        ready = bool(pending.clipped)
        found = self._true_gradients(backend, pending) if ready else pending.sums
        grads = list(map(found.get, range(len(self._store.records))))
        request = StepRequest(
            grads, self._store.params, self.clear, reduced=ready, scaled=not ready
        )
        take_step(self._store, request)

    def clip(self, clip: ClipByGlobalNorm) -> Tensor:
        backend, pending = self._require_accumulated("clip_grad_norm")
        found, weights = self._true_gradients(backend, pending), self._store.weights
        with uninterrupted(), backend.updating():
            for place, grad in found.items():
                if backend.is_sparse(grad):
                    if self._store.options.sparse == "rows":
                        raise ValueError(
                            'with sparse="rows", pass grad_clip=ClipByGlobalNorm(...) instead'
                        )
                    found[place] = backend.densify(grad, weights[place])
            grads = list(found.values())
            norm = clip._measure(backend.global_norm, grads)
            pending.sums, pending.clipped = {}, dict(zip(found, clip._apply(backend, grads, norm)))
        if self._store.trace() is None:
            self._store.cells.grad_norm.set(norm)
        return norm

    def clear(self) -> None:
        """Outside the replicas, this drops the gradients of them all."""
        replica = self._replica()
        for owner, pending in self._by_replica().items():
            if replica in (None, owner):
                pending.last, pending.sums, pending.clipped = None, {}, {}
                pending.is_lost = False

    def zero(self) -> None:
        """Drop the sums, and whatever else `.grad` of the weights holds."""
        self.clear()
        backend = self._store.backend
        if backend and backend.uses_grad_attributes and self._store.trace() is None:
            backend.take_grad_attributes(self._trainable_weights(backend))

    def _trainable_weights(self, backend: Backend) -> Weights:
        return list(filter(backend.is_trainable, self._store.weights))

    def _host(self) -> Backend:
        assert self._store.backend is not None
        return self._store.backend

    def _backend(self, method: str) -> Backend:
        if not self._store.closed or self._store.backend is None:
            raise RuntimeError(
                f"{method}() needs to know the weights: build the optimizer with params="
            )
        return self._store.backend.graph_ops()

    def _summing(self, method: str) -> tuple[Backend, _Pending]:
        if self._store.options.in_backward:
            raise RuntimeError(
                f"{method}() needs all the gradients to be kept, and in_backward=True frees each "
                "as soon as it has been applied. Call opt.step(loss), or leave in_backward out."
            )
        pending = self._pending()
        if pending.is_lost:
            raise RuntimeError(_SUMS_LOST)
        return self._backend(method), pending

    def _require_accumulated(self, method: str) -> tuple[Backend, _Pending]:
        backend, pending = self._summing(method)
        if not pending.has_sums():
            raise RuntimeError(
                f"{method}() has no gradients: call opt.backward(loss) first. {_FOR_LOSS_BACKWARD}"
            )
        return backend, pending

    def _refuse_other_gradients(self, backend: Backend) -> None:
        """Raises if `.grad` holds gradients that the caller may expect a step to apply."""
        # The second test is the slower one. A frozen weight's `.grad` would not be applied anyway.
        has_any = backend.has_grad_attributes
        if has_any(self._store.weights) and has_any(self._trainable_weights(backend)):
            raise RuntimeError(_LEFT_IN_GRAD)

    def _true_gradients(
        self, backend: Backend, pending: _Pending, reduce: bool = True
    ) -> dict[int, Gradient]:
        """Returns the sums reduced and unscaled, for a clip between backward() and step()."""
        weights = self._store.weights
        places = sorted(pending.sums)
        if not places:
            return dict(pending.clipped)
        reached = [weights[place] for place in places]
        with uninterrupted(), backend.updating():
            grads = [pending.sums[place] for place in places]
            grads = backend.reduce(grads, reached) if reduce else grads
            grads = self._unscaled(backend, grads, reached)
            grads = backend.added_to(list(map(pending.clipped.get, places)), grads)
        return pending.clipped | dict(zip(places, grads))

    def _pending(self) -> _Pending:
        return self._by_replica()[self._replica()]

    def _replica(self) -> Hashable | None:
        return None if self._store.backend is None else self._store.backend.replica()

    def _by_replica(self) -> dict[Hashable | None, _Pending]:
        trace = self._store.trace()
        if trace not in self._by_trace:
            self._by_trace[trace] = defaultdict(_Pending)
            if trace is not None and self._store.backend is not None:
                self._store.backend.at_trace_end(lambda: self._end_trace(trace))
        return self._by_trace[trace]

    def _end_trace(self, trace: Hashable) -> None:
        if any(pending.has_sums() for pending in self._by_trace.pop(trace).values()):
            raise RuntimeError(
                "what backward() sums inside a compiled step ends with that step: call step() in "
                "the same one, or return gradient() from it and sum the results outside"
            )

    def _differentiate(
        self, backend: Backend, loss: Loss, params: Params, totals: Grads | None
    ) -> tuple[Tensor, list[Gradient]]:
        places = _trainable(backend, params)
        weights = [backend.unwrap(params[place]) for place in places]
        scale = self._loss_scale(backend, weights[0])
        fills_others = backend.fills_other_grad_attributes(handing_over=False)
        with self._keeping_other_grads(backend, weights) if fills_others else nullcontext():
            value, grads = backend.gradients(
                loss, weights, scale, totals and [totals[i] for i in places]
            )
        if all(grad is None for grad in grads) and not (
            totals and backend.may_hold_back_gradients(weights)
        ):
            raise ValueError(_REACHES_NONE)
        if len(places) < len(params):
            grads = list(map(dict(zip(places, grads)).get, range(len(params))))
        return value, list(grads)

    def _unscaled(self, backend: Backend, grads: Grads, weights: Weights) -> list[Gradient]:
        scale = self._loss_scale(backend, weights[0])
        if scale is None:
            return list(grads)
        with uninterrupted(), backend.updating():
            return unscaled(backend, grads, weights, scale)

    def _loss_scale(self, backend: Backend, like: Weight) -> Number | None:
        """What to multiply the loss by: None, a float, or a tensor in a compiled step."""
        if self._store.options.loss_scale is None:
            return None
        cell, host = self._store.cells.loss_scale, self._store.backend_for(like)
        if host.trace() is None:
            return float(cell.get())
        host.eagerly(lambda: cell.move_to(host, like))
        return backend.read(cell.variable)
