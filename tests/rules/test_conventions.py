"""Each convention against the framework's own optimizer."""

from pathlib import Path

import numpy as np
import pytest

import tlx_optim
from docs.scripts import convention_table
from tests.helpers import native_runs as runs
from tests.helpers.support import BACKENDS, apply, tensor, values, weight

CASES = runs.cases("keras", "paddle", "mindspore")
on_mindspore = pytest.mark.parametrize("convention", [c for c in ["mindspore"] if c in BACKENDS])


# test_from_native.py takes every case on the convention's own backend.
@pytest.mark.exhaustive(when=lambda backend, case, **_: backend != "numpy" and case != "Adam")
@pytest.mark.parametrize(("convention", "case"), CASES)
def test_follows_the_native_optimizer(backend, convention, case):
    got = runs.run_case(case, convention, backend, runs.quick_kernel(backend, case))
    runs.assert_follows(got, runs.reference(convention, case).after_steps)


def _has_standard_kernel(convention, case):
    kind, arguments = runs.OURS[case]
    return kind(**arguments, convention=convention)._store.settings.rule._native() is not None


@pytest.mark.parametrize("name", [name for name in ["paddle"] if name in BACKENDS])
@pytest.mark.parametrize(("convention", "case"), [c for c in CASES if _has_standard_kernel(*c)])
def test_native_kernels_follow_it(name, convention, case):
    got = runs.run_case(case, convention, tlx_optim.get_backend(name), "native")
    runs.assert_follows(got, runs.reference(convention, case).after_steps)


def _ours(kind, convention, **arguments):
    """The run of "plain" and "tiny", and of "decayed" with the same decay, on NumPy."""
    backend = tlx_optim.get_backend("numpy")
    weights = [weight(backend, start) for start in runs.START]
    groups = [{"params": weights[::2]}, {"params": weights[1:2], "weight_decay": runs.DECAY}]
    optimizer = kind(runs.LR, **arguments, params=groups, convention=convention)
    return runs.run_ours(optimizer, backend, weights, 0, runs.STEPS)


def _native(convention, kind, **arguments):
    loop = runs.Loop(convention)
    loop.native.build(kind, **arguments)
    return loop.run_native(0, runs.STEPS)


@pytest.mark.parametrize("convention", ["keras"] if "tensorflow" in BACKENDS else [])
def test_every_term_of_ftrl(convention):
    terms = {
        "l1_regularization_strength": 1e-6,
        "l2_shrinkage_regularization_strength": 0.2,
        "beta": 0.3,
    }
    wanted = _native(convention, "Ftrl", learning_rate_power=-0.4, **terms)
    runs.assert_follows(_ours(tlx_optim.Ftrl, convention, lr_power=-0.4, **terms), wanted)


@on_mindspore
def test_mindspore_momentum_kernel_ignores_nesterov_and_we_do_not(convention):
    native = _native(convention, "Momentum", momentum=0.9, use_nesterov=True)
    runs.assert_follows(_ours(tlx_optim.Momentum, convention, momentum=0.9), native)
    documented = _native(convention, "SGD", momentum=0.9, nesterov=True)
    assert runs.errors(native, documented, runs.START).min() > 1e-3
    runs.assert_follows(
        _ours(tlx_optim.Momentum, convention, momentum=0.9, nesterov=True), documented
    )


@on_mindspore
def test_mindspore_ftrl_kernel_gets_l1_wrong_and_we_follow_its_docs(convention):
    w, m, u = runs.START.astype(float), 0.1, 0
    for grad in runs.GRADS[: runs.STEPS]:
        g = grad + np.array([0, runs.DECAY, 0])[:, None, None] * w
        u = u + g - (np.sqrt(m + g * g) - np.sqrt(m)) / runs.LR * w
        m = m + g * g
        w = np.where(abs(u) > 0.5, (np.sign(u) * 0.5 - u) / (np.sqrt(m) / runs.LR), 0)
    runs.assert_follows(_ours(tlx_optim.Ftrl, convention, l1_regularization_strength=0.5), w)
    assert runs.errors(_native(convention, "FTRL", l1=0.5), w, runs.START)[0] > 1e-3


