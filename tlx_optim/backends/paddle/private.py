"""The parts of Paddle that tlx_optim needs and that Paddle does not make public."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import paddle
from paddle import _C_ops
from paddle.base.dygraph.base import in_to_static_mode, to_static_mode_guard
from paddle.base.framework import EagerParamBase
from paddle.jit import marker
from paddle.jit.dy2static.program_translator import ProgramTranslator
from paddle.nn.utils import spectral_norm_hook, weight_norm_hook
from paddle.pir.core import _convert_into_value

from tlx_optim.common import versions
from tlx_optim.common.aliases import Tensor

if versions.is_at_least("paddle", "3.3"):
    from paddle.jit.dy2static.parameter_recorder import _global_parameter_recorder
else:
    from paddle.jit.pir_dy2static.parameter_recorder import _global_parameter_recorder

# Tensors

#: Paddle's kernels by name, such as `kernels.adamw_`.
kernels = _C_ops
#: Whether a tensor has memory. One that has been cleared has none, and keeps its shape.
has_memory = paddle.Tensor._is_initialized
#: `.grad` itself, or None. The property warns, and converts a sparse gradient.
grad_of = paddle.Tensor._grad_ivar
#: Makes a tensor the `.grad` of a weight, with no copy.
share_as_grad = paddle.Tensor._copy_gradient_from
#: Tells autograd that a tensor has been written to.
mark_written = paddle.Tensor._bump_inplace_version
#: The values of a sparse gradient.
values_of_rows = paddle.Tensor._get_tensor_from_selected_rows
#: A view of the rows from `start` to `stop`. A slice is a copy where stride kernels are off.
view_of_rows = paddle.Tensor._slice


def copy_to(tensor: Tensor, place: Any) -> Tensor:
    return tensor._copy_to(place, True)


def is_flag_set(name: str) -> bool:
    """False too if this release has no such flag, where `paddle.get_flags` would raise."""
    flags = paddle.base.core.globals()
    return name in flags and bool(flags[name])


# paddle.jit.to_static

#: Sets the hook by which the compiler sees Python frames, and returns the one that it replaces.
swap_frame_hook = paddle.framework.core.set_eval_frame
#: The value that stands for an eager tensor in the program being built.
as_program_value = _convert_into_value


def break_graph_at(function: Callable[..., Any]) -> None:
    marker.force_dynamic(function)
    marker.not_to_static(function)
    paddle.framework.core.eval_frame_skip_file_prefix((function.__code__.co_filename,))


def is_building_program() -> bool:
    return not paddle.in_dynamic_mode() and in_to_static_mode()


@contextmanager
def outside_program() -> Iterator[None]:
    """A block in which operations run at once, although a program is being built."""
    with to_static_mode_guard(False), paddle.base.dygraph.guard():
        yield


def tensors_in_programs() -> Iterator[Tensor]:
    """The eager tensors that the programs being built have read."""
    for tensors in _global_parameter_recorder.params_dict.values():
        yield from tensors


def is_to_static_enabled() -> bool:
    return ProgramTranslator().enable_to_static


# Layers and optimizers

#: The hooks of Paddle's norms of a weight. Each has a `name` and a `dim`.
NORMS: dict[type, str] = {
    weight_norm_hook.WeightNorm: "weight_norm",
    spectral_norm_hook.SpectralNorm: "spectral_norm",
}


class Attributes:
    """Reads what Paddle keeps under an underscore: `Attributes(layer).epsilon` is its `_epsilon`.

    Layers and optimizers keep most of their arguments so, and a few under the plain name.
    """

    def __init__(self, owner: object) -> None:
        self._owner = owner

    def __getattr__(self, name: str) -> Any:
        return getattr(self._owner, f"_{name}" if f"_{name}" in vars(self._owner) else name)


def is_saved_buffer(layer: paddle.nn.Layer, name: str) -> bool:
    return name not in layer._non_persistable_buffer_names_set


def forward_pre_hooks(layer: paddle.nn.Layer) -> Iterable[Any]:
    return layer._forward_pre_hooks.values()


@contextmanager
def without_norm_hooks(layer: paddle.nn.Layer) -> Iterator[list[Any]]:
    """A block in which a call of `layer` skips the hooks of `NORMS`. Yields those."""
    hooks = layer._forward_pre_hooks
    norms = {key: hook for key, hook in hooks.items() if type(hook) in NORMS}
    try:
        hooks.update(dict.fromkeys(norms, lambda *_: None))
        yield list(norms.values())
    finally:
        hooks.update(norms)


def is_parameter(tensor: Tensor) -> bool:
    return isinstance(tensor, EagerParamBase)


def parameter_like(parameter: Tensor, value: Tensor) -> Tensor:
    """A new parameter that holds `value`, and is trained if `parameter` is."""
    return EagerParamBase.from_tensor(value, trainable=not parameter.stop_gradient)


def is_lazy(tensor: Tensor) -> bool:
    """Whether it is a parameter that was made under `LazyGuard`, and has no values yet."""
    is_deferred = is_parameter(tensor) and tensor._init_func is not None
    return is_deferred and not has_memory(tensor)
