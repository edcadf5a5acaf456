import pytest

from tests.helpers.float32_kit import check_keras


@pytest.mark.parametrize("policy", ["bfloat16", "mixed_float16"])
def test_a_keras_model_computes_in_float32(policy):
    check_keras(policy)
