"""A matrix rule trains alike whichever way a framework lays its weights out, and resumes so."""

import json
import tracemalloc
import warnings
from dataclasses import dataclass
from functools import cache
from itertools import product

import numpy as np
import pytest
from safetensors.numpy import load_file

import tlx_optim
from tests.helpers import layer_kits, porting_kits
from tests.helpers.checkpoint_kit import document_of, rewrite
from tests.helpers.layer_kits import SEQUENCES, STEPS, WIDTH, Attention, OnImages, Recurrent, kit
from tests.helpers.porting_kits import FLATTEN, Conv, Dense, Embedding
from tests.helpers.support import FRAMEWORKS
from tlx_optim import Layout, MatrixRule, Slot
from tlx_optim.cli.command import main
from tlx_optim.io import optimizer_state
from tlx_optim.port.transfer import StateTransfer

pytestmark = [
    pytest.mark.skipif("torch" not in FRAMEWORKS, reason="torch's run is the one to follow"),
    pytest.mark.filterwarnings("error:.*has not been shown:UserWarning"),
]
OTHERS = [name for name in FRAMEWORKS if name not in ("torch", "jittor")]
needs_keras = pytest.mark.skipif("tensorflow" not in FRAMEWORKS, reason="needs Keras")
exhaustive = pytest.mark.exhaustive

UPDATES, WORDS, LR, DECAY = 8, 7, 0.02, 0.1
_random = np.random.default_rng(0)
TOKENS = _random.integers(WORDS, size=SEQUENCES.shape[:2])
IMAGES = _random.normal(size=(6, 3, 5, 5)).astype("float32")
CONVOLUTIONS = OnImages(
    (
        ("up", Conv(STEPS, 6, (3, 4), transposed=True)),
        ("depthwise", Conv(6, 6, (2, 2), groups=6)),
        ("down", Conv(6, STEPS, (2, 3))),
    )
)
#: Each with its input.
NETWORKS = {
    "mixed": (
        [
            ("words", Embedding(WORDS, WIDTH)),
            ("convolutions", CONVOLUTIONS),
            ("attention", Attention()),
            ("square", Dense(WIDTH, WIDTH)),
            ("head", Dense(WIDTH, 6)),
        ],
        TOKENS,
    ),
    "flatten": ([("conv", Conv(3, 4, (3, 4))), ("flat", FLATTEN), ("fc", Dense(24, 5))], IMAGES),
    "cube": ([("conv", Conv(3, 3, (3, 3)))], IMAGES),
    "conv1d": (
        [("a", Conv(3, 4, (3,))), ("b", Conv(4, 2, (2,), transposed=True))],
        IMAGES[..., 0],
    ),
    "words": (
        [("words", Embedding(WORDS, WIDTH)), ("a", Dense(WIDTH, WIDTH)), ("b", Dense(WIDTH, 3))],
        TOKENS,
    ),
    "dense": ([("fc", Dense(WIDTH, 3 * WIDTH))], SEQUENCES),
    "gru": ([("block", Recurrent("GRU"))], SEQUENCES),
    "lstm": ([("block", Recurrent("LSTM"))], SEQUENCES),
} | {
    name: ([("block", layer_kits.CASES[name])], SEQUENCES)
    for name in ("attention", "cross_attention", "encoder", "odd_dense")
}


@dataclass(frozen=True)
class LeftRule(MatrixRule):
    """Like Shampoo, it keeps a matrix over the outputs."""

    def slots(self):
        return {"left": Slot(0.0, (self.shape[0], self.shape[0]))}

    def update(self, ops, k, w, g, left):
        g = g.reshape(self.shape[0], -1)
        left = 0.9 * left + g @ g.T
        return w - k.lr * (g + left @ g).reshape(self.shape), left


OPTIMIZERS = {
    "muon": lambda **options: tlx_optim.Muon(LR, weight_decay=DECAY, **options),
    "adafactor": lambda **options: tlx_optim.Adafactor(LR, weight_decay=DECAY, **options),
    "schedule_free": lambda **options: tlx_optim.ScheduleFreeAdamW(LR, warmup_steps=3, **options),
    "left": lambda **options: tlx_optim.Optimizer(LeftRule(), 0.2, **options),
}
MATRIX_RULES = pytest.mark.parametrize("optimizer", ["muon", "adafactor"])


