"""The GPT example learns, and alike on every framework.

`python -m tests.project.test_gpt_example FRAMEWORK FILE` makes the runs in a process of their own.
"""

import importlib
import json
import sys
from functools import cache
from pathlib import Path
from unittest import mock

import pytest
from numpy.testing import assert_allclose

from tests.helpers.example_runs import FOLDER
from tests.helpers.support import FRAMEWORKS, run_in_main_environment, stop_mindspore_queueing

TEXT = FOLDER.parent / "LICENSE"
TINY = {"batch": 4, "context": 8, "width": 16, "depth": 1}
OPTIMIZERS = ("muon", "adamw")

needs_torch = pytest.mark.skipif("torch" not in FRAMEWORKS, reason="it runs on torch alone")


@pytest.fixture(autouse=True)
def _examples_on_path(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)


def train(framework):
    gpt = importlib.import_module("gpt")
    text = TEXT.read_text()
    with mock.patch.object(gpt, "HELD_OUT_BATCHES", 2):
        return {x: gpt.train(gpt.Task(text, framework, **TINY), x, 15, 0.01) for x in OPTIMIZERS}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    @cache
    def get(framework):
        if framework != "mindspore" and framework in FRAMEWORKS:
            return train(framework)
        path = tmp_path_factory.mktemp("gpt") / "runs.json"
        run_in_main_environment("tests.project.test_gpt_example", framework, path)
        return json.loads(path.read_text())

    return get


@pytest.mark.exhaustive(when=lambda framework, name: framework not in ("torch", "paddle"))
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_loss_falls_and_the_curves_agree(framework, name, runs):
    run = runs(framework.name)[name]
    _, trained, averaged = run["held_out"][-1]
    # In so few steps the average lags behind.
    assert trained + 0.05 < averaged < run["losses"][0] - 0.05
    expected = runs("paddle" if framework.name == "torch" else "torch")[name]
    for curve in ("losses", "held_out"):
        assert_allclose(run[curve], expected[curve], rtol=0, atol=1e-4)


@needs_torch
def test_the_command_takes_the_users_text(tmp_path, capsys):
    gpt, text, losses = importlib.import_module("gpt"), tmp_path / "text", tmp_path / "losses"
    arguments = ["--optimizer=adamw", "--steps=2", f"--text={text}", f"--losses={losses}"]
    text.write_text("naïve 文字 " * 100, "utf-8")
    gpt.main(arguments)
    assert "step 2: held-out loss" in capsys.readouterr().out
    assert len(json.loads(losses.read_text())["losses"]) == 2
    text.write_text("too short")
    with pytest.raises(ValueError, match="650 characters or more"):
        gpt.main(arguments)


@pytest.mark.exhaustive
@needs_torch
def test_the_sweep_is_drawn(tmp_path):
    importlib.import_module("gpt_sweep").sweep(3, 2, tmp_path / "gpt.png", (0.01, 0.02), **TINY)
    assert (tmp_path / "gpt.png").read_bytes().startswith(b"\x89PNG")


if __name__ == "__main__":
    _, framework_name, output = sys.argv
    if framework_name == "mindspore":
        stop_mindspore_queueing()
    sys.path.append(str(FOLDER))
    Path(output).write_text(json.dumps(train(framework_name)))
