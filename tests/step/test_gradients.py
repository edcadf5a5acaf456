"""`gradient`, `record` and closures behave the same on every framework."""

import pytest
from numpy.testing import assert_allclose, assert_equal

import tlx_optim
from tests.helpers.support import freeze, tensor, values, weight


@pytest.fixture
def w(framework):
    return weight(framework, [1, 2])


@pytest.fixture
def loss(framework, w):
    return lambda: framework.math.sum(w * w)


@pytest.fixture
def recorder(framework):
    """A framework that can differentiate a computed loss. The others' own tests have a refusal."""
    if not framework.takes_tensors:
        pytest.skip("JAX and MLX differentiate only functions")


@pytest.mark.usefixtures("recorder")
def test_a_function_or_a_recorded_tensor(framework, w, loss):
    optimizer = tlx_optim.SGD()
    with optimizer.record():
        recorded = loss()
    for form in (recorded, recorded, loss):
        assert_equal(values(framework, optimizer.gradient(form, [w])), [[2, 4]])


def test_value_and_gradient(framework, w, loss):
    value, grads = tlx_optim.SGD().value_and_gradient(loss, {"w": w})
    assert_equal(values(framework, [value, *grads]), [5, [2, 4]])


def test_unused_and_frozen_weights_get_none(framework, w):
    frozen, unused = freeze(framework, weight(framework, [3, 3])), weight(framework, [4])
    grads = tlx_optim.SGD().gradient(lambda: framework.math.sum(w * frozen), [frozen, w, unused])
    assert_equal(values(framework, grads), [None, [3, 3], None])


def test_a_frozen_weight_is_not_updated(framework, w):
    frozen, grad = freeze(framework, weight(framework, [3, 3])), tensor(framework, [1, 1])
    tlx_optim.SGD(1.0, weight_decay=1.0).apply_gradients([(grad, frozen), (grad, w)])
    assert_equal(values(framework, [frozen, w]), [[3, 3], [-1, -1]])


def test_gradients_are_fresh_and_never_changed(framework, w):
    other = weight(framework, [5, 6])
    optimizer = tlx_optim.Momentum(0.1, 0.9, 0.1, True, tlx_optim.ClipByGlobalNorm(0.1))
    first = optimizer.gradient(lambda: framework.math.sum(w + other), [w, other])
    optimizer.apply_gradients(zip(first, [w, other]))
    second = optimizer.gradient(lambda: framework.math.sum(3 * w + other), [w, other])
    optimizer.apply_gradients()
    assert_equal(values(framework, first + second), [[1, 1], [1, 1], [3, 3], [1, 1]])


def test_the_gradients_passed_are_the_ones_applied(framework):
    optimizer, w = tlx_optim.SGD(1.0), weight(framework, [0])
    (grad,) = optimizer.gradient(lambda: framework.math.sum(2 * w), [w])
    optimizer.apply_gradients([(grad / 2, w)])
    assert framework.to_numpy(w) == -1


def test_with_no_pairs_the_last_gradients_are_applied_once(framework, w, loss):
    optimizer = tlx_optim.SGD(0.25)
    assert optimizer.gradient(loss, iter([w]), return_grad=False) is None
    optimizer.apply_gradients()
    with pytest.raises(RuntimeError, match="no gradients to apply"):
        optimizer.apply_gradients()
    assert_equal(framework.to_numpy(w), [0.5, 1])


def test_a_closure_runs_first_with_gradients_enabled(framework, w, loss):
    optimizer = tlx_optim.SGD(0.25)

    def closure():
        value = loss()
        optimizer.gradient(value if framework.takes_tensors else loss, [w])
        return value

    with framework.updating():
        value = optimizer.apply_gradients(closure=closure)
    assert_equal(values(framework, [value, w]), [5, [0.5, 1]])


@pytest.mark.usefixtures("recorder")
def test_an_unrecorded_tensor_says_how_to_record_it(framework, w, loss):
    with framework.updating():
        unrecorded = loss()
    if framework.name == "jittor":
        unrecorded = unrecorded.stop_grad()
    for form in (unrecorded, lambda: unrecorded):
        with pytest.raises((RuntimeError, ValueError), match=r"with opt\.record\(\)"):
            tlx_optim.SGD().gradient(form, [w])


def test_a_loss_that_reaches_no_weight(framework, loss):
    with pytest.raises(ValueError, match="reaches none of the weights"):
        tlx_optim.SGD().gradient(loss, [weight(framework, [1])])


def test_a_loss_must_be_one_number_of_this_framework(framework, w):
    with pytest.raises(ValueError, match="must be one number"):
        tlx_optim.SGD().gradient(lambda: w * w, [w])
    with pytest.raises(TypeError, match=f"must be a {framework.name} tensor"):
        tlx_optim.SGD().gradient(lambda: 1.0, [w])


def test_a_used_up_iterator_of_weights(framework, loss):
    with pytest.raises(ValueError, match="used up"):
        tlx_optim.SGD().gradient(loss, iter([]))


def test_numpy_cannot_differentiate():
    w = weight(tlx_optim.get_backend("numpy"), [1])
    with pytest.raises(RuntimeError, match="cannot differentiate"):
        tlx_optim.SGD().gradient(lambda: w.sum(), [w])


@pytest.mark.usefixtures("recorder")
def test_two_optimizers_share_one_graph_without_leaks(framework):
    generator, critic = weight(framework, [2]), weight(framework, [3])
    first, second = tlx_optim.SGD(1.0, params=[generator]), tlx_optim.SGD(1.0, params=[critic])
    with first.record():
        score = framework.math.sum(generator * critic)
        generator_loss, critic_loss = -score, 10 * score
    first.backward(generator_loss)
    second.backward(critic_loss)
    first.step()
    second.step()
    assert_equal(values(framework, [generator, critic]), [[5], [-17]])


def test_loss_scaling_rescues_small_float16_gradients(framework):
    def gradient(**options):
        w = weight(framework, [1.0])

        def loss():
            half = framework.cast(w, "float16")
            return framework.math.sum(framework.cast(half, "float32")) * 1e-9

        return framework.to_numpy(tlx_optim.SGD(**options).gradient(loss, [w])[0])

    assert gradient() == 0
    assert_allclose(gradient(loss_scale="dynamic"), [1e-9], rtol=1e-2)


def test_the_loss_scale_backs_off_grows_and_comes_before_the_clip(framework, w):
    scaling = tlx_optim.LossScale(initial_scale=8, growth_interval=2)
    clip = tlx_optim.ClipGradByValue(-5, 5)
    optimizer = tlx_optim.SGD(1.0, grad_clip=clip, loss_scale=scaling, params=[w])
    scales = []
    for factor in (1.0, 1e38, 1.0, 1.0, 1.0):
        optimizer.step(lambda factor=factor: framework.math.sum(w) * factor)
        scales.append(optimizer.current_loss_scale)
    assert (scales, optimizer.skipped_steps) == ([8, 4, 4, 8, 8], 1)
    assert_equal(framework.to_numpy(w), [-3, -2])
    resumed = tlx_optim.SGD(loss_scale=scaling, params=[w])
    resumed.load_state_dict(optimizer.state_dict())
    resumed.step(lambda: framework.math.sum(w))
    assert resumed.current_loss_scale == 16
