"""The part of a backend that knows its framework's models."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import wraps
from typing import Any, ClassVar, NamedTuple

from tlx_optim.common.aliases import Param
from tlx_optim.interface.parts import Part
from tlx_optim.layers.anatomies import QKV
from tlx_optim.layers.description import ModelTensor, Walker
from tlx_optim.layers.view import View
from tlx_optim.layers.viewing import Layers, views_of

Before = Callable[[Sequence[Any]], None]
After = Callable[[Any], None]


class WeightSettings(NamedTuple):
    """What a framework attaches to a weight for its own optimizers."""

    lr_scale: float = 1.0
    #: The name of its class, and its coefficient if it is an L2 penalty.
    regularizer: str | None = None
    l2_penalty: float | None = None
    is_clipped: bool = True
    #: Whether its gradient is to become its value.
    is_overwritten: bool = False
    #: The function that its value goes through after each update.
    constraint: Callable[[Any], Any] | None = None


_NO_SETTINGS = WeightSettings()


class Models(Part, Walker):
    role = "models"
    #: The framework whose names and layouts these models have, if it is not the backend.
    library: ClassVar[str | None] = None
    #: Whether a weight says that it is frozen. Else it is, unless an optimizer has it.
    marks_frozen: ClassVar[bool] = True
    #: Whether its dense layers hold their matrices as (in, out).
    has_inputs_first: ClassVar[bool] = False
    #: The base of the framework's layers.
    model_type: ClassVar[Any] = ()
    #: The framework's `Sequential`.
    chain_type: ClassVar[Any] = ()
    #: The method in which a layer computes.
    forward: ClassVar[str] = "forward"
    #: The layers that take a query, a key and a value.
    attention_types: ClassVar[Any] = ()
    #: Which of those stands in for one that a call leaves out, in turn.
    attention_defaults: ClassVar[Mapping[str, str]] = {"key": "query", "value": "query"}

    def is_model(self, value: Any) -> bool:
        return isinstance(value, self.model_type)

    def is_chain(self, layer: Any) -> bool:
        if not isinstance(layer, self.chain_type):
            return False
        return getattr(type(layer), self.forward) is getattr(self.chain_type, self.forward)

    def why_empty(self, tensor: Any) -> str | None:
        """For a tensor that has a shape but no memory yet: that, and how to give it some."""
        return None

    def describe(self, model: Any) -> list[ModelTensor]:
        if not self.model_type:
            raise TypeError(f"{self.backend.name} has no models: pass a list or a dict of weights")
        return self.walk(model)

    def leaves(self, tree: Any, *, with_values: bool) -> list[tuple[str, Param]] | None:
        """The weights of a nested container by their paths, where the framework has such trees."""
        return None

    def for_file(self, names: Sequence[str]) -> "Models":
        """What described such a model when a checkpoint with these tensors was written."""
        return self

    def by_earlier_names(self, names: Sequence[str], params: list[Param]) -> list[Param] | None:
        """`params` in the order of `names`, if those are as an earlier release gave them."""
        return None

    def views(self, model: Any, described: Sequence[ModelTensor]) -> dict[str, View]:
        """What each tensor of a model is to a matrix rule, by its name."""
        shapes = {x.name: self.backend.shape(self.backend.unwrap(x.tensor)) for x in described}
        return views_of(described, shapes, self._facts(self.layers(model)))

    def _facts(self, layers: Mapping[str, Any]) -> Layers:
        equations = {name: x for name, layer in layers.items() if (x := self.equation(layer))}
        return Layers(layers, self.output_layers(layers), equations, self.has_inputs_first)

    def output_layers(self, layers: Mapping[str, Any]) -> list[str]:
        """The names of those that the model declares as its outputs over a vocabulary."""
        return []

    def equation(self, layer: Any) -> str | None:
        """The einsum that a layer takes of its input and its kernel, if it is such a layer."""
        return None

    def needs_view(self, param: Param, name: str | None) -> bool:
        """Whether a weight shows that it is a layer's, and that it is no matrix with out first."""
        return False

    def weight_settings(self, param: Param) -> WeightSettings:
        return _NO_SETTINGS

    def settings(self, layer: Any) -> dict[str, Any]:
        """What decides a layer's function besides its tensors. docs/layers.md lists them."""
        return {}

    def keys(self, item: ModelTensor) -> Sequence[str]:
        """The names under which the framework's own files hold a tensor."""
        return item.paths

    def buffers(self, model: Any) -> Iterable[tuple[Any, str, Any]]:
        """The (layer, attribute, tensor) of each buffer that a forward pass could replace."""
        return ()

    def refresh(self, layer: Any) -> None:
        """Bring up to date what a layer derives from its tensors, after one was written."""

    def inputs(self, layer: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Sequence[Any]:
        """What a call gives a layer to work on: one tensor, or attention's query, key and value."""
        attends = isinstance(layer, self.attention_types)
        if args and not attends:
            return args[:1]
        names = _argument_names(type(layer), self.forward)
        given = dict(zip(names, args)) | dict(kwargs)
        first = [*args, *(given[name] for name in names if name in given), *kwargs.values()][:1]
        if not (attends and first):
            return first
        given.setdefault("query", first[0])
        for name, default in self.attention_defaults.items():
            if given.get(name) is None:
                given[name] = given[default]
        return [given[name] for name in QKV]

    def unfused(self, model: Any) -> AbstractContextManager[Any]:
        """While it lasts, no layer of `model` does a sublayer's work in place of calling it."""
        return nullcontext()

    def probing(self) -> AbstractContextManager[Any]:
        """The context in which a model calls each of its layers, with tensors that have values."""
        return nullcontext()

    def watching(self, layer: Any, before: Before, after: After) -> AbstractContextManager[None]:
        """Show `before` the `inputs` of each call, and `after` the output.

        `before` may write the layer's tensors, and either may raise. Where an activation is an
        argument of the layer, the output is what goes into that.
        """
        forward = getattr(layer, self.forward)

        @wraps(forward)
        def watched(*args: Any, **kwargs: Any) -> Any:
            before(self.inputs(layer, args, kwargs))
            after(output := forward(*args, **kwargs))
            return output

        return replaced(layer, self.forward, watched)


def _argument_names(layer_type: type, method: str) -> list[str]:
    """A subclass that takes only `*args` and `**kwargs` is assumed to hand them to its base."""
    for base in layer_type.__mro__:
        if inspect.isfunction(function := vars(base).get(method)):
            _, *parameters = inspect.signature(function).parameters.values()
            if names := [x.name for x in parameters if x.kind <= x.POSITIONAL_OR_KEYWORD]:
                return names
    return []


@contextmanager
def replaced(layer: Any, attribute: str, value: Any) -> Iterator[None]:
    """Behind the back of `__setattr__`, with which frameworks track what a layer holds."""
    own = vars(layer)
    earlier = {attribute: own[attribute]} if attribute in own else {}
    own[attribute] = value
    try:
        yield
    finally:
        del own[attribute]
        own.update(earlier)