class Run:
    """`params` is "model", "bare" for a list of its weights, or None."""

    def __init__(self, framework, optimizer, network="mixed", params="model", seed=1, **options):
        specs, self.x = NETWORKS[network]
        self.kit = (porting_kits.kit if network == "flatten" else kit)(framework)
        self.model = self.kit.build(specs, seed)
        self.weights = self.kit.weights(self.model)
        given = {"model": self.model, "bare": self.weights, None: None}[params]
        self.opt = OPTIMIZERS[optimizer](params=given, kernel="ops", **options)
        self.is_kept = lambda weight: False
        # Some frameworks' encoders are a list of layers here, and others have names for them.
        self.allow = ["order"] if network == "encoder" else []

    def loss(self):
        y = self.kit.call(self.model, self.kit.tensor(self.x), True)
        target = np.random.default_rng(7).normal(size=tuple(y.shape)).astype("float32")
        return self.kit.mean((y - self.kit.tensor(target)) ** 2)

    def value(self):
        return float(self.kit.backend.to_numpy(self.loss()))

    def train(self, steps):
        """The loss after each step."""
        losses = []
        for _ in range(steps):
            pairs = zip(self.opt.gradient(self.loss, self.weights), self.weights)
            self.opt.apply_gradients([pair for pair in pairs if not self.is_kept(pair[1])])
            losses.append(self.value())
        return losses

    def averaged_loss(self):
        with self.opt.averaged():
            return self.value()

    def save(self, path, **options):
        tlx_optim.save(path, self.opt, self.model, **options)
        return path

    def load(self, path, allow=(), **options):
        options["allow"] = [*self.allow, *allow]
        self.report = tlx_optim.load(path, self.opt, self.model, **options)
        return self

    def start_as(self, other, folder, **options):
        """The weights alone: the views are this framework's own."""
        tlx_optim.save(folder / "start.safetensors", None, other.model)
        tlx_optim.load(folder / "start.safetensors", None, self.model, allow=self.allow, **options)
        return self

    def snapshot(self):
        return self.kit.values(self.model), self.opt.state_dict()

    def assert_refuses(self, path, message, **options):
        before = self.snapshot()
        with pytest.raises(ValueError, match=message):
            self.load(path, **options)
        np.testing.assert_equal(self.snapshot(), before)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


def others_for(network, optimizer=None):
    """Flax lacks some layers, and its flipped kernel is refused with a slot of unknown axes."""
    has_flax = layer_kits.has("jax", network) and (network, optimizer) != ("mixed", "left")
    has = {"jax": has_flax, "mlx": network != "gru"}  # MLX's GRU has fewer biases to train.
    return [name for name in OTHERS if has.get(name, True)]


def assert_same_curve(found, wanted):
    np.testing.assert_allclose(found, wanted, rtol=5e-6)


@cache
def unbroken(optimizer, network="mixed", **options):
    run = Run("torch", optimizer, network, **options)
    return run.train(UPDATES), run


def reference_muon(named):
    """From the formula, in float64. It writes to the arrays, and is given their gradients."""
    state = dict.fromkeys(named, (0, 0))

    def step(t, grads):
        for name, w in named.items():
            g, (b, v) = grads[name], state[name]
            w *= 1 - LR * DECAY
            if w.ndim < 2 or name.startswith("words"):
                b, v = 0.9 * b + 0.1 * g, 0.999 * v + 0.001 * g * g
                w -= LR * b / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.999**t)) + 1e-8)
            else:
                b = 0.95 * b + 0.05 * g
                x = (0.05 * g + 0.95 * b).reshape(len(w), -1)
                x = x / max(np.linalg.norm(x), 1e-7)
                for _ in range(5):
                    a = x @ x.T
                    x = 3.4445 * x + (-4.775 * a + 2.0315 * a @ a) @ x
                w -= LR * 0.2 * max(x.shape) ** 0.5 * x.reshape(w.shape)
            state[name] = b, v

    return step


def reference_adafactor(named):
    import torch

    weights = {name: torch.from_numpy(array) for name, array in named.items()}
    opt = torch.optim.Adafactor(weights.values(), LR, weight_decay=DECAY)

    def step(t, grads):
        for name, weight in weights.items():
            weight.grad = torch.from_numpy(grads[name])
        opt.step()

    return step


