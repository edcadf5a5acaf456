"""A step that trains nothing gives a warning."""

import warnings

import numpy as np
import pytest

import tlx_optim
from tests.helpers.support import apply, freeze, warns_once, weight

NUMPY = tlx_optim.get_backend("numpy")


def test_a_warning_that_is_an_error_changes_nothing():
    w, optimizer = np.zeros(1, "float32"), tlx_optim.SGD(slot_dtype="int8")
    with warnings.catch_warnings(), pytest.raises(UserWarning):
        warnings.simplefilter("error")
        apply(optimizer, NUMPY, [[1]], [w])
    assert (w, optimizer.iterations) == (0, 0)


def test_gradients_for_frozen_weights_alone(framework):
    frozen = freeze(framework, weight(framework, [0]))
    with pytest.raises(ValueError, match="is frozen.*Pass the weights themselves"):
        apply(tlx_optim.SGD(), framework, [[1]], [frozen])
    optimizer = tlx_optim.SGD(params=[frozen])
    with warns_once("every weight that has a gradient is frozen"):
        for _ in range(2):
            apply(optimizer, framework, [[1]], [frozen])


@pytest.mark.parametrize("stepped", [False, True])
def test_a_warm_up_that_is_never_stepped(stepped):
    schedule, w = tlx_optim.lr.LinearWarmup(0.1, 10, 0.0, 0.1), np.zeros(1, "float32")
    optimizer = tlx_optim.SGD(schedule)
    with warns_once(*() if stepped else ["still at its first value, 0"]):
        for _ in range(300):
            apply(optimizer, NUMPY, [[1]], [w])
            schedule.step() if stepped else None
    assert (w < 0) == stepped


def test_gradients_that_are_always_none():
    optimizer, w = tlx_optim.SGD(), np.zeros(1)
    with warns_once("no trainable weight has had a gradient"):
        for _ in range(300):
            optimizer.apply_gradients([(None, w)])
