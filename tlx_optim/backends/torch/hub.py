"""Asks transformers how its files hold a model's tensors, which it renames and stacks as it loads.

Its own converters run on meta tensors. Strides show what a view takes, and each copy is recorded.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from tlx_optim.backends.torch import private
from tlx_optim.checkpoint.entry import plain_entry
from tlx_optim.checkpoint.metadata import Json
from tlx_optim.layers.layer_settings import Layer
from tlx_optim.layers.layout import Sizes
from tlx_optim.port.regions import Axis, Region
from tlx_optim.port.replay import moves
from tlx_optim.port.replay.deriving import entries_for
from tlx_optim.port.replay.moves import INNER, Move, Source

aten = torch.ops.aten


def hub_entries(model: Layer, tensors: Mapping[tuple[str, ...], Sizes]) -> list[Json]:
    """Returns what `Models.hub_entries` does, for one of transformers' models."""
    shapes = {key: shape for keys, shape in tensors.items() for key in keys}
    live = {key: torch.empty(shape, device="meta") for key, shape in shapes.items()}
    try:
        with _CopyRecorder(live) as copies:
            saved = private.as_transformers_saves(model, live)
    except Exception:  # A converter needs values. A replay will name the keys that it lacks.
        return []
    # Most tensors are saved as they are. But a tied one needs an entry for its other keys.
    kept = {key for key, *tied in tensors if not tied and copies.is_as_given(key, saved.get(key))}
    if len(kept) == len(tensors):
        return []
    made: dict[str, list[Move]] = defaultdict(list)
    for key, tensor in saved.items():
        if key in kept:
            continue
        for move in copies.moves_to(tensor, Region.whole(tuple(tensor.shape))):
            made[move.source.names[0]].append(move.undone(Source((key,))))
    file = {key: plain_entry(key, tuple(x.shape), "float32") for key, x in saved.items()}
    wanted = {keys[0]: plain_entry(keys[0], shape, "float32") for keys, shape in tensors.items()}
    # A tied weight gets an entry for each of its keys, as a file may have any one of them.
    by_rank: dict[int, dict[str, list[Move]]] = defaultdict(dict)
    for keys, shape in tensors.items():
        for rank, key in enumerate(() if keys[0] in kept else keys):
            is_the_same = moves.simplified(made[key]) == moves.whole(Source(keys[:1]), shape)
            # Of what is computed, and not moved, nothing is said. A replay then finds it missing.
            if not is_the_same and sum(move.size for move in made[key]) == math.prod(shape):
                by_rank[rank][keys[0]] = made[key]
    entries = (entries_for(by_rank[x], file, wanted, is_for_hub=True) for x in sorted(by_rank))
    return [entry.as_data() for each in entries for entry in each]


class _CopyRecorder(private.DispatchMode):
    """Records, for the memory of each new tensor, the moves that fill it from the `live` ones."""

    def __init__(self, live: Mapping[str, Tensor]) -> None:
        super().__init__()
        self._live = live
        #: The key of each live tensor that nothing has written to, by its memory.
        self._given = {_memory(tensor): key for key, tensor in live.items()}
        #: The tensor is kept too, so that no other gets the address of its memory.
        self._filled: dict[int, tuple[Tensor, list[Move]]] = {}

    def is_as_given(self, key: str, tensor: Tensor | None) -> bool:
        return tensor is self._live[key] and _memory(tensor) in self._given

    def __torch_dispatch__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> object:
        result = func(*args, **(kwargs or {}))
        if func in private.COPYING_OPERATIONS:
            self._filled[_memory(result)] = result, self.moves_to(args[0], _region(result))
        elif func in (aten.cat.default, aten.stack.default):
            axis = args[1] if len(args) > 1 else 0
            is_cat = func is aten.cat.default
            parts = (
                result.split([x.shape[axis] for x in args[0]], axis)
                if is_cat
                else result.unbind(axis)
            )
            found = [x for a, b in zip(args[0], parts) for x in self.moves_to(a, _region(b))]
            self._filled[_memory(result)] = result, found
        elif args and isinstance(args[0], Tensor) and private.writes_in_place(func):
            self._filled.pop(_memory(args[0]), None)
            self._given.pop(_memory(args[0]), None)
        return result

    def moves_to(self, tensor: Tensor, placed: Region) -> list[Move]:
        """Returns the moves that put a tensor's values in a region, as far as they are known."""
        _, inner = self._filled.get(_memory(tensor), (None, []))
        if (key := self._given.get(_memory(tensor))) is not None:
            inner = moves.whole(Source((key,)), tuple(self._live[key].shape))
        if not inner or any(x.size > 1 and not x.stride for x in _region(tensor).axes):
            return []
        return moves.composed(moves.of_regions(INNER, _region(tensor), placed), inner)


def _memory(tensor: Tensor) -> int:
    return int(private.storage_object(tensor.untyped_storage()))


def _region(tensor: Tensor) -> Region:
    return Region(int(tensor.storage_offset()), tuple(map(Axis, tensor.shape, tensor.stride())))
