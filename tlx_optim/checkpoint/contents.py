"""The tensors of a model, dict or list, described as a checkpoint describes them."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from tlx_optim.checkpoint.container import CODES
from tlx_optim.checkpoint.entry import Entry, declare
from tlx_optim.checkpoint.metadata import Json, Metadata
from tlx_optim.common.aliases import Param, Tensor, WeightSource
from tlx_optim.common.signals import uninterrupted
from tlx_optim.common.text import listed
from tlx_optim.interface import precision
from tlx_optim.interface.backend import Backend
from tlx_optim.interface.models import HALF, Members, Models, Unstacked, WorkingCopy
from tlx_optim.interface.registry import (
    find_backend,
    is_model,
    models_of,
    tree_leaves,
    working_copy,
)
from tlx_optim.layers.description import ModelTensor, check_described
from tlx_optim.layers.layout import Layout, Sizes
from tlx_optim.layers.roles import Role, dotted
from tlx_optim.layers.view import View


@dataclass(frozen=True)
class Contents:
    """The entries of a live model, dict or list, and the means to read and write its tensors."""

    backend: Backend
    model: WeightSource
    container: str  # "model", "dict" or "list"
    entries: list[Entry]
    params: dict[str, Param]  # The objects that the user holds, by the tensor's name.
    owners: dict[str, Any]  # The layers that compute with the tensors, by the layer's name.
    find_views: Callable[[], dict[str, View]]  # Only a matrix rule's state needs `views`.
    models: Models  # The part of a backend that described the model.
    copy: WorkingCopy | None = None  # If the user's model cannot be changed, `model` is this one's.

    @property
    def framework(self) -> str:
        """The framework whose names and layouts the tensors have."""
        return self.models.library or self.backend.name

    @cached_property
    def views(self) -> dict[str, View]:
        """How a matrix rule sees each weight of a model."""
        return self.find_views()

    def metadata(self, optimizer: Json | None = None) -> Metadata:
        backend = None if self.backend.name == self.framework else self.backend.name
        return Metadata(self.framework, self.container, self.entries, optimizer, backend=backend)

    def require_layers(self, other: str) -> None:
        """Raises a ValueError if going to or from the framework `other` needs unknown layers."""
        if self.copy and self.copy.why_no_layers and other != self.framework:
            raise ValueError(self.copy.why_no_layers)

    def tensor(self, entry: Entry) -> Tensor:
        return self.backend.unwrap(self.params[entry.name])

    def read(self, entry: Entry) -> np.ndarray:
        return self.backend.to_numpy(self._with_values(entry))

    def peek(self, entry: Entry) -> np.ndarray:
        """Returns what may be the tensor's own memory, with bfloat16 as its bits."""
        return self.backend.peek(self._with_values(entry))

    def _with_values(self, entry: Entry) -> Tensor:
        tensor = self.tensor(entry)
        if reason := self.models.why_empty(tensor):
            raise ValueError(f"{entry.name!r} {reason}")
        return tensor

    def write(self, entry: Entry, value: np.ndarray) -> None:
        self.backend.write(self._allocated(entry), np.asarray(value))
        self.refresh(entry)

    def write_members(self, entry: Entry, axes: Sizes, members: Members) -> None:
        """Writes a stack along `axes` from all its members, and holds few of them at a time."""
        self.models.write_members(self._allocated(entry), axes, members)
        self.refresh(entry)

    def memory_to_write(self, entry: Entry) -> np.ndarray | None:
        """Returns the backend's `memory_to_write` of a tensor. Call `refresh` once it is filled."""
        return self.backend.memory_to_write(self._allocated(entry))

    def _allocated(self, entry: Entry) -> Tensor:
        if self.is_empty(entry):
            self.models.allocate(self.tensor(entry))
        return self.tensor(entry)

    def refresh(self, entry: Entry) -> None:
        """Brings up to date what a tensor's layer derives from it."""
        if entry.owner_name in self.owners:
            self.models.refresh(self.owners[entry.owner_name])

    def is_empty(self, entry: Entry) -> bool:
        """Returns whether a tensor has no values yet, as in an abstract or a meta model."""
        return self.models.why_empty(self.tensor(entry)) is not None

    def check_filled(self, written: Collection[str]) -> None:
        """Raises a ValueError if the model would be partly empty with these tensors written."""
        empty = [entry for entry in self.entries if self.is_empty(entry)]
        left = [x.name for x in empty if not (x.name in written or x.is_optional)]
        if empty and (self.container == "model" or self.copy):
            left += self.models.empty_constants(self.model)
        if left:
            raise ValueError(
                f"the model's {listed(left)} would be left with no values, as they do not come "
                f"from the file. {self.models.how_to_fill}"
            )

    def start_counts(self, written: Collection[str]) -> None:
        """Starts the counts of batches that a load has not `written`. An empty one gets 0."""
        for entry in self.entries:
            if entry.is_optional and self.is_empty(entry):
                self.write(entry, np.zeros(entry.model_shape, entry.dtype))
        if self.copy:
            self.copy.finish_load([self.params[name] for name in written])

    @contextmanager
    def in_float32(self) -> Iterator["Contents"]:
        """Yields the contents of the model while it holds and computes in float32.

        Nothing that is written to those outlasts the block. But if the model has nothing in half
        precision, or cannot be widened, as under FSDP, they are `self`.
        """
        undo = ExitStack()
        try:
            with uninterrupted():
                is_a_model = self.container == "model"
                stand_ins = precision.widen(self.models, self.model, undo) if is_a_model else {}
            if stand_ins:
                params = {name: stand_ins[id(param)] for name, param in self.params.items()}
                yield replace(self, entries=list(map(_widened, self.entries)), params=params)
            else:
                yield self
        finally:
            with uninterrupted():
                undo.close()

    def half_constants(self) -> list[str]:
        """Returns the names of the tensors in half precision that the model has and no file holds.

        They were rounded when the model was, so `in_float32` cannot make them exact.
        """
        if self.container != "model":
            return []
        names = {id(layer): name for name, layer in self.models.layers(self.model).items()}
        saved = set(map(id, self.params.values()))
        return [
            dotted(names.get(id(layer), ""), attribute)
            for layer, attribute, tensor in self.models.constants(self.model)
            if id(tensor) not in saved and self.models.dtype_held(tensor) in HALF
        ]


