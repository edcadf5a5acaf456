"""Our keywords, names and modes in torch's form: in `defaults`, in groups and in state dicts."""

import copy
import os

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint import state_dict as dcp_state

import tlx_optim
import tlx_optim.torch as optim
from tests.helpers.trainer_kit import through_a_file
from tlx_optim import ClipByGlobalNorm

CLASSES = [name for name in optim.__all__ if name[0].isupper() and name != "Optimizer"]
each_form = pytest.mark.parametrize("form", ["drop-in", "to_native"])


def zeros(*shape, dtype=torch.float32):
    return nn.Parameter(torch.zeros(shape or (1,), dtype=dtype))


def build(form, name, params, **options):
    if form == "drop-in":
        return getattr(optim, name)(params, **options)
    return tlx_optim.to_native(tlx_optim.create(name, params=params, **options))


def weights_of(optimizer):
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def step(optimizer, grad=1.0, times=1):
    for _ in range(times):
        for weight in weights_of(optimizer):
            weight.grad = torch.full_like(weight, grad)
        optimizer.step()
    return optimizer


def values(optimizer):
    return [weight.detach().clone() for weight in weights_of(optimizer)]


def averages(optimizer):
    with optimizer.averaged():
        return values(optimizer)


def assert_equal(got, wanted):
    torch.testing.assert_close(got, wanted, rtol=0, atol=0)


# Keywords


@pytest.mark.parametrize("name", CLASSES)
def test_defaults_build_the_same_optimizer(name):
    options = {"lr": 0.5, "grad_clip": ClipByGlobalNorm(1), "ema": 0.9, "on_nonfinite": "skip"}
    options |= {"slot_dtype": "bfloat16", "residual": False, "stats": True, "kernel": "ops"}
    options |= {
        "Muon": {"betas": (0.5, 0.6), "adamw_eps": 0.1, "split": 2},
        "AdamW": {"bias_correction": False, "convention": "keras"},
    }.get(name, {})
    first = getattr(optim, name)([zeros(2, 2)], **options)
    first.load_state_dict(first.state_dict())  # torch then adds to `defaults`.
    second = type(first)([zeros(2, 2)], **first.defaults)
    config = second.wrapped.get_config()
    assert config == first.wrapped.get_config()
    assert (config["ema"], config["grad_clip"]["clip_norm"], config["residual"]) == (0.9, 1, False)


@each_form
def test_an_edit_of_ema_or_the_clip_in_every_group_counts(form):
    def edit(**options):
        for group in optimizer.param_groups:
            group.update(options)

    optimizer = build(form, "SGD", [{"params": [zeros()]}, {"params": [zeros()]}], lr=1, ema=0.9)
    edit(ema=0.5)
    assert averages(step(optimizer, 2))[0] == -1
    edit(ema=None)
    step(optimizer, 2)
    assert "ema" not in optimizer.state[weights_of(optimizer)[0]]
    edit(ema=0.75)
    assert averages(step(optimizer, 4))[0] == -5
    edit(grad_clip=tlx_optim.ClipGradByValue())
    assert values(step(optimizer, 1000))[0] == -9
    optimizer.wrapped.grad_clip = None
    assert values(step(optimizer, 1000))[0] == -1009
    assert optimizer.param_groups[1]["grad_clip"] is None


@each_form
@pytest.mark.parametrize(
    "option",
    [{"ema": 0.9}, {"grad_clip": ClipByGlobalNorm(1)}, {"kernel": "ops"}, {"slot_dtype": "int8"}],
    ids=lambda option: next(iter(option)),
)
def test_an_option_for_one_group_is_refused(form, option):
    message = f"{next(iter(option))} cannot be set .* Pass it to the optimizer"
    with pytest.raises(ValueError, match=message):
        optim.SGD([{"params": [zeros()]}, {"params": [zeros()], **option}])
    optimizer = build(form, "SGD", [{"params": [zeros()]}, {"params": [zeros()]}])
    with pytest.raises(ValueError, match=message):
        optimizer.add_param_group({"params": [zeros()], **option})
    optimizer.param_groups[1].update(option)
    with pytest.raises(ValueError, match=message):
        step(optimizer)
    assert values(optimizer) == [0, 0]


def test_a_clip_in_the_only_group_counts():
    optimizer = optim.SGD([{"params": [zeros()], "grad_clip": ClipByGlobalNorm(1)}], lr=1)
    assert values(step(optimizer, 1000))[0] == pytest.approx(-1)


