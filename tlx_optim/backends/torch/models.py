"""How to walk PyTorch's modules, and watch their calls."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import nn

from tlx_optim.backends.torch import private, shards
from tlx_optim.common import versions
from tlx_optim.common.aliases import Param, Tensor
from tlx_optim.interface.models import After, Before, Members, Models
from tlx_optim.layers.description import TORCH_WRAPPED, Description, ModelTensor
from tlx_optim.layers.layer_settings import Layer
from tlx_optim.layers.layout import Sizes
from tlx_optim.layers.roles import WEIGHT, dotted
from tlx_optim.layers.tables.torch import CONV1D, TORCH
from tlx_optim.layers.view import View
from tlx_optim.layers.viewing import ModelFacts

_AUTOCASTING = list(filter(torch.amp.is_autocast_available, ("cpu", "cuda", "mps", "xpu")))


class TorchModels(Models):
    table = TORCH
    model_type = nn.Module
    chain_type = nn.Sequential
    half_dtypes = (torch.bfloat16, torch.float32), (torch.float16, torch.float32)
    has_autocast = True
    how_to_fill = (
        "Make their layers again outside the meta device first, as in "
        "model.rope = type(model.rope)(config)"
    )

    def describe(self, model: Layer) -> list[ModelTensor]:
        shards.reshard(model)
        return super().describe(model)

    def children(self, layer: Layer) -> Iterator[tuple[str, Layer]]:
        parallel = isinstance(layer, nn.DataParallel | nn.parallel.DistributedDataParallel)
        for name, child in layer.named_children():
            yield ("" if parallel or name in TORCH_WRAPPED else name), child

    def tensors(self, layer: Layer) -> Iterator[tuple[str, Param, bool]]:
        for name, parameter in layer.named_parameters(recurse=False):
            if nn.parameter.is_lazy(parameter):
                raise ValueError(
                    f"{type(layer).__name__} has no weights yet: call the model on a batch first"
                )
            yield name, parameter, False
        for name, buffer in layer.named_buffers(recurse=False):
            if private.is_saved_buffer(layer, name):
                yield name, buffer, True

    def description(self, layer: Layer) -> Description:
        found = super().description(layer)
        eps = _eps_of_rms_norm(layer)
        if eps is None:
            return found
        found = found if found.kind else Description("rms_norm", {"weight": [WEIGHT]})
        return found._replace(settings={"eps": eps})

    def norm_of_weight(self, layer: Layer) -> tuple[str, int | None] | None:
        if nn.utils.parametrize.is_parametrized(layer, "weight"):
            found = list(layer.parametrizations.weight)
        else:
            hooks = (x for x in private.forward_pre_hooks(layer) if type(x) in private.NORMS)
            found = [hook for hook in hooks if getattr(hook, "name", None) == "weight"]
        if len(found) != 1 or type(found[0]) not in private.NORMS:
            return None
        norm, dim = private.NORMS[type(found[0])], getattr(found[0], "dim", None)
        return norm, None if (norm, dim) == ("weight_norm", -1) else dim

    def why_empty(self, tensor: Tensor) -> str | None:
        if not tensor.is_meta:
            return None
        return (
            "is on the meta device, which holds no values. Load a file into it without a probe. Or "
            'call model.to_empty(device="cpu"), tie any tied weights again, and fill any buffers '
            "that are not persistent"
        )

    def why_unfillable(self, tensor: Tensor) -> str | None:
        # A subclass, such as a sharded tensor, keeps its memory in its own way.
        return None if type(tensor) in (nn.Parameter, torch.Tensor) else self.why_empty(tensor)

    def allocate(self, tensor: Tensor) -> None:
        device = torch.get_default_device()
        with torch.inference_mode(False):
            new = torch.empty_like(tensor, device="cpu" if device.type == "meta" else device)
            private.swap_memory(tensor, new.requires_grad_(tensor.requires_grad))

    def empty_constants(self, model: Layer) -> list[str]:
        found = []
        for name, layer in self.layers(model).items():
            saved = {id(tensor) for _, tensor, _ in self.tensors(layer)}
            for own, value in [*layer.named_buffers(recurse=False), *vars(layer).items()]:
                # `weight_norm`, `spectral_norm` and pruning make the weight anew in each call.
                is_derived = hasattr(layer, f"{own}_g") or hasattr(layer, f"{own}_orig")
                is_meta = isinstance(value, torch.Tensor) and value.is_meta
                if is_meta and id(value) not in saved and not is_derived:
                    found.append(dotted(name, own))
        return found

    def write_members(self, tensor: Tensor, axes: Sizes, members: Members) -> None:
        if shards.is_sharded(tensor):
            super().write_members(tensor, axes, members)
            return
        stack = tensor.detach().movedim(axes, tuple(range(len(axes))))
        for index, member in members:
            self.backend.write(stack[index], member)

    def hub_entries(
        self, model: Layer, tensors: Mapping[tuple[str, ...], Sizes]
    ) -> list[dict[str, Any]]:
        while not _is_from_transformers(model, "PreTrainedModel"):
            model = dict(self.children(model)).get("")
            if model is None:
                return []
        from tlx_optim.backends.torch import hub  # It imports the code for porting.

        return hub.hub_entries(model, tensors)

    def views(self, model: Layer, described: Sequence[ModelTensor]) -> dict[str, View]:
        views = super().views(model, described)
        # GPT-2 has its query, key and value in one dense layer; in cross-attention only two.
        for item in described:
            is_named_so = item.layer.rpartition(".")[2] == "c_attn"
            if is_named_so and CONV1D in TORCH.rows_of(item.owner.layer):
                inputs, outputs = item.owner.layer.weight.shape
                if outputs == 3 * inputs:
                    views[item.name] = views[item.name].split(3)
        return views

    def facts(self, model: Layer) -> ModelFacts:
        facts = super().facts(model)
        heads: set[int] = set()
        for layer in facts.layers.values():
            if _is_from_transformers(layer, "PreTrainedModel"):
                # Some models hand the question to a part that has no such layer.
                with suppress(AttributeError, NotImplementedError):
                    found = layer.get_output_embeddings()
                    heads.update(map(id, found if isinstance(found, list | tuple) else [found]))
        return facts._replace(heads=[name for name, x in facts.layers.items() if id(x) in heads])

    def can_widen(self, layer: Layer) -> bool:
        return not (isinstance(layer, torch.jit.ScriptModule) or shards.is_under_fsdp(layer))

    def stand_in(self, tensor: Param, dtype: str, undo: ExitStack) -> Param:
        with torch.inference_mode(False):
            value = tensor.detach().to(getattr(torch, dtype), copy=True)
            is_parameter = isinstance(tensor, nn.Parameter)
            return nn.Parameter(value, tensor.requires_grad) if is_parameter else value

    @contextmanager
    def without_autocast(self) -> Iterator[None]:
        with ExitStack() as stack:
            for device in filter(torch.is_autocast_enabled, _AUTOCASTING):
                stack.enter_context(torch.autocast(device, enabled=False))
            yield

    def buffers(self, model: Layer) -> list[tuple[Layer, str, Tensor]]:
        return [(x, *each) for x in model.modules() for each in x.named_buffers(recurse=False)]

    @contextmanager
    def probing(self) -> Iterator[None]:
        with ExitStack() as stack:
            # The fast path of a transformer layer calls none of its sublayers.
            mha = torch.backends.mha
            stack.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
            mha.set_fastpath_enabled(False)
            if private.is_compiler_imported():  # Or nothing is compiled, and its import is slow.
                stack.enter_context(_uncompiled())
            stack.enter_context(_without_tf32())
            yield

    @contextmanager
    def watching(self, layer: Layer, before: Before, after: After) -> Iterator[None]:
        if isinstance(layer, torch.jit.ScriptModule):
            raise ValueError("a probe cannot see into TorchScript: use the model it was made from")

        def enter(_: Layer, args: Sequence[Tensor], kwargs: Mapping[str, Tensor]) -> None:
            before(self.inputs(layer, args, kwargs))
            torch.clear_autocast_cache()  # It holds casts of the weights as they were.

        def leave(_: Layer, args: object, output: Tensor) -> None:
            after(output)

        # First, since a hook such as `weight_norm`'s derives the weight from what `before` writes.
        with (
            layer.register_forward_pre_hook(enter, prepend=True, with_kwargs=True),
            layer.register_forward_hook(leave),
        ):
            yield


@contextmanager
def _without_tf32() -> Iterator[None]:
    """cuDNN rounds float32 factors to TF32 by default, which a probe would take for a mistake."""
    cudnn = torch.backends.cudnn
    with private.unlocked_backend_flags(), ExitStack() as stack:
        try:
            switches: list[tuple[object, str, object]] = []
            if cudnn.allow_tf32:
                switches.append((cudnn, "allow_tf32", False))
            precision = torch.get_float32_matmul_precision()
            if precision != "highest":
                stack.callback(torch.set_float32_matmul_precision, precision)
                torch.set_float32_matmul_precision("highest")
        except RuntimeError:  # Those cannot be read once the switches of torch 2.9 have been used.
            owners = cudnn.conv, cudnn.rnn, torch.backends.cuda.matmul
            switches = [(owner, "fp32_precision", "ieee") for owner in owners]
        for owner, name, off in switches:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, off)
        yield


@contextmanager
def _uncompiled() -> Iterator[None]:
    """Compiled code calls no hook that was added later."""
    if versions.is_at_least("torch", "2.6"):
        with torch.compiler.set_stance("force_eager"):
            yield
    else:
        _refuse_compiled_code()
        yield
        _refuse_compiled_code()


def _refuse_compiled_code() -> None:
    if private.has_compiled_code():
        versions.require(
            "a probe in a process that runs torch.compile",
            "torch",
            "2.6",
            "probe the model uncompiled, after torch.compiler.reset()",
        )


def _eps_of_rms_norm(layer: Layer) -> float | None:
    """Returns the eps of one of transformers' RMS norms, if it computes what `nn.RMSNorm` does.

    Each model there has a class of its own, and some, such as Gemma's, scale by `1 + weight`.
    Nothing but the result tells them apart, so a copy of the layer is run on two rows.
    """
    if not _is_from_transformers(layer, "RMSNorm", "T5LayerNorm"):
        return None
    eps = getattr(layer, "variance_epsilon", getattr(layer, "eps", None))
    if (
        not isinstance(eps, float)
        or [name for name, _ in layer.named_parameters()] != ["weight"]
        or list(layer.children())
    ):
        return None
    try:
        (size,) = layer.weight.shape
        weight = torch.linspace(0.5, 1.5, size, dtype=torch.float32, device="cpu")
        rows = torch.stack([weight, weight * eps**0.5])  # The second shows where eps is added.
        trial = private.with_parameters(layer, {"weight": weight})
        expected = weight * rows * (rows.square().mean(-1, keepdim=True) + eps).rsqrt()
        agrees = torch.allclose(type(layer).forward(trial, rows), expected, rtol=1e-4)
    except Exception:  # It needs more arguments, or a GPU: then it is not known.
        return None
    return eps if agrees else None


def _is_from_transformers(layer: Layer, *endings: str) -> bool:
    return any(
        base.__name__.endswith(endings) and base.__module__.startswith("transformers")
        for base in type(layer).__mro__
    )
