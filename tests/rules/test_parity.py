"""Every optimizer, on every backend and kernel path, against an independent float64 oracle."""

import inspect
from dataclasses import replace

import pytest

import tlx_optim
from tests.helpers.oracles import CASES, SCENARIO, oracle
from tlx_optim.kernels.choice import kernels_of
from tlx_optim.rules.adam import AdamRule, AdamWRule
from tlx_optim.testing.conformance import built_in_optimizers
from tlx_optim.testing.parity import assert_same, run

ON_ALL_FOUR = {"SGD", "Momentum", "Adagrad", "Adadelta", "RMSprop", "Adam", "AdamW", "Adamax"}


def has_path(backend, case, kernel, dtype):
    name, options = CASES[case]
    if kernel == "generated" and name in ("Muon", "Adafactor"):
        compiles = backend.name in ("tensorflow", "jax", "mlx")
        return compiles or (name == "Adafactor" and backend.name != "jittor")
    if kernel != "native":
        return True
    if backend.name == "torch":
        return name in {*ON_ALL_FOUR, "Nadam"}
    if backend.name == "mindspore" and dtype == "float64":
        return False
    if (backend.name, name) == ("paddle", "Lamb"):
        return options.get("trust_ratio", True)
    return (
        kernels_of(backend).native_ops is not None
        and name in ON_ALL_FOUR
        and "centered" not in options
    )


def check(backend, case, kernel, dtype, tolerance):
    name, options = CASES[case]
    optimizer = tlx_optim.create(name, kernel=kernel, **options)
    if not has_path(backend, case, kernel, dtype):
        with pytest.raises(ValueError, match=f"kernel='{kernel}' cannot update weight 0"):
            run(optimizer, SCENARIO, backend.name, dtype)
        return
    assert_same(SCENARIO, run(optimizer, SCENARIO, backend.name, dtype), oracle(case), tolerance)
    assert f"\n{kernel}: " in optimizer.explain()


def slow_in_float32(backend, case, kernel):
    """These take seconds for a case, so a sample stands for all. NumPy and torch run them all."""
    if kernel == "ops" and case == "Muon":  # That is its default path.
        return backend in ("tensorflow", "jax")
    if kernel == "ops" and backend in ("mindspore", "jittor", "jax"):
        return case != "Momentum-nesterov"
    if (backend, kernel) == ("mindspore", "native"):
        return case != "Adam"
    if case in ("Momentum-nesterov", "Adam", "Ftrl-regularised"):
        return False
    if kernel == "generated":  # Momentum and Ftrl have had their fuller cases.
        repeats = "-" in case or case in ("Momentum", "Ftrl")
        return backend in ("tensorflow", "jittor", "jax", "mlx") and repeats
    if kernel == "ops" and backend in ("tensorflow", "paddle"):
        return case != "Lamb"
    return backend in ("mindspore", "jittor")


def slow_in_float64(backend, case, kernel):
    """TensorFlow, JAX and Jittor compile each case anew for each dtype."""
    if kernel == "ops" and backend not in ("numpy", "torch"):
        return backend in ("mindspore", "jittor", "jax") or case != "Lamb"
    if backend in ("jittor", "jax") or (backend, kernel) == ("tensorflow", "generated"):
        return case != "Lamb"
    return False


def slow_in_maximize(backend, case, kernel):
    """The pipeline negates, not the rule, so one rule stands for all."""
    if (backend, kernel) == ("numpy", "ops"):
        return False
    return case != "Adam" or (kernel == "ops" and backend in ("mindspore", "jittor", "jax"))


@pytest.mark.exhaustive(when=slow_in_float32)
@pytest.mark.usefixtures("mlx_compiles")
@pytest.mark.parametrize("kernel", ["generated", "native", "ops"])
@pytest.mark.parametrize("case", CASES)
def test_float32(backend, case, kernel):
    check(backend, case, kernel, "float32", 2e-5)


@pytest.mark.exhaustive(when=slow_in_float64)
@pytest.mark.parametrize("kernel", ["generated", "native", "ops"])
@pytest.mark.parametrize("case", [case for case in CASES if "-" not in case])
def test_float64(backend, case, kernel):
    # Paddle's kernels take their hyperparameters as float32, whatever the weights are.
    rounds = backend.name == "paddle" and kernel == "native"
    check(backend, case, kernel, "float64", 2e-5 if rounds else 1e-9)


@pytest.mark.exhaustive(when=slow_in_maximize)
@pytest.mark.parametrize("kernel", ["auto", "ops"])
@pytest.mark.parametrize("case", CASES)
def test_maximize_descends_the_negated_gradients(backend, case, kernel):
    name, options = CASES[case]
    negated = replace(SCENARIO, grads=[[-grad for grad in grads] for grads in SCENARIO.grads])
    optimizer = tlx_optim.create(name, kernel=kernel, maximize=True, **options)
    assert_same(SCENARIO, run(optimizer, negated, backend.name, "float32"), oracle(case), 2e-5)


def test_the_cases_cover_every_argument():
    covered = {}
    for name, options in CASES.values():
        covered.setdefault(getattr(tlx_optim, name)()._store.settings.rule.__class__, set()).update(
            options
        )
    covered[AdamWRule] |= covered[AdamRule]  # They differ only in their decay.
    elsewhere = {"split", "use_muon"}  # They say what a weight is: tests/layers/test_viewing.py.
    elsewhere.add("ns_dtype")  # It gives other numbers: tests/rules/test_muon.py.
    for rule_type, arguments in covered.items():
        inherited = set().union(*(covered.get(base, ()) for base in rule_type.__mro__))
        assert set(inspect.signature(rule_type).parameters) - inherited - elsewhere == {
            "convention",
            "maximize",
        }, arguments
    assert {name for name, _ in CASES.values()} == built_in_optimizers().keys()
