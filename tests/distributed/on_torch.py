"""DDP, FSDP2 and ZeroRedundancyOptimizer."""

import copy
from contextlib import contextmanager
from functools import partial
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import tlx_optim
import tlx_optim.torch
from tests.distributed import matrix_rules, problem, scenarios
from tests.distributed.scenarios import Replicas, Report, trained


class Network(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(4, 5), nn.Linear(5, 1))
        for weight, value in zip(self.parameters(), problem.START.values()):
            weight.data = torch.tensor(value)

    def forward(self, batch):
        return ((self[1](problem.squash(self[0](batch[:, :4]))) - batch[:, 4:]) ** 2).mean()


class Wrapped(Replicas):
    def __init__(self, model):
        super().__init__("torch")
        self.rank, self.loss = dist.get_rank(), model
        self.weights = dict(zip(problem.START, model.parameters()))

    def evaluate(self, batch):
        with torch.no_grad():
            return self.loss(torch.tensor(batch)).item()


class DDP(Wrapped):
    def __init__(self, **options):
        super().__init__(nn.parallel.DistributedDataParallel(Network(), **options))
        self.no_sync = self.loss.no_sync

    def reductions(self):
        """Collectives of any kind."""
        return dist.group.WORLD._get_sequence_number_for_group()


class FSDP(Wrapped):
    def __init__(self, mesh):
        model = Network()
        self._scatters = []
        fully_shard(model[0], mesh=mesh)
        fully_shard(model, mesh=mesh).set_all_reduce_hook(self._scatters.append)
        super().__init__(model)

    def reductions(self):
        return len(self._scatters)

    @contextmanager
    def no_sync(self):
        self.loss.set_requires_gradient_sync(False)
        yield
        self.loss.set_requires_gradient_sync(True)


class TorchLoop:
    """A loop written for torch.optim, on the shards of `mesh` or on the whole network."""

    ADAPTERS = {
        "torch.optim": lambda params: torch.optim.AdamW(params, 0.1, weight_decay=0.1),
        "drop-in": lambda params: tlx_optim.torch.AdamW(params, 0.1, weight_decay=0.1),
        "to_native": lambda params: tlx_optim.to_native(
            tlx_optim.AdamW(0.1, weight_decay=0.1, params=list(params))
        ),
    }
    RECIPES = {
        f"drop-in {kind}": partial(
            getattr(tlx_optim.torch, kind), lr=0.1, ema=0.5, **problem.bare(kind)
        )
        for kind in problem.KINDS
    } | {
        f"to_native {kind}": lambda params, kind=kind: tlx_optim.to_native(
            tlx_optim.create(kind, 0.1, ema=0.5, params=list(params), **problem.bare(kind))
        )
        for kind in problem.KINDS
    }

    def __init__(self, adapter, mesh=None):
        self.model = Network() if mesh is None else FSDP(mesh).loss
        self.optimizer = (self.ADAPTERS | self.RECIPES)[adapter](self.model.parameters())
        self._is_sharded = bool(mesh)

    def train(self, steps):
        for batch in map(torch.tensor, problem.BATCHES[list(steps)]):
            self.optimizer.zero_grad()
            self.model(batch.chunk(2)[dist.get_rank()] if self._is_sharded else batch).backward()
            nn.utils.clip_grad_norm_(self.model.parameters(), 0.5)
            self.optimizer.step()
            self.optimizer.param_groups[0]["lr"] *= 0.8
        return self

    def save(self, folder):
        dcp.save(self._state(), checkpoint_id=folder)
        return self

    def load(self, folder):
        dcp.load(state := self._state(), checkpoint_id=folder)
        model, optimizer = state.values()
        set_state_dict(
            self.model, self.optimizer, model_state_dict=model, optim_state_dict=optimizer
        )
        return self

    def arrays(self):
        """The whole weights, each followed by its state."""
        return [
            tlx_optim.get_backend("torch").to_numpy(tensor)
            for weight in self.model.parameters()
            for tensor in (weight, *dict(sorted(self.optimizer.state[weight].items())).values())
        ]

    def _state(self):
        return dict(zip(("model", "optimizer"), get_state_dict(self.model, self.optimizer)))


def sharded_checkpoint(adapter, mesh):
    first, rest = range(problem.SAVED_AT), range(problem.SAVED_AT, problem.STEPS)
    loop = TorchLoop(adapter, mesh).train(first).save(adapter)
    return {
        "saved": loop.arrays(),
        "unbroken": loop.train(rest).arrays(),
        "resumed": TorchLoop(adapter, mesh).load(adapter).train(rest).arrays(),
    }


