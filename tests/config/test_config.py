"""Optimizers from dicts and JSON files, and back."""

import copy
import json

import numpy as np
import pytest

import tlx_optim
from tests.helpers.config_kit import by_hand, model
from tests.helpers.support import OURS
from tlx_optim import from_config, lr
from tlx_optim.config.building import _groups

CONFIG = {
    "optimizer": "AdamW",
    "lr": {
        "type": "LinearWarmup",
        "learning_rate": {"type": "CosineAnnealingDecay", "learning_rate": 0.001, "T_max": 10},
        "warmup_steps": 2,
        "start_lr": 0,
        "end_lr": 0.001,
    },
    "amsgrad": True,
    "grad_clip": {"type": "ClipByGlobalNorm", "clip_norm": 1, "norm_type": "inf"},
    "groups": [{"params": ["*.bias"], "weight_decay": 0.25}],
}


def trained(make):
    weights, rng = model(), np.random.default_rng(0)
    opt = make(weights)
    for _ in range(5):
        opt.apply_gradients([(rng.normal(size=2), weight) for weight in weights.values()])
        for schedule in {group["lr"] for group in opt.param_groups}:
            schedule.step()
    return np.array(list(weights.values()))


def test_a_config_trains_as_the_same_optimizer_built_in_code():
    config = copy.deepcopy(CONFIG)
    actual = trained(lambda weights: from_config(config, params=weights, kernel="ops"))
    np.testing.assert_allclose(actual, trained(by_hand), rtol=1e-14)
    assert np.all(actual != 1) and config == CONFIG


@pytest.mark.parametrize("name", OURS)
def test_every_optimizer_comes_back_from_its_config(name):
    def original(weights):
        patterns = {"body.*": {"lr_scale": 0.1}, "*.bias": {"lr": lr.StepDecay(0.2, 2)}}
        return getattr(tlx_optim, name)(
            lr=lr.OneCycle(0.1, 5),
            weight_decay=0.01,
            grad_clip=[tlx_optim.ClipGradByValue(-1, 0.5), tlx_optim.ClipGradByNorm(0.7)],
            params=tlx_optim.groups(weights, patterns),
            kernel="ops",
            on_nonfinite="skip",
        )

    config = json.loads(json.dumps(original(model()).get_config(), allow_nan=False))
    assert from_config(config, params=model()).get_config() == config
    rebuilt = trained(lambda weights: from_config(config, params=weights))
    np.testing.assert_array_equal(rebuilt, trained(original))


@pytest.mark.parametrize("loss_scale", ["dynamic", tlx_optim.LossScale(128, 5)])
def test_options_come_back(loss_scale):
    config = tlx_optim.Adam(loss_scale=loss_scale, convention="keras", sparse="rows").get_config()
    opt = from_config(config)
    assert opt.get_config() == config and opt.convention == "keras"
    assert opt.current_loss_scale == (65536 if loss_scale == "dynamic" else 128)


def test_overrides_and_ready_objects_pass_through():
    schedule, clip = lr.Constant(0.5), tlx_optim.ClipGradByNorm(2)
    opt = from_config({"optimizer": "sgd", "lr": 0.1, "grad_clip": clip}, lr=schedule, momentum=0.9)
    assert (opt.lr, opt.grad_clip, opt.momentum) == (schedule, clip, 0.9)


def test_a_users_subclass_comes_back():
    class _Base(tlx_optim.Adam):
        def __init__(self, lr=0.5, **options):
            super().__init__(lr, **options)

    class ConfiguredAdam(_Base):
        pass

    opt = from_config(ConfiguredAdam(beta_1=0.5).get_config())
    assert (type(opt), opt.lr, opt.beta_1) == (ConfiguredAdam, 0.5, 0.5)


def as_typed(value, key=None):
    """Keys and names in capitals, with stray spaces, and numbers as text."""
    if key == "params":
        return value[0]
    if isinstance(value, dict):
        return {f"{key.upper()} ": as_typed(item, key) for key, item in value.items()}
    if isinstance(value, list):
        return [as_typed(item) for item in value]
    return f"{value:e}" if type(value) is float else f" {value}".upper()


