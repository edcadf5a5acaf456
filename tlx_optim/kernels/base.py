"""What a step asks of a kernel, whichever of the three paths provides it.

A *cohort* is a run of weights that share a group and a step count, and so the scalars of a step.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import compress
from typing import NamedTuple

import numpy as np

from tlx_optim.common.aliases import Grads, Scalars, Tensor
from tlx_optim.common.scalars import Scalar
from tlx_optim.interface.backend import Backend
from tlx_optim.ir.blocks import TOP_CODES
from tlx_optim.ir.code import Code
from tlx_optim.ir.programs import Batching, Transform, programs_like
from tlx_optim.ir.slots import slots_of
from tlx_optim.ir.update import StepContext, Update

PATHS = ("generated", "native", "ops")

#: Gives the numbers that a kernel reads, from the step count, the learning rate and the context.
Formula = Callable[[int, Scalar, StepContext], Scalars]
#: Changes weights and slots in place.
Write = Callable[[], None]


class Unavailable(Exception):
    """A backend has no kernel on this path for this case. The message says why."""


class Broken(Unavailable):
    """The path has a kernel for this case, but it fails on this machine. Users get a warning."""


class Case(NamedTuple):
    """All that the choice of a kernel depends on."""

    update: Update
    clip: Transform | None
    dtype: str
    grad_dtype: str
    device: str
    #: Why the weights are not each one plain block of memory; None when they are.
    irregularity: str | None
    #: Whether each weight is cut across ranks, so that this one has only a shard of it.
    sharded: bool = False
    #: For a matrix rule or 8-bit slots: whether each weight lies in the order of its axes.
    row_major: bool = False

    @property
    def input_dtypes(self) -> tuple[str, ...]:
        """How the weight, the gradient and each slot are stored."""
        slots = slots_of(self.update, self.dtype).values()
        return self.dtype, self.grad_dtype, *[slot.dtype for slot in slots]

    @property
    def has_blocks(self) -> bool:
        return not TOP_CODES.keys().isdisjoint(self.input_dtypes)


class Operand(NamedTuple):
    """A weight that is not empty, with its slots."""

    tensors: tuple[Tensor, ...]
    size: int
    #: Where each of them starts, if the backend tells. The plan confirms these on every step.
    addresses: list[int]
    batching: Batching | None = None

    @classmethod
    def of(cls, backend: Backend, *tensors: Tensor, regular: bool = True) -> Operand:
        has_addresses = regular and backend.has_address(tensors[0])
        addresses = backend.addresses(tensors) if has_addresses else []
        return cls(tensors, size_of(backend, tensors[0]), addresses)


class Located(list[Tensor]):
    """Gradients whose addresses have been read in this step."""

    addresses: list[int] | None = None


def addresses_of(backend: Backend, tensors: Sequence[Tensor]) -> list[int]:
    known = tensors.addresses if type(tensors) is Located else None
    return backend.addresses(tensors) if known is None else known


class Kernel(ABC):
    """Updates the weights of one case. Their groups may differ in the rule's numbers.

    The constructor raises `Unavailable` if the kernel does not suit the case. Nothing is written
    until the function that `prepare` returns is called.
    """

    description: str
    #: The code that it runs. A kernel that wraps another has that one's.
    code: Code
    change_norms: np.ndarray
    #: Whether it has `joint_norms`.
    takes_norms = False
    #: Whether a scalar may be `Traced`, and `prepare` takes a flag on the device as `skip=`.
    takes_device_numbers = False

    def __init__(self, backend: Backend, case: Case) -> None:
        self.backend, self.case = backend, case

    def bind(self, operands: list[Operand], cohorts: list[slice]) -> None:
        """Take the tensors, and compile. Under a matrix rule, a cohort also shares its batching."""
        self.operands, self.cohorts = operands, cohorts
        self.weights, *self.slots = map(list, zip(*[each.tensors for each in operands]))

    @abstractmethod
    def formula(self, update: Update) -> Formula:
        """Returns the function that gives `prepare` the scalars of a group with this update."""

    @abstractmethod
    def prepare(self, grads: Grads, scalars: Sequence[Scalars]) -> Write:
        """Do all that comes before the first write. `scalars` has a row for each cohort."""

    def may_fail(self, first_run: bool) -> bool:
        """Whether a write may raise part way, so that the step must be able to undo it."""
        return False

    def norms(self, tensors: Sequence[Tensor], order: float) -> np.ndarray | None:
        """Returns each tensor's norm, or None if the kernel has no faster way than the backend."""
        return None

    def joint_norms(
        self, code: Code, grads: Grads, scalars: Sequence[Scalars], order: float, earlier: Scalars
    ) -> list[Tensor]:
        """Returns each norm of `code` over its weights, joined with one of `earlier` or None."""
        raise NotImplementedError

    def sums_by_weight(self, code: Code, grads: Grads, scalars: Sequence[Scalars]) -> Tensor | None:
        """Returns a row of a rule's sums for each weight, or None to have them taken as norms."""
        return None

    def measure_changes(self) -> bool:
        """Before `bind`: ask that each `prepare` set `change_norms`. False if it cannot."""
        return False

    def specialize(self) -> None:
        """Called once the same weights have had several steps, so that more compiling pays."""
        return

    def columns(self, grads: Grads, cohort: slice) -> list[Sequence[Tensor]]:
        """The tensors of one cohort: a list for each input of the program."""
        return [column[cohort] for column in (self.weights, grads, *self.slots)]


