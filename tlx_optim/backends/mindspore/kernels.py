"""MindSpore's kernels: a call for each weight at first, and one compiled graph once the plan lasts.

A call from Python takes 0.1 ms. The graph holds the weights and slots, as MindSpore's own does.
"""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import cache, cached_property, partial
from itertools import accumulate, islice
from typing import Any

import numpy as np
from mindspore import Tensor, ops

from tlx_optim.backends.mindspore import private
from tlx_optim.backends.mindspore.compiled_source import Argument, Writer
from tlx_optim.common.aliases import Grads, Numbers, Scalars
from tlx_optim.interface.backend import Backend
from tlx_optim.ir.update import Update
from tlx_optim.kernels.base import Case, Formula, Kernel, Operand, Selection, Unavailable, Write
from tlx_optim.kernels.choice import Kernels
from tlx_optim.kernels.interpreter import OpsKernel
from tlx_optim.kernels.native import NativeKernel, NativeOps
from tlx_optim.kernels.pieces import cast_inputs, values_at_once
from tlx_optim.kernels.stacked import HostStack, Stack

#: For fewer weights, a graph saves less than its compilation costs.
_MANY = 8


@cache
def _primitive(name: str, **attributes: Any) -> Any:
    return getattr(ops, name)(**attributes)


class ApplyOps(NativeOps):
    names = {
        "sgd": "ApplyGradientDescent",
        "momentum": "ApplyMomentum",
        # The CPU kernel of ApplyMomentum ignores use_nesterov.
        "nesterov": "SGD",
        "adagrad": "ApplyAdagradV2",
        "adadelta": "ApplyAdadelta",
        "adam": "Adam or AdamWeightDecay",
        "amsgrad": "ApplyAdamWithAmsgradV2",
        "adamax": "ApplyAdaMax",
    }

    with_decay = ("adam",)

    @classmethod
    def check(cls, kernel: str, case: Case) -> None:
        if case.dtype != "float32":
            raise Unavailable(f"MindSpore's {cls.names[kernel]} is only reliable in float32")
        if kernel == "adagrad" and case.device != "cpu":
            raise Unavailable("off the CPU, ApplyAdagradV2 adds eps inside the root")

    def _call(self, op: Any, *arguments: Tensor) -> None:
        writer = self.backend
        if isinstance(writer, Writer):
            writer.lines.append(f"{writer.constant(op)}{writer.expression(arguments)}")
        else:
            op(*arguments)

    def _tensors(self, *numbers: float) -> list[Tensor]:
        return [self.backend.scalar(number, "float32", self.weights[0]) for number in numbers]

    def run(self, grads: list[Tensor], k: Numbers) -> None:
        name, lr = self.names[self.kernel], k["lr"]
        if self.kernel == "sgd":
            op, (rate,) = _primitive(name), self._tensors(lr)
            for weight, grad in zip(self.weights, grads):
                self._call(op, weight, rate, grad)
        elif self.kernel == "momentum":
            op, (rate, mu) = _primitive(name), self._tensors(lr, k["momentum"])
            for weight, grad, buffer in zip(self.weights, grads, *self.slots):
                self._call(op, weight, buffer, rate, grad, mu)
        elif self.kernel == "nesterov":
            op, (rate, mu) = _primitive(name, nesterov=True), self._tensors(lr, k["momentum"])
            for weight, grad, buffer, flags in zip(self.weights, grads, *self.slots, self._started):
                self._call(op, weight, grad, rate, buffer, mu, flags)
        elif self.kernel == "adagrad":
            self._each(_primitive(name, epsilon=k["eps"]), grads, lr)
        elif self.kernel == "adadelta":
            self._each(_primitive(name), grads, lr, k["rho"], k["eps"])
        elif self.kernel == "adamax":
            self._each(_primitive(name), grads, 0.0, lr, k["beta_1"], 1.0, 0.0)
        elif "decay" in k:
            numbers = lr, k["beta_1"], k["beta_2"], k["eps"], k["decay"]
            self._each(_primitive("AdamWeightDecay"), grads, *numbers)
        else:
            op = _primitive("Adam" if self.kernel == "adam" else name)
            self._each(op, grads, 0.0, 0.0, lr, k["beta_1"], k["beta_2"], k["eps"])

    @cached_property
    def _started(self) -> list[Tensor]:
        """SGD takes a flag for each element, where 0 says that this is not its first step."""
        shapes = {weight.shape: weight for weight in self.weights}
        flags = {key: self.backend.full_like(like, 0.0, "float32") for key, like in shapes.items()}
        return [flags[weight.shape] for weight in self.weights]

    @cached_property
    def _vectors(self) -> dict[int, list[Tensor]]:
        return {}

    def _each(self, op: Any, grads: list[Tensor], *numbers: float) -> None:
        scalars = self._tensors(*numbers)
        for grad, *targets in zip(grads, self.weights, *self.slots):
            if grad.shape:
                self._call(op, *targets, *scalars, grad)
                continue
            # Some of the kernels refuse tensors with no axes.
            backend: Any = self.backend
            vectors = self._vectors.setdefault(id(targets[0]), [])
            vectors += [backend.full((1,), 0.0, "float32", x) for x in targets[len(vectors) :]]
            for target, vector in zip(targets, vectors):
                self._assign_reshaped(vector, target)
            self._call(op, *vectors, *scalars, backend.matrices.reshape(grad, (1,)))
            for target, vector in zip(targets, vectors):
                self._assign_reshaped(target, vector)

    def _assign_reshaped(self, target: Tensor, source: Tensor) -> None:
        backend: Any = self.backend
        values = backend.copy(backend.read(source))
        backend.assign(target, backend.matrices.reshape(values, target.shape))


class _WrittenKernels(Kernels):
    native_ops = ApplyOps


class MindSporeKernels(_WrittenKernels):
    def native(self, case: Case) -> Kernel:
        kernel = GraphKernel(NativeKernel, self.backend, case)
        # That primitive holds its eps, which may change.
        return super().native(case) if kernel.description == "ApplyAdagradV2" else kernel

    def ops(self, case: Case) -> Kernel:
        return GraphOrPiecesKernel(self.backend, case)

    def stack(self, device: str) -> Stack:
        # On the CPU each of its operations costs more than copying the tensors out does.
        return HostStack(self.backend) if device == "cpu" else super().stack(device)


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
        # Several weights may have the default name.
        named = [name for name in names if name != "Parameter"]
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
