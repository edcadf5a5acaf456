"""The "native" path: a framework's own optimizer kernel, with arguments that make it the rule."""

import dataclasses
from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from types import SimpleNamespace
from typing import Any, ClassVar

import numpy as np

from tlx_optim.common.aliases import Columns, Grads, Numbers, Scalars, Tensor, Weight
from tlx_optim.common.scalars import Scalar, Traced
from tlx_optim.interface.backend import Backend
from tlx_optim.ir.code import GRADIENT, HALF_DTYPES, WEIGHT, Code
from tlx_optim.ir.programs import preparation_program
from tlx_optim.ir.rule import DecayRule, NativeCall, Rule, is_built_in
from tlx_optim.ir.update import FULL, StepContext, Update
from tlx_optim.kernels import pieces
from tlx_optim.kernels.base import (
    Case,
    Formula,
    Kernel,
    Operand,
    Unavailable,
    Write,
    require_regular,
)


class NativeOps:
    """One of a framework's kernels, bound to the weights and slots of one cohort.

    No kernel has a bias correction. Each reads these numbers:

    - sgd: `lr`; momentum and nesterov: `lr, momentum`
    - adagrad: `lr, eps`; adadelta: `lr, rho, eps`
    - adam and amsgrad: `lr, beta_1, beta_2, eps`
    - adamax: `lr, beta_1`. It is given the new peak and leaves it as it is
    - lamb: Adam's, and a `correction` of the mean. It must take `l2`, which joins the update
    """

    #: The framework's name for each kernel that it has.
    names: ClassVar[Mapping[str, str]]
    #: Kernels that also take `l2`, which adds `l2 * w` to the gradient.
    with_l2: ClassVar[tuple[str, ...]] = ()
    #: Kernels that also take `decay`, which first multiplies the weight by `1 - lr * decay`.
    with_decay: ClassVar[tuple[str, ...]] = ()
    #: On any other device the kernels take `1 - beta` from a beta already rounded to float32.
    exact_beta_devices: ClassVar[tuple[str, ...]] = ()
    #: Whether `lr` may be `Traced`, and a flag on the device may come as `skip`.
    takes_device_numbers = False
    #: Kernels that can be given views of a weight and its slots, and so update it piece by piece.
    with_pieces: ClassVar[tuple[str, ...]] = ()

    def __init__(
        self, backend: Backend, kernel: str, weights: list[Weight], slots: list[list[Tensor]]
    ) -> None:
        self.backend = backend
        self.kernel = kernel
        self.weights = weights
        self.slots = slots

    def run(self, grads: list[Tensor], k: Numbers) -> None:
        """Update the weights and slots, with the numbers `k`."""
        raise NotImplementedError

    @classmethod
    def check(cls, kernel: str, case: Case) -> None:
        """Raise `Unavailable` where the framework's kernel is missing or wrong for `case`."""


def require_plain_floats(case: Case) -> None:
    if case.dtype in HALF_DTYPES:
        raise Unavailable(f"its kernels round small updates of {case.dtype} weights away")
    require_regular(case)


def plain_rule(update: Update) -> Rule | None:
    """Returns the update's rule, if it is a built-in one with no average and no small slots."""
    is_plain = update.ema is None and update.storage == FULL and is_built_in(update.rule)
    return update.rule if is_plain else None


def _native_call(update: Update) -> NativeCall | None:
    return update.rule._native() if plain_rule(update) else None


def is_one_call(update: Update) -> bool:
    """Whether a standard kernel computes the update with nothing else to do or to keep."""
    call = _native_call(update)
    if call is None or call.scratch_slot:
        return False
    return not preparation_program(update.rule, call, None, decay=True).code.outputs


def is_whole_update(ops: Any, case: Case) -> bool:
    """Whether a kernel of the class `ops` computes all of the case, with nothing before it."""
    call = _native_call(case.update)
    if call is None or call.kernel not in ops.names or case.dtype in HALF_DTYPES:
        return False
    return not call.scratch_slot and not _kernel_arguments(ops, case).preparation.code.outputs


