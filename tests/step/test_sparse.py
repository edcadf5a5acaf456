"""Embedding gradients, with repeated rows, on the frameworks that make them sparse."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal

import tlx_optim
from tests.helpers.support import tensor, weight

TABLE = np.random.default_rng(0).normal(size=(6, 3))
LOOKUPS = [[1, 1, 4], [0, 4, 4, 4], [1]]


@pytest.fixture(params=["torch", "tensorflow", "paddle"])
def backend(request):
    return tlx_optim.get_backend(request.param)


def loss_of(backend, table, rows, sparse=True):
    def loss():
        indices = backend.from_numpy(np.array(rows, np.int64))
        if not sparse:
            picked = tensor(backend, np.eye(6)[rows]) @ table
        elif backend.name == "tensorflow":
            picked = __import__("tensorflow").gather(table, indices)
        else:
            picked = __import__(backend.name).nn.functional.embedding(indices, table, sparse=True)
        return backend.math.sum(picked * picked)

    return loss


def train(backend, optimizer, sparse=True, lookups=LOOKUPS):
    table = weight(backend, TABLE)
    for rows in lookups:
        (grad,) = optimizer.gradient(loss_of(backend, table, rows, sparse), [table])
        assert backend.is_sparse(grad) == sparse
        optimizer.apply_gradients([(grad, table)])
    return backend.to_numpy(table)


@pytest.mark.parametrize(
    "options",
    [
        {"grad_clip": tlx_optim.ClipGradByValue(-1.5, 1.5)},
        {"grad_clip": tlx_optim.ClipByGlobalNorm(1), "loss_scale": "dynamic"},
    ],
    ids=["value clip", "global clip and loss scale"],
)
@pytest.mark.parametrize("name", ["Adam", "Lamb"])
def test_by_default_the_result_is_that_of_the_dense_gradient(backend, name, options):
    sparse, dense = (
        train(backend, tlx_optim.create(name, 0.1, weight_decay=0.1, **options), form)
        for form in (True, False)
    )
    assert_allclose(sparse, dense, atol=1e-6)


def test_rows_equals_dense_where_untouched_rows_would_not_move(backend):
    options = {
        "lr": 0.5,
        "grad_clip": [tlx_optim.ClipGradByValue(-3, 3), tlx_optim.ClipByGlobalNorm(1)],
    }
    by_rows = tlx_optim.Adagrad(sparse="rows", **options)
    assert_allclose(
        train(backend, by_rows), train(backend, tlx_optim.Adagrad(**options), False), atol=1e-6
    )
    assert "only its rows" in by_rows.explain()


def test_rows_is_torchs_sparse_adam(backend):
    import torch

    reference = tlx_optim.get_backend("torch")
    table = weight(reference, TABLE, "float64")
    sparse_adam = torch.optim.SparseAdam([table], lr=0.1)
    for rows in LOOKUPS:
        sparse_adam.zero_grad()
        loss_of(reference, table, rows)().backward()
        sparse_adam.step()
    assert_allclose(train(backend, tlx_optim.Adam(0.1, sparse="rows")), table.detach(), atol=1e-6)


def test_rows_leaves_other_rows_undecayed(backend):
    table = train(backend, tlx_optim.AdamW(0.1, weight_decay=1.0, sparse="rows"))
    assert_equal(table[[2, 3, 5]], TABLE[[2, 3, 5]].astype("float32"))


@pytest.mark.parametrize("sparse", ["dense", "rows"])
@pytest.mark.parametrize("forms", [(True, True), (True, False), (False, True)], ids=str)
def test_sparse_and_dense_gradients_accumulate(backend, sparse, forms):
    table = weight(backend, TABLE)
    optimizer = tlx_optim.SGD(0.5, params=[table], sparse=sparse)
    for rows, form in zip(LOOKUPS, forms):
        optimizer.backward(loss_of(backend, table, rows, form))
    optimizer.step()
    assert_allclose(
        backend.to_numpy(table), TABLE * (1 - np.array([[1, 2, 0, 0, 4, 0]]).T), atol=1e-6
    )


def test_rows_is_refused_where_a_rule_needs_the_whole_table(backend):
    with pytest.raises(ValueError, match="Lamb takes norms of the whole table"):
        train(backend, tlx_optim.Lamb(sparse="rows"))