@pytest.mark.parametrize("others", [[], [1.0]])
def test_an_lr_scale_that_nobody_applies_is_refused(others):
    optimizer = optim.SGD([{"params": [zeros()], "lr_scale": x} for x in [0.1, *others]], lr=1)
    for rate in (0, 1):  # A warm-up by hand. At its start there is nothing to tell by.
        for group in optimizer.param_groups:
            group["lr"] = rate
        if not rate:
            step(optimizer)
    with pytest.raises(ValueError, match="lr_scale=0.1, but nothing has applied"):
        step(optimizer)
    assert not any(values(optimizer))


def test_a_group_without_names_joins_a_model_and_the_other_way_round():
    model, extra = nn.Linear(2, 2), zeros(2, 2)
    optimizer = optim.Muon(model, lr=1)
    optimizer.add_param_group({"params": [extra]})
    optimizer.add_param_group({"params": nn.Embedding(2, 2)})
    (other := optim.Muon([zeros(2, 2)], lr=1)).add_param_group({"params": nn.Embedding(2, 2)})
    optimizer.load_state_dict(step(optimizer).state_dict())
    assert_equal(extra, values(step(other))[0])
    assert "exp_avg" in other.state[weights_of(other)[1]] and extra.any()
    with pytest.raises(ValueError, match="more than one parameter group"):
        optimizer.add_param_group({"params": [extra]})
    assert len(optimizer.param_groups) == 3


# Weights that a wrapper has replaced. Real wrappers are in test_distributed.py.


@each_form
def test_a_weight_that_replaces_a_models_keeps_its_layer(form):
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 3, bias=False))
    optimizer = build(form, "Muon", model)
    optimizer.param_groups[0]["params"] = new = [zeros(5, 3), zeros(3, 3)]
    assert [len(step(optimizer).state[x].keys() - {"step"}) for x in new] == [2, 1]


def test_an_average_of_copies_is_refused():
    optimizer = optim.SGD([weight := zeros(2, 2)], ema=0.9)
    optimizer.param_groups[0]["params"] = [weight.detach().clone().requires_grad_()]
    with pytest.raises(RuntimeError, match="ema= needs the model's own weights"):
        step(optimizer)


def test_pruned_and_dropped_weights_are_not_taken_for_flat_vectors():
    optimizer = optim.Lamb([{"params": [zeros(3)]}, {"params": [zeros(2, 2), bias := zeros(2)]}])
    optimizer.param_groups[1]["params"] = [bias]
    step(optimizer)
    for group in optimizer.param_groups:
        group["params"] = [zeros(1)]
    assert all(values(step(optimizer)))


# State dicts


