"""Users' own rules and backends."""

import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal

import tlx_optim
from tests.helpers.support import apply, values, weight
from tests.plug_in.boxes import BoxBackend
from tlx_optim import testing
from tlx_optim.state.algorithms import CLASSES

ROOT = Path(__file__).parents[2]
NUMPY = tlx_optim.get_backend("numpy")


@cache
def guide():
    """What the first block of the guide defines."""
    source = re.findall(r"```python\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.S)[0]
    names = {"__name__": __name__}
    exec(source, names)
    return names


@pytest.mark.exhaustive(when=lambda backend, kernel: (backend, kernel) == ("jittor", "ops"))
@pytest.mark.parametrize("kernel", ["generated", "ops"])
def test_the_guides_rule_with_clips_groups_and_a_checkpoint(backend, kernel, tmp_path):
    rng = np.random.default_rng(0)
    start, grads = rng.normal(size=(2, 5)), rng.normal(size=(6, 2, 5))

    def build(arrays):
        weights = [weight(backend, each) for each in arrays]
        groups = [{"params": weights[:1]}, {"params": weights[1:], "weight_decay": 0}]
        clip = tlx_optim.ClipGradByValue(-1, 1)
        return guide()["Signum"](
            0.1, weight_decay=0.5, params=groups, grad_clip=clip, kernel=kernel
        ), weights

    optimizer, weights = build(start)
    expected, momentum = start, 0
    for step, grad in enumerate(grads):
        if step == 3:
            tlx_optim.save(tmp_path / "run", optimizer, weights)
            optimizer, weights = build(0 * start)
            tlx_optim.load(tmp_path / "run", optimizer, weights)
        apply(optimizer, backend, grad, weights)
        grad = grad.clip(-1, 1)
        momentum = 0.9 * momentum + 0.1 * grad
        expected = expected - 0.1 * (np.sign(momentum) + [[0.5], [0]] * expected)
    assert_allclose(values(backend, weights), expected, atol=1e-6)


@dataclass(frozen=True)
class Odd(tlx_optim.Rule):
    """Swaps its slots, keeps the old weight, nests norms and computes with conditions."""

    def slots(self):
        return {"a": 1.0, "b": 2.0, "old": 0.0}

    def update(self, ops, k, w, g, a, b, old):
        unit = g / (1 + ops.norm(g))
        step = (g > 0) * unit * a / (1 + ops.norm(unit + w)) - 2 ** -abs(g) * ops.sqrt(k.lr)
        return ops.where(ops.norm(w) > 1, 0.5 * old, w) - k.lr * step, b, a, w


@pytest.mark.exhaustive(when=lambda backend, kernel: (backend, kernel) == ("jittor", "ops"))
@pytest.mark.parametrize("kernel", ["generated", "ops"])
def test_an_unusual_rule_means_what_it_says(backend, kernel):
    g = np.array([1.0, -2, 3])
    w, optimizer = weight(backend, [0.1, 0.2, 0.3]), tlx_optim.Optimizer(Odd(), 0.81, kernel=kernel)
    expected, a, b, old = np.array([0.1, 0.2, 0.3]), 1, 2, 0
    for _ in range(4):
        apply(optimizer, backend, [g], [w])
        unit = g / (1 + np.linalg.norm(g))
        step = (g > 0) * unit * a / (1 + np.linalg.norm(unit + expected)) - 2 ** -abs(g) * 0.9
        kept = 0.5 * old if np.linalg.norm(expected) > 1 else expected
        expected, a, b, old = kept - 0.81 * step, b, a, expected
    assert_allclose(backend.to_numpy(w), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("update", "message"),
    [
        (lambda self, ops, k, w, g: w if g > 0 else -w, "Use ops.where"),
        (lambda self, ops, k, w, g: (w, g), "must return the weight and its 0 slots"),
        (lambda self, ops, k, w, g: k.lr, "must return tensors"),
        (lambda self, ops, k, w, g: w - np.ones(2), "with numbers, not with"),
    ],
)
def test_a_faulty_rule_is_explained_and_changes_nothing(update, message):
    optimizer, w = (
        tlx_optim.Optimizer(type("Faulty", (tlx_optim.Rule,), {"update": update})()),
        np.ones(2),
    )
    with pytest.raises((TypeError, ValueError), match=message):
        optimizer.apply_gradients([(np.ones(2), w)])
    assert_equal((w, optimizer.state_dict()["weights"]), ([1, 1], []))


def test_a_plug_in_package_is_found_and_conforms(tmp_path):
    source = shutil.copytree(ROOT / "tests/plug_in", tmp_path / "source")
    install = [
        "install",
        "-q",
        "--no-index",
        "--no-build-isolation",
        "--target",
        tmp_path / "site",
        source,
    ]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    script = """
import boxes, tlx_optim, tlx_optim.testing
w = boxes.Box([1.0])
tlx_optim.SGD(0.25).apply_gradients([(boxes.Box([1.0]), w)])
tlx_optim.testing.check_backend("Boxes")
print(w.data, tlx_optim.available_backends()[-1])
"""
    path = os.pathsep.join([str(tmp_path / "site"), str(ROOT)])
    done = subprocess.run(
        [sys.executable, "-c", script],
        env=os.environ | {"PYTHONPATH": path},
        stdout=subprocess.PIPE,
        text=True,
    )
    assert done.stdout == "[0.75] boxes\n"


def test_the_checks_catch_a_faulty_backend(monkeypatch):
    class DropsNaN(BoxBackend):
        name = "drops_nan"
        math = tlx_optim.backends.math_of(np, maximum=np.fmax, sqrt=lambda x: np.sqrt(x) * 1.001)

    for table in ("_entries", "_aliases", "_loaded"):
        registry = tlx_optim.interface.registry
        monkeypatch.setattr(registry, table, dict(getattr(registry, table)))
    tlx_optim.register_backend("drops_nan", DropsNaN, aliases=["leaky"])
    with pytest.raises(ValueError, match="already a backend called 'leaky'"):
        tlx_optim.register_backend("Leaky", DropsNaN)
    with pytest.raises(AssertionError, match="off by"):
        testing.check_optimizer(partial(tlx_optim.Adam, 0.01), "leaky")
    with pytest.raises(AssertionError):
        testing.backend_checks()["nan"]("leaky")


def test_a_rule_that_hides_its_settings_is_refused():
    class Hidden(tlx_optim.Rule):
        def __init__(self, size):
            self.size = size

        def update(self, ops, k, w, g):
            return w - self.size * g

    with pytest.raises(TypeError, match="keeps all its settings in fields"):
        tlx_optim.Optimizer(Hidden(5.0))


def test_a_backend_overrides_the_optional_methods(monkeypatch, tmp_path):
    """Every method of the guide's table, as a plug-in defines them: on the backend itself."""
    calls = set()

    class Full(BoxBackend):
        name, has_addresses = "full", True

        def gradients(self, loss, weights, scale=None, totals=None):
            return self.check_loss(loss()), self.added_to(totals, [w * 2 for w in weights])

        def addresses(self, tensors):
            return [each.data.ctypes.data for each in tensors]

        def extent(self, tensor):
            return tensor.data.ctypes.data, tensor.data.ctypes.data + tensor.data.nbytes

        def fingerprint(self, weights, grads):
            return super().fingerprint(weights, grads), self.addresses(weights)

        def reduce(self, grads, weights):
            return [grad / 4 for grad in super().reduce(grads, weights)]

    def noting(name):
        return lambda self, *args: calls.add(name) or getattr(super(Full, self), name)(*args)

    names = {"recording", "irregularity", "align", "mark_written", "is_chief", "barrier"}
    for name in names:
        setattr(Full, name, noting(name))
    registry = tlx_optim.interface.registry
    for table in ("_entries", "_loaded"):
        monkeypatch.setattr(registry, table, dict(getattr(registry, table)))
    tlx_optim.register_backend("full", Full)
    w = tlx_optim.get_backend("full").new_weight(np.array([8.0], "float32"))
    optimizer = tlx_optim.SGD(1.0, params=[w], backend="full")
    for _ in range(3):
        with optimizer.record():
            optimizer.step(lambda: w * w)
        w.data = w.data.copy()
    tlx_optim.save(tmp_path / "run", optimizer, [w])
    assert (w.data, calls) == (1, names) and "a Numba kernel" in optimizer.explain()


@dataclass(frozen=True)
class ErrorFeedback(tlx_optim.Rule):
    def slots(self):
        return {"residual": 0.0}

    def update(self, ops, k, w, g, residual):
        return w - k.lr * residual, g


def test_a_slot_named_residual_serves_all_but_half_precision():
    full, half = np.zeros(1, "float32"), np.zeros(1, "float16")
    optimizer = tlx_optim.Optimizer(ErrorFeedback(), 1.0)
    for _ in range(2):
        optimizer.apply_gradients([(np.ones_like(full), full)])
    assert full == -1
    with pytest.raises(ValueError, match="another name"):
        optimizer.apply_gradients([(np.ones_like(half), half)])


def test_a_users_class_takes_the_name_of_ours(monkeypatch):
    monkeypatch.setitem(CLASSES, "sgd", tlx_optim.SGD)  # To be put back afterwards.

    class SGD(tlx_optim.Optimizer):
        pass

    assert type(tlx_optim.create("sgd", ErrorFeedback())) is SGD
    with pytest.raises(ValueError, match=rf"would build {__name__}\.SGD"):
        tlx_optim.SGD().get_config()
    testing.backend_checks()["clips"]("numpy")  # The checks still mean ours.
