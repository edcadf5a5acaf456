"""Users' rules with matrix products, means along axes, slots of other shapes, and numbers."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal

import tlx_optim
from tests.helpers.matrix_rules import Means, Whitening, means, whitening
from tests.helpers.support import apply, snapshot, values, weight
from tlx_optim import MatrixRule, Optimizer, Rule, Slot


class InNumPy:
    mean = staticmethod(partial(np.mean, keepdims=True))
    norm, where = map(staticmethod, (np.linalg.norm, np.where))


SHAPES = [(6, 5), (6, 5), (6, 2, 4, 5), (3, 1), (9, 2, 3)]
CASES = {"means": (Means, means), "whitening": (Whitening, whitening)}


def by_hand(kind, formula, start, grads, split):
    shape = (len(start) // split, *start.shape[1:])
    rule = kind()._for_shape(shape)
    first = [
        np.full(x.shape, x[0]) if type(x) is Slot else np.full(shape, x)
        for x in rule.slots().values()
    ]
    parts = [(part, *first) for part in np.split(start, split)]
    for grad in grads:
        clipped = np.split(grad * min(1, 3 / (np.linalg.norm(grad) + 1e-6)), split)
        parts = [formula(InNumPy, 0.1, w, g, *slots) for (w, *slots), g in zip(parts, clipped)]
    return np.concatenate([part[0] for part in parts])


def is_slow(backend, case, kernel, split):
    if backend == "jax":
        return (kernel, split) != ("auto", 1 if case == "means" else 3)
    return backend in ("tensorflow", "jittor") and (kernel, split) != ("ops", 3)


@pytest.mark.exhaustive(when=is_slow)
@pytest.mark.parametrize("split", [1, 3])
@pytest.mark.parametrize("kernel", ["auto", "ops"])
@pytest.mark.parametrize("case", CASES)
def test_a_rule_computes_what_numpy_does_with_its_formula(backend, case, kernel, split):
    rng, (kind, formula) = np.random.default_rng(0), CASES[case]
    starts, *steps = [[rng.normal(size=shape) for shape in SHAPES] for _ in range(5)]
    weights = [weight(backend, start, "float64") for start in starts]
    optimizer = Optimizer(kind(split=split), 0.1, tlx_optim.ClipGradByNorm(3), kernel=kernel)
    for grads in steps:
        apply(optimizer, backend, grads, weights, "float64")
    for found, start, *grads in zip(values(backend, weights), starts, *steps):
        assert_allclose(found, by_hand(kind, formula, start, grads, split), atol=1e-12)
    if (case, kernel) == ("means", "auto") and backend.has_addresses:
        assert "sums along axes" in optimizer.explain() and "ops:" not in optimizer.explain()


def test_mindspores_own_operations_serve_an_accelerator(monkeypatch):
    backend = tlx_optim.get_backend("mindspore")
    stack = type(backend.kernels).stack
    monkeypatch.setattr(type(backend.kernels), "stack", lambda self, _: stack(self, "npu"))
    start, grad = np.random.default_rng(0).normal(size=(2, 6, 5))
    for kind, formula in CASES.values():
        weights = [weight(backend, start) for _ in range(2)]
        optimizer = Optimizer(kind(split=3), 0.1, tlx_optim.ClipGradByNorm(3), kernel="ops")
        apply(optimizer, backend, [grad] * 2, weights)
        assert "mindspore operations" in optimizer.explain()
        wanted = by_hand(kind, formula, start, [grad], 3)
        assert_allclose(values(backend, weights), [wanted] * 2, atol=1e-6)


@pytest.mark.parametrize("name", ["Muon", "Adafactor"])
def test_the_order_in_memory_does_not_matter(name):
    start, *grads = np.random.default_rng(0).normal(size=(4, 6, 5, 4))
    weights = [start.copy(), np.asfortranarray(start), np.repeat(start, 2, axis=0)[::2]]
    optimizer = tlx_optim.create(name, 0.1, params=[{"params": weights, "stacked": 0}])
    for grad in grads:
        optimizer.apply_gradients([(np.asfortranarray(grad), w) for w in weights])
    assert_allclose(weights[1:], [weights[0]] * 2, atol=1e-12)


def test_threads_do_not_change_the_result(monkeypatch):
    def run(threads):
        monkeypatch.setenv("OMP_NUM_THREADS", threads)
        rng, optimizer = np.random.default_rng(0), tlx_optim.Adafactor()
        weights, grads = ([rng.random((500, n), "float32") for n in (900, 700, 30)] for _ in "wg")
        optimizer.apply_gradients(zip(grads, weights))
        return weights

    assert_equal(run("1"), run("2"))


def update_of(base, update, slots=lambda self: {}):
    return dataclass(frozen=True)(type("Own", (base,), {"update": update, "slots": slots}))()


@pytest.mark.parametrize(
    ("base", "formula", "message"),
    [
        (Rule, lambda ops, w, g: w @ g, "@ depends on.*tlx_optim.MatrixRule"),
        (Rule, lambda ops, w, g: w - ops.mean(g, 0), "ops.mean depends on"),
        (Rule, lambda ops, w, g: w / w.shape[0], "shape depends on"),
        (MatrixRule, lambda ops, w, g: w @ g, r"shapes \(2, 3\) and \(2, 3\)"),
        (MatrixRule, lambda ops, w, g: w - g.T, r"combine.*\(2, 3\) and \(3, 2\)"),
        (MatrixRule, lambda ops, w, g: g.T, r"gave the weight the shape \(3, 2\)"),
        (MatrixRule, lambda ops, w, g: w - ops.mean(g, 2), "the axis 2"),
        (MatrixRule, lambda ops, w, g: g.reshape(4, -1), "cannot reshape"),
        (MatrixRule, lambda ops, w, g: g.reshape(-1).T, "needs two axes"),
    ],
)
def test_a_faulty_rule_is_refused_before_anything_changes(base, formula, message):
    w = np.ones((2, 3))
    optimizer = Optimizer(update_of(base, lambda self, ops, k, w, g: formula(ops, w, g)))
    with pytest.raises((TypeError, ValueError), match=message):
        optimizer.apply_gradients([(w * 2, w)])
    assert (w == 1).all()


def test_only_a_matrix_rule_has_slots_of_other_shapes():
    rule = update_of(Rule, lambda self, ops, k, w, g, s: (w, s), lambda self: {"s": Slot(0, (2,))})
    with pytest.raises(TypeError, match="'s' of Own has a shape of its own.*MatrixRule"):
        Optimizer(rule).apply_gradients([(np.ones(2), np.ones(2))])


def test_a_split_that_does_not_fit_is_refused(backend):
    w, optimizer = weight(backend, np.ones((6, 2))), tlx_optim.Adafactor()
    apply(optimizer, backend, [np.ones((6, 2))], [w])
    before = snapshot(optimizer, backend, [w])
    for split, message in [(4, "weight 0: split=4 does not divide"), (3, "row_mean_square")]:
        optimizer.split = split
        with pytest.raises(ValueError, match=message):
            apply(optimizer, backend, [np.ones((6, 2))], [w])
    optimizer.split = 1
    assert_equal(snapshot(optimizer, backend, [w]), before)


@dataclass(frozen=True)
class Distance(Rule):
    def tallies(self):
        return ("rates",)

    def scalars(self, t, lr, rates):
        return {"rates": rates + lr}

    def update(self, ops, k, w, g):
        return w - k.rates * g


def test_each_weight_has_its_own_numbers_and_they_resume(backend):
    weights = [weight(backend, [0]) for _ in range(2)]
    optimizer = Optimizer(Distance(), params=weights)
    for lr, grads in [(1.0, [[1], None]), (2.0, [None, [1]]), (4.0, [[1], [1]]), (8.0, [[1], [1]])]:
        optimizer.lr = lr
        apply(optimizer, backend, grads, weights)
        state, optimizer = optimizer.state_dict(), Optimizer(Distance(), params=weights)
        optimizer.load_state_dict(state)
    assert values(backend, weights) == [-1 - 5 - 13, -2 - 6 - 14]
    del state["weights"][0]["tallies"]
    with pytest.raises(ValueError, match="'tallies' is missing"):
        optimizer.load_state_dict(state)


@dataclass(frozen=True)
class Delay(MatrixRule):
    def slots(self):
        return {"a": 0.0, "b": Slot(0.0, self.shape[::-1]), "before": Slot(0.0, (6,))}

    def update(self, ops, k, w, g, a, b, before):
        return w - k.lr * b.T, a + g, a.T, w.reshape(-1)


def test_a_slot_that_is_a_view_of_another_input_has_its_old_value(backend):
    w, optimizer = weight(backend, np.ones((2, 3))), Optimizer(Delay(), 0.5)
    for _ in range(3):
        apply(optimizer, backend, [np.ones((2, 3))], [w])
    slots = optimizer.state_dict()["weights"][0]["slots"]
    found = backend.to_numpy(w), slots["b"], slots["before"]
    assert [set(each.flat) for each in found] == [{0.5}, {2}, {1}]


def test_a_hyperparameter_cannot_take_the_name_of_a_method():
    @dataclass(frozen=True)
    class Clash(Distance):
        stats: bool = False

    with pytest.raises(TypeError, match="a hyperparameter 'stats'"):
        Optimizer(Clash())


def test_a_weights_number_cannot_take_a_name_of_the_step():
    @dataclass(frozen=True)
    class Clash(Distance):
        def tallies(self):
            return ("lr",)

    with pytest.raises(ValueError, match="cannot keep a number 'lr'"):
        Optimizer(Clash()).apply_gradients([(np.ones(1), np.ones(1))])