def reference_curve(optimizer, run, fused="in_proj"):
    """The query, key and value are stored apart, and joined only for the forward pass."""
    import torch

    def cut(name, tensor):
        array = tensor.detach().numpy()
        pieces = np.split(array.T if "c_attn" in name else array, 3) if fused in name else [array]
        return {f"{name} {index}": piece.copy() for index, piece in enumerate(pieces)}

    if optimizer == "muon":
        run.model.double()
        run.x = run.x.astype("float64") if run.x.dtype.kind == "f" else run.x
    weights = dict(run.model.named_parameters())
    parts = {name: cut(name, weight) for name, weight in weights.items()}
    named = {key: array for each in parts.values() for key, array in each.items()}
    step, losses = {"muon": reference_muon, "adafactor": reference_adafactor}[optimizer](named), []
    for t in range(1, UPDATES + 1):
        grads = zip(weights, torch.autograd.grad(run.loss(), list(weights.values())))
        step(t, {key: g for name, grad in grads for key, g in cut(name, grad).items()})
        for name, weight in weights.items():
            whole = np.concatenate(list(parts[name].values()))
            weight.data.copy_(torch.from_numpy(whole.T if "c_attn" in name else whole))
        losses.append(run.value())
    return losses


@MATRIX_RULES
def test_torch_follows_an_independent_reference(optimizer):
    assert_same_curve(unbroken(optimizer)[0], reference_curve(optimizer, Run("torch", optimizer)))
    # The comparison can tell: with bare weights, it is another run.
    bare = unbroken(optimizer, params="bare", **{"use_muon": True} if optimizer == "muon" else {})
    assert abs(bare[0][-1] / unbroken(optimizer)[0][-1] - 1) > 1e-4


@MATRIX_RULES
@pytest.mark.parametrize(
    "network, name",
    [
        (network, name)
        for network in ["mixed", "gru", "lstm", "conv1d", "cross_attention", "encoder", "odd_dense"]
        for name in others_for(network)
    ],
)
@exhaustive(when=lambda network, name, **_: network != "mixed" or name != "paddle")
def test_every_framework_has_the_same_curve(optimizer, name, network, tmp_path):
    ours = Run("torch", optimizer, network)
    theirs = Run(name, optimizer, network, seed=2).start_as(ours, tmp_path)
    if network == "lstm":  # Keras has one bias for two, which move otherwise.
        ours.is_kept = theirs.is_kept = lambda weight: len(weight.shape) == 1
    assert_same_curve(theirs.train(UPDATES), ours.train(UPDATES))


QUICK_RELAYS = [{"mixed", "muon", None}, {"mixed", "adafactor", "model"}]


@pytest.mark.parametrize(
    "network, optimizer, params",
    [*product(["mixed"], OPTIMIZERS, ["model", None, "bare"])]
    + [*product(["gru", "conv1d", "encoder"], ["muon", "adafactor", "schedule_free"], [None])],
)
@exhaustive(when=lambda **case: set(case.values()) not in QUICK_RELAYS)
def test_a_run_is_handed_round_the_frameworks(network, optimizer, params, path):
    options = {} if optimizer == "schedule_free" else {"ema": 0.8}
    wanted, whole = unbroken(optimizer, network, **options)
    run = Run("torch", optimizer, network, **options)
    losses = run.train(2)
    for name in [*others_for(network, optimizer), "torch"]:
        run.save(path)
        run = Run(name, optimizer, network, params, seed=2).load(path)
        losses += run.train(UPDATES - len(losses) if name == "torch" else 1)
    assert_same_curve([*losses, run.averaged_loss()], [*wanted, whole.averaged_loss()])


@pytest.mark.skipif("jax" not in FRAMEWORKS, reason="needs Flax")
@exhaustive
def test_flaxs_matrix_for_each_gate_must_be_allowed(path, monkeypatch):
    monkeypatch.setitem(NETWORKS, "gates", ([("block", layer_kits.CASES["lstm"])], SEQUENCES))
    (old := Run("torch", "muon", "gates")).train(1)
    new = Run("jax", "muon", "gates", seed=2)
    with pytest.raises(ValueError, match="training may differ.*allow=..matrices"):
        new.load(old.save(path))
    assert new.load(path, allow=["matrices"]).value() == pytest.approx(old.value(), rel=1e-5)


