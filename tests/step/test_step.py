"""The one update as a pure function, and arguments that it must simply take."""

import json
import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal

import tlx_optim
from tests.helpers.support import FRAMEWORKS, apply, values, weight
from tlx_optim.common.scalars import bare
from tlx_optim.state.store import Counters
from tlx_optim.step.graph import OpsExecutor
from tlx_optim.step.pairs import checked_pairs
from tlx_optim.step.pipeline import StepState, run_pipeline

NUMPY = tlx_optim.get_backend("numpy")


def test_the_update_runs_on_arrays_that_cannot_change():
    """As a functional framework would run it, with a schedule that follows the count."""

    def constant(array):
        array = np.array(array, "float64")
        array.flags.writeable = False
        return array

    schedule, w = tlx_optim.lr.CosineAnnealingDecay(0.5, 4), np.array([1.0, 2.0])
    optimizer = tlx_optim.Adam(
        schedule, grad_clip=tlx_optim.ClipByGlobalNorm(1), on_nonfinite="skip", params=[w]
    )
    recipe, pairs = optimizer._store.recipe, checked_pairs(NUMPY, optimizer._store, [w], [w])
    pairs.weights = [constant(w)]
    pure = OpsExecutor(NUMPY, recipe, pairs, lambda backend, old, rows, new: constant(new))
    slots = [{"mean": constant([0, 0]), "mean_square": constant([0, 0])}]
    counters = Counters._make(pure.number(constant(each)) for each in Counters())
    state = StepState(slots, pure.number(constant([0])), counters)
    for grad in map(constant, [[3, 4], [math.nan, 1], [1, -2], [0, 5]]):
        pure.state, pure.rates = state, {0: schedule.at(state.counters.iterations)}
        with NUMPY.updating():
            pairs.weights, state = run_pipeline(pure, recipe, state, [grad])
        optimizer.apply_gradients([(grad, w)])
        schedule.step(optimizer.iterations)
    assert_allclose(pairs.weights[0], w, rtol=1e-12)
    assert [float(bare(each)) for each in state.counters] == [3, 1, 1, 0, 5]


@pytest.mark.parametrize("kernel", ["generated", "ops"])
@pytest.mark.parametrize(
    "clip",
    [
        tlx_optim.ClipByGlobalNorm(math.inf),
        tlx_optim.ClipGradByNorm(math.inf),
        tlx_optim.ClipGradByValue(-math.inf, math.inf),
    ],
    ids=repr,
)
def test_an_infinite_threshold_is_no_limit(backend, clip, kernel):
    w, optimizer = weight(backend, [0, 0]), tlx_optim.SGD(1.0, grad_clip=clip, kernel=kernel)
    apply(optimizer, backend, [[3, 4]], [w])
    assert_equal(values(backend, [w]), [[-3, -4]])
    assert optimizer.grad_norm == (5 if isinstance(clip, tlx_optim.ClipByGlobalNorm) else None)
    text = json.dumps(optimizer.get_config(), allow_nan=False)
    assert tlx_optim.from_config(json.loads(text)).grad_clip == clip


def test_adan_measures_the_norm_with_no_limit(tmp_path):
    w, optimizer = np.zeros(2, "float32"), tlx_optim.Adan(max_grad_norm=math.inf)
    apply(optimizer, NUMPY, [[3, 4]], [w])
    tlx_optim.save(tmp_path / "run", optimizer, [w])
    resumed = tlx_optim.Adan()
    tlx_optim.load(tmp_path / "run", resumed, [w])
    rebuilt = tlx_optim.from_config(json.loads(json.dumps(resumed.get_config(), allow_nan=False)))
    assert (optimizer.grad_norm, rebuilt.max_grad_norm) == (5, math.inf)


def test_empty_groups_train_save_and_load(backend, tmp_path):
    def build():
        model = {"w": weight(backend, [0])}
        groups = [{"params": [], "lr": 9}, {"params": model}, {"params": {}}]
        return tlx_optim.SGD(1.0, 0.5, params=groups), model

    optimizer, model = build()
    apply(optimizer, backend, [[1]], model.values())
    tlx_optim.save(tmp_path / "run", optimizer, model)
    _, model = build()
    resumed = tlx_optim.from_config(optimizer.get_config(), params=model)
    tlx_optim.load(tmp_path / "run", resumed, model)
    apply(resumed, backend, [[1]], model.values())
    assert backend.to_numpy(model["w"]) == -2.5
    assert [len(group["params"]) for group in resumed.param_groups] == [0, 1, 0]


def test_groups_that_are_empty_by_mistake():
    with pytest.raises(ValueError, match="holds no weights"):
        tlx_optim.SGD(params=[{"params": []}])
    with pytest.raises(ValueError, match="used up"):
        tlx_optim.SGD(params=[{"params": iter([])}, {"params": [np.zeros(1)]}])


class TakesWeightsFirst(tlx_optim.SGD):
    def __init__(self, params, lr):
        super().__init__(lr, params=params)


@pytest.mark.parametrize("kind", [tlx_optim.AdamW, tlx_optim.SGD])
@pytest.mark.parametrize("options", [{}, {"lr": 1e-3}])
@pytest.mark.parametrize("form", [list, tuple, iter])
def test_weights_as_the_first_argument(kind, options, form):
    with pytest.raises(TypeError, match="params=.*to_native"):
        kind(form([np.zeros(1)]), **options)
    assert TakesWeightsFirst(form([np.zeros(1)]), lr=0.5).lr == 0.5


@pytest.mark.skipif("tensorflow" not in FRAMEWORKS, reason="it is about TensorFlow")
@pytest.mark.parametrize("kernel", ["generated", "native", "ops"])
def test_changing_subsets_trace_nothing_on_tensorflow(kernel, monkeypatch):
    from tensorflow.python.framework import func_graph

    backend, random = tlx_optim.get_backend("tensorflow"), np.random.default_rng(0)
    weights, traces = [weight(backend, [0] * (1 + i % 2)) for i in range(6)], []
    clip = tlx_optim.ClipByGlobalNorm(1e9)
    optimizer, counts = tlx_optim.SGD(1.0, grad_clip=clip, kernel=kernel), np.zeros(6)
    trace = func_graph.func_graph_from_py_func
    for step in range(60):
        if step == 30:
            spy = lambda *args, **kwargs: traces.append(args) or trace(*args, **kwargs)  # noqa: E731
            monkeypatch.setattr(func_graph, "func_graph_from_py_func", spy)
        chosen = np.sort(random.choice(6, random.integers(2, 4), replace=False))
        counts[chosen] += 1
        subset = [weights[i] for i in chosen]
        apply(optimizer, backend, [np.ones(w.shape) for w in subset], subset)
    assert not traces
    assert [each[0] for each in values(backend, weights)] == (-counts).tolist()