@pytest.mark.parametrize("config", [CONFIG, as_typed(CONFIG)], ids=["clean", "typed"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_files_as_people_save_them(tmp_path, config, encoding):
    path = tmp_path / "optimizer.json"
    path.write_text(json.dumps(config, indent="\t") + "\n\n", encoding, newline="\r\n")
    for form in (path, str(path)):
        assert from_config(form, params=model()).get_config() == by_hand(model()).get_config()


def with_groups(*groups):
    return {"optimizer": "SGD", "groups": list(groups)}


def test_the_last_group_to_name_a_weight_has_it():
    config = with_groups(
        {"params": ["body.bias", "*.bias"], "lr": 1},
        {"params": "head.weight", "lr": 2},
        {"params": "head.*", "lr": 3},
    )
    assert from_config(config, params=model()).get_config()["groups"] == [
        {"params": ["body.weight"]},
        {"params": ["body.bias"], "lr": 1},
        {"params": ["head.weight", "head.bias"], "lr": 3},
    ]


def test_a_name_that_looks_like_a_pattern_or_a_number_is_a_name():
    weights = {name: np.ones(1) for name in ("w[0]", "w0", "0")}
    opt = from_config(with_groups({"params": ["w[0]", "0"], "lr": 1}), params=weights)
    assert [group["params"] for group in opt.get_config()["groups"]] == [["w0"], ["w[0]", "0"]]


def test_an_empty_group_keeps_its_place():
    groups = [{"params": [], "lr": 1}, {"params": "head.*", "lr": 2}, {"params": []}]
    built = _groups(groups, ["params", "lr"], model())
    assert [group | {"params": [x.name for x in group["params"]]} for group in built] == [
        {"params": ["body.weight", "body.bias"]},
        {"params": [], "lr": 1},
        {"params": ["head.weight", "head.bias"], "lr": 2},
        {"params": []},
    ]


def test_positions_need_a_list_in_the_groups_order():
    weights = {"a": np.zeros(1), "b": np.zeros(1)}
    a, b = weights.values()
    config = tlx_optim.SGD(1, params=[{"params": [b]}, {"params": [a], "lr": 2}]).get_config()
    from_config(config, params=[b, a]).apply_gradients([(np.ones(1), a), (np.ones(1), b)])
    assert (a, b) == (-2, -1)
    with pytest.raises(ValueError, match="positions, not names"):
        from_config(config, params=weights)


def test_groups_of_a_real_model():
    import torch

    net = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 1))
    opt = from_config(with_groups({"params": "*.bias", "lr": 0}), params=net)
    assert list(map(id, opt.param_groups[1]["params"])) == [id(net[0].bias), id(net[1].bias)]


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"optimizer": "Adamm"}, "unknown optimizer 'Adamm'. Did you mean 'adam'"),
        ({"Optimizer": "SGD"}, "'optimizer' is given twice"),
        ({"weight_decy": 0}, "unknown key 'weight_decy'. Did you mean 'weight_decay'"),
        ({"Learning_Rate": 1}, "Use 'lr'"),
        ({"betas": [0.9, 0.99]}, "Use 'beta_1', 'beta_2'"),
        ({"params": ["a"]}, "unknown key 'params'"),
        ({"lr": 1, "LR": 2}, "'lr' is given twice"),
        ({"lr": "1,5"}, "lr must be a number, got str '1,5'"),
        ({"lr": "nan"}, "lr must be finite"),
        ({"lr": None}, "lr must be a number"),
        ({"lr": [0.1]}, "lr must be a number or a schedule"),
        ({"amsgrad": "no"}, "amsgrad must be True or False"),
        ({"lr": {"T_max": 5}}, "lr: the key 'type' is missing"),
        ({"lr": {"type": "StepDecai"}}, "lr: unknown type.*Did you mean 'StepDecay'"),
        ({"lr": {"type": "Constant", "lr": 1}}, "Did you mean 'learning_rate'"),
        ({"lr": {"type": "StepDecay", "learning_rate": 1}}, "lr: StepDecay needs 'step_size'"),
        (
            {"lr": {"type": "Composed", "schedules": [1, {"type": "Linear", "step": 1}]}},
            r"lr.schedules\[1\]: unknown key 'step'. Did you mean 'steps'",
        ),
        (
            {"lr": {"type": "LambdaDecay", "learning_rate": 1, "lr_lambda": "lambda i: 1"}},
            "lr_lambda must be a function",
        ),
        ({"grad_clip": 1.0}, "grad_clip: expected a dict with the key 'type'"),
        (
            {"grad_clip": [{"type": "ClipGradByNorm", "clip_norm": -1}]},
            r"grad_clip\[0\]: clip_norm must be above 0",
        ),
        ({"loss_scale": {"initial": 2}}, "loss_scale: .*Did you mean 'initial_scale'"),
        ({"groups": {"*.bias": {}}}, "groups must be a list"),
        ({"groups": [{"lr": 1}]}, r'groups\[0\]: a group is a dict whose "params"'),
        ({"groups": ["*.bias"]}, "a group is a dict"),
        ({"groups": [{"params": "*", "lrscale": 1}]}, "Did you mean 'lr_scale'"),
        ({"groups": [{"params": "head.bais"}]}, "matches no weight. Did you mean 'head.bias'"),
        ({"groups": [{"params": [None]}]}, "position must be a number"),
        ({"groups": [{"params": "*", "beta_1": 2}]}, "beta_1 must be below 1"),
    ],
)
def test_a_fault_is_named(entries, message):
    with pytest.raises((TypeError, ValueError), match=message):
        from_config({"optimizer": "Adam"} | entries, params=model())