@pytest.mark.skipif("jax" not in FRAMEWORKS, reason="needs Flax")
@exhaustive
def test_a_slot_of_unknown_axes_is_refused_for_a_flipped_kernel(path):
    (old := Run("torch", "left")).train(1)
    Run("jax", "left", seed=2).assert_refuses(old.save(path), "the slot 'left' of .*up.weight")


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("name", ["torch", *OTHERS])
@exhaustive(when=lambda name, optimizer: name != "torch")
def test_a_resume_in_one_framework_is_exact(optimizer, name, path):
    first = Run(name, optimizer, ema=0.8)
    first.train(2)
    second = Run(name, optimizer, seed=2).load(first.save(path))
    assert first.train(2) == second.train(2)
    np.testing.assert_equal(second.snapshot(), first.snapshot())


@pytest.mark.parametrize("name", ["torch", *OTHERS])
@exhaustive(when=lambda name: name not in ("torch", "tensorflow"))
def test_adafactor_keeps_only_its_factors(name, path):
    run = Run(name, "adafactor")
    run.train(1)
    matrices = [(WORDS, WIDTH), *[(WIDTH, WIDTH)] * 5, (6, WIDTH)]
    kernels = [(STEPS * 6, 3, 4), (6, 2, 2), (STEPS * 6, 2, 3)]
    wanted = sum(map(sum, matrices)) + sum(n * (rows + columns) for n, rows, columns in kernels)
    wanted += 6 + 6 + STEPS + 5 * WIDTH + 6  # The biases.
    held = [x for each in run.opt._store.records.values() for x in each.slots.values()]
    assert sum(np.prod(tuple(x.shape)) for x in held) == wanted
    arrays = load_file(run.save(path))
    assert sum(x.size for key, x in arrays.items() if key.startswith("slot/")) == wanted


@needs_keras
@MATRIX_RULES
@pytest.mark.parametrize("how", ["declared on save", "declared on load", "probe"])
@exhaustive(when=lambda optimizer, how: optimizer == "muon" or how == "declared on save")
def test_a_dense_layer_after_a_flatten(optimizer, how, path):
    def options(run, side):
        if how == "probe":
            return {"probe": lambda: run.kit.call(run.model, run.kit.tensor(run.x), False)}
        layout = Layout.after_flatten(4, channels_last=run.kit.channels_last)
        return {"layouts": {"fc": layout}} if how.endswith(side) else {}

    run = Run("torch", optimizer, "flatten", ema=0.8)
    losses = run.train(4)
    for name in ("tensorflow", "torch"):
        run.save(path, **options(run, "save"))
        run = Run(name, optimizer, "flatten", seed=2)
        losses += run.load(path, **options(run, "load")).train(2)
    wanted, whole = unbroken(optimizer, "flatten", ema=0.8)
    assert_same_curve([*losses, run.averaged_loss()], [*wanted, whole.averaged_loss()])


@needs_keras
@pytest.mark.parametrize("optimizer", ["muon", "schedule_free"])
@pytest.mark.parametrize("names", [("torch", "tensorflow"), ("tensorflow", "torch")], ids="-".join)
def test_the_averages_of_two_biases_add_up_as_the_biases_do(optimizer, names, path):
    old = Run(names[0], optimizer, "lstm", **({"ema": 0.8} if optimizer == "muon" else {}))
    old.train(3)
    new = Run(names[1], optimizer, "lstm", seed=2).load(old.save(path))
    assert_same_curve([new.value(), new.averaged_loss()], [old.value(), old.averaged_loss()])


@needs_keras
def test_a_slot_of_unknown_axes_is_refused_if_its_weight_is_reordered(path):
    old = Run("torch", "left", "gru")
    old.train(1)
    Run("tensorflow", "left", "gru").assert_refuses(old.save(path), "'left' .* cannot become")


@MATRIX_RULES
@pytest.mark.parametrize("name", OTHERS)
@exhaustive(when=lambda name, optimizer: name != "paddle")
def test_split_cuts_a_plain_dense_layer(optimizer, name, path):
    def grouped(run):
        params = tlx_optim.groups(run.model, {"fc.*": {"split": 3}})
        run.opt = OPTIMIZERS[optimizer](params=params, kernel="ops")
        return run

    wanted = reference_curve(optimizer, Run("torch", optimizer, "dense"), fused="fc")
    old = grouped(Run("torch", optimizer, "dense"))
    alone = grouped(Run(name, optimizer, "dense")).start_as(old, path.parent)
    assert_same_curve(alone.train(UPDATES), wanted)
    losses = old.train(4)
    new = Run(name, optimizer, "dense", seed=2).load(old.save(path))
    assert_same_curve(losses + new.train(4), wanted)


