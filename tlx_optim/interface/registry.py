"""Find backends by name or by the type of a weight, and import each only when it is used."""

import importlib
import importlib.util
import os
import pkgutil
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, lru_cache

from tlx_optim.common import arguments, versions
from tlx_optim.common.aliases import Param, Tensor, WeightSource
from tlx_optim.common.signals import uninterrupted
from tlx_optim.interface.backend import Backend
from tlx_optim.interface.models import Models, WorkingCopy

ENTRY_POINT_GROUP = "tlx_optim.backends"
#: Our own classes belong to the framework whose folder they are in.
_OURS = re.compile(r"^tlx_optim\.(backends|adapters)\.")


@dataclass(frozen=True)
class _Entry:
    factory: str | Callable[[], Backend]
    #: For our own backends: the framework's module, and its name on PyPI.
    module: str | None = None
    package: str | None = None
    #: Whether its backend has the module `compiled`: see `interface.compilers`.
    has_compiler: bool = False


def _own(name: str, kind: str, package: str, *, has_compiler: bool = True) -> _Entry:
    return _Entry(f"tlx_optim.backends.{name}.backend:{kind}", name, package, has_compiler)


_entries = {
    "torch": _own("torch", "TorchBackend", "torch"),
    "tensorflow": _own("tensorflow", "TensorFlowBackend", "tensorflow"),
    "paddle": _own("paddle", "PaddleBackend", "paddlepaddle"),
    "mindspore": _own("mindspore", "MindSporeBackend", "mindspore"),
    "jax": _own("jax", "JaxBackend", "jax"),
    "mlx": _own("mlx", "MlxBackend", "'mlx[cpu]'"),
    "jittor": _own("jittor", "JittorBackend", "jittor 'numpy<2'", has_compiler=False),
    "numpy": _own("numpy", "NumPyBackend", "numpy", has_compiler=False),
}
#: The frameworks that have a backend here, and those with a compiler.
FRAMEWORKS = [name for name in _entries if name != "numpy"]
WITH_COMPILERS = [name for name, entry in _entries.items() if entry.has_compiler]
#: The folders of `adapters` that have the module `takeover`, and the backends with a `trainer`.
TAKEOVERS = ("torch", "keras", "paddle", "mindspore", "mlx")
_TRAINERS = ("torch", "tensorflow", "paddle", "mindspore", "jax", "mlx")
#: What reads the models of a library that runs on a framework, and is loaded only if it is used.
_MODEL_LIBRARIES = {
    "keras": "tlx_optim.backends.keras.models:KerasModels",
    "flax.linen": "tlx_optim.backends.jax.linen_models:LinenModels",
    "flax": "tlx_optim.backends.jax.flax_models:FlaxModels",
    "equinox": "tlx_optim.backends.jax.equinox_models:EquinoxModels",
}
#: Other packages whose tensors or models are a backend's.
_COMPANIONS = {"jittor_core": "jittor", "jaxlib": "jax", "flax": "jax", "equinox": "jax"}

_aliases = {"pytorch": "torch", "tf": "tensorflow", "paddlepaddle": "paddle", "ms": "mindspore"}
_loaded: dict[str, Backend] = {}


def register_backend(
    name: str, factory: str | Callable[[], Backend], *, aliases: Iterable[str] = ()
) -> None:
    """Add a backend, for `backend=`, `TL_BACKEND` and its weights' type to find.

    Args:
        name: Its name, in any letter case. It cannot be another's.
        factory: A `Backend` subclass, or its path as "module:Class", which is imported when needed.
        aliases: Other names for it.

    Example:
        >>> import tlx_optim
        >>> class Logged(type(tlx_optim.get_backend("numpy"))):
        ...     name = "logged"
        >>> tlx_optim.register_backend("logged", Logged, aliases=["log"])
        >>> tlx_optim.get_backend("log").name
        'logged'
    """
    if not (isinstance(factory, str) or callable(factory)):
        raise TypeError(f"factory must be a Backend subclass or 'module:Class', got {factory!r}")
    spellings = [name, *([aliases] if isinstance(aliases, str) else aliases)]
    if not all(isinstance(each, str) and each.strip() for each in spellings):
        raise ValueError(f"a backend's names must be text that is not empty, got {spellings}")
    key, *others = (each.strip().lower() for each in spellings)
    for each in (key, *others):
        if each in _entries or each in _aliases:
            raise ValueError(f"there is already a backend called {each!r}")
    _entries[key] = _Entry(factory)
    _aliases.update(dict.fromkeys(others, key))


