"""How to walk Keras's models, and watch their calls.

Keras numbers unnamed layers across the whole process ("dense_7"), so those names cannot identify
anything. A layer is named by its attribute, else by the name it was given, else by its position.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager

import keras
from keras import activations, dtype_policies, layers

from tlx_optim.backends.keras import private
from tlx_optim.common.aliases import Param, Tensor
from tlx_optim.interface.models import FilePlaces, Models, WeightSettings, keep_attributes, replaced
from tlx_optim.layers.description import Description, ModelTensor
from tlx_optim.layers.layer_settings import Layer
from tlx_optim.layers.roles import CONVOLUTIONS
from tlx_optim.layers.table import users_row
from tlx_optim.layers.tables.keras import KERAS
from tlx_optim.layers.viewing import ModelFacts

#: In the torch module that a layer also is, this comes before each variable's path.
_IN_MODULE = "_torch_params."


class KerasModels(Models):
    table = KERAS
    library = "tensorflow"  # The name that files have for Keras's layouts.
    model_type = layers.Layer
    chain_type = keras.Sequential
    forward = "call"

    def for_file(self, names: Sequence[str]) -> Models:
        """Format 1 described a Keras model on torch as the torch module that it also is."""
        is_of_module = self.backend.name == "torch" and all(_IN_MODULE in x for x in names)
        return self.backend.models if is_of_module else self

    def by_earlier_names(self, names: Sequence[str], params: list[Param]) -> list[Param] | None:
        if self.for_file(names) is self or not all(isinstance(x, keras.Variable) for x in params):
            return None
        paths = sorted(names, key=lambda name: name.partition(_IN_MODULE)[2])
        by_name = dict(zip(paths, sorted(params, key=lambda variable: variable.path)))
        return [by_name[name] for name in names]

    def describe(self, model: Layer) -> list[ModelTensor]:
        if not model.built and not model.weights:
            raise ValueError(
                f"{type(model).__name__} has no weights yet: call the model on a batch first"
            )
        return super().describe(model)

    def children(self, layer: Layer) -> Iterator[tuple[str, Layer]]:
        attributes = _attribute_names(layer)
        children = private.sublayers(layer)
        for index, child in enumerate(c for c in children if not isinstance(c, layers.InputLayer)):
            generated = _number(child) is not None
            yield attributes.get(id(child), str(index) if generated else child.name), child

    def tensors(self, layer: Layer) -> Iterator[tuple[str, Param, bool]]:
        attributes = _attribute_names(layer)
        # Freezing a layer does not move its variables from one list to the other.
        trainable, others = private.own_variables(layer)
        for index, variable in enumerate([*trainable, *others]):
            generated = re.fullmatch(r"variable(_\d+)?", variable.name)
            name = attributes.get(id(variable), f"variable_{index}" if generated else variable.name)
            yield name, variable, index >= len(trainable)

    def description(self, layer: Layer) -> Description:
        found = super().description(layer)
        settings = dict(found.settings)
        if getattr(layer, "lora_enabled", False):
            alpha = getattr(layer, "lora_alpha", layer.lora_rank)  # Since Keras 3.10.
            settings["lora_scale"] = float(alpha / layer.lora_rank)
        if "window" in settings and isinstance(layer, layers.MultiHeadAttention):
            settings["window"] = private.sliding_window(layer)
        is_known = found.roles and not users_row(layer)
        if is_known and any(x.quantization_mode for x in private.all_layers(layer)):
            return Description(settings=settings)
        return found._replace(settings=settings)

    def facts(self, model: Layer) -> ModelFacts:
        facts = super().facts(model)
        einsums = {name: x for name, x in facts.layers.items() if isinstance(x, layers.EinsumDense)}
        return facts._replace(equations={name: x.equation for name, x in einsums.items()})

    def label(self, layer: Layer, name: str, child: Layer) -> str:
        if not name.isdigit():
            return name
        # On torch, attributes are kept apart. Stored states have those layers under their numbers.
        attributes = (key for key, x in private.torch_submodules(layer).items() if x is child)
        return next((key for key in attributes if not key.startswith("_")), str(child.name))

    def is_chain(self, layer: Layer) -> bool:
        if isinstance(layer, keras.Function):
            return all(len(nodes) == 1 for nodes in private.nodes_by_depth(layer))
        return super().is_chain(layer)

    def order_made(self, layer: Layer, children: Sequence[Layer]) -> Sequence[int] | None:
        if not isinstance(layer, keras.Function):  # Only functional models have such an order.
            return None
        if self.is_chain(layer):
            return None  # It has only one order.
        order = list(range(len(children)))
        # Layers are built as they are first called, which is all that a given name leaves to go by.
        _sort_among(order, {index: _when_built(child) for index, child in enumerate(children)})
        for kind in set(map(type, children)):
            _sort_among(order, {i: _number(x) for i, x in enumerate(children) if type(x) is kind})
        places = sorted(range(len(order)), key=order.__getitem__)
        return None if places == sorted(places) else places

    def file_places(self, model: Layer) -> FilePlaces:
        with ExitStack() as stack:
            for layer in private.all_layers(model):
                # With LoRA it would give a sum, and not its variable.
                if getattr(layer, "lora_enabled", False):
                    stack.enter_context(replaced(layer, "lora_enabled", False))
            return private.file_places(model)

    def refresh(self, layer: Layer) -> None:
        if isinstance(layer, layers.Normalization) and layer.built:
            layer.finalize_state()

    def layers_to_widen(self, model: Layer) -> list[Layer]:
        shown = list(super().layers_to_widen(model))
        # A `Sequential` casts its input to the dtype of its `InputLayer`.
        chains = (x for x in shown if isinstance(x, keras.Sequential))
        return shown + [x for chain in chains for x in private.sublayers(chain)]

    def can_widen(self, layer: Layer) -> bool:
        return not isinstance(layer, layers.TorchModuleWrapper)

    def dtype_held(self, value: object) -> str | None:
        if isinstance(value, keras.Variable):
            return str(value.dtype)
        return super().dtype_held(value) if keras.ops.is_tensor(value) else None

    def widened(self, attribute: str, value: object) -> object:
        if isinstance(value, dtype_policies.DTypePolicy):
            return _widened_policy(value)
        return super().widened(attribute, value)

    def stand_in(self, tensor: Param, dtype: str, undo: ExitStack) -> Param:
        if not isinstance(tensor, keras.Variable):
            return self.backend.cast(tensor, dtype)
        if "float" in dtype or "int" in dtype:
            keep_attributes(tensor, undo)
            private.hold_a_copy(tensor, dtype)
        return tensor

    def constants(self, model: Layer) -> list[tuple[Layer, str, Tensor]]:
        # A `Normalization` derives its own from its variables.
        plain = (x for x in private.all_layers(model) if not isinstance(x, layers.Normalization))
        held = ((layer, *each) for layer in plain for each in vars(layer).items())
        return [x for x in held if self.dtype_held(x[2]) and not isinstance(x[2], keras.Variable)]

    def probing(self) -> AbstractContextManager[object]:
        return self.backend.models.probing()

    @contextmanager
    def unfused(self, model: Layer) -> Iterator[None]:
        with ExitStack() as stack:
            for layer in private.all_layers(model) if isinstance(model, keras.Layer) else ():
                if isinstance(layer, layers.LSTM | layers.GRU):  # Their kernels call no cell.
                    stack.enter_context(replaced(layer, "use_cudnn", False))
            yield

    def call_attributes(self, layer: Layer) -> tuple[str, str]:
        method = "quantized_call" if getattr(layer, "quantization_mode", None) else self.forward
        kinds = {row.kind for row in KERAS.rows_of(layer) if not row.inputs}
        activates = kinds & {"dense", *CONVOLUTIONS} and layer.activation is not activations.linear
        return method, "activation" if activates else ""

    def has_values(self) -> bool:
        return not private.in_symbolic_scope()

    def needs_view(self, param: Param, name: str | None) -> bool:
        layer, _, own = getattr(param, "path", "").rpartition("/")
        return bool(layer) and own.endswith(("kernel", "embeddings"))

    def weight_settings(self, param: Param) -> WeightSettings:
        return WeightSettings(
            is_overwritten=getattr(param, "overwrite_with_gradient", False),
            constraint=getattr(param, "constraint", None),
        )


def _widened_policy(policy: dtype_policies.DTypePolicy) -> dtype_policies.DTypePolicy:
    """Returns the same policy with float32 for half precision; `policy` itself if it has none."""
    if not isinstance(policy, dtype_policies.DTypePolicyMap):
        name = re.sub("(mixed_)?b?float16", "float32", policy.name)
        return policy if name == policy.name else dtype_policies.get(name)
    given = [policy.default_policy, *(policy[path] for path in policy)]
    default, *others = widened = list(map(_widened_policy, given))
    if widened == given:
        return policy
    return dtype_policies.DTypePolicyMap(default, dict(zip(policy, others)))


def _number(layer: Layer) -> int | None:
    """Returns the 7 of "dense_7", or None for a name that Keras did not make up."""
    stem = re.sub(r"_\d+$", "", layer.name)
    if stem.replace("_", "") != type(layer).__name__.lower().replace("_", ""):
        return None
    return int(layer.name[len(stem) + 1 :] or 0)


def _when_built(layer: Layer) -> int | None:
    """TensorFlow ends the identifier of each variable with a number that only rises."""
    names = map(private.unique_id, layer.weights)
    return min((int(x) for name in names for x in re.findall(r"_(\d+)$", name)), default=None)


def _sort_among(order: list[int], keys: Mapping[int, int | None]) -> None:
    """Sorts the items that have a key, within the places that they hold."""
    known = {item: key for item, key in keys.items() if key is not None}
    ranked = iter(sorted(known, key=known.__getitem__))
    order[:] = [next(ranked) if item in known else item for item in order]


def _attribute_names(layer: Layer) -> dict[int, str]:
    """Returns the public attribute paths of a layer's sublayers and variables, by their id."""
    names: dict[int, str] = {}

    def visit(path: str, value: object, depth: int) -> None:
        if isinstance(value, layers.Layer | keras.Variable):
            names.setdefault(id(value), path)
        elif depth and isinstance(value, Mapping | list | tuple):
            for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
                visit(f"{path}.{key}", item, depth - 1)

    for attribute, value in vars(layer).items():
        if not attribute.startswith("_"):
            visit(attribute, value, depth=3)
    return names
