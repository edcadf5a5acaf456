"""TensorFlow's kernels: a call for each weight at first, and one graph once the plan lasts.

What is traced for a single weight depends on its shape alone, so new sets of weights trace nothing.
"""

import ctypes
import math
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import tensorflow as tf

from tlx_optim.backends.tensorflow import private
from tlx_optim.backends.tensorflow.private import call_unchecked
from tlx_optim.common.aliases import Grads, Numbers, Scalars, Tensor
from tlx_optim.interface.backend import Backend
from tlx_optim.ir.code import GRADIENT, Code, compute_dtype
from tlx_optim.ir.passes import keeping_measured
from tlx_optim.ir.update import Update
from tlx_optim.kernels.base import (
    PATHS,
    Case,
    Formula,
    Kernel,
    Operand,
    ProgramKernel,
    Write,
    cohort_numbers,
    host_table,
    require_regular,
    with_device_scalars,
)
from tlx_optim.kernels.choice import Kernels
from tlx_optim.kernels.interpreter import shared_values, sums_of_one, update_one
from tlx_optim.kernels.native import NativeOps, is_one_call

_NORMS_AT_ONCE, _SMALL_VALUES = 64, 1 << 16

_functions: dict[Any, Any] = {}
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


_NO_CORRECTION = {"beta1_power": 0.0, "beta2_power": 0.0}
_PEAK_AS_IT_IS = {"beta1_power": 0.0, "beta2": 1.0, "epsilon": 0.0}
#: Each kernel's operation, that operation's names for the slots, and the numbers that never change.
_KERNELS: dict[str, tuple[str, tuple[str, ...], dict[str, float]]] = {
    "sgd": ("ResourceApplyGradientDescent", (), {}),
    "momentum": ("ResourceApplyMomentum", ("accum",), {}),
    "nesterov": ("ResourceApplyMomentum", ("accum",), {}),
    "adagrad": ("ResourceApplyAdagradV2", ("accum",), {}),
    "adadelta": ("ResourceApplyAdadelta", ("accum", "accum_update"), {}),
    "adam": ("ResourceApplyAdam", ("m", "v"), _NO_CORRECTION),
    "amsgrad": ("ResourceApplyAdamWithAmsgrad", ("m", "v", "vhat"), _NO_CORRECTION),
    "adamax": ("ResourceApplyAdaMax", ("m", "v"), _PEAK_AS_IT_IS),
}
_SPELLING = {"beta_1": "beta1", "beta_2": "beta2", "eps": "epsilon"}


class ResourceOps(NativeOps):
    names = {kernel: op for kernel, (op, _, _) in _KERNELS.items()}

    def run(self, grads: list[Tensor], k: Numbers) -> None:
        op_name, slot_names, fixed = _KERNELS[self.kernel]
        op, like = getattr(tf.raw_ops, op_name), self.weights[0]
        shared = {
            _SPELLING.get(name, name): self.backend.scalar(number, like.dtype.name, like)
            for name, number in {**k, **fixed}.items()
        }
        if self.kernel == "nesterov":
            shared["use_nesterov"] = True
        for weight, grad, *slots in zip(self.weights, grads, *self.slots):
            if self.kernel == "sgd":
                op(var=weight.handle, alpha=shared["lr"], delta=grad)
            else:
                handles = {name: slot.handle for name, slot in zip(slot_names, slots)}
                op(var=weight.handle, grad=grad, **handles, **shared)


class TensorFlowKernels(Kernels):
    native_ops = ResourceOps

    def preference(self, case: Case) -> Sequence[str]:
        # A native kernel that needs no pass before it is as fast as XLA's, and is not compiled.
        is_all = case.clip is None and is_one_call(case.update)
        return ("native", "generated", "ops") if is_all else PATHS

    def generated(self, case: Case) -> Kernel:
        require_regular(case)
        return OneGraphKernel(FunctionKernel(self.backend, case, xla=True))

    def native(self, case: Case) -> Kernel:
        return OneGraphKernel(super().native(case))

    def ops(self, case: Case) -> Kernel:
        if case.irregularity:
            return super().ops(case)
        # Never eagerly: a graph may round differently, and a resumed run must give the same bits.
        return OneGraphKernel(FunctionKernel(self.backend, case, xla=False))

    def for_matrix_rule(self, path: str, case: Case) -> Kernel:
        if path == "native" or (path == "ops" and case.irregularity):
            return super().for_matrix_rule(path, case)
        return getattr(self, path)(case)

    def in_turn(self, writes: Sequence[Write]) -> None:
        if tf.executing_eagerly():
            super().in_turn(writes)
            return
        graph, earlier = tf.compat.v1.get_default_graph(), list[Any]()
        for write in writes:
            count = graph.num_operations()
            with tf.control_dependencies(earlier):
                write()
            earlier = [tf.group([x for x in graph.get_operations()[count:] if not x.outputs])]


