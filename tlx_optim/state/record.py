"""What an optimizer keeps for one weight, and how its slots are made to fit."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from operator import is_

import numpy as np

from tlx_optim.common.aliases import Param, Shape, Tensor, Weight
from tlx_optim.interface.backend import Backend
from tlx_optim.interface.registry import find_backend
from tlx_optim.ir.blocks import BLOCK, TOP_CODES, block_count
from tlx_optim.ir.packing import packed, unpacked
from tlx_optim.ir.programs import Transform, update_for
from tlx_optim.ir.rule import MatrixRule
from tlx_optim.ir.slots import SCALES, StoredSlot, slots_of
from tlx_optim.ir.update import FULL, Storage, Update
from tlx_optim.layers.view import View
from tlx_optim.state.settings import Group
from tlx_optim.weights import label


@dataclass(eq=False)
class Record:
    """A weight that an optimizer knows, and its slots."""

    param: Param
    weight: Weight
    shape: Shape
    #: Its place in the store's vectors, such as the counts.
    index: int
    name: str | None = None
    group: int = 0
    slots: dict[str, Tensor] = field(default_factory=dict)
    #: A factor on its group's rate, where a framework's weights carry one.
    lr_scale: float = 1.0
    #: Whether users can reach the slots themselves, as through a torch optimizer's `state`.
    is_exposed: bool = False
    #: Loaded values that wait for the slots to be made.
    loaded: Mapping[str, np.ndarray] = field(default_factory=dict)
    #: What the weight is, if its model or a loaded state has told.
    view: View | None = None
    #: Whether a step has checked that its rule knows enough about it.
    is_understood: bool = False

    @property
    def label(self) -> str:
        """What error messages call the weight."""
        return label(self.name, self.index)

    def update_in(
        self,
        group: Group,
        ema: float | None = None,
        storage: Storage = FULL,
        clip: Transform | None = None,
    ) -> Update:
        """Returns what a step does to this weight as a member of `group`."""
        needs_view = self.needs_view(group)
        if storage.slot_dtype != "int8" and not needs_view:
            return update_for(group.rule, None, ema, storage, None)
        shape = self.shape if self.weight is None else tuple(self.weight.shape)
        owner = find_backend(self.weight) if storage.slot_dtype == "int8" else None
        has_cut_blocks = owner is not None and owner.cuts_blocks(self.weight)
        storage = storage.for_weight(math.prod(size or 0 for size in shape), has_cut_blocks)
        if not needs_view:
            return update_for(group.rule, None, ema, storage, None)
        view = self.view or View.bare(shape)
        if view.model_shape != shape:
            raise ValueError(
                f"{self.label} was resized from {view.model_shape} to {shape}. Build a new "
                "optimizer."
            )
        try:
            return update_for(group.rule, view.stacked(group.stacked), ema, storage, clip)
        except ValueError as error:
            raise ValueError(f"{self.label}: {error}") from None

    def needs_view(self, group: Group) -> bool:
        """Whether the update may depend on what the weight is: a matrix, or a stack."""
        is_stack = group.stacked or (self.view and self.view.stack)
        return isinstance(group.rule, MatrixRule) or bool(is_stack)

    def view_in(self, group: Group) -> View:
        """Returns the weight's view, with the group's `stacked` applied."""
        return (self.view or View.bare(self.shape)).stacked(group.stacked)

    def fitted_slots(
        self, backend: Backend, update: Update, what: str, given: dict[str, Tensor] | None = None
    ) -> dict[str, Tensor]:
        """Returns the slots that `update` needs for the weight as it is now, and changes nothing.

        Present slots that still suit are reused. A new one gets their values, or the loaded ones.
        Errors call the weight `what`. `given` stands in for the present slots.
        """
        weight, slots = self.weight, self.slots if given is None else given
        wanted = slots_of(update, backend.dtype(weight), backend.shape(weight))
        result, recoded = {}, []
        for name, slot in wanted.items():
            old = slots.get(name)
            if old is not None:
                _check_slot(backend, slots, name, slot, what)
                dtype = backend.dtype(old)
                if dtype != slot.dtype and (name + SCALES in wanted or dtype in TOP_CODES):
                    recoded.append(name)
            if name.removesuffix(SCALES) in recoded:
                old = None
            if name.endswith(SCALES) and backend.is_sharded(weight):
                result[name] = _fitted_sharded_scales(backend, weight, slot, old)
            else:
                result[name] = _fitted_slot(backend, weight, slot, old)
        for name in wanted:
            if name in recoded or (name in self.loaded and name not in slots):
                values = _values_of(backend, slots, name) if name in recoded else self.loaded[name]
                for key, array in packed(name, values, wanted):
                    backend.write(result[key], array)
        # The very dict tells an adapter that it has nothing new to show.
        is_same = list(result) == list(slots) and all(map(is_, result.values(), slots.values()))
        return slots if is_same else result

    def set_slots(self, backend: Backend, slots: dict[str, Tensor]) -> None:
        self.slots, self.loaded, self.shape = slots, {}, backend.shape(self.weight)


def share_a_shape(records: Sequence[Record]) -> bool:
    return len({record.shape for record in records}) < len(records)


def whole_shape(backend: Backend, tensor: Tensor, name: str) -> Shape:
    """Returns a slot's shape in a state dict. Scales are a vector there, and a matrix in shards."""
    shape = backend.shape(tensor)
    return (math.prod(shape),) if name.endswith(SCALES) else shape


