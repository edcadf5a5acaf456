import pytest

from tests.helpers.float32_kit import check_keras, check_probes, tied_in_keras


@pytest.mark.parametrize("policy", ["bfloat16", "mixed_float16"])
def test_a_keras_model_computes_in_float32(policy):
    check_keras(policy)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_probe_runs_in_float32_and_leaves_the_run_as_it_was(dtype, tmp_path):
    check_probes(tied_in_keras, dtype, tmp_path)
