"""What people do to a torch optimizer, done to ours and to torch's own."""

import copy
import gc
import inspect
import pickle
import weakref
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import state_dict as dcp_state

import tlx_optim
import tlx_optim.torch as optim
from tests.helpers.support import python
from tests.helpers.trainer_kit import START, X, Y, torch_loop, torch_loss

#: torch's names for the slots, and those under to_native.
OUR_KEYS = {"exp_avg": "mean", "exp_avg_sq": "mean_square"}


def new_weights():
    return [torch.nn.Parameter(torch.tensor(start)) for start in START]


def drop_in(params, **options):
    return optim.AdamW(params, lr=0.1, weight_decay=0.1, **options)


def through_to_native(params):
    return tlx_optim.to_native(tlx_optim.AdamW(0.1, weight_decay=0.1, params=list(params)))


def torchs(params):
    return torch.optim.AdamW(params, lr=0.1, weight_decay=0.1)


each_adapter = pytest.mark.parametrize("build", [drop_in, through_to_native])


def key(optimizer, name):
    return name if isinstance(optimizer, torch.optim.AdamW) else OUR_KEYS.get(name, name)


def assert_equal(got, wanted):
    torch.testing.assert_close(got, wanted, rtol=0, atol=0)


# Edits. Each takes the optimizer and its weights after three steps, and may return new ones.


def other_weights(optimizer, weights):
    optimizer.param_groups[0]["params"] = others = new_weights()
    return others


def one_weight_swapped_with_its_state(optimizer, weights):
    new = torch.nn.Parameter(weights[0].detach().clone())
    optimizer.state[new] = optimizer.state.pop(weights[0])
    optimizer.param_groups[0]["params"][0] = new
    return [new, weights[1]]


def a_weight_taken_out(optimizer, weights):
    del optimizer.param_groups[0]["params"][0]


def a_weight_taken_out_and_put_back(optimizer, weights):
    del optimizer.param_groups[0]["params"][0]
    torch_loop(optimizer, weights, [0])
    optimizer.param_groups[0]["params"].append(weights[0])


def a_weight_swapped_and_put_back(optimizer, weights):
    optimizer.param_groups[0]["params"][0] = other = new_weights()[0]
    torch_loop(optimizer, [other, weights[1]], [0])
    optimizer.param_groups[0]["params"][0] = weights[0]


def weights_reordered(optimizer, weights):
    optimizer.state[weights[0]]["step"] += 5
    optimizer.param_groups[0]["params"].reverse()


def a_weight_moved_to_a_new_group(optimizer, weights):
    bias = optimizer.param_groups[0]["params"].pop()
    optimizer.add_param_group({"params": bias, "lr": 0.3, "name": "bias", "initial_lr": 1.0})
    assert optimizer.param_groups[1].items() >= {"name": "bias", "initial_lr": 1.0}.items()


def new_list_of_groups(optimizer, weights):
    old = optimizer.param_groups[0]
    optimizer.param_groups = [old | {"params": [x], "lr": lr} for x, lr in zip(weights, (0.2, 0.4))]


def every_hyperparameter(optimizer, weights):
    optimizer.param_groups[0].update(betas=(0.5, 0.6), eps=0.1, weight_decay=0.5, maximize=True)


def a_tensor_as_lr(optimizer, weights):
    optimizer.param_groups[0]["lr"] = lr = torch.tensor(0.25)
    torch_loop(optimizer, weights, [0])
    lr.mul_(2)


def hyperparameters_edited_in_place(optimizer, weights):
    group = optimizer.param_groups[0]
    group["betas"] = betas = [0.5, 0.6]
    torch_loop(optimizer, weights, [0])
    betas[0] = 0.2
    torch_loop(optimizer, weights, [1])
    group["betas"] = betas = torch.tensor(0.75), torch.tensor(0.875)
    torch_loop(optimizer, weights, [2])
    betas[0].fill_(0.25)


def an_array_as_lr(optimizer, weights):
    optimizer.param_groups[0]["lr"] = np.array(0.25)


def a_decay_that_ends_just_below_zero(optimizer, weights):
    scheduler = optim.lr_scheduler.LinearLR(optimizer, end_factor=0, total_iters=10)
    torch_loop(optimizer, weights, [0] * 10, scheduler.step)
    assert -1e-15 < optimizer.param_groups[0]["lr"] < 0


