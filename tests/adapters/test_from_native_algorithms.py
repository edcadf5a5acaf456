"""from_native for Muon, Adafactor, Lion, RAdam, schedule-free AdamW and averages of the weights.

The plain cases, on three matrices, are among those of native_runs.py.
"""

import re

import numpy as np
import pytest

import tlx_optim
from tests.helpers import native_runs as runs
from tests.helpers.support import BACKENDS, tensor, values, weight
from tlx_optim import from_native

SHAPES = {"wide": (3, 5), "tall": (6, 2), "embedding": (7, 3), "bias": (5,), "kernel": (2, 3, 2, 4)}
MATRICES = ("wide", "tall", "embedding")
TAKEOVER, END = 7, 15
#: Keras takes 1 - 0.999**t in float32, which in the first steps is off by 2e-5.
TOLERANCE = 1e-4
#: torch's Muon iterates in bfloat16.
NEAR = 0.05

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(ignores beta_1|has since taken a step of its own|where an id repeats)"
)

_random = np.random.default_rng(0)
START = {name: 0.1 * _random.normal(size=shape).astype("float32") for name, shape in SHAPES.items()}
GRADS = {name: _random.normal(size=(END, *x)).astype("float32") for name, x in SHAPES.items()}


class Run:
    """A framework's optimizer on weights of several shapes."""

    def __init__(self, convention, kind, **arguments):
        self.convention, self.backend = convention, runs.backend_of(convention)
        names = MATRICES if (convention, kind) == ("torch", "Muon") else SHAPES
        self.model = {name: self._weight(name) for name in names}
        self.start, self.grads = self.values(), GRADS
        self.tolerance = NEAR if names is MATRICES else TOLERANCE
        self.driver = {"torch": runs.Torch, "paddle": runs.Paddle}.get(convention)
        self.weights = list(self.model.values())
        self.optimizer = self._build(kind, arguments)

    def _weight(self, name):
        if self.convention == "keras":
            import keras

            return keras.Variable(START[name], name=name)
        if self.convention == "paddle":
            import paddle

            made = paddle.create_parameter(SHAPES[name], "float32")
            made.set_value(START[name])
            return made
        made = weight(self.backend, START[name])
        if self.convention == "mindspore":
            made.name = name
        return made

    def _build(self, kind, arguments):
        framework = __import__(self.convention)
        if self.convention == "torch":
            return getattr(framework.optim, kind)(self.weights, 0.01, **arguments)
        if self.convention == "keras":
            return getattr(framework.optimizers, kind)(**{"learning_rate": 0.01} | arguments)
        if self.convention == "paddle":
            return getattr(framework.optimizer, kind)(0.01, parameters=self.weights, **arguments)
        return getattr(framework.nn, kind)(self.weights, **arguments)

    def steps(self, start, stop, ours=None):
        for step in range(start, stop):
            grads = [tensor(self.backend, self.grads[name][step]) for name in self.model]
            if ours or self.convention == "keras":
                (ours or self.optimizer).apply_gradients(zip(grads, self.weights))
            elif self.driver:
                self.driver.step(self, grads)
            else:
                self.optimizer(tuple(grads))
        return self.values()

    def values(self):
        return values(self.backend, map(self.backend.unwrap, self.model.values()))

    def rewind(self, arrays):
        for each, array in zip(self.weights, arrays):
            self.backend.write(self.backend.unwrap(each), array)

    def taken(self, **options):
        kernel = runs.quick_kernel(self.backend)
        return from_native(self.optimizer, self.model, kernel=kernel, **options)

    def take_over(self, at=TAKEOVER, **options):
        """Check that ours makes the native optimizer's steps from `at` on."""
        start = self.steps(0, at)
        ours = self.taken(**options)
        with runs.count_put_back(self.optimizer):
            wanted = self.steps(at, END)
        self.rewind(start)
        assert_follows(self.steps(at, END, ours), wanted, start, self.tolerance)
        return ours


def assert_follows(got, wanted, start, tolerance=TOLERANCE):
    found = [abs(a - b).max() / abs(b - c).max() for a, b, c in zip(got, wanted, start)]
    assert all(each <= tolerance for each in found), found


def case(convention, kind, *, quick=False, **arguments):
    name = "-".join([convention, kind, *arguments])
    marks = () if quick else pytest.mark.exhaustive
    return pytest.param(convention, kind, arguments, id=name, marks=marks)


def cases(*given):
    present = [each for each in given if runs.backend_name(each.values[0]) in BACKENDS]
    return pytest.mark.parametrize(("convention", "kind", "arguments"), present)


def on(convention):
    return pytest.mark.parametrize(
        "convention", [convention] if runs.backend_name(convention) in BACKENDS else []
    )