def available_backends() -> list[str]:
    """The names of the backends whose framework is installed. Imports no framework.

    Example:
        >>> import tlx_optim
        >>> "numpy" in tlx_optim.available_backends()
        True
    """
    _add_entry_points()
    return [name for name, entry in _entries.items() if _is_installed(entry)]


def get_backend(name: str | None = None) -> Backend:
    """A backend by name. The first call for each imports its framework.

    Args:
        name: A name or an alias, in any letter case; by default the one in `TL_BACKEND`.

    Raises:
        RuntimeError: If the framework is not installed, or cannot be imported.

    Example:
        >>> import tlx_optim
        >>> tlx_optim.get_backend("PyTorch").name
        'torch'
    """
    if name is None:
        name = environment_choice()
        if name is None:
            raise ValueError("no backend is chosen: pass its name, or set TL_BACKEND")
    key = canonical_name(name)
    if key not in _loaded:
        _loaded[key] = _load(key)
    return _loaded[key]


def environment_choice() -> str | None:
    """The name in `TL_BACKEND`, or None."""
    return os.environ.get("TL_BACKEND", "").strip() or None


def canonical_name(name: str) -> str:
    """A backend's own name, given any alias of it in any letter case."""
    if not isinstance(name, str) or name.strip().lower() not in {*_entries, *_aliases}:
        _add_entry_points()
    key = _aliases.get(name.strip().lower(), name) if isinstance(name, str) else name
    return arguments.choice("backend", key, _entries)


def backend_of(value: object) -> Backend:
    """The backend whose tensor or model `value` is."""
    backend = find_backend(value)
    if backend is None:
        raise TypeError(
            f"expected a tensor or a model of {', '.join(_entries)}; got {type(value).__name__}"
        )
    return backend


def find_backend(value: object) -> Backend | None:
    """The backend whose tensor or model `value` is, or None."""
    packages = set(packages_of(value))
    if packages == {"builtins"}:
        return None
    if "keras" in packages:
        packages.add(sys.modules["keras"].backend.backend())
    if "tensorlayerx" in packages:
        packages.add(sys.modules["tensorlayerx"].BACKEND)
    packages |= {name for package, name in _COMPANIONS.items() if package in packages}
    own = [name for name, entry in _entries.items() if entry.module in packages]
    return _first_owner(value, own) or _first_owner(value, _plug_ins())


def packages_of(value: object) -> tuple[str, ...]:
    """The top-level packages, and the libraries of models, of the classes that `value` is of."""
    return packages_of_class(type(value))


def packages_of_class(kind: type) -> tuple[str, ...]:
    """A plain function that a compiler can be told to call. It would ignore an `lru_cache`."""
    return _cached_packages(kind)


@lru_cache(maxsize=256)
def _cached_packages(kind: type) -> tuple[str, ...]:
    modules = [_OURS.sub("", base.__module__) for base in kind.__mro__]
    libraries = {x for x in _MODEL_LIBRARIES for module in modules if module.startswith(f"{x}.")}
    # A frozenset would fail in the compiler of torch 2.6 to 2.8.
    return tuple({module.partition(".")[0] for module in modules} | libraries)


def models_of(backend: Backend, value: object) -> Models:
    """What reads this model or weight. A library such as Keras has its own, whatever runs it."""
    for package in _MODEL_LIBRARIES:
        if package in packages_of(value):
            return _library_models(backend, package)
    return backend.models.for_value(value)


def is_model(value: object) -> bool:
    backend = find_backend(value)
    return backend is not None and models_of(backend, value).is_model(value)


@cache
def _library_models(backend: Backend, package: str) -> Models:
    versions.warn_if_untested(package.partition(".")[0])
    kind = pkgutil.resolve_name(_MODEL_LIBRARIES[package])
    return backend.models if isinstance(backend.models, kind) else kind(backend)


