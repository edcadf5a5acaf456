"""DeepSpeed's ZeRO stages, against torch.optim under the same engine."""

from functools import partial

import deepspeed
import torch
import torch.distributed as dist

import tlx_optim
import tlx_optim.torch as optim
from tests.distributed import problem
from tests.distributed.on_torch import Network
from tests.distributed.scenarios import Report, refusal


def two_groups(model):
    weights = list(model.parameters())
    return [{"params": weights[::2]}, {"params": weights[1::2], "weight_decay": 0.0, "lr": 0.03}]


def adamw(model, library=optim, **options):
    return library.AdamW(two_groups(model), 0.1, weight_decay=0.1, **options)


#: Each as ours and as torch's.
ELEMENTWISE = {
    "AdamW": adamw,
    "to_native": lambda model, library=optim: (
        tlx_optim.to_native(tlx_optim.AdamW(0.1, weight_decay=0.1, params=two_groups(model)))
        if library is optim
        else adamw(model, library)
    ),
    "SGD": lambda model, library=optim: library.SGD(two_groups(model), 0.1, momentum=0.9),
    "NAdam": lambda model, library=optim: library.NAdam(two_groups(model), 0.1),
}
REFUSED = {
    "Muon": optim.Muon,
    "Muon in the second group": lambda model: optim.AdamW(
        tlx_optim.groups(model, {"*.weight": {"optimizer": "Muon"}})
    ),
    "Adafactor": optim.Adafactor,
    "Lamb": optim.Lamb,
    "LARS": optim.LARS,
    "ScheduleFreeAdamW": optim.ScheduleFreeAdamW,
    "max_grad_norm": partial(optim.Adan, max_grad_norm=1.0),
    "ClipGradByNorm": partial(adamw, grad_clip=tlx_optim.ClipGradByNorm(1.0)),
    "ClipByGlobalNorm": partial(adamw, grad_clip=tlx_optim.ClipByGlobalNorm(1.0)),
    "on_nonfinite": partial(adamw, on_nonfinite="skip"),
    "ema": partial(adamw, ema=0.9),
    "stats": partial(adamw, stats=True),
    "a schedule": lambda model: tlx_optim.to_native(
        tlx_optim.AdamW(tlx_optim.lr.ExponentialDecay(0.1, 0.5), params=two_groups(model))
    ),
}


class Run:
    def __init__(self, stage, build):
        self.model = Network()
        optimizer = build(self.model)
        config = {
            "train_micro_batch_size_per_gpu": 4,
            "gradient_clipping": 0.5,
            "zero_allow_untested_optimizer": True,
            # Under stage 3, several shards then take turns in one group.
            "zero_optimization": {"stage": stage, "sub_group_size": 2},
        }
        self.engine, *_ = deepspeed.initialize(model=self.model, optimizer=optimizer, config=config)
        self.optimizer = optimizer

    def train(self, steps):
        for batch in map(torch.tensor, problem.BATCHES[list(steps)]):
            self.engine.backward(self.engine(batch.chunk(2)[dist.get_rank()]))
            self.engine.step()
            for group in self.optimizer.param_groups:
                group["lr"] *= 0.8
            if hasattr(self.optimizer, "eval"):  # As the Trainer does.
                self.optimizer.eval()
                self.optimizer.train()
        return self

    def weights(self):
        with deepspeed.zero.GatheredParameters(list(self.model.parameters())):
            return [weight.detach().numpy().copy() for weight in self.model.parameters()]


def compared(stage, name):
    build, folder = ELEMENTWISE[name], f"{name} {stage}"
    rest = range(problem.SAVED_AT, problem.STEPS)
    run = Run(stage, build).train(range(problem.SAVED_AT))
    run.engine.save_checkpoint(folder)
    (resumed := Run(stage, build)).engine.load_checkpoint(folder)
    return {
        "unbroken": run.train(rest).weights(),
        "resumed": resumed.train(rest).weights(),
        "torch": Run(stage, partial(build, library=torch.optim))
        .train(range(problem.STEPS))
        .weights(),
    }


def refused(stage, build):
    run = Run(stage, build)
    return refusal(lambda: run.train([0])), run.weights()


def main():
    # Plain gloo. Its faster way between CPUs would first be compiled, which takes a minute.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed("gloo")
    report = Report()
    for stage in (1, 2, 3):
        for name in ELEMENTWISE:
            report.add(f"deepspeed {stage} {name}", partial(compared, stage, name))
        for name, build in REFUSED.items():
            report.add(f"deepspeed {stage} {name}", partial(refused, stage, build))
    report.write(dist.get_rank())
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