_SCALED = {"adam_lr_ratio": 0.1, "rms_rate": 0.5, "weight_decay": 0.3, "adam_weight_decay": 0.2}
_PLAIN = [
    case("torch", "RAdam", quick=True, decoupled_weight_decay=True, weight_decay=0.3),
    case("torch", "Adafactor", quick=True, weight_decay=0.3, maximize=True),
    case("torch", "Muon", quick=True),
    case("keras", "Lion", weight_decay=0.3, clipnorm=1.0),
    case("keras", "Adafactor", quick=True, weight_decay=0.3),
    case("keras", "Muon", quick=True, exclude_layers=["tall"], **_SCALED),
    case("keras", "ScheduleFreeAdamW", quick=True, weight_decay=0.3, warmup_steps=10),
    case("paddle", "RAdam", quick=True, beta2=0.9, weight_decay=0.3),
    case("mindspore", "AdaFactor", quick=True, beta1=0.0, weight_decay=0.3),
]
_OPTIONS = [
    case("torch", "Muon", quick=True, adjust_lr_fn="match_rms_adamw", nesterov=False, ns_steps=3),
    case("torch", "Adafactor", quick=True, eps=(0.5, 0.2), d=1.1, beta2_decay=-0.5, foreach=True),
    case("keras", "Adafactor", epsilon_1=0.5, epsilon_2=0.2, beta_2_decay=-0.5, clip_threshold=2),
    case("keras", "Adafactor", learning_rate=0.4, relative_step=False),
    case("keras", "Muon", rms_rate=None, exclude_embeddings=False, weight_decay=0.3),
    case("keras", "Muon", nesterov=False, ns_steps=3, muon_a=3.0, muon_b=-4.0, muon_c=2.0),
    case("keras", "Muon", momentum=0.0, weight_decay=None, adam_beta_1=0.5, epsilon=0.1),
    case("keras", "Muon", exclude_layers=["."]),
    case("mindspore", "AdaFactor", beta1=None, eps=(0.5, 0.2), clip_threshold=2.0, decay_rate=0.5),
]


@cases(*_PLAIN, *_OPTIONS)
def test_goes_on_as_the_native_optimizer_does(convention, kind, arguments):
    assert Run(convention, kind, **arguments).take_over().convention == convention


@pytest.mark.exhaustive
@cases(*_PLAIN)
def test_before_the_first_step(convention, kind, arguments):
    run, alike = (Run(convention, kind, **arguments) for _ in range(2))
    assert_follows(run.steps(0, END, run.taken()), alike.steps(0, END), run.start, run.tolerance)


@pytest.mark.exhaustive(when=lambda convention, **_: convention == "mindspore")
@cases(*_PLAIN)
def test_a_checkpoint_of_the_run_resumes_exactly(convention, kind, arguments, tmp_path):
    run, path = Run(convention, kind, **arguments), tmp_path / "run.safetensors"
    run.steps(0, 2)
    ours = run.taken(ema=0.5, stats=True)
    run.steps(2, 4, ours)
    assert ours.stats().keys() == run.model.keys()
    tlx_optim.save(path, ours, run.model)
    wanted, kernel = run.steps(4, 6, ours), runs.quick_kernel(run.backend)
    resumed = type(ours)(params=run.model, kernel=kernel, grad_clip=ours.grad_clip)
    tlx_optim.load(path, resumed, run.model)
    np.testing.assert_equal(run.steps(4, 6, resumed), wanted)
    np.testing.assert_equal(resumed.state_dict(), ours.state_dict())


@cases(
    case("keras", "Adafactor", quick=True, weight_decay=0.3),
    case("keras", "Muon", quick=True, weight_decay=0.3, adam_weight_decay=0.3),
    case("keras", "ScheduleFreeAdamW", weight_decay=0.3),
    case("mindspore", "AdaFactor", beta1=0.0, weight_decay=0.3),
)
def test_the_convention_follows_from_the_first_step(convention, kind, arguments):
    """On NumPy, and with gradients so small that each eps counts."""
    run = Run(convention, kind, **arguments)
    run.grads = {name: grads * 1e-7 for name, grads in GRADS.items()}
    wanted = run.steps(0, END)
    params = {name: START[name].copy() for name in SHAPES}
    defaults = {"Muon": {"eps": 1e-7}, "ScheduleFreeAdamW": {"beta_1": 1}}
    own = defaults.get(kind, {"eps": (1e-30, 1e-3)})
    groups = [{"params": list(params.values())}]
    if kind == "Muon":  # Bare arrays do not tell which of them are for AdamW.
        groups = [{"params": [params[name] for name in ("wide", "tall", "bias")], "use_muon": True}]
        others = [params["embedding"], params["kernel"]]
        groups.append({"params": others, "optimizer": "AdamW", **own})
    ours = tlx_optim.create(
        kind, lr=0.01, weight_decay=0.3, params=groups, convention=convention, **own
    )
    for step in range(END):
        ours.apply_gradients([(run.grads[name][step], each) for name, each in params.items()])
    assert_follows(params.values(), wanted, run.start)


