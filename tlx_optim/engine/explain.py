"""Say which kernel serves which weights, and why."""

from __future__ import annotations

import math

from tlx_optim.engine.engine import Engine
from tlx_optim.engine.plan import Bucket, Plan
from tlx_optim.weights import is_trainable

_NAMED = 4


def explain(name: str, engine: Engine) -> str:
    backend = engine.backend
    if backend is None or not engine.store.states:
        where = "" if backend is None else f" on {backend.name} {backend.version()}"
        return f"{name}{where}: no weights yet. Take a step first, or pass params=."
    lines = [f"{name} on {backend.name} {backend.version()}, kernel={engine.policy.kernel!r}"]
    plan = engine.last_plan
    if plan is None and engine.stage is not None:
        lines.append(f"ops: {backend.name} operations inside your compiled step")
        return "\n".join(lines)
    if plan is None:
        states = list(engine.store.states.values())
        grads = [state.weight if is_trainable(backend, state.held) else None for state in states]
        plan = engine.plan(backend, grads, [state.held for state in states])
    for bucket in plan.buckets:
        lines += _describe(plan, bucket, len(engine.settings.groups) > 1)
    return "\n".join(lines)


def _describe(plan: Plan, bucket: Bucket, show_group: bool) -> list[str]:
    choice, case = bucket.choice, bucket.case
    values = sum(math.prod(state.shape) for state in bucket.states)
    names = [plan.batch.label(index) for index in bucket.indices[:_NAMED]]
    if len(bucket.states) > len(names):
        names.append(f"{len(bucket.states) - len(names)} more")
    group = f" of group {bucket.group}" if show_group else ""
    return [
        f"{choice.path}: {choice.offer.description}",
        f"  for {values:,} {case.dtype} values{group} on {case.device}: {', '.join(names)}",
        *(f"  passed over {path}: {reason}" for path, reason in choice.passed_over.items()),
    ]
