"""`step()` of tlx_optim.torch against that of torch.optim with `fused=True`.

python -m benchmarks.drop_in
"""

import argparse

import torch

import tlx_optim
import tlx_optim.torch
from benchmarks.common import WORKLOADS, median_ms, our_step, workload
from benchmarks.peers.torch_peers import parameters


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


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    for size in parser.parse_args().workloads:
        for name in ("Adam", "AdamW"):
            times = measure(name, workload(size))
            fused = times.pop("fused")
            cells = [f"{key} {ms:.2f} ms ({fused / ms:.2f}x)" for key, ms in times.items()]
            print(f"{size} {name}: fused {fused:.2f} ms, {', '.join(cells)}", flush=True)


if __name__ == "__main__":
    main()