class NativeKernel(Kernel):
    """Prepares the inputs in ordinary operations, and calls the framework's kernel on them."""

    def __init__(self, backend: Backend, case: Case) -> None:
        super().__init__(backend, case)
        ops = self._ops = backend.kernels.native_ops
        call = _native_call(case.update)
        if call is None or call.kernel not in ops.names:
            raise Unavailable(
                f"{backend.name} has no kernel that equals {case.update.name} with these settings"
            )
        require_plain_floats(case)
        ops.check(call.kernel, case)
        self.description, self._arguments = ops.names[call.kernel], _kernel_arguments(ops, case)
        self.code = self._arguments.preparation.code
        self.takes_device_numbers = ops.takes_device_numbers and not self.code.outputs

    def bind(self, operands: list[Operand], cohorts: list[slice]) -> None:
        super().bind(operands, cohorts)
        backend, call, weights, slots = self.backend, self._arguments.call, self.weights, self.slots
        if call.scratch_slot:
            slots = [[backend.full_like(each, 0.0, self.case.dtype) for each in weights], *slots]
        # Prepared gradients are copies, so they are made for a batch at a time.
        sizes, copies = [each.size for each in operands], GRADIENT in dict(self.code.outputs)
        limit = pieces.values_at_once(self.code, self.case.dtype, self.case.device, copies=0)
        self._limit = limit if copies else sum(sizes)
        self._batches = [
            (cohort, slice(span.start + part.start, span.start + part.stop))
            for cohort, span in enumerate(cohorts)
            for part in pieces.batches(sizes[span], self._limit)
        ]
        self._bound = [
            self._ops(backend, call.kernel, weights[each], [slot[each] for slot in slots])
            for _, each in self._batches
        ]

    def formula(self, update: Update) -> Formula:
        return _kernel_arguments(self._ops, self.case._replace(update=update)).scalars

    def prepare(self, grads: Grads, scalars: Sequence[Scalars], skip: Tensor = None) -> Write:
        backend, code, names = self.backend, self.code, self._arguments.argument_names
        flags = {} if skip is None else {"skip": skip}

        def runner_for(code: Code, numbers: Scalars) -> pieces.Runner:
            return lambda columns: backend.kernels.execute(code, columns, numbers)

        def call(ops: NativeOps, run: pieces.Runner, columns: Columns, numbers: Scalars) -> None:
            given = list(columns[GRADIENT])
            if code.outputs:
                given = list(map(backend.align, run(columns), ops.weights))
            ops.run(given, dict(zip(names, numbers[code.scalar_count :]), **flags))

        def update(ops: NativeOps, numbers: Scalars, batch: slice) -> None:
            columns, run = self.columns(grads, batch), runner_for(code, numbers)
            is_large = self.operands[batch.start].size > self._limit
            # In any other order the pieces would have gaps, which these kernels do not expect.
            if is_large and ops.kernel in ops.with_pieces and backend.is_row_major(ops.weights[0]):
                parts = pieces.cut(backend, code, [tensor for (tensor,) in columns], self._limit)
                run = pieces.after_measuring(backend, runner_for, code, parts, numbers)
                for part in parts:
                    weights, slots = list(part[WEIGHT]), list(map(list, part[GRADIENT + 1 :]))
                    call(self._ops(backend, ops.kernel, weights, slots), run, part, numbers)
            else:
                call(ops, run, columns, numbers)
            backend.mark_written(ops.weights)

        updates = [
            partial(update, ops, scalars[cohort], batch)
            for ops, (cohort, batch) in zip(self._bound, self._batches)
        ]
        return partial(backend.kernels.in_turn, updates)

    def may_fail(self, first_run: bool) -> bool:
        # A framework finds out that it lacks a kernel only when that is called.
        return first_run


class _KernelArguments:
    """Turns a step's scalars into those of the preparation, followed by the kernel's arguments."""

    def __init__(self, ops: type[NativeOps], case: Case) -> None:
        rule = case.update.rule
        if case.device not in ops.exact_beta_devices and case.dtype == "float32":
            rule = _with_float32_betas(rule)
        call = rule._native()
        assert call is not None and isinstance(rule, DecayRule)
        self._rule, self._update, self.call = rule, Update(rule), call
        takes_decay = ops.with_decay if rule.decoupled else ops.with_l2
        self._decays = bool(rule.weight_decay) and call.kernel in takes_decay and not call.prepare
        self.preparation = preparation_program(rule, call, case.clip, decay=not self._decays)
        first = self._update.scalars(1, 1.0)
        self.argument_names = list(self._arguments(first, first))

    def scalars(self, t: int, lr: Scalar, context: StepContext) -> Scalars:
        step = self._update.scalars(t, lr, context)
        # The kernel's decay must be on the host, and is the same at any rate.
        on_host = self._update.scalars(t, 1.0, context) if isinstance(lr, Traced) else step
        return [*self.preparation.scalars(step), *self._arguments(step, on_host).values()]

    def _arguments(self, step: Numbers, on_host: Mapping[str, float]) -> dict[str, float]:
        arguments = dict(self.call.arguments(SimpleNamespace(**step)))
        if self._decays and self._rule.decoupled:
            shrink = on_host["lr"] * self._rule.weight_decay
            known: Numbers = arguments
            if on_host is not step:
                known = self.call.arguments(SimpleNamespace(**on_host))
            arguments["decay"] = shrink / known["lr"] if shrink else 0.0
        elif self._decays:
            arguments["l2"] = self._rule.weight_decay
        return arguments


_kernel_arguments = lru_cache(maxsize=1024)(_KernelArguments)


def _with_float32_betas(rule: Rule) -> Rule:
    """The rule with its betas rounded, so that its bias correction fits the kernel's averages."""
    below_one = np.nextafter(np.float32(1), np.float32(0))
    betas: dict[str, Any] = {
        name: float(min(np.float32(getattr(rule, name)), below_one))
        for name in ("beta_1", "beta_2")
        if hasattr(rule, name)
    }
    return dataclasses.replace(rule, **betas)
