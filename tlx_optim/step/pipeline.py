"""The stages of a step, written once: reduce, unscale, check, clip, sum, apply the rule, count.

`run_pipeline` does not branch on a tensor, and assigns nothing itself. An `Executor` gives it the
few operations that differ between a step that runs now and one that is added to a graph.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

from tlx_optim.common.aliases import Gradient, Grads, Numbers, Tensor, Weights
from tlx_optim.common.scalars import Scalar, Traced, bare, where
from tlx_optim.interface.backend import Backend, Rows
from tlx_optim.ir.code import compute_dtype
from tlx_optim.ir.lowering import Program
from tlx_optim.ir.programs import JOINT_NORM, sums_program, takes_norms
from tlx_optim.ir.update import StepContext, Update
from tlx_optim.state.recipe import Recipe
from tlx_optim.state.store import MEASURED_AT, Counters
from tlx_optim.step.clipping import run_early_hooks
from tlx_optim.step.pairs import Pairs

#: Gives the program for the weights of an update and a dtype, or None if they take no part.
ProgramOf = Callable[[Update, str], Program | None]
_EMPTY: Numbers = MappingProxyType({})


class NonFiniteGradientError(RuntimeError):
    """A gradient holds a NaN or an infinity, and `on_nonfinite="raise"`.

    Example:
        >>> import numpy as np, tlx_optim
        >>> opt = tlx_optim.SGD(0.1, on_nonfinite="raise")
        >>> try:
        ...     opt.apply_gradients([(np.array([np.nan]), np.zeros(1))])
        ... except tlx_optim.NonFiniteGradientError as error:
        ...     print(error)
        the gradient of weight 0 is not finite; nothing was updated
    """


class StepState(NamedTuple):
    """What one step reads and replaces. Each vector has an entry for each weight of the step."""

    slots: Sequence[Mapping[str, Tensor]]
    #: A vector of the updates that each weight has had.
    counts: Tensor
    counters: Counters
    #: A vector for each number that is kept per weight, and for each of the statistics.
    numbers: Numbers = _EMPTY
    stats: Numbers = _EMPTY
    #: The numbers of the whole optimizer, if a rule of this step keeps any.
    shared: Numbers = _EMPTY


class Applied(NamedTuple):
    weights: Weights
    slots: Sequence[Mapping[str, Tensor]]
    numbers: Numbers
    #: With `stats=True`: the norm of each weight's change, unless only the commit will tell.
    update_norms: Traced | None = None


class Executor(ABC):
    backend: Backend
    pairs: Pairs

    @abstractmethod
    def number(self, value: Tensor) -> Scalar:
        """Returns a measured value as a number that `common/scalars.py` can compute with."""

    @abstractmethod
    def norms(self, tensors: Sequence[Tensor]) -> Tensor:
        """Returns a vector of each tensor's norm, in the form that the state's vectors have."""

    @abstractmethod
    def sums(self, program_of: ProgramOf, grads: Grads, context: StepContext) -> Sequence[Scalar]:
        """Returns each sum of a `sums_program`, taken over all the weights together."""

    @abstractmethod
    def apply_rule(
        self, grads: Sequence[Tensor | Rows], context: StepContext, gate: bool | Traced
    ) -> Applied:
        """Returns what the last clip, the rule, the average and the rounding give, if `gate`."""

    @abstractmethod
    def gradient_norm(self, grads: Grads, order: float) -> Tensor:
        """Returns the norm of all the gradients together. It may stay on its device."""

    def gate(self, finite: bool | Traced) -> bool | Traced:
        """Returns whether the step is taken."""
        return finite

    def sparse_among(self, grads: list[Gradient]) -> list[int]:
        return [index for index, grad in enumerate(grads) if self.backend.is_sparse(grad)]

    def readable(self, grads: list[Tensor], *, after_hooks: bool = False) -> list[Tensor]:
        """Returns the gradients in a form that the rule can read while the weights change."""
        weights = set(map(id, self.pairs.weights))
        return [self.backend.copy(grad) if id(grad) in weights else grad for grad in grads]


def run_pipeline(
    executor: Executor,
    recipe: Recipe,
    state: StepState,
    grads: list[Gradient],
    *,
    reduced: bool = False,
    scaled: bool = False,
) -> tuple[Weights, StepState]:
    """Returns the new weights and the new state.

    `reduced` says that the replicas' gradients have been summed already, and `scaled` that they
    still hold the loss scale.
    """
    scale = bare(state.counters.loss_scale) if scaled and recipe.options.loss_scale else None
    return run_stages(executor, recipe, state, *gathered(executor, recipe, grads, reduced, scale))


def gathered(
    executor: Executor, recipe: Recipe, grads: list[Gradient], reduced: bool, scale: Tensor | None
) -> tuple[list[Tensor], Mapping[int, Tensor]]:
    """Reduces and unscales the gradients. Returns them, dense and readable, and any sparse rows."""
    rows: dict[int, Tensor] = {}
    if not reduced:
        grads = executor.backend.reduce(grads, executor.pairs.weights)
    if scale is not None:
        grads = unscaled(executor.backend, grads, executor.pairs.weights, scale)
    sparse = executor.sparse_among(grads)
    if sparse:
        grads, rows = _without_sparse(executor, recipe, grads, sparse)
    return executor.readable(grads), rows


def has_stages(recipe: Recipe) -> bool:
    """Whether `run_stages` does more with dense gradients than apply the rule and count."""
    options, clipping = recipe.options, recipe.clipping
    clips = clipping.early or clipping.folded
    is_by_rows = options.sparse == "rows"
    return bool(options.checks_finite or options.stats or clips or recipe.has_sums or is_by_rows)


def run_stages(
    executor: Executor,
    recipe: Recipe,
    state: StepState,
    grads: list[Tensor],
    rows: Mapping[int, Tensor],
) -> tuple[Weights, StepState]:
    """The rest of `run_pipeline`, on the result of `gathered`."""
    backend, options, clipping = executor.backend, recipe.options, recipe.clipping
    weights: Weights = executor.pairs.weights
    finite: bool | Traced = True
    if options.checks_finite:
        finite = executor.number(executor.gradient_norm(grads, 2)) < math.inf
    if finite is False and options.on_nonfinite == "raise":
        raise _nonfinite_error(executor, grads)

    finite, old = executor.gate(finite), state.counters
    slots, numbers, shared, norm = state.slots, state.numbers, state.shared, None
    stats: dict[str, Tensor] = {}
    if finite is not False:
        if options.stats:
            stats = {"weight_norm": executor.norms(weights), "grad_norm": executor.norms(grads)}
        if clipping.early:
            grads, norm = run_early_hooks(backend, recipe, executor.pairs, grads, bool(rows))
            grads = executor.readable(grads, after_hooks=True)
        measured = {}
        last = clipping.folded and clipping.folded._measure(executor.gradient_norm, grads)
        if last is not None:
            norm = measured[JOINT_NORM] = last
        context = StepContext(old.iterations, numbers, shared, measured)
        if recipe.has_sums:
            context = context._replace(summed=_next_shared(executor, recipe, grads, context))
            shared = {name: context.summed.get(name, value) for name, value in shared.items()}
        if rows:
            grads = [Rows(rows[i], grad) if i in rows else grad for i, grad in enumerate(grads)]
        weights, slots, numbers, changes = executor.apply_rule(grads, context, finite)
        if options.stats:
            stats |= {"update_norm": changes, MEASURED_AT: 0 * state.counts + old.iterations + 1}

    taken = where(finite, 1, 0)
    scale, good_steps = old.loss_scale, old.good_steps
    if options.loss_scale:
        scale, good_steps = options.loss_scale._next(scale, good_steps, finite)
    norm = old.grad_norm if norm is None else where(finite, norm, old.grad_norm)
    skipped = old.skipped_steps + (1 - taken)
    counters = Counters(old.iterations + taken, skipped, scale, good_steps, norm)
    if isinstance(finite, Traced):
        numbers = _gated(finite, numbers, state.numbers)
        shared = _gated(finite, shared, state.shared)
        stats = _gated(finite, stats, state.stats)
    return weights, StepState(slots, state.counts + taken, counters, numbers, stats, shared)


def _gated(gate: Traced, new: Numbers, old: Numbers) -> dict[str, Traced]:
    return {name: where(gate, value, old[name]) for name, value in new.items()}


def _next_shared(executor: Executor, recipe: Recipe, grads: Grads, context: StepContext) -> Numbers:
    """Takes the rule's sums over all weights, and returns what its `next_shared` makes of them."""
    rule, groups = recipe.summing_rule(), recipe.settings.groups
    stepped = {record.group for record in executor.pairs.active}
    if not any(type(groups[index].rule) is type(rule) for index in stepped):
        return {}

    def program_of(update: Update, dtype: str) -> Program | None:
        return sums_program(update, recipe.clipping.transform, dtype)

    update = Update(rule)
    # They stay 0 if every weight is empty.
    sums: dict[str, Scalar] = dict.fromkeys(update.sum_names, 0.0)
    sums |= zip(update.sum_names, executor.sums(program_of, grads, context))
    return update.next_shared(context.shared, sums)


