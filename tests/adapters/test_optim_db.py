"""tlx_optim.torch on the inputs of torch's own optimizer tests, with torch.optim as the oracle."""

import copy
import inspect
import io
import re
import warnings

import pytest
import torch
from torch.testing._internal import common_optimizers as cases

import tlx_optim.torch as optim
from benchmarks.peers.muon import in_the_weights_dtype
from tlx_optim.backends.torch.matrices import TorchMatrices

SHARED = [info for info in cases.optim_db if info.name in optim.__all__]
HINTS = ("foreach", "fused", "capturable")


def valid_inputs():
    """Those for CUDA add `capturable`, and tensors as `lr` and as the betas."""
    for info in SHARED:
        for each in info.optim_inputs_func(device="cuda"):
            yield pytest.param(info, each.kwargs, id=f"{info.name}: {each.desc}")


def error_inputs():
    for info in SHARED:
        for device in ("cpu", "cuda"):
            # Those for CUDA make a tensor there, only to pass it to the constructor.
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(cases, "_get_device_type", lambda _, kind=device: kind)
                found = info.optim_error_inputs_func(device="cpu", dtype=torch.float32)
            # Our Muon gives such weights to AdamW.
            for each in (x for x in found if "2D" not in x.optimizer_error_input.desc):
                yield pytest.param(info, each, id=f"{info.name}: {each.optimizer_error_input.desc}")


each_class = pytest.mark.parametrize("info", SHARED, ids=lambda info: info.name)
each_input = pytest.mark.parametrize(("info", "kwargs"), list(valid_inputs()))


_shapes = []


@pytest.fixture(autouse=True)
def _as_torch_needs_them(request, monkeypatch):
    """Its Muon takes only matrices. Neither iterates in bfloat16, whose noise would hide faults."""
    monkeypatch.setattr(TorchMatrices, "has_fast_bfloat16", lambda *_: False)
    given = getattr(request.node, "callspec", None)
    is_muon = given is not None and given.params["info"].name == "Muon"
    _shapes[:] = [(3, 4), (5, 2), (1, 1)] if is_muon else [(3, 4), (5,), ()]
    with in_the_weights_dtype():
        yield


def new_params(dtype=torch.float32):
    random = torch.Generator().manual_seed(0)
    return [torch.randn(shape, dtype=dtype, generator=random).requires_grad_() for shape in _shapes]


def ours(info, params, kwargs):
    return getattr(optim, info.name)(params, **copy.deepcopy(kwargs))


def theirs(info, params, kwargs):
    """Its plain loop. That refuses `capturable` on a CPU."""
    plain = {key: value for key, value in kwargs.items() if key not in HINTS}
    return info.optim_cls(params, **copy.deepcopy(plain))


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def train(optimizer, steps=range(6), after=lambda: None):
    """The second weight has no gradient in every third step."""
    for step in steps:
        random = torch.Generator().manual_seed(step)
        for index, param in enumerate(params_of(optimizer)):
            grad = torch.randn(param.shape, dtype=param.dtype, generator=random)
            param.grad = None if index == 1 and step % 3 == 0 else grad
        optimizer.step()
        after()
    return optimizer


def assert_same_run(got, wanted, **tolerance):
    tolerance = tolerance or {"rtol": 1e-5, "atol": 2e-6}
    torch.testing.assert_close(params_of(got), params_of(wanted), **tolerance)
    state, other = got.state_dict(), wanted.state_dict()
    assert state.keys() == other.keys()
    torch.testing.assert_close(state["state"], other["state"], **tolerance)
    for group, theirs in zip(state["param_groups"], other["param_groups"], strict=True):
        assert group | dict.fromkeys(HINTS) == theirs | dict.fromkeys(HINTS)


def test_these_classes_are_shared():
    names = "Adadelta Adafactor Adagrad Adam AdamW Adamax Muon NAdam RAdam RMSprop SGD"
    assert sorted(info.name for info in SHARED) == [
        x for x in names.split() if x in vars(torch.optim)
    ]


@each_class
def test_the_signature_starts_as_torchs(info):
    def arguments(kind):
        return [(x.name, x.kind, x.default) for x in inspect.signature(kind).parameters.values()]

    wanted, kind = arguments(info.optim_cls), getattr(optim, info.name)
    assert arguments(kind)[: len(wanted)] == wanted
    assert issubclass(kind, info.optim_cls)
    assert kind(new_params()).defaults == info.optim_cls(new_params()).defaults


@each_input
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64], ids=str)
def test_weights_and_state(info, kwargs, dtype):
    if dtype.is_complex and not info.supports_complex:
        with pytest.raises(RuntimeError, match="complex parameters, such as weight 0"):
            train(ours(info, new_params(dtype), kwargs))
        return
    got, wanted = (train(build(info, new_params(dtype), kwargs)) for build in (ours, theirs))
    assert_same_run(got, wanted)


