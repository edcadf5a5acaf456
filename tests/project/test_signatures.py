"""What editors and type checkers see of the constructors."""

import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import tlx_optim
import tlx_optim.torch
from tlx_optim.adapters.torch import drop_in
from tlx_optim.adapters.torch.options import OPTIONS as DROP_IN_OPTIONS
from tlx_optim.rules.base import Options
from tlx_optim.testing.conformance import built_in_optimizers

OPTIMIZERS = built_in_optimizers()
DROP_INS = [
    kind
    for name in tlx_optim.torch.__all__
    if inspect.isclass(kind := getattr(tlx_optim.torch, name)) and issubclass(kind, drop_in.DropIn)
]
SCHEDULES = [name for name in tlx_optim.lr.__all__ if name[0].isupper()]

RIGHT = [
    'tlx_optim.Adam(1e-3, 0.9, amsgrad=True, ema=0.99, kernel="ops", params=[])',
    "tlx_optim.AdamW(tlx_optim.lr.StepDecay(0.1, 10, 0.5, -1, False), weight_decay=0.1)",
    "tlx_optim.SGD(grad_clip=[tlx_optim.ClipByGlobalNorm(1.0)], loss_scale='dynamic')",
    "tlx_optim.torch.AdamW([], 1e-3, (0.9, 0.95), fused=True, slot_dtype='int8')",
    "tlx_optim.torch.Lion([], betas=(0.9, 0.99), foreach=None, maximize=True, ema=0.9)",
]
#: Each line, and the kinds of error that it must get.
WRONG = {
    **{f'tlx_optim.{name}(lr="x", nonsense=1)': {"arg-type", "call-arg"} for name in OPTIMIZERS},
    **{
        f'tlx_optim.torch.{kind.__name__}([], weight_decay="x", nonsense=1)': {
            "arg-type",
            "call-arg",
        }
        for kind in DROP_INS
    },
    **{f"tlx_optim.lr.{name}(nonsense=1)": {"call-arg"} for name in SCHEDULES},
    'tlx_optim.Adam(ema="x")': {"arg-type"},
    'tlx_optim.lr.StepDecay(0.1, step_size="x")': {"arg-type"},
    "tlx_optim.torch.Adam([], betas=0.9)": {"arg-type"},
    "tlx_optim.torch.Adam([], loss_scale='dynamic')": {"call-arg"},
}


def test_mypy_takes_right_calls_and_rejects_wrong_ones(tmp_path):
    lines = ["import tlx_optim, tlx_optim.torch", *RIGHT, *WRONG]
    (tmp_path / "calls.py").write_text("\n".join(lines))
    # In the repository, for its settings and its cache.
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", tmp_path / "calls.py"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    found = {}
    for number, kind in re.findall(r"calls\.py:(\d+): error: .*\[(.+)\]$", done.stdout, re.M):
        found.setdefault(lines[int(number) - 1], set()).add(kind)
    assert found == WRONG, done.stdout + done.stderr


def test_the_typed_options_are_those_that_are_taken():
    parameters = inspect.signature(tlx_optim.Optimizer).parameters.values()
    assert set(Options.__annotations__) == {x.name for x in parameters if x.kind == x.KEYWORD_ONLY}
    assert set(drop_in.DropInOptions.__annotations__) == {*DROP_IN_OPTIONS, "convention"}


def test_every_optimizer_is_in_tlx_optim_torch():
    assert {kind.__name__.lower() for kind in DROP_INS} == set(map(str.lower, OPTIMIZERS))


@pytest.mark.parametrize("kind", [x for x in DROP_INS if x._torch_class is None], ids=str)
def test_a_class_that_torch_lacks_has_our_arguments_and_defaults(kind):
    if kind is tlx_optim.torch.Muon:
        pytest.skip("this torch has no Muon")
    wanted = {}
    for name, each in inspect.signature(OPTIMIZERS[kind.__name__]).parameters.items():
        if re.fullmatch(r"beta_\d", name):
            wanted["betas"] = each.kind, (*wanted.get("betas", (None, ()))[1], each.default)
        elif name not in drop_in.CommonArguments.__annotations__:
            wanted[name] = each.kind, each.default
    params, *others = inspect.signature(kind).parameters.values()
    assert params.name == "params"
    assert [(x.name, (x.kind, x.default)) for x in others] == list(wanted.items())