def _values_of(backend: Backend, slots: Mapping[str, Tensor], name: str) -> np.ndarray:
    return unpacked(backend.to_numpy(slots[name]), lambda: backend.to_numpy(slots[name + SCALES]))


def _check_slot(
    backend: Backend, slots: Mapping[str, Tensor], name: str, wanted: StoredSlot, what: str
) -> None:
    is_resized = whole_shape(backend, slots[name], name) != wanted.shape
    fault = "was resized" if is_resized else backend.weight_fault(slots[name])
    if fault:
        raise ValueError(f"the slot {name!r} of {what} {fault}")
    if backend.dtype(slots[name]) in TOP_CODES:
        scales, blocks = slots.get(name + SCALES), block_count(math.prod(wanted.shape))
        if scales is None or whole_shape(backend, scales, SCALES) != (blocks,):
            raise ValueError(
                f"the slot {name!r} of {what} has codes, but not a scale for each {BLOCK}"
            )


def _fitted_slot(backend: Backend, weight: Weight, slot: StoredSlot, old: Tensor | None) -> Tensor:
    if old is not None and _suits(backend, old, slot, weight):
        return old
    if slot.own_shape is None:
        new = backend.full_like(weight, slot.first_value, slot.dtype)
    else:
        new = backend.full(slot.shape, slot.first_value, slot.dtype, weight)
    if old is not None:
        backend.assign(new, backend.align(backend.cast(old, slot.dtype), new))
    return new


def _fitted_sharded_scales(
    backend: Backend, weight: Weight, slot: StoredSlot, old: Tensor | None
) -> Tensor:
    is_sharded = old is not None and backend.is_sharded(old)
    is_in_place = is_sharded and backend.device(old) == backend.device(weight)
    if is_in_place and backend.dtype(old) == slot.dtype:
        return old
    whole = backend.full(slot.shape, slot.first_value, slot.dtype, weight)
    if old is not None and not is_sharded:
        backend.assign(whole, old)
    new = backend.sharded_scales(whole, weight)
    if is_sharded:
        backend.assign(new, old)
    return new


def _suits(backend: Backend, tensor: Tensor, slot: StoredSlot, weight: Weight) -> bool:
    if backend.dtype(tensor) != slot.dtype:
        return False
    if slot.own_shape is None:
        return backend.align(tensor, weight) is tensor
    is_plain = not backend.has_addresses or backend.is_row_major(tensor)
    return is_plain and backend.device(tensor) == backend.device(weight)
