"""What is peculiar to Jittor: lazy graphs, its compiler's flags, its modules and NumPy 2."""

import os
import subprocess
import sys
from pathlib import Path

import jittor as jt
import numpy as np
import pytest
from jittor import nn
from numpy.testing import assert_allclose, assert_equal

import tlx_optim
from tests.cuda.cases import OPTIMIZERS
from tests.helpers.support import apply, tensor, values, weight
from tlx_optim.testing import check_optimizer

JITTOR, NUMPY = tlx_optim.get_backend("jittor"), tlx_optim.get_backend("numpy")
KERNELS = pytest.mark.parametrize("kernel", ["generated", "ops"])


@KERNELS
@pytest.mark.parametrize("style", ["function", "tensor", "accumulating"])
def test_the_graph_does_not_grow(style, kernel):
    w, live = weight(JITTOR, [1, 2]), []
    optimizer = tlx_optim.Adam(params=[w], kernel=kernel, grad_clip=tlx_optim.ClipByGlobalNorm(1))
    for _ in range(30):
        if style == "function":
            optimizer.apply_gradients(zip(optimizer.gradient(lambda: (w * w).sum()), [w]))
        elif style == "tensor":
            optimizer.step((w * w).sum())
        else:
            optimizer.backward((w * w).sum())
        live.append(jt.liveness_info())
    for count in ("lived_vars", "lived_ops"):
        assert live[-1][count] <= live[4][count]


@KERNELS
def test_queued_operations_read_the_weight_as_it_was(kernel):
    w = weight(JITTOR, [1, 2])
    queued, clone = (w * w).sum(), w.clone()
    apply(tlx_optim.SGD(1.0, kernel=kernel), JITTOR, [[1, 1]], [w])
    assert_equal(values(JITTOR, [queued, clone, w]), [[5], [1, 2], [0, 1]])


@KERNELS
def test_a_weight_keeps_its_name_and_takes_on_no_flags(kernel):
    w = weight(JITTOR, [1, 2]).name("fc.weight")
    apply(tlx_optim.Adam(kernel=kernel), JITTOR, [[1, 1]], [w])
    assert (w.name(), w.is_stop_grad(), w.is_stop_fuse()) == ("fc.weight", False, False)
    assert not w.compile_options and not jt.flags.compile_options and not jt.flags.no_fuse


def test_a_gradient_of_zero_is_not_taken_for_an_unused_weight(capfd):
    zeroed, detached, itself = (weight(JITTOR, each) for each in ([1, 2], [1, 2], [3]))
    optimizer = tlx_optim.SGD()
    grads = optimizer.gradient(lambda: (0 * zeroed + detached.detach()).sum(), [detached, zeroed])
    assert_equal(values(JITTOR, grads), [None, [0, 0]])
    assert_equal(values(JITTOR, optimizer.gradient(itself, [itself, zeroed])), [[1], None])
    assert "doesn't have gradient" not in "".join(capfd.readouterr())


@pytest.mark.exhaustive(when=lambda kernel: kernel == "ops")
@KERNELS
def test_a_users_rule(kernel):
    check_optimizer(OPTIMIZERS["a user's rule"], "jittor", kernel=kernel)


@KERNELS
@pytest.mark.parametrize(
    "clip", [tlx_optim.ClipGradByValue(), tlx_optim.ClipGradByNorm()], ids=repr
)
def test_nan_and_infinity_survive_jittors_fast_math(clip, kernel):
    results = []
    for backend, path in ((JITTOR, kernel), (NUMPY, "ops")):
        weights = [weight(backend, np.zeros(40)) for _ in range(2)]
        grads = [[np.nan, 2] * 20, [np.inf, -1] * 20]
        apply(tlx_optim.SGD(1.0, grad_clip=clip, kernel=path), backend, grads, weights)
        results.append(values(backend, weights))
    assert_equal(*results)


def test_a_weight_large_enough_for_threads():
    start, grad = np.random.default_rng(0).normal(size=(2, 7, 20011))
    w, expected = weight(JITTOR, start), start.copy()
    apply(tlx_optim.Lamb(1.0), JITTOR, [grad], [w])
    tlx_optim.Lamb(1.0, kernel="ops").apply_gradients([(grad, expected)])
    assert_allclose(JITTOR.to_numpy(w), expected, atol=2e-5)


