"""On torch a Keras model is a torch module too, and the first release took it for one."""

from pathlib import Path

import keras
import numpy as np
import pytest
import torch

import tlx_optim
from tests.helpers.keras_kit import ENGINE, fit, keras_model
from tests.helpers.trainer_kit import START, adan, assert_same, own_loop

pytestmark = pytest.mark.skipif(ENGINE != "torch", reason="Keras runs on another backend")
SAVED = Path(__file__).parents[1] / "data" / "version1_keras_on_torch"


def loop(model, optimizer, steps):
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    for _ in range(steps):
        optimizer.zero_grad()
        (model(torch.ones(4, 3)) ** 2).sum().backward()
        optimizer.step()
        scheduler.step()
    return model.get_weights()


def test_the_result_of_to_native_serves_a_torch_loop_and_then_fit():
    ours, theirs = keras_model(), keras_model()
    native = tlx_optim.to_native(tlx_optim.Adam(0.1, params=ours))
    wanted = loop(theirs, torch.optim.Adam(theirs.parameters(), 0.1), 3)
    for found, each in zip(loop(ours, native, 3), wanted):
        np.testing.assert_allclose(found, each, atol=1e-6)
    ours.compile(native, "mse")
    fit(ours)
    assert native.wrapped.iterations == 9
    with pytest.raises(ValueError, match="needs JAX"):
        native.stateless_apply(native.variables, ours.weights, ours.weights)


@pytest.mark.parametrize("how", ["file", "state dict"])
def test_what_format_version_1_wrote_opens(how):
    """Both are of this model, after one step of Adam(0.1) with gradients of 1."""
    keras.utils.clear_session()  # Its weights went by the names that Keras makes up.
    optimizer = tlx_optim.Adam(0.1, params=(model := keras_model()))
    if how == "file":
        model.set_weights([0 * each for each in START])
        tlx_optim.load(SAVED.with_suffix(".safetensors"), optimizer, model)
    else:
        model.set_weights([each - 0.1 for each in START])
        optimizer.load_state_dict(torch.load(SAVED.with_suffix(".pt"), weights_only=False))
    optimizer.apply_gradients([(keras.ops.zeros_like(each), each) for each in model.weights])
    second = 0.1 * (0.09 / 0.19) / (0.000999 / 0.001999) ** 0.5
    for found, start in zip(model.get_weights(), START):
        np.testing.assert_allclose(found, start - 0.1 - second, atol=1e-6)


@pytest.mark.exhaustive
def test_fit_under_torch_compile():
    model = keras_model()
    model.compile(tlx_optim.to_native(adan(model.weights)), "mse", jit_compile=True)
    fit(model)
    assert_same(tlx_optim.get_backend("torch"), model.weights, own_loop(epochs=1))
