"""What `Contents.in_float32` and a probe promise, for any framework's model in half precision."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal

import tlx_optim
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
    nested = keras.Model(x, keras.Sequential([dense[1]])(dense[0](x)))
    check_two_dense_layers(nested, nested)
    assert [layer.dtype_policy.name for layer in dense] == [policy, policy]
    assert keras.backend.standardize_dtype(model(BATCH).dtype) == dense[0].compute_dtype


class TiedRun:
    """A model of three dense layers of width 4, whose first and last share a weight, under Adam."""

    def __init__(self, model, seed):
        self.model, self.contents = model, contents_of(model, None)
        self.backend, rng = self.contents.backend, np.random.default_rng(seed)
        assert len(self.contents.entries) == 2
        for entry in self.contents.entries:  # Each dtype holds these values exactly.
            self.contents.write(entry, rng.integers(-99, 99, (4, 4)).astype("float32") / 128)
        self.optimizer = tlx_optim.Adam(0.01, params=model)
        self.dtypes_seen = set()

    def output(self):
        dtype = self.contents.entries[0].dtype
        output = self.model(self.backend.cast(self.backend.from_numpy(BATCH), dtype))
        self.dtypes_seen.add(self.backend.dtype(output))
        return output

    def loss(self):
        return self.backend.math.sum(self.output())

    def step(self, has_kernels):
        weights = list(self.contents.params.values())
        if has_kernels:
            grads = self.optimizer.gradient(self.loss, weights)
        else:
            grads = [self.backend.from_numpy(BATCH.T @ BATCH) for _ in weights]
        self.optimizer.apply_gradients(zip(grads, weights))

    def state(self):
        return held(contents_of(self.model, None)), self.optimizer.state_dict()


def check_probes(build, dtype, folder, has_kernels=True):
    """`build(dtype)` returns a new model for a `TiedRun`.

    Without `has_kernels`, the framework cannot multiply in `dtype`, so only a probe runs the model.
    """
    path, exact = folder / "half", folder / "exact"
    full, half, unprobed, other = (
        TiedRun(build(each), seed) for each, seed in zip(["float32", *[dtype] * 3], [0, 0, 0, 1])
    )
    tlx_optim.save(exact, None, full.model, probe=full.loss)
    assert tlx_optim.verify(exact, half.model, half.loss, tolerance=1e-6).agrees
    assert half.dtypes_seen == {"float32"}
    for run in half, unprobed, other:
        run.step(has_kernels)
    before = half.state(), other.state()

    def fail():
        other.loss()
        raise KeyboardInterrupt

    tlx_optim.save(path, half.optimizer, half.model, probe=half.loss)
    assert "so do their gradients" in str(tlx_optim.compare(path, other.model, other.loss))
    assert not tlx_optim.verify(path, other.model, other.loss).agrees
    with pytest.raises(tlx_optim.PortError):  # Half precision would round this mistake away.
        tlx_optim.load(path, other.optimizer, other.model, probe=lambda: other.loss() * 1.0004)
    with pytest.raises(KeyboardInterrupt):
        tlx_optim.load(path, other.optimizer, other.model, probe=fail)
    with pytest.raises(KeyboardInterrupt):
        tlx_optim.save(folder / "none", other.optimizer, other.model, probe=fail)
    assert_equal((half.state(), other.state()), before)

    tlx_optim.load(path, other.optimizer, other.model, probe=other.loss)
    for run in half, unprobed, other:
        run.dtypes_seen.clear()
        run.step(has_kernels)
    for run in half, other:
        assert run.dtypes_seen == unprobed.dtypes_seen
        assert_equal(held(run.contents)[2], held(unprobed.contents)[2])


def tied_in_keras(dtype):
    import keras

    first, middle = (keras.layers.Dense(4, use_bias=False, dtype=dtype) for _ in "ab")
    x = keras.Input([4], dtype=dtype)
    return keras.Model(x, first(middle(first(x))))
