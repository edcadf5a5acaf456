"""Run a program over many tensors at once, in torch's foreach operations."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import repeat
from typing import Any

import torch

from tlx_optim.backends.torch import private, small_slots
from tlx_optim.common.aliases import Columns, Scalars, Tensor
from tlx_optim.interface.backend import NORM_VALUES, Backend
from tlx_optim.ir.blocks import BLOCK, DECODES, ENCODES, block_count
from tlx_optim.ir.code import GRADIENT, WEIGHT, Code, compute_dtype
from tlx_optim.ir.in_place import Instruction, read_as_stored, schedule
from tlx_optim.ir.rounding import NOISE_RANGE
from tlx_optim.kernels import pieces
from tlx_optim.kernels.base import Case
from tlx_optim.kernels.interpreter import OpsKernel, compute, leaf_value

_WITH_FOREACH = ("add", "sub", "mul", "div", "pow", "neg", "sqrt", "abs", "maximum", "minimum")
#: The operations that also take one tensor with no axes, in one launch for the whole list.
_WITH_TENSOR = ("add", "mul", "div")
_OF_SMALL_SLOTS = {*DECODES, *ENCODES, "place", "noise", "round_with_noise"}
#: Here `_foreach_norm` widens each value as it reads it. Elsewhere it copies the whole tensor.
_FUSED_NORMS = ("cuda",)
_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)


class ForeachKernel(OpsKernel):
    by_bits = True

    def __init__(self, backend: Backend, case: Case, *, native: bool = False) -> None:
        super().__init__(backend, case)
        self.description, self._native = "torch._foreach operations", native

    def may_fail(self, first_run: bool) -> bool:
        return first_run or not self._native

    def execute(self, columns: Columns, scalars: Scalars) -> None:
        self.backend.kernels.execute(self.code, columns, scalars)


def norms(backend: Backend, tensors: Sequence[Tensor], order: float) -> list[Tensor]:
    """`backend.norm` of each tensor, in one call for all that are alike."""
    alike = defaultdict(list)
    for place, x in enumerate(tensors):
        is_plain = type(x) in _PLAIN_TYPES
        alike[x.dtype, x.device, is_plain, is_plain and x.is_contiguous()].append(place)
    found: dict[int, Tensor] = {}
    for (dtype, device, is_plain, is_contiguous), places in alike.items():
        like = tensors[places[0]]
        wide = getattr(torch, backend.widest_dtype(like))
        if not is_plain or dtype == wide:  # With no wider dtype, its squares could overflow.
            continue
        sizes = [tensors[place].numel() for place in places]
        if 0 in sizes:
            zero = like.new_zeros((), dtype=wide)
            found.update((place, zero) for place, size in zip(places, sizes) if not size)
        limit = max(sizes) if is_contiguous and device.type in _FUSED_NORMS else NORM_VALUES
        places = [place for place, size in zip(places, sizes) if 0 < size <= limit]
        if places:
            chosen = [tensors[place] for place in places]
            found.update(zip(places, private.foreach_norm(chosen, order, dtype=wide)))
    norm = backend.norm
    return [found[i] if i in found else norm(x, order) for i, x in enumerate(tensors)]


def execute(
    backend: Backend,
    code: Code,
    columns: Columns,
    scalars: Scalars,
    sizes: Sequence[int] | None = None,
    whole_norms: pieces.WholeNorms = pieces.not_sharded,
    reads_version_2: bool = True,
) -> list[Tensor]:
    """`pieces.execute`, with foreach operations."""

    def runner_for(code: Code, scalars: Scalars) -> pieces.Runner:
        numbers = ScalarNodes(backend, code, scalars, columns[WEIGHT][0], reads_version_2)
        return lambda batch: Batch(numbers, list(map(list, batch)), whole_norms).run()

    sizes = sizes or list(map(torch.Tensor.numel, columns[WEIGHT]))
    return pieces.execute(backend, runner_for, code, columns, scalars, sizes, whole_norms)


def _call(op: str, in_place: bool, first: Any, *others: object, **options: float) -> list[Tensor]:
    if not in_place:
        return list(private.foreach(op)(first, *others, **options))
    private.foreach(f"{op}_")(first, *others, **options)
    return first


def _copy(targets: list[Tensor], values: list[Tensor]) -> None:
    """For one tensor a plain copy is quicker, and takes values with gaps as well."""
    if len(targets) == 1:
        targets[0].copy_(values[0])
    else:
        private.foreach_copy_(targets, values)


@lru_cache(maxsize=256)
def runs_on_lists(code: Code) -> bool:
    """Whether each operation on tensors has a foreach form that takes one launch for all."""
    return not code.norms and all(
        _has_foreach(code, each, spreads=False)
        for each in schedule(code)
        if each.args and code.nodes[each.result].elementwise
    )


def _has_foreach(code: Code, instruction: Instruction, *, spreads: bool) -> bool:
    """Whether it has a foreach form. `spreads` says that an operand differs for each tensor."""
    op, (first, *others) = instruction.op, (code.nodes[index] for index in instruction.args)
    if op != code.nodes[instruction.result].op:
        return True
    takes_tensor = op in _WITH_TENSOR and not spreads
    has_operands = all(x.elementwise or x.op == "scalar" or takes_tensor for x in others)
    return op in _WITH_FOREACH and first.elementwise and has_operands


@dataclass
class ScalarNodes:
    """The nodes that read no tensor. Each takes a launch, so is made only if it is asked for."""

    backend: Backend
    code: Code
    scalars: Scalars
    like: Tensor
    #: Whether an 8-bit slot may hold the codes of format version 2, which take 8 more passes.
    reads_version_2: bool = True
    _made: dict[int, Tensor] = field(default_factory=dict)

    def __getitem__(self, index: int) -> Tensor:
        if index not in self._made:
            backend, node = self.backend, self.code.nodes[index]
            if node.args:
                value = compute(
                    backend, node, [self[x] for x in node.args], backend.dtype(self.like)
                )
            else:
                value = leaf_value(backend, node, self.scalars, self.like)
            self._made[index] = value
        return self._made[index]

    def on_host(self, index: int | None) -> float:
        return 1.0 if index is None else self.scalars[self.code.nodes[index].position]


class Batch:
    """Runs code on several weights at once.

    The value of an elementwise node is a list with a tensor for each weight. A norm's is a vector.
    """

    def __init__(
        self,
        numbers: ScalarNodes,
        columns: list[list[Tensor]],
        whole_norms: pieces.WholeNorms = pieces.not_sharded,
    ) -> None:
        self._numbers, self._columns, self._whole_norms = numbers, columns, whole_norms
        self._backend, self._code = numbers.backend, numbers.code
        self._dtype = self._backend.dtype(numbers.like)
        self._wide = getattr(torch, compute_dtype(self._dtype))
        self._as_stored = read_as_stored(self._code)
        self._values: dict[int, Tensor] = {}

    def run(self) -> list[Tensor]:
        for instruction in schedule(self._code):
            reads_tensors = any(index in self._values for index in instruction.args)
            if reads_tensors or instruction.op == "input":
                self._values[instruction.result] = self._compute(instruction)
            for index in instruction.frees:
                self._values.pop(index, None)
        results = {position: self._values[index] for position, index in self._code.outputs}
        grads = results.pop(GRADIENT, self._columns[GRADIENT])
        for position, tensors in results.items():
            if tensors is not self._columns[position]:
                _copy(self._columns[position], tensors)
        return grads

    def _value(self, index: int) -> Any:
        return self._values[index] if index in self._values else self._numbers[index]

    def _compute(self, instruction: Instruction) -> Any:
        node = self._code.nodes[instruction.result]
        if node.op == "input":
            column = self._columns[node.position]
            return column if instruction.result in self._as_stored else self._widened(column)
        if instruction.op in _OF_SMALL_SLOTS:
            return self._of_small_slots(instruction)
        if instruction.op == "mul" and instruction.args[0] in self._as_stored:
            tensors, factors = instruction.args
            if any(x.dtype != self._wide for x in self._values[tensors]):
                pairs = zip(self._values[tensors], self._each(self._value(factors)))
                # A factor with no axes would take the tensor's dtype.
                return [x * factor.view([1] * x.dim()) for x, factor in pairs]
        if node.op == "norm":
            return self._norms(self._values[node.args[0]])
        spreads = any(isinstance(self._values.get(x), torch.Tensor) for x in instruction.args)
        if node.elementwise and _has_foreach(self._code, instruction, spreads=spreads):
            return self._foreach(instruction)
        args = list(map(self._value, node.args))
        if not node.elementwise:
            return compute(self._backend, node, args, self._dtype)
        rows = zip(*map(self._each, args))
        return [compute(self._backend, node, row, self._dtype) for row in rows]

    def _widened(self, column: list[Tensor]) -> list[Tensor]:
        """`column` in the compute dtype, except that 8-bit codes stay as they are."""
        if not column[0].is_floating_point() or all(x.dtype == self._wide for x in column):
            return column
        return [x.to(self._wide) for x in column]

    def _of_small_slots(self, instruction: Instruction) -> list[Tensor]:
        op, args, numbers = instruction.op, instruction.args, self._numbers
        tensors = self._values[args[0]]
        if op == "place":  # "noise" works the places out, and needs only the shapes.
            return tensors
        if op == "noise":
            return [self._noise(x, int(numbers.on_host(args[1]))) for x in tensors]
        if op in ENCODES:
            return [self._encoded(x, int(numbers.on_host(args[1])), ENCODES[op]) for x in tensors]
        pairs = zip(tensors, self._values[args[1]])
        if op == "round_with_noise":
            return [small_slots.rounded(*pair) for pair in pairs]
        options = numbers.on_host(instruction.factor), numbers.reads_version_2
        return [small_slots.decoded(self._backend, *pair, *options) for pair in pairs]

    def _places(self, size: int) -> Tensor:
        """For each block of a tensor of this size, how many values of its weight come before it."""
        device, end = self._numbers.like.device, block_count(size) * BLOCK
        return torch.arange(0, end, BLOCK, dtype=torch.int32, device=device).unsqueeze(1)

    def _encoded(self, values: Tensor, offset: int, dtype: str) -> tuple[Tensor, Tensor]:
        places = self._places(values.numel())
        return small_slots.encoded(self._backend, values, places, offset, dtype)

    def _noise(self, like: Tensor, offset: int) -> Tensor:
        size = like.numel()
        if self._dtype == "float16":  # It is rounded in floats, which need the noise of each value.
            each = small_slots.noise(self._places(size), offset)
            return each[:size].view(like.shape).float()
        return small_slots.noise(self._places(min(size, NOISE_RANGE)), offset)

    def _norms(self, tensors: list[Tensor]) -> Any:
        return self._whole_norms(torch.stack(norms(self._backend, tensors, 2)))

    def _each(self, value: Any) -> Any:
        """A node's value, as one tensor for each weight."""
        if isinstance(value, list):
            return value
        return value.unbind() if value.dim() else repeat(value, len(self._columns[WEIGHT]))

    def _foreach(self, instruction: Instruction) -> list[Tensor]:
        nodes, number = self._code.nodes, self._numbers.on_host
        first, *others = [
            number(x) if nodes[x].op == "scalar" else self._value(x) for x in instruction.args
        ]
        op, in_place = instruction.op, instruction.in_place
        factor = instruction.sign * number(instruction.factor)
        if op == "blend":
            kept = number(instruction.base_factor)
            if factor == 1 - kept:
                return _call("lerp", in_place, first, *others, factor)
            op, first, in_place = "add_scaled", _call("mul", in_place, first, kept), True
        if op == "add_scaled":
            return _call("add", in_place, first, *others, alpha=factor)
        if op in ("addcmul", "addcdiv"):
            return _call(op, in_place, first, *others, value=factor)
        if op == "add" and isinstance(others[0], torch.Tensor):  # Else it is read as a number.
            return _call(op, in_place, first, *others, alpha=1.0)
        return _call(op, in_place, first, *others)