def _widened(entry: Entry) -> Entry:
    if entry.dtype not in HALF:
        return entry
    return replace(entry, dtype="float32", member=entry.member and _widened(entry.member))


def contents_of(
    model: WeightSource,
    layouts: Mapping[str, Layout] | None,
    models: Models | None = None,
    *,
    to_fill: bool = False,
    probe: Callable[..., object] | None = None,
) -> Contents:
    """Describes a model, dict or list. `models` describes it in place of its own backend.

    With `to_fill`, tensors may have no values yet. Call `check_filled` before writing them.
    A model that makes its layers only when it is called is run with `probe`.
    """
    if copy := working_copy(model, probe, with_values=True):
        model, models = copy.model, copy.models
    container, described = ("model", models.describe(model)) if models else _describe(model)
    if copy and copy.why_no_layers:
        container, described = "dict", [_bare(item.name, item.tensor) for item in described]
    if not described:
        raise ValueError(f"the {container} has no weights")
    backend = find_backend(described[0].tensor)
    if backend is None:
        raise _not_a_tensor(described[0], "a tensor")
    models = models or models_of(backend, model if container == "model" else described[0].tensor)
    params, shapes, dtypes = {}, [], []
    for item in described:
        tensor = backend.unwrap(item.tensor)
        if not backend.is_tensor(tensor):
            raise _not_a_tensor(item, f"a {backend.name} tensor")
        if item.name in params:
            raise ValueError(f"two tensors of the model are named {item.name!r}")
        params[item.name] = item.tensor
        if reason := models.why_unfillable(tensor) if to_fill else models.why_empty(tensor):
            raise ValueError(f"{item.name!r} {reason}")
        dtypes.append(backend.dtype(tensor))
        if dtypes[-1] not in CODES:
            raise TypeError(f"{item.name!r} is {dtypes[-1]}, which a checkpoint cannot hold")
        shapes.append(tuple(map(int, backend.shape(tensor))))
    if container != "model":
        entries = declare(_entries(described, shapes, dtypes), layouts)
        return Contents(backend, model, container, entries, params, {}, dict, models, copy)
    check_described(described)
    entries = _entries(described, shapes, dtypes, models)
    owners = {item.owner.name: item.owner.layer for item in described}
    views = partial(models.views, model, [item for item in described if not item.is_buffer])
    if unstacked := models.unstacked(model, described):
        entries, layers = _with_members(entries, unstacked, models), models.layers(model)
        owners = {item.owner.name: layers[item.owner.name] for item in unstacked.described}
    return Contents(
        backend, model, container, declare(entries, layouts), params, owners, views, models, copy
    )


