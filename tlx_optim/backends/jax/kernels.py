"""The eager update: a compiled call for each weight at first, and one for all once the plan lasts.

The slots are donated, and so updated in place. The weights are not, as users may hold their arrays.
"""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import jax

from tlx_optim.backends.jax.variables import set_value, sharded_as, value_of
from tlx_optim.common.aliases import Grads, Scalars, Tensor
from tlx_optim.interface.backend import Backend
from tlx_optim.ir.code import Code
from tlx_optim.ir.programs import Batching
from tlx_optim.kernels.base import (
    Case,
    Kernel,
    Operand,
    ProgramKernel,
    Write,
    cohort_numbers,
    host_table,
    with_device_scalars,
)
from tlx_optim.kernels.choice import Kernels
from tlx_optim.kernels.interpreter import shared_values, sums_of_one, update_one

#: For fewer weights, one call for all saves less than its compilation costs.
_MANY = 8
#: The cohort and the batching of each weight of one call.
_Members = tuple[tuple[int, Batching | None], ...]


class JaxKernels(Kernels):
    def generated(self, case: Case) -> Kernel:
        return XlaKernel(self.backend, case)

    def for_matrix_rule(self, path: str, case: Case) -> Kernel:
        return self.generated(case) if path == "generated" else super().for_matrix_rule(path, case)


def returned(backend: Backend, target: Tensor, rows: None, value: Tensor) -> Tensor:
    """Returns a new value, sharded like `target`, in place of assigning it."""
    return sharded_as(value, target)


class XlaKernel(ProgramKernel):
    simplify, description = True, "XLA kernels"
    _is_compiled: bool

    def bind(self, operands: list[Operand], cohorts: list[slice]) -> None:
        super().bind(operands, cohorts)
        self._members = [*zip(cohort_numbers(cohorts).tolist(), (x.batching for x in operands))]
        self._cut(1)

    def specialize(self) -> None:
        if len(self.operands) >= _MANY:
            self._cut(len(self.operands))

    def prepare(self, grads: Grads, scalars: Sequence[Scalars]) -> Write:
        inputs = self._inputs(self.code, grads, scalars)
        if not self._is_compiled:
            for (function, _), arguments in zip(self._calls, inputs):
                function.lower(*arguments).compile()
            self._is_compiled = True

        def write() -> None:
            for (function, span), arguments in zip(self._calls, inputs):
                for operand, values in zip(self.operands[span], function(*arguments)):
                    for target, value in zip(operand.tensors, values):
                        set_value(target, value)

        return write

    def sums_by_weight(self, code: Code, grads: Grads, scalars: Sequence[Scalars]) -> Tensor:
        rows = [
            _sums(self.backend, code, (*self._members[span],))(*arguments)
            for (_, span), arguments in zip(self._calls, self._inputs(code, grads, scalars))
        ]
        return jax.numpy.concatenate(rows)

    def _inputs(self, code: Code, grads: Grads, scalars: Sequence[Scalars]) -> list[Any]:
        """Returns the arguments of each call."""
        numbers = host_table(code, scalars)
        weights = list(map(value_of, self.weights))
        slots = [list(map(value_of, each.tensors[1:])) for each in self.operands]
        return [(*numbers, weights[x], list(grads[x]), slots[x]) for _, x in self._calls]

    def _cut(self, size: int) -> None:
        spans = [slice(start, start + size) for start in range(0, len(self.operands), size)]
        # Whoever has taken Flax's or Keras's state of the optimizer holds the slots' arrays too.
        is_shared = any(slot.home is not None for x in self.operands for slot in x.tensors[1:])
        self._calls = [
            (_update(self.backend, self.code, (*self._members[x],), is_shared), x) for x in spans
        ]
        self._is_compiled = False


@lru_cache(maxsize=512)
def _sums(backend: Backend, code: Code, members: _Members) -> Any:
    def sums(
        table: Tensor, on_device: dict[int, Tensor], weights: Any, grads: Any, slots: Any
    ) -> Tensor:
        rows = [
            sums_of_one(backend, code, with_device_scalars(table[i], on_device), [w, g, *x])
            for (i, _), w, g, x in zip(members, weights, grads, slots)
        ]
        return jax.numpy.stack(rows)

    return jax.jit(sums)


@lru_cache(maxsize=512)
def _update(backend: Backend, code: Code, members: _Members, is_shared: bool) -> Any:
    def update(
        table: Tensor, on_device: dict[int, Tensor], weights: Any, grads: Any, slots: Any
    ) -> Any:
        shared, results = {}, []
        for (cohort, batching), weight, grad, own in zip(members, weights, grads, slots):
            if cohort not in shared:
                scalars = with_device_scalars(table[cohort], on_device)
                shared[cohort] = shared_values(backend, code, scalars, weight)
            inputs = [weight, grad, *own]
            new = update_one(backend, code, shared[cohort], inputs, None, returned, batching)
            results.append([new[0], *new[2:]])
        return results

    return jax.jit(update, donate_argnames=() if is_shared else "slots")


class JaxNorms(Backend):
    def __init__(self) -> None:
        self._norm = jax.jit(partial(Backend.norm, self), static_argnums=1)
        self._norms = jax.jit(partial(Backend.norms, self), static_argnums=1)

    def norm(self, tensor: Tensor, order: float = 2) -> Tensor:
        with self.updating():
            return self._norm(value_of(tensor), order)

    def norms(self, tensors: Sequence[Tensor], order: float = 2) -> Tensor:
        with self.updating():
            return self._norms(list(map(value_of, tensors)), order)
