"""MindSpore's eager step, which becomes one graph once its weights stay the same."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal

import tlx_optim
from tests.helpers.support import BACKENDS, apply, values, weight

pytestmark = pytest.mark.skipif("mindspore" not in BACKENDS, reason="needs the main environment")


@pytest.mark.exhaustive(
    when=lambda name, kernel: (name, kernel) not in [("AdamW", "native"), ("Momentum", "ops")]
)
@pytest.mark.parametrize("kernel", ["native", "ops"])
@pytest.mark.parametrize(
    "name", ["SGD", "Momentum", "Adagrad", "Adadelta", "Adam", "AdamW", "Adamax", "RMSprop"]
)
def test_mindspore_runs_a_lasting_plan_as_one_graph(name, kernel):
    backend, shapes = tlx_optim.get_backend("mindspore"), [(2, 3)] * 8 + [()]

    def train(kernel, resumes=False):
        rng, options = np.random.default_rng(0), {"momentum": 0.9} if name == "Momentum" else {}
        weights = [weight(backend, rng.standard_normal(x)) for x in shapes]
        clip = tlx_optim.ClipByGlobalNorm(1.0)
        optimizer = tlx_optim.create(
            name, weight_decay=0.1, grad_clip=clip, kernel=kernel, **options
        )
        for step in range(4):
            if resumes:
                optimizer.load_state_dict(optimizer.state_dict())
            optimizer.lr = 0.1 / (1 + step)
            apply(optimizer, backend, [rng.standard_normal(x) for x in shapes], weights)
        return np.concatenate([x.ravel() for x in values(backend, weights)]), optimizer.explain()

    found, explained = train(kernel)
    assert ("in one graph" in explained) == ((name, kernel) != ("Adagrad", "native"))
    rng, expected = np.random.default_rng(0), train("generated")[0]
    start = np.concatenate([rng.standard_normal(x).ravel() for x in shapes])
    assert_allclose(found, expected, atol=2e-5 * np.abs(expected - start).max())
    # Adam's kernel stands in for that one, and its unused mean reaches the last bit.
    slack = 3e-7 * ((name, kernel) == ("RMSprop", "native"))
    assert_allclose(train(kernel, resumes=True)[0], found, rtol=0, atol=slack)


def test_mindspore_weights_of_one_name_take_no_graph():
    import mindspore

    backend, optimizer = tlx_optim.get_backend("mindspore"), tlx_optim.SGD(1.0, kernel="native")
    weights = [mindspore.Parameter(backend.from_numpy(np.zeros(1, "f")), "w") for _ in range(9)]
    for _ in range(3):
        apply(optimizer, backend, [[i] for i in range(9)], weights)
    assert_equal(values(backend, weights), [[-3 * i] for i in range(9)])


def test_mindspores_graph_takes_gradients_of_any_kind():
    import mindspore

    backend, optimizer = tlx_optim.get_backend("mindspore"), tlx_optim.SGD(1.0, kernel="native")
    weights = [weight(backend, [0]) for _ in range(9)]
    for step in (1, 2, 4):
        grads = [mindspore.Tensor([step], mindspore.float32, const_arg=True) for _ in range(7)]
        grads += [
            mindspore.Parameter(backend.from_numpy(np.float32([step])), "g") for _ in range(2)
        ]
        optimizer.apply_gradients(zip(grads, weights))
    assert "in one graph" in optimizer.explain()
    assert_equal(values(backend, weights), [[-7]] * 9)