def a_slot_replaced(optimizer, weights):
    optimizer.state[weights[0]][key(optimizer, "exp_avg")] = torch.ones(2, 3).T
    torch_loop(optimizer, weights, [0])
    optimizer.state[weights[0]][key(optimizer, "exp_avg")].mul_(2)


def a_slot_edited_in_place(optimizer, weights):
    optimizer.state[weights[0]][key(optimizer, "exp_avg_sq")].fill_(4)


def a_slot_given_new_data(optimizer, weights):
    optimizer.state[weights[1]][key(optimizer, "exp_avg")].data = torch.ones(2)


def a_step_replaced(optimizer, weights):
    optimizer.state[weights[0]]["step"] = torch.tensor(50.0)


def a_step_edited_in_place(optimizer, weights):
    optimizer.state[weights[1]]["step"].zero_()


def one_state_dropped(optimizer, weights):
    del optimizer.state[weights[0]]


def state_cleared(optimizer, weights):
    optimizer.state.clear()


def state_assigned(optimizer, weights):
    optimizer.state = defaultdict(dict)


def state_moved_as_trainers_do(optimizer, weights):
    for param, entry in optimizer.state.items():
        optimizer.state[param] = {name: value.clone() for name, value in entry.items()}


def a_key_of_the_users(optimizer, weights):
    optimizer.state[weights[0]]["mask"] = torch.ones(3, 2)
    torch_loop(optimizer, weights, [0])
    optimizer.load_state_dict(optimizer.state_dict())
    assert optimizer.state[weights[0]]["mask"].sum() == 6


def a_weight_resized_with_its_state(optimizer, weights):
    """As growing a vocabulary, or pruning Gaussian splats, does."""
    entry, new = optimizer.state.pop(weights[1]), torch.nn.Parameter(weights[1].detach()[:1])
    optimizer.state[new] = {name: x[:1].clone() if x.ndim else x for name, x in entry.items()}
    optimizer.param_groups[0]["params"][1] = new
    return [weights[0], new]


def a_rate_edited_in_the_state_dict(optimizer, weights):
    state = copy.deepcopy(optimizer.state_dict())
    state["param_groups"][0]["lr"] = 0.5
    optimizer.load_state_dict(state)


EDITS = [
    each
    for each in list(globals().values())
    if inspect.isfunction(each)
    and list(inspect.signature(each).parameters) == ["optimizer", "weights"]
]


@each_adapter
@pytest.mark.parametrize("edit", EDITS, ids=lambda edit: edit.__name__)
def test_every_edit_counts_as_in_torch(build, edit):
    def run(build):
        optimizer = build(weights := new_weights())
        torch_loop(optimizer, weights, range(3))
        weights = edit(optimizer, weights) or weights
        torch_loop(optimizer, weights, range(3, 6))
        entries = [optimizer.state[weight] for weight in weights]
        return weights, [(x["step"], x[key(optimizer, "exp_avg")]) for x in entries]

    torch.testing.assert_close(run(build), run(torchs))


@each_adapter
@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("exp_avg", torch.ones(5), r"has the shape \(5,\), and the weight \(3, 2\)"),
        ("exp_avg", 1.0, "must be a tensor"),
        ("step", -1, "the step in the state of weight 0"),
    ],
)
def test_a_bad_edit_of_the_state_is_named(build, name, value, message):
    optimizer = build(weights := new_weights())
    torch_loop(optimizer, weights, [0])
    before = copy.deepcopy(weights)
    optimizer.state[weights[0]][key(optimizer, name)] = value
    with pytest.raises((TypeError, ValueError), match=message):
        optimizer.step()
    assert_equal(weights, before)


def test_momentum_switched_on_and_off():
    def run(library):
        optimizer = library.SGD(weights := new_weights(), lr=0.1, dampening=0.5)
        for step, momentum in enumerate([0, 0.9, 0.9, 0, 0.5, 0.5]):
            optimizer.param_groups[0]["momentum"] = momentum
            torch_loop(optimizer, weights, [step])
        return weights, optimizer.state_dict()["state"]

    torch.testing.assert_close(run(optim), run(torch.optim))


# Saving and resuming


