"""A model that recomputes its activations is probed as one that keeps them."""

import numpy as np
from numpy.testing import assert_allclose

from tlx_optim.checkpoint import file
from tlx_optim.io.saving import save

BATCH = np.random.default_rng(0).normal(size=(3, 4)).astype("float32")


def recorded(path, model, probe):
    """The activations and gradients that a probe puts into a checkpoint."""
    save(path, None, model, probe=probe)
    with file.read(path) as checkpoint:
        keys = [key for key in checkpoint.keys if not key.startswith("model/")]
        return {key: checkpoint.array(key) for key in keys}


def assert_same_record(found, wanted):
    assert found.keys() == wanted.keys() and any(key.startswith("gradient/") for key in wanted)
    for key, array in wanted.items():
        assert_allclose(found[key], array, atol=1e-5, err_msg=key)


def check_keras(mode, path):
    import keras

    def record(mode):
        keras.utils.set_random_seed(0)
        with keras.RematScope(None if mode == "function" else mode, output_size_threshold=1):
            model = keras.Sequential([keras.layers.Dense(4, "tanh"), keras.layers.Dense(2)])
        model(x := keras.ops.convert_to_tensor(BATCH))
        call = keras.remat(model) if mode == "function" else model
        return recorded(path, model, lambda: keras.ops.sum(call(x) ** 2))

    assert_same_record(record(mode), record(None))
