import keras
import pytest

from tests.helpers.recomputing_kit import check_keras


@pytest.mark.skipif(not hasattr(keras, "remat"), reason="needs Keras 3.9")
@pytest.mark.parametrize("mode", ["full", "activations", "function"])
def test_a_probe_sees_into_remat(mode, tmp_path):
    check_keras(mode, tmp_path / "run")