def attention(kind, mesh=None, axis=0):
    """Two shards cut across the three parts of a fused weight. The embedding is no matrix."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(5, 4), nn.TransformerEncoderLayer(4, 2, 6, 0.0, bias=False))
    if mesh is not None:
        fully_shard(model, mesh=mesh, shard_placement_fn=lambda x: Shard(min(axis, x.ndim - 1)))
    opt = tlx_optim.create(kind, 0.02, params=model, ema=0.5)
    tokens, target = torch.randint(5, (6, 3)), torch.randn(6, 3, 4)
    for _ in range(problem.STEPS):
        opt.step((model(tokens) - target).square().mean())
    weights = tlx_optim.get_backend("torch").to_numpy
    with opt.averaged():
        return [weights(weight) for weight in model.parameters()]


def slot_shards(replicas):
    opt = problem.build("lamb", replicas.weights)
    scenarios.train(replicas, opt, steps=[0])
    states = opt._store.records.values()
    return [{tuple(slot.to_local().shape) for slot in state.slots.values()} for state in states]


def nan_in_one_shard(replicas, policy):
    def step(replicas, opt, batch):
        grads = opt.gradient(lambda: replicas.loss(batch))
        if opt.lr.last_epoch == problem.POISONED and replicas.rank == 1:
            grads[0].to_local()[0, 0] = torch.nan
        opt.apply_gradients(zip(grads, replicas.weights.values()))

    return trained(replicas, style=step, on_nonfinite=policy)


def bare_clip(replicas):
    opt = problem.build("lamb", replicas.weights)
    opt.grad_clip = lambda weights: nn.utils.clip_grad_norm_(weights, 0.5)
    return scenarios.train(replicas, opt)


def after_evaluation(replicas):
    """The root module keeps gathered weights after a forward pass that has no backward pass."""
    model, opt = replicas.loss, problem.build("lamb", replicas.weights)
    batch = torch.tensor(problem.BATCHES[0])
    scenarios.train(replicas, opt, steps=range(problem.SAVED_AT))
    with torch.no_grad():
        model(batch)
    tlx_optim.save("evaluated.safetensors", opt, model)
    scenarios.train(replicas, opt, steps=[0])
    with torch.no_grad():
        model(batch)
    tlx_optim.load("evaluated.safetensors", opt, model)
    return scenarios.train(replicas, opt, steps=range(problem.SAVED_AT, problem.STEPS))


def gathered_weights(replicas):
    loss = replicas.loss(torch.tensor(problem.BATCHES[0]))
    tlx_optim.SGD().gradient(loss, list(replicas.loss.parameters()))


def first_layer_only(replicas):
    weights = list(replicas.weights.values())[:2]
    step = replicas.stepper(lambda batch: tlx_optim.SGD().gradient(replicas.loss(batch), weights))
    return [grad.numpy() for grad in step(problem.BATCHES[0])]


def kept_gradients(replicas):
    opt = tlx_optim.SGD(params=replicas.weights)
    step = replicas.stepper(lambda batch: opt.gradient(replicas.loss(batch)))
    first = step(problem.BATCHES[0])
    for batch in problem.BATCHES[1:]:
        step(batch)
    return [grad.numpy() for grad in first]


def second_pass(replicas):
    opt = tlx_optim.SGD(params=replicas.weights)
    loss = replicas.loss(torch.tensor(problem.BATCHES[0]))
    opt.gradient(loss)
    opt.gradient(loss)


def partial_sums(mesh):
    """A replicated weight with a gradient of partial sums, a sharded one, and a plain one."""
    weights = [
        nn.Parameter(distribute_tensor(torch.zeros(1), mesh, [Replicate()])),
        nn.Parameter(distribute_tensor(torch.zeros(2), mesh, [Shard(0)])),
        nn.Parameter(torch.zeros(1)),
    ]
    grads = [
        DTensor.from_local(torch.tensor([1.0 + dist.get_rank()]), mesh, [Partial()]) * 1e20,
        distribute_tensor(torch.tensor([0, 4e20]), mesh, [Shard(0)]),
        torch.tensor([12e20]),
    ]
    opt = tlx_optim.SGD(1.0, grad_clip=tlx_optim.ClipByGlobalNorm(13))
    opt.apply_gradients(zip(grads, weights))
    return [tlx_optim.get_backend("torch").to_numpy(weight).tolist() for weight in weights]


def half_precision(mesh):
    weight = nn.Parameter(distribute_tensor(torch.ones(3, dtype=torch.bfloat16), mesh, [Shard(0)]))
    opt = tlx_optim.SGD(1e-3, kernel="ops")
    for _ in range(100):
        opt.apply_gradients([(torch.ones_like(weight), weight)])
    return tlx_optim.get_backend("torch").to_numpy(weight)


def small_slots(mesh, slot_dtype, kernel="auto"):
    grad = distribute_tensor(torch.ones(4097), mesh, [Shard(0)])
    weight = nn.Parameter(torch.zeros_like(grad))
    opt = tlx_optim.SGD(1.0, 0.5, slot_dtype=slot_dtype, kernel=kernel)
    for _ in range(2):
        opt.apply_gradients([(grad, weight)])
        opt.load_state_dict(opt.state_dict())
    return tlx_optim.get_backend("torch").to_numpy(weight)


class EightBitLoop(TorchLoop):
    """Two shards of the first matrix are uneven. The second's rows are not whole blocks."""

    def __init__(self, kind, mesh=None, **options):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(128, 65), nn.Tanh(), nn.Linear(65, 64))
        if mesh is not None:
            fully_shard(self.model, mesh=mesh)
        self.optimizer = getattr(tlx_optim.torch, kind)(
            self.model.parameters(), 0.01, **options | problem.bare(kind)
        )

    def train(self, steps):
        for step in steps:
            self.optimizer.zero_grad()
            batch = torch.randn(256, 128, generator=torch.Generator().manual_seed(step))
            (self.model(batch) - batch[:, :64]).square().mean().backward()
            self.optimizer.step()
        return self

    def offloaded(self):
        for entry in self.optimizer.state.values():
            entry.update({key: x.to("cpu", copy=True) for key, x in entry.items()})
        return self

    def with_state_of(self, other):
        """Whole tensors, as trainers gather them."""
        options = StateDictOptions(full_state_dict=True)
        weights, slots = get_state_dict(other.model, other.optimizer, options=options)
        self.model.load_state_dict(other.model.state_dict())
        places = {name: place for place, name in enumerate(weights)}
        state = {places[name]: entry for name, entry in slots["state"].items()}
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state})
        return self

    def weights(self):
        return list(map(tlx_optim.get_backend("torch").to_numpy, self.model.parameters()))