def unscaled(backend: Backend, grads: Grads, weights: Weights, scale: Tensor) -> list[Gradient]:
    return [
        None if grad is None else backend.unscale(grad, scale, compute_dtype(backend.dtype(weight)))
        for grad, weight in zip(grads, weights)
    ]


def _without_sparse(
    executor: Executor, recipe: Recipe, grads: list[Gradient], sparse: list[int]
) -> tuple[list[Tensor], dict[int, Tensor]]:
    """Makes each sparse gradient dense, or with `sparse="rows"` the values of its rows.

    Returns the gradients, and the indices of those rows by each gradient's place.
    """
    backend, pairs = executor.backend, executor.pairs
    dense, rows = {}, {}
    for index in sparse:
        if recipe.options.sparse == "rows":
            _check_by_rows(recipe.update_of(pairs.active[index]), pairs.label(index))
            rows[index], dense[index] = backend.sparse_rows(grads[index])
        else:
            dense[index] = backend.densify(grads[index], pairs.weights[index])
    return [dense.get(i, grad) for i, grad in enumerate(grads)], rows


def _check_by_rows(update: Update, what: str) -> None:
    needs_all = update.view or update.spans_weights or Update(update.rule).required_number_names
    if needs_all or update.ema is not None:
        raise ValueError(
            f'sparse="rows" cannot update {what}: {update.name if needs_all else "ema="} changes '
            "the whole table on every step. Leave sparse= out."
        )
    if takes_norms(update):
        raise ValueError(
            f'sparse="rows" cannot update {what}: {update.name} takes norms of the whole table. '
            "Put it in a group with trust_ratio=False, or leave sparse= out."
        )


def _nonfinite_error(executor: Executor, grads: list[Tensor]) -> NonFiniteGradientError:
    peaks = [float(executor.backend.norm(grad, math.inf)) for grad in grads]
    first = next((index for index, peak in enumerate(peaks) if not math.isfinite(peak)), 0)
    return NonFiniteGradientError(
        f"the gradient of {executor.pairs.label(first)} is not finite; nothing was updated"
    )
