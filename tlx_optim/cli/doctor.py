"""`tlx-optim doctor`. Each backend has its own process: frameworks clash, crash and hang."""

import json
import platform
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tlx_optim
from tlx_optim.cli.result import CommandResult
from tlx_optim.common import arguments
from tlx_optim.common.text import table
from tlx_optim.interface.registry import FRAMEWORKS, available_backends, canonical_name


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


def _check(name: str, timeout: float) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "result.json")
        command = [sys.executable, "-m", "tlx_optim.cli.probe", name, str(path)]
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


def _result(name: str, status: str, **found: Any) -> dict[str, Any]:
    blank: dict[str, Any] = {"version": None, "devices": [], "errors": {}, "problem": None}
    return {"name": name, "status": status} | blank | found


def _row(result: dict[str, Any]) -> list[str]:
    error = f"{max(result['errors'].values()):.1e}" if result["errors"] else ""
    devices = ", ".join(result["devices"])
    return [result["name"], result["status"], result["version"] or "", devices, error]
