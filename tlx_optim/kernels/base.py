"""What the optimizer asks of a kernel, and how a backend offers one."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from tlx_optim.kernels.programs import Transform, step_scalars, update_program
from tlx_optim.rule import Rule

PATHS = ("generated", "native", "ops")


class Unavailable(Exception):
    """A backend has no kernel on this path for this case. The message says why."""


@dataclass(frozen=True)
class Case:
    """All that the choice of a kernel depends on."""

    rule: Rule
    dtype: str
    device: str
    #: Why the weights are not each one plain block of memory; None when they are.
    irregularity: str | None


@dataclass(frozen=True)
class Job:
    """Weights of one case, to be updated together. None is empty."""

    case: Case
    clip: Transform | None
    weights: list[Any]
    #: A list of tensors for each slot.
    slots: list[list[Any]]
    grad_dtype: str


class Kernel(ABC):
    """A job, ready to run."""

    @abstractmethod
    def scalars(self, t: int, lr: float) -> list[float]:
        """The numbers of step `t`. Nothing is written until every kernel has given its own."""

    @abstractmethod
    def run(self, grads: Sequence[Any], scalars: Sequence[Any], global_norm: Any) -> None:
        """Update the weights and slots in place. `global_norm` is None unless the clip reads it."""

    @abstractmethod
    def adopt(self, rule: Rule) -> bool:
        """Follow `rule` from now on, if it differs from the job's in its numbers alone."""


class ProgramKernel(Kernel):
    """A kernel that runs the whole update from its traced program."""

    def __init__(self, job: Job, *, simplify: bool) -> None:
        self.job = job
        self._rule = job.case.rule
        self._trace = partial(
            update_program, clip=job.clip, dtype=job.case.dtype, simplify=simplify
        )
        self._program = self._trace(self._rule)
        self.code = self._program.code

    def scalars(self, t: int, lr: float) -> list[float]:
        return self._program.scalars(step_scalars(self._rule, t, lr))

    def adopt(self, rule: Rule) -> bool:
        program = self._trace(rule)
        if program.code != self.code:
            return False
        self._rule, self._program = rule, program
        return True


#: `norm(grads, order)`, the norm of all the gradients of a job, as a float.
HostNorm = Callable[[Sequence[Any], float], float]


@dataclass(frozen=True)
class Offer:
    """A kernel that serves a case."""

    description: str
    bind: Callable[[Job], Kernel]
    #: `bind_norm(weights, grad_dtype)`, where the path has a faster norm than the backend's.
    bind_norm: Callable[[Sequence[Any], str], HostNorm] | None = None


def combine_norms(norms: Sequence[float], order: float) -> float:
    """The norm of a whole, from those of its parts."""
    total = sum(norms)
    if order == 1 or math.isnan(total):
        return total
    return math.hypot(*norms) if order == 2 else max(norms, default=0.0)
