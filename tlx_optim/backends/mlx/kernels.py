"""The eager update: one function of `mx.compile` for all the weights of a case."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import mlx.core as mx

from tlx_optim.backends.mlx.variables import set_value, value_of
from tlx_optim.common.aliases import Grads, Scalars, Tensor
from tlx_optim.interface.backend import Backend
from tlx_optim.ir.code import Code
from tlx_optim.kernels import functional
from tlx_optim.kernels.base import Write


class MlxKernel(functional.FunctionalKernel):
    description = "kernels of mx.compile"

    def prepare(self, grads: Grads, scalars: Sequence[Scalars]) -> Write:
        results = self._call(functional.updates, self.code, grads, scalars, _returned)

        def write() -> None:
            for operand, values in zip(self.operands, results):
                for target, value in zip(operand.tensors, values):
                    set_value(target, value)
            # Only now that nothing holds the old arrays can MLX reuse their memory.
            mx.async_eval(results)

        return write

    def sums_by_weight(self, code: Code, grads: Grads, scalars: Sequence[Scalars]) -> Tensor:
        return self._call(functional.sums, code, grads, scalars)

    def _call(self, make: Any, code: Code, grads: Grads, scalars: Any, *more: object) -> Any:
        table, *others = self.arguments(code, [*map(value_of, grads)], scalars)
        table = self.backend.scalar(table, self.backend.widest_dtype(self.weights[0]), None)
        return _compiled(make, self.backend, code, self.members, *more)(table, *others)


class MlxKernels(functional.FunctionalKernels):
    kernel_type = MlxKernel


@lru_cache(maxsize=512)
def _compiled(make: Any, *arguments: object) -> Any:
    return mx.compile(make(*arguments))


def _returned(backend: Backend, target: Tensor, rows: None, value: Tensor) -> Tensor:
    return value
