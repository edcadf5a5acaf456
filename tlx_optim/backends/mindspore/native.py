"""MindSpore's optimizer primitives."""

from functools import cache, cached_property
from typing import Any

from mindspore import ops

from tlx_optim.backends.mindspore.compiled_source import Writer
from tlx_optim.common.aliases import Numbers, Tensor
from tlx_optim.kernels.base import Case, Unavailable
from tlx_optim.kernels.native import NativeOps


@cache
def _primitive(name: str, **attributes: Any) -> Any:
    return getattr(ops, name)(**attributes)


class ApplyOps(NativeOps):
    names = {
        "sgd": "ApplyGradientDescent",
        "momentum": "ApplyMomentum",
        # The CPU kernel of ApplyMomentum ignores use_nesterov.
        "nesterov": "SGD",
        "adagrad": "ApplyAdagradV2",
        "adadelta": "ApplyAdadelta",
        "adam": "Adam or AdamWeightDecay",
        "amsgrad": "ApplyAdamWithAmsgradV2",
        "adamax": "ApplyAdaMax",
    }

    with_decay = ("adam",)

    @classmethod
    def check(cls, kernel: str, case: Case) -> None:
        if case.dtype != "float32":
            raise Unavailable(f"MindSpore's {cls.names[kernel]} is only reliable in float32")
        if kernel == "adagrad" and case.device != "cpu":
            raise Unavailable("off the CPU, ApplyAdagradV2 adds eps inside the root")

    def _call(self, op: Any, *arguments: Tensor) -> None:
        writer = self.backend
        if isinstance(writer, Writer):
            writer.lines.append(f"{writer.constant(op)}{writer.expression(arguments)}")
        else:
            op(*arguments)

    def _tensors(self, *numbers: float) -> list[Tensor]:
        return [self.backend.scalar(number, "float32", self.weights[0]) for number in numbers]

    def run(self, grads: list[Tensor], k: Numbers) -> None:
        name, lr = self.names[self.kernel], k["lr"]
        if self.kernel == "sgd":
            op, (rate,) = _primitive(name), self._tensors(lr)
            for weight, grad in zip(self.weights, grads):
                self._call(op, weight, rate, grad)
        elif self.kernel == "momentum":
            op, (rate, mu) = _primitive(name), self._tensors(lr, k["momentum"])
            for weight, grad, buffer in zip(self.weights, grads, *self.slots):
                self._call(op, weight, buffer, rate, grad, mu)
        elif self.kernel == "nesterov":
            op, (rate, mu) = _primitive(name, nesterov=True), self._tensors(lr, k["momentum"])
            for weight, grad, buffer, flags in zip(self.weights, grads, *self.slots, self._started):
                self._call(op, weight, grad, rate, buffer, mu, flags)
        elif self.kernel == "adagrad":
            self._each(_primitive(name, epsilon=k["eps"]), grads, lr)
        elif self.kernel == "adadelta":
            self._each(_primitive(name), grads, lr, k["rho"], k["eps"])
        elif self.kernel == "adamax":
            self._each(_primitive(name), grads, 0.0, lr, k["beta_1"], 1.0, 0.0)
        elif "decay" in k:
            numbers = lr, k["beta_1"], k["beta_2"], k["eps"], k["decay"]
            self._each(_primitive("AdamWeightDecay"), grads, *numbers)
        else:
            op = _primitive("Adam" if self.kernel == "adam" else name)
            self._each(op, grads, 0.0, 0.0, lr, k["beta_1"], k["beta_2"], k["eps"])

    @cached_property
    def _started(self) -> list[Tensor]:
        """SGD takes a flag for each element, where 0 says that this is not its first step."""
        shapes = {weight.shape: weight for weight in self.weights}
        flags = {key: self.backend.full_like(like, 0.0, "float32") for key, like in shapes.items()}
        return [flags[weight.shape] for weight in self.weights]

    @cached_property
    def _vectors(self) -> dict[int, list[Tensor]]:
        return {}

    def _each(self, op: Any, grads: list[Tensor], *numbers: float) -> None:
        scalars = self._tensors(*numbers)
        for grad, *targets in zip(grads, self.weights, *self.slots):
            if grad.shape:
                self._call(op, *targets, *scalars, grad)
                continue
            # Some of the kernels refuse tensors with no axes.
            backend: Any = self.backend
            vectors = self._vectors.setdefault(id(targets[0]), [])
            vectors += [backend.full((1,), 0.0, "float32", x) for x in targets[len(vectors) :]]
            for target, vector in zip(targets, vectors):
                self._assign_reshaped(vector, target)
            self._call(op, *vectors, *scalars, backend.matrices.reshape(grad, (1,)))
            for target, vector in zip(targets, vectors):
                self._assign_reshaped(target, vector)

    def _assign_reshaped(self, target: Tensor, source: Tensor) -> None:
        backend: Any = self.backend
        values = backend.copy(backend.read(source))
        backend.assign(target, backend.matrices.reshape(values, target.shape))
