"""Muon's iterations on matrices large enough for Gram steps and symmetric blocks."""

import copy
import io
from functools import partial

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_equal

import tlx_optim
import tlx_optim.torch
from tests.helpers.support import apply, values, weight

STANDARD = (3.4445, -4.775, 2.0315)
#: Amsel et al. (2025), "The Polar Express", for five steps and with its safety factor.
POLAR_EXPRESS = [
    (8.1566, -22.4833, 15.8788),
    (4.0429, -2.8089, 0.5000),
    (3.8917, -2.7725, 0.5061),
    (3.2858, -2.3681, 0.4645),
    (2.3465, -1.7098, 0.4232),
]
BARE = {"momentum": 0, "scale": "spectral", "use_muon": True}


def gradient(shape, decay=0.5, seed=0):
    """A matrix whose singular values fall as a power of their rank, as those of gradients do."""
    u, s, v = np.linalg.svd(np.random.default_rng(seed).normal(size=shape), full_matrices=False)
    return u * np.arange(1.0, len(s) + 1) ** -decay @ v


def by_singular_values(grad, steps):
    u, s, v = np.linalg.svd(grad, full_matrices=False)
    s = s / np.linalg.norm(s)
    for a, b, c in steps:
        s = a * s + b * s**3 + c * s**5
    return u * s @ v


def orthogonalized(backend, grad, dtype="float32", **options):
    weights = [weight(backend, np.zeros_like(grad), dtype)]
    apply(tlx_optim.Muon(1.0, **BARE, **options), backend, [grad], weights, dtype)
    return -values(backend, weights)[0] / (grad.shape[0] / grad.shape[1]) ** 0.5


def distance(found, wanted):
    return np.linalg.norm(found - wanted) / np.linalg.norm(wanted)


@pytest.mark.exhaustive(when=lambda backend, shape: backend != "torch" and shape != (600, 390))
@pytest.mark.parametrize("shape", [(390, 600), (600, 390), (401, 401), (790, 1200), (130, 200)])
def test_float32_takes_each_singular_value_through_the_polynomial(backend, shape):
    grad = gradient(shape)
    assert distance(orthogonalized(backend, grad), by_singular_values(grad, [STANDARD] * 5)) < 1e-5


@pytest.mark.parametrize("count", range(10))
def test_each_step_has_its_own_coefficients(count):
    backend, grad = tlx_optim.get_backend("numpy"), gradient((128, 200))
    steps = [*POLAR_EXPRESS, *[(1.875, -1.25, 0.375)] * 4][:count]
    found = orthogonalized(
        backend, grad, "float64", ns_steps=count, ns_coefficients=steps or STANDARD
    )
    assert_allclose(found, by_singular_values(grad, steps), atol=1e-11)


def test_a_list_of_coefficients_equals_optaxs():
    import optax

    grad = gradient((200, 128)).astype("float32")
    theirs = optax.contrib.muon(1.0, ns_coeffs=tuple(POLAR_EXPRESS))
    options = {"scale": "original", "ns_eps": 1e-8, "convention": "optax", "use_muon": True}
    w = np.zeros_like(grad.T)
    tlx_optim.Muon(1.0, ns_coefficients=POLAR_EXPRESS, **options).apply_gradients([(grad.T, w)])
    assert distance(w.T, theirs.update(grad, theirs.init(grad), grad)[0]) < 3e-5


@pytest.mark.parametrize("array", [np.array, partial(torch.tensor, dtype=torch.float64)])
def test_the_drop_in_takes_the_coefficients_as_an_array(array):
    optimizer = tlx_optim.torch.Muon(torch.nn.Linear(2, 2), ns_coefficients=array(POLAR_EXPRESS))
    assert optimizer.wrapped.ns_coefficients == tuple(POLAR_EXPRESS)


def test_a_config_holds_the_coefficients_as_lists():
    config = tlx_optim.Muon(ns_coefficients=POLAR_EXPRESS).get_config()
    assert config["ns_coefficients"] == list(map(list, POLAR_EXPRESS))
    assert tlx_optim.from_config(config).ns_coefficients == tuple(POLAR_EXPRESS)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"ns_coefficients": POLAR_EXPRESS[:3]}, "has 3 steps, but ns_steps is 5. Pass ns_steps=3"),
        ({"ns_coefficients": [(1, 2)] * 5}, "or each of its steps, must be a tuple of 3 numbers"),
        ({"ns_dtype": "int8"}, "unknown ns_dtype 'int8'"),
    ],
)
def test_wrong_settings_are_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tlx_optim.Muon(**options)