@each_form
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {}),
        ("SGD", {"momentum": 0.5, "slot_dtype": "bfloat16"}),
        ("Muon", {"slot_dtype": "int8"}),
        ("AdamW", {"slot_dtype": "int8"}),
        ("Lion", {}),
    ],
)
def test_stochastic_rounding_goes_on_through_a_state_dict(form, name, options):
    def new(weight):
        return build(form, name, [weight], lr=1e-4, residual=False, kernel="ops", **options)

    steps = 1000 if (form, name, options) == ("drop-in", "SGD", {}) else 30
    unbroken, broken = (nn.Parameter(torch.ones(64, 64, dtype=torch.bfloat16)) for _ in "ab")
    step(new(unbroken), times=steps)
    optimizer = new(broken)
    for _ in range(steps // 10):
        state = step(optimizer, times=10).state_dict()
        (optimizer := new(broken)).load_state_dict(state)
    assert_equal(broken, unbroken)
    if steps == 1000:
        assert broken.float().mean().item() == pytest.approx(0.9, abs=0.002)
        assert (broken.float() - 0.9).abs().max() < 0.03


@pytest.mark.parametrize("name", ["AdamW", "SGD", "Muon"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_an_average_starts_afresh_after_steps_in_torch_optim(name, dtype):
    weights = [zeros(2, 2, dtype=dtype)]
    ours = step(getattr(optim, name)(weights, lr=0.1, ema=0.99), times=5)
    theirs = getattr(torch.optim, name)(weights)
    theirs.load_state_dict(ours.state_dict())
    ours.load_state_dict(step(theirs, times=20).state_dict())
    assert_equal(averages(ours), before := values(ours))
    after = values(step(ours))
    torch.testing.assert_close(averages(ours)[0], torch.lerp(*before, *after, 0.01))


def test_an_average_survives_torch_optim_if_that_takes_no_step():
    ours = step(optim.AdamW(weights := [zeros()], lr=0.1, ema=0.5), times=5)
    wanted, theirs = averages(ours), torch.optim.AdamW(weights)
    theirs.load_state_dict(ours.state_dict())
    ours.load_state_dict(theirs.state_dict())
    assert_equal(averages(ours), wanted)


def test_the_clip_and_the_average_travel_in_the_state_dict():
    saved = step(optim.SGD(weights := [zeros()], lr=1, grad_clip=ClipByGlobalNorm(1), ema=0.5))
    (resumed := optim.SGD(weights)).load_state_dict(through_a_file(saved.state_dict()))
    step(resumed, 1000)
    assert (*values(resumed), *averages(resumed)) == pytest.approx((-2, -1.25))


def test_a_state_that_lacks_a_hook_or_the_decay_is_refused():
    hook, weights = tlx_optim.GradClip(list), [zeros()]
    state = step(optim.SGD(weights, grad_clip=hook)).state_dict()
    with pytest.raises(ValueError, match="saved run's grad_clip="):
        optim.SGD(weights).load_state_dict(state)
    (resumed := optim.SGD(weights, grad_clip=hook)).load_state_dict(state)
    assert resumed.wrapped.grad_clip is hook

    state = step(saved := optim.SGD(weights, ema=0.5)).state_dict()
    state = {key: state[key] for key in ("state", "param_groups")}  # As earlier releases wrote it.
    with pytest.raises(ValueError, match="Pass the saved run's ema="):
        optim.SGD(weights).load_state_dict(state)
    (resumed := optim.SGD(weights, ema=0.5)).load_state_dict(state)
    assert_equal(averages(resumed), averages(saved))


@pytest.mark.parametrize("name", ["SGD", "Muon"])
def test_torch_optim_does_not_restart_an_8_bit_momentum(name):
    def new(library, **options):
        return getattr(library, name)(weights, momentum=0.9, **options)

    weights = [zeros(64, 64)]
    state = through_a_file(step(new(optim, slot_dtype="int8")).state_dict())
    (theirs := new(torch.optim)).load_state_dict(state)
    before = values(theirs)
    with pytest.raises(AttributeError):
        step(theirs)
    assert_equal(values(theirs), before)
    (wide := new(optim)).load_state_dict(state)
    theirs.load_state_dict(wide.state_dict())
    wanted = {"SGD": 1, "Muon": 0.1}[name]
    assert theirs.state[weights[0]]["momentum_buffer"].mean() == pytest.approx(wanted, rel=0.01)


def with_momenta(names, shapes=(1, 1)):
    """The momentum of the first weight is 1, and that of the second 2."""
    optimizer = optim.SGD([{"params": dict(zip(names, map(zeros, shapes)))}], momentum=0.9)
    for value, weight in enumerate(weights_of(optimizer), 1):
        weight.grad = torch.full_like(weight, value)
    optimizer.step()
    return optimizer


def momenta(optimizer):
    return [optimizer.state[x]["momentum_buffer"][0].item() for x in weights_of(optimizer)]


@pytest.mark.parametrize(
    "names",
    [
        ["b", "a"],
        ["module.b", "module.a"],
        ["_orig_mod.b", "a._checkpoint_wrapped_module"],
        ["base_model.model.b", "base_model.model.a"],
        ["b", "renamed"],
    ],
    ids=str,
)
def test_a_state_goes_by_name(names):
    optimizer = with_momenta(names)
    optimizer.load_state_dict(state := with_momenta("ab").state_dict())
    assert momenta(optimizer) == [2, 1]
    assert optimizer.param_groups[0]["param_names"] == names
    assert state["param_groups"][0]["params"] == [0, 1]


def test_renamed_weights_go_by_order_only_if_their_shapes_tell_them_apart():
    (optimizer := with_momenta("xy", (1, 2))).load_state_dict(
        with_momenta("ab", (1, 2)).state_dict()
    )
    assert momenta(optimizer) == [1, 2]
    optimizer, state = with_momenta("xy"), with_momenta("ab").state_dict()
    with pytest.raises(ValueError, match='delete "param_names"'):
        optimizer.load_state_dict(state)
    del state["param_groups"][0]["param_names"]
    optimizer.load_state_dict(state)


def test_a_weight_that_has_changed_its_group_is_refused():
    first, second = (optim.SGD([{"params": {x: zeros()}} for x in names]) for names in ("ab", "ba"))
    with pytest.raises(ValueError, match="'a' is in another group"):
        second.load_state_dict(first.state_dict())


# train() and eval()

AVERAGING = {
    "schedule-free": ("ScheduleFreeAdamW", {}),
    "ema": ("AdamW", {"ema": 0.8}),
    "both": ("ScheduleFreeAdamW", {"ema": 0.8}),
    "no count": ("SGD", {"ema": 0.8}),
}
each_average = pytest.mark.parametrize("case", AVERAGING)


class Run:
    def __init__(self, form, case, dtype=torch.float32):
        torch.manual_seed(0)
        self.model, (name, options) = nn.Linear(3, 2, dtype=dtype), AVERAGING[case]
        self.optimizer = build(form, name, self.model, lr=0.1, **options)

    def train(self, steps):
        self.optimizer.train()
        for index in steps:
            self.model.weight.grad = (self.model.weight.detach() + index).cos()
            self.model.bias.grad = None if index % 3 == 2 else self.model.bias.detach().cos()
            self.optimizer.step()
        return self.optimizer


@each_form
@each_average
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_eval_mode_shows_the_average_and_resumes_to_the_bit(form, case, dtype):
    unbroken, first, second = (Run(form, case, dtype) for _ in range(3))
    wanted = averages(unbroken.train(range(3)))
    optimizer = first.train(range(3))
    with torch.inference_mode():
        optimizer.eval()
        optimizer.eval()
    assert_equal([values(optimizer), averages(optimizer)], [wanted, wanted])
    with pytest.raises(RuntimeError, match="a step inside"):
        optimizer.step()
    optimizer.load_state_dict(optimizer.state_dict())  # As Accelerate does.
    weights, state = copy.deepcopy(first.model.state_dict()), optimizer.state_dict()
    optimizer.train()
    second.optimizer.load_state_dict(through_a_file(state))
    second.model.load_state_dict(weights)
    unbroken.train(range(3, 6))
    for run in (first, second):
        assert_equal(values(run.train(range(3, 6))), values(unbroken.optimizer))
        assert_equal(averages(run.optimizer), averages(unbroken.optimizer))


@each_form
@each_average
@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_torch_distributed_checkpoint_resumes_from_eval_mode(form, case, flat, tmp_path):
    options = {"options": dcp_state.StateDictOptions(flatten_optimizer_state_dict=flat)}

    def state_of(run):
        return dict(zip("mo", dcp_state.get_state_dict(run.model, run.optimizer, **options)))

    first, second = Run(form, case), Run(form, case)
    first.train(range(3)).eval()
    dcp.save(state_of(first), checkpoint_id=tmp_path)
    dcp.load(state := state_of(second), checkpoint_id=tmp_path)
    options |= {"model_state_dict": state["m"], "optim_state_dict": state["o"]}
    dcp_state.set_state_dict(second.model, second.optimizer, **options)
    got, wanted = (run.train(range(3, 6)) for run in (second, first))
    torch.testing.assert_close([values(got), averages(got)], [values(wanted), averages(wanted)])


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("flat", [False, True])
def test_torch_distributed_checkpoint_holds_an_8_bit_momentum(flat, tmp_path):
    if flat and os.environ.get("TEST_OLD_RELEASES"):
        pytest.skip("this torch cannot flatten a state that holds a dict")
    options = {"options": dcp_state.StateDictOptions(flatten_optimizer_state_dict=flat)}
    models = [nn.ParameterList([zeros(64, 64)]) for _ in "ab"]
    first, second = (optim.SGD(x.parameters(), momentum=0.9, slot_dtype="int8") for x in models)
    state = dcp_state.get_optimizer_state_dict(models[0], step(first), **options)
    dcp.save(state, checkpoint_id=tmp_path)
    state = dcp_state.get_optimizer_state_dict(models[1], second, **options)
    dcp.load(state, checkpoint_id=tmp_path)
    dcp_state.set_optimizer_state_dict(models[1], second, state, **options)
    models[1].load_state_dict(models[0].state_dict())
    assert_equal(values(step(second)), values(step(first)))


def test_the_modes_do_nothing_without_an_average_or_inside_averaged():
    plain, averaging = (step(optim.SGD([zeros()], lr=1, ema=ema)) for ema in (None, 0.5))
    plain.eval()
    with averaging.averaged():
        averaging.eval()
        averaging.train()
        assert values(averaging) == [-0.5]
    assert values(step(plain)) == values(step(averaging)) == [-2]


def test_an_lr_scale_that_a_torch_scheduler_hides_is_refused():
    w = torch.nn.Parameter(torch.zeros(1))
    optimizer = optim.SGD([{"params": [w], "lr_scale": 0.1}], lr=1)
    optim.lr_scheduler.LinearLR(optimizer, 0.5)
    w.grad = torch.ones(1)
    with pytest.raises(ValueError, match="lr_scale=0.1"):
        optimizer.step()
    assert w == 0


def test_a_weight_that_moves_to_the_neighbouring_group_gets_its_settings():
    a, b, c = weights = [nn.Parameter(torch.zeros(1)) for _ in range(3)]
    optimizer = optim.SGD([{"params": [a], "lr": 1.0}, {"params": [b, c], "lr": 0.0}])
    for weight in weights:
        weight.grad = -torch.ones(1)
    for step in range(5):
        if step == 2:
            first, second = (group["params"] for group in optimizer.param_groups)
            first.append(second.pop(0))
        optimizer.step()
    assert [weight.item() for weight in weights] == [5, 3, 0]
