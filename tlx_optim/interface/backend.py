"""A backend: a framework's tensors, and the optional parts that it has."""

from typing import Any, ClassVar

from tlx_optim.interface.models import Models
from tlx_optim.interface.parts import (
    Autodiff,
    Matrices,
    Memory,
    Norms,
    Part,
    Replicas,
    Sparse,
    Tracer,
)
from tlx_optim.interface.tensors import Tensors

#: The members of each part that a backend may also call or override as its own. Plug-ins do.
_OWN_MEMBERS: dict[type[Part], str] = {
    Autodiff: """recording gradients_enabled gradients check_loss add_gradients added_to unscale
        edit_grad_attributes""",
    Memory: """has_addresses weight_fault gradient_fault fingerprint irregularity align addresses
        extent mark_written thread_count""",
    Norms: "norm global_norm",
    Sparse: "is_sparse rows densify take_rows put_rows",
    Replicas: """broadcasts_weights reduce may_hold_back_gradients replica once_for_replicas
        after_update is_chief barrier""",
    Tracer: "trace graph_ops outside_graph call_hook eagerly at_trace_end variable",
    Models: "is_model describe",
}


class Backend(Tensors):
    """A framework, as the optimizer sees it.

    A subclass sets `name` and `math`, and defines `is_tensor`, `dtype`, `to_numpy`, `from_numpy`,
    `new_weight`, `cast` and `assign`. The other methods have defaults that are right for eager
    tensors with NumPy's operators. Dtypes are strings such as "float32".

    Attributes:
        name (str): What `backend=` and `TL_BACKEND` call it.
        math (SimpleNamespace): Its functions with NumPy's names, from `math_of`.
    """

    #: Subclasses of the parts below, for those that this framework has.
    _parts: ClassVar[tuple[type[Part], ...]] = ()

    autodiff: Autodiff
    memory: Memory
    models: Models
    norms: Norms
    replicas: Replicas
    sparse: Sparse
    tracer: Tracer
    #: A `tlx_optim.kernels.choice.Kernels`, where the framework has kernels of its own.
    kernels: Any = None
    matrices: Matrices | None = None

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        backend = super().__new__(cls)
        for kind in (*_OWN_MEMBERS, *cls._parts):
            setattr(backend, kind.role, kind(backend))
        for kind, names in _OWN_MEMBERS.items():
            for name in names.split():
                if getattr(cls, name) is not getattr(Backend, name):
                    setattr(getattr(backend, kind.role), name, getattr(backend, name))
        return backend

    @property
    def native_ops(self) -> Any:
        # The framework's optimizer kernels, or None if it has none. It is not in the reference.
        return self.kernels and self.kernels.native_ops


class GraphBackend(Backend):
    """Adds operations to the graph being traced. It has only the parts that it names."""

    def __init__(self, eager: Backend) -> None:
        self.eager = eager

    def is_tensor(self, value: Any) -> bool:
        return self.eager.is_tensor(value)

    def dtype(self, tensor: Any) -> str:
        return self.eager.dtype(tensor)

    def to_numpy(self, tensor: Any) -> Any:
        return self.eager.to_numpy(tensor)

    def new_weight(self, array: Any, dtype: str | None = None) -> Any:
        return self.eager.new_weight(array, dtype)


def _member(role: str, name: str) -> property:
    def read(backend: Backend) -> Any:
        # From the part's class, so that an override can call it through super().
        part = getattr(backend, role)
        member = getattr(type(part), name)
        return member.__get__(part) if callable(member) else member

    return property(read, lambda backend, value: setattr(getattr(backend, role), name, value))


for _kind, _names in _OWN_MEMBERS.items():
    for _name in _names.split():
        setattr(Backend, _name, _member(_kind.role, _name))