def _entries(
    described: Sequence[ModelTensor],
    shapes: Sequence[Sizes],
    dtypes: Sequence[str],
    models: Models | None = None,
) -> list[Entry]:
    """`models` is given for the tensors of a model, which belong to layers."""
    entries, channels_last = [], None
    for item, shape, dtype, made in zip(described, shapes, dtypes, _order_made(described)):
        # Whatever follows a convolution gets its feature maps in that convolution's order.
        if item.kind in ("conv", "conv_transpose"):
            channels_last = item.channels_last
        _, owner, label, description = item.owner
        keys = tuple(models.keys(item)) if models else ()
        entry = Entry(
            name=item.name,
            layer=item.layer,
            layer_type=item.layer_type,
            kind=item.kind,
            role=item.role.name,
            buffer=item.is_buffer,
            dtype=dtype,
            model_shape=shape,
            layout=item.role.layout.resolve(shape, item.name),
            channels_last=item.channels_last if channels_last is None else channels_last,
            owner=None if owner == item.layer else owner,
            label=None if label == owner else label,
            settings=description.settings,
            keys=() if keys == (item.name,) else keys,
            made=made,
            chained=item.chained,
        )
        if item.parts:
            parts = tuple(entry.as_part(owner, description.kind, role) for role in item.parts)
            entry = replace(entry, parts=parts)
        entries.append(entry)
    return entries


def _with_members(entries: Sequence[Entry], unstacked: Unstacked, models: Models) -> list[Entry]:
    _, described, stacks = unstacked
    shapes = [tuple(item.tensor.shape) for item in described]
    members = _entries(described, shapes, [entry.dtype for entry in entries], models)
    return [
        replace(entry, stack=stacks[entry.name], member=member) if entry.name in stacks else entry
        for entry, member in zip(entries, members)
    ]


def _order_made(described: Sequence[ModelTensor]) -> list[int | None]:
    """Returns each tensor's place in the order of making, where the model lists it in another."""
    moved = [index for index, item in enumerate(described) if item.made is not None]
    places = dict(zip(sorted(moved, key=lambda index: described[index].made or ()), moved))
    return list(map(places.get, range(len(described))))


def _describe(model: WeightSource) -> tuple[str, Sequence[ModelTensor]]:
    if (leaves := tree_leaves(model, with_values=True)) is not None:
        is_list = [name for name, _ in leaves] == list(map(str, range(len(leaves))))
        return "list" if is_list else "dict", [_bare(*leaf) for leaf in leaves]
    if isinstance(model, Mapping) and not is_model(model):
        for name in model:
            if not isinstance(name, str):
                raise TypeError(f"a dict of weights must have str keys, got {name!r}")
        return "dict", [_bare(name, tensor) for name, tensor in model.items()]
    if isinstance(model, list | tuple):
        return "list", [_bare(str(index), tensor) for index, tensor in enumerate(model)]
    backend = find_backend(model)
    if backend is None or not is_model(model):
        raise TypeError(
            "model must be a framework's model, a dict of name -> weight, or a list of weights; "
            f"got {type(model).__name__}"
        )
    return "model", models_of(backend, model).describe(model)


def _bare(name: str, tensor: Param) -> ModelTensor:
    return ModelTensor(name, tensor, False, layer="", layer_type="", kind=None, role=Role(name))


def _not_a_tensor(item: ModelTensor, expected: str) -> TypeError:
    return TypeError(f"{item.name!r} must be {expected}, got {type(item.tensor).__name__}")
