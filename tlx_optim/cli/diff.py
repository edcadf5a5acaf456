"""`tlx-optim diff`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

from tlx_optim.checkpoint import file
from tlx_optim.cli.differences import Tolerance, differences
from tlx_optim.cli.outcome import Outcome
from tlx_optim.common import arguments
from tlx_optim.common.text import table


def diff(a: Path, b: Path, rtol: float, atol: float, pairs: Sequence[str]) -> Outcome:
    rtol = arguments.real("--rtol", rtol, at_least=0)
    tolerance = Tolerance(rtol, arguments.real("--atol", atol, at_least=0))
    names = {}
    for pair in pairs:
        old, equals, new = pair.partition("=")
        if not equals:
            raise ValueError(f"--name takes IN_A=IN_B, got {pair!r}")
        names[old] = new
    for path in (a, b):
        path.stat()  # A missing path should be reported as that.
    if a.is_dir() != b.is_dir():
        raise ValueError("give two checkpoints or two folders, not one of each")
    return (_folders if a.is_dir() else _files)(a, b, tolerance, names)


def _files(a: Path, b: Path, tolerance: Tolerance, names: Mapping[str, str]) -> Outcome:
    found = differences(a, b, tolerance, names)
    data = {"a": str(a), "b": str(b), "same": not found, "differences": list(map(asdict, found))}
    if not found:
        return Outcome(True, data, [f"{a} and {b} agree"])
    rows = [
        (f"{d.relative:.2e}" if math.isfinite(d.relative) else "-", d.what, d.name, d.detail)
        for d in found
    ]
    lines = table(("relative", "what", "name", "difference"), rows)
    return Outcome(False, data, [f"{a} and {b} differ, worst first:", *lines])


def _folders(a: Path, b: Path, tolerance: Tolerance, names: Mapping[str, str]) -> Outcome:
    ours, theirs = _by_step(a), _by_step(b)
    shared = sorted(ours.keys() & theirs.keys())
    if not shared:
        raise ValueError(
            f"the folders share no step: {a} has {sorted(ours)}, and {b} has {sorted(theirs)}"
        )
    alone = {"a": sorted(ours.keys() - shared), "b": sorted(theirs.keys() - shared)}
    notes = [f"steps only in {side.upper()}: {steps}" for side, steps in alone.items() if steps]
    data: dict[str, object] = {f"steps_only_in_{side}": steps for side, steps in alone.items()}
    for index, step in enumerate(shared):
        outcome = _files(ours[step], theirs[step], tolerance, names)
        if not outcome.ok:
            before = f"they last agree at step {shared[index - 1]}" if index else "their first"
            data |= {"first_step": step, "agreeing_steps": shared[:index]}
            lines = [f"the runs part at step {step} ({before})", *outcome.lines, *notes]
            return Outcome(False, outcome.data | data, lines)
    data |= {"first_step": None, "agreeing_steps": shared}
    lines = [f"the runs agree at every shared step, from {shared[0]} to {shared[-1]}", *notes]
    return Outcome(True, outcome.data | {"a": str(a), "b": str(b)} | data, lines)


def _by_step(folder: Path) -> dict[int, Path]:
    """The folder's checkpoints by the optimizer's step. Of two for one step, the first by name."""
    steps: dict[int, Path] = {}
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or not path.is_file():
            continue
        try:
            with file.read(path) as reader:
                state = reader.metadata.optimizer
        except ValueError:
            if path.suffix == ".safetensors":
                raise
            continue
        if state is not None:
            steps.setdefault(state["iterations"], path)
    if not steps:
        raise ValueError(f"{folder} holds no checkpoint with an optimizer")
    return steps
