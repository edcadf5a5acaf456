"""`step()` of tlx_optim.torch against that of torch.optim.

python -m benchmarks.drop_in
python -m benchmarks.drop_in --workloads six     # a small MLP, as in reinforcement learning
"""

import argparse
import statistics
import time
from functools import partial

import torch

import tlx_optim
import tlx_optim.torch
from benchmarks.common import WORKLOADS, median_ms, our_step, workload
from benchmarks.peers.torch_peers import ALL_MODES, parameters

SIX_TENSORS = {
    "SGD": ("SGD", {}),
    "SGD with momentum": ("SGD", {"momentum": 0.9}),
    "AdamW": ("AdamW", {}),
}


def measure(name, arrays):
    def ours(**options):
        return getattr(tlx_optim, name)(weight_decay=0.01 * (name == "AdamW"), **options)

    plain, watched = (getattr(tlx_optim.torch, name)(parameters(*arrays)) for _ in range(2))
    watched.state_dict()  # From here on, each step looks for edits of `state`.
    steps = {
        "fused": getattr(torch.optim, name)(parameters(*arrays), fused=True).step,
        "tlx_optim.torch": plain.step,
        "once state is read": watched.step,
        "to_native": tlx_optim.to_native(ours(params=parameters(*arrays))).step,
        "apply_gradients": our_step(tlx_optim.get_backend("torch"), ours(), *arrays),
    }
    return median_ms(steps, rounds=15)


def against_fused(size):
    for name in ("Adam", "AdamW"):
        times = measure(name, workload(size))
        fused = times.pop("fused")
        cells = [f"{key} {ms:.2f} ms ({fused / ms:.2f}x)" for key, ms in times.items()]
        print(f"{size} {name}: fused {fused:.2f} ms, {', '.join(cells)}", flush=True)


def mlp_loop(build, *, cycles, fresh, reads_state=False):
    """Returns a function that takes one step on a small MLP, and gives the time of `step()` alone.

    With `fresh`, each step has new gradients, from `zero_grad()` and `backward()`.
    """
    torch.manual_seed(0)
    linear, tanh, x = torch.nn.Linear, torch.nn.Tanh(), torch.randn(32, 8)
    model = torch.nn.Sequential(linear(8, 64), tanh, linear(64, 64), tanh, linear(64, 4))
    optimizer = build(model.parameters(), lr=1e-3)
    if cycles:
        # It would give plain SGD a momentum.
        has_momentum = optimizer.defaults.get("momentum") != 0
        scheduler = torch.optim.lr_scheduler.OneCycleLR(
            optimizer, 1e-3, total_steps=10**5, cycle_momentum=has_momentum
        )
    if reads_state:
        optimizer.state_dict()

    def backward():
        optimizer.zero_grad()
        (model(x) - x[:, :4]).square().mean().backward()

    def timed_step():
        if fresh:
            backward()
        start = time.perf_counter()
        optimizer.step()
        seconds = time.perf_counter() - start
        if cycles:
            scheduler.step()
        return seconds

    backward()
    return timed_step


def on_six_tensors(title, rounds=10, steps=50, **loop):
    name, options = SIX_TENSORS[title]
    theirs, ours = (partial(getattr(x, name), **options) for x in (torch.optim, tlx_optim.torch))
    loops = {mode: mlp_loop(partial(theirs, **x), **loop) for mode, x in ALL_MODES.items()}
    loops["tlx_optim.torch"] = mlp_loop(ours, **loop)
    loops["once state is read"] = mlp_loop(ours, reads_state=True, **loop)
    samples = {key: [] for key in loops}
    for _ in range(rounds):  # They take turns, so that a slow spell falls on all alike.
        for key, timed_step in loops.items():
            samples[key] += [timed_step() for _ in range(steps)]
    times = {key: 1e6 * statistics.median(each) for key, each in samples.items()}
    best = min(ALL_MODES, key=times.get)
    cells = [
        f"{key} {us:.0f} µs ({times[best] / us:.2f}x)"
        for key, us in times.items()
        if key not in ALL_MODES
    ]
    title += ", OneCycleLR" * loop["cycles"] + ", fresh gradients" * loop["fresh"]
    print(f"six {title}: {best} {times[best]:.0f} µs, {', '.join(cells)}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    sizes = ["six", *WORKLOADS]
    parser.add_argument("--workloads", nargs="+", choices=sizes, default=sizes)
    for size in parser.parse_args().workloads:
        if size != "six":
            against_fused(size)
            continue
        for title in SIX_TENSORS:
            for cycles in (False, True):
                for fresh in (False, True):
                    on_six_tensors(title, cycles=cycles, fresh=fresh)


if __name__ == "__main__":
    main()
