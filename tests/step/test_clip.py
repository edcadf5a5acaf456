import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal

import tlx_optim
from tests.helpers.support import apply, snapshot, tensor, values, weight
from tlx_optim import ClipByGlobalNorm, ClipGradByNorm, ClipGradByValue, GradClip
from tlx_optim.kernels.choice import kernels_of


def applied(backend, grads, dtype="float32", **options):
    """What SGD with lr=1 takes from zero weights: the gradients as the update saw them."""
    weights = [weight(backend, np.zeros(np.shape(grad)), dtype) for grad in grads]
    optimizer = tlx_optim.SGD(1.0, **options)
    apply(optimizer, backend, grads, weights, dtype)
    return -np.concatenate([each.ravel() for each in values(backend, weights)]), optimizer


def test_none_and_empty_gradients_pass_through(backend):
    grads = [None, tensor(backend, [3, 4]), tensor(backend, [])]
    nothing, clipped, empty = values(backend, ClipByGlobalNorm(1)(grads))
    assert nothing is None and empty.size == 0
    assert_allclose(clipped, [0.6, 0.8], rtol=1e-6)
    assert_equal(backend.to_numpy(grads[1]), [3, 4])


@pytest.mark.parametrize("clip", [ClipByGlobalNorm(1), ClipGradByNorm(1)], ids=repr)
@pytest.mark.parametrize(
    ("dtype", "size"), [("float16", 100), ("float32", 1e20), ("float64", 1e200)]
)
def test_norms_do_not_overflow(backend, clip, dtype, size):
    grad = [3 * size, 4 * size]
    (clipped,) = clip([tensor(backend, grad, dtype)])
    assert backend.dtype(clipped) == dtype
    assert_allclose(backend.to_numpy(clipped), [0.6, 0.8], rtol=1e-3)
    assert_allclose(applied(backend, [grad], dtype, grad_clip=clip)[0], [0.6, 0.8], rtol=1e-3)


@pytest.mark.parametrize(("order", "norm"), [(1, 19), (2, 13), (math.inf, 12)])
def test_the_global_norm_on_every_path(backend, order, norm):
    for kernel in ["generated", "ops", *(["native"] if kernels_of(backend).native_ops else [])]:
        clip = ClipByGlobalNorm(2, order)
        result, optimizer = applied(backend, [[3, 4], -12], grad_clip=clip, kernel=kernel)
        assert_allclose(result, np.array([3, 4, -12]) * 2 / norm, rtol=1e-6)
        assert optimizer.grad_norm == pytest.approx(norm)


def test_a_small_gradient_is_left_exactly_as_it_is(backend):
    for clip in (ClipByGlobalNorm(10), ClipGradByNorm(10), ClipGradByValue(-5, 5)):
        assert_equal(applied(backend, [[3, 4]], grad_clip=clip)[0], [3, 4])


def test_hooks_run_in_order_and_before_decay(backend):
    hooks = [
        ClipGradByValue(-3, 4),
        GradClip(lambda grads: [g * 10 for g in grads]),
        ClipGradByNorm(5),
    ]
    w = weight(backend, [1, 1])
    apply(tlx_optim.SGD(1.0, weight_decay=100.0, grad_clip=hooks), backend, [[-9, 9]], [w])
    assert_allclose(backend.to_numpy(w), [1 + 3 - 100, 1 - 4 - 100], rtol=1e-6)


def test_a_subclass_may_work_in_place(backend):
    class Halve(GradClip):
        def __call__(self, grads):
            for index in range(len(grads)):
                grads[index] *= 0.5
            return grads

    w, grad = weight(backend, [0]), tensor(backend, [4])
    tlx_optim.SGD(1.0, grad_clip=Halve()).apply_gradients([(grad, w)])
    assert_equal(values(backend, [w, grad]), [[-2], [4]])


def test_the_clip_can_be_replaced(backend):
    optimizer, w = tlx_optim.SGD(1.0), weight(backend, [0])
    apply(optimizer, backend, [[5]], [w])
    optimizer.grad_clip = ClipGradByValue()
    apply(optimizer, backend, [[5]], [w])
    assert (backend.to_numpy(w), optimizer.grad_clip) == (-6, ClipGradByValue())


def test_a_bare_hook_edits_grad_where_weights_have_one(backend):
    w, grad = weight(backend, [0, 0]), tensor(backend, [3, 4])
    if backend.name not in ("torch", "paddle"):
        with pytest.raises(TypeError, match="GradClip"):
            tlx_optim.SGD(grad_clip=lambda weights: None).apply_gradients([(grad, w)])
        return
    clip_in_place = __import__(backend.name).nn.utils.clip_grad_norm_
    tlx_optim.SGD(1.0, grad_clip=lambda ws: clip_in_place(ws, 1)).apply_gradients([(grad, w)])
    assert_allclose(values(backend, [w, grad]), [[-0.6, -0.8], [3, 4]], rtol=1e-5)
    assert w.grad is None
    with pytest.raises(TypeError, match="GradClip"):
        tlx_optim.SGD(grad_clip=lambda ws: [each.grad for each in ws]).apply_gradients([(grad, w)])


@pytest.mark.parametrize(
    ("hook", "message"),
    [
        (lambda grads: None, "must return a list"),
        (lambda grads: grads[:1], "got 2 gradients and returned 1"),
        (lambda grads: grads[::-1], "weight 0 has the shape"),
        (lambda grads: [grads[0], None], "weight 1 must be a"),
    ],
)
def test_a_faulty_hook_changes_nothing(backend, hook, message):
    weights = [weight(backend, [1]), weight(backend, [1, 2])]
    optimizer = tlx_optim.Adam(grad_clip=GradClip(hook))
    before = snapshot(optimizer, backend, weights)
    with pytest.raises((TypeError, ValueError), match=message):
        apply(optimizer, backend, [[1], [1, 1]], weights)
    assert_equal(snapshot(optimizer, backend, weights), before)


@pytest.mark.parametrize(
    "build",
    [
        *(
            lambda c=c, t=t: c(t)
            for c in (ClipByGlobalNorm, ClipGradByNorm)
            for t in (-1, 0, math.nan)
        ),
        lambda: ClipGradByValue(math.nan, 1),
        lambda: ClipGradByValue(2, 1),
        lambda: ClipByGlobalNorm(1, norm_type=3),
    ],
)
def test_a_bad_threshold_is_refused_at_construction(build):
    with pytest.raises(ValueError, match="clip_|norm_type"):
        build()


@pytest.mark.parametrize(("order", "norm"), [(1, 7e20), (2, 5e20), (math.inf, 4e20)])
def test_the_global_norm_of_a_large_and_a_small_gradient(backend, order, norm):
    optimizer = tlx_optim.SGD(grad_clip=ClipByGlobalNorm(1, order), on_nonfinite="skip")
    large, weights = np.zeros(70_000), [weight(backend, np.zeros(size)) for size in (70_000, 1)]
    for large[-1] in (3e20, math.nan):
        apply(optimizer, backend, [large, [-4e20]], weights)
    assert_allclose(optimizer.grad_norm, norm, rtol=1e-6)
    assert (optimizer.iterations, optimizer.skipped_steps) == (1, 1)


@pytest.mark.parametrize("size", [1e-25, 1e-3, 1e20])
def test_the_norm_of_a_large_gradient_whose_squares_may_not_fit_float32(backend, size):
    _, optimizer = applied(backend, [np.full((300, 300), size)], grad_clip=ClipByGlobalNorm(1))
    assert_allclose(optimizer.grad_norm, 300 * size, rtol=1e-6)
