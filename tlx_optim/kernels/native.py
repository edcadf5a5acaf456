"""The "native" path: a framework's own optimizer kernel, with arguments that make it the rule."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from functools import partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from tlx_optim.kernels.base import Case, Job, Kernel, Offer, Unavailable
from tlx_optim.kernels.code import HALF_DTYPES
from tlx_optim.kernels.programs import preparation_program, step_scalars
from tlx_optim.rule import DecayRule, Rule, rule_name

if TYPE_CHECKING:
    from tlx_optim.backends.base import Backend


class NativeOps:
    """A framework's kernels, bound to the weights of one job.

    A subclass has a method for each key of `names`. It takes the gradients and a list of tensors
    for each slot, then these numbers by keyword, and has no bias correction:

    - `sgd(lr)`; `momentum` and `nesterov` `(lr, momentum)`
    - `adagrad(lr, eps)`; `adadelta(lr, rho, eps)`
    - `adam` and `amsgrad` `(lr, beta_1, beta_2, eps)`
    - `adamax(lr, beta_1)`, which is given the new peak and leaves it as it is
    """

    #: The framework's name for each kernel that it has.
    names: ClassVar[Mapping[str, str]]
    #: Kernels that also take `l2`, which adds `l2 * w` to the gradient.
    with_l2: ClassVar[tuple[str, ...]] = ()
    #: Kernels that also take `shrink`, which first multiplies the weight by `1 - shrink`.
    with_shrink: ClassVar[tuple[str, ...]] = ()
    #: On any other device the kernels take `1 - beta` from a beta already rounded to float32.
    exact_beta_devices: ClassVar[tuple[str, ...]] = ()

    def __init__(self, backend: Backend, weights: list[Any]) -> None:
        self.backend = backend
        self.weights = weights

    @classmethod
    def check(cls, kernel: str, case: Case) -> None:
        """Raise `Unavailable` where the framework's kernel is missing or wrong for `case`."""


def native_offer(backend: Backend, ops: type[NativeOps], case: Case) -> Offer:
    call = case.rule._native() if is_built_in(case.rule) else None
    if call is None or call.kernel not in ops.names:
        raise Unavailable(
            f"{backend.name} has no kernel that equals {rule_name(case.rule)} with these settings"
        )
    require_plain_floats(case)
    ops.check(call.kernel, case)
    return Offer(ops.names[call.kernel], partial(NativeKernel, backend, ops))


def require_plain_floats(case: Case) -> None:
    if case.dtype in HALF_DTYPES:
        raise Unavailable(f"its kernels round small updates of {case.dtype} weights away")
    if case.irregularity:
        raise Unavailable(case.irregularity)


def is_built_in(rule: Rule) -> bool:
    """A user's subclass may have changed the arithmetic that a native kernel stands for."""
    return type(rule).__module__.startswith("tlx_optim.rules.")


def is_one_call(rule: Rule) -> bool:
    """Whether a standard kernel computes the rule with nothing else to do or to keep."""
    call = rule._native() if is_built_in(rule) else None
    if call is None or call.scratch_slot:
        return False
    return not preparation_program(rule, call, None, decay=True).code.outputs


class NativeKernel(Kernel):
    def __init__(self, backend: Backend, ops: type[NativeOps], job: Job) -> None:
        self._backend, self._ops, self._job = backend, ops, job
        self._mapping = _Mapping(ops, job, job.case.rule)
        self._launch = getattr(ops(backend, job.weights), self._mapping.call.kernel)
        self._slots = job.slots
        if self._mapping.call.scratch_slot:
            scratch = [backend.full_like(weight, 0.0, job.case.dtype) for weight in job.weights]
            self._slots = [scratch, *job.slots]

    def scalars(self, t: int, lr: float) -> list[float]:
        mapping = self._mapping
        step = step_scalars(mapping.rule, t, lr)
        return [*mapping.preparation.scalars(step), *mapping.arguments(step).values()]

    def run(self, grads: Sequence[Any], scalars: Sequence[Any], global_norm: Any) -> None:
        preparation, job = self._mapping.preparation, self._job
        if preparation.code.outputs:
            columns = [job.weights, grads, *job.slots]
            grads = self._backend.execute(preparation.code, columns, scalars, global_norm)
            grads = list(map(self._backend.align, grads, job.weights))
        arguments = zip(self._mapping.argument_names, scalars[len(preparation.formulas) :])
        self._launch(list(grads), *self._slots, **dict(arguments))

    def adopt(self, rule: Rule) -> bool:
        if rule._native() is None:
            return False
        mapping = _Mapping(self._ops, self._job, rule)
        if mapping.form != self._mapping.form:
            return False
        self._mapping = mapping
        return True


class _Mapping:
    """A rule as a preparation in ordinary operations, and then a call of a kernel."""

    def __init__(self, ops: type[NativeOps], job: Job, rule: Rule) -> None:
        if job.case.device not in ops.exact_beta_devices and job.case.dtype == "float32":
            rule = _with_float32_betas(rule)
        call = rule._native()
        assert call is not None and isinstance(rule, DecayRule)
        self.rule, self.call = rule, call
        takes_decay = ops.with_shrink if rule.decoupled else ops.with_l2
        self._decays = bool(rule.weight_decay) and call.kernel in takes_decay and not call.prepare
        self.preparation = preparation_program(rule, call, job.clip, decay=not self._decays)
        self.argument_names = list(self.arguments(step_scalars(rule, 1, 1.0)))
        self.form = call.kernel, self.preparation.code, self.argument_names

    def arguments(self, step: Mapping[str, float]) -> dict[str, float]:
        arguments = dict(self.call.arguments(SimpleNamespace(**step)))
        if self._decays and self.rule.decoupled:
            arguments["shrink"] = step["lr"] * self.rule.weight_decay
        elif self._decays:
            arguments["l2"] = self.rule.weight_decay
        return arguments


def _with_float32_betas(rule: Rule) -> Rule:
    """The bias correction has to undo the averaging that the kernel really does."""
    below_one = np.nextafter(np.float32(1), np.float32(0))
    betas: dict[str, Any] = {
        name: float(min(np.float32(getattr(rule, name)), below_one))
        for name in ("beta_1", "beta_2")
        if hasattr(rule, name)
    }
    return dataclasses.replace(rule, **betas)
