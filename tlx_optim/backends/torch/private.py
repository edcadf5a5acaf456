"""The parts of torch that tlx_optim needs and that torch does not make public.

Those that run on every step are bound here once, so that a call costs no more than torch's own.
"""

import copy
import dataclasses
import gc
import importlib
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from functools import cache
from operator import attrgetter
from types import CodeType
from typing import Any, TypeVar

import torch
from torch._C._dynamo import eval_frame
from torch.nn.utils.parametrizations import _SpectralNorm, _WeightNorm
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils import _python_dispatch, _pytree

from tlx_optim.common import versions
from tlx_optim.common.aliases import Tensor
from tlx_optim.common.warn import warn

Function = TypeVar("Function", bound=Callable[..., Any])

# Tensors

#: A count that each write in place raises.
version_of = attrgetter("_version")
is_view = torch.Tensor._is_view
#: Whether it is one of autograd's zero gradients, which can be read but have no storage.
is_zero_tensor = torch.Tensor._is_zerotensor
#: The values of a sparse tensor. The public `values()` refuses one with repeated indices.
sparse_values = torch.Tensor._values
#: The address of a storage's or a tensor's C++ object.
storage_object = tensor_object = attrgetter("_cdata")
#: Two tensors trade all but their Python objects. `swap_tensors` refuses one that is weakly held.
swap_memory = torch._C._swap_tensor_impl


def traits_guard(tensors: Sequence[Tensor]) -> Callable[..., bool] | None:
    """A function that tells in one call whether other tensors are like `tensors`.

    It compares types, dtypes, devices, shapes, strides and `requires_grad`. It may say no without
    cause, such as when a tensor comes twice. If torch has changed it, this warns and returns None.
    """
    try:
        guards = torch._C._dynamo.guards.TensorGuards
        return guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    except (AttributeError, TypeError):
        warn_of_slower_steps("TensorGuards")
        return None


def warn_of_slower_steps(part: str) -> None:
    warn(
        f"torch {torch.__version__} has changed {part}, so steps on many small weights are slower. "
        "The results are the same. A later release of tlx_optim may mend it."
    )


# Operations on lists of tensors

foreach_add_, foreach_copy_ = torch._foreach_add_, torch._foreach_copy_
foreach_mul, foreach_mul_ = torch._foreach_mul, torch._foreach_mul_
foreach_norm = torch._foreach_norm
fused_sgd_, fused_adagrad_ = torch._fused_sgd_, torch._fused_adagrad_
fused_adam_, fused_adamw_ = torch._fused_adam_, torch._fused_adamw_


@cache
def foreach(operation: str) -> Callable[..., Any]:
    """The form for lists of an operation such as "sqrt" or "sqrt_"."""
    return getattr(torch, f"_foreach_{operation}")


def has_fused_kernel(optimizer: str, device_type: str) -> bool:
    key = torch._C._dispatch_key_for_device(device_type)
    return torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::_fused_{optimizer}_", key)


# Sharded tensors. Their modules are slow to import, and whoever has such a tensor has done so.

#: This rank's shard of a DTensor. `to_local()` would give a new view whenever autograd is on.
local_shard = attrgetter("_local_tensor")
#: The module that has `FSDPModule`.
FSDP2 = "torch.distributed." + (
    "fsdp" if versions.is_at_least("torch", "2.6") else "_composable.fsdp"
)


def as_shard_of(whole: Tensor, shard: Tensor) -> Tensor:
    """A DTensor cut like `whole`. `from_local` would move a shard that is offloaded to the GPU."""
    meta = whole._spec.tensor_meta._replace(dtype=shard.dtype)
    spec = dataclasses.replace(whole._spec, tensor_meta=meta)
    return sys.modules["torch.distributed.tensor"].DTensor(shard, spec, requires_grad=False)


def sharded_modules() -> list[torch.nn.Module]:
    """Every module of this process that `fully_shard` has been applied to."""
    if FSDP2 not in sys.modules:
        return []
    states = importlib.import_module("torch.distributed._composable_state")
    return list(states._module_state_mapping)


def data_parallel_places() -> dict[int, list[tuple[torch.nn.Module, int]]]:
    """By a weight's id: each `DistributedDataParallel` that averages it, and its place in that.

    torch keeps no list of them, and a weight does not know its wrapper. So this searches all the
    objects of the process, which takes a few tenths of a second.
    """
    gc.collect()  # A wrapper that was dropped must be gone on every rank alike.
    places: dict[int, list[tuple[torch.nn.Module, int]]] = {}
    for each in gc.get_objects():
        if issubclass(type(each), torch.nn.parallel.DistributedDataParallel):
            for place, weight in enumerate(
                each._module_parameters if "reducer" in vars(each) else ()
            ):
                places.setdefault(id(weight), []).append((each, place))
    return places


def last_averaged_pass(ddp: torch.nn.Module) -> int:
    """A number that changes with each backward pass that DDP averages: a hash of its timings."""
    return hash(tuple(ddp.reducer.get_backward_stats()))


def collective_count(group: Any) -> int | None:
    """How many collectives the group has run. None for a backend that does not count, as MPI."""
    try:
        return group._get_sequence_number_for_group()
    except RuntimeError:
        return None


def store_of(group: Any) -> Any:
    return torch.distributed.distributed_c10d._get_process_group_store(group)


def lets_ranks_differ(ddp: torch.nn.Module) -> bool:
    """Whether a rank may step while others do not: under `no_sync`, or since a `Join`."""
    return not ddp.require_backward_grad_sync or ddp._join_config.enable


