"""Run a program over many tensors at once, in torch's foreach operations."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import repeat
from typing import Any

import torch

from tlx_optim.aliases import Columns, Scalars, Weights
from tlx_optim.backends.base import Backend
from tlx_optim.ir.code import GRADIENT, WEIGHT, Code, compute_dtype
from tlx_optim.ir.in_place import Instruction, schedule
from tlx_optim.kernels.base import Case
from tlx_optim.kernels.interpreter import OpsKernel, compute, shared_values

_WITH_FOREACH = ("add", "sub", "mul", "div", "pow", "neg", "sqrt", "abs", "maximum", "minimum")


class ForeachKernel(OpsKernel):
    def __init__(self, backend: Backend, case: Case, *, native: bool = False) -> None:
        super().__init__(backend, case)
        self.description, self._native = "torch._foreach operations", native

    def may_fail(self, first_run: bool) -> bool:
        return first_run or not self._native

    def execute(self, columns: Columns, scalars: Scalars, norm: Any) -> None:
        self.backend.kernels.execute(self.code, columns, scalars, norm)

    def values_at_once(self) -> int:
        sizes = [x.to_local().numel() if self.case.sharded else x.numel() for x in self.weights]
        return min(sum(sizes), max(sizes) + _batch_values(self.weights[0]))


def norms(backend: Backend, tensors: Sequence[Any], order: float) -> list[Any]:
    """`backend.norms.norm` of each tensor."""
    wide = getattr(torch, backend.widest_dtype(tensors[0]))
    plain = (torch.Tensor, torch.nn.Parameter)
    if all(type(each) in plain and each.dtype != wide and each.numel() for each in tensors):
        return list(torch._foreach_norm(list(tensors), order, dtype=wide))
    return [backend.norms.norm(tensor, order) for tensor in tensors]


def execute(
    backend: Backend,
    code: Code,
    columns: Columns,
    scalars: Scalars,
    global_norm: Any,
    wholes: Sequence[Any] | None = None,
    whole_norms: Callable[[Any], Any] = lambda norms: norms,
) -> list[Any]:
    """If the weights are shards of `wholes`, `whole_norms` maps their norms to those of these."""
    like = columns[WEIGHT][0]
    shared = shared_values(backend, code, scalars, global_norm, like)
    grads: list[Any] = []
    for part in _batches(wholes or columns[WEIGHT], _batch_values(like)):
        batch = [list(column[part]) for column in columns]
        grads += _Batch(backend, code, batch, scalars, dict(shared), whole_norms).run()
    return grads


def _batch_values(like: Any) -> int:
    """Temporaries live for one batch of weights. On a CPU a small batch also stays in the cache."""
    return 1 << (18 if like.device.type == "cpu" else 25)


def _batches(weights: Weights, limit: int) -> Iterator[slice]:
    start = values = 0
    for end, weight in enumerate(weights, 1):
        values += weight.numel()
        if values >= limit or end == len(weights):
            yield slice(start, end)
            start, values = end, 0


def _call(op: str, in_place: bool, first: list[Any], *others: Any, **options: float) -> list[Any]:
    if not in_place:
        return list(getattr(torch, f"_foreach_{op}")(first, *others, **options))
    getattr(torch, f"_foreach_{op}_")(first, *others, **options)
    return first


@dataclass
class _Batch:
    _backend: Backend
    _code: Code
    _columns: list[list[Any]]
    _scalars: Scalars
    #: An elementwise node's value is a list of tensors; a norm's is a vector.
    _values: dict[int, Any]
    _whole_norms: Callable[[Any], Any]

    def run(self) -> list[Any]:
        for instruction in schedule(self._code):
            if instruction.result not in self._values:
                self._values[instruction.result] = self._compute(instruction)
            for index in instruction.frees:
                self._values.pop(index, None)
        results = {position: self._values[index] for position, index in self._code.outputs}
        grads = results.pop(GRADIENT, self._columns[GRADIENT])
        for position, tensors in results.items():
            if tensors is not self._columns[position]:
                torch._foreach_copy_(self._columns[position], tensors)
        return grads

    def _compute(self, instruction: Instruction) -> Any:
        node = self._code.nodes[instruction.result]
        dtype = self._backend.dtype(self._columns[WEIGHT][0])
        args = [self._values[index] for index in instruction.args]
        if node.op == "input":
            column, wide = self._columns[node.position], getattr(torch, compute_dtype(dtype))
            same = all(tensor.dtype == wide for tensor in column)
            return column if same else [tensor.to(wide) for tensor in column]
        if node.op == "norm":
            return self._whole_norms(torch.stack(norms(self._backend, args[0], 2)))
        if not node.elementwise:
            return compute(self._backend, node, args, dtype)
        if instruction.op != node.op or (node.op in _WITH_FOREACH and isinstance(args[0], list)):
            return self._foreach(instruction, args)
        return [compute(self._backend, node, row, dtype) for row in zip(*map(self._each, args))]

    def _foreach(self, instruction: Instruction, args: list[Any]) -> list[Any]:
        first, *others = args
        for place, index in enumerate(instruction.args[1:]):
            if self._code.nodes[index].op == "scalar":
                others[place] = self._number(index)
            elif not isinstance(others[place], list):
                others[place] = list(self._each(others[place]))
        op, in_place = instruction.op, instruction.in_place
        factor = instruction.sign * self._number(instruction.factor)
        if op == "blend":
            kept = self._number(instruction.base_factor)
            if factor == 1 - kept:
                return _call("lerp", in_place, first, *others, factor)
            op, first, in_place = "add_scaled", _call("mul", in_place, first, kept), True
        if op == "add_scaled":
            return _call("add", in_place, first, *others, alpha=factor)
        if op in ("addcmul", "addcdiv"):
            return _call(op, in_place, first, *others, value=factor)
        return _call(op, in_place, first, *others)

    def _number(self, index: int | None) -> float:
        return 1.0 if index is None else self._scalars[self._code.nodes[index].position]

    def _each(self, value: Any) -> Any:
        """A value, as one tensor for each weight."""
        if isinstance(value, list):
            return value
        return value.unbind() if value.dim() else repeat(value, len(self._columns[WEIGHT]))