@each_input
@pytest.mark.exhaustive
def test_float64(info, kwargs):
    got, wanted = (train(build(info, new_params(torch.double), kwargs)) for build in (ours, theirs))
    # torch keeps NAdam's product, and a tensor's lr and betas, in float32.
    assert_same_run(got, wanted, rtol=1e-5, atol=1e-7)


@each_input
@pytest.mark.parametrize("kernel", ["ops", "native"])
def test_the_other_kernels(info, kwargs, kernel):
    got = ours(info, new_params(), kwargs | {"kernel": kernel})
    try:
        train(got)
    except ValueError as error:
        assert kernel == "native" and re.search("no (standard )?kernel", str(error))
    else:
        assert_same_run(got, train(theirs(info, new_params(), kwargs)))


@each_input
def test_a_run_moves_to_torch_and_back_at_any_step(info, kwargs):
    kwargs = {key: value for key, value in kwargs.items() if key not in HINTS}
    params, state = new_params(), None
    for step, build in enumerate([ours, theirs, ours, theirs, theirs, ours, ours]):
        optimizer = build(info, params, {})
        if state is None:
            optimizer = build(info, params, kwargs)
        else:
            optimizer.load_state_dict(torch.load(state, weights_only=True))
            train(optimizer, [step - 1])
        torch.save(optimizer.state_dict(), state := io.BytesIO())
        state.seek(0)
    assert_same_run(optimizer, train(theirs(info, new_params(), kwargs)))


@each_input
def test_named_groups_under_torchs_schedulers(info, kwargs):
    def run(build, makers):
        # torch takes names from 2.6 on.
        named = list(zip("abc", new_params())) if torch.__version__ >= "2.6" else new_params()
        own = {key: value for key, value in kwargs.items() if key not in HINTS}
        groups = [{"params": named[:2], **copy.deepcopy(own)}, {"params": named[2:], "name": "c"}]
        optimizer = build(info, groups, {})
        schedulers = [make(optimizer) for make in makers]

        def after():
            for each in schedulers:
                each.step(*[1.0] * isinstance(each, optim.lr_scheduler.ReduceLROnPlateau))

        return train(optimizer, range(13), after)

    for makers in info.scheduler_inputs:
        assert_same_run(run(ours, makers), run(theirs, makers))


@each_class
def test_hints_change_nothing(info):
    plain = train(ours(info, new_params(), {}))
    for hint in set(HINTS) & inspect.signature(info.optim_cls).parameters.keys():
        assert_same_run(train(ours(info, new_params(), {hint: True})), plain, rtol=0, atol=0)
    if "differentiable" in inspect.signature(info.optim_cls).parameters:
        with pytest.raises(ValueError, match="no differentiable=True: use torch.optim"):
            ours(info, new_params(), {"differentiable": True})


@pytest.mark.parametrize("info", [x for x in SHARED if x.supports_sparse], ids=lambda x: x.name)
def test_sparse_gradients(info):
    def run(build):
        table = torch.nn.Embedding.from_pretrained(torch.ones(5, 2), freeze=False, sparse=True)
        optimizer = build(info, table.parameters(), info.metadata_for_sparse[0])
        for rows in ([0, 0, 3], [1], [3, 4]):
            optimizer.zero_grad()
            table(torch.tensor(rows)).square().sum().backward()
            optimizer.step()
        return table.weight

    torch.testing.assert_close(run(ours), run(theirs))


@each_class
def test_closures_and_hooks_run_as_in_torch(info):
    def run(build):
        params, calls = new_params(), []
        optimizer = build(info, params, {})

        def note(name):
            return lambda *_: calls.append((name, round(params[2].item(), 5), len(optimizer.state)))

        def closure():
            optimizer.zero_grad()
            (loss := sum(param.square().sum() for param in params)).backward()
            note("closure")()
            return loss

        for name in ("step", "state_dict", "load_state_dict"):
            for when in ("pre", "post"):
                getattr(optimizer, f"register_{name}_{when}_hook")(note(f"{when} {name}"))
        hooks = inspect.getmodule(torch.optim.Optimizer)
        with hooks.register_optimizer_step_pre_hook(note("global")), torch.no_grad():
            loss = optimizer.step(closure)
        optimizer.load_state_dict(optimizer.state_dict())
        return calls, loss.item()

    assert run(ours) == run(theirs)


@pytest.mark.parametrize(("info", "case"), list(error_inputs()))
def test_error_inputs(info, case):
    given = case.optimizer_error_input
    params = new_params() if given.params is None else copy.deepcopy(given.params)
    with warnings.catch_warnings(), pytest.raises(case.error_type, match=case.error_regex):
        warnings.simplefilter("error")
        optimizer = ours(info, params, given.kwargs)
        if case.error_on == cases.OptimizerErrorEnum.STEP_ERROR:
            optimizer.step()
