"""The pipeline, written once: reduce, unscale, check, clip, apply the rule, average, count.

`update` does not branch on a tensor, and assigns nothing itself. An `Executor` gives it the few
operations that differ between a step that runs now and one that is added to a graph.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from tlx_optim.common.aliases import Gradient, Grads, Tensor, Weights
from tlx_optim.common.scalars import Traced, bare, where
from tlx_optim.interface.backend import Backend, Rows
from tlx_optim.ir.code import compute_dtype
from tlx_optim.ir.programs import takes_norms
from tlx_optim.rule import required_tallies, rule_name
from tlx_optim.state.recipe import Recipe
from tlx_optim.state.store import MEASURED_AT, Counters, State
from tlx_optim.step.pairs import Pairs


class NonFiniteGradientError(RuntimeError):
    """A gradient holds a NaN or an infinity, and `on_nonfinite="raise"`."""


class Applied(NamedTuple):
    weights: Weights
    slots: Sequence[Mapping[str, Tensor]]
    tallies: Mapping[str, Any]
    #: With `stats=True`: the norm of each weight's change, unless only the commit will tell.
    update_norms: Any = None


class Executor(ABC):
    backend: Backend
    pairs: Pairs

    @abstractmethod
    def is_finite(self, grads: list[Tensor]) -> bool | Traced: ...

    @abstractmethod
    def apply_rule(
        self,
        weights: Weights,
        grads: list[Tensor | Rows],
        state: State,
        global_norm: Any,
        gate: bool | Traced,
    ) -> Applied:
        """What the last clip, the rule, the average and the rounding give, if `gate`."""

    @abstractmethod
    def norms(self, tensors: Sequence[Tensor]) -> Any:
        """A vector of each tensor's norm, in the form that the state's vectors have."""

    def gate(self, finite: bool | Traced) -> bool | Traced:
        """Whether the step is taken."""
        return finite

    def sparse_among(self, grads: list[Gradient]) -> Iterable[int]:
        return [index for index, grad in enumerate(grads) if self.backend.is_sparse(grad)]

    def readable(self, grads: list[Tensor], *, after_hooks: bool = False) -> list[Tensor]:
        """The gradients as the rule can read them while the weights change."""
        weights = set(map(id, self.pairs.weights))
        return [self.backend.copy(grad) if id(grad) in weights else grad for grad in grads]

    def global_norm(self, grads: list[Tensor], order: float) -> Any:
        return self.backend.global_norm(grads, order)


def update(
    executor: Executor,
    recipe: Recipe,
    state: State,
    weights: Weights,
    grads: list[Gradient],
    *,
    reduced: bool = False,
    scaled: bool = False,
) -> tuple[Weights, State]:
    """One step. `reduced`: the replicas are summed. `scaled`: the loss scale is still in."""
    backend, policy, clipping = executor.backend, recipe.policy, recipe.clipping
    if not reduced:
        grads = backend.reduce(grads, weights)
    if scaled and policy.loss_scale:
        grads = unscaled(backend, grads, weights, bare(state.counters.loss_scale))
    grads, rows = _without_sparse(executor, recipe, grads, weights)
    grads = executor.readable(grads)

    finite = executor.is_finite(grads) if policy.checks_finite else True
    if finite is False and policy.on_nonfinite == "raise":
        raise _nonfinite_error(executor, grads)

    finite, old = executor.gate(finite), state.counters
    slots, tallies, norm = state.slots, state.tallies, None
    stats: dict[str, Any] = {}
    if finite is not False:
        if policy.stats:
            stats = {"weight_norm": executor.norms(weights), "grad_norm": executor.norms(grads)}
        if clipping.early:
            grads, norm = clipping.run_early(
                backend, recipe.settings, executor.pairs, grads, has_rows=bool(rows)
            )
            grads = executor.readable(grads, after_hooks=True)
        last = clipping.folded and clipping.folded._measure(executor.global_norm, grads)
        norm = norm if last is None else last
        if rows:
            grads = [Rows(rows[i], grad) if i in rows else grad for i, grad in enumerate(grads)]
        weights, slots, tallies, changes = executor.apply_rule(weights, grads, state, last, finite)
        if policy.stats:
            stats |= {"update_norm": changes, MEASURED_AT: 0 * state.counts + old.iterations + 1}

    taken = where(finite, 1, 0)
    scale, good_steps = old.loss_scale, old.good_steps
    if policy.loss_scale:
        scale, good_steps = policy.loss_scale._next(scale, good_steps, finite)
    counters = Counters(
        iterations=old.iterations + taken,
        skipped_steps=old.skipped_steps + (1 - taken),
        loss_scale=scale,
        good_steps=good_steps,
        grad_norm=old.grad_norm if norm is None else where(finite, norm, old.grad_norm),
    )
    vectors = _gated(finite, tallies, state.tallies), _gated(finite, stats, state.stats)
    return weights, State(slots, state.counts + taken, counters, *vectors)


def _gated(
    gate: bool | Traced, new: Mapping[str, Any], old: Mapping[str, Any]
) -> Mapping[str, Any]:
    if not isinstance(gate, Traced):
        return new
    return {name: where(gate, value, old[name]) for name, value in new.items()}


def unscaled(backend: Backend, grads: Grads, weights: Weights, scale: Any) -> list[Gradient]:
    unscale = backend.unscale
    return [
        None if grad is None else unscale(grad, scale, compute_dtype(backend.dtype(weight)))
        for grad, weight in zip(grads, weights)
    ]


def _without_sparse(
    executor: Executor, recipe: Recipe, grads: list[Gradient], weights: Weights
) -> tuple[list[Tensor], dict[int, Tensor]]:
    """Each sparse gradient as a dense one, or else as its rows' values, with their indices."""
    backend, pairs = executor.backend, executor.pairs
    dense, rows = {}, {}
    for index in executor.sparse_among(grads):
        if recipe.policy.sparse != "rows":
            dense[index] = backend.densify(grads[index], weights[index])
            continue
        rule = recipe.rule_of(pairs.active[index])
        if rule._weight_view() or required_tallies(rule):
            is_rules_own = rule._weight_view() or required_tallies(rule._inner())
            whose = rule_name(rule) if is_rules_own else "ema="
            raise ValueError(
                f'sparse="rows" cannot update {pairs.label(index)}: {whose} changes the whole '
                "table on every step. Leave sparse= out."
            )
        if takes_norms(rule):
            raise ValueError(
                f'sparse="rows" cannot update {pairs.label(index)}: {rule_name(rule)} takes '
                "norms of the whole table. Put it in a group with trust_ratio=False, or leave "
                "sparse= out."
            )
        rows[index], dense[index] = backend.sparse_rows(grads[index])
    return [dense.get(i, grad) for i, grad in enumerate(grads)] if dense else grads, rows


def _nonfinite_error(executor: Executor, grads: list[Tensor]) -> NonFiniteGradientError:
    peaks = [float(executor.backend.norm(grad, math.inf)) for grad in grads]
    first = next((index for index, peak in enumerate(peaks) if not math.isfinite(peak)), 0)
    return NonFiniteGradientError(
        f"the gradient of {executor.pairs.label(first)} is not finite; nothing was updated"
    )
