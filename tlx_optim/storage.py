"""How a weight's state is stored, as a rule around any other."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from tlx_optim.ir.rounding import noise_offset
from tlx_optim.rule import Rule, Wrapper

SLOT_DTYPES = ("float32", "bfloat16", "int8")
#: A smaller weight would save little, and is often a norm's or a bias, which are the most delicate.
LEAST_VALUES_FOR_INT8 = 4096


class Storage(NamedTuple):
    slot_dtype: str = "float32"
    residual: bool = True

    def for_weight(self, size: int, has_cut_blocks: bool) -> "Storage":
        """`has_cut_blocks`: it is sharded in a way that blocks of 8-bit codes cannot follow."""
        if self.slot_dtype != "int8":
            return self
        if size < LEAST_VALUES_FOR_INT8:
            return self._replace(slot_dtype="float32")
        return self._replace(slot_dtype="bfloat16") if has_cut_blocks else self


FULL = Storage()


def offset_name(position: int) -> str:
    """That of a step's scalar. No rule can have taken a name with a space."""
    return f"noise {position}"


@dataclass(frozen=True)
class WithStorage(Wrapper):
    """The arithmetic is `rule`'s. `ir/programs.py` puts unpacking and rounding around it."""

    storage: Storage

    def _scalars(self, t: Any, lr: Any, past: Mapping[str, Any]) -> dict[str, Any]:
        positions = 0, *range(2, 2 + len(self.slots()))
        offsets = {offset_name(position): noise_offset(t, position) for position in positions}
        return self.rule._scalars(t, lr, past) | offsets


def storage_of(rule: Rule) -> Storage:
    return rule.storage if isinstance(rule, WithStorage) else FULL
