"""Which kernel updates which weights, decided once and reused for as long as it holds.

On many small tensors, checking and sorting them costs more than updating them. So a step only
confirms that they are as they were: all at once for a plan that is reused, and weight by weight
for a new one.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from operator import add, attrgetter, gt
from typing import Any

import numpy as np

from tlx_optim.common.aliases import Gradient, Grads, Params, Tensor
from tlx_optim.interface.backend import Backend
from tlx_optim.interface.registry import models_of
from tlx_optim.ir.code import compute_dtype, item_size
from tlx_optim.ir.programs import batching_of, form_of
from tlx_optim.ir.rule import MatrixRule, Rule
from tlx_optim.ir.slots import slots_of
from tlx_optim.ir.templates import TraceTemplate
from tlx_optim.ir.update import FULL, Update
from tlx_optim.kernels.base import (
    Case,
    Formula,
    Kernel,
    Operand,
    Unavailable,
    cohort_numbers,
    size_of,
)
from tlx_optim.kernels.choice import choose
from tlx_optim.state.overlap import Extent, Footprint
from tlx_optim.state.recipe import Recipe
from tlx_optim.state.record import Record
from tlx_optim.state.store import Store
from tlx_optim.step.pairs import Pairs
from tlx_optim.step.pipeline import has_stages
from tlx_optim.weights import AlwaysTrained, is_trainable

_BY_ROWS = 'the gradient is sparse, and sparse="rows" updates only its rows'
_SHARED = "the weight shares memory with another"
#: The number of fields of a `Case` after its update and its clip.
_TRAITS = len(Case._fields) - 2
_TRAINABLE, _LR_SCALE = attrgetter("trainable"), attrgetter("lr_scale")
_NEEDS_VIEW = attrgetter("needs_view")


def has_constraint(backend: Backend, record: Record) -> bool:
    """Whether the weight has a constraint of Keras's or TensorFlow's."""
    return bool(models_of(backend, record.param).weight_settings(record.param).constraint)


class Member:
    """What was found out about one weight and its gradient. It outlives the plans that it is in."""

    def __init__(self, backend: Backend, recipe: Recipe, record: Record, grad: Gradient) -> None:
        weight = record.weight
        self.record, self._backend = record, backend
        self.is_sparse = backend.is_sparse(grad)
        self.by_rows = self.is_sparse and recipe.options.sparse == "rows"
        self.size = size_of(backend, weight)
        dtype = backend.dtype(weight)
        widens = backend.dtype(grad) != dtype or recipe.clipping.early or recipe.options.loss_scale
        self.grad_dtype = compute_dtype(dtype) if widens else dtype
        self.irregularity = _BY_ROWS if self.by_rows else backend.irregularity(weight)
        sharded = backend.is_sharded(weight)
        #: The group and the rest of a `Case`. The kernel for a sharded weight sees its plain shard.
        self.kind: tuple[Any, ...] = (record.group, dtype, self.grad_dtype, backend.device(weight))
        self.kind += (None if sharded and not self.by_rows else self.irregularity, sharded)
        self._row_major = (sharded or not self.irregularity) and backend.is_row_major(weight)
        self.slots: dict[str, Tensor] = {}
        self.is_constrained = has_constraint(backend, record)
        self.is_new, self.update = True, recipe.update_of(record)
        self._group = recipe.settings.groups[record.group]
        self.needs_view = record.needs_view(self._group)

    def take(self, slots: dict[str, Tensor], grad: Gradient) -> None:
        self.slots = slots
        tensors = self.record.weight, *slots.values()
        self.operand = Operand.of(self._backend, *tensors, regular=not self.irregularity)
        sizes = (size_of(self._backend, x) * item_size(self._backend.dtype(x)) for x in tensors)
        self.written_bytes = 0 if self.by_rows else sum(sizes)
        #: The bytes of a conformed gradient, where that is one block at a known address.
        plain = self.extents and self.operand.addresses
        self.grad_bytes = self.size * item_size(self.grad_dtype) if plain else 0
        self.needs_copy = self.is_sparse or self.conformed(grad) is not grad
        self._grad_type = type(grad)
        self._watch = _watch(self._backend, [self], [grad])

    def holds(self, grad: Gradient) -> bool:
        return type(grad) is self._grad_type and self._watch((grad,))

    def suits(self, recipe: Recipe) -> bool:
        """Whether its slots are those that its update now keeps."""
        group = recipe.settings.groups[self.record.group]
        if group is not self._group:
            update = recipe.update_of(self.record)
            if update is not self.update and _slot_shapes(update) != _slot_shapes(self.update):
                return False
            self.update, self._group = update, group
            self.needs_view = self.record.needs_view(group)
        return True

    def layout_traits(self) -> tuple[Hashable, ...]:
        """Returns the last field of a `Case`, and what else sets its update apart in its group."""
        view, storage = self.update.view, self.update.storage
        has_axes = view is not None or storage.slot_dtype == "int8"
        return has_axes and self._row_major, view, view and self.record.view, storage

    def conformed(self, grad: Tensor) -> Tensor:
        """`grad` in the dtype and the memory order that the kernel reads."""
        backend = self._backend
        grad = backend.cast(backend.read(grad), self.grad_dtype)
        return grad if self.by_rows else backend.align(grad, self.record.weight)

    @cached_property
    def extents(self) -> list[Extent]:
        """The memory of the weight and then of each slot, if that is known. `take` comes first."""
        tensors = [self.record.weight, *self.slots.values()] if self.size else []
        extents: list[Any] = list(map(self._backend.extent, tensors))
        return [] if None in extents else extents


def _slot_shapes(update: Update) -> list[tuple[Any, ...]]:
    return [(name, slot.shape, slot.dtype) for name, slot in slots_of(update, "float32").items()]


@dataclass(eq=False)
class Use:
    """The update of one group's weights of one kind. Under a matrix rule, of one shape too."""

    #: One of those weights.
    record: Record
    update: Update
    bucket: "Bucket"
    formula: Formula