@pytest.mark.parametrize(
    "build",
    [
        lambda weights: optim.SGD(weights, lr=1.0),
        lambda weights: tlx_optim.to_native(tlx_optim.SGD(1.0, params=weights)),
    ],
)
@pytest.mark.parametrize("given", [lambda adapter: adapter, lambda adapter: adapter.wrapped])
def test_save_holds_the_rate_that_a_scheduler_has_just_set(build, given, tmp_path):
    def new():
        weights = [torch.zeros(1, dtype=torch.float64, requires_grad=True)]
        optimizer = build(weights)
        return weights, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.1)

    def rates(weights, optimizer, scheduler, steps):
        for _ in range(steps):
            before, weights[0].grad = weights[0].item(), torch.ones_like(weights[0])
            optimizer.step()
            scheduler.step()
            yield before - weights[0].item()

    first, second = new(), new()
    assert list(rates(*first, 2)) == [1, 1]
    tlx_optim.save(tmp_path / "run", given(first[1]), first[0])
    tlx_optim.load(tmp_path / "run", given(second[1]), second[0])
    second[2].load_state_dict(first[2].state_dict())
    assert list(rates(*second, 4)) == pytest.approx([0.1, 0.1, 0.01, 0.01])


@each_adapter
def test_a_run_goes_on_in_our_own_loop_on_numpy(build, tmp_path):
    optimizer = build(weights := new_weights())
    torch_loop(optimizer, weights, range(3))
    tlx_optim.save(tmp_path / "run", optimizer, weights)
    torch_loop(optimizer, weights, range(3, 6))
    ours = tlx_optim.AdamW(params=(arrays := [np.zeros_like(start) for start in START]))
    tlx_optim.load(tmp_path / "run", ours, arrays)
    for x, y in zip(X[3:], Y[3:]):
        slope = 2 * (x @ arrays[0] + arrays[1] - y) / y.size
        ours.apply_gradients(zip([x.T @ slope, slope.sum(0)], arrays))
    torch.testing.assert_close(list(map(torch.tensor, arrays)), weights)


@each_adapter
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize("look", [len, id], ids=["state read", "state not read"])
def test_a_copy_goes_on_to_the_bit(build, clone, look):
    optimizer = build(weights := new_weights())
    torch_loop(optimizer, weights, range(3))
    look(optimizer.state if look is len else optimizer)
    others, other = clone((weights, optimizer))
    torch_loop(other, others, range(3, 6))
    torch_loop(optimizer, weights, range(3, 6))
    assert_equal(others, weights)
    assert_equal(other.state_dict()["state"], optimizer.state_dict()["state"])


@each_adapter
@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_torch_distributed_checkpoint(build, flat, tmp_path):
    options = dcp_state.StateDictOptions(flatten_optimizer_state_dict=flat)

    def new():
        model = torch.nn.ParameterList(new_weights())
        return model, build(model.parameters())

    def state_of(model, optimizer):
        return dict(zip("mo", dcp_state.get_state_dict(model, optimizer, options=options)))

    model, optimizer = new()
    torch_loop(optimizer, model, range(3))
    optimizer.param_groups[0]["lr"] = 0.05
    dcp.save(state_of(model, optimizer), checkpoint_id=tmp_path)
    torch_loop(optimizer, model, range(3, 6))

    other, resumed = new()
    dcp.load(state := state_of(other, resumed), checkpoint_id=tmp_path)
    dcp_state.set_state_dict(
        other, resumed, model_state_dict=state["m"], optim_state_dict=state["o"], options=options
    )
    torch_loop(resumed, other, range(3, 6))
    assert_equal(list(other), list(model))
    assert resumed.wrapped.iterations == 6


@each_adapter
def test_a_state_that_is_refused_changes_nothing(build):
    optimizer = build(weights := new_weights())
    torch_loop(optimizer, weights, [0])
    before = copy.deepcopy(optimizer.state_dict())
    other = torch.optim.RMSprop(others := new_weights())
    torch_loop(other, others, [0])
    bent = copy.deepcopy(before)
    bent["state"][1][key(optimizer, "exp_avg")] = torch.ones(7)
    for state, message in [(other.state_dict(), "another optimizer|from_native"), (bent, "shape")]:
        with pytest.raises(ValueError, match=message):
            optimizer.load_state_dict(state)
        assert_equal(optimizer.state_dict()["state"], before["state"])
        assert optimizer.state_dict()["param_groups"] == before["param_groups"]