#: As released. What follows the * is by keyword only, and more of that may be added.
SIGNATURES = {
    "SGD": "momentum=0.0 weight_decay=0.0 grad_clip=None * dampening=0.0 nesterov=False",
    "Momentum": "momentum=0.0 weight_decay=0.0 nesterov=False grad_clip=None * dampening=0.0",
    "Adagrad": "initial_accumulator_value=0.1 eps=1e-10 weight_decay=0.0 grad_clip=None",
    "Adadelta": "rho=0.95 eps=1e-10 weight_decay=0.0 grad_clip=None",
    "RMSprop": "rho=0.99 momentum=0.0 eps=1e-08 centered=False weight_decay=0.0 grad_clip=None",
    "Adam AdamW": """beta_1=0.9 beta_2=0.999 eps=1e-08 weight_decay=0.0 grad_clip=None
        * amsgrad=False""",
    "Adamax Nadam": "beta_1=0.9 beta_2=0.999 eps=1e-08 weight_decay=0.0 grad_clip=None",
    "Ftrl": """lr_power=-0.5 initial_accumulator_value=0.1 l1_regularization_strength=0.0
        l2_regularization_strength=0.0 beta=0.0 l2_shrinkage_regularization_strength=0.0
        weight_decay=0.0 grad_clip=None""",
    "Adan AdanBelief": """beta_1=0.98 beta_2=0.92 beta_3=0.99 eps=1e-08 weight_decay=0.0
        grad_clip=None * max_grad_norm=0.0 no_prox=False""",
    "Lamb": "beta_1=0.9 beta_2=0.999 eps=1e-06 weight_decay=0.0 grad_clip=None * trust_ratio=True",
    "LARS": """momentum=0.9 trust_coefficient=0.001 eps=1e-08 weight_decay=0.0 grad_clip=None
        * nesterov=False trust_ratio=True""",
}


@pytest.mark.parametrize("names", SIGNATURES)
def test_the_released_signatures(names):
    for name in names.split():
        *named, options = inspect.signature(getattr(tlx_optim, name)).parameters.values()
        named = [x for x in named if x.kind != x.KEYWORD_ONLY or x.name in SIGNATURES[names]]
        words = [f"{each.name}={each.default}" for each in named]
        keywords = [each.kind == each.KEYWORD_ONLY for each in named]
        if True in keywords:
            words.insert(keywords.index(True), "*")
        assert words == ["lr=0.001", *SIGNATURES[names].split()]
        assert options.kind == options.VAR_KEYWORD


@pytest.mark.parametrize(
    ("name", "start"),
    [
        ("Muon", "lr=0.001, momentum=0.95, weight_decay=0.0, grad_clip=None"),
        ("Adafactor", "lr=0.01, beta_2_decay=-0.8, eps=(None, 0.001), d=1.0, weight_decay=0.0"),
        ("Lion", "lr=0.0001, beta_1=0.9, beta_2=0.99, weight_decay=0.0, grad_clip=None"),
        ("RAdam", "lr=0.001, beta_1=0.9, beta_2=0.999, eps=1e-08, weight_decay=0.0"),
        ("ScheduleFreeAdamW", "lr=0.0025, beta_1=0.9, beta_2=0.999, eps=1e-08, weight_decay=0.0"),
    ],
)
def test_the_first_arguments(name, start):
    parameters = inspect.signature(getattr(tlx_optim, name)).parameters.values()
    assert ", ".join(f"{x.name}={x.default}" for x in parameters).startswith(start)
    assert f"lr={tlx_optim.create(name).lr}," in start
