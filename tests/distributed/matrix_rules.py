"""Matrix rules on torch's ranks: who computes what, and what is sent."""

from contextlib import nullcontext
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

import tlx_optim
import tlx_optim.torch
from tests.helpers.matrix_rules import Means, Whitening

to_numpy = tlx_optim.get_backend("torch").to_numpy

#: Shapes with their groups' settings. Shards are uneven or empty, and cut across parts and stacks.
WEIGHTS = [
    *[((9, 5), {})] * 3,
    ((1, 6), {}),
    ((5, 1), {}),
    ((9, 4), {"split": 3}),
    ((8, 4), {"split": (2, 1, 1)}),
    ((3, 2, 3, 3), {}),
    ((3, 6, 5), {"stacked": 1, "split": 2}),
    ((3, 2, 4, 5), {"stacked": 2}),
]
RULES = {
    "Muon": partial(tlx_optim.Muon, use_muon=True, weight_decay=0.1),
    "Muon with a clip": partial(
        tlx_optim.Muon, use_muon=True, ema=0.5, grad_clip=tlx_optim.ClipGradByNorm(1.0)
    ),
    "Adafactor": partial(tlx_optim.Adafactor, ema=0.5, grad_clip=tlx_optim.ClipGradByNorm(1.0)),
    "Means": partial(tlx_optim.Optimizer, Means()),
    "Whitening": partial(tlx_optim.Optimizer, Whitening()),
}
PLACEMENTS = {"rows": [Shard(0)], "columns": [Shard(1)], "copies": [Replicate()]}


def on_every_shape(rule, mesh=None, placements=None):
    """The weights, their averages and their slots after three steps."""
    generator = torch.Generator().manual_seed(0)

    def random(shape):
        x = torch.randn(shape, generator=generator, dtype=torch.float64)
        return x if mesh is None else distribute_tensor(x, mesh, placements, src_data_rank=None)

    groups = [{"params": [nn.Parameter(random(shape))], **own} for shape, own in WEIGHTS]
    weights = [group["params"][0] for group in groups]
    groups[:3] = [{"params": weights[:3]}]
    opt = RULES[rule](lr=0.1, params=groups)
    for _ in range(3):
        opt.apply_gradients([(random(weight.shape), weight) for weight in weights])
    arrays = [x for each in opt.state_dict()["weights"] for x in each["slots"].values()]
    with opt.averaged() if opt.ema else nullcontext():
        arrays += map(to_numpy, weights)
    return [*arrays, *map(to_numpy, weights)]


def block():
    torch.manual_seed(0)
    sizes = [*[(16, 16)] * 4, (16, 64), (64, 16)]
    return nn.Sequential(*(nn.Linear(*each, bias=False) for each in sizes)).double()


def backward(model, seed=0):
    model.zero_grad()
    batch = torch.randn(64, 16, generator=torch.Generator().manual_seed(seed))
    model(batch.to(next(model.parameters()).dtype)).square().mean().backward()


class Collectives(TorchDispatchMode):
    """Lists each collective, with the size of its largest tensor."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if "c10d" in function.namespace:
            sizes = [x.numel() for x in tree_leaves(args) if isinstance(x, torch.Tensor)]
            self.seen.append((function.__name__, max(sizes)))
        return function(*args, **kwargs or {})


def work(wrap, kind):
    """The weights after two steps, and the second one's products and collectives."""
    model = wrap(block())
    optimizer = getattr(tlx_optim.torch, kind)(model.parameters(), 0.1)
    backward(model)
    optimizer.step()
    backward(model, 1)
    with FlopCounterMode(display=False) as flops, Collectives() as collectives:
        optimizer.step()
    return list(map(to_numpy, model.parameters())), flops.get_total_flops(), collectives.seen


def apart(how, rank, wrap=DistributedDataParallel):
    """A rank's weights after two steps together, and then some that the ranks take apart."""
    model = wrap(block())
    is_ddp = isinstance(model, DistributedDataParallel)
    optimizer = tlx_optim.torch.Muon(model.parameters(), 0.1)
    if how == "zero" and is_ddp:
        optimizer = ZeroRedundancyOptimizer(model.parameters(), tlx_optim.torch.Muon, lr=0.1)

    def step(seed, through=model, context=nullcontext):
        with context():
            backward(through, seed)
        optimizer.step()

    if how == "one optimizer":  # Only rank 0 has Muon, and it hands its weights to the other.
        for seed in range(3):
            backward(model, seed)
            if rank == 0 or not is_ddp:
                optimizer.step()
            for weight in model.parameters() if is_ddp else ():
                dist.broadcast(weight.detach(), 0)
    else:
        step(0)
        step(1)
    if how == "local steps":
        for seed in range(1 + rank):
            step(seed + rank, context=model.no_sync if is_ddp else nullcontext)
    elif how == "own gradients":  # A last step has equal gradients, but the momenta then differ.
        for factor in (1 - 2 * rank, 1):
            backward(model)
            for weight in model.parameters():
                weight.grad = factor * torch.eye(*weight.shape).double()
            optimizer.step()
    elif how == "one rank" and rank == 0:
        step(2, model.module if is_ddp else model)
    elif how == "join":
        with model.join(divide_by_initial_world_size=False) if is_ddp else nullcontext():
            for seed in range(1 + rank if is_ddp else 2):
                step(seed)
    return list(map(to_numpy, model.parameters()))


def resumed_under_ddp(resumes):
    """The first step of a process is one that the ranks do not share."""
    model = DistributedDataParallel(block().float())
    optimizer = tlx_optim.torch.Muon(model.parameters(), 0.1, ns_dtype=None)
    for seed in range(3):
        if resumes and seed == 2:
            weights, state = model.state_dict(), optimizer.state_dict()
            model = DistributedDataParallel(block().float())
            optimizer = tlx_optim.torch.Muon(model.parameters())
            model.load_state_dict(weights)
            optimizer.load_state_dict(state)
        backward(model, seed)
        optimizer.step()
    return list(map(to_numpy, model.parameters()))


APART = ("local steps", "own gradients", "one rank", "one optimizer", "join", "zero")


def add_to(report, mesh):
    for rule in RULES:
        for name, placements in PLACEMENTS.items():
            report.add(f"fsdp {rule} by {name}", partial(on_every_shape, rule, mesh, placements))
    sharded = partial(fully_shard, mesh=mesh)
    report.add("ddp Muon work", partial(work, DistributedDataParallel, "Muon"))
    report.add("fsdp Muon work", partial(work, sharded, "Muon"))
    report.add("fsdp Adafactor work", partial(work, sharded, "Adafactor"))
    report.add("ddp Muon resumed", lambda: list(map(resumed_under_ddp, (False, True))))
    for how in APART:
        report.add(f"ddp Muon {how}", partial(apart, how, dist.get_rank()))