def test_a_file_whose_rate_was_a_function_leaves_the_rate_to_the_scheduler(tmp_path):
    saved = tlx_optim.AdamW(lambda: 0.5, params=(weights := new_weights()))
    saved.step(torch_loss(weights, 0))
    tlx_optim.save(tmp_path / "run", saved, weights)
    tlx_optim.load(tmp_path / "run", optimizer := drop_in(weights), weights)
    assert (optimizer.param_groups[0]["lr"], optimizer.state[weights[0]]["step"]) == (0.1, 1)


def test_the_report_names_the_groups_that_a_schedule_will_not_move(tmp_path):
    weights = dict(zip("wb", new_weights()))
    groups = [{"params": weights["w"]}, {"params": weights["b"], "lr": 0.01}]
    tlx_optim.save(tmp_path / "run", drop_in(groups), weights)
    opt = tlx_optim.AdamW(0.1, weight_decay=0.1, params=weights)
    (note,) = tlx_optim.load(tmp_path / "run", opt, weights).notes
    assert "the groups [1] have rates of their own" in note


def test_an_edit_of_the_wrapped_optimizer_is_in_the_state_dict():
    optimizer = drop_in(new_weights())
    optimizer.wrapped.param_groups[0]["lr"] = 0.5
    assert optimizer.state_dict()["param_groups"][0]["lr"] == 0.5


def test_a_file_with_other_groups_is_refused(tmp_path):
    weights = new_weights()
    tlx_optim.save(tmp_path / "run", drop_in([{"params": x} for x in weights]), weights)
    optimizer = drop_in(weights)
    with pytest.raises(ValueError, match="the state has 2 groups, and this optimizer 1"):
        tlx_optim.load(tmp_path / "run", optimizer, weights)


def test_a_schedule_whose_position_was_dropped_is_refused():
    weights, schedule = new_weights(), tlx_optim.lr.ExponentialDecay(0.1, 0.5)
    optimizer = tlx_optim.to_native(tlx_optim.Adam(schedule, params=weights))
    torch_loop(optimizer, weights, [0])
    model = torch.nn.ParameterList(weights)
    state = dcp_state.get_optimizer_state_dict(model, optimizer)
    state = {name: state[name] for name in ("state", "param_groups")}
    with pytest.raises(ValueError, match="no position for lr=ExponentialDecay"):
        dcp_state.set_optimizer_state_dict(model, optimizer, state)


def test_a_state_dict_of_the_first_release_loads():
    """It has no "step", and keeps the counts under "tlx_optim"."""
    optimizer = through_to_native(weights := new_weights())
    optimizer.load_state_dict(torch.load(Path(__file__).parents[1] / "data/to_native_version1.pt"))
    wanted = torchs(others := new_weights())
    torch_loop(wanted, others, range(3))
    with torch.no_grad():
        torch._foreach_copy_(weights, others)
    torch_loop(optimizer, weights, range(3, 6))
    torch_loop(wanted, others, range(3, 6))
    torch.testing.assert_close(weights, others)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision_weights_resume_to_the_bit_and_can_leave(dtype):
    def train(optimizer, weight):
        for _ in range(50):
            weight.grad = torch.ones_like(weight)
            optimizer.step()

    weight = torch.ones(3, dtype=dtype, requires_grad=True)
    train(optimizer := optim.Adam([weight], lr=1e-4), weight)
    other, state = copy.deepcopy((weight, optimizer.state_dict()))
    (resumed := optim.Adam([other])).load_state_dict(state)
    train(optimizer, weight)
    train(resumed, other)
    assert_equal((other, resumed.state_dict()["state"]), (weight, optimizer.state_dict()["state"]))
    assert weight[0].item() == pytest.approx(0.99, abs=2**-9)
    (leaving := torch.optim.Adam([other])).load_state_dict(state)
    train(leaving, other)
    assert leaving.state[other]["step"] == 100


# The loop around it


@each_adapter
def test_clip_grad_norm_accumulation_and_a_grad_scaler(build):
    def run(build):
        optimizer, scaler = build(weights := new_weights()), torch.amp.GradScaler("cpu")
        for step, factor in enumerate([1, 1, np.inf, 1, 1]):
            optimizer.zero_grad(set_to_none=step % 2 == 0)
            for batch in (step, step + 1):
                scaler.scale(torch_loss(weights, batch) * factor).backward()
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(weights, 1e-7)
            scaler.step(optimizer)
            scaler.update()
        return weights

    torch.testing.assert_close(run(build), run(torchs))