@MATRIX_RULES
@exhaustive
def test_the_attention_of_gpt2_stays_three_matrices(optimizer, path):
    from transformers.pytorch_utils import Conv1D

    def gpt2():
        run = Run("torch", optimizer, "dense")
        weight, bias = run.weights
        del run.model.fc
        run.model.c_attn = layer = Conv1D(3 * WIDTH, WIDTH)
        layer.weight.data, layer.bias.data = weight.data.T.contiguous(), bias.data
        run.weights = list(layer.parameters())
        run.opt = OPTIMIZERS[optimizer](params=run.model, kernel="ops")
        return run

    wanted = reference_curve(optimizer, gpt2(), fused="c_attn")
    old = gpt2()
    losses = old.train(4)
    old.save(path)
    for name in ["torch", *OTHERS]:
        new = Run(name, optimizer, "dense", seed=2).load(path, names={"c_attn": "fc"})
        assert_same_curve(losses + new.train(4), wanted)


@MATRIX_RULES
@pytest.mark.skipif("paddle" not in FRAMEWORKS, reason="needs Paddle")
def test_a_tied_weight_is_an_embedding(optimizer, path):
    import paddle
    import torch

    ours = torch.nn.ModuleDict(
        {"words": torch.nn.Embedding(WORDS, WIDTH), "head": torch.nn.Linear(WIDTH, WORDS, False)}
    )
    ours.head.weight = ours.words.weight
    theirs = paddle.nn.LayerDict({"words": paddle.nn.Embedding(WORDS, WIDTH)})
    old, new = (Run(name, optimizer, "dense") for name in ("torch", "paddle"))
    for run, model in ((old, ours), (new, theirs)):
        table = model["words"].weight
        run.model, run.weights = model, [table]
        run.opt = OPTIMIZERS[optimizer](params=model, kernel="ops")
        run.loss = lambda table=table: ((table @ table.T - 1) ** 2).mean()
    old.train(2)
    assert_same_curve(new.load(old.save(path)).train(3), old.train(3))
    assert "momentum" not in new.opt.state_dict()["weights"][0]["slots"]


@needs_keras
@MATRIX_RULES
@exhaustive(when=lambda optimizer: optimizer == "muon")
def test_bfloat16_weights_keep_their_float32_values_and_slots(optimizer, path):
    import torch

    def half():
        run = Run("torch", optimizer, params=None, ema=0.8)
        run.model.to(torch.bfloat16)
        run.opt = OPTIMIZERS[optimizer](params=run.model, kernel="ops", ema=0.8)
        run.value = lambda: None
        return run

    old = half()
    old.train(2)
    Run("tensorflow", optimizer, seed=2).load(old.save(path)).save(path)
    new = half().load(path)
    old.train(2), new.train(2)
    np.testing.assert_equal(new.snapshot(), old.snapshot())


@needs_keras
@MATRIX_RULES
@exhaustive(when=lambda optimizer: optimizer == "muon")
def test_a_skipped_layer_keeps_its_state(optimizer, path):
    old, new = Run("torch", optimizer, ema=0.8), Run("tensorflow", optimizer, seed=2, ema=0.8)
    old.train(2), new.train(1)

    def head():
        return [x for x in new.opt.state_dict()["weights"] if x["name"].startswith("head")]

    before = head()
    new.load(old.save(path), skip=["head"])
    np.testing.assert_equal(head(), before)
    assert {x["count"] for x in new.opt.state_dict()["weights"]} == {1, 2}
    assert np.isfinite(new.train(1))


@pytest.mark.parametrize("optimizer", ["muon", "adafactor", "left"])
@pytest.mark.parametrize("network", ["cube", "words", "attention"])
@pytest.mark.parametrize("names", list(product(["torch", *OTHERS], repeat=2)), ids="-".join)
@exhaustive(when=lambda network, names, **_: (network, names) != ("cube", ("tensorflow", "torch")))
def test_a_run_with_bare_weights_goes_on_or_says_why_not(
    optimizer, network, names, path, monkeypatch
):
    # Most such runs are refused now, but earlier releases have saved them.
    monkeypatch.setattr("tlx_optim.step.taking.refuse_unknown_weights", lambda *_: None)
    old = Run(names[0], optimizer, network, "bare")
    new = Run(names[1], optimizer, network, seed=2)
    before = new.snapshot()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        old.train(2)
        try:
            new.load(old.save(path))
        except ValueError as error:
            assert names[0] != names[1]
            np.testing.assert_equal(new.snapshot(), before)
            if 'allow=["matrices"]' in str(error):
                assert "training may differ" in new.load(path, allow=["matrices"]).report.notes[0]
        else:
            assert_same_curve(new.train(3), old.train(3))


