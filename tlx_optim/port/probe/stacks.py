"""Follows a probe into a scan, which calls a copy of each layer with one member of its stacks."""

import numpy as np

from tlx_optim.checkpoint.contents import Contents
from tlx_optim.common.aliases import Tensor
from tlx_optim.layers.roles import dotted
from tlx_optim.port.members import StackMember, with_layers_unstacked


class ScannedLayers:
    """Tells which member of a stack of layers is being called, and gives it new values.

    To write one member, JAX would copy the whole stack. So new values go into the copy that is
    being called, and into the stack only before the next pass.
    """

    def __init__(self, contents: Contents) -> None:
        self._contents = contents
        #: By the name of each stacked layer: the tensors of each of its members, by their owner.
        self._layers: dict[str, dict[str, list[StackMember]]] = {}
        for entry in with_layers_unstacked(contents.entries, contents.entries):
            if isinstance(entry, StackMember) and entry.whole.member:
                members = self._layers.setdefault(entry.whole.member.owner_name, {})
                members.setdefault(entry.owner_name, []).append(entry)
        self._stacks: dict[str, np.ndarray] = {}  # As this pass began.
        self._uncalled: dict[str, dict[str, None]] = {}
        self._new: dict[str, tuple[StackMember, np.ndarray]] = {}

    def write(self, member: StackMember, value: np.ndarray) -> None:
        self._new[member.name] = member, value

    def forget_writes(self) -> None:
        self._new.clear()

    def begin_pass(self) -> None:
        """Writes the members' new values into their stacks."""
        contents = self._contents
        self._stacks = {x.name: contents.read(x) for x in contents.entries if x.stack}
        for member, value in self._new.values():
            member.region.view(self._stacks[member.whole.name])[...] = value
        for stack in {x.whole.name: x.whole for x, _ in self._new.values()}.values():
            contents.write(stack, self._stacks[stack.name])
        self._new.clear()
        self._uncalled = {name: dict.fromkeys(each) for name, each in self._layers.items()}

    def owner_called(self, layer: str) -> str | None:
        """Returns the member of `layer` whose call begins, or `layer` itself if it is no stack.

        A member is known by its values, since a scan may run in any order. The result is None for
        a call with other values, such as the whole stack's.
        """
        if layer not in self._layers:
            return layer
        members, uncalled = self._layers[layer], self._uncalled[layer]
        tensors = self._tensors_of_copy(layer, next(iter(members.values())))
        values = [self._contents.backend.to_numpy(tensor) for tensor in tensors]
        for owners in uncalled, members:
            for owner in owners:
                held = (x.region.view(self._stacks[x.whole.name]) for x in members[owner])
                if all(np.array_equal(a, b, equal_nan=True) for a, b in zip(held, values)):
                    uncalled.pop(owner, None)
                    return owner
        return None

    def update_called(self, layer: str, owner: str) -> None:
        """Gives the copy that is being called the new values of its member."""
        members = self._layers.get(layer, {}).get(owner, [])
        members = [member for member in members if member.name in self._new]
        for member, tensor in zip(members, self._tensors_of_copy(layer, members)):
            self._contents.backend.write(tensor, self._new[member.name][1])

    def _tensors_of_copy(self, layer: str, members: list[StackMember]) -> list[Tensor]:
        if not members:
            return []
        models = self._contents.models
        copy = models.being_called(self._contents.owners[layer])
        tensors = {
            dotted(layer, path, name): tensor
            for path, sublayer in models.layers(copy).items()
            for name, tensor, _ in models.tensors(sublayer)
        }
        return [self._contents.backend.unwrap(tensors[x.whole.name]) for x in members]