class ProgramKernel(Kernel):
    """A kernel that runs the whole update from its traced program."""

    #: Whether terms that a 0 or a 1 switches off are left out, so that new numbers may recompile.
    simplify: bool
    #: Whether its code rounds by bits, as that of generators does, although it is simplified.
    by_bits = False

    def __init__(self, backend: Backend, case: Case) -> None:
        super().__init__(backend, case)
        self._program, self._constants_of = programs_like(
            case.update, case.clip, case.dtype, simplify=self.simplify, by_bits=self.by_bits
        )
        self.code = self._program.code

    def formula(self, update: Update) -> Formula:
        scalars, constants = self._program.formula, self._constants_of(update)
        return lambda t, lr, context: scalars(update.scalars(t, lr, context), constants)


def host_table(code: Code, scalars: Sequence[Scalars]) -> tuple[np.ndarray, dict[int, Tensor]]:
    """Returns the cohorts' scalars as an array, and by position those that may be on a device.

    The latter are the same for every cohort, and the array has zeros in their places.
    """
    on_device = {position: scalars[0][position] for position in code.device_scalars}
    if on_device:
        scalars = [with_device_scalars(row, dict.fromkeys(on_device, 0.0)) for row in scalars]
    return np.array(scalars, np.float64), on_device


def with_device_scalars(row: Iterable[Tensor], on_device: Mapping[int, Tensor]) -> Scalars:
    """Returns one cohort's scalars, from the two results of `host_table`."""
    return [on_device.get(position, value) for position, value in enumerate(row)]


def size_of(backend: Backend, weight: Tensor) -> int:
    """The number of values. An axis of unknown length, as TensorFlow allows, counts as 1."""
    return math.prod(1 if size is None else size for size in backend.shape(weight))


class Selection:
    """Hands some of a kernel's weights, those at `places`, to another kernel."""

    def __init__(
        self, kernel: Kernel, operands: list[Operand], cohorts: list[slice], places: list[int]
    ) -> None:
        self.places = places
        spans = [slice(bisect_left(places, x.start), bisect_left(places, x.stop)) for x in cohorts]
        self._has_weights = [span.start < span.stop for span in spans]
        if places:
            kernel.bind([operands[i] for i in places], list(compress(spans, self._has_weights)))

    def scalars(self, rows: Sequence[Scalars]) -> list[Scalars]:
        """The rows of the cohorts that the other kernel has."""
        return list(compress(rows, self._has_weights))


def keeping_alive(grads: Grads, write: Write) -> Write:
    """Returns `write`, holding on to `grads`. It has only their addresses, which may be freed."""
    kept = partial(write)
    kept.grads = grads  # type: ignore[attr-defined]
    return kept


def require_regular(case: Case) -> None:
    if case.irregularity:
        raise Unavailable(case.irregularity)


def require_blocks_in_memory(case: Case) -> None:
    if case.has_blocks and not case.row_major:
        raise Unavailable("the weight does not lie in memory in the order of its 8-bit blocks")


def cohort_numbers(cohorts: Sequence[slice]) -> np.ndarray:
    """The cohort of each weight."""
    return np.repeat(np.arange(len(cohorts)), [each.stop - each.start for each in cohorts])


def combine_norms(norms: Sequence[float], order: float) -> float:
    """The norm of a whole, from those of its parts."""
    total = sum(norms)
    if order == 1 or math.isnan(total):
        return total
    return math.hypot(*norms) if order == 2 else max(norms, default=0.0)
