"""`tlx-optim doctor`. Each backend has its own process: frameworks clash, crash and hang."""

import json
import platform
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import tlx_optim
from tlx_optim.backends import get_backend
from tlx_optim.checkpoint.metadata import Json
from tlx_optim.cli.result import CommandResult
from tlx_optim.common import arguments
from tlx_optim.common.text import table
from tlx_optim.config.building import create
from tlx_optim.interface.registry import FRAMEWORKS, available_backends, canonical_name
from tlx_optim.testing.parity import TOLERANCE, Scenario, run, weight_error

STEPS = 20
# One of each family of kernels: a plain one, one with bias correction, and one with norms.
OPTIMIZERS = {
    "Momentum": {"lr": 0.01, "momentum": 0.9},
    "AdamW": {"lr": 0.05, "weight_decay": 0.01},
    "Lamb": {"lr": 0.1, "weight_decay": 0.01},
}


def doctor(asked: Sequence[str], timeout: float) -> CommandResult:
    timeout = arguments.real("--timeout", timeout, above=0, at_most=1e6)
    installed = available_backends()
    names = dict.fromkeys(map(canonical_name, asked) if asked else (*FRAMEWORKS, *installed))
    # A backend that was asked for by name is tried anyway, and fails with the install command.
    results = [
        _check(name, timeout) if asked or name in installed else _result(name, "not installed")
        for name in names
    ]
    ok = all(result["status"] != "failed" for result in results)
    versions = {"tlx_optim": tlx_optim.__version__, "python": platform.python_version()}
    lines = [
        ", ".join(f"{name} {version}" for name, version in versions.items()),
        *table(("backend", "status", "version", "devices", "parity error"), map(_row, results)),
        *(f"{result['name']}: {result['problem']}" for result in results if result["problem"]),
    ]
    return CommandResult(ok, {"ok": ok, **versions, "backends": results}, lines)


def _check(name: str, timeout: float) -> Json:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "result.json")
        code = "from tlx_optim.cli import doctor; doctor._check_in_this_process()"
        command = [sys.executable, "-c", code, name, str(path)]
        try:
            done = subprocess.run(
                command, capture_output=True, text=True, errors="replace", timeout=timeout
            )
        except subprocess.TimeoutExpired:
            return _result(name, "failed", problem=f"the check took more than {timeout:g} s")
        if done.returncode:
            last_words = "".join(done.stderr.strip().splitlines()[-1:])
            problem = f"the check ended with status {done.returncode}. {last_words}"
            return _result(name, "failed", problem=problem)
        found = json.loads(path.read_text())
    return _result(name, "failed" if found["problem"] else "ok", **found)


def _result(name: str, status: str, **found: object) -> Json:
    blank: Json = {"version": None, "devices": [], "errors": {}, "problem": None}
    return {"name": name, "status": status} | blank | found


def _row(result: Json) -> list[str]:
    error = f"{max(result['errors'].values()):.1e}" if result["errors"] else ""
    devices = ", ".join(result["devices"])
    return [result["name"], result["status"], result["version"] or "", devices, error]


def check_parity(name: str) -> Json:
    """Returns a backend's version, its devices, and its errors against the NumPy reference."""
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


def _check_in_this_process() -> None:
    """The whole of a child process. Frameworks print as they load, so the result goes to a file."""
    Path(sys.argv[2]).write_text(json.dumps(check_parity(sys.argv[1])))