def test_a_grad_scaler_unscales_for_fused_too():
    optimizer = optim.SGD([weight := torch.zeros(1, requires_grad=True)], lr=1, fused=True)
    scaler = torch.amp.GradScaler("cpu")
    for factor in (3, np.inf):
        optimizer.zero_grad()
        scaler.scale(factor * weight.sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    assert weight.item() == -3


def test_a_compiled_step_follows_its_scheduler():
    def run(build, wrap):
        optimizer = build(weights := new_weights())
        scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        step = wrap(lambda: optimizer.step())
        for index in range(4):
            optimizer.zero_grad()
            torch_loss(weights, index).backward()
            step()
            scheduler.step()
        return weights

    compiled = run(drop_in, lambda step: torch.compile(step, backend="eager"))
    torch.testing.assert_close(compiled, run(torchs, lambda step: step))


@each_adapter
@pytest.mark.parametrize("when", ["pre", "post"])
@pytest.mark.parametrize("is_global", [False, True])
def test_a_lone_hook_is_called(build, when, is_global):
    optimizer, calls = build(weights := new_weights()), []
    if is_global:
        hooks = inspect.getmodule(torch.optim.Optimizer)
        register = getattr(hooks, f"register_optimizer_step_{when}_hook")
    else:
        register = getattr(optimizer, f"register_step_{when}_hook")
    torch_loop(optimizer, weights, [0])
    with register(lambda *args: calls.append(args[0])):
        torch_loop(optimizer, weights, [1])
    torch_loop(optimizer, weights, [2])
    assert calls == [optimizer]


def test_the_profiler_sees_the_step():
    optimizer = drop_in(weights := new_weights())
    with torch.profiler.profile() as profile:
        torch_loop(optimizer, weights, [0])
    assert "Optimizer.step#AdamW.step" in [event.name for event in profile.events()]


def test_a_whole_graph_is_refused():
    optimizer = drop_in(weights := new_weights())
    torch_loss(weights, 0).backward()
    with pytest.raises(torch._dynamo.exc.Unsupported):
        torch.compile(lambda: optimizer.step(), backend="eager", fullgraph=True)()
    assert_equal(weights, new_weights())


def test_nadam_equals_torchs_when_its_momentum_is_cycled():
    def run(kinds):
        weights, state = new_weights(), None
        for step, kind in enumerate(kinds):
            optimizer = kind(weights)
            if state is not None:
                optimizer.load_state_dict(state)
            optimizer.param_groups[0].update(lr=0.1, betas=(0.95 - 0.03 * step, 0.999))
            torch_loop(optimizer, weights, [step])
            state = copy.deepcopy(optimizer.state_dict())
        return weights

    wanted = run([torch.optim.NAdam] * 6)
    torch.testing.assert_close(run([optim.NAdam] * 6), wanted)
    torch.testing.assert_close(run([optim.NAdam, torch.optim.NAdam] * 3), wanted)
    ends = []
    for kind in (optim.NAdam, torch.optim.NAdam):
        optimizer = kind(weights := new_weights())
        scheduler = optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=10)
        for step in range(6):
            torch_loop(optimizer, weights, [step])
            scheduler.step()
        ends.append(weights)
    torch.testing.assert_close(*ends)


def test_weights_that_are_cast_or_frozen_after_it_is_built():
    def run(build):
        model = torch.nn.ParameterList(new_weights())
        optimizer = build(model.parameters())
        model.double()
        for step in range(3):
            model[1].requires_grad_(step == 0)
            for weight in model:
                weight.grad = weight.detach().cos()
            optimizer.step()
        return list(model)

    torch.testing.assert_close(run(drop_in), run(torchs))


def test_a_subclass_with_its_own_constructor_and_step():
    def run(base):
        class Noisy(base):
            def __init__(self, params, noise):
                super().__init__(params, lr=0.1)
                self.noise = noise

            def step(self, closure=None):
                for weight in self.param_groups[0]["params"]:
                    weight.grad.add_(self.noise)
                return super().step(closure)

        torch_loop(Noisy(weights := new_weights(), 0.5), weights)
        return weights

    torch.testing.assert_close(run(optim.Adam), run(torch.optim.Adam))


