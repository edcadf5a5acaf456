"""Small slots, weights with no residual, and updates in the backward pass, on a device."""

from functools import partial

import numpy as np
import torch

import tlx_optim
import tlx_optim.torch
from tests.cuda.setting import host, normal

# Whole chunks and a part of a block; and a weight that is too small for 8 bits.
SHAPES = [(3, 1371), (5,)]


def _run(setting, build, dtype, steps, reload=False):
    def tensors(seed):
        arrays = normal(SHAPES, seed)
        return [setting.tensor(x, dtype) for x in arrays]

    weights = [x.requires_grad_() for x in tensors(0)]
    optimizer = build(kernel=setting.kernel)
    for step in range(steps):
        if reload:
            state, optimizer = optimizer.state_dict(), build(kernel=setting.kernel)
            optimizer.load_state_dict(state)
        optimizer.apply_gradients(zip(tensors(1 + step), weights))
    return np.concatenate([host(x).ravel() for x in weights])


def _in_numpy(build, steps):
    weights, optimizer = normal(SHAPES, 0), build(kernel="ops", backend="numpy")
    weights = [x.astype("float32") for x in weights]
    for step in range(steps):
        optimizer.apply_gradients(zip(normal(SHAPES, 1 + step), weights))
    return np.concatenate([x.ravel() for x in weights])


def rounds_as_numpy_does(setting, build):
    """A difference in the last bit now and then changes a rounding, and so a few weights."""
    found, expected = _run(setting, build, "float32", 3), _in_numpy(build, 3)
    assert np.mean(np.abs(found - expected) > 1e-5) < 0.002
    np.testing.assert_allclose(found, expected, atol=0.01)


def resumes_exactly(setting, build):
    runs = [_run(setting, build, "bfloat16", 3, reload=each) for each in (False, True)]
    np.testing.assert_equal(*runs)


def small_updates_add_up(setting, dtype):
    weight = setting.weight(np.full(4096, 1.5), dtype)
    gap = torch.finfo(weight.dtype).eps
    optimizer = tlx_optim.SGD(gap / 8, residual=False, kernel=setting.kernel)
    optimizer.apply_gradients([(torch.ones_like(weight), weight)])
    assert set(host(weight)) == {1.5, 1.5 - gap}
    np.testing.assert_allclose(np.mean(host(weight) < 1.5), 1 / 8, rtol=0.02)


def in_the_backward_pass(setting):
    def train(**options):
        weights = [setting.weight(x) for x in normal([(4, 4)] * 3, 0)]
        optimizer = tlx_optim.Adam(0.1, params=weights, kernel=setting.kernel, **options)
        for _ in range(2):
            optimizer.step(lambda: (weights[0] @ weights[1] @ weights[2]).tanh().sum())
        return list(map(host, weights)), optimizer.iterations

    np.testing.assert_equal(train(in_backward=True), train())


def reads_codes_of_format_2(setting):
    """Its scales are positive, and an int8 code c stood for ±scale·(c/127)²."""
    codes = np.resize(np.arange(-127, 128), 4096)
    weight = setting.weight(np.zeros(4096))
    optimizer = tlx_optim.torch.SGD([weight], 1.0, 0.5, slot_dtype="int8", kernel=setting.kernel)
    weight.grad = torch.zeros_like(weight)
    for _ in range(2):
        optimizer.step()
    state = optimizer.state_dict()
    state["state"][0] = {
        "momentum_buffer.codes": setting.tensor(codes, "int8"),
        "momentum_buffer.scales": setting.tensor(np.full(64, 3.0)),
    }
    optimizer.load_state_dict(state)
    optimizer.step()
    np.testing.assert_allclose(host(weight), -1.5 * codes * abs(codes) / 127**2, rtol=1e-5)


def checks():
    found = {"in the backward pass": in_the_backward_pass, "format 2": reads_codes_of_format_2}
    for name, dtype in [("AdamW", "bfloat16"), ("Lamb", "int8")]:
        build = partial(getattr(tlx_optim, name), 0.1, weight_decay=0.1, slot_dtype=dtype)
        found[f"{dtype} slots"] = partial(rounds_as_numpy_does, build=build)
        lean = partial(build, residual=False)
        found[f"resuming {dtype} slots"] = partial(resumes_exactly, build=lean)
    for dtype in ("float16", "bfloat16"):
        found[f"{dtype} with no residual"] = partial(small_updates_add_up, dtype=dtype)
    return found
