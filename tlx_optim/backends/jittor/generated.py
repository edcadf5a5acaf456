"""Run generated C++ as Jittor operations, on the CPU."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jittor as jt
import numpy as np

from tlx_optim.backends.jittor import source
from tlx_optim.backends.jittor.variables import IEEE, constant, flat, replace
from tlx_optim.kernels.base import Job, ProgramKernel
from tlx_optim.kernels.code import compute_dtype


class CodeKernel(ProgramKernel):
    """One operation for each weight, and one compiled kernel for weights of every shape."""

    def __init__(self, job: Job) -> None:
        super().__init__(job, simplify=False)
        dtype = job.case.dtype
        self._source = source.update_source(self.code, dtype)
        dtypes = [dtype, job.grad_dtype, *[compute_dtype(dtype)] * len(job.slots)]
        self._output_dtypes = [dtypes[position] for position, _ in self.code.outputs]
        # Compile now, so that a failure comes before any weight is replaced.
        numbers = constant(np.ones(len(self._program.formulas) + 1))
        jt.sync(self._updated(numbers, [jt.empty((2,), each) for each in dtypes]))

    def run(self, grads: Sequence[Any], scalars: Sequence[Any], global_norm: Any) -> None:
        numbers = constant(np.array([*scalars, 0.0 if global_norm is None else float(global_norm)]))
        written = []
        for inputs in zip(self.job.weights, grads, *self.job.slots):
            values = self._updated(numbers, list(map(flat, inputs)))
            for (position, _), value in zip(self.code.outputs, values):
                replace(inputs[position], value)
                written.append(inputs[position])
        jt.sync(written)

    def _updated(self, numbers: Any, inputs: list[Any]) -> list[Any]:
        if not self._output_dtypes:
            return []
        return _operation(self._source, [numbers, *inputs], inputs[0].shape, self._output_dtypes)


def norm(tensor: Any, order: float) -> Any:
    inputs = [constant(np.array(order, np.float64)), flat(tensor)]
    return _operation(source.NORM, inputs, (1,), ["float64"])[0]


def round_to_bfloat16(tensor: Any) -> Any:
    """A flat tensor in float32, with the nearest values that bfloat16 has."""
    text, backward = source.ROUND_TO_BFLOAT16, [source.PASS_GRADIENT]
    return _operation(text, [tensor], tensor.shape, ["float32"], cpu_grad_src=backward)[0]


def _operation(
    text: str, inputs: list[Any], shape: Any, dtypes: list[str], **more: Any
) -> list[Any]:
    outputs = jt.code(
        [shape] * len(dtypes), dtypes, inputs, cpu_src=text, cpu_header=source.HEADER, **more
    )
    outputs[0].compile_options = IEEE
    return outputs