@pytest.mark.exhaustive(when=lambda backend, dtype: backend != "torch" and dtype == "float16")
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_has_the_error_of_its_dtype(backend, dtype):
    grad, unit = gradient((128, 200)), {"bfloat16": 2.0**-8, "float16": 2.0**-11}[dtype]
    found = orthogonalized(backend, grad, ns_dtype=dtype)
    assert unit / 2 < distance(found, by_singular_values(grad, [STANDARD] * 5)) < 8 * unit


def torchs_step(kind, grad, **options):
    w = torch.zeros(grad.shape, requires_grad=True)
    w.grad = torch.tensor(grad, dtype=torch.float32)
    kind([w], 1.0, **options).step()
    return -w.detach().numpy() / max(1, grad.shape[0] / grad.shape[1]) ** 0.5


@pytest.mark.parametrize("decay", [0, 0.5, 0.8, 1.5])
@pytest.mark.parametrize("shape", [(24, 96), (128, 512), (384, 384), (800, 400), (768, 1152)])
def test_bfloat16_is_within_twice_torchs_distance_from_float64(shape, decay):
    grad = gradient(shape, decay) if decay else np.random.default_rng(0).normal(size=shape)
    exact = by_singular_values(grad, [STANDARD] * 5)
    ours = torchs_step(tlx_optim.torch.Muon, grad, ns_dtype="bfloat16")
    assert distance(ours, exact) < 2 * distance(torchs_step(torch.optim.Muon, grad), exact)


def test_the_drop_in_takes_bfloat16_where_the_cpu_has_it():
    grad, has = gradient((24, 96)), torch.cpu.get_capabilities()
    is_native = any(has.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
    wanted = torchs_step(tlx_optim.torch.Muon, grad, ns_dtype="bfloat16" if is_native else None)
    assert_equal(torchs_step(tlx_optim.torch.Muon, grad), wanted)


@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_a_gradient_whose_squares_leave_float32_is_still_normalized(scale):
    backend, grad = tlx_optim.get_backend("torch"), gradient((8, 12))
    found = orthogonalized(backend, scale * grad, ns_eps=0, ns_dtype="float16")
    assert distance(found, by_singular_values(grad, [STANDARD] * 5)) < 0.01


@pytest.mark.parametrize(
    "options",
    [{}, {"nesterov": False, "ema": 0.5}, {"slot_dtype": "bfloat16"}, {"slot_dtype": "int8"}]
    + [{"grad_clip": tlx_optim.ClipGradByNorm(1.0), "split": 2}, {"split": (2, 1)}],
    ids=str,
)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_large_weights_that_torch_updates_in_place_equal_numpys(dtype, options):
    rng, results = np.random.default_rng(0), []
    start, *grads = rng.normal(size=(3, 2, 192, 384))
    for backend in map(tlx_optim.get_backend, ("torch", "numpy")):
        weights = [weight(backend, each / 1000, dtype) for each in start]
        optimizer = tlx_optim.Muon(0.1, weight_decay=0.1, use_muon=True, **options)
        for each in grads:
            apply(optimizer, backend, each, weights, dtype)
        results.append(np.array(values(backend, weights)))
    # Rounding may fall the other way for a few values.
    is_rounded = dtype == "bfloat16" or "slot_dtype" in options
    assert distance(*results) < (1e-3 if is_rounded else 1e-5)


@pytest.mark.parametrize("way", ["state_dict", "file", "copy"])
def test_the_settings_go_with_the_state(way, tmp_path):
    def build(**options):
        torch.manual_seed(0)
        model = torch.nn.Linear(8, 8)
        model(torch.randn(9, 8)).square().sum().backward()
        return model, tlx_optim.torch.Muon(model, **options)

    model, optimizer = build(ns_coefficients=POLAR_EXPRESS, ns_dtype=None)
    other, resumed = build()
    if way == "state_dict":
        torch.save(optimizer.state_dict(), file := io.BytesIO())
        resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    elif way == "file":
        tlx_optim.save(tmp_path / "run.safetensors", optimizer, model)
        tlx_optim.load(tmp_path / "run.safetensors", resumed, other)
    else:
        other, resumed = copy.deepcopy((model, optimizer))
        other.weight.grad = model.weight.grad
    optimizer.step()
    resumed.step()
    assert torch.equal(other.weight, model.weight)
