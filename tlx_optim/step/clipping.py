"""Run an optimizer's `grad_clip` hooks."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tlx_optim.clip import BUILT_IN_CLIPS, ClipGradByNorm, GradClip
from tlx_optim.common.aliases import Grads, Tensor
from tlx_optim.common.signals import interruptibly
from tlx_optim.interface.backend import Backend
from tlx_optim.ir.code import WEIGHT, compute_dtype
from tlx_optim.ir.programs import stack_clip_program
from tlx_optim.kernels.choice import kernels_of
from tlx_optim.kernels.interpreter import evaluate, shared_values
from tlx_optim.kernels.stacked import Job
from tlx_optim.layers.view import View
from tlx_optim.state.recipe import Recipe
from tlx_optim.state.settings import Settings
from tlx_optim.step.pairs import Pairs
from tlx_optim.weights import check_float, check_shape, check_tensor

_USE_GRAD_CLIP = "Use tlx_optim.GradClip(fn), where fn takes and returns a list of gradients."


def run_early_hooks(
    backend: Backend, recipe: Recipe, pairs: Pairs, grads: list[Tensor], has_rows: bool
) -> tuple[list[Tensor], Tensor | None]:
    """Returns the gradients after the hooks that run before the kernels, and any joint norm."""
    last_norm = None
    for hook in recipe.clipping.early:
        if type(hook) is ClipGradByNorm:
            grads = _clipped_by_norm(backend, recipe.settings, pairs, hook, grads)
        elif type(hook) in BUILT_IN_CLIPS:
            norm = hook._measure(backend.global_norm, grads)
            grads = hook._apply(backend, grads, norm)
            last_norm = last_norm if norm is None else norm
        elif isinstance(hook, GradClip):
            # A hook may work in place, and the caller's gradients must stay as they are.
            results = interruptibly(backend.call_hook, hook, list(map(backend.copy, grads)))
            grads = _checked_results(backend, pairs, grads, results)
        elif has_rows:
            raise TypeError(f'a bare grad_clip cannot go with sparse="rows". {_USE_GRAD_CLIP}')
        else:
            grads = _checked_results(backend, pairs, grads, _run_bare(backend, hook, pairs, grads))
    return grads, last_norm


def _clipped_by_norm(
    backend: Backend, settings: Settings, pairs: Pairs, clip: ClipGradByNorm, grads: list[Tensor]
) -> list[Tensor]:
    """Each member of a stack is clipped on its own."""
    clipped = {}
    for index, (record, grad) in enumerate(zip(pairs.active, grads)):
        group = settings.groups[record.group]
        view = record.view_in(group) if record.needs_view(group) else None
        if view and view.members > 1:
            if backend.shape(grad) != view.model_shape:
                raise ValueError(
                    f'sparse="rows" cannot update {pairs.label(index)}, which is a stack, under '
                    "ClipGradByNorm. Leave sparse= out."
                )
            clipped[index] = _clipped_stack(backend, clip, view.as_stored(), grad)
    others = [index for index in range(len(grads)) if index not in clipped]
    clipped.update(zip(others, clip._apply(backend, [grads[index] for index in others], None)))
    return [clipped[index] for index in range(len(grads))]


def _clipped_stack(backend: Backend, clip: ClipGradByNorm, view: View, grad: Tensor) -> Tensor:
    program, batching = stack_clip_program(clip._transform, view)
    grad = backend.cast(backend.read(grad), compute_dtype(backend.dtype(grad)))
    code, scalars = program.code, program.scalars({})
    if backend.matrices and not backend.is_sharded(grad):
        shared = shared_values(backend, code, scalars, grad)
        return evaluate(backend, code, shared, [grad, grad], batching)[WEIGHT]
    # These compute on other tensors, in host memory or on shards, and write the result back.
    result, runner = backend.copy(grad), kernels_of(backend).stack(backend.device(grad))
    runner.execute([Job(code, [[result], [grad]], scalars, batching)])
    return result


def _run_bare(backend: Backend, hook: Callable[..., Any], pairs: Pairs, grads: list[Tensor]) -> Any:
    def edit() -> None:
        if isinstance(interruptibly(hook, list(pairs.weights)), list | tuple | Iterator):
            raise TypeError(
                "a bare grad_clip function gets the weights and edits their .grad, but this one "
                f"returned a list. {_USE_GRAD_CLIP}"
            )

    return backend.edit_grad_attributes(edit, pairs.weights, grads)


def _checked_results(backend: Backend, pairs: Pairs, grads: Grads, results: object) -> list[Tensor]:
    if backend.is_tensor(results) or not isinstance(results, Iterable):
        raise TypeError(f"a GradClip must return a list of gradients, got {type(results).__name__}")
    results = list(results)
    if len(results) != len(grads):
        raise ValueError(f"a GradClip got {len(grads)} gradients and returned {len(results)}")
    for index, (grad, result) in enumerate(zip(grads, results)):
        what = f"what grad_clip made of the gradient of {pairs.label(index)}"
        check_tensor(backend, result, what)
        check_float(backend, result, what)
        check_shape(backend, result, backend.shape(grad), what)
        if backend.is_sparse(result):
            raise TypeError(f"{what} is sparse; it must be dense")
    return results
