"""Users' rules with sums over all weights, and with numbers of the whole optimizer."""

from dataclasses import dataclass

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tlx_optim
from tests.helpers.support import apply, values, weight


@dataclass(frozen=True)
class CenteredRule(tlx_optim.Rule):
    """SGD on the gradient less its mean over the whole model. It keeps no shared number."""

    def sums(self, ops, k, w, g):
        return {"total": g, "count": ops.where(g == g, 1, g)}

    def update(self, ops, k, w, g):
        return w - k.lr * (g - k.total / k.count)


@pytest.mark.parametrize("kernel", ["auto", "ops"])
def test_a_signed_sum_spans_weights_of_several_dtypes_and_groups(backend, kernel):
    weights = [weight(backend, [0, 0]), weight(backend, [0], "float64"), weight(backend, [])]
    groups = [{"params": weights[:1]}, {"params": weights[1:], "lr_scale": 2}]
    optimizer = tlx_optim.Optimizer(CenteredRule(), 1.0, params=groups, kernel=kernel)
    apply(optimizer, backend, [[-7, 1], [0], []], weights)
    assert_allclose(np.concatenate(values(backend, weights)), [5, -3, -4])


def test_a_large_weight_is_summed_in_batches_with_the_others(monkeypatch):
    monkeypatch.setattr("tlx_optim.kernels.pieces.values_at_once", lambda *_, **__: 4)
    grads = [np.arange(size, dtype=float) - 3 for size in (3, 1, 9, 2)]
    weights = list(map(np.zeros_like, grads))
    tlx_optim.Optimizer(CenteredRule(), 1.0, kernel="ops").apply_gradients(zip(grads, weights))
    whole = np.concatenate(grads)
    assert_allclose(np.concatenate(weights), whole.mean() - whole)


class TakesNorms(CenteredRule):
    def sums(self, ops, k, w, g):
        return {"total": g / ops.norm(g), "count": g}


class Forgets(CenteredRule):
    def shared_numbers(self):
        return {"seen": 0.0}

    def scalars(self, t, lr, shared):
        return {}

    def next_shared(self, ops, shared, sums):
        return vars(sums)


class SumsItself(CenteredRule):
    def sums(self, ops, k, w, g):
        return {"total": ops.norm(g) ** 2, "count": 1.0}


class HasNoNames(CenteredRule):
    def sums(self, ops, k, w, g):
        return g, w


class Misspells(CenteredRule):
    def next_shared(self, ops, shared, sums):
        return {"total": sums.totl, "count": sums.count}


@dataclass(frozen=True)
class HidesASetting(Forgets):
    seen: float = 1.0

    def next_shared(self, ops, shared, sums):
        return vars(shared) | vars(sums)


@dataclass(frozen=True)
class OnMatrices(CenteredRule, tlx_optim.MatrixRule):
    pass


@pytest.mark.parametrize(
    ("rule", "error", "message"),
    [
        (TakesNorms, TypeError, "must work element by element"),
        (Forgets, ValueError, r"must return the new value of \['seen'\]"),
        (SumsItself, TypeError, "The optimizer sums them"),
        (HasNoNames, TypeError, r"sums\(\) must return a dict"),
        (Misspells, AttributeError, r"'totl', but only has \['total', 'count'\]"),
        (HidesASetting, ValueError, "cannot keep a number 'seen'"),
        (OnMatrices, TypeError, "cannot take sums over all weights"),
    ],
)
def test_a_mistake_in_the_rule_is_named_before_anything_is_written(rule, error, message):
    w = np.ones((2, 2))
    with pytest.raises(error, match=message):
        tlx_optim.Optimizer(rule()).apply_gradients([(np.eye(2), w)])
    assert w.tolist() == [[1, 1], [1, 1]]


@dataclass(frozen=True)
class FixedStepRule(tlx_optim.Rule):
    def scalars(self, t, lr):
        return {"d": 0.25}

    def update(self, ops, k, w, g):
        return w - k.d * g


class FixedStep(tlx_optim.Optimizer):
    def __init__(self, lr=1.0, **options):
        super().__init__(FixedStepRule(), lr, **options)


def test_shared_numbers_do_not_reach_a_group_with_another_rule():
    a, b = np.ones(1), np.ones(1)
    groups = [{"params": [a]}, {"params": [b], "optimizer": "FixedStep"}]
    tlx_optim.Prodigy(params=groups).apply_gradients([(np.ones(1), a), (np.ones(1), b)])
    assert b.tolist() == [0.75]
