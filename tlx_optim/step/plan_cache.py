"""Find or make the plan for a step. A plan is kept only once its step has been taken."""

from collections import OrderedDict
from collections.abc import Hashable
from operator import is_

from tlx_optim.common.aliases import Gradient, Grads, Param, Params
from tlx_optim.interface.backend import Backend
from tlx_optim.state.overlap import Footprint
from tlx_optim.state.recipe import Clipping
from tlx_optim.state.record import Record
from tlx_optim.state.store import Store
from tlx_optim.step.checks import check_weight_settings
from tlx_optim.step.pairs import Pairs, checked_pairs
from tlx_optim.step.plan import Member, Plan, footprint_of
from tlx_optim.weights import is_trainable

_CAPACITY = 16
#: The uses after which a plan's kernels are specialized: soon for an optimizer's first plans, and
#: later only for one that lasts, so that changing sets of weights do not trace again and again.
_FIRST_PLANS, _SOON, _LASTING = 2, 1, 64


def _key(params: Params, grad_types: list[type]) -> Hashable:
    """Returns a plan's key. A plan keeps its weights alive, so no other object gets their ids."""
    return tuple(map(id, params)), tuple(grad_types)


def plans_of(store: Store) -> "PlanCache":
    if not isinstance(store.plans, PlanCache):
        store.plans = PlanCache()
    return store.plans


class PlanCache:
    """Recent plans. It does not hold its store, so dropping an optimizer frees the slots."""

    def __init__(self) -> None:
        self._specialized = 0
        self._clipping: Clipping | None = None
        self.clear()

    def clear(self) -> None:
        #: By their weights and the types of their gradients. The one used last comes last.
        self._plans: OrderedDict[Hashable, Plan] = OrderedDict()
        self._last: Plan | None = None
        self._members: dict[Record, Member] = {}
        #: Plans that were made under another token no longer hold.
        self.token = object()
        #: The footprint of all the members, made when a plan first needs it.
        self._footprint: Footprint | None = None

    @property
    def plans(self) -> list[Plan]:
        """The one used last comes first."""
        return list(reversed(self._plans.values()))

    def plan_for(
        self, backend: Backend, store: Store, grads: Grads, params: Params
    ) -> tuple[Plan, list[Gradient]]:
        """Returns the plan, and the gradients of its active weights."""
        if self._clipping is not store.recipe.clipping:
            self._clipping = store.recipe.clipping
            self.clear()
        types, plan = list(map(type, grads)), self._last
        # Most steps repeat the last one, which is quicker to confirm than to look up.
        if not (
            plan
            and types == plan.grad_types
            and (params is plan.params or all(map(is_, params, plan.params)))
        ):
            plan = self._plans.get(_key(params, types))
        if plan:
            active = plan.pairs.pick(grads)
            if plan.holds(active) and plan.follow(store):
                if plan.uses in (_SOON, _LASTING):
                    self._specialize(plan)
                return plan, active
            del self._plans[_key(params, types)]
            self._last = None
        plan = self._new_plan(backend, store, grads, params)
        plan.bind(grads, params)
        return plan, plan.pairs.pick(grads)

    def keep(self, store: Store, plan: Plan) -> None:
        """Make the weights and slots of `plan` the optimizer's."""
        if not plan.uses:
            for member in plan.new_members:
                if member.record in self._members:
                    self._plans.clear()  # They may refer to this weight's old slots.
                member.record.set_slots(plan.backend, member.slots)
                self._members[member.record], member.is_new = member, False
                self._footprint = None
            store.note_step(plan.backend, plan.pairs.listed)
        plan.uses += 1
        if plan is not self._last:
            key = _key(plan.params, plan.grad_types)
            self._plans[key] = self._last = plan
            self._plans.move_to_end(key)
            capacity = _CAPACITY + len(store.records) * store.options.in_backward
            if len(self._plans) > capacity:
                self._plans.popitem(last=False)

    def _specialize(self, plan: Plan) -> None:
        if plan.uses == _LASTING or self._specialized < _FIRST_PLANS:
            self._specialized += 1
            for bucket in plan.filled:
                bucket.kernel.specialize()

    def _new_plan(self, backend: Backend, store: Store, grads: Grads, params: Params) -> Plan:
        recipe = store.recipe
        confirmed: dict[Record, Member] = {}

        def passed_before(record: Record, param: Param, grad: Gradient) -> bool:
            member = self._members.get(record)
            if member is None or not (param is record.weight or is_trainable(backend, param)):
                return False
            if member.holds(grad) and member.suits(recipe):
                confirmed[record] = member
                return True
            return False

        pairs = checked_pairs(backend, store, grads, params, passed_before)
        unseen = [record for record in pairs.active if record not in confirmed]
        check_weight_settings(backend, recipe, unseen)
        store.take_weight_rates(backend, unseen)
        active = pairs.pick(grads)
        members = [
            confirmed.get(record) or _new_member(backend, store, pairs, index, grad)
            for index, (record, grad) in enumerate(zip(pairs.active, active))
        ]
        all_known = len(confirmed) == len(members)
        if all_known:
            self._footprint = self._footprint or footprint_of(list(self._members.values()))
        footprint = self._footprint
        if not (all_known and footprint and not footprint.shared):
            footprint = footprint_of(members)
        if not all_known:
            # If the footprint has every weight's memory, it has already shown what is shared.
            seen = [x.record for x in members if x.extents and x.slots is x.record.slots]
            may_share = footprint.shared or len(seen) < len(store.records)
            if may_share and store.unshare_slots(backend):
                return self._new_plan(backend, store, grads, params)
        return Plan(backend, store, pairs, members, footprint)


def _new_member(backend: Backend, store: Store, pairs: Pairs, index: int, grad: Gradient) -> Member:
    record = pairs.active[index]
    member = Member(backend, store.recipe, record, grad)
    member.take(record.fitted_slots(backend, member.update, pairs.label(index)), grad)
    return member
