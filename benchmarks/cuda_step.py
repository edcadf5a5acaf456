"""The time of `apply_gradients` on a CUDA card, on each path, against torch's fastest mode.

python -m benchmarks.cuda_step
"""

import sys
from functools import partial

import torch

import tlx_optim
from benchmarks.common import WORKLOADS, median_ms, random_arrays, transformer_shapes
from tlx_optim.kernels.base import PATHS

SHAPES = {name: transformer_shapes(**sizes) for name, sizes in WORKLOADS.items()}
# A card moves "large" in less time than the host takes to launch the step.
SHAPES["huge"] = transformer_shapes(width=1024, layers=6, words=32000)


class _ClippedAdam(torch.optim.Adam):
    def step(self):
        torch.nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 1.0)
        super().step()


_FOREACH = {"foreach": {"foreach": True}}
_FUSED = {**_FOREACH, "fused": {"fused": True}}
#: Our optimizer, and torch's with its modes where it has one.
CONTENDERS = {
    "Momentum": (
        partial(tlx_optim.Momentum, momentum=0.9),
        partial(torch.optim.SGD, momentum=0.9),
        _FUSED,
    ),
    "Adam": (tlx_optim.Adam, torch.optim.Adam, _FUSED),
    "Adam bf16": (partial(tlx_optim.Adam, slot_dtype="bfloat16"), torch.optim.Adam, _FUSED),
    "Adam int8": (partial(tlx_optim.Adam, slot_dtype="int8"), torch.optim.Adam, _FUSED),
    "Adam clip": (
        partial(tlx_optim.Adam, grad_clip=tlx_optim.ClipByGlobalNorm(1.0)),
        _ClippedAdam,
        _FUSED,
    ),
    "RMSprop": (tlx_optim.RMSprop, torch.optim.RMSprop, _FOREACH),
    "Adamax": (tlx_optim.Adamax, torch.optim.Adamax, _FOREACH),
    "Adadelta": (tlx_optim.Adadelta, torch.optim.Adadelta, _FOREACH),
    "Lamb": (tlx_optim.Lamb, None, {}),
    "Adan": (tlx_optim.Adan, None, {}),
}


def card():
    if not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} finds no CUDA card here, so nothing was run")
    return "cuda"


def measure(name, weights, grads, **timing):
    """Milliseconds a step for each of torch's modes and each of our paths."""
    ours, theirs, modes = CONTENDERS[name]
    steps = {}
    # The contenders share the weights, which leaves the card's memory to their slots.
    for mode, options in modes.items():
        steps[mode] = theirs(weights, lr=1e-3, **options).step
    for kernel in PATHS:
        if kernel != "native" or (theirs is not None and "slot_dtype" not in ours().get_config()):
            steps[kernel] = partial(ours(kernel=kernel).apply_gradients, list(zip(grads, weights)))
    wait = torch.cuda.synchronize if weights[0].is_cuda else lambda: None
    return median_ms(steps, wait, **timing)


def report(device, workloads, **timing):
    for size, shapes in workloads.items():
        weights, grads = (
            [torch.tensor(array, device=device) for array in random_arrays(shapes, seed)]
            for seed in (0, 1)
        )
        for weight, grad in zip(weights, grads):
            weight.requires_grad_().grad = grad
        for name, (_, _, modes) in CONTENDERS.items():
            times = measure(name, weights, grads, **timing)
            peer = min(modes, key=times.get, default="ops")
            cells = [
                f"{kernel} {times[kernel]:.3f} ms {times[peer] / times[kernel]:.2f}x"
                for kernel in PATHS
                if kernel in times
            ]
            against = f"against {peer} {times[peer]:.3f} ms:"
            print(f"{size:6}{name:10}{against:28}{'  '.join(cells)}", flush=True)


if __name__ == "__main__":
    report(card(), SHAPES)
