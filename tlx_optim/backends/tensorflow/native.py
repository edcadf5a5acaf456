"""TensorFlow's ResourceApply kernels."""

import tensorflow as tf

from tlx_optim.common.aliases import Numbers, Tensor
from tlx_optim.kernels.native import NativeOps

_NO_CORRECTION = {"beta1_power": 0.0, "beta2_power": 0.0}
_PEAK_AS_IT_IS = {"beta1_power": 0.0, "beta2": 1.0, "epsilon": 0.0}
#: Each kernel's operation, that operation's names for the slots, and the numbers that never change.
_KERNELS: dict[str, tuple[str, tuple[str, ...], dict[str, float]]] = {
    "sgd": ("ResourceApplyGradientDescent", (), {}),
    "momentum": ("ResourceApplyMomentum", ("accum",), {}),
    "nesterov": ("ResourceApplyMomentum", ("accum",), {}),
    "adagrad": ("ResourceApplyAdagradV2", ("accum",), {}),
    "adadelta": ("ResourceApplyAdadelta", ("accum", "accum_update"), {}),
    "adam": ("ResourceApplyAdam", ("m", "v"), _NO_CORRECTION),
    "amsgrad": ("ResourceApplyAdamWithAmsgrad", ("m", "v", "vhat"), _NO_CORRECTION),
    "adamax": ("ResourceApplyAdaMax", ("m", "v"), _PEAK_AS_IT_IS),
}
_SPELLING = {"beta_1": "beta1", "beta_2": "beta2", "eps": "epsilon"}


class ResourceOps(NativeOps):
    names = {kernel: op for kernel, (op, _, _) in _KERNELS.items()}

    def run(self, grads: list[Tensor], k: Numbers) -> None:
        op_name, slot_names, fixed = _KERNELS[self.kernel]
        op, like = getattr(tf.raw_ops, op_name), self.weights[0]
        shared = {
            _SPELLING.get(name, name): self.backend.scalar(number, like.dtype.name, like)
            for name, number in {**k, **fixed}.items()
        }
        if self.kernel == "nesterov":
            shared["use_nesterov"] = True
        for weight, grad, *slots in zip(self.weights, grads, *self.slots):
            if self.kernel == "sgd":
                op(var=weight.handle, alpha=shared["lr"], delta=grad)
            else:
                handles = {name: slot.handle for name, slot in zip(slot_names, slots)}
                op(var=weight.handle, grad=grad, **handles, **shared)
