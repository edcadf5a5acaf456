"""What users call, with default settings: the drop-in, checkpoints, probes and FSDP2."""

import copy
import tempfile
import warnings
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import nn

import tlx_optim
import tlx_optim.torch as optim
from tests.cuda.checks import assert_same
from tests.cuda.setting import PassedOver, host, needs, never_waiting, normal

CLIP = tlx_optim.ClipByGlobalNorm(1.0)
LEAN = {"slot_dtype": "int8", "residual": False}


def _model(setting, dtype="float32", seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(64, 65), nn.Tanh(), nn.Linear(65, 64))
    return model.to(setting.device, getattr(torch, dtype))


def _loss(model, step):
    weight = model[0].weight
    x = torch.sin(torch.arange(32 * 64.0, device=weight.device) ** 1.5 + step).view(32, 64)
    return (model(x.to(weight.dtype)) - x).square().mean()


def _train(model, optimizer, steps, then=lambda: None):
    for step in steps:
        optimizer.zero_grad()
        _loss(model, step).backward()
        optimizer.step()
        then()
    return list(map(host, model.parameters()))


def the_default_is_one_pass(setting):
    def path(kind, dtype="float32", **options):
        weight = setting.weight(np.zeros(4096), dtype)
        line = tlx_optim.create(kind, params=[weight], **options).explain().splitlines()[1]
        return "fused" if "_fused_" in line else "Triton" if "Triton" in line else line

    assert {path("SGD"), path("Adam"), path("AdamW", weight_decay=0.1)} == {"fused"}
    others = {"grad_clip": CLIP}, {"ema": 0.9}, {"slot_dtype": "int8"}, {"dtype": "bfloat16"}
    assert {path("AdamW", **options) for options in others} == {"Triton"}
    assert set(map(path, ["Lamb", "LARS", "Adan", "Lion", "RMSprop"])) == {"Triton"}


@contextmanager
def _miscompiled(right, wrong):
    """A compiler's fault is played by an edit of each kernel's source."""
    from tlx_optim.backends.torch import launcher, self_test

    def forget():
        launcher._passes.cache_clear()
        launcher._joint_norms.cache_clear()
        self_test._verdicts.clear()

    compiled = launcher.compiled
    launcher.compiled = lambda source: compiled(source.replace(right, wrong))
    try:
        forget()
        yield
    finally:
        launcher.compiled = compiled
        forget()


def a_kernel_that_overruns_is_an_error(setting):
    weight = setting.weight([0.0, 0.0], "bfloat16")
    refusal = np.testing.assert_raises_regex(RuntimeError, 'wrote outside.*kernel="ops"')
    with _miscompiled("mask=i < left", "mask=i <= left"), refusal:
        tlx_optim.SGD(1.0).apply_gradients([(setting.tensor([1, 2], "bfloat16"), weight)])
    np.testing.assert_equal(host(weight), [0, 0])


def a_wrong_kernel_is_not_used(setting):
    weight, optimizer = setting.weight([0.0, 0.0], "bfloat16"), tlx_optim.SGD(1.0)
    with _miscompiled(" - x", " + x"), warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        optimizer.apply_gradients([(setting.tensor([1, 2], "bfloat16"), weight)])
    np.testing.assert_equal(host(weight), [-1, -2])
    assert "failed its self-test" in str(said[0].message) and "differs" in optimizer.explain()
    assert optimizer.explain().splitlines()[1].startswith("ops")


def follows_torch(setting, kind, **options):
    def train(module):
        model = _model(setting)
        optimizer = getattr(module, kind)(model.parameters(), lr=0.01, **options)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, setting.steps)
        return _train(model, optimizer, range(min(setting.steps, 20)), scheduler.step)

    assert_same(train(optim), train(torch.optim), map(host, _model(setting).parameters()), 2e-4)


def muon_is_near_torchs(setting):
    """torch iterates in bfloat16."""
    if not hasattr(torch.optim, "Muon"):
        raise PassedOver("torch has Muon from 2.9 on")
    found = []
    for module in (optim, torch.optim):
        weight = setting.weight(np.zeros((96, 256)))
        weight.grad = setting.tensor(normal([weight.shape], 0)[0])
        module.Muon([weight], lr=0.1).step()
        found.append(host(weight))
    assert np.linalg.norm(found[0] - found[1]) < 0.05 * np.linalg.norm(found[1])


