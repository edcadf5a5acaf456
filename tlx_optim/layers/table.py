"""The table in which a framework's layers are described, and `register_layer`.

`layers/tables/` has the table of each framework.
"""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, lru_cache
from types import ModuleType
from typing import TypeAlias, get_args

from tlx_optim.common import arguments
from tlx_optim.layers.layer_settings import Layer, Settings
from tlx_optim.layers.layout import SAME, Layout
from tlx_optim.layers.roles import SCALING, Kind, Role

#: The role of each tensor, by its dotted path within the layer. A fused tensor has several.
Tensors: TypeAlias = Mapping[str, Role | Sequence[Role]]


@dataclass(frozen=True)
class Row:
    """One type of layer in one framework.

    Attributes:
        classes: The names of its classes, separated by spaces. Their subclasses count too.
        kind: What it computes, such as "dense". Layers of one kind cross between frameworks.
        tensors: The roles of its tensors, or a function that returns them for a layer.
        settings: Returns what decides a layer's function besides its tensors.
        module: Where the classes are, if that is not the table's module.
        when: Limits the row to the layers for which it is true.
        members: For a wrapper of recurrent layers, which has no kind or tensors of its own:
            returns the part that each sublayer plays, by the sublayer's name.
        inputs: For attention: the names of its query, key and value in a call, each with the
            argument that stands in for it if the call leaves it out.
        stored_as_held: A checkpoint stores the tensors of each `Kind` in the common layout. With
            this it stores them as the model holds them, as it does for any other kind.
        in_files: False if other tools' files are not to be read or written by this row. They
            never are where `tensors` is a function.
    """

    classes: str
    kind: str = ""
    tensors: Tensors | Callable[[Layer], Tensors] = field(default_factory=dict)
    settings: Callable[[Layer], Settings] = lambda layer: {}
    module: str | None = None
    when: Callable[[Layer], bool] = lambda layer: True
    members: Callable[[Layer], Mapping[str, str]] | None = None
    inputs: Mapping[str, str] = field(default_factory=dict)
    stored_as_held: bool = False
    in_files: bool = True

    def roles(self, layer: Layer = None) -> dict[str, Sequence[Role]]:
        """Returns the roles of each tensor. `layer` is needed only if they depend on it."""
        tensors = self.tensors(layer) if callable(self.tensors) else self.tensors
        return {path: [x] if isinstance(x, Role) else x for path, x in tensors.items()}

    def is_named(self, name: str | None) -> bool:
        """Whether a name in a file, such as "conv2d_transpose", spells one of the row's classes."""
        return name is not None and name.replace("_", "").lower() in self.classes.lower().split()


@dataclass(frozen=True, eq=False)
class Table:
    """The layers of one framework. Where several rows fit a layer or a file, the first counts.

    Attributes:
        module: The module that has the rows' classes. The table never imports it.
        rows: A row for each type of layer.
        is_channels_last: Returns whether a dense layer or a convolution reads feature maps that
            have their channels last.
    """

    module: str
    rows: list[Row]
    is_channels_last: Callable[[Layer], bool] = lambda layer: False

    def rows_of(self, layer: Layer) -> list[Row]:
        """Returns the rows that name the class of `layer`, whatever their `when` says."""
        return _rows_of(self, layer.__class__, (len(self.rows), len(sys.modules)))

    def file_rows(self) -> list[Row]:
        """Returns the rows by which this framework's own files are read and written."""
        return [x for x in self.rows if x.in_files and x.tensors and not callable(x.tensors)]

    @property
    def has_inputs_first(self) -> bool:
        """Whether the framework's usual dense layer holds its matrix as (in, out)."""
        dense = [row for row in self.file_rows() if row.kind == "dense" and not row.inputs][:1]
        return any(role.pattern for row in dense for (role,) in row.roles().values())


@lru_cache(maxsize=512)
def _rows_of(table: Table, layer_type: type, counts: tuple[int, int]) -> list[Row]:
    """`counts` are those of the rows and the imported modules: a new one may change the answer."""
    modules = ((row, _imported(row.module or table.module)) for row in table.rows)
    return [row for row, module in modules if issubclass(layer_type, _classes(module, row.classes))]


def _imported(name: str) -> ModuleType | None:
    """Returns a module that has been imported, or None."""
    if name in sys.modules:
        return sys.modules[name]
    # Keras 3.7 has `keras.layers` only as an attribute. `getattr` would import a lazy module.
    package, _, attribute = name.rpartition(".")
    return vars(sys.modules[package]).get(attribute) if package in sys.modules else None


@cache
def _classes(module: ModuleType | None, names: str) -> tuple[type, ...]:
    """Leaves out those that this release lacks. A module that is not imported has no layers yet."""
    return tuple(getattr(module, name) for name in names.split() if hasattr(module, name))


_users_rows: dict[type, Row] = {}


def register_layer(
    layer_type: type, kind: str, tensors: Mapping[str, str | tuple[str, Layout]]
) -> None:
    """Say what a class of layer holds, so that its tensors cross frameworks like a known one's.

    The description goes into the file, so register before `save`.

    Args:
        layer_type: The layer's class. The description holds for its subclasses too.
        kind: A known kind, such as "dense", or a new name that its counterparts get too.
        tensors: Maps each attribute to its role, or to (role, `Layout`) where it needs rearranging.
            A new kind has the roles that you choose.

    Example:
        >>> import torch, tlx_optim
        >>> class Projection(torch.nn.Module):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.w = torch.nn.Parameter(torch.ones(2, 3))  # (in, out)
        >>> transposed = tlx_optim.Layout(axes=(1, 0))
        >>> tlx_optim.register_layer(Projection, "dense", {"w": ("weight", transposed)})
        >>> tlx_optim.save("model.safetensors", None, Projection())
        >>> linear = torch.nn.Linear(2, 3, bias=False)
        >>> report = tlx_optim.load("model.safetensors", None, linear)
        >>> linear.weight.tolist()
        [[1.0, 1.0], [1.0, 1.0], [1.0, 1.0]]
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
    _users_rows[layer_type] = Row(layer_type.__name__, kind, roles)


def users_row(layer: Layer) -> Row | None:
    """Returns the row that `register_layer` added for the nearest class of `layer`, if any."""
    if not _users_rows:
        return None
    return next((_users_rows[base] for base in type(layer).__mro__ if base in _users_rows), None)


def _role(kind: str, attribute: str, given: object) -> Role:
    name, layout = given if isinstance(given, tuple) and len(given) == 2 else (given, SAME)
    is_layout = isinstance(layout, Layout) and not layout.channels
    if not (isinstance(attribute, str) and isinstance(name, str) and is_layout):
        raise TypeError(
            f"tensors must map an attribute to a role or to (role, Layout), got {attribute!r}: "
            f"{given!r}"
        )
    if kind in (*get_args(Kind), *SCALING):
        known = ("weight", "bias", "mean", "variance")
        name = arguments.choice(f"role of a {kind} layer", name, known)
    return Role(name, layout=layout)
