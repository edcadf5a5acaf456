"""Paddle's own optimizer kernels."""

import pytest
from numpy.testing import assert_allclose

import tlx_optim
from tests.helpers.support import BACKENDS, apply, weight
from tlx_optim.common import versions

pytestmark = pytest.mark.skipif("paddle" not in BACKENDS, reason="needs the main environment")


@pytest.mark.parametrize("name", ["Adam", "AdamW", "RMSprop"])
def test_paddles_kernels_under_its_compatibility_flag(name):
    import paddle

    if not versions.is_at_least("paddle", "3.3"):
        pytest.skip("the flag came with Paddle 3.3")
    backend, flag = tlx_optim.get_backend("paddle"), "FLAGS_use_accuracy_compatible_kernel"

    def train(kernel):
        w, optimizer = (
            weight(backend, [1, 2]),
            tlx_optim.create(name, 0.1, weight_decay=0.1, kernel=kernel),
        )
        for grad in ([1, -2], [3, 1]):
            apply(optimizer, backend, [grad], [w])
        return backend.to_numpy(w)

    paddle.set_flags({flag: True})
    try:
        assert_allclose(train("native"), train("generated"), rtol=1e-6)
    finally:
        paddle.set_flags({flag: False})
