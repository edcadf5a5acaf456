"""Presents a stack as its members, so that each can be matched as a tensor of its own."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from tlx_optim.checkpoint.entry import Entry, plain_entry
from tlx_optim.layers.layout import SAME
from tlx_optim.port import lora
from tlx_optim.port.regions import Region
from tlx_optim.port.steps import Assemble, Copy


@dataclass(frozen=True, kw_only=True)
class StackMember(lora.MergedEntry):
    """One member of the tensor `whole`. Its name has a subscript, as "blocks[3].norm.scale" has."""

    whole: Entry
    region: Region

    @property
    def is_of_a_layer(self) -> bool:
        """Whether the stack is one of layers, so that the member has an owner of its own."""
        return bool(self.whole.stack)

    @property
    def is_a_copy(self) -> bool:
        """Whether it is all of a tied weight, for a model that holds that twice."""
        return self.model_shape == self.whole.model_shape


def real_tensor(entry: Entry) -> Entry:
    """Returns the tensor that a file or a model holds: the stack, if `entry` is a member."""
    return real_tensor(entry.whole) if isinstance(entry, StackMember) else entry


def value_of(entry: Entry, tensor: np.ndarray) -> np.ndarray:
    """Returns the value of `entry`, given that of its `real_tensor`."""
    if not isinstance(entry, StackMember):
        return tensor
    return entry.region.view(np.ascontiguousarray(value_of(entry.whole, tensor)))


def with_layers_unstacked(entries: Sequence[Entry], every: Sequence[Entry]) -> list[Entry]:
    """Returns `entries` with the members of each stack of layers in its place.

    `every` has all of the model's entries, which show at which container each stack begins.
    """
    least_axes: dict[str, int] = {}
    for entry in every:
        for container in _containers(entry.name) if entry.stack or not entry.buffer else ():
            least_axes[container] = min(least_axes.get(container, 99), len(entry.stack))
    result: list[Entry] = []
    for entry in entries:
        if entry.member is None or entry.declared:
            result.append(entry)
            continue
        # Each subscript follows the outermost container in which all tensors have its axis.
        ends = [
            next(len(x) for x in _containers(entry.name) if least_axes[x] > level)
            for level in range(len(entry.stack))
        ]
        for index in product(*(range(entry.model_shape[axis]) for axis in entry.stack)):
            member = _subscripted(entry.member, list(zip(ends, index)))
            result.append(_member(member, entry, entry.stack, index))
    return result


def along_first_axis(entry: Entry) -> list[StackMember]:
    """Returns the members of a tensor of an unknown layer, such as the matrices of its experts."""
    count, *shape = entry.model_shape
    plain = replace(entry, model_shape=tuple(shape), layout=SAME.resolve(tuple(shape)))
    names = (f"{entry.name}[{index}]" for index in range(count))
    return [
        _member(replace(plain, name=name, layer=name, owner=entry.owner_name), entry, [0], [index])
        for index, name in enumerate(names)
    ]


def in_blocks_of_rows(entry: Entry, count: int) -> list[StackMember]:
    """Returns the members of a bare matrix that holds `count` of them one below the other."""
    rows, columns = entry.model_shape
    members = along_first_axis(replace(entry, model_shape=(count, rows // count, columns)))
    return [_of_region(x, entry, x.region) for x in members]


def copy_of(tied: Entry, key: str) -> Entry:
    """Returns a tied weight as a bare tensor under `key`, which is another of its names."""
    plain = plain_entry(key, tied.model_shape, tied.dtype)
    return _member(replace(plain, layer=key, layer_type=tied.layer_type), tied, [], [])


def _containers(name: str) -> Iterator[str]:
    """Yields "", "a" and "a.b" for "a.b"."""
    parts = name.split(".")
    return (".".join(parts[:count]) for count in range(len(parts) + 1))


def _subscripted(entry: Entry, subscripts: Sequence[tuple[int, int]]) -> Entry:
    """Puts each (place in the name, index) into all of an entry's names."""

    def renamed(name: str) -> str:
        for place, index in reversed(subscripts):
            name = f"{name[:place]}[{index}]{name[place:]}"
        return name

    return replace(
        entry,
        name=renamed(entry.name),
        layer=renamed(entry.layer),
        owner=renamed(entry.owner_name),
        parts=tuple(replace(part, layer=renamed(part.layer)) for part in entry.parts),
    )


def _member(entry: Entry, whole: Entry, axes: Sequence[int], index: Sequence[int]) -> StackMember:
    return _of_region(entry, whole, Region.member(whole.model_shape, axes, index))


def _of_region(entry: Entry, whole: Entry, region: Region) -> StackMember:
    shape = entry.model_shape
    fields = {name: getattr(entry, name) for name in Entry.__dataclass_fields__}
    # The sums that recognize a frozen tensor are those of the whole stack.
    fields["left_out"] = (math.nan,) if whole.left_out else ()
    step = Assemble((Copy(lora.read_step(whole), region, Region.whole(shape)),), shape)
    return StackMember(**fields, step=step, whole=whole, region=region)