@cache
def cpu_has_bfloat16() -> bool:
    # On x86, oneDNN also says yes where it only emulates the instructions.
    is_native = torch.cpu._is_avx512_bf16_supported() or not torch.cpu._is_avx512_supported()
    has_onednn = torch.backends.mkldnn.is_available()
    return is_native and has_onednn and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def is_flattened_by_fsdp1(tensor: Tensor) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and fsdp._common_utils._is_fsdp_flattened(tensor)


# torch.compile. The public forms of these would import the whole compiler, which takes seconds.

#: Sets the hook by which the compiler sees Python frames, and returns the one that it replaces.
swap_frame_hook = eval_frame.set_eval_frame


def is_compiler_imported() -> bool:
    return "torch._dynamo" in sys.modules


def has_compiled_code() -> bool:
    return bool(torch._dynamo.convert_frame.output_codes.seen)


def never_compile(code: CodeType) -> None:
    """The compiler will not begin a graph in `code`. It still may in the functions it calls."""
    if hasattr(eval_frame, "set_code_exec_strategy"):
        action = eval_frame._FrameAction
        strategy = eval_frame._FrameExecStrategy(action.SKIP, action.DEFAULT)
        eval_frame.set_code_exec_strategy(code, strategy)
    else:  # Earlier releases.
        eval_frame.skip_code(code)


def break_graph_at(function: Callable[..., Any], reason: str) -> None:
    """Mark `function` as `torch.compiler.disable` would."""
    vars(function).update(_torchdynamo_disable=True, _torchdynamo_disable_msg=reason)


def run_while_compiling(function: Function) -> Function:
    """Mark `function` as `assume_constant_result` would: the compiler calls it with real values."""
    vars(function).update(_dynamo_marked_constant=True)
    return function


def forbids_graph_breaks() -> bool:
    """Whether the function that is being compiled now must become one graph."""
    translator = sys.modules["torch._dynamo.symbolic_convert"].InstructionTranslator.current_tx()
    if translator.one_graph:
        return True
    return versions.is_at_least("torch", "2.9") and bool(translator.error_on_graph_break)


def mark_static_address(tensor: Tensor) -> None:
    """Let a CUDA graph that the compiler records write to `tensor`."""
    torch._dynamo.mark_static_address(tensor, guard=False)


# Modules

#: The hooks and the parametrizations of torch's norms of a weight. Each has a `dim`.
NORMS: dict[type, str] = {
    **dict.fromkeys((WeightNorm, _WeightNorm), "weight_norm"),
    **dict.fromkeys((SpectralNorm, _SpectralNorm), "spectral_norm"),
}


def is_saved_buffer(module: torch.nn.Module, name: str) -> bool:
    return name not in module._non_persistent_buffers_set


def forward_pre_hooks(module: torch.nn.Module) -> Iterable[Callable[..., Any]]:
    return module._forward_pre_hooks.values()


def with_parameters(module: torch.nn.Module, parameters: dict[str, Tensor]) -> torch.nn.Module:
    """A shallow copy of `module` that has `parameters` in place of its own."""
    other = copy.copy(module)
    other._parameters = module._parameters | parameters
    return other


def unlocked_backend_flags() -> AbstractContextManager[None]:
    """A block in which the flags of `torch.backends` can be set. torch's test helpers lock them."""
    return torch.backends.__allow_nonbracketed_mutation()


# transformers' files

#: A base class whose `__torch_dispatch__` sees each operation that runs in its block.
DispatchMode = _python_dispatch.TorchDispatchMode
#: The operations whose result holds the values of their first argument, in new memory.
COPYING_OPERATIONS = torch.ops.aten.clone.default, torch.ops.aten._to_copy.default


def writes_in_place(operation: Any) -> bool:
    return bool(operation._schema.is_mutable)


def as_transformers_saves(model: torch.nn.Module, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Returns a state dict as `save_pretrained` of a new model of this class would write it."""
    try:
        loading = importlib.import_module("transformers.core_model_loading")
    except ModuleNotFoundError:  # Before version 5, a file has the model's own names.
        return tensors
    # A loaded model remembers only the conversions that its own file needed.
    new = copy.copy(model)
    vars(new)["_weight_conversions"] = None
    return dict(loading.revert_weight_conversion(new, dict(tensors)))


# Optimizers

#: An optimizer's attributes that start with this hold its hooks.
HOOKS_PREFIX = "_optimizer_"
tree_leaves = _pytree.tree_leaves


def step_hooks(optimizer: torch.optim.Optimizer) -> list[Callable[..., Any]]:
    """The hooks that run before or after this optimizer's `step`."""
    hooks = optimizer._optimizer_step_pre_hooks | optimizer._optimizer_step_post_hooks
    return list(hooks.values())


def is_step_observed(optimizer: torch.optim.Optimizer) -> bool:
    """Whether a hook, its own or a global one, or the profiler must be told of each step."""
    return bool(
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or _global_optimizer_pre_hooks
        or _global_optimizer_post_hooks
        or torch.autograd.profiler._is_profiler_enabled
    )


def has_scheduler(optimizer: torch.optim.Optimizer) -> bool:
    """Whether one of torch's schedulers has been built for it. They all mark its `step`."""
    return hasattr(optimizer.step, "_wrapped_by_lr_sched")


def register_pytree_like(kind: type, plain: type) -> None:
    """Make `tree_map`, which goes by exact types, look into `kind` as it does into `plain`."""
    node = _pytree.SUPPORTED_NODES[plain]
    _pytree.register_pytree_node(
        kind, node.flatten_fn, node.unflatten_fn, flatten_with_keys_fn=node.flatten_with_keys_fn
    )
