"""Adam with small slots on torch weights: its speed on "large", its bytes, and its accuracy.

    python -m benchmarks.small_slots

With torchao installed, its 8-bit AdamW is measured too. That compiles for some minutes.
"""

import importlib.util
from functools import partial

import numpy as np
import torch

import tlx_optim.torch
from benchmarks.common import median_ms, workload
from benchmarks.peers.torch_peers import parameters

STEPS, SHAPE = 3000, (64, 256)
#: The mean of the gradients in units of their noise, and the spread of their sizes' logarithms.
GRADIENTS = {"noise": (0, 0), "signal": (0.3, 0), "uneven": (0.3, 1), "very uneven": (0.3, 2)}


def contenders():
    found = {"torch, fused": partial(torch.optim.Adam, fused=True)}
    for dtype in ("float32", "bfloat16", "int8"):
        found[dtype] = partial(tlx_optim.torch.Adam, slot_dtype=dtype)
    if importlib.util.find_spec("torchao"):
        from torchao.optim import AdamW8bit

        found["torchao, 8-bit"] = partial(AdamW8bit, weight_decay=0)
    return found


def bytes_of(tensor):
    if hasattr(tensor, "__tensor_flatten__"):
        return sum(getattr(tensor, name).nbytes for name in tensor.__tensor_flatten__()[0])
    return tensor.nbytes


def final_weights(build, signal, spread):
    """After noisy gradients that shrink fivefold."""
    rng = np.random.default_rng(0)
    means, sizes = signal * rng.standard_normal(SHAPE), np.exp(spread * rng.standard_normal(SHAPE))
    optimizer = build([w := torch.nn.Parameter(torch.zeros(SHAPE))])
    for step in range(STEPS):
        grad = (means + rng.standard_normal(SHAPE)) * sizes * 5 ** (-step / STEPS)
        w.grad = torch.tensor(grad, dtype=torch.float32)
        optimizer.step()
    return w.detach()


def main():
    arrays, builds = workload("large"), contenders()
    optimizers = {name: build(parameters(*arrays)) for name, build in builds.items()}
    times = median_ms({name: each.step for name, each in optimizers.items()}, rounds=25)
    exact = {kind: final_weights(builds["torch, fused"], *x) for kind, x in GRADIENTS.items()}
    for name, optimizer in optimizers.items():
        held = sum(bytes_of(x) for entry in optimizer.state.values() for x in entry.values())
        ratio, size = times["torch, fused"] / times[name], held / sum(x.size for x in arrays[0])
        print(f"{name:15}{times[name]:7.1f} ms {ratio:5.2f}x {size:5.2f} bytes a value", end="")
        for kind, gradients in GRADIENTS.items():
            error = (final_weights(builds[name], *gradients) - exact[kind]).norm()
            print(f", {kind} {error / exact[kind].norm():.1%}", end="")
        print(flush=True)


if __name__ == "__main__":
    main()
