"""The part of a backend that walks its framework's models, and watches their calls.

What the layers hold is in the framework's table, in `layers/tables/`.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import wraps
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from tlx_optim.common.aliases import Param, Tensor
from tlx_optim.common.copying import copy_values
from tlx_optim.layers.description import ModelTensor, Walker
from tlx_optim.layers.layer_settings import Layer
from tlx_optim.layers.layout import Sizes
from tlx_optim.layers.view import View
from tlx_optim.layers.viewing import ModelFacts, views_of

if TYPE_CHECKING:
    from tlx_optim.interface.backend import Backend

HALF = ("bfloat16", "float16")
#: Called with the inputs of a layer's call, and with its output.
Before = Callable[[Sequence[Tensor]], None]
After = Callable[[Tensor], None]
#: Takes the function in which a layer computes, and returns the one to call in its place.
CallWrapper = Callable[[Callable[..., Tensor]], Callable[..., Tensor]]
#: The members of a stack, each after its index along the stack's axes.
Members = Iterable[tuple[Sizes, np.ndarray]]
#: By the path of each layer's group in a file: the layer's name, and its tensors by their keys.
FilePlaces = tuple[dict[tuple[str, ...], str], dict[tuple[str, ...], dict[str, Param]]]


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
    constraint: Callable[[Tensor], Tensor] | None = None


_NO_SETTINGS = WeightSettings()


class Unstacked(NamedTuple):
    """A model as it would be if each of its stacks were one of its members."""

    model: Layer
    #: Its tensors, with the names and the order of the real model's. A member has no values.
    described: Sequence[ModelTensor]
    #: The axes along which each stack of the real model holds its members, by the tensor's name.
    stacks: Mapping[str, Sizes]


class WorkingCopy:
    """Stands for a model that cannot be changed. It has the same layers, and can be written.

    Everything reads and writes `model` as it does any other. Only a probe, and the result of a
    load, need a model of the user's kind.
    """

    models: Models
    model: Layer
    #: If only the model's weights are known, and not its layers: what the user must pass instead.
    why_no_layers: str = ""

    def result(self) -> object:
        """Returns a new model of the user's kind, with the values that the copy has now."""
        raise NotImplementedError

    def finish_load(self, written: Sequence[Param]) -> None:
        """Sets what depends on the tensors that a load has written, and was not in the file."""

    def run(self, probe: Callable[..., object]) -> object:
        """Calls `probe` with such a model, whose layers `Models.watching` sees as the copy's."""
        raise NotImplementedError


