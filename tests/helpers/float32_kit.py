"""What `Contents.in_float32` promises, for any framework's model."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal

from tlx_optim.checkpoint.contents import contents_of

BATCH = np.random.default_rng(0).integers(-8, 8, (3, 4)).astype("float32") / 8


def held(contents):
    tensors = list(map(contents.tensor, contents.entries))
    return list(map(id, tensors)), contents.entries, list(map(contents.read, contents.entries))


def check_two_dense_layers(model, call):
    """`call` takes a tensor, and runs the model, which is 4 -> 4 -> 4 and has no biases."""
    contents = contents_of(model, None)
    backend, before = contents.backend, held(contents)
    x = backend.from_numpy(BATCH)
    a, b = np.random.default_rng(1).normal(size=(2, 4, 4)).astype("float32")
    with pytest.raises(KeyboardInterrupt), contents.in_float32() as wide:
        assert {entry.dtype for entry in wide.entries} == {"float32"}
        assert_equal(list(map(wide.read, wide.entries)), before[2])
        for entry, value in zip(wide.entries, (a, b), strict=True):
            wide.write(entry, entry.layout.undo(value.T, entry.model_shape))
        for given in x, backend.cast(x, "float16"):
            assert_allclose(backend.to_numpy(call(given)), BATCH @ a @ b, atol=1e-5)
        last = wide.entries[1]
        _, (grad,) = backend.gradients(lambda: backend.math.sum(call(x)), [wide.tensor(last)])
        wanted = np.ones((4, 3)) @ BATCH @ a
        assert_allclose(last.layout.apply(backend.to_numpy(grad)), wanted, atol=1e-5)
        raise KeyboardInterrupt
    after = held(contents_of(model, None))
    assert after[:2] == before[:2]
    assert_equal(after[2], before[2])


def check_keras(policy):
    import keras

    dense = [keras.layers.Dense(4, use_bias=False, dtype=policy) for _ in "ab"]
    x = keras.Input([4], dtype=dense[0].compute_dtype)
    model = keras.Model(x, dense[1](keras.ops.cast(dense[0](x), dense[0].compute_dtype)))
    check_two_dense_layers(model, model)
    assert [layer.dtype_policy.name for layer in dense] == [policy, policy]
    assert keras.backend.standardize_dtype(model(BATCH).dtype) == dense[0].compute_dtype
