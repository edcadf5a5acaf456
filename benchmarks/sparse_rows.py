"""Adam on a sparse gradient of 1,000 lookups into a table 64 wide, by rows and as a dense one.

python -m benchmarks.sparse_rows torch
"""

import importlib
import sys

import numpy as np

import tlx_optim
from benchmarks.common import median_ms


def step(backend, height, sparse):
    framework = importlib.import_module(backend.name)
    table = backend.new_weight(np.zeros((height, 64), np.float32))
    indices = backend.from_numpy(np.random.default_rng(0).integers(0, height, 1000))

    def loss():
        if backend.name == "tensorflow":
            return framework.reduce_sum(framework.gather(table, indices))
        return framework.nn.functional.embedding(indices, table, sparse=True).sum()

    optimizer = tlx_optim.Adam(sparse=sparse)
    grads = optimizer.gradient(loss, [table])
    return lambda: optimizer.apply_gradients(zip(grads, [table]))


if __name__ == "__main__":
    backend = tlx_optim.get_backend(sys.argv[1])
    cases = [(100_000, "rows"), (1_000_000, "rows"), (1_000_000, "dense")]
    for (height, sparse), ms in median_ms({case: step(backend, *case) for case in cases}).items():
        print(f"{height:>9,} rows, sparse={sparse!r}: {ms:.2f} ms")
