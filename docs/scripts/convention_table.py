"""Prints the table of docs/conventions.md. Run: python -m docs.scripts.convention_table"""

import tlx_optim
from tests.helpers import mlx_runs, optax_runs
from tests.helpers.native_runs import (
    NATIVE,
    OURS,
    START,
    TOLERANCE,
    errors,
    reference,
    run_case,
)

TITLES = {"keras": "Keras", "paddle": "Paddle", "mindspore": "mindspore.nn", "optax": "optax"}
TITLES["mlx"] = "MLX"
CASES = NATIVE | {"optax": optax_runs.NATIVE, "mlx": mlx_runs.NATIVE}


def distances(case, framework, convention):
    """How far each weight of the framework's run is from that of our run in `convention`."""
    common = case, convention, tlx_optim.get_backend("numpy"), "ops"
    if framework == "optax":
        ours = run_case(*common, optax_runs.OURS, optax_runs.drops(case))
        return errors(optax_runs.reference(case), ours, START)
    if framework == "mlx":
        return errors(mlx_runs.reference(case), run_case(*common, mlx_runs.OURS), START)
    return errors(reference(framework, case).after_steps, run_case(*common), START)


def cell(case, framework):
    if case not in CASES[framework]:
        return "–"
    found = distances(case, framework, "torch")
    figures = ["0" if each <= TOLERANCE else f"{float(f'{each:.1g}'):g}" for each in found]
    return "same" if set(figures) == {"0"} else " / ".join(figures)


def table():
    rows = [["", *TITLES.values()], ["---"] * (1 + len(TITLES))]
    rows += [
        [case, *(cell(case, framework) for framework in TITLES)] for case in (*OURS, "Adan", "LARS")
    ]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


if __name__ == "__main__":
    tlx_optim.get_backend("mindspore")  # It cannot be imported after Paddle.
    print(table(), end="\n\n")
    for framework, title in TITLES.items():
        worst = max(distances(case, framework, framework).max() for case in CASES[framework])
        print(f"{title} against its convention, at worst: {worst:.1e}")
