"""Gradient clips, and the base of users' own gradient hooks."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from tlx_optim.common import arguments
from tlx_optim.common.aliases import Gradient, Tensor
from tlx_optim.common.signals import uninterrupted
from tlx_optim.interface.backend import Backend
from tlx_optim.interface.registry import backend_of
from tlx_optim.ir.programs import JOINT_NORM, clip_program
from tlx_optim.ir.trace import Ops, Value
from tlx_optim.kernels.choice import kernels_of
from tlx_optim.weights import check_float, check_tensor

_NORM_GUARD = 1e-6


class GradClip:
    """Maps a list of gradients to a list of gradients, on any backend.

    Wrap a function, or subclass it and define `__call__`. An optimizer passes it copies of the
    gradients that are not None.

    Args:
        fn: Takes that list, and returns one dense tensor of the same shape for each. A subclass
            with its own `__call__` needs none.

    Example:
        >>> import numpy as np, tlx_optim
        >>> centered = tlx_optim.GradClip(lambda grads: [g - g.mean() for g in grads])
        >>> w = np.zeros(2)
        >>> tlx_optim.SGD(1.0, grad_clip=centered).apply_gradients([(np.array([1.0, 3.0]), w)])
        >>> w
        array([ 1., -1.])
    """

    def __init__(self, fn: Callable[[list[Gradient]], Iterable[Gradient]] | None = None) -> None:
        if not callable(fn) and type(self).__call__ is GradClip.__call__:
            raise TypeError(f"GradClip takes a function of a list of gradients, got {fn!r}")
        self._fn = fn

    def __call__(self, grads: list[Gradient]) -> Iterable[Gradient]:
        assert self._fn is not None
        return self._fn(grads)


class TracedClip(GradClip):
    """A clip written in a rule's operations, so that a kernel can fold it into the update."""

    def _transform(self, ops: Ops, g: Value, global_norm: Value) -> Value:
        raise NotImplementedError

    def __call__(self, grads: Iterable[Gradient]) -> list[Gradient]:
        """Clipped copies, in the same dtypes. A None stays None."""
        result = list(grads)
        places = [place for place, grad in enumerate(result) if grad is not None]
        if not places:
            return result
        backend = backend_of(result[places[0]])
        for place in places:
            check_tensor(backend, result[place], f"gradient {place}")
            check_float(backend, result[place], f"gradient {place}")
            if backend.is_sparse(result[place]):
                raise TypeError(f"gradient {place} is sparse: pass the clip as grad_clip= instead")
        present = [result[place] for place in places]
        with uninterrupted(), backend.updating():
            norm = self._measure(backend.global_norm, present)
            for place, clipped in zip(places, self._apply(backend, present, norm)):
                result[place] = backend.cast(clipped, backend.dtype(result[place]))
        return result

    def _measure(
        self, global_norm: Callable[[list[Gradient], float], Tensor], grads: list[Gradient]
    ) -> Tensor:
        """The global norm that `_transform` reads, if it reads one."""
        return None

    def _apply(
        self, backend: Backend, grads: list[Gradient], global_norm: Tensor
    ) -> list[Gradient]:
        """The clipped gradients, in the dtype that they are computed in."""
        program = clip_program(self._transform)
        alike = defaultdict(list)
        for place, grad in enumerate(grads):
            alike[backend.dtype(grad), backend.device(grad)].append(place)
        clipped: dict[int, Gradient] = {}
        for places in alike.values():
            column = [grads[place] for place in places]
            results = kernels_of(backend).execute(
                program.code, [column, column], program.scalars({JOINT_NORM: global_norm})
            )
            clipped.update(zip(places, results))
        return [clipped[place] for place in range(len(grads))]

    def _config(self: Any) -> dict[str, Any]:
        return {"type": type(self).__name__} | without_infinities(dataclasses.asdict(self))

    def _set(self, name: str, **bounds: float) -> None:
        """Check the field `name`. It may be infinite, the usual way to only measure the norm."""
        value = arguments.real(name, getattr(self, name), finite=False, **bounds)
        object.__setattr__(self, name, value)