@on("keras")
def test_keras_schedule_free_ignores_beta_1_and_the_convention_follows_its_docs(convention):
    with pytest.warns(UserWarning, match="ignores beta_1"):
        assert Run(convention, "ScheduleFreeAdamW", beta_1=0.8).taken().beta_1 == 1
    got = START["wide"].copy()
    ours = tlx_optim.ScheduleFreeAdamW(0.01, beta_1=0.8, convention=convention)
    x, z, v = got.astype(float), got.astype(float), 0
    for t, g in enumerate(GRADS["wide"], 1):
        ours.apply_gradients([(g, got)])
        v = 0.999 * v + 0.001 * g * g
        z = z - 0.01 * g / (np.sqrt(v / (1 - 0.999**t)) + 1e-8)
        x = x + (z - x) / t
    assert_follows([got], [0.2 * z + 0.8 * x], [START["wide"]])


@pytest.mark.exhaustive
@on("mindspore")
def test_mindspore_adafactor_with_a_dead_row_and_column(convention):
    run = Run(convention, "AdaFactor", beta1=0.0)
    run.grads = GRADS | {"wide": GRADS["wide"].copy()}
    run.grads["wide"][:, 0], run.grads["wide"][:, :, 0] = 0, 0
    run.optimizer.use_fused_ada_factor = False  # The formula that runs on an accelerator.
    run.take_over()


@pytest.mark.exhaustive
@on("mindspore")
def test_mindspore_adafactor_warms_up(convention):
    run = Run(convention, "AdaFactor", beta1=0.0, warmup_init=True, eps=(1e-30, 1e3))
    assert run.take_over().current_lr == pytest.approx(1e-6 * (END + 1))


@cases(
    case("keras", "Adafactor", quick=True, clip_threshold=0.5),
    case("keras", "Muon", quick=True, adam_lr_ratio=0),
    case("keras", "Muon", quick=True, rms_rate=0),
    case("keras", "Lion", quick=True, use_ema=True, ema_overwrite_frequency=5),
    case("keras", "Lion", quick=True, use_ema=True, ema_momentum=1),
    case("mindspore", "AdaFactor", quick=True, beta1=0.9),
    case("mindspore", "AdaFactor", quick=True, beta1=0, learning_rate=0.1, relative_step=False),
    case("mindspore", "AdaFactor", quick=True, beta1=0, scale_parameter=False),
    case("mindspore", "AdaFactor", quick=True, beta1=0, compression=True),
    case("mindspore", "AdaFactor", quick=True, beta1=0, clip_threshold=0.5),
)
def test_what_cannot_be_carried_over_is_named(convention, kind, arguments):
    with pytest.raises(ValueError, match=f"cannot carry over {[*arguments][-1]}"):
        Run(convention, kind, **arguments).taken()


@on("mindspore")
def test_mindspores_experimental_radam_is_refused(convention):
    from mindspore.experimental import optim

    weights = Run(convention, "SGD").weights
    with pytest.raises(TypeError, match=re.escape("mindspore.experimental.optim.radam.RAdam")):
        from_native(optim.RAdam(weights), weights)


@cases(
    case("torch", "Adafactor", quick=True),
    case("keras", "ScheduleFreeAdamW"),
    case("paddle", "RAdam", beta2=0.9),
)
def test_an_average_that_the_run_lacked_starts_at_the_takeover(convention, kind, arguments):
    run = Run(convention, kind, **arguments)
    start, ours = run.steps(0, 2), run.taken(ema=0.75)
    after = run.steps(2, 3, ours)
    with ours.averaged():
        assert_follows(run.values(), [a + (b - a) / 4 for a, b in zip(start, after)], start, 1e-3)


@cases(case("keras", "Muon", quick=True), case("keras", "ScheduleFreeAdamW"), case("keras", "SGD"))
def test_the_average_of_keras_goes_on(convention, kind, arguments):
    run = Run(convention, kind, use_ema=True, ema_momentum=0.8)
    with pytest.raises(ValueError, match="use_ema.*pass ema=0.8"):
        run.taken()
    ours = run.take_over()
    with ours.averaged():
        got = run.values()
    run.optimizer.finalize_variable_values(run.weights)
    assert_follows(got, run.values(), run.start)