class Models(Walker):
    """Reads one framework's models. A subclass gives `model_type` and what `Walker` needs."""

    #: The framework whose names and layouts these models have, if it is not the backend.
    library: ClassVar[str | None] = None
    #: Whether a weight says that it is frozen. If not, it is frozen unless an optimizer has it.
    marks_frozen: ClassVar[bool] = True
    #: The base class of the framework's layers, and its `Sequential`.
    model_type: ClassVar[Any] = ()
    chain_type: ClassVar[Any] = ()
    #: The method in which a layer computes.
    forward: ClassVar[str] = "forward"
    #: The framework's objects for bfloat16 and float16, each with that for float32.
    half_dtypes: ClassVar[Sequence[tuple[object, object]]] = ()
    #: Whether a block of code can make a float32 model compute in half precision.
    has_autocast: ClassVar[bool] = False
    #: How the user gives values to the empty tensors that a load does not fill.
    how_to_fill: ClassVar[str] = ""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend

    def for_value(self, value: object) -> Models:
        """Returns the reader for a model, where the backend also runs another library's."""
        return self

    def working_copy(
        self, model: object, probe: Callable[..., object] | None, *, with_values: bool
    ) -> WorkingCopy | None:
        """Returns what stands for a model that cannot be changed, and None for anything else.

        `model` may be a container that begins with one. Without `with_values` the copy is only
        for an optimizer, which needs no more than the weights.
        """
        return None

    def is_model(self, value: object) -> bool:
        return isinstance(value, self.model_type)

    def is_chain(self, layer: Layer) -> bool:
        if not isinstance(layer, self.chain_type):
            return False
        return getattr(type(layer), self.forward) is getattr(self.chain_type, self.forward)

    def describe(self, model: Layer) -> list[ModelTensor]:
        """Returns what each parameter and buffer of a model is."""
        if not self.model_type:
            raise TypeError(f"{self.backend.name} has no models: pass a list or a dict of weights")
        return self.walk(model)

    def unstacked(self, model: Layer, described: Sequence[ModelTensor]) -> Unstacked | None:
        """Describes the members of a model's stacks. Returns None if it has no stack."""
        return None

    def leaves(self, tree: object, *, with_values: bool) -> list[tuple[str, Param]] | None:
        """Returns the weights of a nested container by their paths, or None if it is no tree."""
        return None

    def why_empty(self, tensor: Tensor) -> str | None:
        """For a tensor that has a shape but no memory yet, returns what to tell the user."""
        return None

    def why_unfillable(self, tensor: Tensor) -> str | None:
        """The same, but None for an empty tensor that `allocate` can make ready for a write."""
        return self.why_empty(tensor)

    def allocate(self, tensor: Tensor) -> None:
        """Makes an empty tensor ready to be written. It stays the same object."""
        raise NotImplementedError

    def empty_constants(self, model: Layer) -> list[str]:
        """Returns the names of what a model needs values for, and no file holds."""
        return []

    def write_members(self, tensor: Tensor, axes: Sizes, members: Members) -> None:
        """Overwrites a stack along `axes`. `members` has each of them once."""
        dtype, whole = self.backend.dtype(tensor), None
        for index, member in members:
            if whole is None:  # bfloat16 comes as float32, or as the backend's `numpy_bfloat16`.
                held = member.dtype if dtype == "bfloat16" else dtype
                whole = np.empty(self.backend.shape(tensor), held)
            place: Any = (*index, ...)  # With the dots, even a single value is a view.
            copy_values(np.moveaxis(whole, axes, range(len(axes)))[place], member)
        assert whole is not None
        self.backend.write(tensor, whole)

    def keys(self, item: ModelTensor) -> Sequence[str]:
        """Returns the names under which the framework's own files hold a tensor."""
        return item.paths

    def file_places(self, model: Layer) -> FilePlaces | None:
        """Returns where the framework's own files hold each tensor, if they number them."""
        return None

    def hub_entries(
        self, model: Layer, tensors: Mapping[tuple[str, ...], Sizes]
    ) -> list[dict[str, Any]]:
        """Returns a mapping's entries that make a model's tensors from those of its own files.

        They are only for a library that renames or rearranges tensors as it loads them. `tensors`
        has the shape of each, by its name and its other keys.
        """
        return []

    def refresh(self, layer: Layer) -> None:
        """Brings up to date what a layer derives from its tensors, after one was written."""

    def for_file(self, names: Sequence[str]) -> Models:
        """Returns the reader that described such a model for a checkpoint with these tensors."""
        return self

    def by_earlier_names(self, names: Sequence[str], params: list[Param]) -> list[Param] | None:
        """Returns `params` in the order of `names`, if an earlier release named them so."""
        return None

    # What the optimizer asks.

    def as_param(self, tensor: Param) -> Param:
        """Returns what an optimizer keeps of a model's weight."""
        return tensor

    def views(self, model: Layer, described: Sequence[ModelTensor]) -> dict[str, View]:
        """Returns what each tensor of a model is to a matrix rule, by its name."""
        shapes = {x.name: self.backend.shape(self.backend.unwrap(x.tensor)) for x in described}
        return views_of(described, shapes, self.facts(model))

    def facts(self, model: Layer) -> ModelFacts:
        """Returns what helps to tell the weights of a model's unknown layers apart."""
        return ModelFacts(self.layers(model), self.table.has_inputs_first)

    def needs_view(self, param: Param, name: str | None) -> bool:
        """Whether a bare weight shows that it is a layer's table, or holds its inputs first."""
        return False

    def weight_settings(self, param: Param) -> WeightSettings:
        return _NO_SETTINGS

    # What `precision.widen` asks.

    def can_widen(self, layer: Layer) -> bool:
        """False for a layer that would go on computing with its own tensors beside stand-ins."""
        return True

    def dtype_held(self, value: object) -> str | None:
        """Returns the dtype of a tensor or variable, and None for anything else."""
        tensor = self.backend.unwrap(value)
        return self.backend.dtype(tensor) if self.backend.is_tensor(tensor) else None

    def layers_to_widen(self, model: Layer) -> Iterable[Layer]:
        """Returns the model's layers, and any hidden ones that have a dtype of their own."""
        return self.layers(model).values()

    def widened(self, attribute: str, value: Any) -> object:
        """Returns float32 if a layer's attribute asks for half precision, and else `value`."""
        if isinstance(value, str):
            return "float32" if "dtype" in attribute and value in HALF else value
        pairs = self.half_dtypes
        return next((wide for x, wide in pairs if type(value) is type(x) and value == x), value)

    def stand_in(self, tensor: Param, dtype: str, undo: ExitStack) -> Param:
        """Returns a copy in `dtype`; or the same variable, which holds one until `undo` closes."""
        raise NotImplementedError(f"a probe cannot run {self.backend.name}'s models in float32")

    def without_autocast(self) -> AbstractContextManager[object]:
        return nullcontext()

    @contextmanager
    def wrapping_calls(self, layers: Sequence[Layer], wrap: CallWrapper) -> Iterator[None]:
        with ExitStack() as stack:
            for layer in layers:
                if call := getattr(layer, self.forward, None):
                    stack.enter_context(replaced(layer, self.forward, wrap(call)))
            yield

    # What a probe asks.

    def constants(self, model: Layer) -> Iterable[tuple[Layer, str, Tensor]]:
        """Returns the (layer, attribute, tensor) of each tensor that may be in no file."""
        return self.buffers(model)

    def buffers(self, model: Layer) -> Iterable[tuple[Layer, str, Tensor]]:
        """Returns the (layer, attribute, tensor) of each buffer that a call could replace."""
        return ()

    def probing(self) -> AbstractContextManager[object]:
        """Returns a context in which a model calls each of its layers with real values."""
        return nullcontext()

    def unfused(self, model: Layer) -> AbstractContextManager[object]:
        """Returns a context in which no layer does a sublayer's work in place of calling it."""
        return nullcontext()

    def has_values(self) -> bool:
        """False while the framework calls layers only to find their shapes."""
        return True

    def watching(self, layer: Layer, before: Before, after: After) -> AbstractContextManager[None]:
        """Returns a context that shows `before` the `inputs` of each call, and `after` the output.

        `before` may write the layer's tensors, and either may raise. Where an activation is an
        argument of the layer, the output is what goes into that.
        """
        method, activation = self.call_attributes(layer)
        forward, activate = getattr(layer, method), getattr(layer, activation, None)

        @wraps(forward)
        def watched(*args: object, **kwargs: object) -> Tensor:
            if not self.has_values():
                return forward(*args, **kwargs)
            before(self.inputs(layer, args, kwargs))
            is_reported = False

            def reported(output: Tensor) -> Tensor:
                nonlocal is_reported
                if not is_reported:
                    is_reported = True
                    after(output)
                return output

            if activate is None:
                return reported(forward(*args, **kwargs))
            with replaced(layer, activation, lambda x: activate(reported(x))):
                return reported(forward(*args, **kwargs))

        return replaced(layer, method, watched)

    def being_called(self, layer: Layer) -> Layer:
        """During `before`, returns the copy of a watched layer that a scan has made, or itself."""
        return layer

    def call_attributes(self, layer: Layer) -> tuple[str, str]:
        """Returns the names of the method in which a layer computes, and of its activation."""
        return self.forward, ""

    def inputs(
        self, layer: Layer, args: Sequence[Tensor], kwargs: Mapping[str, Tensor]
    ) -> Sequence[Tensor]:
        """Returns what a call works on: one tensor, or attention's query, key and value."""
        stand_ins = next((row.inputs for row in self.table.rows_of(layer)), {})
        if args and not stand_ins:
            return args[:1]
        names = _argument_names(type(layer), self.forward)
        given = dict(zip(names, args)) | dict(kwargs)
        first = [*args, *(given[name] for name in names if name in given), *kwargs.values()][:1]
        if not (stand_ins and first):
            return first

        def argument(name: str) -> Tensor:
            if given.get(name) is not None:
                return given[name]
            return first[0] if stand_ins[name] == name else argument(stand_ins[name])

        return list(map(argument, stand_ins))