class OneGraphKernel(Kernel):
    """Another kernel, as one graph once it is specialized. Its numbers are an input."""

    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel.backend, kernel.case)
        self.description = f"{kernel.description}, in one graph while the weights stay the same"
        self._kernel, self.code, self._lasts = kernel, kernel.code, False
        self.graph: Any = None
        self._measuring: dict[Code, Any] = {}

    def bind(self, operands: list[Operand], cohorts: list[slice]) -> None:
        super().bind(operands, cohorts)
        self._kernel.bind(operands, cohorts)

    def formula(self, update: Update) -> Formula:
        return self._kernel.formula(update)

    def specialize(self) -> None:
        self._lasts = True

    def may_fail(self, first_run: bool) -> bool:
        return first_run

    def prepare(self, grads: Grads, scalars: Sequence[Scalars]) -> Write:
        device = self.weights[0].device
        if not self._lasts:
            with tf.device(device):
                write = self._kernel.prepare(grads, scalars)
        else:
            inputs = self._packed(self.code, grads, scalars)
            if self.graph is None:
                self.graph = _traced(self._update, list(map(tf.TensorSpec.from_tensor, inputs)))
            write = partial(call_unchecked, self.graph, inputs)

        def write_on_device() -> None:
            with tf.device(device):
                write()

        return write_on_device

    def sums_by_weight(self, code: Code, grads: Grads, scalars: Sequence[Scalars]) -> Tensor:
        def measure(*inputs: Tensor) -> Tensor:
            return self._kernel.sums_by_weight(code, *self._unpacked(code, *inputs))

        inputs = self._packed(code, grads, scalars)
        with tf.device(self.weights[0].device):
            if not self._lasts:
                return measure(*inputs)
            if code not in self._measuring:
                self._measuring[code] = _traced(measure, [*map(tf.TensorSpec.from_tensor, inputs)])
            return call_unchecked(self._measuring[code], inputs)

    def _update(self, *inputs: Tensor) -> None:
        self._kernel.prepare(*self._unpacked(self.code, *inputs))()

    def _packed(self, code: Code, grads: Grads, scalars: Sequence[Scalars]) -> list[Tensor]:
        """Returns the arguments of a graph."""
        table, on_device = host_table(code, scalars)
        return [tf.constant(table), *grads, *on_device.values()]

    def _unpacked(self, code: Code, table: Tensor, *tensors: Tensor) -> tuple[Grads, list[Scalars]]:
        count = len(self.weights)
        on_device = dict(zip(code.device_scalars, tensors[count:]))
        rows = [with_device_scalars(tf.unstack(row), on_device) for row in tf.unstack(table)]
        return tensors[:count], rows


class FunctionKernel(ProgramKernel):
    """One function for each shape, called for each weight.

    One function for all the weights runs no faster, and takes XLA many seconds to compile. Terms
    that are switched off are left out, as XLA would make a further pass over memory for them.
    """

    simplify = True

    def __init__(self, backend: Backend, case: Case, *, xla: bool) -> None:
        super().__init__(backend, case)
        self.description, self._xla = "XLA kernels" if xla else "tensorflow operations", xla
        # XLA keeps a tensor for each norm. glibc may hand such memory back after each call, and
        # faulting it in again doubles a step. So they are outputs, to variables that are kept.
        count = len(self.code.outputs)
        if xla and case.device == "cpu":
            self.code = keeping_measured(self.code, len(case.input_dtypes))
        self._scratch_dtypes = [compute_dtype(case.dtype)] * (len(self.code.outputs) - count)

    def bind(self, operands: list[Operand], cohorts: list[slice]) -> None:
        super().bind(operands, cohorts)
        case, weights = self.case, self.weights
        by_shape = _functions.setdefault((self.code, case.input_dtypes, case.device, self._xla), {})
        shapes = [each.batching or tuple(weight.shape) for each, weight in zip(operands, weights)]
        scratch = {
            shape: [self.backend.full_like(like, 0.0, dtype) for dtype in self._scratch_dtypes]
            for shape, like in dict(zip(shapes, weights)).items()
        }
        self._runs, self._is_compiled = tf.constant(True), False
        for shape, operand, weight in zip(shapes, operands, weights):
            if shape not in by_shape:
                with tf.device(weight.device):
                    by_shape[shape] = self._function(operand, scratch[shape])
        self._calls = [
            (by_shape[shape], cohort, scratch[shape])
            for shape, cohort in zip(shapes, cohort_numbers(cohorts).tolist())
        ]

    def prepare(self, grads: Grads, scalars: Sequence[Scalars]) -> Write:
        numbers = [tf.convert_to_tensor(list(row), tf.float64) for row in scalars]
        calls = [
            (function, [numbers[cohort], weight.handle, grad, *(x.handle for x in (*slots, *kept))])
            for (function, cohort, kept), weight, grad, *slots in zip(
                self._calls, self.weights, grads, *self.slots
            )
        ]
        if not self._is_compiled and tf.executing_eagerly():
            # The first call compiles, and that must not be after a write. So it writes nothing.
            for function, inputs in dict(calls).items():
                call_unchecked(function, [tf.constant(False), *inputs])
            self._is_compiled = True

        def write() -> None:
            for function, inputs in calls:
                call_unchecked(function, [self._runs, *inputs])

        return write

    def sums_by_weight(self, code: Code, grads: Grads, scalars: Sequence[Scalars]) -> Tensor:
        numbers = [tf.convert_to_tensor(list(row), tf.float64) for row in scalars]
        rows = []
        for (_, cohort, _), *tensors in zip(self._calls, self.weights, grads, *self.slots):
            inputs = [numbers[cohort], *map(tf.convert_to_tensor, tensors)]
            specs = [tf.TensorSpec(each.shape, each.dtype) for each in inputs]
            measure = _sums_of_one(self.backend, code, self._xla, *specs)
            rows.append(call_unchecked(measure, inputs))
        return tf.stack(rows)

    def _function(self, operand: Operand, scratch: list[Tensor]) -> Any:
        backend, code, like = self.backend, self.code, operand.tensors[0]
        batching = operand.batching  # The function is kept for good, and must not hold the tensors.

        def update(runs: Tensor, numbers: Tensor, *inputs: Tensor) -> None:
            def write() -> None:
                shared = shared_values(backend, code, tf.unstack(numbers), inputs[0])
                update_one(backend, code, shared, inputs, batching=batching)

            tf.cond(runs, write, lambda: None)

        numbers = tf.ones([code.scalar_count], tf.float64)
        grad = tf.TensorSpec(like.shape, self.case.input_dtypes[GRADIENT])
        stand_ins = list(map(private.variable_without_memory, (*operand.tensors, *scratch)))
        inputs = [self._runs, numbers, stand_ins[0], grad, *stand_ins[1:]]
        if self._xla and like.shape.num_elements() > _SMALL_VALUES:
            # XLA compiles a function once for eager calls, and again for calls from a graph. A
            # graph around it saves one of those, but would double the time of a small update.
            inner = tf.function(update, autograph=False, jit_compile=True)
            function = _traced(lambda *each: inner(*each), inputs)
        else:
            function = _traced(update, inputs, jit_compile=self._xla)
        function.stand_ins = stand_ins  # It refers to them weakly.
        return function


