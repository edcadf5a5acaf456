"""Steps, subsets, edits, moves, copies and loads in any order, beside AdamW in plain float64."""

import copy
import pickle
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from numpy.testing import assert_allclose

import tlx_optim
from tests.helpers.support import tensor, values, weight

SHAPES = [(2, 2), (2, 2), (3,), (3,), (1,)]
GROUP_OF = [0, 0, 1, 1, 2]
PLACES = st.integers(0, len(SHAPES) - 1)
SUBSETS = st.one_of(st.just(range(len(SHAPES))), st.lists(PLACES, min_size=1, unique=True))
EDITS = st.sampled_from(
    [("lr", 0.0), ("lr", 0.3), ("weight_decay", 0.0), ("weight_decay", 0.2), ("beta_1", 0.5)]
)


class Machine(RuleBasedStateMachine):
    def __init__(self, backend, kernel, folder):
        super().__init__()
        self.backend, self.kernel, self.path = backend, kernel, folder / "run"
        self.random, self.abandoned, self.saved = np.random.default_rng(0), [], None
        start = [self.random.normal(size=shape) for shape in SHAPES]
        self.model = SimpleNamespace(
            w=start,
            m=[0 * each for each in start],
            v=[0 * each for each in start],
            t=[0] * len(start),
            groups=[{"lr": 0.1, "weight_decay": 0.1, "beta_1": 0.9} for _ in range(3)],
            iterations=0,
        )
        self.build(start)

    def build(self, arrays):
        self.weights = [weight(self.backend, each, "float64") for each in arrays]
        groups = [[w for w, own in zip(self.weights, GROUP_OF) if own == i] for i in range(3)]
        self.optimizer = tlx_optim.AdamW(
            0.1,
            weight_decay=0.1,
            grad_clip=tlx_optim.ClipByGlobalNorm(2),
            params=[{"params": each} for each in groups],
            kernel=self.kernel,
            on_nonfinite="skip",
        )

    def apply(self, places, grads):
        tensors = [None if g is None else tensor(self.backend, g, "float64") for g in grads]
        self.optimizer.apply_gradients(zip(tensors, [self.weights[i] for i in places]))

    @rule(places=SUBSETS, unused=st.none() | PLACES, times=st.integers(1, 3))
    def step(self, places, unused, times):
        for _ in range(times):
            grads = {i: self.random.normal(size=SHAPES[i]) for i in places if i != unused}
            self.apply(places, map(grads.get, places))
            model, norm = self.model, np.sqrt(sum((g * g).sum() for g in grads.values()))
            model.iterations += bool(grads)
            for i, g in grads.items():
                lr, decay, beta = model.groups[GROUP_OF[i]].values()
                g, model.t[i] = g * min(1, 2 / (norm + 1e-6)), model.t[i] + 1
                model.m[i] = beta * model.m[i] + (1 - beta) * g
                model.v[i] = 0.999 * model.v[i] + 0.001 * g * g
                mean, square = model.m[i] / (1 - beta ** model.t[i]), 1 - 0.999 ** model.t[i]
                change = mean / (np.sqrt(model.v[i] / square) + 1e-8)
                model.w[i] = model.w[i] * (1 - lr * decay) - lr * change

    @rule(places=SUBSETS)
    def skipped_step(self, places):
        self.apply(places, [np.full(SHAPES[i], np.nan) for i in places])

    @rule(places=SUBSETS)
    def refused_step(self, places):
        with pytest.raises(ValueError, match="has the shape"):
            self.apply(places, [*(np.ones(SHAPES[i]) for i in places[:-1]), np.ones(7)])

    @rule(group=st.integers(0, 2), edit=EDITS)
    def edit_a_group(self, group, edit):
        self.optimizer.param_groups[group].update([edit])
        self.model.groups[group].update([edit])

    @rule(place=PLACES, transposed=st.booleans())
    def swap_storage(self, place, transposed):
        w, new = self.weights[place], tensor(self.backend, self.model.w[place], "float64")
        if self.backend.name == "torch":
            self.abandoned.append((w.data, self.model.w[place]))
            w.data = new.t().contiguous().t() if transposed else new
        elif self.backend.name == "paddle":
            new._share_buffer_to(w)
        elif self.backend.name == "mindspore":
            w.set_data(new)
        else:
            self.backend.write(w, self.model.w[place])

    # Copies of Flax's variables are bare arrays, and pickles of float64 come back in float32.
    @precondition(lambda self: self.backend.name != "jax")
    @rule(pickled=st.booleans())
    def go_on_with_a_copy(self, pickled):
        self.abandoned += zip(self.weights, self.model.w)
        optimizer = self.optimizer
        # Paddle cannot pickle these weights, and Jittor and MLX bring them back in float32.
        pickled &= self.backend.name not in ("paddle", "jittor", "mlx")
        self.optimizer = (
            pickle.loads(pickle.dumps(optimizer)) if pickled else copy.deepcopy(optimizer)
        )
        self.weights = [w for group in self.optimizer.param_groups for w in group["params"]]

    @rule()
    def go_on_from_a_state_dict(self):
        state = self.optimizer.state_dict()
        self.build(self.model.w)
        self.optimizer.load_state_dict(state)

    @rule()
    def save(self):
        tlx_optim.save(self.path, self.optimizer, self.weights)
        self.saved = copy.deepcopy(self.model)

    @rule(afresh=st.booleans())
    def load(self, afresh):
        if self.saved is not None:
            if afresh:
                self.build([np.zeros(shape) for shape in SHAPES])
            tlx_optim.load(self.path, self.optimizer, self.weights)
            self.model = copy.deepcopy(self.saved)

    @invariant()
    def follows_the_model(self):
        model, state = self.model, self.optimizer.state_dict()
        assert [each["count"] for each in state["weights"]] == model.t
        assert state["iterations"] == model.iterations
        for actual, entry, w, m in zip(
            values(self.backend, self.weights), state["weights"], model.w, model.m
        ):
            assert_allclose(actual, w, atol=1e-9)
            assert_allclose(entry["slots"].get("mean", 0), m, atol=1e-9)
        for old, wanted in self.abandoned[-10:]:
            assert_allclose(self.backend.to_numpy(old), wanted, atol=1e-9)


@pytest.mark.exhaustive(
    when=lambda backend, kernel: (
        kernel == "ops" and backend in ("torch", "tensorflow", "jittor", "jax")
    )
)
@pytest.mark.parametrize("kernel", ["auto", "ops"])
def test_any_mix_follows_the_plain_model(backend, kernel, tmp_path):
    quick = backend.name in ("numpy", "torch")
    run_state_machine_as_test(
        lambda: Machine(backend, kernel, tmp_path),
        settings=settings(
            max_examples=25 if quick else 4,
            stateful_step_count=20,
            derandomize=True,
            database=None,
            deadline=None,
            suppress_health_check=list(HealthCheck),
        ),
    )
