"""The keys of a weight's entry in a torch optimizer's `state`."""

from functools import lru_cache

import torch

from tlx_optim.adapters.torch.naming import Naming
from tlx_optim.common.aliases import Tensor
from tlx_optim.ir.slots import RESIDUAL, SCALES, every_slot_of
from tlx_optim.ir.update import FULL, Update

CODES, CODE_DTYPES = ".codes", (torch.int8, torch.uint8)


class EntryKeys:
    """The keys that are ours, for all weights with one update."""

    def __init__(self, naming: Naming, update: Update) -> None:
        self._naming, self.update = naming, update
        self.rule_has_step = naming.has_step(update.rule)
        # The noise of stochastic rounding depends on the count too.
        has_step = self.rule_has_step or update.storage != FULL
        self.numbers = [*["step"] * has_step, *update.number_names]
        forms = ("", ""), (CODES, ""), (SCALES, SCALES)
        #: Each key that a slot may have under any `slot_dtype`, and our name of its tensor.
        self.slots = {naming.slot(x) + key: x + name for x in update.slots for key, name in forms}
        self.slots[naming.slot(RESIDUAL)] = RESIDUAL
        self.every = {*self.numbers, *self.slots}
        self.declared = every_slot_of(update)
        #: Those of a complete entry. An average that a state lacks starts now.
        self.needed = list(map(naming.slot, update.rule.slots()))
        self.needed += Update(update.rule).required_number_names

    def of_slot(self, name: str, slot: Tensor) -> str:
        """Returns a slot's key. 8-bit codes have their own, so torch never reads them as values."""
        whole = name.removesuffix(SCALES)
        suffix = CODES if slot.dtype in CODE_DTYPES else name[len(whole) :]
        return self._naming.slot(whole) + suffix


def entry_keys(naming: Naming, update: Update) -> EntryKeys:
    # Namings of one rule compare equal, although their keys may differ.
    return _entry_keys(id(naming), naming, update)


@lru_cache(maxsize=256)
def _entry_keys(_: int, naming: Naming, update: Update) -> EntryKeys:
    return EntryKeys(naming, update)
