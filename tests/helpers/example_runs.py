"""Runs of the shared examples.

`python -m tests.helpers.example_runs FRAMEWORK FILE` makes them in a process of their own.
"""

import importlib
import json
import sys
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from unittest import mock

import tlx_optim
from tests.helpers.support import stop_mindspore_queueing

FOLDER = Path(__file__).parents[2] / "examples"


@dataclass(frozen=True)
class Run:
    losses: list[float]
    accuracy: float
    #: What `explain()` says, for each optimizer that the example made.
    explanations: list[str]


def _digits(task):
    return importlib.import_module("digits").train(task, "adam", 150)


def _finetune(task):
    finetune = importlib.import_module("finetune")
    finetune.pretrain(task)
    return finetune.finetune(task)


EXAMPLES = {"digits": _digits, "finetune": _finetune}


@cache
def run(example, framework):
    """`FOLDER` must be on the path."""
    task = importlib.import_module("digits").Task(framework)
    kind = tlx_optim.Optimizer
    with mock.patch.object(kind, "__init__", autospec=True, side_effect=kind.__init__) as made:
        losses = EXAMPLES[example](task)
    explanations = [call.args[0].explain() for call in made.call_args_list]
    return Run(losses, task.accuracy(), explanations)


def read(path):
    return {name: Run(**fields) for name, fields in json.loads(path.read_text()).items()}


def main(framework, path):
    if framework == "mindspore":
        stop_mindspore_queueing()
    sys.path.append(str(FOLDER))
    Path(path).write_text(json.dumps({name: asdict(run(name, framework)) for name in EXAMPLES}))


if __name__ == "__main__":
    main(*sys.argv[1:])
