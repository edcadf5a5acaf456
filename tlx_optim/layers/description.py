"""Walk a model, and say by its framework's table what each parameter and buffer is."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import ClassVar, NamedTuple, get_args

from tlx_optim.common.aliases import Param
from tlx_optim.layers.layer_settings import Layer, Settings
from tlx_optim.layers.layout import Sizes
from tlx_optim.layers.roles import (
    CONVOLUTIONS,
    NORMED,
    PARAMETRIZED,
    RECURRENT,
    STATISTICS,
    Kind,
    Role,
    dotted,
)
from tlx_optim.layers.table import Row, Table, users_row

#: Where torch.compile, activation checkpointing and FSDP keep the module that they wrap.
TORCH_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
_KINDS = get_args(Kind)


class Description(NamedTuple):
    """What its row says about one layer. The default is that of an unknown layer."""

    kind: str = ""
    #: The roles of each tensor, by its dotted path within the layer.
    roles: Mapping[str, Sequence[Role]] = {}
    settings: Settings = {}
    #: The paths of the tensors that a checkpoint stores in the common layout.
    rearranged: frozenset[str] = frozenset()
    channels_last: bool = False


class Owner(NamedTuple):
    """The layer that computes with a tensor: the outermost one that has a role for it."""

    layer: Layer = None
    name: str = ""
    #: Its name with the framework's own in place of positions, such as Keras's "dense_7".
    label: str = ""
    description: Description = Description()


@dataclass(frozen=True, eq=False)
class ModelTensor:
    """One parameter or buffer of a model."""

    name: str  # dotted and structural, such as "fc1.weight"
    tensor: Param
    is_buffer: bool
    layer: str  # the dotted name of its layer; "" for the model itself
    layer_type: str  # that layer's class, for messages
    kind: str | None  # None where a checkpoint stores it as the model holds it
    role: Role  # named after the attribute where the kind is None
    channels_last: bool = False
    owner: Owner = Owner()
    #: Its roles in the owner, where `kind` and `role` do not already say them.
    parts: Sequence[Role] = ()
    #: Every name that it has. A tied tensor has several.
    paths: list[str] = field(default_factory=list)
    #: Sorts the tensors as their layers were made, where the model lists them in another way.
    made: tuple[int, ...] | None = None
    #: The places of the parts of its name that name a step of a chain of layers.
    chained: tuple[int, ...] = ()


class _Visit(NamedTuple):
    """One layer of a walk."""

    #: The layers from the model down to this one.
    owners: tuple[Owner, ...]
    #: At each level, its place among its siblings in the order of their making.
    place: tuple[int, ...] = ()
    is_reordered: bool = False
    chained: tuple[int, ...] = ()


class Walker:
    """Steps through one framework's models. A subclass gives `table`, `children` and `tensors`."""

    table: ClassVar[Table] = Table("", [])

    def children(self, layer: Layer) -> Iterable[tuple[str, Layer]]:
        """Returns a layer's (name, sublayer) pairs. The content of a mere wrapper is named ""."""
        raise NotImplementedError

    def tensors(self, layer: Layer) -> Iterable[tuple[str, Param, bool]]:
        """Returns the (name, tensor, is_buffer) of each tensor that a layer holds directly."""
        raise NotImplementedError

    def options(self, layer: Layer) -> Layer:
        """Returns the object from which the table's functions read the layer's attributes."""
        return layer

    def norm_of_weight(self, layer: Layer) -> tuple[str, int | None] | None:
        """Returns which of `NORMED` a layer's weight is under, and its `dim`: None for them all."""
        return None

    def label(self, layer: Layer, name: str, child: Layer) -> str:
        """Returns what the framework calls the sublayer that `children` calls `name`."""
        return name

    def order_made(self, layer: Layer, children: Sequence[Layer]) -> Sequence[int] | None:
        """Returns each child's place among those made, if they are listed in another order."""
        return None

    def is_chain(self, layer: Layer) -> bool:
        """Whether a layer calls its sublayers one after the other, as `children` lists them."""
        return False

    def walk(self, model: Layer) -> list[ModelTensor]:
        """Describes every tensor of `model`, depth first.

        A tied tensor appears once: under the first layer that knows its layout, or else the first.
        """
        found: dict[int, ModelTensor] = {}
        for visit in self._visits(_Visit((Owner(model, "", "", self.description(model)),))):
            for name, tensor, is_buffer in self.tensors(visit.owners[-1].layer):
                item = _described(visit, name, tensor, is_buffer)
                earlier = found.get(id(tensor))
                if earlier is not None:
                    item = _tied(earlier, item)
                    if item.name != earlier.name:
                        del found[id(tensor)]
                found[id(tensor)] = item
        return list(found.values())

    def layers(self, model: Layer) -> dict[str, Layer]:
        """Returns every layer of `model` by its dotted name. The model's own name is empty."""
        found = {}

        def add(name: str, *path: Layer) -> None:
            found[name] = path[-1]
            for own, child in self.children(path[-1]):
                if not any(child is layer for layer in path):
                    add(dotted(name, own), *path, child)

        add("", model)
        return found

    def description(self, layer: Layer) -> Description:
        """Returns what the table says about a layer, with what `register_layer` says over that."""
        options, rows = self.options(layer), self.table.rows_of(layer)
        row = next((row for row in rows if row.when(options)), None)
        if rows and row is None:  # It still has the settings of its class.
            row = Row("", settings=rows[0].settings)
        found = Description() if row is None else self._by_row(layer, row)
        users = users_row(layer)
        if users is None:
            return found
        roles = (dict(found.roles) if found.kind == users.kind else {}) | users.roles()
        rearranged = found.rearranged & (roles.keys() - users.roles().keys())
        return found._replace(kind=users.kind, roles=roles, rearranged=rearranged)

    def _by_row(self, layer: Layer, row: Row) -> Description:
        options, settings = self.options(layer), {}
        # A subclass may drop or redefine any attribute, and must still be saved.
        with suppress(AttributeError, LookupError, TypeError, ValueError):
            settings = row.settings(options)
        if row.members:
            joined = self._joined(layer, row.members(options))
            return joined._replace(settings=joined.settings | settings)
        roles = row.roles(options)
        is_rearranged = row.kind in _KINDS and not row.stored_as_held
        rearranged = frozenset(roles if is_rearranged else ())
        if row.kind not in ("dense", *CONVOLUTIONS):
            return Description(row.kind, roles, settings, rearranged)
        if normed := self.norm_of_weight(layer) if "weight" in roles else None:
            (norm, dim), rank = normed, 2 + len(getattr(options, "kernel_size", ()))
            axes = fitted(roles["weight"], (1,) * rank)[0].layout.axes_for((1,) * rank)
            settings = settings | {norm: None if dim is None else axes.index(dim % rank)}
            weight, others = NORMED[norm]
            roles |= {weight: roles["weight"]} | {name: [role] for name, role in others.items()}
            roles |= {path: roles[name] for path, name in PARAMETRIZED[norm].items()}
        channels_last = is_rearranged and self.table.is_channels_last(options)
        return Description(row.kind, roles, settings, rearranged, channels_last)

    def _joined(self, layer: Layer, parts: Mapping[str, str]) -> Description:
        """Describes recurrent sublayers as one layer. Unless they are alike, each stands alone."""
        children = dict(self.children(layer))
        members = [self.description(children.get(name)) for name in parts]
        cells = [(x.kind, x.settings | {"direction": None}) for x in members]
        if not all(x.kind in RECURRENT and x.roles for x in members):
            return Description()
        if not cells or any(cell != cells[0] for cell in cells):
            return Description()
        roles = {}
        for (name, part), member in zip(parts.items(), members):
            for path, each in member.roles.items():
                # Two stacks that meet at the top are not a stack of bidirectional layers.
                if part == "reverse" and each[0].part:
                    return Description()
                roles[dotted(name, path)] = [replace(x, part=dotted(part, x.part)) for x in each]
        return Description(members[0].kind, roles, members[0].settings)

    def _visits(self, visit: _Visit) -> Iterator[_Visit]:
        yield visit
        here = visit.owners[-1]
        children = list(self.children(here.layer))
        made = self.order_made(here.layer, [child for _, child in children])
        is_reordered, is_chain = visit.is_reordered or made is not None, self.is_chain(here.layer)
        above = [id(owner.layer) for owner in visit.owners]
        for place, (name, child) in zip(made or range(len(children)), children):
            if id(child) in above:
                continue
            label = dotted(here.label, self.label(here.layer, name, child))
            owner = Owner(child, dotted(here.name, name), label, self.description(child))
            step = (owner.name.count("."),) if is_chain and name else ()
            owners, places = (*visit.owners, owner), (*visit.place, place)
            yield from self._visits(_Visit(owners, places, is_reordered, visit.chained + step))