@cases(
    case("torch", "Muon", quick=True, momentum=0.5, ns_steps=1, adjust_lr_fn="match_rms_adamw"),
    case("torch", "Adafactor", quick=True, eps=(0.5, 0.2), weight_decay=0.3),
    case("keras", "Muon", quick=True, momentum=0.5, adam_beta_1=0.5, muon_a=3.0, **_SCALED),
    case("keras", "Adafactor", epsilon_2=0.5, clip_threshold=2.0),
    case("keras", "Lion", beta_2=0.5, weight_decay=0.3),
    case("keras", "ScheduleFreeAdamW", learning_rate=0.03, warmup_steps=20, beta_1=0.5),
    case("paddle", "RAdam", _learning_rate=0.03, _epsilon=0.5),
)
def test_later_edits_of_the_native_optimizer_count(convention, kind, arguments):
    run, alike = Run(convention, kind), Run(convention, kind)
    start, _ = run.steps(0, 3), alike.steps(0, 3)
    ours = run.taken()
    for each in (run.optimizer, alike.optimizer):
        if convention == "torch":
            each.param_groups[0].update(arguments)
        for name, value in arguments.items() if convention != "torch" else ():
            each.set_lr(value) if name == "_learning_rate" else setattr(each, name, value)
    assert_follows(run.steps(3, 5, ours), alike.steps(3, 5), start, run.tolerance)


@on("keras")
def test_a_later_change_of_the_ema_is_an_error(convention):
    run = Run(convention, "SGD", use_ema=True)
    run.steps(0, 1)
    ours = run.taken()
    run.optimizer.ema_momentum = 0.5
    with pytest.raises(RuntimeError, match="has since changed.*its EMA"):
        run.steps(1, 2, ours)


@on("torch")
@pytest.mark.parametrize("steps", [0, 2])
def test_an_embedding_of_torchs_muon_stays_a_matrix(convention, steps, tmp_path):
    import torch

    def train(model, optimizer, steps):
        for _ in range(steps):
            loss = model(torch.arange(7)).square().sum()
            if isinstance(optimizer, tlx_optim.Optimizer):
                optimizer.step(loss)
            else:
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
        return [each.detach().numpy().copy() for each in model.parameters()]

    def started():
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Embedding(7, 3), torch.nn.Linear(3, 5, bias=False))
        native = torch.optim.Muon(model.parameters(), 0.01)
        return model, native, train(model, native, steps)

    (model, native, start), alike = started(), started()
    ours = from_native(native, model, kernel="ops")
    assert_follows(train(model, ours, 3), train(*alike[:2], 3), start, NEAR)
    tlx_optim.save(tmp_path / "run", ours, model)
    resumed = tlx_optim.Muon(params=alike[0], kernel="ops")
    tlx_optim.load(tmp_path / "run", resumed, alike[0])
    np.testing.assert_equal(train(alike[0], resumed, 2), train(model, ours, 2))


@on("torch")
def test_the_eps_of_torchs_adafactor_is_that_of_the_weights_dtype(convention):
    import torch

    half, full = (torch.ones(2, dtype=x, requires_grad=True) for x in (torch.bfloat16, torch.float))
    ours = from_native(
        torch.optim.Adafactor([{"params": [full]}, {"params": [half]}]), [full, half]
    )
    assert [group["eps"] for group in ours.param_groups] == [(None, 1e-3), (2**-7, 1e-3)]
    with pytest.raises(ValueError, match="several dtypes"):
        from_native(torch.optim.Adafactor([full, half]), [full, half])


@cases(
    case("keras", "Muon", quick=True),
    case("keras", "Adafactor"),
    case("keras", "Lion"),
    case("keras", "ScheduleFreeAdamW"),
)
def test_a_keras_model_is_seen_as_it_is_stored(convention, kind, arguments, tmp_path):
    """Its kernels are not in the checkpoint's layout, and its embedding has a sparse gradient."""
    import keras
    import tensorflow as tf

    keras.utils.set_random_seed(0)
    layers = keras.layers.Embedding(9, 3), keras.layers.Conv1D(4, 2), keras.layers.Dense(6)
    model, ids = keras.Sequential([keras.Input([3]), *layers]), np.arange(6).reshape(2, 3)
    native, target = getattr(keras.optimizers, kind)(0.01), _random.normal(size=(2, 2, 6))

    def train(optimizer, steps):
        for _ in range(steps):
            with tf.GradientTape() as tape:
                loss = keras.ops.mean((model(ids) - target.astype("float32")) ** 2)
            optimizer.apply_gradients(zip(tape.gradient(loss, model.weights), model.weights))
        return model.get_weights()

    start = train(native, 2)
    ours = from_native(native, model, kernel="ops")
    tlx_optim.save(tmp_path / "run", ours, model)
    got = train(ours, 3)
    resumed = type(ours)(params=model, kernel="ops")
    tlx_optim.load(tmp_path / "run", resumed, model)
    np.testing.assert_equal(train(resumed, 3), got)
    model.set_weights(start)
    assert_follows(got, train(native, 3), start)
