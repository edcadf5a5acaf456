"""Runs cross between Jittor and the other frameworks. The oracle is the one that saved."""

import numpy as np
import pytest

from tests.jittor_only.exchange import CROSSINGS, leave, resume
from tests.support import run_in_main_environment


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("exchange")
    for case in dict.fromkeys(case for _, case in CROSSINGS):
        leave(path, "jittor", case)
    run_in_main_environment("tests.jittor_only.exchange", path)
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
