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
from tlx_optim.kernels import functional
from tlx_optim.kernels.base import (
    Operand,
    Write,
)

#: For fewer weights, one call for all saves less than its compilation costs.
_MANY = 8


def returned(backend: Backend, target: Tensor, rows: None, value: Tensor) -> Tensor:
    """Returns a new value, sharded like `target`, in place of assigning it."""
    return sharded_as(value, target)


class XlaKernel(functional.FunctionalKernel):
    description = "XLA kernels"
    _is_compiled: bool

    def bind(self, operands: list[Operand], cohorts: list[slice]) -> None:
        super().bind(operands, cohorts)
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
            _sums(self.backend, code, self.members[span])(*arguments)
            for (_, span), arguments in zip(self._calls, self._inputs(code, grads, scalars))
        ]
        return jax.numpy.concatenate(rows)

    def _inputs(self, code: Code, grads: Grads, scalars: Sequence[Scalars]) -> list[Any]:
        """Returns the arguments of each call."""
        table, on_device, *by_weight = self.arguments(code, grads, scalars)
        return [(table, on_device, *(each[x] for each in by_weight)) for _, x in self._calls]

    def _cut(self, size: int) -> None:
        spans = [slice(start, start + size) for start in range(0, len(self.operands), size)]
        # Whoever has taken Flax's or Keras's state of the optimizer holds the slots' arrays too.
        is_shared = any(slot.home is not None for x in self.operands for slot in x.tensors[1:])
        self._calls = [
            (_update(self.backend, self.code, self.members[x], is_shared), x) for x in spans
        ]
        self._is_compiled = False


class JaxKernels(functional.FunctionalKernels):
    kernel_type = XlaKernel


@lru_cache(maxsize=512)
def _sums(backend: Backend, code: Code, members: functional.Members) -> Any:
    return jax.jit(functional.sums(backend, code, members))


@lru_cache(maxsize=512)
def _update(backend: Backend, code: Code, members: functional.Members, is_shared: bool) -> Any:
    update = functional.updates(backend, code, members, returned)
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
