"""Which kernels serve torch's weights, on the CPU, on a card and in shards."""

import importlib
import os
from collections.abc import Sequence
from functools import cached_property

import torch

from tlx_optim.backends.torch import flat, foreach, private, shards
from tlx_optim.backends.torch.shards import any_sharded
from tlx_optim.backends.torch.stack import TorchStack
from tlx_optim.common.aliases import Columns, Numbers, Scalars, Tensor
from tlx_optim.common.scalars import Traced
from tlx_optim.interface.backend import Backend
from tlx_optim.ir.code import Code
from tlx_optim.ir.update import Update
from tlx_optim.kernels.base import (
    PATHS,
    Broken,
    Case,
    Kernel,
    Unavailable,
    Write,
    require_blocks_in_memory,
    require_regular,
)
from tlx_optim.kernels.choice import Kernels
from tlx_optim.kernels.native import NativeOps, is_whole_update, plain_rule, require_plain_floats
from tlx_optim.kernels.stacked import Stack, StackedWrite


def has_foreach_optimizer(update: Update) -> bool:
    """Whether torch's own fastest form of this rule is a series of foreach operations."""
    return bool(plain_rule(update)) and update.name in ("RMSprop", "Adadelta", "Adamax", "Nadam")


class FusedOps(NativeOps):
    names = {
        **dict.fromkeys(("sgd", "momentum", "nesterov"), "torch._fused_sgd_"),
        "adagrad": "torch._fused_adagrad_",
        **dict.fromkeys(("adam", "amsgrad"), "torch._fused_adam_ or _fused_adamw_"),
    }
    with_l2 = with_pieces = tuple(names)
    with_decay = ("adam", "amsgrad")
    exact_beta_devices = ("cpu",)
    takes_device_numbers = True

    @classmethod
    def check(cls, kernel: str, case: Case) -> None:
        device = torch.device(case.device).type
        op = {"momentum": "sgd", "nesterov": "sgd", "amsgrad": "adam"}.get(kernel, kernel)
        if not private.has_fused_kernel(op, device):
            raise Unavailable(f"this torch has no _fused_{op}_ for {device}")

    @cached_property
    def _late_steps(self) -> list[Tensor]:
        """Step counts of 1e30, which turn off the fused kernel's own bias correction."""
        late = torch.full((), 1e30, dtype=torch.float32, device=self.weights[0].device)
        return [late] * len(self.weights)

    def run(self, grads: list[Tensor], k: Numbers) -> None:
        weights, slots = self.weights, self.slots
        shared = {"lr": k["lr"], "weight_decay": k.get("l2", 0.0), "maximize": False}
        if isinstance(k["lr"], Traced):
            shared["lr"] = k["lr"].tensor.to(weights[0].device, torch.float32)
        if "skip" in k:
            shared["found_inf"] = k["skip"].to(weights[0].device, torch.float32)
        if self.kernel == "adagrad":
            private.fused_adagrad_(
                weights, grads, *slots, self._late_steps, lr_decay=0.0, eps=k["eps"], **shared
            )
        elif self.kernel in ("adam", "amsgrad"):
            fused, (means, squares, *peaks) = private.fused_adam_, slots
            if k.get("decay"):
                fused, shared["weight_decay"] = private.fused_adamw_, k["decay"]
            fused(
                weights, grads, means, squares, peaks[0] if peaks else [], self._late_steps,
                beta1=k["beta_1"], beta2=k["beta_2"], eps=k["eps"], amsgrad=bool(peaks), **shared,
            )  # fmt: skip
        else:
            private.fused_sgd_(
                weights, grads, slots[0] if slots else [], momentum=k.get("momentum", 0.0),
                dampening=0.0, nesterov=self.kernel == "nesterov", is_first_step=False, **shared,
            )  # fmt: skip


class TorchKernels(Kernels):
    native_ops = FusedOps

    def preference(self, case: Case) -> Sequence[str]:
        if not is_card(case.device):
            return PATHS if case.device == "cpu" else ("native", "ops")
        # torch's kernel is one pass too, where it is the whole update, and needs no compiling.
        if is_whole_update(FusedOps, case):
            return "native", "generated", "ops"
        return PATHS

    def generated(self, case: Case) -> Kernel:
        if case.sharded:
            return shards.ShardKernel(self.backend, case, self.generated)
        if not is_card(case.device):
            return super().generated(case)
        require_regular(case)
        require_blocks_in_memory(case)
        if _interpreting() and case.device != "cpu":
            raise Unavailable(
                "Triton's interpreter cannot reach a card's memory: unset TRITON_INTERPRET"
            )
        try:
            importlib.import_module("triton")
        except ImportError as error:
            raise Broken(
                f"Triton cannot be imported ({error}): on Linux, pip install triton"
            ) from error
        from tlx_optim.backends.torch.launcher import TritonKernel
        from tlx_optim.backends.torch.self_test import fault_of

        if fault := fault_of(self.backend, case):
            raise Broken(f"the Triton kernel failed its self-test on {case.device} ({fault})")
        kernel = TritonKernel(self.backend, case)
        kernel.description += ", interpreted" * _interpreting()
        return kernel

    def native(self, case: Case) -> Kernel:
        if case.sharded:
            return shards.ShardKernel(self.backend, case, self.native)
        if not has_foreach_optimizer(case.update):
            return super().native(case)
        require_plain_floats(case)
        return foreach.ForeachKernel(self.backend, case, native=True)

    def ops(self, case: Case) -> Kernel:
        if case.irregularity:
            return super().ops(case)
        kernel = foreach.ForeachKernel(self.backend, case)
        if flat.needs_flat(case, kernel):
            return flat.FlatKernel(self.backend, case)
        kernel.description += ", on this rank's shards" * case.sharded
        return kernel

    def stack(self, device: str) -> Stack:
        return TorchStack(self.backend)

    def in_turn(self, writes: Sequence[Write]) -> None:
        """Matrices of all shapes are dealt out to the ranks together, so that none has to wait."""
        jobs = []
        for write in writes:
            if type(write) is StackedWrite:
                jobs += write.jobs
            else:
                write()
        if jobs:
            TorchStack(self.backend).execute(jobs)

    def for_matrix_rule(self, path: str, case: Case) -> Kernel:
        if path == "generated" and case.sharded:
            raise Unavailable("the rule needs whole tensors, and this rank has shards")
        return super().for_matrix_rule(path, case)

    def execute(self, code: Code, columns: Columns, scalars: Scalars) -> list[Tensor]:
        if any_sharded(columns[0]):
            return shards.execute(self.backend, code, columns, scalars)
        if not set(map(type, columns[0])) <= {torch.Tensor, torch.nn.Parameter}:
            return super().execute(code, columns, scalars)
        return foreach.execute(self.backend, code, columns, scalars)


class TorchNorms(Backend):
    def norm(self, tensor: Tensor, order: float = 2) -> Tensor:
        if shards.is_sharded(tensor):
            return shards.norms(self, [tensor], order)[0]
        return super().norm(tensor, order)

    def norms(self, tensors: Sequence[Tensor], order: float = 2) -> Tensor:
        measure = shards.norms if any_sharded(tensors) else foreach.norms
        norms = measure(self, tensors, order)
        return torch.stack([norm.to(norms[0].device) for norm in norms])


def is_card(device: str) -> bool:
    """Whether the generated kernel is Triton's. Its interpreter takes the CPU for a card."""
    return device.startswith("cuda") or (device == "cpu" and _interpreting())


def _interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")
