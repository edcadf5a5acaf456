"""`from_native` in the middle of a run of `mlx.optimizers`, against the same run unbroken."""

import mlx.core as mx
import numpy as np
import pytest
from mlx import nn
from mlx import optimizers as optim
from mlx.utils import tree_flatten, tree_map

import tlx_optim
from tlx_optim.weights import named_weights

STEPS = 12


class Net(nn.Module):
    """It has a table, a kernel that is wider than its inputs, a tall matrix, and frozen weights."""

    def __init__(self):
        super().__init__()
        mx.random.seed(0)
        self.table, self.conv = nn.Embedding(7, 4), nn.Conv2d(1, 12, 3)
        self.chain = nn.Sequential(nn.Linear(3, 8), nn.ReLU(), nn.Linear(8, 2))
        self.frozen = nn.Linear(2, 2).freeze()


def gradients(model, step):
    rng = np.random.default_rng(step)
    return tree_map(lambda x: mx.array(rng.normal(0.3, 1, x.shape)), model.trainable_parameters())


def run(optimizer, model, steps):
    for step in steps:
        grads = gradients(model, step)
        if isinstance(optimizer, tlx_optim.Optimizer):
            params = {each.name: each.param for each in named_weights(model, "model")}
            optimizer.apply_gradients((grad, params[name]) for name, grad in tree_flatten(grads))
        else:
            optimizer.update(model, grads)
    return model


def assert_alike(model, unbroken):
    sides = (tree_flatten(x.parameters()) for x in (model, unbroken, Net()))
    for (name, found), (_, wanted), (_, start) in zip(*sides):
        assert abs(found - wanted).max() <= 5e-5 * abs(wanted - start).max() + 1e-7, name


def warm_then_cosine():
    parts = [optim.linear_schedule(0, 0.02, 7), optim.cosine_decay(0.02, 8)]
    return optim.join_schedules(parts, [7])


def is_hidden(name, array):
    return array.ndim > 1 and "table" not in name


BUILDERS = {
    "SGD": lambda: optim.SGD(0.1, weight_decay=0.1),
    "dampening": lambda: optim.SGD(0.1, 0.9, 0.1, 0.3),
    "nesterov": lambda: optim.SGD(optim.exponential_decay(0.1, 0.9), 0.9, nesterov=True),
    "RMSprop": lambda: optim.RMSprop(0.01, 0.9, 0.1),
    "Adagrad": lambda: optim.Adagrad(optim.step_decay(0.1, 0.5, 4), 0.1),
    "AdaDelta": lambda: optim.AdaDelta(1.0, 0.8, 1e-3),
    "Adam": lambda: optim.Adam(0.01, [0.8, 0.9], 0.1, bias_correction=True),
    "AdamW": lambda: optim.AdamW(warm_then_cosine(), weight_decay=0.5),
    "Adamax": lambda: optim.Adamax(0.01, [0.8, 0.9], 0.1),
    "Lion": lambda: optim.Lion(0.01, [0.8, 0.9], 0.5),
    "Adafactor": lambda: optim.Adafactor(0.5, (0.1, 0.2), 1.1, -0.6, weight_decay=0.5),
    "warmup_init": lambda: optim.Adafactor(eps=(1e-30, 1e3), warmup_init=True),
    "Muon": lambda: optim.Muon(0.02, 0.9, 0.5, ns_steps=4),
    "Multi": lambda: optim.MultiOptimizer(
        [optim.AdamW(warm_then_cosine()), optim.Muon(0.02), optim.AdamW(0.003, weight_decay=0)],
        [lambda name, _: "table" in name, is_hidden],
    ),
}


@pytest.mark.parametrize("start", [0, 5])
@pytest.mark.parametrize("case", BUILDERS)
def test_the_run_goes_on_with_mlxs_numbers(case, start):
    native, model = BUILDERS[case](), Net()
    ours = tlx_optim.from_native(native, run(native, model, range(start)), kernel="ops")
    assert ours.iterations == start
    run(ours, model, range(start, STEPS))
    assert_alike(model, run(BUILDERS[case](), Net(), range(STEPS)))


def test_a_compiled_step_follows_mlxs_schedule():
    native, model = BUILDERS["AdamW"](), Net()
    optimizer = tlx_optim.to_native(tlx_optim.from_native(native, run(native, model, range(5))))
    state = [model.state, optimizer.state]
    update = mx.compile(lambda grads: optimizer.update(model, grads), state, state)
    for step in range(5, STEPS):
        update(gradients(model, step))
    assert_alike(model, run(BUILDERS["AdamW"](), Net(), range(STEPS)))


def test_later_settings_are_followed_until_it_steps_or_loads():
    models, natives = (Net(), Net()), (optim.Adam(0.01), optim.Adam(0.01))
    for native, model in zip(natives, models):
        run(native, model, range(3))
    ours = tlx_optim.from_native(natives[0], models[0], kernel="ops")
    for native in natives:
        native.learning_rate, native.betas = 0.03, [0.5, 0.9]
    assert_alike(run(ours, models[0], range(3, 6)), run(natives[1], models[1], range(3, 6)))
    run(natives[0], models[0], [6])
    with pytest.warns(UserWarning, match="a step of its own"):
        run(ours, models[0], [7])
    natives[0].state = natives[1].state
    with pytest.raises(RuntimeError, match="has since loaded a state"):
        run(ours, models[0], [8])


def test_a_taken_run_is_saved_and_resumed(tmp_path):
    native, model, resumed, other = optim.Muon(0.02), Net(), tlx_optim.Muon(kernel="ops"), Net()
    ours = tlx_optim.from_native(native, run(native, model, range(5)), kernel="ops")
    tlx_optim.save(tmp_path / "run", ours, model)
    tlx_optim.load(tmp_path / "run", resumed, other)
    assert_alike(run(resumed, other, range(5, STEPS)), run(native, model, range(5, STEPS)))


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        ({"beta_1": 0.9}, "beta_1"),
        ({"learning_rate": 0.1, "relative_step": False}, "relative_step=False"),
        ({"scale_parameter": False}, "scale_parameter=False"),
        ({"clip_threshold": 0.5}, "clip_threshold < 1"),
    ],
)
def test_what_cannot_be_equal_is_refused_by_name(arguments, name):
    with pytest.raises(ValueError, match=f"cannot carry over {name} of this Adafactor"):
        tlx_optim.from_native(optim.Adafactor(**arguments), Net())


def test_another_class_or_model_is_refused():
    with pytest.raises(TypeError, match="does not know the arithmetic"):
        tlx_optim.from_native(type("Mine", (optim.Adam,), {})(0.1), Net())
    native = optim.Adam(0.1)
    model = run(native, Net(), [0])
    with pytest.raises(ValueError, match="state for 'table.weight', which is not in the model"):
        tlx_optim.from_native(native, model.chain)
    with pytest.raises(TypeError, match="pass the model"):
        tlx_optim.from_native(native, [model.table.weight])