def test_its_slots_are_freed_with_it():
    optimizer = drop_in(weights := new_weights())
    torch_loop(optimizer, weights, [0])
    slot = weakref.ref(optimizer.state[weights[0]]["exp_avg"])
    del optimizer
    gc.collect()
    assert slot() is None


# What torch lacks


@pytest.mark.parametrize("name", sorted(set(optim.__all__) - set(torch.optim.__all__)))
def test_our_own_classes_equal_our_own_loop(name):
    options = {"lr": 0.1, "weight_decay": 0.1, "grad_clip": tlx_optim.ClipByGlobalNorm(1.0)}
    betas = {"Adan": (0.5, 0.6, 0.7), "Lamb": (0.5, 0.6)}.get(name, ())
    adapter = getattr(optim, name)(
        weights := new_weights(), **options, **{"betas": betas} if betas else {}
    )
    torch_loop(adapter, weights, range(3))
    (resumed := getattr(optim, name)(weights, grad_clip=options["grad_clip"])).load_state_dict(
        adapter.state_dict()
    )
    torch_loop(resumed, weights, range(3, 6))

    options |= {f"beta_{place + 1}": beta for place, beta in enumerate(betas)}
    ours = tlx_optim.create(name, params=(wanted := new_weights()), **options)
    for step in range(6):
        ours.step(torch_loss(wanted, step))
    assert_equal(weights, wanted)


def step_with(weight):
    weight.requires_grad_().retain_grad()
    weight.grad = weight.detach().clone()
    optim.SGD([weight]).step()


def test_our_keywords():
    weight = torch.zeros(1, dtype=torch.float64, requires_grad=True)
    optimizer = optim.Adam([weight], 1, eps=1e-6, convention="keras", on_nonfinite="skip")
    for grad in (np.nan, 1e-6):
        weight.grad = torch.full_like(weight, grad)
        optimizer.step()
    assert weight.item() == pytest.approx(-0.03065, abs=1e-5)
    assert (optimizer.wrapped.skipped_steps, optimizer.state[weight]["step"]) == (1, 1)


@pytest.mark.parametrize(
    ("attempt", "error", "message"),
    [
        (lambda w: optim.LBFGS, AttributeError, "use torch.optim.LBFGS"),
        (lambda w: optim.Adam(w, beta_1=0.9), TypeError, "beta_1"),
        (lambda w: optim.Adam(w, loss_scale="dynamic"), TypeError, "use a GradScaler"),
        (lambda w: optim.Adam(w, lr=tlx_optim.lr.Constant(0.1)), TypeError, "to_native"),
        (lambda w: optim.Adan(w, betas=(0.9, 0.9)), ValueError, "betas must be 3 numbers"),
        (
            lambda w: optim.Adam([{"params": w, "lr": -1}]).step(),
            ValueError,
            "lr must be at least 0",
        ),
        (
            lambda w: optim.Adam(w + w[:1]).step(),
            ValueError,
            "weight 2 of param_groups is listed twice",
        ),
        (lambda w: step_with(torch.eye(2).to_sparse()), ValueError, "not a dense tensor"),
        (lambda w: step_with(w[0] * 2), ValueError, "not a leaf"),
        (
            lambda w: optim.AdamW([{"params": w, "decoupled_weight_decay": False}]),
            ValueError,
            "no decoupled_weight_decay=False",
        ),
        (lambda w: tlx_optim.from_native(optim.Adam(w), w), TypeError, "optimizer.wrapped"),
        (lambda w: tlx_optim.save("run", torchs(w), w), TypeError, "from_native first"),
        (lambda w: tlx_optim.Adam(iter(w)), TypeError, "tlx_optim.torch"),
        (lambda w: tlx_optim.Adam(params=w).step(), RuntimeError, "tlx_optim.torch"),
    ],
)
@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_errors_lead_somewhere(attempt, error, message):
    with pytest.raises(error, match=message):
        attempt(new_weights())


def test_the_import_stands_in_for_torch_optim():
    script = """
from tlx_optim.torch import AdamW, Optimizer
from tlx_optim.torch.lr_scheduler import StepLR
import sys, torch
assert (Optimizer, StepLR) == (torch.optim.Optimizer, torch.optim.lr_scheduler.StepLR)
print(sorted({"tensorflow", "paddle", "mindspore"} & sys.modules.keys()))
"""
    assert python(script).stdout == "[]\n"
