"""The "ops" path: run a program in a framework's ordinary operations, a tensor at a time."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

from tlx_optim.common.aliases import Columns, Grads, Scalars, Tensor, Weight
from tlx_optim.interface.backend import Backend, Rows
from tlx_optim.ir.blocks import DECODES, ENCODES, PICKS, TOP_CODES, without_coding
from tlx_optim.ir.code import GRADIENT, WEIGHT, Code, Node, compute_dtype
from tlx_optim.ir.operations import ON_AXES, function_of
from tlx_optim.ir.programs import Batching, summed_tensors
from tlx_optim.kernels import pieces
from tlx_optim.kernels.base import Case, ProgramKernel, Write
from tlx_optim.kernels.matrices import batch_shape, batched, on_axes, unbatched
from tlx_optim.kernels.small_slots import decoded, encoded, places, places_of_rows

#: `keep(backend, target, rows, value)` gives the tensor that holds the new value of `target`.
Keep = Callable[[Backend, Tensor, Tensor | None, Tensor], Tensor]


def shared_values(
    backend: Backend, code: Code, scalars: Scalars, like: Weight
) -> dict[int, Tensor]:
    """The values of the nodes that read no tensor, for weights of `like`'s dtype and device."""
    values: dict[int, Tensor] = {}
    dtype = backend.dtype(like)
    for index, node in enumerate(code.nodes):
        if not node.args and node.op != "input":
            values[index] = leaf_value(backend, node, scalars, like)
        elif node.args and all(arg in values for arg in node.args):
            values[index] = compute(backend, node, [values[arg] for arg in node.args], dtype)
    return values


def leaf_value(backend: Backend, node: Node, scalars: Scalars, like: Weight) -> Tensor:
    number = scalars[node.position]
    is_narrow = node.op == "scalar"
    dtype = compute_dtype(backend.dtype(like)) if is_narrow else backend.widest_dtype(like)
    return backend.scalar(number, dtype, like)


def compute(backend: Backend, node: Node, args: Sequence[Tensor], dtype: str) -> Tensor:
    """The value of a node that is no leaf and has no axes, for a weight of `dtype`."""
    if node.op == "norm":
        return backend.norm(args[0])
    if node.op == "narrow":
        return backend.cast(args[0], compute_dtype(dtype))
    if node.op == "round":
        return backend.round_to(args[0], dtype)
    if node.op == "round_bfloat16":
        rounded = backend.round_to(backend.cast(args[0], "float32"), "bfloat16")
        return backend.cast(rounded, compute_dtype(dtype))
    if node.op == "place":
        return places(backend, args[0])
    if node.op in DECODES:
        return decoded(backend, args[0], args[1], DECODES[node.op])
    if node.op in ENCODES:
        return encoded(backend, args[0], args[1], ENCODES[node.op])
    if node.op in PICKS:
        return args[0][PICKS.index(node.op)]
    if node.op == "copy":
        return backend.copy(args[0])
    args = backend.to_broadcast(node.op, args)
    if node.op == "scale":
        factor, tensor = args
        return backend.math.where(factor == 0, factor, factor * tensor)
    return function_of(node.op, backend.math)(*args)


def evaluate(
    backend: Backend,
    code: Code,
    shared: Mapping[int, Tensor],
    inputs: Sequence[Tensor],
    batching: Batching | None = None,
) -> dict[int, Tensor]:
    """The new value of each input that `code` replaces, in the compute dtype. Writes nothing."""
    dtype = backend.dtype(inputs[WEIGHT])
    if batching is not None:
        results = evaluate_batch(backend, code, shared, [[x] for x in inputs], batching, dtype)
        return {position: column[0] for position, column in results.items()}
    value_of = partial(node_value, backend, dtype=dtype)
    return run_nodes(code, shared, lambda place: _input(backend, inputs[place], dtype), value_of)


def evaluate_batch(
    backend: Backend,
    code: Code,
    shared: Mapping[int, Tensor],
    columns: Columns,
    batching: Batching,
    dtype: str,
) -> dict[int, Sequence[Tensor]]:
    """`evaluate` a matrix rule for several weights of `dtype` at once, stacked."""
    # Blocks lie in the order of the stored weight, so they are coded outside the batch.
    code, coded = without_coding(code)

    def read(place: int) -> Tensor:
        tensors = [_input(backend, x, dtype) for x in columns[place]]
        if place in coded:
            slot = coded[place]
            pairs = zip(tensors, map(backend.read, columns[slot.scales]))
            tensors = [decoded(backend, *pair, slot.dtype) for pair in pairs]
        return batched(backend, batching, place, tensors)

    count = len(columns[WEIGHT])
    batch = batch_shape(backend, batching, count)
    stacks = run_nodes(code, shared, read, partial(node_value, backend, dtype=dtype, batch=batch))
    results = {place: unbatched(backend, batching, place, x, count) for place, x in stacks.items()}
    for place, slot in coded.items():
        pairs = [encoded(backend, x, shared[slot.offset], slot.dtype) for x in results[place]]
        results[place], results[slot.scales] = zip(*pairs)
    return results


def _input(backend: Backend, tensor: Tensor, dtype: str) -> Tensor:
    """The value of an input in the compute dtype, except that 8-bit codes stay integers."""
    is_codes = backend.dtype(tensor) in TOP_CODES
    return backend.read(tensor) if is_codes else _widened(backend, tensor, dtype)