def resumes_exactly(setting, kind, dtype, **options):
    needs("safetensors")

    def build(setting, seed):
        model = _model(setting, dtype, seed)
        return model, getattr(optim, kind)(model, lr=0.01, **options)

    (model, optimizer), from_file, from_dict = (build(setting, seed) for seed in range(3))
    saved = _train(model, optimizer, range(2))
    on_cpu = _model(setting, dtype, 3).cpu()
    with tempfile.TemporaryDirectory() as folder:
        tlx_optim.save(path := Path(folder, "run.safetensors"), optimizer, model)
        tlx_optim.load(path, from_file[1], from_file[0])
        tlx_optim.load(path, getattr(optim, kind)(on_cpu, **options), on_cpu)
        torch.save([model.state_dict(), optimizer.state_dict()], path := Path(folder, "run.pt"))
        for target, state in zip(from_dict, torch.load(path, "cpu", weights_only=True)):
            target.load_state_dict(state)
    np.testing.assert_equal(list(map(host, on_cpu.parameters())), saved)
    unbroken = _train(model, optimizer, [2])
    for resumed in (from_file, from_dict):
        np.testing.assert_equal(_train(*resumed, [2]), unbroken)


def a_probe_between_the_card_and_the_cpu(setting):
    """A card's convolutions run in TF32 by default, which a probe must not take for a mistake."""
    needs("safetensors")

    def build(activation):
        layers = nn.Conv2d(32, 64, 3), activation, nn.Conv2d(64, 64, 3), nn.Flatten()
        return nn.Sequential(*layers, nn.Linear(64 * 144, 10))

    source, x = build(nn.GELU()).to(setting.device), torch.randn(8, 32, 16, 16)
    right, wrong = build(nn.GELU()), build(nn.ReLU())
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.safetensors")
        tlx_optim.save(path, None, source, probe=lambda: source(x.to(setting.device)))
        tlx_optim.load(path, None, right, probe=lambda: right(x))
        with np.testing.assert_raises(tlx_optim.PortError):
            tlx_optim.load(path, None, wrong, probe=lambda: wrong(x))
    np.testing.assert_equal(*(list(map(host, each.parameters())) for each in (source, right)))


def with_a_scaler_and_a_tensor_rate(setting, kind="AdamW", waits=False, **options):
    """The first and the fourth gradient overflow. As in torch, nothing waits for the card."""

    def train(module, **options):
        model, rate = _model(setting), setting.tensor(0.01)
        extra = {"momentum": 0.9} if kind == "SGD" else {}
        fused = module is optim
        optimizer = getattr(module, kind)(
            model.parameters(), lr=rate if fused else 0.01, fused=fused, **extra, **options
        )
        scaler = torch.amp.GradScaler(setting.device)
        for step in range(6):
            optimizer.zero_grad()
            scaler.scale(_loss(model, step) * (np.inf if step % 3 == 0 else 1)).backward()
            is_watched = step and fused and not waits and setting.device != "cpu"
            with never_waiting(setting) if is_watched else nullcontext():
                scaler.step(optimizer)
                scaler.update()
                optimizer.param_groups[0]["lr"] *= 0.8
            if step == 3 and fused:
                assert optimizer.wrapped.iterations == 2
                assert float(optimizer.state[model[0].weight].get("step", 2)) == 2
        return [host(x) for weight in model.parameters() for x in (weight, weight.grad)]

    found, expected = train(optim, **options), train(torch.optim)
    assert_same(found[::2], expected[::2], map(host, _model(setting).parameters()), 2e-4)
    assert_same(found[1::2], expected[1::2], [0] * 4, 2e-4)


