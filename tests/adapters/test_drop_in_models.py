"""What `tlx_optim.torch` and `to_native` add to torch.optim: models, averages, mixed groups."""

import copy

import pytest
import torch
from torch import nn

import tlx_optim
import tlx_optim.torch as optim
from tests.helpers.trainer_kit import through_a_file
from tlx_optim.common import versions


def new_model():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Embedding(5, 4), nn.TransformerEncoderLayer(4, 2, 8, 0), nn.Linear(4, 3)
    )


def train(model, optimizer, steps):
    for step in steps:
        loss = model(torch.tensor([[step % 5, 1], [2, step % 3]])).sin().sum()
        model.zero_grad()
        loss.backward()
        if isinstance(optimizer, torch.optim.Optimizer):
            optimizer.step()
        else:
            optimizer.apply_gradients((x.grad, x) for x in model.parameters())
    return model


def assert_same(a, b):
    torch.testing.assert_close(a.state_dict(), b.state_dict(), rtol=0, atol=0)


def mixed(model, name, **settings):
    return tlx_optim.groups(model, {"2.*": {"optimizer": name, **settings}})


#: Each as the class of tlx_optim.torch, and as ours.
PAIRS = {
    "Muon": (
        lambda m: optim.Muon(m, 0.1, adamw_eps=1e-3, betas=(0.8, 0.9), ema=0.9, ns_dtype=None),
        lambda m: tlx_optim.Muon(
            0.1, 0.95, 0.1, scale="original", eps=1e-3, beta_1=0.8, beta_2=0.9, ema=0.9, params=m
        ),
    ),
    "Adafactor": (
        lambda m: optim.Adafactor(m, ema=0.9),
        lambda m: tlx_optim.Adafactor(params=m, ema=0.9),
    ),
    "Lion": (lambda m: optim.Lion(m.parameters()), lambda m: tlx_optim.Lion(params=m)),
    "ScheduleFreeAdamW": (
        lambda m: optim.ScheduleFreeAdamW(m.parameters(), warmup_steps=4),
        lambda m: tlx_optim.ScheduleFreeAdamW(params=m, warmup_steps=4),
    ),
    "uncorrected": (
        lambda m: optim.AdamW(m.parameters(), bias_correction=False),
        lambda m: tlx_optim.AdamW(weight_decay=0.01, bias_correction=False, params=m),
    ),
    "SGD with an average": (
        lambda m: optim.SGD(m.parameters(), 0.1, ema=0.9),
        lambda m: tlx_optim.SGD(0.1, ema=0.9, params=m),
    ),
    "Muon and AdamW": (
        lambda m: optim.Muon(mixed(m, "AdamW", betas=(0.8, 0.9)), adjust_lr_fn="match_rms_adamw"),
        lambda m: tlx_optim.Muon(
            weight_decay=0.1, ns_dtype="auto", params=mixed(m, "AdamW", beta_1=0.8, beta_2=0.9)
        ),
    ),
    "SGD and NAdam": (
        lambda m: optim.SGD(mixed(m, "NAdam"), momentum=0.9),
        lambda m: tlx_optim.SGD(momentum=0.9, params=mixed(m, "Nadam")),
    ),
    "RMSprop and Adafactor": (
        lambda m: optim.RMSprop(mixed(m, "Adafactor", beta2_decay=-0.5), 0.001),
        lambda m: tlx_optim.RMSprop(params=mixed(m, "Adafactor", beta_2_decay=-0.5)),
    ),
}


