"""A framework-free description of a model's parameters and buffers.

Each backend's `layers.py` says how to step through its models and what its layer types mean.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple, TypeVar

from tlx_optim.layers.roles import STATISTICS, Anatomy, Kind, KnownLayer, Role

T = TypeVar("T")

#: What `register_layer` has been told.
users_layers: dict[type, Anatomy] = {}


class Owner(NamedTuple):
    """The layer that computes with a tensor: the outermost one whose type tells how."""

    layer: Any = None
    name: str = ""
    #: Its name with the framework's own in place of positions, such as Keras's "dense_7".
    label: str = ""
    anatomy: Anatomy | None = None


@dataclass(frozen=True, eq=False)
class ModelTensor:
    """One parameter or buffer of a model."""

    name: str  # dotted and structural, such as "fc1.weight"
    tensor: Any  # the object that users hold
    is_buffer: bool
    layer: str  # the dotted name of its layer; "" for the model itself
    layer_type: str  # that layer's class, for messages
    kind: Kind | None  # None where it is stored as the model holds it
    role: Role  # named after the attribute where the kind is None
    channels_last: bool = False
    owner: Owner = Owner()
    #: Its roles in the owner's anatomy.
    parts: Sequence[Role] = ()
    #: Every name that it has. A tied tensor has several.
    paths: list[str] = field(default_factory=list)
    #: Sorts the tensors as their layers were made, where the model lists them in another way.
    made: tuple[int, ...] | None = None
    #: The places of the parts of its name that name a step of a chain of layers.
    chained: tuple[int, ...] = ()


class _Visit(NamedTuple):
    owner: Owner
    above: tuple[Owner, ...]
    place: tuple[int, ...]
    is_reordered: bool
    chained: tuple[int, ...] = ()


class Walker:
    """Steps through one framework's models."""

    #: The layers whose type alone says what they hold, as (types, description).
    known_layers: ClassVar[Sequence[tuple[Any, KnownLayer]]] = ()

    def children(self, layer: Any) -> Iterable[tuple[str, Any]]:
        """A layer's (name, sublayer) pairs, with the name "" for the content of a mere wrapper."""
        raise NotImplementedError

    def tensors(self, layer: Any) -> Iterable[tuple[str, Any, bool]]:
        """The (name, tensor, is_buffer) that a layer holds directly."""
        raise NotImplementedError

    def identify(self, layer: Any) -> KnownLayer | None:
        """This fixes the layout of stored arrays, so a type that is new belongs in `dissect`."""
        return by_type(layer, self.known_layers)

    def dissect(self, layer: Any) -> Anatomy | None:
        return None

    def label(self, layer: Any, name: str, child: Any) -> str:
        """What the framework calls a sublayer that `children` calls `name`."""
        return name

    def order_made(self, layer: Any, children: Sequence[tuple[str, Any]]) -> Sequence[int] | None:
        """Each child's place among those made, if `children` lists them in some other order."""
        return None

    def is_chain(self, layer: Any) -> bool:
        """Whether a layer calls its sublayers one after the other, as `children` lists them."""
        return False

    def walk(self, model: Any) -> list[ModelTensor]:
        """Describe every tensor of `model`, depth first.

        A tied tensor appears once: under the first layer that knows its layout, or else the first.
        """
        found: dict[int, ModelTensor] = {}
        for visit in self._visits(_Visit(self._owner(model, "", ""), (), (), False)):
            known = self.identify(visit.owner.layer)
            for name, tensor, is_buffer in self.tensors(visit.owner.layer):
                item = _described(visit, known, name, tensor, is_buffer)
                if earlier := found.get(id(tensor)):
                    item = _tied(earlier, item)
                    if item.name != earlier.name:
                        del found[id(tensor)]
                found[id(tensor)] = item
        return list(found.values())

    def layers(self, model: Any) -> dict[str, Any]:
        """Every layer of `model` by its dotted name. The model's own name is empty."""
        visits = self._visits(_Visit(self._owner(model, "", ""), (), (), False))
        return {visit.owner.name: visit.owner.layer for visit in visits}

    def _owner(self, layer: Any, name: str, label: str) -> Owner:
        declared = (users_layers[kind] for kind in type(layer).__mro__ if kind in users_layers)
        return Owner(layer, name, label, next(declared, None) or self.dissect(layer))

    def _visits(self, visit: _Visit) -> Iterator[_Visit]:
        yield visit
        here, above = visit.owner, (*visit.above, visit.owner)
        children = list(self.children(here.layer))
        made, is_chain = self.order_made(here.layer, children), self.is_chain(here.layer)
        for place, (name, child) in zip(made or range(len(children)), children):
            if not any(child is each.layer for each in above):
                label = dotted(here.label, self.label(here.layer, name, child))
                owner = self._owner(child, dotted(here.name, name), label)
                is_reordered = visit.is_reordered or made is not None
                step = [owner.name.count(".")] if is_chain and name else []
                places = (*visit.place, place), is_reordered, (*visit.chained, *step)
                yield from self._visits(_Visit(owner, above, *places))


def _described(
    visit: _Visit, known: KnownLayer | None, attribute: str, tensor: Any, is_buffer: bool
) -> ModelTensor:
    here = visit.owner
    name, role = dotted(here.name, attribute), known.roles.get(attribute) if known else None
    claims = (
        (owner, owner.anatomy.roles.get(name.removeprefix(owner.name).removeprefix("."), ()))
        for owner in (*visit.above, here)
        if owner.anatomy
    )
    owner, parts = next((claim for claim in claims if claim[1]), (here, ()))
    return ModelTensor(
        name=name,
        tensor=tensor,
        # Paddle and MindSpore keep running statistics as frozen parameters.
        is_buffer=is_buffer or (role is not None and role.name in STATISTICS),
        layer=dotted(here.name, role.part if role else ""),
        layer_type=type(here.layer).__name__,
        kind=known.kind if known and role else None,
        role=role or Role(attribute),
        channels_last=known.channels_last if known else False,
        owner=owner,
        parts=parts,
        paths=[name],
        made=visit.place if visit.is_reordered else None,
        chained=visit.chained,
    )


def _tied(earlier: ModelTensor, later: ModelTensor) -> ModelTensor:
    first, other = (later, earlier) if later.kind and not earlier.kind else (earlier, later)
    tied = replace(first, paths=earlier.paths + later.paths)
    # An output layer may share an embedding's table. Whichever is listed first, the table is that.
    if first.kind == "dense" and other.kind == "embedding":
        owner = other.owner._replace(anatomy=Anatomy("embedding", {}))
        return replace(tied, owner=owner, parts=[other.role])
    if other.parts and not (first.kind or first.parts):
        return replace(tied, owner=other.owner, parts=other.parts)
    return tied


def by_type(layer: Any, table: Iterable[tuple[Any, T]]) -> T | None:
    """The value of the first row whose class, or tuple of classes, `layer` belongs to."""
    return next((value for types, value in table if isinstance(layer, types)), None)


def dotted(*parts: str) -> str:
    return ".".join(part for part in parts if part)