@pytest.mark.parametrize("name", [name for name in OTHERS if name not in ("mindspore", "jax")])
def test_muon_refuses_a_layers_weights_that_come_without_the_model(name):
    with pytest.raises(ValueError, match="Muon needs to know the layer .* Pass the model"):
        Run(name, "muon", "cube" if name == "mlx" else "dense", "bare").train(1)


@pytest.mark.parametrize("network", NETWORKS)
@exhaustive(when=lambda network: network != "gru")
def test_a_tensor_counts_as_unchanged_only_if_it_is(network, path, monkeypatch):
    seen, prepare = [], optimizer_state.prepare
    monkeypatch.setattr(optimizer_state, "prepare", lambda *x: seen.append(x) or prepare(*x))
    names = ["torch", *others_for(network)]
    runs = [Run(name, "muon", network, seed=i) for i, name in enumerate(names)]
    orders = [None, True, False] if network == "flatten" else [None]
    layouts = [x if x is None else {"fc": Layout.after_flatten(4, channels_last=x)} for x in orders]
    found = set()
    for old, new, on_save, on_load in product(runs, runs, layouts, layouts):
        values = old.kit.values(old.model)
        seen.clear()
        new.load(old.save(path, layouts=on_save), ["flatten"], layouts=on_load)
        [(_, file, _, mapping, _)] = seen
        for entry in mapping.entries:
            found.add(is_unchanged := StateTransfer(file, entry).is_unchanged)
            if is_unchanged and entry.matches[0].summed is None:
                arrived = new.kit.values(new.model)[entry.target.name]
                np.testing.assert_array_equal(arrived, values[entry.matches[0].saved.entry.name])
    assert True in found


@pytest.mark.parametrize("optimizer", ["adafactor", "left"])
@pytest.mark.parametrize("name", [x for x in ("torch", "tensorflow") if x in FRAMEWORKS])
@exhaustive(when=lambda optimizer, name: optimizer == "left")
def test_a_load_holds_a_few_copies_of_one_tensor(optimizer, name, path, monkeypatch):
    """The factors of a 1x1 convolution are as large as it is, and so is a Shampoo's matrix."""
    size = 384
    layers = [(f"c{index}", Conv(size, size, (1, 1), bias=False)) for index in range(16)]
    monkeypatch.setitem(NETWORKS, "wide", (layers, None))
    old, new = Run("torch", optimizer, "wide"), Run(name, optimizer, "wide")
    old.opt.apply_gradients([(weight.detach(), weight) for weight in old.weights])
    old.save(path)
    tracemalloc.start()
    try:
        new.load(path)
        # What stays is the state itself: TensorFlow's tensors may take over the arrays.
        kept, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak - kept < 8 * (4 * size * size)


def fused(document):
    return next(x for x in document["optimizer"]["weights"] if "in_proj_weight" in x["tensor"])


DAMAGE = {
    "no view": lambda d: fused(d).pop("view"),
    "a null view": lambda d: fused(d).update(view=None),
    "an empty view": lambda d: fused(d).update(view={}),
    **{
        f"view {key}={value}": lambda d, x={key: value}: fused(d)["view"].update(x)
        for key, values in {
            "native_shape": [[4, 12], "x"],
            "axes": [[0, 0], [0], None],
            "shape": [[], [4, 5], [-4, -4]],
            "parts": [0, 1, 1.5, True],
            "is_matrix": [1],
        }.items()
        for value in values
    },
    **{
        f"{key}={value}": lambda d, x={key: value}: fused(d).update(x)
        for key, values in {
            "slot_shapes": [None, [], {"other": [1]}, {"ema": [12, 4]}, {"ema": "x"}],
            "tallies": [None, [], {}, *({"ema_update": x} for x in ("x", None, [], np.nan))],
        }.items()
        for value in values
    },
    "no tallies": lambda d: fused(d).pop("tallies"),
    **{
        f"split={value} of {where}": lambda d, x=value, where=where: (
            d["optimizer"]["groups"][0] if where == "a group" else d["optimizer"]["hyperparameters"]
        ).update(split=x)
        for value in (0, -1, 1.5, "x", None, [], 11)
        for where in ("a group", "all")
    },
    "no groups": lambda d: d["optimizer"].pop("groups"),
    "a group that is no dict": lambda d: d["optimizer"].update(groups=[3]),
    "a group that is not there": lambda d: fused(d).update(group=5),
    "ema": lambda d: d["optimizer"].update(ema="x"),
}


