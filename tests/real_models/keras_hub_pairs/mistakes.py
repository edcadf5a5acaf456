"""Mistakes to plant in keras-hub's side of a pair, and the layers at which each must first show.

Those layers are measured: the backbone runs with the right weights, with and without the mistake.
"""

import inspect
import re
from contextlib import ExitStack
from functools import partial, wraps
from typing import NamedTuple
from unittest import mock

import keras
import numpy as np

import tlx_optim
from tests.real_models.keras_hub_pairs.pair import LIMIT, difference


def _layers(layer, name=""):
    """Yields each layer with the name that tlx_optim gives it, which `Comparison.first` uses."""
    yield name, layer
    models = tlx_optim.get_backend("tensorflow").models.for_value(layer)
    for key, child in models.children(layer):
        yield from _layers(child, f"{name}.{models.label(layer, key, child)}".lstrip("."))


def _having(model, attribute):
    return list(dict.fromkeys(x for _, x in _layers(model) if attribute in vars(x)))


def _attention(model):
    return list(dict.fromkeys(x for _, x in _layers(model) if "Attention" in type(x).__name__))


def _setting(layer, **values):
    return mock.patch.dict(vars(layer), values)


def _editing_call(layer, edit):
    """`edit` changes the dict of a call's arguments before the layer sees them."""
    call = layer.call

    @wraps(call)
    def edited(*args, **kwargs):
        bound = inspect.signature(call).bind(*args, **kwargs)
        edit(bound.arguments)
        return call(*bound.args, **bound.kwargs)

    return _setting(layer, call=edited)


# Each mistake takes a backbone, and returns the patches that plant it: none if it does not apply.


def rope_base(model):
    """Every rotary embedding has five times the base."""
    layers = [x for x in _having(model, "max_wavelength") if "Rotary" in type(x).__name__]
    return [_setting(layer, max_wavelength=5 * layer.max_wavelength) for layer in layers]


def eps(model):
    """Every norm has Keras's default of 1e-3, or more if that is the right one."""
    norms = filter(_own_weights, _having(model, "epsilon"))
    return [_setting(norm, epsilon=max(1e-3, 100 * norm.epsilon)) for norm in norms]


