"""Say which kernel serves which weights, and why."""

from collections import defaultdict

from tlx_optim.interface.backend import Backend
from tlx_optim.ir.slots import small_dtypes
from tlx_optim.state.recipe import Recipe
from tlx_optim.state.settings import Settings
from tlx_optim.state.store import Store
from tlx_optim.step.pairs import checked_pairs
from tlx_optim.step.plan import Bucket, Member, Plan, footprint_of
from tlx_optim.step.plan_cache import plans_of
from tlx_optim.step.unknown_weights import refuse_unknown_weights
from tlx_optim.weights import is_trainable

_NAMED = 4


def explain(store: Store) -> str:
    name, backend, recipe = store.name, store.backend, store.recipe
    # With in_backward=True each weight has a plan of its own, which would say little.
    last = None if recipe.options.in_backward else next(iter(plans_of(store).plans), None)
    if backend is None or not store.records:
        where = "" if backend is None else f" on {backend.name} {backend.version()}"
        return f"{name}{where}: no weights yet. Take a step first, or pass params=."
    lines = [f"{name} on {backend.name} {backend.version()}, kernel={recipe.options.kernel!r}"]
    if last is None and (recipe.traced or store.handed_over):
        lines.append(f"ops: {backend.name} operations inside your compiled step")
    else:
        plan = last or _likely_plan(backend, recipe, store)
        for bucket in plan.buckets:
            lines += _describe(plan, bucket, recipe.settings)
    return "\n".join(lines + _each_weight(backend, recipe, store))


def _each_weight(backend: Backend, recipe: Recipe, store: Store) -> list[str]:
    """Returns the lines of a table, if some weight's update depends on what that weight is."""
    records, groups = store.records.values(), recipe.settings.groups
    if not any(record.needs_view(groups[record.group]) for record in records):
        return []
    rows = [("weight", "rule", "seen as")]
    for record in records:
        update = recipe.update_of(record)
        view, name = update.view or record.view_in(groups[record.group]).as_stored(), update.name
        seen = str(view.shape) if view.parts == 1 else f"{view.parts} of {view.shape}"
        if update.parts:
            seen += f", split as {update.parts.rules[0].split}"
        if not is_trainable(backend, record.param):
            name = "frozen"
        rows.append((record.name or str(record.index), name, seen))
    first, second = (max(len(row[column]) for row in rows) for column in (0, 1))
    return [f"{name:{first}}  {rule:{second}}  {seen}" for name, rule, seen in rows]


def _likely_plan(backend: Backend, recipe: Recipe, store: Store) -> Plan:
    """Returns the plan that gradients like the weights would get. It makes no slots."""
    grads = [w if is_trainable(backend, p) else None for p, w in zip(store.params, store.weights)]
    pairs = checked_pairs(backend, store, grads, store.params)
    refuse_unknown_weights(backend, recipe.settings, pairs.active, ())
    members = [Member(backend, recipe, record, record.weight) for record in pairs.active]
    return Plan(backend, store, pairs, members, footprint_of(members))


def _describe(plan: Plan, bucket: Bucket, settings: Settings) -> list[str]:
    case, lines = bucket.kernel.case, [f"{bucket.path}: {bucket.kernel.description}"]
    by_group: dict[int, list[int]] = defaultdict(list)
    for use, indices in bucket.cohorts:
        by_group[use.record.group] += indices
    if type(case.update.rule) is not type(settings.rule):
        lines[0] += f", as {case.update.name}"
    small = small_dtypes(case.update)
    if small:
        lines[0] += f", with {', '.join(f'{name} in {dtype}' for name, dtype in small.items())}"
    for group, indices in by_group.items():
        values = sum(plan.members[index].size for index in indices)
        names = [plan.pairs.label(index) for index in sorted(indices)[:_NAMED]]
        names += [f"{len(indices) - _NAMED} more"] * (len(indices) > _NAMED)
        owner = f" of group {group}" if len(settings.groups) > 1 else ""
        lines.append(
            f"  for {values:,} {case.dtype} values{owner} on {case.device}: {', '.join(names)}"
        )
    return lines + [f"  passed over {path}: {why}" for path, why in bucket.passed_over.items()]