class TensorFlowNorms(Backend):
    def norm(self, tensor: Tensor, order: float = 2) -> Tensor:
        """XLA's CPU code is slow to square in float64, so it does that only where float32 fails."""
        exact, size = super().norm, tensor.shape.num_elements() or 0
        is_large = tensor.dtype == tf.float32 and size > _SMALL_VALUES
        if not (is_large and order == 2 and private.is_in_xla() and not self.accelerators()):
            return exact(tensor, order)
        total = tf.cast(tf.reduce_sum(tensor * tensor), tf.float64)  # XLA sums it as a tree.
        return tf.cond(
            (total > 1e-20) & (total < math.inf),  # Then the squares that underflow do not matter.
            lambda: tf.sqrt(total),
            # The barrier keeps XLA from computing both branches.
            lambda: private.optimization_barrier(exact(tensor)),
        )

    def global_norm(self, tensors: Sequence[Tensor], order: float) -> Tensor:
        """Eagerly, small tensors of any shapes share a call, and XLA copies no large one."""
        if not tf.executing_eagerly():
            return super().global_norm(tensors, order)
        small, norms = defaultdict(list), []
        for tensor in map(tf.convert_to_tensor, tensors):
            if private.element_count(tensor) > _SMALL_VALUES:
                measure = _measure(self, order, tensor.dtype, tensor.shape)
                norms.append(call_unchecked(measure, [tensor]))
            else:
                small[tensor.dtype].append(tensor)
        for dtype, alike in small.items():
            alike += [tf.zeros([1], dtype)] * (-len(alike) % _NORMS_AT_ONCE)
            for start in range(0, len(alike), _NORMS_AT_ONCE):
                batch = alike[start : start + _NORMS_AT_ONCE]
                norms.append(call_unchecked(_measure(self, order, dtype, None), batch))
        return norms[0] if len(norms) == 1 else self.global_norm(norms, order)


@cache
def _sums_of_one(backend: Backend, code: Code, xla: bool, *specs: Any) -> Any:
    def measure(numbers: Tensor, *inputs: Tensor) -> Tensor:
        return sums_of_one(backend, code, tf.unstack(numbers), inputs)

    return _traced(measure, specs, jit_compile=xla)


@cache
def _measure(backend: Backend, order: float, dtype: Any, shape: Any) -> Any:
    """The joint norm of one tensor of `shape`, or of a batch of any shapes."""
    specs = [tf.TensorSpec(shape, dtype)] * (_NORMS_AT_ONCE if shape is None else 1)
    return _traced(
        lambda *each: backend.global_norm(each, order), specs, jit_compile=len(specs) == 1
    )


def release_freed_memory() -> None:
    """glibc keeps what has been freed for the thread that used it, and TensorFlow has many."""
    if _malloc_trim:
        _malloc_trim(0)


def _traced(function: Callable[..., Any], inputs: Sequence[Tensor], **options: Any) -> Any:
    release_freed_memory()  # That of the last compilation, before this one adds to it.
    return tf.function(function, autograph=False, **options).get_concrete_function(*inputs)
