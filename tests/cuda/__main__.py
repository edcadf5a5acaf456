"""Check the three paths on a CUDA card, and then time them.

python -m tests.cuda
"""

import argparse
import os
import sys
import traceback

import torch

from benchmarks import cuda_step as benchmark
from tests.cuda.checks import checks
from tests.cuda.setting import Setting
from tlx_optim.kernels.base import PATHS


def failures(setting):
    failed, found = [], checks(setting.kernel, setting.device != "cpu")
    for name, check in found.items():
        try:
            check(setting)
        except Exception:
            print(f"FAILED {setting.kernel}: {name}\n{traceback.format_exc()}", flush=True)
            failed.append(name)
    print(f"{setting.kernel}: {len(found) - len(failed)} of {len(found)} checks pass", flush=True)
    return failed


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--interpret", action="store_true", help="a short run on the CPU, in Triton's interpreter"
    )
    if parser.parse_args().interpret:
        os.environ["TRITON_INTERPRET"] = "1"
        device, steps = "cpu", 5
    else:
        device, steps = benchmark.card(), 100
        print(f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}")
    os.environ.pop("TL_BACKEND", None)
    failed = [name for kernel in PATHS for name in failures(Setting(device, kernel, steps))]
    if failed:
        sys.exit(f"{len(failed)} checks failed, so nothing is timed")
    if device == "cpu":
        print("The times below only show that the benchmark runs.")
        benchmark.report(device, {"tiny": [(4,)]}, rounds=1, seconds_per_round=0)
    else:
        benchmark.report(device, benchmark.SHAPES)


if __name__ == "__main__":
    main()
