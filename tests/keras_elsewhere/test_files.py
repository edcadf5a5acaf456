"""A run that test_keras_backends.py began on TensorFlow goes on here."""

import os

import keras
import pytest

import tlx_optim.keras
from tests.helpers.keras_kit import ENGINE, fit
from tests.helpers.trainer_kit import assert_same, own_loop


@pytest.mark.skipif("TEST_KERAS_FILE" not in os.environ, reason="run it by test_keras_backends.py")
def test_a_keras_file_of_another_backend_resumes():
    fit(model := keras.saving.load_model(os.environ["TEST_KERAS_FILE"]))
    assert_same(tlx_optim.get_backend(ENGINE), model.weights, own_loop(epochs=2))
    assert model.optimizer.wrapped.iterations == 12
