"""Keras chooses its backend once in a process, so torch and JAX each get one of their own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers.keras_kit import fit, keras_model
from tests.helpers.support import BACKENDS, is_quick_run
from tests.helpers.trainer_kit import adan
from tlx_optim import to_native


@pytest.mark.parametrize("name", [name for name in ("torch", "jax") if name in BACKENDS])
def test_keras_runs_on(name, tmp_path):
    model, path = keras_model(), str(tmp_path / "run.keras")
    model.compile(to_native(adan(model.weights)), "mse")
    fit(model)
    model.save(path)
    tests = ["tests/adapters/test_trainer_keras.py", "tests/keras_elsewhere"]
    options = ["-q", "--tb=short", "-p", "no:cacheprovider", *["--all"] * (not is_quick_run())]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", *options, *tests],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"KERAS_BACKEND": name, "TEST_BACKENDS": name, "TEST_KERAS_FILE": path},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
