"""Layers whose weights alone do not say what they compute: the port agrees, or is refused."""

import importlib
import signal
import sys
from dataclasses import dataclass

import numpy as np
import pytest
import schedulefree
import torch
from torch import nn
from torch.nn.utils import parametrizations

import tlx_optim
from tests.helpers.checkpoint_kit import chain, refused
from tests.helpers.files_kit import randomised
from tlx_optim.cli import main

pytestmark = pytest.mark.filterwarnings("error::UserWarning:tests.port.test_layer_functions")
X = np.random.default_rng(0).normal(size=(2, 4, 4)).astype("float32")
WORDS = np.arange(4)


@pytest.fixture
def nnx():
    return importlib.import_module("flax.nnx")


def output(model, x=X):
    if isinstance(model, nn.Module):
        return model(torch.tensor(x)).detach().numpy()
    if type(model).__module__.startswith("paddle"):
        return model(sys.modules["paddle"].to_tensor(x)).numpy()
    return np.asarray(model(x))


def assert_agree(a, b, x=X):
    np.testing.assert_allclose(output(a, x), output(b, x), atol=1e-5, rtol=1e-5)


def test_an_unknown_layer_does_not_go_unchecked_into_a_known_one(port, tmp_path, nnx):
    from transformers.models.gemma.modeling_gemma import GemmaRMSNorm

    gemma, plain = GemmaRMSNorm(4), nnx.RMSNorm(4, rngs=nnx.Rngs(0))
    nn.init.constant_(gemma.weight, 0.25)
    for pair in [(gemma, plain), (plain, gemma), (gemma, nn.RMSNorm(4))]:
        advice = refused("GemmaRMSNorm.*only one of the two layers is of a known", port, *pair)
        assert advice == {"allow": ["layer_type"]}
    assert plain.scale[...].tolist() == [1] * 4
    port(gemma, counterpart := GemmaRMSNorm(4))
    assert_agree(counterpart, gemma)
    tlx_optim.save(tmp_path / "f", None, gemma, probe=lambda: gemma(torch.tensor(X)))
    assert "plus 1" in str(tlx_optim.load(tmp_path / "f", None, plain, probe=lambda: plain(X)))
    assert_agree(plain, gemma)


def test_another_tool_s_file_does_not_say_which_rms_norm_it_has(tmp_path, nnx):
    source, target = randomised(nn.RMSNorm(4, 1e-6), 1), nnx.RMSNorm(4, rngs=nnx.Rngs(0))
    torch.save(source.state_dict(), path := tmp_path / "a.pt")
    tlx_optim.load(path, None, target, **refused("Gemma's", tlx_optim.load, path, None, target))
    assert_agree(target, source)
    tlx_optim.load(path, None, source)


def test_a_padding_row_that_is_not_zero_does_not_cross_to_or_from_paddle(port, tmp_path, paddle):
    source, target = nn.Embedding(4, 3, padding_idx=1), paddle.nn.Embedding(4, 3, padding_idx=1)
    port(source, target)
    assert_agree(target, source, WORDS)
    source.weight.data[1] = 1
    torch.save(source.state_dict(), tmp_path / "a.pt")
    refused("row 1 of 'weight' is not 0", port, source, target)
    refused("row 1 of 'weight' is not 0", tlx_optim.load, tmp_path / "a.pt", None, target)
    port(source, unpadded := paddle.nn.Embedding(4, 3))
    assert_agree(unpadded, source, WORDS)

    port(source, target, allow=["padding_idx"])
    refused("row 1", port, target, source)
    refused("row 1", port, target, unpadded)
    refused("row 1", tlx_optim.export, tmp_path / "b.pt", target)
    port(target, target)
    paddle.save(target.state_dict(), str(tmp_path / "a.pdparams"))
    tlx_optim.load(tmp_path / "a.pdparams", None, target)


def test_arguments_that_only_flax_has_are_compared(port, nnx):
    rngs, conv = nnx.Rngs(0), nn.Conv1d(4, 4, 2)
    for word, source, target in [
        ("axes", nn.LayerNorm(4, 1e-6), nnx.LayerNorm(4, reduction_axes=(1, 2), rngs=rngs)),
        ("mask", conv, nnx.Conv(4, 4, 2, padding=0, mask=np.ones((2, 4, 4)), rngs=rngs)),
        ("input_dilation", conv, nnx.Conv(4, 4, 2, padding=0, input_dilation=2, rngs=rngs)),
    ]:
        for pair in [(source, target), (target, source)]:
            assert refused(f"{word} is", port, *pair) == {"allow": [word]}
        port(target, target)


