"""The check that `doctor` runs on one backend, in a process of its own.

python -m tlx_optim.cli.probe BACKEND RESULT.json
"""

import json
import sys
from functools import partial
from pathlib import Path
from typing import Any

from tlx_optim.backends import get_backend
from tlx_optim.config.catalog import create
from tlx_optim.testing.parity import TOLERANCE, Scenario, run, weight_error

STEPS = 20
# One of each family of kernels: a plain one, one with bias correction, and one with norms.
OPTIMIZERS = {
    "Momentum": {"lr": 0.01, "momentum": 0.9},
    "AdamW": {"lr": 0.05, "weight_decay": 0.01},
    "Lamb": {"lr": 0.1, "weight_decay": 0.01},
}


def probe(name: str) -> dict[str, Any]:
    backend = get_backend(name)
    errors = {optimizer: _parity_error(name, optimizer) for optimizer in OPTIMIZERS}
    off = [optimizer for optimizer, error in errors.items() if not error <= TOLERANCE]
    return {
        "version": backend.version(),
        "devices": ["cpu", *backend.accelerators()],
        "errors": errors,
        "problem": f"{', '.join(off)}: further than {TOLERANCE} from float64" if off else None,
    }


def _parity_error(backend: str, name: str) -> float:
    scenario, build = Scenario.of(STEPS), partial(create, name, **OPTIMIZERS[name])
    reference = run(build(backend="numpy", kernel="ops"), scenario, "numpy", "float64")
    outcome = run(build(backend=backend), scenario, backend, "float32")
    return weight_error(scenario, outcome, reference)


if __name__ == "__main__":
    # Frameworks print as they load, so the result goes to a file.
    Path(sys.argv[2]).write_text(json.dumps(probe(sys.argv[1])))