def _widened(backend: Backend, tensor: Tensor, dtype: str) -> Tensor:
    return backend.cast(backend.read(tensor), compute_dtype(dtype))


def run_nodes(
    code: Code,
    shared: Mapping[int, Tensor],
    read: Callable[[int], Tensor],
    value_of: Callable[[Node, Sequence[Tensor]], Tensor],
) -> dict[int, Tensor]:
    """The outputs of `code`. Each value is let go once nothing more reads it."""
    values = dict(shared)
    for index, node in enumerate(code.nodes):
        if node.op == "input":
            values[index] = read(node.position)
        elif node.args and index not in shared:
            values[index] = value_of(node, [values[arg] for arg in node.args])
            for arg in node.args:
                if code.last_use[arg] == index:
                    values.pop(arg, None)
    return {position: values[index] for position, index in code.outputs}


def node_value(
    backend: Backend, node: Node, args: Sequence[Tensor], dtype: str, batch: tuple[int, ...] = ()
) -> Tensor:
    """The value of any node that is no leaf. `batch` has the sizes before a matrix rule's axes."""
    if node.op in ON_AXES:
        return on_axes(backend, node, args, batch, compute_dtype(dtype))
    if node.op == "place" and batch:
        return places(backend, args[0], is_batch=True)
    return compute(backend, node, args, dtype)


def sum_of_terms(
    backend: Backend, code: Code, shared: Mapping[int, Tensor], inputs: Sequence[Tensor]
) -> Tensor:
    """Returns one weight's share of a sum, in the widest dtype. `code` is of `summed_tensors`."""
    terms = evaluate(backend, code, shared, inputs)[GRADIENT]
    if backend.is_sharded(terms):  # Only norms are joined across ranks.
        return sum_by_norms(backend, terms)
    return backend.math.sum(backend.cast(terms, backend.widest_dtype(terms)))


def sum_by_norms(backend: Backend, x: Tensor) -> Tensor:
    """Returns the sum of `x`, as the difference of two 1-norms."""
    return backend.global_norm([x + backend.math.abs(x)], 1) - backend.global_norm([x], 1)


def sums_of_one(backend: Backend, code: Code, scalars: Scalars, inputs: Sequence[Tensor]) -> Tensor:
    """Returns a vector of one weight's share of each sum of a `sums_program`."""
    sums = [
        sum_of_terms(backend, part, shared_values(backend, part, scalars, inputs[WEIGHT]), inputs)
        for part in summed_tensors(code)
    ]
    return backend.math.stack(sums)


def in_place(backend: Backend, target: Tensor, rows: Tensor | None, value: Tensor) -> Tensor:
    if rows is None:
        backend.assign(target, value)
    else:
        backend.put_rows(target, rows, value)
    return target


def update_one(
    backend: Backend,
    code: Code,
    shared: Mapping[int, Tensor],
    targets: Sequence[Tensor],
    gate: Tensor = None,
    keep: Keep = in_place,
    batching: Batching | None = None,
) -> list[Tensor]:
    """Run `code` on one weight, its gradient and its slots, and return what they have become.

    With a `Rows` gradient only those rows are read and written. `gate` is a boolean tensor: where
    it is false, the old values are kept.
    """
    inputs, results, grad = targets, list(targets), targets[GRADIENT]
    rows = grad.indices if isinstance(grad, Rows) else None
    if rows is not None:
        inputs = [grad.values if x is grad else backend.take_rows(x, rows) for x in targets]
        for index in (i for i, node in enumerate(code.nodes) if node.op == "place"):
            table = targets[WEIGHT]
            like = _widened(backend, grad.values, backend.dtype(table))
            shared = {**shared, index: places_of_rows(backend, backend.shape(table), rows, like)}
    for position, value in evaluate(backend, code, shared, inputs, batching).items():
        if position != GRADIENT:
            dtype, wide = backend.dtype(targets[position]), backend.dtype(value)
            if gate is not None:  # Before the cast: not every framework selects in half precision.
                value = backend.math.where(gate, value, _widened(backend, inputs[position], wide))
            value = keep(backend, targets[position], rows, backend.cast(value, dtype))
        results[position] = value
    return results


def execute(backend: Backend, code: Code, columns: Columns, scalars: Scalars) -> list[Tensor]:
    """Update weights of one dtype and device in place, and return their new gradients."""

    def runner_for(code: Code, scalars: Scalars) -> pieces.Runner:
        shared = shared_values(backend, code, scalars, columns[WEIGHT][0])
        return lambda batch: [update_one(backend, code, shared, x)[GRADIENT] for x in zip(*batch)]

    return pieces.execute(backend, runner_for, code, columns, scalars)


class OpsKernel(ProgramKernel):
    simplify = True

    def __init__(self, backend: Backend, case: Case) -> None:
        super().__init__(backend, case)
        self.description = f"{backend.name} operations"

    def prepare(self, grads: Grads, scalars: Sequence[Scalars]) -> Write:
        def write() -> None:
            for cohort, numbers in zip(self.cohorts, scalars):
                self.execute(self.columns(grads, cohort), numbers)

        return write

    def execute(self, columns: Columns, scalars: Scalars) -> None:
        execute(self.backend, self.code, columns, scalars)

    def may_fail(self, first_run: bool) -> bool:
        return True