@pytest.mark.parametrize("adapter", ["drop-in", "to_native"])
@pytest.mark.parametrize("by", ["state_dict", "save", "deepcopy"])
@pytest.mark.parametrize("case", PAIRS)
def test_a_resumed_run_equals_our_own_loop(case, by, adapter, tmp_path):
    drop_in, ours = PAIRS[case]
    build = drop_in if adapter == "drop-in" else lambda model: tlx_optim.to_native(ours(model))
    wanted, first, second = new_model(), new_model(), new_model()
    train(wanted, reference := ours(wanted), range(6))
    train(first, optimizer := build(first), range(3))
    resumed = build(second)
    if by == "state_dict":
        second.load_state_dict(first.state_dict())
        resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    elif by == "save":
        tlx_optim.save(tmp_path / "run.safetensors", optimizer, first)
        tlx_optim.load(tmp_path / "run.safetensors", resumed, second)
    else:
        second, resumed = copy.deepcopy((first, optimizer))
    assert_same(train(second, resumed, range(3, 6)), wanted)
    if reference.ema or case == "ScheduleFreeAdamW":
        with reference.averaged(), resumed.averaged():
            assert_same(second, wanted)


def test_muon_knows_an_embedding_only_from_the_model():
    for params, use_muon, keys in [
        (lambda m: m, None, "exp_avg"),
        (nn.Module.parameters, True, "momentum_buffer"),
    ]:
        model = new_model()
        train(model, optimizer := optim.Muon(params(model), use_muon=use_muon, stats=True), [0])
        assert keys in optimizer.state[model[0].weight]
        assert list(optimizer.state[model[2].weight]) == ["momentum_buffer"]
        assert list(optimizer.state[model[2].bias]) == ["step", "exp_avg", "exp_avg_sq"]
        assert len(optimizer.stats()) == len([*model.parameters()])


def test_a_scheduler_drives_every_algorithm():
    model = new_model()
    optimizer = optim.Muon(mixed(model, "AdamW", lr=0.5), 0.1)
    scheduler = optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    train(model, optimizer, [0])
    scheduler.step()
    assert [group["lr"] for group in optimizer.wrapped.param_groups] == [0.05, 0.25]
    assert optimizer.param_groups[1]["eps"] == 1e-8 and "momentum" not in optimizer.param_groups[1]
    optimizer.param_groups[1]["optimizer"] = "Lion"
    with pytest.raises(ValueError, match="optimizer is fixed"):
        optimizer.step()


def test_an_average_is_not_dropped_or_made_up_in_silence():
    model = new_model()
    train(model, averaging := optim.Adam(model.parameters(), ema=0.5), range(2))
    train(model, plain := optim.Adam(model.parameters()), range(2))
    state = plain.state_dict()
    plain.load_state_dict(averaging.state_dict())
    assert plain.wrapped.ema == 0.5
    averaging.load_state_dict(state)
    before = copy.deepcopy(model)
    with averaging.averaged():
        assert_same(model, before)
        with pytest.raises(RuntimeError, match="a step inside"):
            averaging.step()


CLASSES = [
    "SGD",
    "Adagrad",
    "Adadelta",
    "RMSprop",
    "Adam",
    "AdamW",
    "Adamax",
    "NAdam",
    "RAdam",
    "Adafactor",
    "Muon",
    "Lion",
]


@pytest.mark.parametrize("shared", CLASSES)
def test_any_two_algorithms_resume_as_they_were(shared):
    versions.require("a group of (name, weight) pairs", "torch", "2.6")

    def build(other):
        model = nn.Sequential(*new_model()[::2])
        own = {"optimizer": other, "weight_decay": 0.3} | (
            {"momentum": 0.5} if other == "SGD" else {}
        )
        groups = [{"params": model[0].named_parameters("table"), **own}, {"params": model[1]}]
        return model, getattr(optim, shared)(groups, lr=0.05, kernel="ops")

    for other in CLASSES:
        (wanted, first), (model, second) = build(other), build(other)
        train(wanted, first, range(2))
        model.load_state_dict(wanted.state_dict())
        second.load_state_dict(through_a_file(first.state_dict()))
        assert second.param_groups[0]["optimizer"] == other
        assert_same(train(model, second, range(2, 4)), train(wanted, first, range(2, 4)))


