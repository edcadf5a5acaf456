"""torch's fused optimizer kernels."""

from functools import cached_property

import torch

from tlx_optim.backends.torch import private
from tlx_optim.common.aliases import Numbers, Tensor
from tlx_optim.common.scalars import Traced
from tlx_optim.ir.update import Update
from tlx_optim.kernels.base import Case, Unavailable
from tlx_optim.kernels.native import NativeOps, plain_rule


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
        """So late a step that the kernel's own bias correction is 1."""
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
