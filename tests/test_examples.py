"""The shared examples train alike on every framework."""

import importlib
from functools import cache
from pathlib import Path

import pytest
from numpy.testing import assert_allclose

from tests.support import FRAMEWORKS


@pytest.fixture(autouse=True)
def _examples_on_path(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "examples")


@cache
def digits_run(framework):
    digits = importlib.import_module("digits")
    task = digits.Task(framework)
    return digits.train(task, "adam", 150), task.accuracy()


@cache
def finetune_run(framework):
    finetune = importlib.import_module("finetune")
    task = finetune.Task(framework)
    finetune.pretrain(task)
    return finetune.finetune(task), task.accuracy()


@pytest.mark.parametrize("run", [digits_run, finetune_run])
def test_the_example_learns_and_the_curves_agree(framework, run):
    losses, accuracy = run(framework.name)
    assert accuracy >= 0.95
    assert_allclose(losses[:50], run(FRAMEWORKS[0])[0][:50], rtol=0, atol=1e-3)


@pytest.mark.skipif(FRAMEWORKS == ["jittor"], reason="it compares the other four")
def test_the_comparison_is_drawn(tmp_path, capsys):
    importlib.import_module("compare").compare(10, tmp_path / "curves.png")
    own, ours = (float(line.split()[-2]) for line in capsys.readouterr().out.splitlines()[-2:])
    assert ours < 1e-4 < 0.1 < own
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")