def an_edit_after_a_skipped_step_counts(setting):
    weight, scaler = setting.weight([0.0]), torch.amp.GradScaler(setting.device)
    optimizer = optim.Adam([weight], lr=setting.tensor(1.0), fused=True)
    held = optimizer.state
    for factor in (1, 1, np.inf, 1):
        optimizer.zero_grad()
        scaler.scale(factor * weight.sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        if factor != 1:
            held.clear()
    np.testing.assert_allclose(host(weight), [-3], rtol=1e-5)
    assert float(held[weight]["step"]) == 1
    optimizer.param_groups[0]["lr"].fill_(0.5)
    assert optimizer.wrapped.lr == 0.5


@contextmanager
def _one_rank():
    with tempfile.TemporaryDirectory() as folder:
        store = torch.distributed.FileStore(str(Path(folder, "store")), 1)
        torch.distributed.init_process_group("nccl", store=store, rank=0, world_size=1)
        try:
            yield
        finally:
            torch.distributed.destroy_process_group()


def under_fsdp2(setting, offload=False, kind="AdamW", **options):
    from torch.distributed import fsdp

    if not hasattr(fsdp, "fully_shard") or not torch.distributed.is_nccl_available():
        raise PassedOver("it needs torch 2.7 and NCCL")
    plain = _model(setting)
    start, sharded = list(map(host, plain.parameters())), copy.deepcopy(plain)
    build = partial(getattr(optim, kind), lr=0.01, **options)
    with _one_rank():
        policy = fsdp.CPUOffloadPolicy() if offload else fsdp.OffloadPolicy()
        optimizer = build(fsdp.fully_shard(sharded, offload_policy=policy).parameters())
        for step in range(3):
            x = torch.sin(torch.arange(32 * 64.0, device=setting.device) ** 1.5 + step).view(32, 64)
            optimizer.zero_grad()
            (sharded(x) - x).square().mean().backward()
            optimizer.step()
            for entry in optimizer.state.values() if step == 1 else ():
                entry.update({key: x.to("cpu") for key, x in entry.items()})
        found = [host(weight.to_local()) for weight in sharded.parameters()]
    expected = _train(plain, build(plain.parameters()), range(3))
    assert_same(found, expected, start, 0.2 if "slot_dtype" in options else 2e-4)


def checks(on_a_card):
    found = {
        "the default is one pass": the_default_is_one_pass,
        "a wrong kernel is not used": a_wrong_kernel_is_not_used,
        "a kernel that overruns is an error": a_kernel_that_overruns_is_an_error,
        "Muon is near torch's": muon_is_near_torchs,
        "a probe": a_probe_between_the_card_and_the_cpu,
        "a scaler and a tensor rate": with_a_scaler_and_a_tensor_rate,
        "a scaler with ema": partial(with_a_scaler_and_a_tensor_rate, ema=0.9),
        "an edit after a skipped step": an_edit_after_a_skipped_step_counts,
        "a scaler with SGD": partial(with_a_scaler_and_a_tensor_rate, kind="SGD"),
        "a scaler on the ops path": partial(
            with_a_scaler_and_a_tensor_rate, waits=True, kernel="ops"
        ),
        "resuming 8-bit AdamW": partial(resumes_exactly, kind="AdamW", dtype="bfloat16", **LEAN),
    }
    if not on_a_card:
        return found
    for kind in ("SGD", "Adagrad", "Adadelta", "RMSprop", "Adam", "AdamW", "Adamax", "RAdam"):
        found[f"{kind} follows torch's"] = partial(follows_torch, kind=kind, weight_decay=0.01)
    clips = [CLIP, tlx_optim.ClipGradByValue(-1, 1)]
    return found | {
        "resuming AdamW": partial(resumes_exactly, kind="AdamW", dtype="float32"),
        "resuming Lamb": partial(resumes_exactly, kind="Lamb", dtype="bfloat16", ema=0.9),
        "resuming 8-bit Muon": partial(resumes_exactly, kind="Muon", dtype="float32", **LEAN),
        "FSDP2 with a clip": partial(under_fsdp2, grad_clip=CLIP),
        "FSDP2 with 8-bit slots": partial(under_fsdp2, grad_clip=CLIP, **LEAN),
        "FSDP2 with offload": partial(under_fsdp2, offload=True, kind="Lamb", grad_clip=clips),
    }
