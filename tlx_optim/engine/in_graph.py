"""One update, added to the graph that a framework is tracing.

It keeps the order of the eager update, but cannot branch on a value: a skipped step is a select.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tlx_optim.backends.base import Backend
from tlx_optim.engine.batch import Batch, select
from tlx_optim.engine.hooks import Clipping
from tlx_optim.engine.policy import Policy
from tlx_optim.engine.sparse import check_rows, open_sparse, with_rows
from tlx_optim.engine.staging import Stage, check_rates
from tlx_optim.engine.state import Store
from tlx_optim.param_groups import Settings


@dataclass(frozen=True)
class GraphUpdate:
    settings: Settings
    policy: Policy
    clipping: Clipping
    store: Store

    def add(
        self,
        host: Backend,
        grads: Sequence[Any],
        held: Sequence[Any],
        reduced: bool,
        enter: Callable[[Backend, Batch], Stage],
    ) -> None:
        """`enter` makes the slots and the twins. It runs outside the graph, after every check."""
        policy, clipping = self.policy, self.clipping
        _check_policy(policy)
        check_rates(self.settings)
        backend = host.graph_ops()
        batch = select(backend, self.store, grads, list(map(backend.outside_graph, held)))
        grads = [grads[place] for place in batch.places]
        if not grads:
            return
        by_rows = policy.sparse == "rows"
        check_rows(
            self.settings,
            batch,
            [i for i, g in enumerate(grads) if by_rows and backend.is_sparse(g)],
        )
        with backend.updating():
            weights = [state.weight for state in batch.active]
            grads = grads if reduced else backend.reduce(grads, weights)
            sparse = [index for index, grad in enumerate(grads) if backend.is_sparse(grad)]
            rows = open_sparse(backend, grads, weights, sparse, by_rows=by_rows)
            gate = backend.global_norm(grads, 2) < math.inf if policy.checks_finite else None
            grads, early_norm = clipping.run_early(backend, batch, grads, has_rows=bool(rows))
            norm = clipping.folded and clipping.folded._measure(backend.global_norm, grads)
            stage = host.eagerly(lambda: enter(host, batch))
            states = [self.store.states[id(weight)] for weight in weights]
            stage.update(states, with_rows(grads, rows), clipping.transform, norm, gate)
            stage.count(policy, early_norm if norm is None else norm, gate)


def _check_policy(policy: Policy) -> None:
    if policy.on_nonfinite == "raise":
        raise ValueError(
            'a compiled step cannot raise from inside its graph: use on_nonfinite="skip" and read '
            "opt.skipped_steps"
        )
    if policy.kernel not in ("auto", "ops"):
        raise ValueError(
            f"kernel={policy.kernel!r} does not exist inside a compiled step, where the rule "
            'becomes part of your graph: use kernel="auto"'
        )
