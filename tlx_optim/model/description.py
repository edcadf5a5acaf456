"""A framework-free description of a model's parameters and buffers.

Each backend's `layers.py` says how to step through its models and what its layer types mean.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

Kind = Literal[
    "dense", "conv", "conv_transpose", "embedding", "batch_norm", "layer_norm", "group_norm"
]
STATISTICS = ("mean", "variance", "batches")


@dataclass(frozen=True)
class Role:
    """What a tensor is to its layer, and how it becomes the checkpoint's layout.

    The checkpoint holds `tensor.transpose(axes).reshape(shape)`; None leaves a step out. That is
    (out, in) for dense, (out, in / groups, *kernel) for conv, (in, out / groups, *kernel) for
    conv_transpose, (words, width) for embedding, and the normalised axes for layer_norm.
    """

    name: str  # "weight", "bias", or one of STATISTICS
    axes: tuple[int, ...] | None = None
    shape: tuple[int, ...] | None = None
    part: str = ""  # for a layer that does the work of several, such as a separable convolution


WEIGHT, BIAS, MEAN, VARIANCE, BATCHES = map(Role, ("weight", "bias", *STATISTICS))
#: Attributes that several frameworks name alike.
AFFINE = {"weight": WEIGHT, "bias": BIAS}
RUNNING = {"running_mean": MEAN, "running_var": VARIANCE, "num_batches_tracked": BATCHES}


@dataclass(frozen=True)
class KnownLayer:
    """A layer whose type fixes the meaning of its tensors, which `roles` lists by attribute."""

    kind: Kind
    roles: Mapping[str, Role] = field(default_factory=AFFINE.copy)
    channels_last: bool = False


@dataclass(frozen=True, eq=False)
class ModelTensor:
    """One parameter or buffer of a model."""

    name: str  # dotted and structural, such as "fc1.weight"
    tensor: Any  # the object that users hold
    is_buffer: bool
    layer: str  # the dotted name of its layer; "" for the model itself
    layer_type: str  # that layer's class, for messages
    kind: Kind | None  # None where the layout is unknown
    role: Role  # named after the attribute where the layout is unknown
    channels_last: bool = False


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
        return next((known for types, known in self.known_layers if isinstance(layer, types)), None)

    def walk(self, model: Any) -> list[ModelTensor]:
        """Describe every tensor of `model`, depth first.

        A tied tensor appears once: under the first layer that knows its layout, or else the first.
        """
        visited: set[int] = set()

        def layers(path: str, layer: Any) -> Iterator[tuple[str, Any]]:
            if id(layer) not in visited:
                visited.add(id(layer))
                yield path, layer
                for name, child in self.children(layer):
                    yield from layers(dotted(path, name), child)

        found: dict[int, ModelTensor] = {}
        for path, layer in layers("", model):
            known = self.identify(layer)
            for name, tensor, is_buffer in self.tensors(layer):
                role = known.roles.get(name) if known else None
                earlier = found.get(id(tensor))
                if earlier and (earlier.kind or not role):
                    continue
                found.pop(id(tensor), None)
                found[id(tensor)] = ModelTensor(
                    name=dotted(path, name),
                    tensor=tensor,
                    # Paddle and MindSpore keep running statistics as frozen parameters.
                    is_buffer=is_buffer or (role is not None and role.name in STATISTICS),
                    layer=dotted(path, role.part if role else ""),
                    layer_type=type(layer).__name__,
                    kind=known.kind if known and role else None,
                    role=role or Role(name),
                    channels_last=known.channels_last if known else False,
                )
        return list(found.values())


def dotted(*parts: str) -> str:
    return ".".join(part for part in parts if part)
