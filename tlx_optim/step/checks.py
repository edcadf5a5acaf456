"""Refuse steps that would lose state, and warn once of those that are right but seldom meant."""

from collections.abc import Sequence

from tlx_optim.common.warn import warn
from tlx_optim.interface.backend import Backend
from tlx_optim.ir.slots import small_dtypes
from tlx_optim.kernels.base import Broken
from tlx_optim.lr.base import LRScheduler
from tlx_optim.rule import rule_name
from tlx_optim.state.recipe import Recipe
from tlx_optim.state.settings import Settings
from tlx_optim.state.store import Record, Store
from tlx_optim.step.pairs import Pairs
from tlx_optim.step.plan import Bucket
from tlx_optim.storage import WithStorage

#: The steps in a row that may change nothing, with no warning.
_PATIENCE = 100

BY_ORDER = (
    "the saved state can be matched to weights only by their order, which is in doubt: {}, and "
    "some have the same shape. Pass the weights in the order that the saved run first met them, as "
    "in load_state_dict(state, weights=[...]). Or build both optimizers with params=, or use "
    "tlx_optim.save and load."
)


def share_a_shape(records: Sequence[Record]) -> bool:
    return len({record.shape for record in records}) < len(records)


class Doubts:
    def __init__(self) -> None:
        self.raised: set[str] = set()
        self._idle_steps = 0

    def warn_once(self, kind: str, message: str) -> None:
        if kind not in self.raised:
            self.raised.add(kind)
            warn(message)

    def check_pairs(self, backend: Backend, store: Store, pairs: Pairs) -> None:
        """For a list of pairs that is new, before its step."""
        if pairs.frozen and not pairs.active:
            message = "every weight that has a gradient is frozen, so nothing is updated"
            if all(pairs.listed[place].index >= len(store.records) for place in pairs.frozen):
                raise ValueError(
                    f"{message}. Pass the weights themselves: .data and .detach() give frozen "
                    "tensors. For weights that are meant to be frozen, pass None as the gradient."
                )
            self.warn_once("frozen", message)
        if store.closed or not (new := [x for x in pairs.listed if x.index >= len(store.records)]):
            return
        longer = max(new, store.waiting, key=len)
        if len(store.waiting) not in (0, len(new)) and share_a_shape(longer):
            reason = f"it has {len(store.waiting)} weights where this step lists {len(new)}"
            raise ValueError(BY_ORDER.format(reason))
        listed = set(pairs.listed)
        absent = [x for x in store.records.values() if x.slots and x not in listed]
        if store.copied and {x.shape for x in absent} & {x.shape for x in new}:
            raise ValueError(
                f"this copy of an optimizer holds no state for {len(new)} of these weights, which "
                "would start afresh. Copy or pickle the whole model in the same call, or load the "
                "state_dict() into a new optimizer. If they are new, call add_param_group() first."
            )
        if absent and backend.has_addresses:
            extent = backend.extent
            taken = {extent(x.weight) for x in absent} - {None}
            if any(extent(x.weight) in taken for x in new if 0 not in x.shape):
                raise ValueError(
                    "a new weight has the memory of one that this optimizer has state for, and "
                    "would start afresh. Pass the same objects on every step, not new views of "
                    "them. If it is meant to start afresh, call add_param_group() with it first."
                )

    def check_paths(self, buckets: Sequence[Bucket]) -> None:
        for bucket in buckets:
            for reason in bucket.passed_over.values():
                if isinstance(reason, Broken):
                    message = f'{reason}. The step takes the slower path kernel="{bucket.path}".'
                    self.warn_once("broken path", message)

    def check_slot_dtype(self, recipe: Recipe) -> None:
        storage, groups = recipe.policy.storage, recipe.settings.groups
        if storage.slot_dtype == "float32" or "slot_dtype" in self.raised:
            return
        if not any(small_dtypes(WithStorage(group.rule, storage)) for group in groups):
            self.warn_once(
                "slot_dtype",
                f"slot_dtype={storage.slot_dtype!r} saves nothing: with these settings, "
                f"{rule_name(groups[0].rule)} has no slot that could be rounded",
            )

    def check_progress(self, settings: Settings, rates: Sequence[float], pairs: Pairs) -> None:
        unstepped = not all(rates) and any(
            not rate and isinstance(source, LRScheduler) and source.last_epoch == source._first_step
            for rate, source in zip(rates, settings.lr_sources())
        )
        self._idle_steps = self._idle_steps + 1 if unstepped or not pairs.active else 0
        if self._idle_steps == _PATIENCE:
            cause = (
                "a schedule is still at its first value, 0. Call its step() after each update"
                if unstepped
                else "no trainable weight has had a gradient"
            )
            self.warn_once("idle", f"{_PATIENCE} steps in a row have trained nothing: {cause}.")
