"""The parts of Keras that tlx_optim needs and that Keras does not make public."""

import inspect
from collections.abc import Iterable, Mapping
from typing import Any

import keras
from keras.src.backend.common import stateless_scope, symbolic_scope
from keras.src.saving import saving_lib

#: The names of the groups that lead to a layer in a weights file.
Place = tuple[str, ...]

#: Whether Keras is calling layers with no values, to find their shapes.
in_symbolic_scope = symbolic_scope.in_symbolic_scope
#: The `keras.StatelessScope` that is open, or None.
open_stateless_scope = stateless_scope.get_stateless_scope


def has_no_value(variable: keras.Variable) -> bool:
    """Whether Keras has taken the value out, as it does during an epoch on JAX."""
    return variable._value is None and variable._initializer is None


def hold_a_copy(variable: keras.Variable, dtype: str) -> None:
    """Gives it a new tensor, which has its values in `dtype`. Only `vars(variable)` changes."""
    values = keras.ops.copy(keras.ops.cast(keras.ops.stop_gradient(variable.value), dtype))
    variable._dtype = dtype
    variable._initialize(values)


def unique_id(variable: keras.Variable) -> str:
    """TensorFlow's identifier of a variable, which ends in a rising number; "" elsewhere."""
    return variable.value._unique_id if keras.backend.backend() == "tensorflow" else ""


# Layers


def sublayers(layer: keras.Layer) -> list[keras.Layer]:
    return layer._flatten_layers(include_self=False, recursive=False)


def all_layers(model: keras.Layer) -> list[keras.Layer]:
    """`model`, and the layers at every depth inside it."""
    return model._flatten_layers()


def own_variables(layer: keras.Layer) -> tuple[list[keras.Variable], list[keras.Variable]]:
    """Those that were made trainable, and the others. Freezing a layer moves none of them."""
    return layer._trainable_variables, layer._non_trainable_variables


def nodes_by_depth(function: keras.Function) -> Iterable[list[Any]]:
    """The calls in a functional model, grouped by their distance from its outputs."""
    return function._nodes_by_depth.values()


def torch_submodules(layer: keras.Layer) -> Mapping[str, Any]:
    """On torch, the layers that are attributes are kept here and not in `vars(layer)`."""
    return layer._modules if keras.backend.backend() == "torch" else {}


def sliding_window(attention: keras.Layer) -> int | None:
    """A `MultiHeadAttention`'s argument of that name, which earlier releases lack."""
    arguments = inspect.signature(keras.layers.MultiHeadAttention.__init__).parameters
    return attention._sliding_window if "sliding_window" in arguments else None


class _RecordingStore(saving_lib.H5IOStore):
    """Lets Keras's own saver lay out a file, and writes none."""

    def __init__(self) -> None:
        self.names: dict[Place, str] = {}
        self.variables: dict[Place, dict[str, Any]] = {}

    def __bool__(self) -> bool:
        return True

    def make(self, path: str, metadata: Mapping[str, str] | None = None) -> dict[str, Any]:
        place = tuple(filter(None, path.split("/")))
        self.names[place] = (metadata or {}).get("name", "")
        return self.variables.setdefault(place, {})


def file_places(model: keras.Layer) -> tuple[dict[Place, str], dict[Place, dict[str, Any]]]:
    """By the place of each layer in a weights file: its name, and its variables by their keys."""
    store = _RecordingStore()
    saving_lib._save_state(model, store, None, "", set())
    return store.names, store.variables


# Optimizers


def trained_variables(optimizer: keras.Optimizer) -> list[keras.Variable]:
    """The variables that it was built for; none before it is built."""
    return list(optimizer._trainable_variables)


def call_count(optimizer: keras.Optimizer) -> keras.Variable:
    """The variable that counts calls of `apply`. The public `iterations` may be a quotient."""
    return optimizer._iterations


def rate_as_given(optimizer: keras.Optimizer) -> Any:
    """Its schedule, function or variable. The public `learning_rate` is the value now."""
    return optimizer._learning_rate


def moving_averages(optimizer: keras.Optimizer) -> list[keras.Variable]:
    """Those of `use_ema`, or none if it has not been built with that."""
    return getattr(optimizer, "_model_variables_moving_average", [])


def decays(optimizer: keras.Optimizer, variable: keras.Variable) -> bool:
    """Whether `exclude_from_weight_decay` has left `variable` its decay."""
    # Later releases settle that when the optimizer is built, and refuse to tell before.
    if optimizer.built or not hasattr(optimizer, "_is_excluded_from_weight_decay"):
        return optimizer._use_weight_decay(variable)
    return not optimizer._is_excluded_from_weight_decay(variable)


def muon_leaves_to_adam(muon: keras.Optimizer, variable: keras.Variable) -> bool:
    return muon._should_use_adamw(variable)