def fitted(roles: Sequence[Role], shape: Sizes) -> list[Role]:
    """Returns the roles with their layouts for a tensor, or none if its shape does not fit them."""
    found = (role.fitted(shape) for role in roles)
    return [role for role in found if role is not None]


def _described(visit: _Visit, attribute: str, tensor: Param, is_buffer: bool) -> ModelTensor:
    def of_tensor(roles: Sequence[Role]) -> list[Role]:
        # A buffer may have no shape, or none yet, so only a pattern asks for it.
        return fitted(roles, tuple(map(int, tensor.shape))) if roles[0].pattern else list(roles)

    here = visit.owners[-1]
    name, own = dotted(here.name, attribute), here.description
    stored = of_tensor(own.roles[attribute]) if attribute in own.rearranged else []
    role = stored[0] if stored else Role(attribute)
    parts: list[Role] = []
    for owner in visit.owners:
        if not owner.description.roles:
            continue
        path = name.removeprefix(owner.name).removeprefix(".")
        is_part = path in owner.description.roles and path not in owner.description.rearranged
        parts = of_tensor(owner.description.roles[path]) if is_part else []
        if parts:
            break
    return ModelTensor(
        name=name,
        tensor=tensor,
        # Paddle and MindSpore keep running statistics as frozen parameters.
        is_buffer=is_buffer or (bool(stored) and role.name in STATISTICS),
        layer=dotted(here.name, role.part),
        layer_type=type(here.layer).__name__,
        kind=own.kind if stored else None,
        role=role,
        channels_last=own.channels_last,
        owner=owner,
        parts=parts,
        paths=[name],
        made=visit.place if visit.is_reordered else None,
        chained=visit.chained,
    )


