"""Write the optimizer's operations down as a function that `mindspore.jit` can read.

That compiler parses source and runs none of it. So the step runs on symbols, each operation on
them adds a line, and the compiler gets the lines.
"""

from __future__ import annotations

import functools
import itertools
import linecache
import os
import re
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import mindspore
import numpy as np
from mindspore import ops

from tlx_optim.backends.float_bits import reinterpreted
from tlx_optim.backends.mindspore.replicas import MindSporeReplicas
from tlx_optim.common.aliases import Gradient, Grads, Number, Tensor, Weight, Weights
from tlx_optim.interface.backend import Backend, GraphBackend
from tlx_optim.interface.matrices import Matrices

_serial_numbers = itertools.count()
_VALUE = re.compile(r"\bv\d+\b")


def _operator(primitive: str, dtype: str | None = None) -> Any:
    def method(self: Symbol, *other: Any) -> Symbol:
        return self.writer.elementwise(primitive, self, *map(self.alike, other), dtype=dtype)

    return method


def _reflected(primitive: str) -> Any:
    return lambda self, other: self.writer.elementwise(primitive, self.alike(other), self)


@dataclass(frozen=True, eq=False)
class Symbol:
    """A tensor of the function being written."""

    writer: Writer
    name: str
    dtype: str
    shape: tuple[Any, ...]

    __add__, __radd__ = _operator("Add"), _reflected("Add")
    __sub__, __rsub__ = _operator("Sub"), _reflected("Sub")
    __mul__, __rmul__ = _operator("Mul"), _reflected("Mul")
    __truediv__, __rtruediv__ = _operator("RealDiv"), _reflected("RealDiv")
    __pow__, __rpow__ = _operator("Pow"), _reflected("Pow")
    __floordiv__, __mod__ = _operator("FloorDiv"), _operator("FloorMod")
    __neg__, __abs__ = _operator("Neg"), _operator("Abs")
    __lt__, __le__ = _operator("Less", "bool"), _operator("LessEqual", "bool")
    __gt__, __ge__ = _operator("Greater", "bool"), _operator("GreaterEqual", "bool")
    __eq__, __ne__ = _operator("Equal", "bool"), _operator("NotEqual", "bool")

    def alike(self, value: Any) -> Symbol:
        """A number or a tensor, in this dtype. The compiler would round a number to float32."""
        return self.writer.scalar(value, self.dtype, None)

    def __getitem__(self, index: int) -> Symbol:
        return self.writer.emit(f"{self.name}[{index}]", self.dtype, self.shape[1:])

    def __bool__(self) -> bool:
        raise TypeError("a tensor has no value while mindspore.jit compiles")


@dataclass(frozen=True)
class Argument:
    """Stands for the function's one argument: a loss function, or a sequence."""

    name = "argument"