@dataclass(eq=False)
class Bucket:
    """Weights that one call of one kernel updates. They may differ in group and step count."""

    form: Hashable
    path: str
    kernel: Kernel
    #: Why each faster path could not serve.
    passed_over: dict[str, Unavailable]
    #: A use, and the places among the active weights of those in it with one history and rate.
    cohorts: list[tuple[Use, list[int]]] = field(default_factory=list)
    #: The weights with values, in the kernel's order; and each cohort's use and first weight.
    indices: list[int] = field(default_factory=list)
    leaders: list[tuple[Use, int]] = field(default_factory=list)
    #: The size of the weights and slots, unless only some of their rows are written.
    written_bytes: int = 0
    #: Whether `indices` are all the active weights, in their order.
    is_whole: bool = False
    #: With `stats=True`: whether the kernel measures how far each weight will move.
    measures: bool = False

    def pick(self, values: Sequence[Tensor]) -> Sequence[Tensor]:
        return values if self.is_whole else [values[index] for index in self.indices]


class Plan:
    """The buckets for one list of weights, and the checks that they still fit those weights."""

    def __init__(
        self,
        backend: Backend,
        store: Store,
        pairs: Pairs,
        members: list[Member],
        footprint: Footprint,
    ) -> None:
        recipe = store.recipe
        self.backend, self.pairs, self.members = backend, pairs, members
        self._footprint = footprint
        self._clip, self._groups = recipe.clipping.transform, list(recipe.settings.groups)
        self._of_group: dict[int, list[Use]] = defaultdict(list)
        self.indices = np.array([record.index for record in pairs.active], np.int64)
        #: The updates that each weight has had, as of this step or the plan's last one.
        self.counts = store.counts.at(self.indices)
        self.buckets = self._buckets(recipe, store.history(self.indices).tolist())
        updates = [use.update for uses in self._of_group.values() for use in uses]
        self.number_names = list(dict.fromkeys(x for each in updates for x in each.number_names))
        #: Whether its steps only apply the rule and count.
        self.is_plain = bool(members) and not (self.number_names or has_stages(recipe))
        self.uses = 0

    def bind(self, grads: Grads, params: Params) -> None:
        """Give each kernel its tensors. `grads` and `params` are all that were listed."""
        members, pairs = self.members, self.pairs
        self.leader_of = np.arange(len(members))
        sizes = [member.size for member in members]
        for bucket in self.buckets:
            kernel, spans, operands = bucket.kernel, [], []
            for use, indices in bucket.cohorts:
                filled = list(filter(sizes.__getitem__, indices))
                if filled:
                    spans.append(slice(len(bucket.indices), len(bucket.indices) + len(filled)))
                    bucket.indices += filled
                    bucket.leaders.append((use, filled[0]))
                    own = [members[index].operand for index in filled]
                    batching = batching_of(use.update, kernel.case.dtype)
                    operands += [x._replace(batching=batching) for x in own] if batching else own
            if bucket.indices:
                kernel.bind(operands, spans)
                leaders = np.array([index for _, index in bucket.leaders])
                self.leader_of[bucket.indices] = leaders[cohort_numbers(spans)]
                bucket.is_whole = bucket.indices == list(range(len(members)))
                bucket.written_bytes = sum([members[i].written_bytes for i in bucket.indices])
        self.filled = [bucket for bucket in self.buckets if bucket.indices]
        self.slots = [member.slots for member in members]
        self.sparse = [index for index, member in enumerate(members) if member.is_sparse]
        self.constrained = [member.record for member in members if member.is_constrained]
        self.to_copy = [index for index, member in enumerate(members) if member.needs_copy]
        self.params, self.grad_types = tuple(params), list(map(type, grads))
        self.new_members = [member for member in members if member.is_new]
        self._watch: Callable[[Grads], bool] | None = None
        self._blocks = [index for index, member in enumerate(members) if member.grad_bytes]
        self._block_bytes = [members[index].grad_bytes for index in self._blocks]
        self._others = [i for i, each in enumerate(members) if each.size and not each.grad_bytes]
        self._ids = set(map(id, pairs.weights)) if self._others else set()
        self._safe_addresses: list[int] = []
        #: Where the gradients that `unsafe_to_read` saw last are, if it passed each as a block.
        self.gradient_addresses: list[int] | None = None

    def risky_buckets(self) -> list[Bucket]:
        """Those whose kernels may raise part way through this step's write."""
        is_first_run, risky = not self.uses and bool(self.new_members), []
        for bucket in self.filled:
            if bucket.kernel.may_fail(is_first_run):
                risky.append(bucket)
        return risky

    def unsafe_to_read(self, grads: list[Tensor]) -> list[int]:
        """The conformed gradients that would change while they are read, or have no memory."""
        blocks, others = self._blocks, self._others
        unsafe = others and [index for index in others if self._may_be_written(grads[index])]
        plain = grads if len(blocks) == len(grads) else [grads[index] for index in blocks]
        addresses = self.backend.addresses(plain) if plain else self._safe_addresses
        if addresses != self._safe_addresses:
            ends = list(map(add, addresses, self._block_bytes))
            # A gradient with no memory has the address 0, and its storage may not be asked.
            limits = None if 0 in addresses else self.backend.storage_ends(plain)
            places = self._footprint.touched_by(addresses, ends)
            if 0 in addresses or (limits and any(map(gt, ends, limits))):
                spans = enumerate(zip(addresses, ends, limits or ends))
                places = [i for i, (at, end, most) in spans if i in places or not at or end > most]
            unsafe = [*unsafe, *map(blocks.__getitem__, places)]
            self._safe_addresses = [] if unsafe else addresses
            self.gradient_addresses = addresses if plain is grads and not unsafe else None
        return unsafe

    def _may_be_written(self, grad: Tensor) -> bool:
        if id(grad) in self._ids:
            return True
        extent = self.backend.extent(grad)
        # A tensor that wraps others does not tell where it lies.
        return self._footprint.touches(*extent) if extent else self.backend.has_addresses

    def holds(self, grads: Grads) -> bool:
        """Whether the active weights, their slots and these gradients are as they were."""
        if self._watch is None:
            if not all(map(Member.holds, self.members, grads)):
                return False
            listed = zip(self.pairs.pick(self.params), self.pairs.weights)
            wrappers = [param for param, weight in listed if param is not weight]
            self._wrappers = [
                x for x in wrappers if type(x) is not AlwaysTrained and hasattr(x, "trainable")
            ]
            self._watch = _watch(self.backend, self.members, grads)
        elif not self._watch(grads):
            return False
        for place in self.pairs.frozen:
            if is_trainable(self.backend, self.params[place]):
                return False
        return not self._wrappers or all(map(_TRAINABLE, self._wrappers))

    def follow(self, store: Store) -> bool:
        """Takes up new hyperparameters. False if they, or the histories, need other buckets."""
        # A step of this plan adds the same to every count, which keeps the cohorts.
        if store.counts.last_put is not self.counts or store.numbers:
            own, self.counts = store.history(self.indices), store.counts.at(self.indices)
            if own.tobytes() != own[self.leader_of].tobytes():
                return False
        groups = store.recipe.settings.groups
        if groups == self._groups or not self._groups:
            return bool(self._groups)
        # If a user's rule raises below, only some uses have followed, and the plan is of no use.
        old_groups, self._groups = self._groups, []
        for index, uses in self._of_group.items():
            (overrides, rule), (old_overrides, old_rule) = groups[index], old_groups[index]
            if overrides.get("stacked") != old_overrides.get("stacked"):
                return False
            if rule is not old_rule:
                for use in uses:
                    update = self._followed(store.recipe, use, rule, old_rule)
                    if update is None:
                        return False
                    use.update, use.formula = update, use.bucket.kernel.formula(update)
        self._groups = list(groups)
        return True

    def _followed(self, recipe: Recipe, use: Use, rule: Rule, old_rule: Rule) -> Update | None:
        """Returns the update of a use whose group has a new rule, if its kernel still serves."""
        form = use.bucket.form
        if type(form) is TraceTemplate and form.constants(rule) is not None:
            return use.update.with_rule(rule)
        if _forced_kind(rule) != _forced_kind(old_rule):
            return None
        update = recipe.update_of(use.record)
        if (update.view, update.number_names) != (use.update.view, use.update.number_names):
            return None
        return update if form_of(update, self._clip, use.bucket.kernel.case.dtype) == form else None

    def _buckets(self, recipe: Recipe, history: list[Any]) -> list[Bucket]:
        kinds = [member.kind for member in self.members]
        for index in self._sharing_memory():
            *start, irregularity, sharded = kinds[index]
            kinds[index] = *start, irregularity or _SHARED, sharded
        # Otherwise all weights of a group have the same update.
        if recipe.options.storage != FULL or any(map(_NEEDS_VIEW, self.members)):
            kinds = [(*kind, *each.layout_traits()) for kind, each in zip(kinds, self.members)]
        alike: dict[Any, list[int]] = defaultdict(list)
        for index, kind in enumerate(kinds):
            alike[kind].append(index)
        buckets: dict[Any, Bucket] = {}
        wanted = recipe.options.kernel
        cohort_of = list(zip(history, map(_LR_SCALE, self.pairs.active))).__getitem__
        for (group, *traits), indices in alike.items():
            record = self.pairs.active[indices[0]]
            case = Case(recipe.update_of(record), self._clip, *traits[:_TRAITS])
            form = form_of(case.update, case.clip, case.dtype)
            key = form, *traits[:_TRAITS]
            bucket = buckets.get(key)
            if bucket is None:
                try:
                    bucket = buckets[key] = Bucket(form, *choose(self.backend, wanted, case))
                except Unavailable as reason:
                    what = self.pairs.label(indices[0])
                    raise ValueError(f"kernel={wanted!r} cannot update {what}: {reason}") from None
                bucket.measures = recipe.options.stats and bucket.kernel.measure_changes()
            # Weak, so that a plan which is dropped frees its slots without the garbage collector.
            use = Use(
                record, case.update, weakref.proxy(bucket), bucket.kernel.formula(case.update)
            )
            self._of_group[group].append(use)
            indices.sort(key=cohort_of)
            bucket.cohorts += [(use, list(x)) for _, x in groupby(indices, cohort_of)]
        return list(buckets.values())

    def _sharing_memory(self) -> set[int]:
        shared = self._footprint.shared
        if not shared:
            return shared
        owners = [index for index, member in enumerate(self.members) for _ in member.extents]
        return {owners[place] for place in shared}


def _forced_kind(rule: Rule) -> bool | None:
    return rule._forced_kind() if isinstance(rule, MatrixRule) else None


def _watch(backend: Backend, members: list[Member], grads: Grads) -> Callable[[Grads], bool]:
    """Returns a function that tells whether the weights, slots and gradients are as they are now.

    A slot that users can reach is checked as fully as a weight. Any other can only have moved.
    """
    reachable = [each.record.weight for each in members]
    hidden: list[Tensor] = []
    for each in members:
        (reachable if each.record.is_exposed else hidden).extend(each.slots.values())
    return backend.watch(reachable, hidden, grads)


def footprint_of(members: Sequence[Member]) -> Footprint:
    return Footprint([extent for member in members for extent in member.extents])
