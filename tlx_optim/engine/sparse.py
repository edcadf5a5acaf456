"""Sparse gradients: made dense, or reduced to their rows."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from tlx_optim.backends.base import Backend
from tlx_optim.engine.batch import Batch
from tlx_optim.kernels.interpreter import Rows
from tlx_optim.kernels.programs import update_program
from tlx_optim.param_groups import Settings
from tlx_optim.rule import rule_name

BY_ROWS = 'the gradient is sparse, and sparse="rows" updates only its rows'


def check_rows(settings: Settings, batch: Batch, sparse: Iterable[int]) -> None:
    active = batch.active
    for index in sparse:
        rule = settings.groups[active[index].group].rule
        if update_program(rule, None, "float32", simplify=True).code.has_norm:
            raise ValueError(
                f'sparse="rows" cannot update {batch.label(index)}: {rule_name(rule)} takes '
                "norms of the whole table. Put it in a group with trust_ratio=False, or leave "
                "sparse= out."
            )


def open_sparse(
    backend: Backend,
    grads: list[Any],
    weights: Sequence[Any],
    sparse: Iterable[int],
    *,
    by_rows: bool,
) -> dict[int, Any]:
    """Replace each sparse gradient with a dense tensor: the whole, or else its rows' values.

    Returns the row indices of the latter. Clips then need not know of sparse gradients.
    """
    indices = {}
    for index in sparse:
        if by_rows:
            rows = backend.rows(grads[index])
            indices[index], grads[index] = rows.indices, rows.values
        else:
            grads[index] = backend.densify(grads[index], weights[index])
    return indices


def with_rows(grads: list[Any], indices: dict[int, Any]) -> list[Any]:
    if not indices:
        return grads
    return [Rows(indices[i], grad) if i in indices else grad for i, grad in enumerate(grads)]