def eight_bits(mesh, other_mesh, kind, kernel):
    build = partial(EightBitLoop, kind, slot_dtype="int8", kernel=kernel)
    folder, first, rest = f"int8 {kind} {kernel}", range(3), range(3, 6)
    loop, from_file = build(mesh).train(first).save(folder), build(mesh).train([0])
    tlx_optim.save(path := f"{folder}.safetensors", loop.optimizer, loop.model)
    tlx_optim.load(path, from_file.optimizer, from_file.model)
    entries = [loop.optimizer.state[loop.model[place].weight] for place in (0, 2)]
    return {
        "shards": [
            [(str(x.dtype), *x.to_local().shape) for x in entry.values() if x.ndim]
            for entry in entries
        ],
        "saved": loop.arrays(),
        "at one shard": build(other_mesh).load(folder).arrays(),
        "from whole tensors": build(mesh).with_state_of(loop).train(rest).weights(),
        "offloaded": build(mesh).train(first).offloaded().train(rest).weights(),
        "unbroken": loop.train(rest).weights(),
        "resumed": build(mesh).load(folder).train(rest).weights(),
        "resumed at one shard": build(other_mesh).load(folder).train(rest).weights(),
        "from a file": from_file.train(rest).weights(),
    }


def shards_in_pieces(mesh, **options):
    """How far Lamb in pieces is from Lamb on whole tensors. One shard is empty, one is short."""

    def train(place):
        generator = torch.Generator().manual_seed(0)
        shapes = [(3, 70_400), (1, 140_800), (5,)]
        weights, grads = (
            [place(torch.randn(x, generator=generator)) for x in shapes] for _ in "wg"
        )
        clip = tlx_optim.ClipGradByNorm(1.0)
        opt = tlx_optim.Lamb(0.1, grad_clip=clip, eps=1e-3, kernel="ops", **options)
        opt.apply_gradients(zip(grads, weights := list(map(nn.Parameter, weights))))
        return list(map(tlx_optim.get_backend("torch").to_numpy, weights))

    with mock.patch("tlx_optim.kernels.pieces.TEMPORARY_BYTES", 0):
        found = train(lambda x: distribute_tensor(x, mesh, [Shard(0)]))
    return max(abs(a - b).max() for a, b in zip(found, train(lambda x: x)))


