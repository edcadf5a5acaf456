"""Watches layers that compute in `__call__`, which Python looks up on the class."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial, wraps

from tlx_optim.common.aliases import Tensor
from tlx_optim.interface.models import After, Before, CallWrapper, Models
from tlx_optim.layers.layer_settings import Layer

#: The attribute that marks a watched layer, and so also the copies that transformations make.
_WATCH = "_tlx_optim_watch"
Method = Callable[..., Tensor]


@dataclass(eq=False, repr=False)
class _Watch:
    layer: Layer
    before: Before
    after: After
    #: The layer, or the copy of it, whose call began last.
    called: Layer = None


class CallableModels(Models):
    """Replaces `__call__` of the layers' classes for a while, as no attribute of a layer would."""

    forward = "__call__"

    def hides_values(self, args: Sequence[Tensor], kwargs: Mapping[str, Tensor]) -> bool:
        """Whether a call is under vmap or the like. Its layer is then judged by what follows."""
        raise NotImplementedError

    def update_copy(self, copy: Layer, original: Layer) -> None:
        """Gives a copy that a transformation has made the weights that `before` has written."""

    def watched_output(self, layer: Layer, output: Tensor) -> Tensor:
        """Returns the part of a call's result that `after` gets."""
        return output

    @contextmanager
    def wrapping_calls(self, layers: Sequence[Layer], wrap: CallWrapper) -> Iterator[None]:
        def wrapped(call: Method) -> Method:
            return wraps(call)(lambda layer, /, *a, **k: wrap(partial(call, layer))(*a, **k))

        with ExitStack() as stack:
            for cls in {base for layer in layers for base in type(layer).__mro__}:
                if inspect.isfunction(call := vars(cls).get("__call__")):
                    _replace_call(cls, wrapped(call), stack)
            yield

    @contextmanager
    def watching(self, layer: Layer, before: Before, after: After) -> Iterator[None]:
        cls = type(layer)
        with ExitStack() as stack:
            # The first layer of each class replaces the method for all.
            if callable(layer) and getattr(cls.__call__, "watches", None) is not cls:
                _replace_call(cls, self._watched(cls, cls.__call__), stack)
            layer.__dict__[_WATCH] = _Watch(layer, before, after)
            stack.callback(lambda: layer.__dict__.pop(_WATCH, None))
            yield

    def being_called(self, layer: Layer) -> Layer:
        return vars(layer)[_WATCH].called

    def _watched(self, cls: type, call: Method) -> Method:
        @wraps(call)
        def watched(layer: Layer, *args: Tensor, **kwargs: Tensor) -> Tensor:
            watch = vars(layer).get(_WATCH)
            if watch is None or type(layer) is not cls or self.hides_values(args, kwargs):
                return call(layer, *args, **kwargs)
            watch.called = layer
            watch.before(self.inputs(layer, args, kwargs))
            if layer is not watch.layer:
                self.update_copy(layer, watch.layer)
            output = call(layer, *args, **kwargs)
            watch.after(self.watched_output(layer, output))
            return output

        watched.watches = cls  # type: ignore[attr-defined]
        return watched


def _replace_call(cls: type, method: Method, undo: ExitStack) -> None:
    if "__call__" in vars(cls):
        undo.callback(setattr, cls, "__call__", vars(cls)["__call__"])
    else:
        undo.callback(delattr, cls, "__call__")
    cls.__call__ = method  # type: ignore[method-assign]