@pytest.mark.parametrize(
    ("selector", "params", "message"),
    [
        ("*", None, "params=model"),
        ("*", [np.ones(1)], "needs names"),
        (1, [np.ones(1)], "no position 1"),
        (-1, [np.ones(1)], "at least 0"),
    ],
)
def test_groups_that_do_not_fit_the_weights(selector, params, message):
    with pytest.raises(ValueError, match=message):
        from_config(with_groups({"params": [selector]}), params=params)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not valid JSON"),
        (b'{"optimizer": "SGD",\n "lr": .1}', "not valid JSON.*line 2"),
        (b'{"optimizer": "\xe9"}', "not valid JSON"),
        (b"[" * 10**5, "not valid JSON"),
        (b'["SGD"]', "expected a dict"),
        (b'{"name": "SGD"}', "'optimizer' is missing"),
        (b'{"optimizer": "SGD", "lr": 1, "lr": 2}', "'lr' is given twice"),
        (b'{"optimizer": "SGD", "lr": NaN}', "lr must be finite"),
        (b'{"optimizer": "SGD", "momentum": 1e999}', "momentum must be finite"),
        (b'{"optimizer": "SGD", "lr": 1' + b"0" * 400 + b"}", "lr must be finite"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named(tmp_path, content, message):
    path = tmp_path / "bad.json"
    path.write_bytes(content)
    with pytest.raises((TypeError, ValueError), match=f"bad.json: .*{message}"):
        from_config(path)


@pytest.mark.parametrize(
    "settings",
    [
        {"lr": lambda: 0.1},
        {"lr": lr.Repeat(lr.LambdaDecay(1, lambda step: 1), 5)},
        {"grad_clip": lambda weights: None},
    ],
)
def test_code_is_named_and_not_written(settings):
    with pytest.raises(ValueError, match="a config cannot hold.*<lambda>"):
        tlx_optim.SGD(**settings).get_config()


def test_the_lists_of_omegaconf_are_lists(tmp_path):
    import torch
    from omegaconf import OmegaConf

    import tlx_optim.torch

    groups = [{"params": ["bias"], "lr_scale": 0.5}, {"params": "weight", "split": [2, 1]}]
    plain = {"optimizer": "Muon", "ns_coefficients": [3.0, -4.0, 2.0], "groups": groups}
    plain["lr"] = {"type": "MultiStepDecay", "learning_rate": 0.1, "milestones": [2, 4]}
    config, model = OmegaConf.create(plain), torch.nn.Linear(2, 3)
    found, wanted = (tlx_optim.from_config(x, params=model).get_config() for x in (config, plain))
    assert found == wanted
    optimizer = tlx_optim.torch.Muon(model, ns_coefficients=config.ns_coefficients)
    torch.save(optimizer.state_dict(), tmp_path / "state.pt")
    [group] = torch.load(tmp_path / "state.pt", weights_only=True)["param_groups"]
    assert group["ns_coefficients"] == (3, -4, 2)
