"""Trace a matrix rule, and check the shape of each value that it computes.

The rule sees one part of one weight. When its code runs, every tensor has two more axes in front,
for the weights of a batch and for their parts. So axes are recorded from the end.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tlx_optim.common import arguments
from tlx_optim.common.aliases import Shape
from tlx_optim.ir.code import AxesOptions
from tlx_optim.ir.trace import PRODUCT_DTYPES, Trace, Tracer, Value
from tlx_optim.layers.layout import filled_in

#: The operations whose result stays in the dtype that their operands were cast to.
_KEEP_DTYPE = ("matmul", "add_identity", "transpose")


class ShapedTracer(Tracer):
    has_shapes = True

    def __init__(self, dtype: str, weight_shape: Shape) -> None:
        super().__init__(dtype)
        self._weight_shape = weight_shape
        #: The shape of each entry that is a tensor.
        self._shapes: dict[int, Shape] = {}
        self._inputs: dict[int, Shape] = {}
        #: The dtype of each entry that is not in the compute dtype.
        self._dtypes: dict[int, str] = {}

    def shaped(self, feature: str) -> "ShapedTracer":
        return self

    def shape(self, x: Any) -> Shape:
        if not self._is_tensor(x):
            raise TypeError("a number has no axes: this operation takes a tensor")
        return self._shapes[x._entry]

    def input(self, position: int, shape: Shape | None = None) -> Value:
        self._inputs[position] = self._weight_shape if shape is None else shape
        return self._with_shape(super().input(position), self._inputs[position])

    def apply(self, op: str, *operands: Any) -> Value:
        shapes = [self.shape(x) for x in operands if self._is_tensor(x)]
        if not shapes:
            return super().apply(op, *operands)
        shape = _broadcast(*shapes)
        aligned = [
            self._with_rank(self.cast(x, None), len(shape)) if self._is_tensor(x) else x
            for x in operands
        ]
        return self._with_shape(super().apply(op, *aligned), shape)

    def norm(self, x: Value, of_each_part: bool) -> Value:
        rank = len(self.shape(x))
        first = -rank if of_each_part else -rank - 1
        axes = tuple(range(first, 0))
        return self._on_axes("norm_over", axes, (1,) * rank, x) if axes else abs(x)

    def mean(self, x: Value, axis: int | tuple[int, ...] | None) -> Value:
        shape = self.shape(x)
        rank = len(shape)
        given = range(rank) if axis is None else axis if isinstance(axis, tuple) else (axis,)
        if not all(isinstance(each, int) and -rank <= each < rank for each in given):
            raise ValueError(f"ops.mean got the axis {axis!r} for a tensor of the shape {shape}")
        axes = tuple(sorted({each % rank - rank for each in given}))
        kept = tuple(1 if place - rank in axes else size for place, size in enumerate(shape))
        return self._on_axes("mean", axes, kept, x) if axes else x

    def transpose(self, x: Value) -> Value:
        *batch, rows, columns = self._matrix_shape(x, ".T")
        return self._on_axes("transpose", (), (*batch, columns, rows), x)

    def matmul(
        self,
        a: Value,
        b: Value,
        add: Value | None = None,
        alpha: float = 1.0,
        beta: float = 1.0,
        is_symmetric: bool = False,
    ) -> Value:
        left, right = self._matrix_shape(a, "@"), self._matrix_shape(b, "@")
        if left[-1] != right[-2]:
            raise ValueError(f"a rule cannot multiply matrices of the shapes {left} and {right}")
        shape = (*_broadcast(left[:-2], right[:-2]), left[-2], right[-1])
        if is_symmetric:
            _require_square(shape, "symmetric=True")
        operands = [self._with_rank(x, len(shape)) for x in (a, b)]
        if add is not None:
            if self.shape(add) != shape:
                raise ValueError(
                    f"ops.matmul cannot add the shape {self.shape(add)} to a product of {shape}"
                )
            operands.append(add)
        factors = {"alpha": arguments.real("alpha", alpha), "beta": arguments.real("beta", beta)}
        return self._on_axes("matmul", (), shape, *operands, **factors, is_symmetric=is_symmetric)

    def add_identity(self, x: Value, factor: float) -> Value:
        shape = self._matrix_shape(x, "ops.add_identity")
        _require_square(shape, "ops.add_identity")
        return self._on_axes("add_identity", (), shape, x, beta=arguments.real("factor", factor))

    def cast(self, x: Value, dtype: str | None) -> Value:
        shape = self.shape(x)
        dtype = None if dtype is None else arguments.choice("dtype", dtype, PRODUCT_DTYPES)
        if dtype == self._dtypes.get(x._entry):
            return x
        return self._recorded("cast", (), shape, [x], AxesOptions(dtype=dtype))

    def reshape(self, x: Value, sizes: Shape) -> Value:
        old = self.shape(x)
        shape = filled_in(sizes, math.prod(old))
        if math.prod(shape) != math.prod(old) or min(shape, default=0) < 0:
            raise ValueError(f"a rule cannot reshape a tensor of the shape {old} to {sizes}")
        return x if shape == old else self._on_axes("reshape", shape, shape, x)

    def rows(self, x: Value, start: int, stop: int) -> Value:
        """A slice along the first axis."""
        return self._on_axes("rows", (start, stop), (stop - start, *self.shape(x)[1:]), x)

    def join(self, parts: Sequence[Value]) -> Value:
        """Tensors one after another along the first axis."""
        shapes = list(map(self.shape, parts))
        rows = sum(shape[0] for shape in shapes)
        return self._on_axes("join", (), (rows, *shapes[0][1:]), *parts)

    def finish(self, results: Mapping[int, Any]) -> Trace:
        results = {at: self.cast(x, None) if self._is_tensor(x) else x for at, x in results.items()}
        for position, result in results.items():
            if self._is_tensor(result) and self.shape(result) != self._inputs[position]:
                what = f"slot {position - 2}" if position else "the weight"
                raise ValueError(
                    f"a rule's update() gave {what} the shape {self.shape(result)}, where it has "
                    f"{self._inputs[position]}"
                )
        return super().finish(results)

    def _is_tensor(self, x: Any) -> bool:
        return type(x) is Value and x._entry in self._shapes

    def _matrix_shape(self, x: Value, feature: str) -> Shape:
        shape = self.shape(x)
        if len(shape) < 2:
            raise ValueError(
                f"{feature} needs two axes or more, and got the shape {shape}. Look at self.shape, "
                "or give vectors another rule in rule_for_others()."
            )
        return shape

    def _with_rank(self, x: Value, rank: int) -> Value:
        return self.reshape(x, (1,) * (rank - len(self.shape(x))) + self.shape(x))

    def _on_axes(
        self, op: str, axes: Shape, shape: Shape, *operands: Value, **options: Any
    ) -> Value:
        dtypes = {self._dtypes.get(x._entry) for x in operands}
        dtype = dtypes.pop() if op in _KEEP_DTYPE and len(dtypes) == 1 else None
        alike = [self.cast(x, dtype) for x in operands]
        return self._recorded(op, axes, shape, alike, AxesOptions(dtype=dtype, **options))

    def _recorded(
        self, op: str, axes: Shape, shape: Shape, operands: Sequence[Value], options: AxesOptions
    ) -> Value:
        options = options._replace(is_like_weight=shape == self._weight_shape)
        result = Value(self, (op, axes, options, *(x._entry for x in operands)))
        if options.dtype is not None:
            self._dtypes[result._entry] = options.dtype
        return self._with_shape(result, shape)

    def _with_shape(self, x: Value, shape: Shape) -> Value:
        self._shapes[x._entry] = shape
        return x


def _require_square(shape: Shape, feature: str) -> None:
    if shape[-1] != shape[-2]:
        raise ValueError(f"{feature} needs a square matrix, and got the shape {shape}")


def _broadcast(*shapes: Shape) -> Shape:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        listed = " and ".join(map(str, shapes))
        raise ValueError(f"a rule cannot combine tensors of the shapes {listed}") from None
