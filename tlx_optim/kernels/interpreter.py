"""The "ops" path: run a program in a framework's ordinary operations, a tensor at a time."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tlx_optim.kernels.base import Job, ProgramKernel
from tlx_optim.kernels.code import GRADIENT, WEIGHT, Code, Node, compute_dtype
from tlx_optim.kernels.trace import ARITHMETIC, COMPARISONS

if TYPE_CHECKING:
    from tlx_optim.backends.base import Backend

_OPERATORS = ARITHMETIC | COMPARISONS


@dataclass(frozen=True)
class Rows:
    """A sparse gradient: `values[i]` belongs to row `indices[i]`, and no row comes twice."""

    indices: Any
    values: Any


def operation(math: Any, op: str) -> Callable[..., Any]:
    """The function for an arithmetic node, where `math` has NumPy's names."""
    return _OPERATORS.get(op) or getattr(math, op)


def shared_values(
    backend: Backend, code: Code, scalars: Sequence[Any], global_norm: Any, like: Any
) -> dict[int, Any]:
    """The nodes that read no tensor, computed once for all weights that are like `like`."""
    values: dict[int, Any] = {}
    dtype = backend.dtype(like)
    for index, node in enumerate(code.nodes):
        if node.op == "scalar":
            values[index] = backend.scalar(scalars[node.position], compute_dtype(dtype), like)
        elif node.op in ("wide_scalar", "global_norm"):
            number = global_norm if node.op == "global_norm" else scalars[node.position]
            values[index] = backend.scalar(number, backend.widest_dtype(like), like)
        elif node.args and all(arg in values for arg in node.args):
            values[index] = compute(backend, node, [values[arg] for arg in node.args], dtype)
    return values


def compute(backend: Backend, node: Node, args: Sequence[Any], dtype: str) -> Any:
    """The value of a node that is no leaf, for a weight of `dtype`."""
    if node.op == "norm":
        return backend.norm(args[0])
    if node.op == "narrow":
        return backend.cast(args[0], compute_dtype(dtype))
    if node.op == "round":
        return backend.round_to(args[0], dtype)
    if node.op == "copy":
        return backend.copy(args[0])
    if node.op == "scale":
        factor, tensor = args
        return backend.math.where(factor == 0, factor, factor * tensor)
    return operation(backend.math, node.op)(*args)


def evaluate(
    backend: Backend, code: Code, shared: Mapping[int, Any], inputs: Sequence[Any]
) -> dict[int, Any]:
    """The new value of each input that `code` replaces, in the compute dtype. Writes nothing."""
    dtype = backend.dtype(inputs[WEIGHT])
    values = dict(shared)
    for index, node in enumerate(code.nodes):
        if node.op == "input":
            values[index] = backend.cast(backend.read(inputs[node.position]), compute_dtype(dtype))
        elif index not in shared:
            values[index] = compute(backend, node, [values[arg] for arg in node.args], dtype)
            for arg in node.args:
                if code.last_use[arg] == index:
                    values.pop(arg, None)
    return {position: values[index] for position, index in code.outputs}


def update_one(
    backend: Backend, code: Code, shared: Mapping[int, Any], inputs: Sequence[Any], gate: Any = None
) -> Any:
    """Run `code` on one weight, its gradient and its slots, and return the new gradient.

    With a `Rows` gradient only those rows are read and written. `gate` is a boolean tensor: where
    it is false, the old values are written back.
    """
    targets, grad = inputs, inputs[GRADIENT]
    rows = grad.indices if isinstance(grad, Rows) else None
    if rows is not None:
        inputs = [grad.values if x is grad else backend.take_rows(x, rows) for x in targets]
    results = evaluate(backend, code, shared, inputs)
    new_grad = results.pop(GRADIENT, grad)
    for position, value in results.items():
        value = backend.cast(value, backend.dtype(targets[position]))
        if gate is not None:
            value = backend.math.where(gate, value, backend.read(inputs[position]))
        if rows is None:
            backend.assign(targets[position], value)
        else:
            backend.put_rows(targets[position], rows, value)
    return new_grad


def execute(
    backend: Backend,
    code: Code,
    columns: Sequence[Sequence[Any]],
    scalars: Sequence[Any],
    global_norm: Any,
) -> list[Any]:
    """`update_one` over weights of one dtype and device; `columns` has a list for each input."""
    shared = shared_values(backend, code, scalars, global_norm, columns[WEIGHT][0])
    return [update_one(backend, code, shared, inputs) for inputs in zip(*columns)]


class OpsKernel(ProgramKernel):
    def __init__(self, backend: Backend, job: Job, *, simplify: bool = True) -> None:
        super().__init__(job, simplify=simplify)
        self._backend = backend

    def run(self, grads: Sequence[Any], scalars: Sequence[Any], global_norm: Any) -> None:
        backend, job = self._backend, self.job
        columns = [job.weights, grads, *job.slots]
        if job.case.irregularity is None:
            backend.execute(self.code, columns, scalars, global_norm)
        else:
            execute(backend, self.code, columns, scalars, global_norm)
