"""Further optimizers against each mode of their peers, and what `ema=` and `stats=` cost.

    python -m benchmarks.recipes [--optimizers NAME ...]

All on torch weights.
"""

import argparse

import torch

import tlx_optim
from benchmarks.common import WORKLOADS, median_ms, our_step, workload
from benchmarks.peers import torch_peers

BACKEND = tlx_optim.get_backend("torch")
OPTIMIZERS = ("Lion", "RAdam", "ScheduleFreeAdamW", "Prodigy", "Adafactor")


def against_peers(name, size, arrays):
    steps = torch_peers.modes(name, *arrays)
    ours = our_step(BACKEND, tlx_optim.create(name, 1e-3), *arrays)
    times = median_ms(steps | {"ours": ours})
    peers = "  ".join(f"{x} {times[x]:.2f} ms {times[x] / times['ours']:.2f}x" for x in steps)
    print(f"{size:6}{name:18}ours {times['ours']:8.2f} ms  {peers}", flush=True)


def additions(size, arrays):
    """AdamW reads four tensors and writes three. An average reads and writes one more."""
    options = {"plain": {}, "ema": {"ema": 0.999}, "stats": {"stats": True}}
    steps = {key: our_step(BACKEND, tlx_optim.AdamW(**x), *arrays) for key, x in options.items()}
    params, averages = torch_peers.parameters(*arrays), list(map(torch.tensor, arrays[0]))
    fused = torch.optim.AdamW(params, fused=True)
    average = torch.optim.swa_utils.get_ema_multi_avg_fn(0.999)
    times = median_ms(steps | {"torch": lambda: (fused.step(), average(averages, params, 1))})
    print(
        f"{size:6}AdamW {times['plain']:.2f} ms. With ema= {times['ema'] / times['plain']:.2f} "
        f"times as long (its traffic is {9 / 7:.2f}), and {times['torch'] / times['ema']:.2f}x "
        f"torch's fused AdamW and EMA. With stats= {times['stats'] / times['plain']:.1f} times.",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--optimizers", nargs="*", choices=OPTIMIZERS, default=OPTIMIZERS)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    options = parser.parse_args()
    for size in options.workloads:
        arrays = workload(size)
        for name in options.optimizers:
            against_peers(name, size, arrays)
        additions(size, arrays)


if __name__ == "__main__":
    main()