@pytest.mark.parametrize("name", ["Muon", "SGD", "AdamW"])
def test_going_back_to_an_earlier_state_brings_its_average_back(name):
    model = nn.Linear(2, 2, bias=False)
    optimizer = getattr(optim, name)(model.parameters(), lr=0.1, ema=0.9, stats=True)
    model.weight.grad = torch.eye(2)
    for step in range(20):
        optimizer.step()
        if step == 4:
            saved = through_a_file((model.state_dict(), optimizer.state_dict()))
            with optimizer.averaged():
                wanted = copy.deepcopy(model)
    model.load_state_dict(saved[0])
    optimizer.load_state_dict(saved[1])
    with optimizer.averaged():
        assert_same(model, wanted)
    assert (optimizer.wrapped.iterations, optimizer.stats()) == (5, {})


@pytest.mark.parametrize("name", ["Muon", "Adafactor"])
def test_a_state_goes_on_as_it_saw_the_weights(name):
    def build(with_model):
        model = new_model()
        [everything] = tlx_optim.groups(model, {})
        matrices = {key: x for key, x in everything["params"].items() if x.ndim == 2}
        return model, getattr(optim, name)(
            [{"params": matrices if with_model else [*matrices.values()]}]
        )

    # The state of bare weights is torch's, and only Adafactor's slots show that none was cut.
    for with_model in (True, False) if name == "Adafactor" else (True,):
        (wanted, first), (model, second) = build(with_model), build(not with_model)
        train(wanted, first, [0])
        model.load_state_dict(wanted.state_dict())
        second.load_state_dict(through_a_file(first.state_dict()))
        assert_same(train(model, second, [1, 2]), train(wanted, first, [1, 2]))


def test_no_setting_in_a_group_of_ours_is_ignored():
    model = new_model()
    optimizer = optim.Muon(mixed(model, "AdamW", lr_scale=0.25), 0.1)
    assert [group["lr"] for group in optimizer.param_groups] == [0.1, 0.025]
    for key in ("scale", "beta_1", "ema", "weight_decy"):
        with pytest.raises(ValueError, match=f"a group of tlx_optim.torch.Muon has no '{key}'"):
            optim.Muon(tlx_optim.groups(model, {"2.*": {key: 0.5}}))


def test_a_scheduler_cycles_muons_momentum_and_not_the_betas():
    optimizer = optim.Muon(new_model(), betas=(0.8, 0.9))
    optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 10, max_momentum=0.99)
    assert [optimizer.param_groups[0][key] for key in ("momentum", "betas")] == [0.99, (0.8, 0.9)]


def test_a_model_with_no_weights_beside_an_unnamed_group():
    weight = torch.ones(1, requires_grad=True)
    optimizer = optim.SGD([{"params": nn.ReLU()}, {"params": [weight]}], lr=0.5)
    weight.grad = torch.ones(1)
    optimizer.step()
    assert weight.item() == 0.5


@pytest.mark.parametrize(
    ("name", "setting"),
    [("Muon", {"scale": "spectral"}), ("Adam", {"decoupled_weight_decay": True})],
)
def test_a_state_dict_warns_if_this_torch_would_ignore_a_setting(name, setting, tmp_path, recwarn):
    model = nn.Linear(16, 2, bias=False)
    nn.init.ones_(model.weight)
    saved = getattr(tlx_optim, name)(0.1, weight_decay=1.0, params=model, **setting)
    tlx_optim.save(tmp_path / "run", saved, model)
    tlx_optim.load(tmp_path / "run", ours := getattr(optim, name)(model), model)
    assert not recwarn
    assert name != "Muon" or ours.param_groups[0]["adjust_lr_fn"] == "spectral_unclamped"

    alike = copy.deepcopy(model)
    theirs = getattr(torch.optim, name)(alike.parameters())
    theirs.load_state_dict(ours.state_dict())
    is_warned = any("would ignore" in str(each.message) for each in recwarn)
    for weight, optimizer in ((model.weight, ours), (alike.weight, theirs)):
        weight.grad = torch.eye(2, 16)
        optimizer.step()
    assert is_warned != torch.allclose(model.weight, alike.weight, atol=0.01)
