"""The "generated" path of a framework whose arrays never change, and which compiles functions."""

from collections.abc import Callable, Sequence
from typing import Any

from tlx_optim.common.aliases import Grads, Scalars, Tensor
from tlx_optim.interface.backend import Backend
from tlx_optim.ir.code import Code
from tlx_optim.ir.programs import Batching
from tlx_optim.kernels.base import (
    Case,
    Kernel,
    Operand,
    ProgramKernel,
    cohort_numbers,
    host_table,
    with_device_scalars,
)
from tlx_optim.kernels.choice import Kernels
from tlx_optim.kernels.interpreter import Keep, shared_values, sums_of_one, update_one

#: The cohort and the batching of each weight of one call.
Members = tuple[tuple[int, Batching | None], ...]


class FunctionalKernel(ProgramKernel):
    """A subclass compiles `updates` and `sums`, and calls them with `arguments`."""

    simplify = True

    def bind(self, operands: list[Operand], cohorts: list[slice]) -> None:
        super().bind(operands, cohorts)
        self.members = tuple(zip(cohort_numbers(cohorts).tolist(), (x.batching for x in operands)))

    def arguments(self, code: Code, grads: Grads, scalars: Sequence[Scalars]) -> tuple[Any, ...]:
        """Returns the two results of `host_table`, and a list of arrays for each weight."""
        read = self.backend.read
        slots = [list(map(read, each.tensors[1:])) for each in self.operands]
        return *host_table(code, scalars), list(map(read, self.weights)), list(grads), slots


class FunctionalKernels(Kernels):
    kernel_type: Callable[[Backend, Case], Kernel]

    def generated(self, case: Case) -> Kernel:
        return self.kernel_type(self.backend, case)

    def for_matrix_rule(self, path: str, case: Case) -> Kernel:
        return self.generated(case) if path == "generated" else super().for_matrix_rule(path, case)


def updates(backend: Backend, code: Code, members: Members, keep: Keep) -> Callable[..., Any]:
    """Returns the pure function that gives each weight's new value, followed by its new slots."""

    def update(
        table: Tensor, on_device: dict[int, Tensor], weights: Any, grads: Any, slots: Any
    ) -> Any:
        shared, results = {}, []
        for (cohort, batching), weight, grad, own in zip(members, weights, grads, slots):
            if cohort not in shared:
                scalars = with_device_scalars(table[cohort], on_device)
                shared[cohort] = shared_values(backend, code, scalars, weight)
            inputs = [weight, grad, *own]
            new = update_one(backend, code, shared[cohort], inputs, None, keep, batching)
            results.append([new[0], *new[2:]])
        return results

    return update


def sums(backend: Backend, code: Code, members: Members) -> Callable[..., Tensor]:
    """Returns the pure function that gives a row of a rule's sums for each weight."""

    def rows(
        table: Tensor, on_device: dict[int, Tensor], weights: Any, grads: Any, slots: Any
    ) -> Tensor:
        found = [
            sums_of_one(backend, code, with_device_scalars(table[i], on_device), [w, g, *x])
            for (i, _), w, g, x in zip(members, weights, grads, slots)
        ]
        return backend.math.stack(found)

    return rows
