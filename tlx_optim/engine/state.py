"""What an optimizer remembers: slots and a count for each weight, and its own counters."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from tlx_optim.backends.base import Backend
from tlx_optim.kernels.code import compute_dtype
from tlx_optim.kernels.programs import slot_defaults
from tlx_optim.rule import Rule


@dataclass(eq=False)
class WeightState:
    #: The object that the user holds, and the tensor inside it. Mostly they are one.
    held: Any
    weight: Any
    shape: tuple[int, ...]
    name: str | None = None
    group: int = 0
    count: int = 0
    slots: dict[str, Any] = field(default_factory=dict)
    #: Loaded values that wait for the slots to be made.
    loaded: Mapping[str, Any] = field(default_factory=dict)

    def fit_slots(self, backend: Backend, rule: Rule) -> bool:
        """Make the slots that `rule` needs, to suit the weight as it is now.

        Returns whether a slot was dropped or replaced, which outdates any kernel that holds it.
        """
        dtype = backend.dtype(self.weight)
        wide, fitted = compute_dtype(dtype), {}
        for name, first_value in slot_defaults(rule, dtype).items():
            old = slot = self.slots.get(name)
            if (
                old is None
                or backend.dtype(old) != wide
                or backend.align(old, self.weight) is not old
            ):
                slot = backend.full_like(self.weight, first_value, wide)
                if old is not None:
                    backend.assign(slot, backend.align(backend.cast(old, wide), self.weight))
                elif name in self.loaded:
                    backend.write(slot, self.loaded[name])
            fitted[name] = slot
        outdated = any(fitted.get(name) is not slot for name, slot in self.slots.items())
        self.slots, self.loaded, self.shape = fitted, {}, backend.shape(self.weight)
        return outdated


@dataclass
class Counters:
    iterations: int = 0
    skipped_steps: int = 0
    #: A float, or a tensor that stays on its device until someone asks for it.
    grad_norm: Any = None
    loss_scale: float = 1.0
    good_steps: int = 0


class Store:
    """The weights that an optimizer knows, in the order that it met them."""

    def __init__(self) -> None:
        self.states: dict[int, WeightState] = {}
        #: Loaded states with no weight yet. The next new weights take them, in order.
        self.waiting: list[WeightState] = []
        #: Whether the weights were given as `params`, so that no other is accepted.
        self.closed = False

    def add(self, states: Iterable[WeightState]) -> None:
        new = [state for state in states if id(state.weight) not in self.states]
        self.states.update((id(state.weight), state) for state in new)
        del self.waiting[: len(new)]

    def __setstate__(self, fields: dict[str, Any]) -> None:
        self.__dict__.update(fields)
        self.states = {id(state.weight): state for state in self.states.values()}
