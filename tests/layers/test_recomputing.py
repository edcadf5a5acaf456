"""A probe sees into the layers that a model recomputes, and takes their gradients."""

from functools import partial

import jax
import numpy as np
import pytest
import torch
from flax import nnx
from numpy.testing import assert_allclose, assert_equal
from torch.utils.checkpoint import checkpoint

from tests.helpers.recomputing_kit import BATCH, assert_same_record, check_keras, recorded
from tests.real_models import llama
from tlx_optim.checkpoint.contents import contents_of


class Decorated(nnx.Module):
    def __init__(self):
        self.first, self.second = (nnx.Linear(4, 4, rngs=nnx.Rngs(i)) for i in range(2))

    def plain(self, x):
        return (self.second(jax.numpy.tanh(self.first(x))) ** 2).sum()

    __call__ = nnx.remat(plain)


def test_flax(tmp_path):
    model = Decorated()
    model(BATCH)  # JAX has traced it before.
    record = partial(recorded, tmp_path / "run", model)
    wanted = record(lambda: model.plain(BATCH))
    assert_same_record(record(lambda: model(BATCH)), wanted)
    assert_same_record(record(lambda: jax.checkpoint(model.plain)(BATCH)), wanted)


def test_flax_inside_scan(monkeypatch):
    config, ids, seen = llama.tiny().config, llama.tokens(), []
    call = llama.Block.__call__
    monkeypatch.setattr(llama.Block, "__call__", lambda block, x: seen.append(x) or call(block, x))
    grads = []
    for remat in False, True:
        contents = contents_of(model := llama.FlaxLlama(config, scan=True, remat=remat), None)
        with contents.models.probing():
            seen.clear()
            model(ids)
            assert [np.asarray(x).shape for x in seen] == [(2, 7, 32)] * 2
            weights = [model.blocks.attention.wq.kernel]
            grads += contents.backend.gradients(lambda m=model: m(ids).std(), weights)[1]
    assert_allclose(grads[1], grads[0], atol=1e-6)


def check_function(recompute, model, x, path):
    """The weights of the reentrant kind are not in the graph, so only its outputs can be probed."""

    def run(use_reentrant):
        return recompute(model[1], model[0](x), use_reentrant=use_reentrant)

    record = partial(recorded, path, model)
    assert_same_record(record(lambda: run(False).sum()), record(lambda: model(x).sum()))
    assert_equal(record(lambda: run(True)), record(lambda: model(x)))
    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        record(lambda: run(True).sum())


def test_torch(tmp_path):
    model = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in "ab"))
    check_function(checkpoint, model, torch.tensor(BATCH), tmp_path / "run")


@pytest.mark.parametrize("mode", ["full", "activations", "function"])
def test_keras(mode, tmp_path):
    check_keras(mode, tmp_path / "run")


def test_paddle(tmp_path):
    import paddle
    from paddle.distributed.fleet.utils import recompute

    model = paddle.nn.Sequential(*(paddle.nn.Linear(4, 4) for _ in "ab"))
    check_function(recompute, model, paddle.to_tensor(BATCH), tmp_path / "run")
