"""Each weight keeps its own state through loads, copies and new views."""

import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal

import tlx_optim
from tests.helpers.support import (
    FRAMEWORKS,
    apply,
    snapshot,
    tensor,
    values,
    warns_once,
    weight,
)

NUMPY = tlx_optim.get_backend("numpy")
WITH_GRAD = [name for name in FRAMEWORKS if name in ("torch", "paddle")]


def test_a_late_gradient_in_the_same_order_resumes_rightly(backend):
    weights, saved = [weight(backend, [0]), weight(backend, [0])], tlx_optim.Adam(0.1)
    resumed = tlx_optim.Adam()
    with warns_once():
        for grads in ([None, [-1]], [[1], [-1]], [[1], [-1]]):
            apply(saved, backend, grads, weights)
        resumed.load_state_dict(saved.state_dict())
        for _ in range(2):
            apply(resumed, backend, [[1], [-1]], weights)
    assert_allclose(values(backend, weights), [[-0.4], [0.5]], rtol=1e-5)


def test_a_loaded_state_that_meets_only_some_of_its_weights():
    weights, saved, resumed = [np.zeros(1), np.zeros(1)], tlx_optim.Adam(), tlx_optim.Adam()
    apply(saved, NUMPY, [[1], [1]], weights)
    resumed.load_state_dict(saved.state_dict())
    with pytest.raises(ValueError, match="has 2 weights where this step lists 1"):
        apply(resumed, NUMPY, [[1]], weights[1:])
    resumed.load_state_dict(saved.state_dict(), weights=weights)
    apply(resumed, NUMPY, [[1]], weights[1:])
    assert [each["count"] for each in resumed.state_dict()["weights"]] == [1, 2]


def test_a_loaded_state_that_meets_more_weights():
    weights, saved, resumed = [np.zeros(1), np.zeros(1)], tlx_optim.Adam(), tlx_optim.Adam()
    apply(saved, NUMPY, [[1]], weights[1:])
    resumed.load_state_dict(saved.state_dict())
    with pytest.raises(ValueError, match="has 1 weights where this step lists 2"):
        apply(resumed, NUMPY, [[1], [1]], weights)


def test_a_load_after_a_step_on_some_of_the_weights():
    weights, saved, resumed = [np.zeros(1), np.zeros(1)], tlx_optim.Adam(), tlx_optim.Adam()
    apply(saved, NUMPY, [[1], [1]], weights)
    apply(resumed, NUMPY, [[1]], weights[1:])
    with pytest.raises(ValueError, match="has met only 1 of 2"):
        resumed.load_state_dict(saved.state_dict())


def test_a_copy_that_meets_the_original_weights(backend):
    w, optimizer = weight(backend, [0]), tlx_optim.Adam()
    apply(optimizer, backend, [[1]], [w])
    with pytest.raises(ValueError, match="holds no state for 1 of these weights"):
        apply(copy.deepcopy(optimizer), backend, [[1]], [w])


def test_a_copy_made_with_only_some_of_its_weights_and_then_loaded():
    a, b, optimizer = np.zeros(1), np.zeros(1), tlx_optim.Adam()
    apply(optimizer, NUMPY, [[1], [1]], [a, b])
    a, copied = copy.deepcopy((a, optimizer))
    copied.load_state_dict(optimizer.state_dict())
    with pytest.raises(ValueError, match="holds no state for 1 of these weights"):
        apply(copied, NUMPY, [[1], [1]], [a, b])
    copied.add_param_group({"params": [b]})
    apply(copied, NUMPY, [[1], [1]], [a, b])
    assert [each["count"] for each in copied.state_dict()["weights"]] == [2, 1, 1]


@pytest.mark.parametrize("copier", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_goes_on_as_the_original_does(backend, copier):
    if (backend.name, copier) == ("jax", copy.deepcopy):
        pytest.skip("the deep copy of a Flax variable is a bare array")
    w = weight(backend, [1, 2])
    optimizer = tlx_optim.Adam(0.1, grad_clip=tlx_optim.ClipByGlobalNorm(1), params=[w])
    apply(optimizer, backend, [[3, 4]], [w])
    copied = copier(optimizer)
    assert copied.grad_norm == pytest.approx(5)
    own = copied.param_groups[0]["params"]
    apply(optimizer, backend, [[1, -1]], [w])
    apply(copied, backend, [[1, -1]], own)
    assert_equal(snapshot(copied, backend, own), snapshot(optimizer, backend, [w]))


def test_a_new_view_of_a_weight_on_every_step():
    w, optimizer = np.zeros(2, "float32"), tlx_optim.Adam()
    apply(optimizer, NUMPY, [[1, 1]], [w[:]])
    with pytest.raises(ValueError, match="Pass the same objects"):
        apply(optimizer, NUMPY, [[1, 1]], [w[:]])
    assert optimizer.iterations == 1


def test_a_residual_that_the_new_optimizer_has_no_place_for():
    w, saved = np.ones(1, "float16"), tlx_optim.SGD()
    apply(saved, NUMPY, [[1]], [w])
    with pytest.raises(ValueError, match="no place here for its residual"):
        tlx_optim.SGD(params=[np.ones(1)]).load_state_dict(saved.state_dict())


def test_a_state_of_tensors_loads_anywhere(backend):
    w, optimizer = weight(backend, [0, 1]), tlx_optim.Adam()
    apply(optimizer, backend, [[1, 2]], [w])
    state, resumed = optimizer.state_dict(as_tensors=True), tlx_optim.Adam(backend="numpy")
    assert backend.is_tensor(state["weights"][0]["slots"]["mean"])
    resumed.load_state_dict(state)
    assert_equal(resumed.state_dict(), optimizer.state_dict())


@pytest.mark.parametrize("name", WITH_GRAD)
def test_the_frameworks_own_save_and_load(name, tmp_path):
    backend, framework = tlx_optim.get_backend(name), __import__(name)
    w, path = weight(backend, [0, 1]), str(tmp_path / "state")
    optimizer, resumed = (tlx_optim.Adam(tlx_optim.lr.StepDecay(0.1, 2)) for _ in range(2))
    optimizer.apply_gradients([(tensor(backend, [1, 2]), w)])
    framework.save(optimizer.state_dict(as_tensors=True), path)
    resumed.load_state_dict(framework.load(path))
    assert_equal(resumed.state_dict(), optimizer.state_dict())
