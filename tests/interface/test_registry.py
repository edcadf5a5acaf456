"""Importing the package, and choosing a backend."""

from pathlib import Path

import numpy as np
import pytest

import tlx_optim
from tests.helpers.support import FRAMEWORK_MODULES, apply, python, weight


def test_importing_loads_no_framework_prints_nothing_and_writes_nothing(tmp_path):
    heavy = {*FRAMEWORK_MODULES, "triton", "numba", "matplotlib", "safetensors"}
    script = "import sys, tlx_optim; tlx_optim.available_backends(); "
    script += f"assert not {heavy} & set(sys.modules)"
    root = str(Path(tlx_optim.__file__).parents[1])
    done = python(script, cwd=tmp_path, env={"HOME": str(tmp_path), "PYTHONPATH": root})
    assert (done.stdout, done.stderr, list(tmp_path.iterdir())) == ("", "", [])


@pytest.mark.parametrize(
    ("spelling", "name"),
    [
        (" PyTorch ", "torch"),
        ("TF", "tensorflow"),
        ("PaddlePaddle", "paddle"),
        ("ms\n", "mindspore"),
        ("NumPy", "numpy"),
    ],
)
def test_spellings(spelling, name, monkeypatch):
    monkeypatch.setenv("TL_BACKEND", spelling)
    assert tlx_optim.get_backend(spelling).name == tlx_optim.get_backend().name == name


def test_the_argument_beats_the_variable_which_beats_the_weights(monkeypatch):
    numpy = tlx_optim.get_backend("numpy")

    def step(**options):
        optimizer, w = tlx_optim.SGD(1.0, **options), weight(numpy, [0])
        apply(optimizer, numpy, [[1]], [w])
        return w.item()

    monkeypatch.setenv("TL_BACKEND", "torch")
    assert step(backend="numpy") == -1
    with pytest.raises(TypeError, match="is a numpy tensor, but this optimizer works on torch"):
        step()
    monkeypatch.setenv("TL_BACKEND", " ")
    assert step() == -1


def test_an_unknown_name_lists_the_known_ones():
    with pytest.raises(ValueError, match="Did you mean 'torch'.*'mindspore'"):
        tlx_optim.Adam(backend="torhc")


def test_a_missing_framework_gives_the_install_command():
    script = """
import sys, tlx_optim
sys.path[:] = [path for path in sys.path if "site-packages" not in path]
assert tlx_optim.available_backends() == ["numpy"]
try: tlx_optim.Adam(backend="paddle")
except RuntimeError as error: print(error)
"""
    assert python(script).stdout == "paddle is not installed: pip install paddlepaddle\n"


def test_the_wrong_import_order_is_explained():
    script = """
import paddle, tlx_optim
try: tlx_optim.get_backend("mindspore")
except RuntimeError as error: print(error)
"""
    assert "import mindspore first" in python(script).stdout


def test_optimizers_by_name():
    assert {"adam", "adanbelief", "lars", "rmsprop"} <= set(tlx_optim.list_optimizers())
    optimizer = tlx_optim.create(" RMSprop", 0.5, rho=0.7)
    assert (type(optimizer), optimizer.lr, optimizer.rho) == (tlx_optim.RMSprop, 0.5, 0.7)


def test_keras_variables_are_weights_and_can_be_frozen():
    import keras

    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1, kernel_initializer="ones")])
    kernel, bias = model.weights
    optimizer, x = tlx_optim.SGD(1.0, params=model), np.ones((1, 2), np.float32)
    for frozen in (False, True, False):
        grads = optimizer.gradient(lambda: model(x), [kernel, bias])
        bias.trainable = not frozen
        optimizer.apply_gradients(zip(grads, [kernel, bias]))
        bias.trainable = True
    assert (kernel.numpy().tolist(), bias.numpy().tolist()) == ([[-2], [-2]], [-2])
