"""Jittor's kernels. They compute new variables, which the weights then stand for."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import jittor as jt
import numpy as np

from tlx_optim.backends.jittor import source
from tlx_optim.backends.jittor.variables import IEEE, constant, exactly, flat, replace
from tlx_optim.common.aliases import Columns, Grads, Scalars, Shape, Tensor
from tlx_optim.interface.backend import Backend
from tlx_optim.ir.code import GRADIENT, WEIGHT, Code
from tlx_optim.kernels.base import Case, Kernel, ProgramKernel, Unavailable, Write
from tlx_optim.kernels.choice import Kernels
from tlx_optim.kernels.interpreter import evaluate, shared_values


class JittorKernels(Kernels):
    def generated(self, case: Case) -> Kernel:
        if case.device != "cpu":
            raise Unavailable(f"there is no generator for jittor on {case.device}")
        return _CodeKernel(self.backend, case)

    def ops(self, case: Case) -> Kernel:
        return _OpsKernel(self.backend, case)

    def execute(self, code: Code, columns: Columns, scalars: Scalars) -> list[Tensor]:
        """For clips, and for the averaged weights."""
        backend = self.backend
        results = _evaluated(backend, code, columns, scalars)
        for new, weight in zip(results, columns[WEIGHT]):
            if WEIGHT in new:
                backend.assign(weight, backend.cast(new[WEIGHT], backend.dtype(weight)))
        return [new.get(GRADIENT, g).reshape(g.shape) for new, g in zip(results, columns[GRADIENT])]


class JittorNorms(Backend):
    def norm(self, tensor: Tensor, order: float = 2) -> Tensor:
        if jt.flags.use_cuda or not tensor.numel():
            return super().norm(tensor, order)
        inputs = [constant(np.array(order, np.float64)), flat(tensor)]
        return _operation(source.NORM, inputs, (1,), ["float64"])[0]


class _Kernel(ProgramKernel):
    @abstractmethod
    def results(self, columns: Columns, scalars: Scalars) -> list[list[Tensor]]:
        """The outputs of the code for each weight."""

    def prepare(self, grads: Grads, scalars: Sequence[Scalars]) -> Write:
        targets, values = [], []
        for cohort, numbers in zip(self.cohorts, scalars):
            columns = self.columns(grads, cohort)
            for inputs, results in zip(zip(*columns), self.results(columns, numbers)):
                targets += [inputs[position] for position, _ in self.code.outputs]
                values += results
        jt.sync(values)

        def write() -> None:
            for target, value in zip(targets, values):
                replace(target, value)
            jt.sync(targets)

        return write


class _CodeKernel(_Kernel):
    """One operation for each weight, and one compiled kernel for weights of every shape."""

    description = "a jt.code kernel"
    simplify = False

    def results(self, columns: Columns, scalars: Scalars) -> list[list[Tensor]]:
        text, stored = source.update_source(self.code, self.case.dtype), self.case.input_dtypes
        dtypes = [stored[position] for position, _ in self.code.outputs]
        numbers = constant(np.array([*map(float, scalars), 0.0]))
        rows = [list(map(flat, inputs)) for inputs in zip(*columns)] if dtypes else []
        return [_operation(text, [numbers, *inputs], inputs[0].shape, dtypes) for inputs in rows]


class _OpsKernel(_Kernel):
    description = "jittor operations"
    simplify = True

    def results(self, columns: Columns, scalars: Scalars) -> list[list[Tensor]]:
        backend, code, dtypes = self.backend, self.code, self.case.input_dtypes

        def stored(value: Tensor, position: int, index: int) -> Tensor:
            value = backend.cast(value, dtypes[position])
            # A slot that keeps the gradient must not share the caller's memory.
            return backend.copy(value) if code.nodes[index].op == "input" else value

        return [
            [stored(results[position], position, index) for position, index in code.outputs]
            for results in _evaluated(backend, code, columns, scalars)
        ]


def _evaluated(
    backend: Backend, code: Code, columns: Columns, scalars: Scalars
) -> list[dict[int, Tensor]]:
    with exactly():
        shared = shared_values(backend, code, scalars, columns[WEIGHT][0])
        return [evaluate(backend, code, shared, list(map(flat, row))) for row in zip(*columns)]


def round_to_bfloat16(tensor: Tensor) -> Tensor:
    """A flat tensor in float32, with the nearest values that bfloat16 has."""
    text, backward = source.ROUND_TO_BFLOAT16, [source.PASS_GRADIENT]
    return _operation(text, [tensor], tensor.shape, ["float32"], cpu_grad_src=backward)[0]


def _operation(
    text: str, inputs: list[Tensor], shape: Shape, dtypes: list[str], **more: Any
) -> list[Tensor]:
    outputs = jt.code(
        [shape] * len(dtypes), dtypes, inputs, cpu_src=text, cpu_header=source.HEADER, **more
    )
    outputs[0].compile_options = IEEE
    return outputs