@MATRIX_RULES
@pytest.mark.parametrize("name", [x for x in ("torch", "tensorflow") if x in FRAMEWORKS])
@exhaustive(when=lambda optimizer, name: (optimizer, name) != ("adafactor", "tensorflow"))
def test_damaged_metadata_changes_nothing(optimizer, name, path, subtests):
    old, new = (Run(x, optimizer, "attention", ema=0.8) for x in ("torch", name))
    old.train(2), new.train(1)
    text, arrays = json.dumps(document_of(old.save(path))), load_file(path)
    for what, damage in DAMAGE.items():
        with subtests.test(what):
            damage(document := json.loads(text))
            rewrite(path, document, arrays)
            new.assert_refuses(path, "cannot")
            assert main(["inspect", str(path)]) in (0, 2)
            assert main(["diff", str(path), str(path)]) in (0, 2)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@exhaustive(when=lambda optimizer: optimizer != "adafactor")
def test_inspect_and_diff(optimizer, path, capsys):
    old = Run("torch", optimizer, ema=0.8)
    old.train(2)
    assert main(["inspect", str(old.save(path))]) == 0
    shown = capsys.readouterr().out
    assert "ema: 0.8" in shown and (optimizer != "adafactor" or "row_mean_square" in shown)
    other = path.with_name("other.safetensors")
    for name in ["torch", *others_for("mixed", optimizer)]:
        Run(name, optimizer, seed=2).load(path).save(other)
        for pair in ((path, other), (other, path)):
            assert main(["diff", *map(str, pair)]) == 0, capsys.readouterr().out
    if optimizer in ("adafactor", "left"):
        document, arrays = document_of(path), load_file(path)
        slot = next(iter(fused(document)["slot_shapes"]))
        arrays[f"slot/{slot}/{fused(document)['tensor']}"][2] += 1
        rewrite(path, document, arrays)
        capsys.readouterr()
        assert main(["diff", str(path), str(other)]) == 1
        assert f"[{slot}]" in capsys.readouterr().out


@needs_keras
@MATRIX_RULES
@pytest.mark.parametrize("before", [0, 2])
@exhaustive(when=lambda optimizer, before: optimizer != "adafactor" or before)
def test_keras_fit_resumes_from_its_own_file(optimizer, before, tmp_path):
    import keras
    from keras import layers

    def build():
        keras.utils.set_random_seed(0)
        stack = [layers.Embedding(WORDS, WIDTH), layers.Conv1D(6, 2), layers.Dense(3)]
        return keras.Sequential([keras.Input([STEPS], dtype="int32"), *stack])

    def fit(model, epochs):
        return model.fit(TOKENS, y, epochs=epochs, shuffle=False, verbose=0).history["loss"]

    y = np.random.default_rng(0).normal(size=(len(TOKENS), STEPS - 1, 3)).astype("float32")
    model, by_hand = build(), build()
    model.compile(tlx_optim.to_native(OPTIMIZERS[optimizer](params=model, ema=0.8)), "mse")
    if not before:
        with pytest.raises(ValueError, match=r"call build\(model.trainable_variables\)"):
            model.save(tmp_path / "model.keras")
        model.optimizer.build(model.trainable_variables)
    losses = fit(model, before) if before else []
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    losses += fit(loaded, 5 - before)
    opt, wanted = OPTIMIZERS[optimizer](params=by_hand, ema=0.8), []

    def loss():
        return keras.ops.mean((by_hand(TOKENS) - y) ** 2)

    for _ in range(5):
        wanted.append(float(loss()))
        opt.step(loss)
    with opt.averaged(), loaded.optimizer.wrapped.averaged():
        wanted.append(float(loss()))
        losses.append(float(keras.ops.mean((loaded(TOKENS) - y) ** 2)))
    assert_same_curve(losses, wanted)
