"""What kernel="auto" picks on an accelerator, timed on the CPU against the framework's own.

python -m benchmarks.accelerator_path paddle
"""

import argparse
import os

import tlx_optim
from benchmarks.common import WORKLOADS, workload
from benchmarks.step_time import OPTIMIZERS, OPTIONS, measure
from tlx_optim.ir.update import Update
from tlx_optim.kernels.base import Case
from tlx_optim.kernels.choice import choose


def path_on_a_gpu(framework, name):
    rule = tlx_optim.create(name, **OPTIONS.get(name, {}))._store.settings.rule
    case = Case(Update(rule), None, "float32", "float32", "gpu:0", None)
    return choose(tlx_optim.get_backend(framework), "auto", case)[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("framework", choices=["paddle", "mindspore"])
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--optimizers", nargs="+", choices=OPTIMIZERS, default=OPTIMIZERS)
    options = parser.parse_args()
    os.environ.setdefault("OMP_NUM_THREADS", str(os.cpu_count()))
    for size in options.workloads:
        arrays = workload(size)
        for name in options.optimizers:
            path = path_on_a_gpu(options.framework, name)
            if cell := measure(options.framework, name, arrays, [path]):
                theirs, ours = cell["peer"], cell[path]
                times = f"{theirs:7.2f} ms against {ours:7.2f} ms {theirs / ours:5.2f}x"
                print(f"{size:6}{name:9}{path:7}{times}", flush=True)


if __name__ == "__main__":
    main()
