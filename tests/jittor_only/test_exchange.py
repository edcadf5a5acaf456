"""Runs cross between Jittor and the other frameworks. The oracle is the one that saved."""

import numpy as np
import pytest

import tlx_optim
from tests.helpers import porting_kits
from tests.helpers.layer_kits import CASES, kit
from tests.helpers.porting_runs import MODELS
from tests.helpers.support import run_in_main_environment
from tests.jittor_only.exchange import BLOCKS, CROSSINGS, SLOW_CROSSINGS, leave, resume


def exchange(path, crossings, *options):
    for case in dict.fromkeys(case for _, case in crossings):
        leave(path, "jittor", case)
    run_in_main_environment("tests.jittor_only.exchange", path, *options)
    return path


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return exchange(tmp_path_factory.mktemp("exchange"), CROSSINGS)


@pytest.fixture(scope="module")
def slow_folder(tmp_path_factory):
    return exchange(tmp_path_factory.mktemp("exchange"), SLOW_CROSSINGS, "--slow")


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


@pytest.mark.parametrize("case", BLOCKS)
def test_attention_recurrent_and_lesser_layers_are_known(case):
    block = kit("jittor").layer(CASES[case])
    assert all(item.parts for item in tlx_optim.get_backend("jittor").models.describe(block))


@pytest.mark.exhaustive
@pytest.mark.parametrize(("other", "case"), SLOW_CROSSINGS)
def test_they_cross_both_ways(slow_folder, other, case):
    assert_same_outputs(slow_folder, "jittor", other, case)
    resume(slow_folder, other, "jittor", case)
    assert_same_outputs(slow_folder, other, "jittor", case)


def test_a_layer_is_watched_and_takes_what_is_written():
    jittor, seen = kit("jittor"), []
    model = porting_kits.kit("jittor").build(MODELS["dense"][0], seed=0)

    def clear(inputs):
        for weight in jittor.weights(model):
            jittor.backend.write(weight, np.zeros(weight.shape, "float32"))

    with jittor.backend.models.watching(model[0], clear, seen.append):
        output = jittor.output(model, MODELS["dense"][1])
    assert len(seen) == 1 and not output.any()