def in_backward(replicas):
    opt = tlx_optim.SGD(params=replicas.weights, in_backward=True)
    opt.step(lambda: replicas.loss(torch.ones(2, 5)))


def new_strides(mesh):
    """A shard gets another memory order between two steps."""
    grad = distribute_tensor(torch.tensor([[0.0, 1], [0, 0]] * 2), mesh, [Shard(0)])
    weight, opt = nn.Parameter(torch.zeros_like(grad)), tlx_optim.SGD(1.0, momentum=0.5)
    opt.apply_gradients([(grad, weight)])
    weight._local_tensor.data = weight._local_tensor.T.contiguous().T
    opt.apply_gradients([(grad, weight)])
    return tlx_optim.get_backend("torch").to_numpy(weight).tolist()


def eval_mode(mesh, kind, **options):
    build, folder = partial(EightBitLoop, kind, mesh, **options), f"eval mode {kind}"
    loop, unbroken = build().train(range(3)), build().train(range(3))
    with unbroken.optimizer.averaged():
        result = {"averaged": unbroken.weights()}
    loop.optimizer.eval()
    result["evaluated"] = loop.save(folder).weights()
    for name, each in {
        "unbroken": unbroken,
        "went on": loop,
        "resumed": build().load(folder),
    }.items():
        each.optimizer.train()
        result[name] = each.train(range(3, 6)).weights()
    return result


#: Keywords that work under ZeroRedundancyOptimizer, and those that need every rank's weights.
PARTITIONED = {
    "AdamW": ("AdamW", {}),
    "int8": ("AdamW", {"slot_dtype": "int8"}),
    "int8 momentum": ("SGD", {"momentum": 0.9, "slot_dtype": "int8"}),
    "tensor clip": ("Lamb", {"grad_clip": tlx_optim.ClipGradByNorm(0.01), "eps": 1e-3}),
}
NOT_PARTITIONED = {
    "ClipByGlobalNorm": ("SGD", {"grad_clip": tlx_optim.ClipByGlobalNorm(1.0)}),
    "GradClip": ("SGD", {"grad_clip": tlx_optim.GradClip(list)}),
    "max_grad_norm": ("Adan", {"max_grad_norm": 1.0}),
    "on_nonfinite": ("SGD", {"on_nonfinite": "skip"}),
    "ema": ("SGD", {"ema": 0.9}),
    "ScheduleFreeAdamW": ("ScheduleFreeAdamW", {}),
}


def partitioned_loop(kind, options):
    """Every rank has the whole batch, so the result is that of one process to the bit."""
    options = options | problem.bare(kind)
    loop, kind = EightBitLoop(kind), getattr(tlx_optim.torch, kind)
    loop.optimizer = ZeroRedundancyOptimizer(loop.model.parameters(), kind, lr=0.01, **options)
    return loop


def partitioned(kind, options):
    loop, resumed = partitioned_loop(kind, options).train(range(3)), partitioned_loop(kind, options)
    for rank in range(2):
        loop.optimizer.consolidate_state_dict(rank)
        if rank == dist.get_rank():
            saved = copy.deepcopy(loop.optimizer.state_dict())
    resumed.model.load_state_dict(loop.model.state_dict())
    resumed.optimizer.load_state_dict(saved)
    return {
        "unbroken": loop.train(range(3, 6)).weights(),
        "resumed": resumed.train(range(3, 6)).weights(),
        "alone": EightBitLoop(kind, **options).train(range(6)).weights(),
    }


def partitioned_with_a_later_clip():
    loop = partitioned_loop("SGD", {}).train([0])
    loop.optimizer.param_groups[0]["grad_clip"] = tlx_optim.ClipByGlobalNorm(1.0)
    loop.train([1])


