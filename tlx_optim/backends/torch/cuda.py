"""Which kernels serve weights on an accelerator."""

from __future__ import annotations

from collections.abc import Sequence

from tlx_optim.backends.base import Backend
from tlx_optim.kernels.base import Case, Offer, Unavailable


def preference(case: Case) -> Sequence[str]:
    return "native", "ops"


def serves(case: Case) -> bool:
    return case.device.startswith("cuda")


def offer(backend: Backend, case: Case) -> Offer:
    raise Unavailable("there is no generator for CUDA")
