"""Which kernels serve weights on an accelerator."""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import partial

from tlx_optim.backends.base import Backend
from tlx_optim.kernels.base import PATHS, Case, Offer, Unavailable

_UNPROVEN = (
    "the Triton kernel has not been checked or timed on a real card, so it runs only with "
    'kernel="generated"'
)


def preference(case: Case) -> Sequence[str]:
    return PATHS if case.device == "cpu" and not serves(case) else ("native", "ops")


def held_back(case: Case) -> dict[str, str]:
    return {"generated": _UNPROVEN} if serves(case) else {}


def serves(case: Case) -> bool:
    """Whether the generated kernel is Triton's. Its interpreter runs on the CPU."""
    return case.device.startswith("cuda") or (case.device == "cpu" and _interpreting())


def offer(backend: Backend, case: Case) -> Offer:
    if case.irregularity:
        raise Unavailable(case.irregularity)
    if _interpreting() and case.device != "cpu":
        raise Unavailable(
            "Triton's interpreter cannot reach a card's memory: unset TRITON_INTERPRET"
        )
    try:
        from tlx_optim.backends.torch.launcher import TritonKernel
    except ImportError as error:
        raise Unavailable(f"Triton cannot be imported ({error}): pip install triton") from error
    description = "a Triton kernel, interpreted" if _interpreting() else "a Triton kernel"
    return Offer(description, partial(TritonKernel, backend))


def _interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")