def check_takes_the_model(probe: Callable[..., object]) -> None:
    """Raises a TypeError unless `probe` is fit for a model that cannot be changed."""
    try:
        inspect.signature(probe).bind(None)
    except TypeError:
        raise TypeError(
            "this model cannot be changed, so probe must be a function that takes a model and runs "
            "it on one batch, such as lambda model: model(x)"
        ) from None


def _argument_names(layer_type: type, method: str) -> list[str]:
    """A subclass that takes only `*args` and `**kwargs` is assumed to hand them to its base."""
    for base in layer_type.__mro__:
        function = vars(base).get(method)
        if inspect.isfunction(function):
            _, *parameters = inspect.signature(function).parameters.values()
            names = [x.name for x in parameters if x.kind <= x.POSITIONAL_OR_KEYWORD]
            if names:
                return names
    return []


@contextmanager
def replaced(layer: Layer, attribute: str, value: object) -> Iterator[None]:
    """Sets an attribute for a while, without the `__setattr__` by which frameworks track layers."""
    own = layer.__dict__
    earlier = {attribute: own[attribute]} if attribute in own else {}
    own[attribute] = value
    try:
        yield
    finally:
        del own[attribute]
        own.update(earlier)


def keep_attributes(holder: object, undo: ExitStack) -> None:
    """When `undo` closes, `holder` has the attributes that it has now, and no others."""
    undo.callback(vars(holder).update, dict(vars(holder)))
    undo.callback(vars(holder).clear)