def adapted(keras, seed, lora=True, **options):
    layers = keras.layers
    stack = [layers.Embedding(4, 4, name="words"), layers.Conv1D(3, 1, name="conv")]
    model = keras.Sequential([keras.Input((4,)), *stack, layers.Dense(2, name="fc")])
    for layer in model.layers if lora else ():
        layer.enable_lora(2, **options)
    return randomised(model, seed)


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.conv, self.fc = nn.Embedding(4, 4), nn.Conv1d(4, 3, 1), nn.Linear(3, 2)

    def forward(self, x):
        return self.fc(self.conv(self.words(x).mT).mT)


@pytest.mark.parametrize("way", ["export", "load", "probe", "convert"])
def test_keras_s_lora_is_merged_for_a_model_without_it(way, keras, tmp_path):
    source, target, x = adapted(keras, 1, lora_alpha=6), Plain(), WORDS[None]
    ours, theirs = tmp_path / "f", tmp_path / "f.pt"
    tlx_optim.save(ours, None, source, probe=lambda: source(x))
    if way in ("load", "probe"):
        probe = (lambda: target(torch.tensor(x))) if way == "probe" else None
        assert "adapters were merged" in str(tlx_optim.load(ours, None, target, probe=probe))
    else:
        if way == "export":
            tlx_optim.export(theirs, source)
        else:
            assert main(["convert", str(ours), str(theirs)]) == 0
        target.load_state_dict(torch.load(theirs))
    assert_agree(target, source, x)


def test_keras_s_lora_resumes_and_is_never_dropped(keras, tmp_path):
    source, x, path = adapted(keras, 1), WORDS[None], tmp_path / "f"
    tlx_optim.save(path, tlx_optim.Adam(params=source), source)
    source.save_weights(own := tmp_path / "f.weights.h5")
    for file in (path, own):
        tlx_optim.load(file, None, counterpart := adapted(keras, 2))
        assert_agree(counterpart, source, x)
    refused("lora_scale is 1.0", tlx_optim.load, path, None, adapted(keras, 2, lora_alpha=4))
    refused("LoRA adapters", tlx_optim.load, path, tlx_optim.Adam(), adapted(keras, 2, False))


NORMED = {
    "dense": (lambda: nn.Linear(4, 3), "Linear", (4, 3)),
    "square": (lambda: nn.Linear(4, 4), "Linear", (4, 4)),
    "conv": (lambda: nn.Conv1d(4, 4, 2), "Conv1D", (4, 4, 2)),
    "transposed": (lambda: nn.ConvTranspose1d(4, 3, 2), "Conv1DTranspose", (4, 3, 2)),
}


def normed_in_paddle(paddle, case, dim):
    _, name, sizes = NORMED[case]
    layer = paddle.nn.utils.weight_norm(getattr(paddle.nn, name)(*sizes), dim=dim)
    return paddle.nn.Sequential(layer)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("normed", [nn.utils.weight_norm, parametrizations.weight_norm])
@pytest.mark.parametrize("case", NORMED)
def test_a_file_with_weight_norm_loads_along_any_axis(case, normed, paddle, tmp_path):
    for ours, theirs in [(0, 0), (0, 1), (None, 0), (1, None)]:
        source = randomised(nn.Sequential(normed(NORMED[case][0](), dim=ours)), 1)
        torch.save(source.state_dict(), tmp_path / "a.pt")
        tlx_optim.load(tmp_path / "a.pt", None, target := normed_in_paddle(paddle, case, theirs))
        assert_agree(target, source)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("normed", [nn.utils.weight_norm, parametrizations.weight_norm])
@pytest.mark.parametrize(("case", "dim"), [("square", 1), ("conv", 0)])
def test_a_run_with_weight_norm_goes_on_in_paddle(case, dim, normed, paddle, tmp_path):
    source, back = (randomised(nn.Sequential(normed(NORMED[case][0]())), seed) for seed in (1, 2))
    target, path = normed_in_paddle(paddle, case, dim), tmp_path / "f"
    old, new = (tlx_optim.Adam(0.1, params=model) for model in (source, target))
    old.step(source(torch.tensor(X)).square().mean())
    tlx_optim.save(path, old, source)
    other = normed_in_paddle(paddle, case, 1 - dim)
    refused("optimizer=None", tlx_optim.load, path, tlx_optim.Adam(params=other), other)
    tlx_optim.load(path, new, target)
    old.step(source(torch.tensor(X)).square().mean())
    new.step(target(paddle.to_tensor(X)).square().mean())
    assert_agree(target, source)
    tlx_optim.export(tmp_path / "a.pt", target, allow=["layout"] if case == "square" else None)
    back.load_state_dict(torch.load(tmp_path / "a.pt"))
    assert_agree(back, source)


