"""The "ops" path of a matrix rule: weights of one shape are stacked, and updated together."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tlx_optim.common.aliases import Columns, Grads, Scalars, Tensor
from tlx_optim.interface.backend import Backend
from tlx_optim.interface.registry import get_backend
from tlx_optim.ir.code import WEIGHT, Code
from tlx_optim.ir.programs import Batching
from tlx_optim.kernels.base import Case, ProgramKernel, Write
from tlx_optim.kernels.interpreter import evaluate_batch, shared_values

#: Temporaries live for one batch. On a CPU a small batch also stays in the cache.
_CPU_BATCH_VALUES, BATCH_VALUES = 1 << 18, 1 << 25


class Job(NamedTuple):
    """A matrix rule's code, and a batch of weights of one shape to run it on."""

    code: Code
    columns: Columns
    scalars: Scalars
    batching: Batching


class Stack:
    """Runs a matrix rule's code. A subclass may compute on other tensors than the weights."""

    note = ""

    def __init__(self, backend: Backend) -> None:
        self.backend = self.computing = backend

    def fetch(self, tensor: Tensor) -> Tensor:
        return tensor

    def store(self, targets: Sequence[Tensor], values: Sequence[Tensor]) -> None:
        backend = self.backend
        for target, value in zip(targets, values):
            backend.assign(target, backend.cast(value, backend.dtype(target)))

    def execute(self, jobs: Sequence[Job]) -> None:
        for job in jobs:
            self.execute_one(job)

    def execute_one(self, job: Job) -> None:
        code, columns, scalars, batching = job
        backend, dtype = self.computing, self.backend.dtype(columns[WEIGHT][0])
        inputs = [list(map(self.fetch, column)) for column in columns]
        with backend.updating():
            shared = shared_values(backend, code, scalars, inputs[WEIGHT][0])
            results = evaluate_batch(backend, code, shared, inputs, batching, dtype)
        for position, values in results.items():
            self.store(columns[position], values)


class HostStack(Stack):
    """Computes on copies in NumPy, for a backend with no matrix operations."""

    note = ", on copies in host memory"

    def __init__(self, backend: Backend) -> None:
        self.backend, self.computing = backend, get_backend("numpy")

    def fetch(self, tensor: Tensor) -> Tensor:
        return self.backend.to_numpy(tensor)

    def store(self, targets: Sequence[Tensor], values: Sequence[Tensor]) -> None:
        for target, value in zip(targets, values):
            self.backend.write(target, value)

    def execute_one(self, job: Job) -> None:
        super().execute_one(job._replace(scalars=list(map(float, job.scalars))))


@dataclass
class StackedWrite:
    """A `Write` that shows its jobs, so that ranks can share out those of several kernels."""

    stack: Stack
    jobs: list[Job]

    def __call__(self) -> None:
        self.stack.execute(self.jobs)


class StackedKernel(ProgramKernel):
    simplify = True

    def __init__(self, backend: Backend, case: Case, stack: Stack) -> None:
        super().__init__(backend, case)
        self._stack = stack
        self.description = f"{stack.computing.name} operations, stacked by shape{stack.note}"
        if case.sharded:
            self.description += ", on this rank's shards"
            self.description += " and with one owner for each matrix" * self.code.has_products
        self._limit = _CPU_BATCH_VALUES if case.device == "cpu" else BATCH_VALUES

    def prepare(self, grads: Grads, scalars: Sequence[Scalars]) -> Write:
        jobs = []
        for cohort, numbers in zip(self.cohorts, scalars):
            batching: Any = self.operands[cohort.start].batching
            batches = (self.columns(grads, batch) for batch in self._batches(cohort))
            jobs += [Job(self.code, columns, numbers, batching) for columns in batches]
        return StackedWrite(self._stack, jobs)

    def may_fail(self, first_run: bool) -> bool:
        return True

    def _batches(self, cohort: slice) -> Iterator[slice]:
        size = self.operands[cohort.start].size
        count = 1 if self.case.irregularity else max(1, self._limit // size)
        for start in range(cohort.start, cohort.stop, count):
            yield slice(start, min(start + count, cohort.stop))
