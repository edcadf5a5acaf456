"""Activation checkpointing gives the right gradients or an error, and never a silent None."""

import pytest
from numpy.testing import assert_equal

import tlx_optim
from tests.helpers.support import values, weight


def checkpoint_of(name):
    if name == "torch":
        from torch.utils.checkpoint import checkpoint
    else:
        from paddle.distributed.fleet.utils import recompute as checkpoint
    return checkpoint


@pytest.mark.parametrize("name", ["torch", "paddle"])
def test_only_the_non_reentrant_form_is_accepted(name):
    backend = tlx_optim.get_backend(name)
    x, inner, outer = (weight(backend, [value]) for value in (2, 3, 5))

    def gradients(reentrant):
        def loss():
            options = {"use_reentrant": reentrant, "preserve_rng_state": False}
            return (checkpoint_of(name)(lambda h: h * inner, x, **options) * outer).sum()

        return values(backend, tlx_optim.SGD().gradient(loss, [inner, outer]))

    assert_equal(gradients(False), [[10], [6]])
    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        gradients(True)


def test_mindspore_points_to_its_own_function():
    backend = tlx_optim.get_backend("mindspore")
    from mindspore import nn

    cell, x = nn.Dense(1, 1), weight(backend, [[2]])
    cell.recompute()
    with pytest.raises(RuntimeError, match="its own value_and_grad"):
        tlx_optim.SGD().gradient(lambda: cell(x).sum(), cell.trainable_params())