@on_mindspore
@pytest.mark.parametrize(("size", "kernel_is_right"), [(3, True), (64, False)])
def test_mindspore_rmsprop_kernel_moves_eps_in_its_vector_loop(convention, size, kernel_is_right):
    from mindspore import nn

    backend = runs.backend_of(convention)
    theirs, ours = (weight(backend, np.zeros(size)) for _ in range(2))
    grad, documented = np.full(size, 2.0), -2 / np.sqrt(2.5 + 1)
    nn.RMSProp([theirs], 1.0, decay=0.5, epsilon=1.0)((tensor(backend, grad),))
    apply(tlx_optim.RMSprop(1, rho=0.5, eps=1, convention=convention), backend, [grad], [ours])
    np.testing.assert_allclose(backend.to_numpy(ours), documented, rtol=1e-6)
    assert np.allclose(backend.to_numpy(theirs), documented) == kernel_is_right


def test_mindspore_lamb_follows_its_docs_as_it_has_no_cpu_kernel():
    w, m, v = runs.START.astype(float), 0, 0
    for t, g in enumerate(runs.GRADS[: runs.STEPS].astype(float), 1):
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
        r = m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.999**t)) + 1e-6)
        r = r + np.array([0, runs.DECAY, 0])[:, None, None] * w
        w_norm, r_norm = (np.linalg.norm(x, axis=(1, 2), keepdims=True) for x in (w, r))
        w = w - runs.LR * w_norm / r_norm * r
    runs.assert_follows(_ours(tlx_optim.Lamb, "mindspore"), w)


@pytest.mark.parametrize(
    ("kind", "arguments", "grad", "rates", "wanted"),
    [
        (tlx_optim.Adam, {"eps": 1e-6}, 1e-6, [1], -0.03065),
        (tlx_optim.RMSprop, {"rho": 0.9, "eps": 1}, 1, [1], -0.95346),
        (tlx_optim.SGD, {"momentum": 0.9}, 1, [1, 0.1], -2.0),
    ],
)
def test_small_keras_cases(backend, kind, arguments, grad, rates, wanted):
    optimizer, w = kind(**arguments, convention="keras", kernel="ops"), weight(backend, [0])
    for optimizer.lr in rates:
        apply(optimizer, backend, [[grad]], [w])
    assert values(backend, [w])[0] == pytest.approx([wanted], abs=1e-5)


@pytest.mark.parametrize(
    ("kind", "convention"),
    [(tlx_optim.Nadam, "mindspore"), (tlx_optim.Ftrl, "paddle")]
    + [(tlx_optim.RAdam, "keras"), (tlx_optim.RAdam, "mindspore"), (tlx_optim.Adafactor, "paddle")]
    + [
        (kind, convention)
        for kind in (tlx_optim.Lion, tlx_optim.Muon, tlx_optim.ScheduleFreeAdamW)
        for convention in ("paddle", "mindspore")
    ]
    + [
        (kind, convention)
        for kind in (tlx_optim.Adan, tlx_optim.AdanBelief, tlx_optim.LARS)
        for convention in ("keras", "paddle", "mindspore")
    ],
)
def test_a_convention_that_does_not_exist_is_an_error(kind, convention):
    with pytest.raises(ValueError, match=f"no '{convention}' convention"):
        kind(convention=convention)


@pytest.mark.parametrize(
    "page",
    ["conventions.md"]
    if {"tensorflow", "paddle", "mindspore", "jax", "mlx"} <= {*BACKENDS}
    else [],
)
def test_the_documented_table_is_current(page):
    text = (Path(__file__).parents[2] / "docs" / page).read_text(encoding="utf-8")
    assert convention_table.table() in text