@KERNELS
def test_automatic_mixed_precision_leaves_the_update_alone(kernel):
    w, grad = weight(JITTOR, [1, 1]), tensor(JITTOR, [1e-5, 1e-5])
    with jt.flag_scope(auto_mixed_precision_level=5):
        tlx_optim.SGD(1.0, kernel=kernel).apply_gradients([(grad, w)])
    assert_equal(JITTOR.to_numpy(w), np.float32([1 - 1e-5] * 2))


def test_momentum_follows_jittors_own_through_a_training_loop():
    ours, theirs = weight(JITTOR, [1, -2]), weight(JITTOR, [1, -2])
    optimizer, native = tlx_optim.SGD(0.1, 0.9, params=[ours]), jt.optim.SGD([theirs], 0.1, 0.9)
    for _ in range(10):
        optimizer.step((ours * ours).sum())
        native.step((theirs * theirs).sum())
    assert_allclose(*values(JITTOR, [ours, theirs]), atol=1e-6)


def test_a_module_is_described_as_jittor_names_it():
    model = nn.Module()
    model.body = nn.Sequential(nn.Linear(2, 2), jt.tanh, nn.BatchNorm(2))
    model.extra = nn.ParameterList([weight(JITTOR, [1])])
    model._private = weight(JITTOR, [1])
    model.register_buffer("kept", tensor(JITTOR, [1]))
    model.register_buffer("dropped", tensor(JITTOR, [1]), persistent=False)
    described = JITTOR.models.describe(model.eval())
    assert [each.name for each in described] == list(model.state_dict())
    buffers = [each.name for each in described if each.is_buffer]
    assert buffers == ["kept", "body.2.running_mean", "body.2.running_var"]


def test_a_scalar_weight_crosses_once_its_shape_is_declared(tmp_path):
    path, layouts = tmp_path / "run.safetensors", {"scale": tlx_optim.Layout(shape=())}
    for source, target in ((NUMPY, JITTOR), (JITTOR, NUMPY)):
        saved, loaded = weight(source, 2), weight(target, 0)
        first, second = tlx_optim.SGD(1.0, 0.5), tlx_optim.SGD()
        apply(first, source, [1], [saved])
        tlx_optim.save(path, first, {"scale": saved}, layouts=layouts if source is JITTOR else None)
        tlx_optim.load(
            path, second, {"scale": loaded}, layouts=layouts if target is JITTOR else None
        )
        apply(second, target, [1], [loaded])
        assert target.to_numpy(loaded) == -0.5


def test_the_code_in_the_manual_trains():
    page = (Path(__file__).parents[2] / "docs/jittor.md").read_text()
    exec(page.partition("```py\n")[2].partition("```")[0], names := {})
    assert names["opt"].iterations == 20


NUMPY_2_SCRIPT = """
import os, jittor as jt, numpy as np, tlx_optim

assert np.__version__.startswith("2.")
w = jt.empty((2,))
for entry in (
    lambda: tlx_optim.get_backend("jittor"),
    lambda: tlx_optim.SGD(backend="jittor"),
    lambda: tlx_optim.SGD(params=[w]),
    lambda: tlx_optim.SGD().apply_gradients([(w, w)]),
    lambda: tlx_optim.SGD().gradient(lambda: w, [w]),
    lambda: tlx_optim.ClipGradByValue()([w]),
    lambda: tlx_optim.save("file", None, jt.Module()),
    lambda: os.environ.update(TL_BACKEND="jittor") or tlx_optim.SGD(),
):
    with np.testing.assert_raises_regex(RuntimeError, "wrong values under NumPy 2.*'numpy<2'"):
        entry()
print("all refused")
"""


def test_numpy_2_is_refused_at_every_entry(tmp_path):
    path = os.pathsep.join(map(str, [Path(sys.prefix, "numpy2"), Path(__file__).parents[2]]))
    result = subprocess.run(
        [sys.executable, "-c", NUMPY_2_SCRIPT],
        env=os.environ | {"PYTHONPATH": path},
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert "all refused" in result.stdout, result.stderr


def test_small_slots_are_refused_and_their_state_loads():
    with pytest.raises(ValueError, match="jittor backend has no stochastic rounding"):
        tlx_optim.Adam(slot_dtype="int8", backend="jittor")
    small, ones = tlx_optim.SGD(1.0, 0.5, slot_dtype="int8", kernel="ops"), np.ones(4096, "f")
    small.apply_gradients([(ones, ones.copy())])
    w, optimizer = jt.zeros(4096), tlx_optim.SGD(1.0, 0.5, backend="jittor")
    optimizer.load_state_dict(small.state_dict())
    optimizer.apply_gradients([(jt.ones(4096), w)])
    assert_equal(w.numpy(), -1.5 * ones)
