"""The time of the import, and of the first steps with an empty and a filled kernel cache.

Two steps are timed together, because TensorFlow builds its graph on the second.

python -m benchmarks.first_step torch
"""

import os
import subprocess
import sys
import tempfile

IMPORT = """
import time
start = time.perf_counter()
import tlx_optim
print(f"{time.perf_counter() - start:.2f} s")
"""
FIRST_STEP = """
import sys, time
import tlx_optim
from benchmarks.common import our_step, workload
backend = tlx_optim.get_backend(sys.argv[1])
step = our_step(backend, tlx_optim.create(sys.argv[2]), *workload("many"))
start = time.perf_counter()
step()
step()
print(f"{time.perf_counter() - start:.2f} s")
"""


def timed(script, *arguments, cache=""):
    command, environment = (
        [sys.executable, "-c", script, *arguments],
        os.environ | {"TLX_OPTIM_CACHE": cache},
    )
    return subprocess.run(
        command, env=environment, capture_output=True, text=True, check=True
    ).stdout.strip()


if __name__ == "__main__":
    print("import, with NumPy's:", timed(IMPORT))
    for name in ("Adam", "Lamb"):
        with tempfile.TemporaryDirectory() as folder:
            cold, warm = (timed(FIRST_STEP, sys.argv[1], name, cache=folder) for _ in range(2))
        print(f"{name}: cold {cold}, warm {warm}")