def one_eps(model):
    """Only one norm in the middle has that eps, which moves the output by about 3e-4."""
    patches = eps(model)
    return patches[len(patches) // 2 :][:1]


def activation(model):
    """Every SiLU is a GELU, and every GELU or ReLU is a SiLU."""
    gelu, silu = keras.activations.gelu, keras.activations.silu
    patches = []
    for module in (keras.activations, keras.ops, keras.ops.nn):
        patches.append(mock.patch.object(module, "gelu", lambda x, approximate=False: silu(x)))
        patches.append(mock.patch.object(module, "silu", gelu))
    for layer in _having(model, "activation"):
        name = getattr(layer.activation, "__name__", "")
        if re.search("gelu|relu|silu", name):
            patches.append(_setting(layer, activation=gelu if name == "silu" else silu))
    return patches


def mask(model):
    """No attention layer has a causal mask. If the first should have none, it has one."""

    def edit(layer, arguments):
        given = arguments.get("attention_mask")
        values = np.ones(1) if given is None else np.asarray(given).astype("float32")
        is_additive = values.max() == 0
        if values.min() < values.max():
            arguments["attention_mask"] = keras.ops.full_like(given, 0 if is_additive else 1)
        # Other layers that are given no mask do not say which form of one they take.
        elif layer is layers[0] and (
            values.ndim > 2 or type(layer) is keras.layers.MultiHeadAttention
        ):
            batch, length, _ = next(iter(arguments.values())).shape
            causal = np.tril(np.ones((batch, length, length), bool))
            causal = causal[:, None] if values.ndim == 4 else causal
            causal = np.where(causal, 0, -1e9) if is_additive else causal
            arguments["attention_mask"] = keras.ops.cast(causal, getattr(given, "dtype", "bool"))

    layers = [
        x for x in _attention(model) if "attention_mask" in inspect.signature(x.call).parameters
    ]
    return [_editing_call(layer, partial(edit, layer)) for layer in layers]


def attention_scale(model):
    """The last attention layer does not divide its scores by the root of a head's size."""
    names = "_inv_norm_factor", "inv_norm_factor", "_inverse_sqrt_key_dim", "scaling", "scale"
    return [
        _setting(layer, **{name: 1.0})
        for layer in _attention(model)
        for name in names
        if isinstance(vars(layer).get(name), float)
    ][-1:]


def embedding_scale(model):
    """A Gemma does not multiply its embeddings by the root of its width."""

    def edit(arguments):
        name, x = next(iter(arguments.items()))
        arguments[name] = x / x.shape[-1] ** 0.5

    blocks = getattr(model, "transformer_layers", None) or getattr(model, "encoder_layers", [])
    return [_editing_call(x, edit) for x in blocks[:1] if "Gemma" in type(model).__name__]


def experts(model):
    """The router sends the first expert's tokens to the second, and the second's to the first."""
    top_k = keras.ops.top_k

    def swapped(*args, **kwargs):
        values, chosen = top_k(*args, **kwargs)
        return values, keras.ops.where(chosen < 2, 1 - chosen, chosen)

    has_experts = getattr(model, "num_experts", None)
    return [mock.patch.object(keras.ops, "top_k", swapped)] if has_experts else []


#: Each mistake, and the words by which a message would blame it.
MISTAKES = {
    rope_base: r"rope|rotary",
    eps: r"\beps",
    one_eps: r"\beps",
    activation: r"activation|gelu|relu|silu",
    mask: r"mask|causal|window",
    attention_scale: r"scal(e|ing)|factor",
    embedding_scale: r"scal(e|ing)|factor",
    experts: r"expert|rout(er|ing)",
}
#: keras-hub does these between layers, and transformers in the first layer of this name.
_INSIDE_THE_SOURCE = {embedding_scale: r"token_embedding$", experts: r"experts?(_bank)?$"}
_INSIDE_THE_SOURCE[activation] = r"linear_attn\.norm$"  # A gated norm.
_NEVER_PLANTED = r"padding|pooling|residual|training mode|stride|dilation|interleav|1 \+ w"


class Verdict(NamedTuple):
    """What `load` made of a planted mistake."""

    change: float  # Of the backbone's output, by the mistake.
    expected: list  # The layers at which the mistake may first be reported.
    message: str | None  # None if the port was accepted.
    first: str | None
    false_causes: list

    @property
    def place(self):
        """Is "named" if a later layer is reported, with the right one as not comparable."""
        if self.first in self.expected:
            return "yes"
        uncompared = (self.message or "").partition("could not compare")[2]
        return "named" if any(repr(name) in uncompared for name in self.expected) else "no"


class Planter:
    """Plants mistakes in a pair, which must port without them, or a refusal shows nothing."""

    def __init__(self, pair):
        self.pair, self._fresh = pair, pair.target.get_weights()
        pair.port()
        if not pair.error() <= pair.limit:
            raise ValueError("The port is wrong even without a mistake.")
        self._right = pair.in_float32(pair.target)
        self._calls = _recorded(pair, self._right, [])

    def plant(self, mistake):
        """Returns the `Verdict`, or None if the mistake does not change this model's output."""
        patches = mistake(self._right)
        calls = _recorded(self.pair, self._right, patches) if patches else self._calls
        change = difference(self._calls[-1].outputs, calls[-1].outputs)
        if change <= LIMIT:
            return None
        expected = self._first_to_show(calls, _INSIDE_THE_SOURCE.get(mistake))
        self.pair.target.set_weights(self._fresh)
        with ExitStack() as stack:
            for patch in mistake(self.pair.target):
                stack.enter_context(patch)
            try:
                self.pair.port()
            except ValueError as error:
                first = getattr(getattr(error, "comparison", None), "first", None)
                message = str(error).splitlines()[-1]
                return Verdict(change, expected, message, first, _false_causes(mistake, message))
        return Verdict(change, expected, None, None, [])

    def _first_to_show(self, calls, pattern):
        """Returns the layers from the first that the mistake touches to the first that is off."""
        names = [name for name, _ in _layers(self.pair.target)] + ["output"]
        called = (names[place] for call in calls for place in call.places)
        found = [name for name in called if pattern and re.search(pattern, name)][:1]
        for right, wrong in zip(self._calls, calls, strict=True):
            error = difference(right.outputs, wrong.outputs)
            if max(error, difference(right.inputs, wrong.inputs)) > LIMIT / 10:
                found += [names[place] for place in wrong.places]
            # A layer with an activation as its argument is compared before that.
            if error > LIMIT and not wrong.activates:
                break
        return list(dict.fromkeys(found))


class _Call(NamedTuple):
    places: list  # In `_layers`: of the layer, and of a MultiHeadAttention that it is part of.
    inputs: list
    outputs: list
    activates: bool = False


def _own_weights(layer):
    return layer._trainable_variables or layer._non_trainable_variables


def _recorded(pair, model, patches):
    """Returns the calls of the layers that have weights, as they end, and then the probe's."""
    calls, layers = [], [layer for _, layer in _layers(model)]
    wholes = [x for x in layers if isinstance(x, keras.layers.MultiHeadAttention)]

    def tensors(value):
        return [x for x in keras.tree.flatten(value) if keras.ops.is_tensor(x)]

    def recording(layer):
        call = layer.call
        owners = [layer, *(x for x in wholes if layer in x._layers)]
        activates = getattr(layer, "activation", None) not in (None, keras.activations.linear)
        activates = activates and hasattr(layer, "kernel")

        @wraps(call)
        def recorded(*args, **kwargs):
            output = call(*args, **kwargs)
            places = [layers.index(owner) for owner in owners]
            calls.append(_Call(places, tensors((args, kwargs))[:1], tensors(output)[:1], activates))
            return output

        return _setting(layer, call=recorded)

    with ExitStack() as stack:
        for patch in patches:
            stack.enter_context(patch)
        for layer in dict.fromkeys(filter(_own_weights, layers[1:])):
            stack.enter_context(recording(layer))
        outputs = pair.target_probe(model=model)()
    return [*calls, _Call([len(layers)], [], outputs)]


def _false_causes(mistake, message):
    """Returns the words of a message that blame something else. Names of layers do not count."""
    prose = re.sub(r"(?<!\w)'[^']*'", "", message).lower()
    others = [words for words in MISTAKES.values() if words != MISTAKES[mistake]]
    blamed = re.finditer("|".join([*others, _NEVER_PLANTED]), prose)
    return sorted({match[0] for match in blamed})
