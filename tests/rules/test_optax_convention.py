"""`convention="optax"` against optax."""

import numpy as np
import pytest

import tlx_optim
from tests.helpers import native_runs, optax_runs
from tests.helpers.support import BACKENDS
from tlx_optim.testing.conformance import built_in_optimizers

pytestmark = pytest.mark.parametrize("optax", ["optax"] * ("jax" in BACKENDS), indirect=True)


@pytest.fixture
def optax(request):
    return __import__(request.param)


@pytest.mark.exhaustive(when=lambda backend, case, **_: backend != "numpy" and case != "Adan")
@pytest.mark.parametrize("case", optax_runs.NATIVE)
def test_follows_optax(optax, backend, case):
    kernel = (
        "auto" if backend.name == "jax" else native_runs.quick_kernel(backend, case.split(",")[0])
    )
    got = native_runs.run_case(
        case, "optax", backend, kernel, optax_runs.OURS, optax_runs.drops(case)
    )
    native_runs.assert_follows(got, optax_runs.reference(case))


def test_every_optimizer_that_optax_has_is_among_the_cases(optax):
    tested = {optax_runs.OURS[case][0].__name__.lower() for case in optax_runs.NATIVE}
    others = set(map(str.lower, built_in_optimizers())) - tested
    assert {"ftrl", "adanbelief"} <= others
    for name in others - {"momentum"}:
        with pytest.raises(ValueError, match="no 'optax' convention"):
            tlx_optim.create(name, convention="optax")
    with pytest.raises(ValueError, match="optax's Nadam has no momentum_decay"):
        tlx_optim.Nadam(momentum_decay=0.1, convention="optax")


def assert_same_run(ours, theirs, shapes, steps=20, transposed=False):
    rng = np.random.default_rng(0)
    start = [rng.normal(size=shape) for shape in shapes]
    grads = [rng.normal(0.3, 1, (steps, *shape)) for shape in shapes]
    wanted = optax_runs.run(theirs, start, grads)
    turned = np.transpose if transposed else np.asarray
    weights = [np.array(turned(x), order="C") for x in start]
    for step in range(steps):
        ours.apply_gradients(zip([np.array(turned(x[step])) for x in grads], weights))
    for got, each in zip(weights, wanted):
        # Even in float64, optax keeps some of its scalars in float32.
        np.testing.assert_allclose(turned(got), each, rtol=0, atol=1e-6)


@pytest.mark.parametrize("kernel", ["ops", "generated"])
def test_adafactor_factors_the_two_largest_axes_of_a_large_weight(optax, kernel):
    ours = tlx_optim.Adafactor(0.3, convention="optax", kernel=kernel)
    shapes = [(130, 128), (130, 127), (128, 2, 129), (200,)]
    assert_same_run(ours, optax.adafactor(0.3), shapes, steps=15)
    slots = [[x.shape for x in each["slots"].values()] for each in ours.state_dict()["weights"]]
    assert slots == [[(130, 1), (1, 128)], [(130, 127)], [(128, 2, 1), (1, 2, 129)], [(200,)]]


@pytest.mark.parametrize("nesterov", [True, False])
def test_muon_has_the_scale_and_the_adam_of_optax(optax, nesterov):
    options = {"scale": "original", "ns_eps": 1e-8, "convention": "optax", "use_muon": True}
    ours = tlx_optim.Muon(0.02, nesterov=nesterov, weight_decay=0.1, **options)
    theirs = optax.contrib.muon(0.02, nesterov=nesterov, weight_decay=0.1, adam_weight_decay=0.1)
    assert_same_run(ours, theirs, [(4, 9), (9, 4), (5,)], transposed=True)


@pytest.mark.parametrize("name", ["lamb", "lion", "adam", "adamw"])
def test_the_default_convention_equals_optax_too(optax, name):
    decay = {} if name == "adam" else {"weight_decay": 0.1}
    ours = tlx_optim.create(name, 0.01, kernel="ops", **decay)
    assert_same_run(ours, getattr(optax, name)(0.01, **decay), [(4, 9), (5,)])