def test_a_file_with_spectral_norm_finds_its_bias(paddle, tmp_path):
    source = nn.Sequential(nn.utils.spectral_norm(nn.Conv1d(4, 3, 2))).eval()
    target = paddle.nn.Sequential(paddle.nn.utils.spectral_norm(paddle.nn.Conv1D(4, 3, 2)))
    torch.save(source.state_dict(), tmp_path / "a.pt")
    tlx_optim.load(tmp_path / "a.pt", None, target)
    target.eval()
    assert_agree(target, source)


def test_a_model_without_values_is_told_how_to_get_them(port, tmp_path, paddle):
    source, target = nn.Linear(4, 3), nn.Linear(4, 3, device="meta")
    refused("to_empty", tlx_optim.export, tmp_path / "a.pt", target)
    port(source, target.to_empty(device="cpu"))
    assert_agree(target, source)
    with paddle.LazyGuard():
        lazy = paddle.nn.Linear(4, 3)
    refused(r"initialize\(\)", port, source, lazy)
    for weight in lazy.parameters():
        weight.initialize()
    port(source, lazy)
    assert_agree(lazy, source)


def test_a_mindspore_cell_without_values_is_told_how_to_get_them(port):
    import mindspore
    from mindspore.nn.utils import no_init_parameters

    with no_init_parameters():
        source, target = nn.Linear(4, 3), mindspore.nn.Dense(4, 3)
    refused("init_parameters_data", port, source, target)
    target.init_parameters_data()
    port(source, target)
    np.testing.assert_allclose(target(mindspore.Tensor(X)).asnumpy(), output(source), atol=1e-5)


def network(seed):
    return randomised(chain(fc=nn.Linear(4, 3), head=nn.Linear(3, 2)), seed)


@pytest.mark.parametrize("ema", [None, 0.5])
def test_the_model_of_a_schedule_free_run_is_its_average(ema, paddle, tmp_path):
    model, expected, path, x = network(1), network(1), tmp_path / "f", torch.tensor(X)
    groups = tlx_optim.groups(model, {"head.*": {"beta_1": 0.5}})
    ours = tlx_optim.ScheduleFreeAdamW(0.1, params=groups, ema=ema)
    own = {"params": expected.head.parameters(), "betas": (0.5, 0.999)}
    theirs = schedulefree.AdamWScheduleFree([{"params": expected.fc.parameters()}, own], 0.1)
    theirs.train()
    for _ in range(4):
        ours.step(model(x).square().mean())
        theirs.zero_grad()
        expected(x).square().mean().backward()
        theirs.step()
    theirs.eval()
    tlx_optim.save(path, ours, model, probe=lambda: model(x))

    counterpart = paddle.nn.Sequential(
        ("fc", paddle.nn.Linear(4, 3)), ("head", paddle.nn.Linear(3, 2))
    )
    assert "averaged weights" in str(tlx_optim.load(path, None, counterpart))
    tlx_optim.load(path, None, probed := network(2), probe=lambda: probed(x))
    assert main(["convert", str(path), str(tmp_path / "a.pt")]) == 0
    (converted := network(2)).load_state_dict(torch.load(tmp_path / "a.pt"))
    for each in (counterpart, probed, converted):
        assert_agree(each, expected)
    tlx_optim.load(path, tlx_optim.ScheduleFreeAdamW(), resumed := network(2))
    np.testing.assert_array_equal(output(resumed), output(model))
    assert np.abs(output(model) - output(expected)).max() > 1e-2