def main():
    report = Report()
    report.add_example("ddp")
    report.add_example("fsdp")
    mesh = dist.init_device_mesh("cpu", (2,))
    fsdp = partial(FSDP, mesh)
    report.add_common("ddp", DDP)
    report.add_common("fsdp", fsdp)
    views = partial(DDP, gradient_as_bucket_view=True, find_unused_parameters=True)
    report.add("ddp views", lambda: trained(views(), style=scenarios.accumulated))
    report.add("ddp kept", lambda: kept_gradients(views()))
    report.add("ddp first layer", lambda: first_layer_only(DDP()))
    report.add_refusal("ddp second pass", lambda: second_pass(DDP()))
    for name in problem.OPTIMIZERS:
        for kernel in ("auto", "ops"):
            report.add(
                f"fsdp {name} {kernel}", lambda n=name, k=kernel: trained(fsdp(), n, kernel=k)
            )
    for name in ("tensor_clip", "two_clips"):
        report.add(f"fsdp {name} native", lambda n=name: trained(fsdp(), n, kernel="native"))
    unsharded = dist.init_device_mesh("cpu", (2, 1), mesh_dim_names=("replicate", "shard"))
    report.add("fsdp other mesh", lambda: scenarios.resumed(FSDP(unsharded), "fsdp.0.safetensors"))
    for adapter in TorchLoop.ADAPTERS:
        report.add(f"fsdp {adapter}", partial(sharded_checkpoint, adapter, mesh))
    for name in problem.RECIPES:
        report.add_recipe("fsdp", fsdp, name)
    for adapter in TorchLoop.RECIPES:
        report.add_if_wanted(f"fsdp {adapter}", partial(sharded_checkpoint, adapter, mesh))
    for kind in ("Muon", "Adafactor"):
        for axis in (0, 1):
            name = f"fsdp attention {kind} {axis}"
            report.add_if_wanted(name, partial(attention, kind, mesh, axis))
        for kernel in ("generated", "native"):
            report.add_refusal(
                f"fsdp {kind} {kernel}",
                lambda n=f"{kind} global", k=kernel: trained(fsdp(), n, kernel=k),
            )
    matrix_rules.add_to(report, mesh)
    report.add("fsdp slots", lambda: slot_shards(fsdp()))
    report.add("fsdp bare clip", lambda: bare_clip(fsdp()))
    report.add("fsdp after evaluation", lambda: after_evaluation(fsdp()))
    report.add("fsdp one shard", lambda: nan_in_one_shard(fsdp(), "skip"))
    report.add("fsdp partial sums", lambda: partial_sums(mesh))
    report.add("fsdp new strides", lambda: new_strides(mesh))
    report.add("fsdp pieces", lambda: shards_in_pieces(mesh))
    report.add("fsdp pieces int8", lambda: shards_in_pieces(mesh, slot_dtype="int8"))
    report.add("fsdp bfloat16", lambda: half_precision(mesh))
    for kernel in ("auto", "ops"):
        report.add(f"fsdp small slots {kernel}", partial(small_slots, mesh, "bfloat16", kernel))
        report.add(
            f"fsdp int8 AdamW {kernel}", partial(eight_bits, mesh, unsharded, "AdamW", kernel)
        )
    report.add("fsdp int8 Muon auto", partial(eight_bits, mesh, unsharded, "Muon", "auto"))
    report.add_refusal("ddp in backward", lambda: in_backward(DDP()))
    report.add_refusal("fsdp raise", lambda: nan_in_one_shard(fsdp(), "raise"))
    report.add_refusal("fsdp generated", lambda: trained(fsdp(), kernel="generated"))
    report.add_refusal("fsdp gathered", lambda: gathered_weights(fsdp()))
    report.add_refusal(
        "fsdp plain gradient",
        lambda: tlx_optim.SGD().apply_gradients([(torch.ones(5), fsdp().weights["b1"])]),
    )
    old = FullyShardedDataParallel(Network(), device_id=torch.device("cpu"), use_orig_params=True)
    report.add_refusal("fsdp first version", lambda: tlx_optim.SGD(params=list(old.parameters())))
    for kind, options in [("ScheduleFreeAdamW", {}), ("AdamW", {"ema": 0.5})]:
        report.add(f"fsdp eval mode {kind}", partial(eval_mode, mesh, kind, eps=1e-3, **options))
    for name, case in PARTITIONED.items():
        report.add(f"zero {name}", partial(partitioned, *case))
    for name, case in NOT_PARTITIONED.items():
        report.add_refusal(f"zero {name}", partial(partitioned_loop, *case))
    report.add_refusal("zero later clip", partitioned_with_a_later_clip)
    report.write(dist.get_rank())
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
