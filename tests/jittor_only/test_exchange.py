"""Runs cross between Jittor and the other frameworks. The oracle is the one that saved."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tests.jittor_only.exchange import CROSSINGS, digits_losses, leave, resume


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    python = os.environ.get("TEST_OTHER_PYTHON")
    assert python, "set TEST_OTHER_PYTHON to an interpreter that has the other four frameworks"
    path = tmp_path_factory.mktemp("exchange")
    for case in dict.fromkeys(case for _, case in CROSSINGS):
        leave(path, "jittor", case)
    command = [python, "-m", "tests.jittor_only.exchange", path]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True)
    return path


def assert_same_outputs(folder, source, target, case):
    saved = np.load(folder / f"{source}-{case}.npz")
    resumed = np.load(folder / f"{source}-{case}-on-{target}.npz")
    assert saved.files == resumed.files
    for key in saved.files:
        np.testing.assert_allclose(resumed[key], saved[key], rtol=0, atol=1e-5, err_msg=key)


@pytest.mark.parametrize(("other", "case"), CROSSINGS)
def test_from_jittor(folder, other, case):
    assert_same_outputs(folder, "jittor", other, case)


@pytest.mark.parametrize(("other", "case"), CROSSINGS)
def test_to_jittor(folder, other, case):
    resume(folder, other, "jittor", case)
    assert_same_outputs(folder, other, "jittor", case)


def test_the_digits_example_follows_its_curve_on_torch(folder):
    expected = np.load(folder / "digits.npy")
    np.testing.assert_allclose(digits_losses("jittor"), expected, rtol=0, atol=1e-3)