@pytest.mark.parametrize("options", [{}, {"slot_dtype": "bfloat16"}])
def test_the_average_of_half_precision_weights_is_the_one_that_the_run_shows(options, tmp_path):
    model, counterpart = network(1).bfloat16(), network(2).bfloat16()
    schedule = tlx_optim.lr.StepDecay(0.01, step_size=2)
    opt = tlx_optim.ScheduleFreeAdamW(schedule, params=model, **options)
    for _ in range(4):
        opt.step(model(torch.tensor(X).bfloat16()).square().mean())
    tlx_optim.save(tmp_path / "f", opt, model)
    tlx_optim.load(tmp_path / "f", None, counterpart)
    with opt.averaged():
        torch.testing.assert_close(counterpart.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_ema_alone_leaves_the_model_as_it_trained(tmp_path):
    model = network(1)
    (opt := tlx_optim.Adam(0.1, params=model, ema=0.9)).step(model(torch.tensor(X)).sum())
    tlx_optim.save(tmp_path / "f", opt, model)
    tlx_optim.load(tmp_path / "f", None, counterpart := network(2))
    np.testing.assert_array_equal(output(counterpart), output(model))


def test_the_average_of_a_user_s_rule_needs_its_class(tmp_path):
    @dataclass(frozen=True)
    class SummedSGDRule(tlx_optim.Rule):
        def slots(self):
            return {"total": 0.0}

        def scalars(self, t, lr):
            return {"steps": t - 1}

        def update(self, ops, k, w, g, total):
            return w - k.lr * g, total + w - k.lr * g

        def averaged_weight(self, ops, k, w, total):
            return total / k.steps

    model, path = {"w": np.zeros(1)}, tmp_path / "f"
    opt = tlx_optim.Optimizer(SummedSGDRule(), lr=1.0, params=model)
    for _ in range(3):
        opt.apply_gradients([(np.ones(1), model["w"])])
    tlx_optim.save(path, opt, model)
    tlx_optim.load(
        path, None, model, **refused("training point", tlx_optim.load, path, None, model)
    )
    assert model["w"] == -3

    class SummedSGD(tlx_optim.Optimizer):
        def __init__(self, lr=1.0, **options):
            super().__init__(SummedSGDRule(), lr, **options)

    try:
        tlx_optim.load(path, None, model)
    finally:
        del tlx_optim.state.algorithms.CLASSES["summedsgd"]
    assert model["w"] == -2


@pytest.mark.parametrize("call", ["save", "load"])
def test_ctrl_c_at_any_line_after_a_probe_s_pass_leaves_the_model_as_it_was(call, tmp_path):
    source, model = (randomised(nn.BatchNorm1d(4), seed) for seed in (1, 2))
    path, x = tmp_path / "f", torch.tensor(X)
    tlx_optim.save(path, None, source, probe=lambda: source(x).sum())
    before = {name: value.clone() for name, value in model.state_dict().items()}
    watched = ("recording.py", "search.py", "trial.py")

    def is_interrupted(line):
        lines, passes = iter(range(line, -1, -1)), []

        def trace(frame, event, _):
            if not frame.f_code.co_filename.endswith(watched):
                return None
            if passes and event == "line" and next(lines, None) == 0:
                signal.raise_signal(signal.SIGINT)
            return trace

        def probe():
            passes.append(model(x).sum())
            return passes[-1]

        earlier = sys.gettrace()
        sys.settrace(trace)
        try:
            if call == "save":
                tlx_optim.save(path, None, model, probe=probe)
            else:
                tlx_optim.compare(path, model, probe)
        except KeyboardInterrupt:
            return True
        finally:
            sys.settrace(earlier)
        return False

    line = 0
    while is_interrupted(line):
        torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
        assert not model._forward_hooks
        line += 1 if call == "save" else 3
    assert line > 50


def test_a_probe_with_a_constant_batch_proves_no_flatten(keras, tmp_path):
    source, x = nn.Sequential(nn.Flatten(), nn.Linear(192, 2)), np.ones((1, 3, 8, 8), "float32")
    layers = keras.layers
    target = keras.Sequential([keras.Input((8, 8, 3)), layers.Flatten(), layers.Dense(2)])
    with pytest.warns(UserWarning, match="same value everywhere"):
        tlx_optim.save(tmp_path / "f", None, source, probe=lambda: source(torch.tensor(x)))
    probe = lambda: target(np.moveaxis(x, 1, -1))  # noqa: E731
    refused("colour image", tlx_optim.load, tmp_path / "f", None, target, probe=probe)


def test_an_eps_that_one_batch_does_not_show_is_refused(tmp_path):
    source, target, x = nn.LayerNorm(4), nn.LayerNorm(4, 1e-6), torch.tensor(100 * X)
    tlx_optim.save(path := tmp_path / "f", None, source, probe=lambda: source(x))
    advice = refused("eps is", tlx_optim.load, path, None, target, probe=lambda: target(x))
    comparison = tlx_optim.compare(path, target, lambda: target(x))
    assert comparison.agrees and 'allow=["eps"]' in str(comparison)
    assert "refuse" not in str(tlx_optim.compare(path, target, lambda: target(x), **advice))
    assert tlx_optim.load(path, None, target, probe=lambda: target(x), **advice).comparison.agrees
