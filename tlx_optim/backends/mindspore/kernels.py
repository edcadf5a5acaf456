"""MindSpore's kernels: a call for each weight at first, and one compiled graph once the plan lasts.

A call from Python takes 0.1 ms. The graph holds the weights and slots, as MindSpore's own does.
"""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, islice
from typing import Any

import numpy as np
from mindspore import Tensor

from tlx_optim.backends.mindspore import private
from tlx_optim.backends.mindspore.compiled_source import Argument, Writer
from tlx_optim.backends.mindspore.native import ApplyOps
from tlx_optim.common.aliases import Grads, Scalars
from tlx_optim.interface.backend import Backend
from tlx_optim.ir.update import Update
from tlx_optim.kernels.base import Case, Formula, Kernel, Operand, Selection, Write
from tlx_optim.kernels.choice import Kernels
from tlx_optim.kernels.interpreter import OpsKernel
from tlx_optim.kernels.native import NativeKernel
from tlx_optim.kernels.pieces import cast_inputs, values_at_once
from tlx_optim.kernels.stacked import HostStack, Stack

#: For fewer weights, a graph saves less than its compilation costs.
_MANY = 8


class _WrittenKernels(Kernels):
    native_ops = ApplyOps


class MindSporeKernels(_WrittenKernels):
    def native(self, case: Case) -> Kernel:
        kernel = GraphKernel(NativeKernel, self.backend, case)
        # That primitive holds its eps, which may change.
        return super().native(case) if kernel.description == "ApplyAdagradV2" else kernel

    def ops(self, case: Case) -> Kernel:
        return GraphOrPiecesKernel(self.backend, case)

    def stack(self, device: str, sharded: bool) -> Stack:
        # On the CPU each of its operations costs more than copying the tensors out does.
        return HostStack(self.backend) if device == "cpu" else super().stack(device, sharded)


class GraphKernel(Kernel):
    """Another kernel, which runs on symbols once it is specialized. Its numbers are an input."""

    def __init__(
        self, kind: Callable[[Backend, Case], Kernel], backend: Backend, case: Case
    ) -> None:
        super().__init__(backend, case)
        self._kind, self._kernel = kind, kind(backend, case)
        self.description, self._lasts = self._kernel.description, False
        self._graph: Any = None

    def bind(self, operands: list[Operand], cohorts: list[slice]) -> None:
        super().bind(operands, cohorts)
        self._kernel.bind(operands, cohorts)

    def formula(self, update: Update) -> Formula:
        return self._kernel.formula(update)

    def may_fail(self, first_run: bool) -> bool:
        return first_run or (self._graph is None and self._kernel.may_fail(first_run))

    def specialize(self) -> None:
        if not self._lasts and self._can_compile():
            self._lasts = True
            self.description += ", in one graph"

    def prepare(self, grads: Grads, scalars: Sequence[Scalars]) -> Write:
        if not self._lasts:
            return self._kernel.prepare(grads, scalars)
        backend, wide = self.backend, self.backend.widest_dtype(self.weights[0])
        numbers = [
            x if backend.is_tensor(x) else backend.from_numpy(np.array(x, wide))
            for row in scalars
            for x in row
        ]
        # The graph would hold a constant for good, and take a parameter for one of its own.
        grads = [backend.copy(x) if type(x) is not Tensor or x.const_arg else x for x in grads]
        inputs = [*grads, *numbers]
        if self._graph is None:
            self._graph = self._compiled(inputs, len(scalars[0]))
        backend.mark_written(self.weights)
        return partial(self._graph, *inputs)

    def _can_compile(self) -> bool:
        """A graph has no bfloat16 to assign on a CPU, and refuses two parameters of one name."""
        case, names = self.case, [weight.name for weight in self.weights]
        named = [name for name in names if name != "Parameter"]  # The default may repeat.
        return (
            len(names) >= _MANY
            and len(set(named)) == len(named)
            and not case.irregularity
            and not (case.device == "cpu" and "bfloat16" in case.input_dtypes)
        )

    def _compiled(self, inputs: list[Tensor], row: int) -> Any:
        writer, count = Writer(self.backend), len(self.weights)
        writer.kernels = _WrittenKernels(writer)
        symbols = [
            writer.emit(f"{Argument.name}[{place}]", writer.dtype(x), x.shape)
            for place, x in enumerate(inputs)
        ]
        grads, numbers = symbols[:count], iter(symbols[count:])
        scalars = [list(islice(numbers, row)) for _ in self.cohorts]
        kernel = self._kind(writer, self.case)
        kernel.bind(self.operands, self.cohorts)
        kernel.prepare(grads, scalars)()
        return private.compiled(writer.function(None, is_root=True), inputs)


class GraphOrPiecesKernel(OpsKernel):
    """A graph holds the temporaries of all its weights at once, and cannot assign to a piece.

    So it gets the smallest weights, as many as make one batch. They gain the most from it.
    """

    def bind(self, operands: list[Operand], cohorts: list[slice]) -> None:
        super().bind(operands, cohorts)
        backend, case = self.backend, self.case
        limit = values_at_once(self.code, case.dtype, case.device, cast_inputs(case.input_dtypes))
        by_size = sorted(range(len(operands)), key=lambda place: operands[place].size)
        count = bisect_right(list(accumulate(operands[i].size for i in by_size)), limit)
        small, large = sorted(by_size[:count]), sorted(by_size[count:])
        kernels = (GraphKernel(OpsKernel, backend, case), small), (OpsKernel(backend, case), large)
        self._parts = [
            (kernel, Selection(kernel, operands, cohorts, places))
            for kernel, places in kernels
            if places
        ]

    def prepare(self, grads: Grads, scalars: Sequence[Scalars]) -> Write:
        writes = [
            kernel.prepare([grads[i] for i in own.places], own.scalars(scalars))
            for kernel, own in self._parts
        ]
        return partial(self.backend.kernels.in_turn, writes)

    def may_fail(self, first_run: bool) -> bool:
        return any(kernel.may_fail(first_run) for kernel, _ in self._parts)

    def specialize(self) -> None:
        for kernel, _ in self._parts:
            kernel.specialize()
        self.description = self._parts[0][0].description
