"""`register_layer`."""

from collections.abc import Iterable, Mapping
from typing import get_args

from tlx_optim.checkpoint.layout import Layout
from tlx_optim.common import arguments
from tlx_optim.layers.anatomies import simple
from tlx_optim.layers.description import ModelTensor, users_layers
from tlx_optim.layers.roles import Kind, Role

_BUILT_IN = (*get_args(Kind), "rms_norm", "prelu")
_ROLES = ("weight", "bias", "mean", "variance")


def register_layer(
    layer_type: type, kind: str, tensors: Mapping[str, str | tuple[str, Layout]]
) -> None:
    """Say what a class of layer holds, so that its tensors cross frameworks like a known one's.

    The description goes into the file, so register before `save`.

    ```py
    register_layer(Projection, "dense", {"w": ("weight", Layout(axes=(1, 0))), "b": "bias"})
    ```

    Args:
        layer_type: The layer's class. The description holds for its subclasses too.
        kind: A known kind, such as "dense", or a new name that its counterparts get too.
        tensors: Maps each attribute to its role, or to (role, `Layout`) where it needs rearranging.
            A new kind has the roles that you choose.
    """
    if not isinstance(layer_type, type):
        raise TypeError(f"layer_type must be a class, got an object of {type(layer_type).__name__}")
    if not (isinstance(kind, str) and kind):
        raise TypeError(f"kind must be a name, such as 'dense', got {kind!r}")
    if not (isinstance(tensors, Mapping) and tensors):
        raise TypeError(f"tensors must map attributes to roles, got {tensors!r}")
    roles = {attribute: _role(kind, attribute, given) for attribute, given in tensors.items()}
    if len({role.name for role in roles.values()}) < len(roles):
        raise ValueError(f"each role can be only one tensor's, got {tensors!r}")
    users_layers[layer_type] = simple(kind, roles)


def check_described(items: Iterable[ModelTensor]) -> None:
    """Refuse a description that names what the layer lacks, and misses what it has."""
    for item in items:
        layer, _, _, anatomy = item.owner
        if anatomy and not item.parts and any(anatomy is x for x in users_layers.values()):
            for path in anatomy.roles:
                if not hasattr(layer, path.partition(".")[0]):
                    raise ValueError(
                        f"register_layer names the attribute {path!r}, which {item.layer_type!r} "
                        f"does not have. It has {item.role.name!r}"
                    )


def _role(kind: str, attribute: str, given: object) -> Role:
    name, layout = given if isinstance(given, tuple) and len(given) == 2 else (given, Layout())
    if not (isinstance(attribute, str) and isinstance(name, str) and type(layout) is Layout):
        raise TypeError(
            f"tensors must map an attribute to a role or to (role, Layout), got {attribute!r}: "
            f"{given!r}"
        )
    if kind in _BUILT_IN:
        name = arguments.choice(f"role of a {kind} layer", name, _ROLES)
    axes, shape = (None if x is None else tuple(x) for x in (layout.axes, layout.shape))
    return Role(name, axes, shape)
