"""Take norms over all the weights of a step, whichever kernels serve them.

A clip measures the gradients in this way, and a rule such as Prodigy takes its sums.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from tlx_optim.common.aliases import Grads, Scalars, Tensor
from tlx_optim.interface.backend import Backend
from tlx_optim.ir.code import Code
from tlx_optim.ir.passes import GRADIENT_NORM, measured_tensors
from tlx_optim.kernels import pieces
from tlx_optim.kernels.base import Kernel
from tlx_optim.kernels.choice import kernels_of

#: A kernel, the code whose norms it measures, its gradients, and a row of scalars for each cohort.
Share = tuple[Kernel, Code, Grads, Sequence[Scalars]]


def joint_norms(backend: Backend, shares: Sequence[Share], order: float) -> list[Tensor]:
    """Returns each norm of the code, over the weights of all the kernels together."""
    measured: dict[int, list[Tensor]] = defaultdict(list)
    for share in shares:
        if not share[0].takes_norms:
            for place, tensors in _in_ordinary_operations(backend, share, order):
                measured[place] += tensors
    norms = [backend.global_norm(tensors, order) for tensors in measured.values()]
    for kernel, code, grads, scalars in shares:
        if kernel.takes_norms:
            earlier = norms or [None] * len(code.norms)
            norms = kernel.joint_norms(code, grads, scalars, order, earlier)
    return norms


def joint_sums(backend: Backend, shares: Sequence[Share]) -> list[float]:
    """Returns each sum of a `sums_program`, over the weights of all the kernels together."""
    found = [kernel.sums_by_weight(code, grads, numbers) for kernel, code, grads, numbers in shares]
    parts = [backend.to_numpy(rows).sum(axis=0) for rows in found if rows is not None]
    others = [share for share, rows in zip(shares, found) if rows is None]
    if others:
        norms = np.array(list(map(float, joint_norms(backend, others, 1))))
        parts.append(norms[::2] - norms[1::2])
    return np.sum(parts, axis=0).tolist() if parts else []


def _in_ordinary_operations(
    backend: Backend, share: Share, order: float
) -> Iterator[tuple[int, Sequence[Tensor]]]:
    """Yields the place of a norm, with tensors whose joint norm is a part of it."""
    kernel, code, grads, scalars = share
    if code is GRADIENT_NORM:
        yield 0, grads
        return
    limit = pieces.values_at_once(code, kernel.case.dtype, kernel.case.device, copies=0)
    for cohort, numbers in zip(kernel.cohorts, scalars):
        columns = kernel.columns(grads, cohort)
        for batch in pieces.batches([each.size for each in kernel.operands[cohort]], limit):
            chosen = [column[batch] for column in columns]
            for place, part in enumerate(measured_tensors(code)):
                tensors = kernels_of(backend).execute(part, chosen, numbers)
                yield place, [backend.global_norm(tensors, order)]
