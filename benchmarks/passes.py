"""How close the generated kernels come to the limits of memory, on torch weights.

python -m benchmarks.passes
"""

import torch

import tlx_optim
from benchmarks.common import (
    WORKLOADS,
    median_ms,
    our_step,
    random_arrays,
    transformer_shapes,
    workload,
)
from benchmarks.peers.torch_peers import parameters
from benchmarks.step_time import OPTIONS

BACKEND = tlx_optim.get_backend("torch")
ONE_PASS = (
    "SGD",
    "Momentum",
    "Adagrad",
    "Adadelta",
    "RMSprop",
    "Adam",
    "Adamax",
    "Nadam",
    "Ftrl",
    "Adan",
)


def bandwidth():
    """An add reads two tensors and writes one. A rule also reads and writes each slot."""
    arrays = workload("large")
    size = sum(array.nbytes for array in arrays[0])
    target, source = torch.ones(size // 4), torch.ones(size // 4)
    for name in ONE_PASS:
        optimizer = tlx_optim.create(name, **OPTIONS.get(name, {}))
        times = median_ms(
            {"add": lambda: target.add_(source), "ours": our_step(BACKEND, optimizer, *arrays)}
        )
        slots = len(optimizer.state_dict()["weights"][0]["slots"])
        add, ours = 3 * size / times["add"] / 1e6, (3 + 2 * slots) * size / times["ours"] / 1e6
        print(f"{name:9}{ours:6.1f} GB/s, {ours / add:.0%} of an in-place add's {add:.1f}")


def clip():
    for size in WORKLOADS:
        arrays = workload(size)
        params = parameters(*arrays)
        fused = torch.optim.Adam(params, fused=True)

        def theirs(params=params, fused=fused):
            torch.nn.utils.clip_grad_norm_(params, 1.0, foreach=True)
            fused.step()

        ours = our_step(BACKEND, tlx_optim.Adam(grad_clip=tlx_optim.ClipByGlobalNorm(1.0)), *arrays)
        times = median_ms({"theirs": theirs, "ours": ours})
        ratio = times["theirs"] / times["ours"]
        print(f"clip + Adam, {size}: {times['ours']:.2f} ms, {ratio:.2f}x torch")


def growth():
    def step(shapes):
        return our_step(
            BACKEND, tlx_optim.Adam(), random_arrays(shapes, 0), random_arrays(shapes, 1)
        )

    many = transformer_shapes(**WORKLOADS["many"])
    for what, small, big in (
        ("tensors", many, many * 10),
        ("values", [(10**6,)] * 10, [(10**7,)] * 10),
    ):
        times = median_ms({"small": step(small), "big": step(big)})
        print(f"ten times the {what}: {times['big'] / times['small']:.1f} times the time")


if __name__ == "__main__":
    bandwidth()
    clip()
    growth()