class _Matrices(Matrices):
    def matmul(self, a: Symbol, b: Symbol) -> Symbol:
        shape = (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
        return self._emit("BatchMatMul", a, b.name, shape)

    def transpose(self, tensor: Symbol, axes: Sequence[int]) -> Symbol:
        return self._emit("Transpose", tensor, tuple(axes), [tensor.shape[axis] for axis in axes])

    def reshape(self, tensor: Symbol, shape: Sequence[int]) -> Symbol:
        return self._emit("Reshape", tensor, tuple(shape), shape)

    def mean(self, tensor: Symbol, axes: Sequence[int]) -> Symbol:
        sizes = [size for axis, size in enumerate(tensor.shape) if axis not in axes]
        kept = [1 if axis in axes else size for axis, size in enumerate(tensor.shape)]
        return self.reshape(self._emit("ReduceMean", tensor, tuple(axes), sizes), kept)

    def slice(self, tensor: Symbol, axis: int, start: int, stop: int) -> Symbol:
        shape = (*tensor.shape[:axis], stop - start, *tensor.shape[axis + 1 :])
        source = f"{tensor.name}[{':, ' * axis}{start}:{stop}]"
        return self.backend.emit(source, tensor.dtype, shape)

    def concat(self, tensors: Sequence[Symbol], axis: int) -> Symbol:
        writer, shape = self.backend, list(tensors[0].shape)
        shape[axis] = sum(each.shape[axis] for each in tensors)
        return writer.emit(f"ops.cat({writer.listed(tensors)}, {axis})", tensors[0].dtype, shape)

    def reinterpret(self, tensor: Symbol, dtype: str) -> Symbol:
        writer = self.backend

        def take(vector: Symbol, places: Symbol) -> Symbol:
            call = writer.call("Gather", vector.name, places.name, "0")
            return writer.emit(call, vector.dtype, places.shape)

        log = functools.partial(writer.elementwise, "Log")
        return reinterpreted(writer, tensor, dtype, log, take)

    def row_maxima(self, matrix: Symbol) -> Symbol:
        return self._emit("ReduceMax", matrix, 1, matrix.shape[:1])

    def resize(self, vector: Symbol, length: int) -> Symbol:
        writer, missing = self.backend, length - vector.shape[0]
        if missing <= 0:
            return self.slice(vector, 0, 0, length)
        return self.concat([vector, writer.from_numpy(np.zeros(missing, vector.dtype))], 0)

    def _emit(self, primitive: str, x: Symbol, argument: Any, shape: Sequence[int]) -> Symbol:
        writer = self.backend
        return writer.emit(writer.call(primitive, x.name, str(argument)), x.dtype, shape)


class Writer(MindSporeReplicas, GraphBackend):
    """A backend that writes lines of source. Its tensors are `Symbol`s, or real parameters."""

    name = "mindspore"

    def __init__(self, eager: Backend) -> None:
        super().__init__(eager)
        self.matrices = _Matrices(self)
        self.lines: list[str] = []
        self._constants: dict[Any, tuple[str, Any]] = {}
        self.final_checks: list[Callable[[], None]] = []
        where = functools.partial(self.elementwise, "Select")
        self.math = SimpleNamespace(  # type: ignore[misc]
            sqrt=functools.partial(self.elementwise, "Sqrt"),
            floor=functools.partial(self.elementwise, "Floor"),
            cos=functools.partial(self.elementwise, "Cos"),
            abs=abs,
            # MindSpore's maximum and minimum drop a NaN that comes first.
            maximum=lambda a, b: where(a != a, a, self.elementwise("Maximum", a, b)),
            minimum=lambda a, b: where(a != a, a, self.elementwise("Minimum", a, b)),
            where=where,
            sum=lambda x: self.emit(self.call("ReduceSum", x.name), x.dtype, ()),
            max=lambda x: self.emit(self.call("ReduceMax", x.name), x.dtype, ()),
            stack=lambda xs: self.emit(
                self.call("Stack", self.listed(xs)), xs[0].dtype, (len(xs),)
            ),
        )

    def emit(self, expression: str, dtype: str, shape: Sequence[Any]) -> Symbol:
        return Symbol(self, self.statement(expression), dtype, tuple(shape))

    def elementwise(self, primitive: str, *operands: Symbol, dtype: str | None = None) -> Symbol:
        # Operands are scalars, or have one number of axes. A size of 1 is broadcast.
        shapes = [each.shape for each in operands if each.shape]
        shape = [next((size for size in sizes if size != 1), 1) for sizes in zip(*shapes)]
        call = self.call(primitive, *(each.name for each in operands))
        return self.emit(call, dtype or operands[-1].dtype, shape)

    def call(self, primitive: str, *arguments: str) -> str:
        """The source of a call of a primitive, which compiles far faster than an operator."""
        name = self.constant(getattr(ops, primitive)(), primitive)
        return f"{name}({', '.join(arguments)})"

    def function(self, result: Any, *, is_root: bool = False) -> Callable[..., Any]:
        """The lines so far, as a function of one argument that returns `result`.

        The root of a graph takes that argument's items one by one, and must have a file.
        """
        for check in self.final_checks:
            check()
        # The compiler tells functions apart by name and address, and an address can come again.
        name = f"optimizer_{next(_serial_numbers)}"
        body = _without_unused([*self.lines, f"return {self.expression(result)}"])
        names, constants = zip(*self._constants.values()) if self._constants else ((), ())
        lines = [
            *("def bind(\n", *(f"    {each},\n" for each in names), "):\n"),  # Lines must be short.
            f"    def {name}({'*' * is_root}{Argument.name}):\n",
            *(f"        {line}\n" for line in body),
            f"    return {name}\n",
        ]
        filename = f"<tlx_optim {name}>"
        if is_root:
            filename = os.path.join(_folder().name, f"{name}.py")
            Path(filename).write_text("".join(lines))
        linecache.cache[filename] = (0, None, lines, filename)
        namespace: dict[str, Any] = {}
        exec(compile("".join(lines), filename, "exec"), globals(), namespace)
        return namespace["bind"](*constants)

    def names(self, weights: Sequence[Sequence[tuple[Any, int]]]) -> list[Symbol]:
        """The name of each parameter in the argument, found by a path of (sequence type, index).

        A graph tells a name only beside a gradient. These gradients are never computed.
        """
        items = ""
        for path in weights:
            item = Argument.name
            for kind, index in path:
                # For `x[i]` the compiler would reuse what it found in another x of the same shapes.
                op = "list_getitem" if isinstance(kind, mindspore.dtype.List) else "TupleGetItem"
                item = f"{self.constant(ops.Primitive(op), op)}({item}, {index})"
            items += f"{item}, "
        zero = self.scalar(0.0, "float32", None).name
        call = f"mindspore.grad(_identity, None, ({items}), return_ids=True)({zero})"
        named = self.statement(call)
        return [self.emit(f"{named}[{place}][0]", "str", ()) for place in range(len(weights))]

    def statement(self, expression: str) -> str:
        name = f"v{len(self.lines)}"
        self.lines.append(f"{name} = {expression}")
        return name

    def constant(self, value: Any, key: Any = None) -> str:
        entry = f"c{len(self._constants)}", value
        return self._constants.setdefault(id(value) if key is None else key, entry)[0]

    def expression(self, value: Any) -> str:
        if isinstance(value, tuple):
            return f"({''.join(f'{self.expression(item)}, ' for item in value)})"
        if isinstance(value, list):
            return self.listed(value)
        return "None" if value is None else self.read(value).name

    def listed(self, values: Sequence[Tensor]) -> str:
        return f"[{', '.join(map(self.expression, values))}]"

    def is_tensor(self, value: object) -> bool:
        return isinstance(value, Symbol) or super().is_tensor(value)

    def device(self, tensor: Tensor) -> str:
        return mindspore.get_context("device_target").lower()

    def widest_dtype(self, like: Tensor) -> str:
        return self.eager.widest_dtype(like)

    def read(self, tensor: Tensor) -> Symbol:
        if isinstance(tensor, Symbol):
            return tensor
        return Symbol(self, self.constant(tensor), self.dtype(tensor), self.shape(tensor))

    def from_numpy(self, array: np.ndarray, like: Tensor = None) -> Symbol:
        key = array.dtype.name, array.shape, array.tobytes()
        name = self.constant(self.eager.from_numpy(array), key)
        return Symbol(self, name, array.dtype.name, array.shape)

    def cast(self, tensor: Tensor, dtype: str) -> Symbol:
        symbol = self.read(tensor)
        if symbol.dtype == dtype:
            return symbol
        return self.emit(self.call("Cast", symbol.name, f"mindspore.{dtype}"), dtype, symbol.shape)

    def full(self, shape: tuple[int, ...], value: float, dtype: str, like: Weight) -> Tensor:
        return self.eager.full(shape, value, dtype, like)

    def full_like(self, weight: Weight, value: float, dtype: str) -> Tensor:
        return self.eager.full_like(weight, value, dtype)

    def assign(self, target: Tensor, value: Tensor) -> None:
        if self.dtype(target) == "bfloat16" and self.device(target) == "cpu":
            raise TypeError(
                "mindspore.jit cannot write to a bfloat16 weight or slot on the CPU: call "
                "apply_gradients outside the compiled function"
            )
        self.lines.append(self.call("Assign", self.read(target).name, value.name))

    def gradients(
        self, loss: Any, weights: Weights, scale: Number = None, totals: Grads | None = None
    ) -> tuple[Tensor, list[Gradient]]:
        factor = "" if scale is None else f" * ops.cast({scale.name}, loss.dtype)"
        self.lines += [
            "def scaled():",
            f"    loss = {loss.name}()",
            "    _check_loss(loss.shape)",
            f"    return loss{factor}, loss",
        ]
        wanted = self.expression(tuple(weights))
        results = self.statement(f"mindspore.value_and_grad(scaled, None, {wanted}, True)()")
        grads = [
            self.emit(f"{results}[1][{place}]", self.dtype(weight), weight.shape)
            for place, weight in enumerate(weights)
        ]
        return self.emit(f"{results}[0][1]", "float32", ()), self.added_to(totals, grads)

    def _all_reduce(self, grads: list[Gradient], weights: Weights) -> list[Any]:
        mean = mindspore.get_auto_parallel_context("gradients_mean")
        ranks = mindspore.communication.get_group_size()
        totals = [self.elementwise("AllReduce", self.cast(grad, "float32")) for grad in grads]
        return [total / ranks for total in totals] if mean else totals

    def call_hook(self, hook: Any, grads: list[Tensor]) -> list[Symbol]:
        results = self.statement(f"{self.constant(hook.__call__)}({self.listed(grads)})")
        form = "ops.cast({0}[{1}], mindspore.{2.dtype}).reshape({2.name}.shape)"
        return [
            self.emit(form.format(results, place, grad), grad.dtype, grad.shape)
            for place, grad in enumerate(grads)
        ]


@functools.cache
def _folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="tlx_optim_")


def _without_unused(lines: list[str]) -> list[str]:
    """Drop the lines whose value nothing reads. The compiler would warn of each."""
    needed, kept = set(), []
    for line in reversed(lines):
        target = _VALUE.match(line)
        if target is None or target[0] in needed:
            needed.update(_VALUE.findall(line))
            kept.append(line)
    return kept[::-1]


@ops.constexpr
def _check_loss(shape):  # type: ignore[no-untyped-def]
    if any(size not in (1, -1) for size in shape):
        raise ValueError(
            f"the loss must be one number, but has the shape {shape}. Take its mean or its sum."
        )
    return True


def _identity(x: Tensor) -> Any:
    return x