def without_infinities(config: dict[str, Any]) -> dict[str, Any]:
    """JSON has no infinity, so a config holds it as text."""
    return {key: str(x) if type(x) is float and math.isinf(x) else x for key, x in config.items()}


def _shrunk(ops: Ops, g: Value, norm: Value, threshold: float) -> Value:
    if threshold == math.inf:
        return g
    return ops.minimum(threshold / (norm + _NORM_GUARD), 1) * g


@dataclass(frozen=True)
class ClipGradByValue(TracedClip):
    """Holds every element of every gradient between two bounds.

    Args:
        clip_min: The lower bound; `-math.inf` for none.
        clip_max: The upper bound; `math.inf` for none.

    Example:
        >>> import numpy as np, tlx_optim
        >>> tlx_optim.ClipGradByValue(-1, 1)([np.array([0.5, -3.0])])
        [array([ 0.5, -1. ])]
    """

    clip_min: float = -1.0
    clip_max: float = 1.0

    def __post_init__(self) -> None:
        self._set("clip_min", below=math.inf)
        self._set("clip_max", at_least=self.clip_min, above=-math.inf)

    def _transform(self, ops: Ops, g: Value, global_norm: Value) -> Value:
        return ops.minimum(ops.maximum(g, self.clip_min), self.clip_max)


@dataclass(frozen=True)
class ClipGradByNorm(TracedClip):
    """Scales each gradient on its own, by min(1, clip_norm / (norm + 1e-6)).

    Args:
        clip_norm: The largest 2-norm that a gradient may have.

    Example:
        >>> import numpy as np, tlx_optim
        >>> clip = tlx_optim.ClipGradByNorm(1.0)
        >>> [g.round(3) for g in clip([np.array([3.0, 4.0]), np.array([0.5])])]
        [array([0.6, 0.8]), array([0.5])]
    """

    clip_norm: float = 0.1

    def __post_init__(self) -> None:
        self._set("clip_norm", above=0)

    def _transform(self, ops: Ops, g: Value, global_norm: Value) -> Value:
        return _shrunk(ops, g, ops.norm(g), self.clip_norm)


@dataclass(frozen=True)
class ClipByGlobalNorm(TracedClip):
    """Scales all gradients by one factor, min(1, clip_norm / (joint norm + 1e-6)).

    The optimizer's `grad_norm` then has the joint norm from before the clip.

    Args:
        clip_norm: The largest joint norm. With `math.inf` it only measures.
        norm_type: The order of the norm: 1, 2, or `math.inf`, also as "inf".

    Example:
        >>> import numpy as np, tlx_optim
        >>> opt = tlx_optim.SGD(1.0, grad_clip=tlx_optim.ClipByGlobalNorm(1.0))
        >>> weights = [np.zeros(1), np.zeros(1)]
        >>> opt.apply_gradients(zip([np.array([3.0]), np.array([4.0])], weights))
        >>> opt.grad_norm, np.round(weights, 3).tolist()
        (5.0, [[-0.6], [-0.8]])
    """

    clip_norm: float
    norm_type: float = 2

    def __post_init__(self) -> None:
        self._set("clip_norm", above=0)
        order: Any = self.norm_type
        if isinstance(order, str) and order.strip().lower() == "inf":
            order = math.inf
        if isinstance(order, bool) or order not in (1, 2, math.inf):
            raise ValueError(f"norm_type must be 1, 2 or inf, got {self.norm_type!r}")
        object.__setattr__(self, "norm_type", order if order == math.inf else int(order))

    def _measure(
        self, global_norm: Callable[[list[Gradient], float], Tensor], grads: list[Gradient]
    ) -> Tensor:
        return global_norm(grads, self.norm_type)

    def _transform(self, ops: Ops, g: Value, global_norm: Value) -> Value:
        return _shrunk(ops, g, global_norm, self.clip_norm)


BUILT_IN_CLIPS = (ClipGradByValue, ClipGradByNorm, ClipByGlobalNorm)
CLIPS_BY_NAME = {clip.__name__: clip for clip in BUILT_IN_CLIPS}

#: One hook or a list of them. A bare function gets the weights and edits their `.grad`.
Clips = Callable[..., Any] | Iterable[Callable[..., Any]] | None