def _tied(earlier: ModelTensor, later: ModelTensor) -> ModelTensor:
    """Merges the descriptions of one tensor that a model lists twice."""
    first, other = (later, earlier) if later.kind and not earlier.kind else (earlier, later)
    tied = replace(first, paths=earlier.paths + later.paths)
    # An output layer may share an embedding's table. Whichever is listed first, the table is that.
    if first.kind == "dense" and other.kind == "embedding":
        return replace(tied, owner=other.owner, parts=[other.role])
    if other.parts and not (first.kind or first.parts):
        return replace(tied, owner=other.owner, parts=other.parts)
    return tied


def check_described(items: Iterable[ModelTensor]) -> None:
    """Refuses a `register_layer` that names a tensor which the layer lacks, and misses another."""
    for item in items:
        row, path = users_row(item.owner.layer), item.name.removeprefix(f"{item.owner.name}.")
        if row is None or path in row.roles():
            continue
        for attribute in row.roles():
            if not hasattr(item.owner.layer, attribute.partition(".")[0]):
                raise ValueError(
                    f"register_layer names the attribute {attribute!r}, which "
                    f"{item.layer_type!r} does not have. It has {item.role.name!r}"
                )


def without_wrappers(name: str) -> str:
    """Returns a weight's name, less the parts that DDP, DataParallel and other wrappers add."""
    added = ("module", "_layers", *TORCH_WRAPPED)
    return ".".join(part for part in name.split(".") if part not in added)
