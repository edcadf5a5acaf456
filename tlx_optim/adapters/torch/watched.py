"""Notice edits of a torch optimizer's dicts and lists.

The dicts of `state` also report an edit as soon as it is made. In torch,
`state[p][key] = value.cpu()` frees the old tensor, because only the dict held it. Our plans hold
it too, and have to be told.
"""

import copy
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, compress, count
from operator import is_, is_not
from typing import Any

from tlx_optim.backends.torch import private

#: Passed to `on_edit` in place of a key, if an edit may have changed any key.
EVERY_KEY = object()
#: Among `HeldObjects.objects`, it makes a place count as replaced.
UNKNOWN = object()


class HeldObjects:
    """The objects in some lists and views of dicts, all in one row, as they were at one time."""

    def __init__(self, *containers: Iterable[object]) -> None:
        self._containers = containers
        self.objects = list(chain.from_iterable(containers))

    def __reduce__(self) -> tuple[Any, ...]:
        return HeldObjects.unknown, ()

    @staticmethod
    def unknown() -> "HeldObjects":
        """A row whose first place always counts as replaced."""
        held = HeldObjects([None])
        held.objects[0] = UNKNOWN
        return held

    def are_same(self) -> bool:
        return all(map(is_, chain.from_iterable(self._containers), self.objects))

    def replaced(self) -> Iterator[int]:
        """Yields the places that hold other objects now. See `end` for a change of length."""
        return compress(count(), map(is_not, chain.from_iterable(self._containers), self.objects))

    @staticmethod
    def end() -> list[object]:
        """A container that is replaced whenever those before it grow or shrink."""
        return [object()]


def _reporting(name: str, takes_key: bool) -> Callable[..., Any]:
    method = getattr(dict, name)

    def edit(self: "_Watched", /, *args: Any, **kwargs: Any) -> Any:
        result = method(self, *args, **kwargs)
        if self.on_edit is not None:
            self.on_edit(args[0] if takes_key else EVERY_KEY)
        return result

    return edit


class _Watched(dict[Any, Any]):
    #: Called with the key after each edit that may drop a value.
    on_edit: Callable[[Any], None] | None = None

    __setitem__ = _reporting("__setitem__", takes_key=True)
    __delitem__ = _reporting("__delitem__", takes_key=True)
    pop = _reporting("pop", takes_key=True)
    popitem = _reporting("popitem", takes_key=False)
    clear = _reporting("clear", takes_key=False)
    update = _reporting("update", takes_key=False)
    __ior__ = _reporting("__ior__", takes_key=False)


class WatchedEntry(_Watched):
    """One weight's state."""

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickle can name OrderedDict, and not dict, for `torch.load(weights_only=True)`.
        return OrderedDict, (), None, None, iter(self.items())

    def __deepcopy__(self, memo: dict[int, Any]) -> "WatchedEntry":
        # `tree_map` over a state and its copy needs both to have one type.
        return WatchedEntry({key: copy.deepcopy(x, memo) for key, x in self.items()})


class WatchedState(_Watched, defaultdict[Any, Any]):
    """Each weight's entry."""

    def __reduce__(self) -> tuple[Any, ...]:
        return defaultdict, (dict,), None, None, iter(self.items())


def watched(state: dict[Any, Any]) -> WatchedState:
    """`state` in dicts that report their edits. It must be one that the user does not hold."""
    if isinstance(state, WatchedState):
        return state
    return WatchedState(
        WatchedEntry,
        {key: WatchedEntry(x) if isinstance(x, dict) else x for key, x in state.items()},
    )


private.register_pytree_like(WatchedEntry, dict)
private.register_pytree_like(WatchedState, defaultdict)