def tree_leaves(tree: WeightSource, *, with_values: bool) -> list[tuple[str, Tensor]] | None:
    """The named tensors in nested containers, if their backend takes such trees; else None."""
    leaf = _first_in(tree)
    backend = find_backend(leaf)
    # Any class may be JAX's tree, and `jax.device_get` leaves nested dicts of NumPy's arrays.
    is_of_numpy = backend is not None and backend.name == "numpy" and isinstance(tree, Mapping)
    is_on_host = is_of_numpy and any(isinstance(x, Mapping) for x in tree.values())
    if (is_on_host or backend is None and leaf is tree) and "jax" in sys.modules:
        backend = get_backend("jax")
    return None if backend is None else backend.models.leaves(tree, with_values=with_values)


def working_copy(
    model: WeightSource, probe: Callable[..., object] | None = None, *, with_values: bool
) -> WorkingCopy | None:
    """What stands for `model`, if that cannot be changed; else None."""
    first = _first_in(model)
    backend = find_backend(first)
    # Any class may be JAX's tree, and a dict may have a model after a number.
    if backend is None and not isinstance(model, list | tuple) and "jax" in sys.modules:
        backend = get_backend("jax")
    if backend is None:
        return None
    return models_of(backend, first).working_copy(model, probe, with_values=with_values)


def _first_in(tree: WeightSource) -> object:
    while isinstance(tree, Mapping | list | tuple) and tree:
        tree = next(iter(tree.values() if isinstance(tree, Mapping) else tree))
    return tree


def backends_in_use() -> list[Backend]:
    """The backends whose framework this process has imported.

    One that fails to load is left out, since the run may not use it. If the run does, the error is
    raised when its first weight is seen.
    """
    for name, entry in _entries.items():
        if name not in _loaded and entry.module in sys.modules:
            with suppress(Exception):
                get_backend(name)
    return list(_loaded.values())


def trainer_for(backend: Backend | None, params: Iterable[Param]) -> tuple[str | None, bool]:
    """The folder of `adapters` for `to_native` with these weights, and whether it needs params=."""
    if any("keras" in packages_of(param) for param in params):
        return "keras", False
    name = None if backend is None else backend.name
    if name not in (None, *_TRAINERS):
        raise ValueError(f"to_native has no trainer for {name}. It has: {', '.join(_TRAINERS)}.")
    if name == "tensorflow":  # Its trainer is Keras.
        return "keras", False
    return name, name != "jax"


def _first_owner(value: object, names: Iterable[str]) -> Backend | None:
    for name in names:
        backend = get_backend(name)
        if backend.is_tensor(backend.unwrap(value)) or models_of(backend, value).is_model(value):
            return backend
    return None


def _plug_ins() -> list[str]:
    _add_entry_points()
    return [name for name, entry in _entries.items() if entry.module is None]


@cache
def _add_entry_points() -> None:
    from importlib.metadata import entry_points

    for point in entry_points(group=ENTRY_POINT_GROUP):
        _entries.setdefault(point.name.lower(), _Entry(point.value))


def _is_installed(entry: _Entry) -> bool:
    module = entry.module
    return module is None or module in sys.modules or importlib.util.find_spec(module) is not None


def _load(name: str) -> Backend:
    entry = _entries[name]
    if entry.module is not None:
        _import_framework(entry.module, entry.package)
        versions.warn_if_untested(entry.module)
    factory = entry.factory
    if isinstance(factory, str):
        with uninterrupted():
            factory = pkgutil.resolve_name(factory)
    backend = factory()
    if not isinstance(backend, Backend):
        raise TypeError(f"the backend {name!r} must be a tlx_optim.Backend, got {backend!r}")
    return backend


def _import_framework(module: str, package: str | None) -> None:
    try:
        importlib.import_module(module)
    except ImportError as error:
        if error.name == module:
            advice = f"{module} is not installed: pip install {package}"
        elif module == "mindspore" and "paddle" in sys.modules:
            advice = "mindspore cannot be imported after paddle: import mindspore first"
        else:
            advice = f"{module} is installed, but cannot be imported: {error}"
        raise RuntimeError(advice) from error
