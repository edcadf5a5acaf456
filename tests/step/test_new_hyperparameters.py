"""Hyperparameters that change between steps, as under a scheduler."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import tlx_optim
import tlx_optim.torch as optim
from tests.helpers.support import OURS, create
from tlx_optim.ir import programs
from tlx_optim.ir.rule import hyperparameters
from tlx_optim.ir.trace import Tracer
from tlx_optim.ir.update import Update


def variants(rule):
    """Yields the rule, and then copies that each differ from the last in one more setting."""
    yield rule
    for value in (0.25, 0.0, 1.0, -0.5, 0.75):
        for name, old in hyperparameters(rule).items():
            with suppress(ValueError, TypeError):
                rule = replace(rule, **{name: not old if type(old) is bool else value})
                yield rule


@pytest.mark.parametrize("name", OURS)
def test_one_trace_stands_for_the_trace_of_each_value(name):
    first = create(name)._store.settings.rule
    for convention in first.conventions:
        for rule in variants(replace(first, convention=convention)):
            inputs = Update(rule), None, "float32", False, False
            assert programs._update_trace(*inputs) == programs._trace(*inputs), rule


@pytest.mark.parametrize("kernel", ["generated", "ops"])
@pytest.mark.parametrize("name", ["SGD", "AdamW", "RMSprop"])
def test_a_cycle_of_betas_and_decays_traces_nothing(name, kernel, monkeypatch):
    def run(build, after_warm_up=lambda: None, **options):
        w = torch.nn.Parameter(torch.linspace(-1, 1, 5, dtype=torch.float64))
        optimizer = build([w], lr=0.1, **options)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=20)
        for step in range(15):
            if step == 2:
                after_warm_up()
            optimizer.param_groups[0]["weight_decay"] = 0.01 * (step + 1)
            w.grad = (w.detach() + step).cos()
            optimizer.step()
            scheduler.step()
        return w.detach()

    found = run(getattr(optim, name), lambda: monkeypatch.delattr(Tracer, "finish"), kernel=kernel)
    assert_allclose(found, run(getattr(torch.optim, name)), rtol=1e-12)


@dataclass(frozen=True)
class UsesItsFloat(tlx_optim.Rule):
    power: float = 0.04

    def update(self, ops, k, w, g):
        if type(self.power) is float and self.power > 0.5:
            return w - k.lr * g * g
        return w - k.lr * math.sqrt(self.power) * g


@pytest.mark.parametrize("kernel", ["generated", "ops"])
def test_a_users_rule_may_compute_with_a_hyperparameter_and_branch_on_it(kernel):
    optimizer = tlx_optim.Optimizer(UsesItsFloat(), 1.0, kernel=kernel)
    w, changes = np.zeros(1), []
    for optimizer.power in (0.04, 0.09, 0.64, 0.81, 0.16):
        w[:] = 0
        optimizer.apply_gradients([(np.array([2.0]), w)])
        changes.append(-w.item())
    assert_allclose(changes, [0.4, 0.6, 4, 4, 0.8])


def test_values_that_are_taken_back_after_a_users_rule_has_raised():
    a, b = np.zeros(1), np.zeros(1)
    optimizer = tlx_optim.Optimizer(UsesItsFloat(), 1.0, params=[{"params": [w]} for w in (a, b)])
    groups, pairs = optimizer.param_groups, [(np.ones(1), a), (np.ones(1), b)]
    optimizer.apply_gradients(pairs)
    groups[0]["power"], groups[1]["power"] = 0.25, -1.0
    with pytest.raises(ValueError, match=r"math domain|nonnegative"):
        optimizer.apply_gradients(pairs)
    del groups[0]["power"], groups[1]["power"]
    optimizer.apply_gradients(pairs)
    assert_allclose([a, b], -0.4)


def one_weight(build):
    w = torch.nn.Parameter(torch.zeros(1))
    w.grad, optimizer = torch.ones(1), build([w])
    for _ in range(2):
        optimizer.step()
    return w, optimizer, optimizer.param_groups[0]


@pytest.mark.parametrize("key", ["lr", "weight_decay"])
def test_the_same_object_put_back_after_a_change_of_the_wrapped_optimizer(key):
    _, optimizer, group = one_weight(lambda params: optim.SGD(params, 0.5, weight_decay=0.5))
    before = group[key]
    setattr(optimizer.wrapped, key, 0.25)
    assert group[key] == 0.25
    group[key] = before
    assert optimizer.wrapped.param_groups[0][key] == 0.5


def test_an_override_that_is_deleted_shows_in_the_group():
    _, optimizer, group = one_weight(lambda params: optim.SGD(params, momentum=0.5))
    group["momentum"] = 0.25
    optimizer.step()
    del optimizer.wrapped.param_groups[0]["momentum"]
    assert group["momentum"] == 0.5


def test_a_number_that_is_refused_stays_refused_and_loses_no_other_edit():
    w, optimizer, group = one_weight(lambda params: optim.AdamW(params, 1.0, weight_decay=0))
    group.update(lr=0.5, betas=(1.5, 0.9))
    for _ in range(2):
        with pytest.raises(ValueError, match="beta_1 must be below 1"):
            optimizer.step()
    group["betas"] = (0.9, 0.999)
    optimizer.step()
    assert w.item() == pytest.approx(-2.5)


def test_a_list_of_betas_that_is_edited_in_place():
    _, optimizer, group = one_weight(optim.Adam)
    group["betas"] = betas = [0.9, 0.99]
    optimizer.step()
    betas[0] = 0.5
    assert optimizer.wrapped.param_groups[0]["beta_1"] == 0.5


def test_a_plan_that_is_reused_sees_the_steps_of_other_plans():
    def run(build):
        weights = [torch.nn.Parameter(torch.ones(3, dtype=torch.float64)) for _ in range(2)]
        optimizer = build(weights, lr=0.1)
        for step, reached in enumerate([(0, 1), (0, 1), (0, 1), (1,), (0, 1), (0, 1)]):
            for place, weight in enumerate(weights):
                weight.grad = weight.detach() + step if place in reached else None
            optimizer.step()
        return torch.stack(weights).detach()

    assert_allclose(run(optim.Adam), run(torch.optim.Adam), rtol=1e-12)


def test_a_momentum_that_passes_through_zero_keeps_its_buffer():
    def run(build):
        w = torch.nn.Parameter(torch.ones(3, dtype=torch.float64))
        optimizer = build([w], lr=0.1, momentum=0.9)
        for momentum in (0.9, 0.8, 0.7, 0.0, 0.6, 0.5):
            optimizer.param_groups[0]["momentum"], w.grad = momentum, w.detach() + 1
            optimizer.step()
        return w.detach()

    assert_allclose(run(optim.SGD), run(torch.optim.SGD), rtol=1e-12)
