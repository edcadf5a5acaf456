"""Fine-tune with warm-up, cosine decay, pattern groups and accumulation, on any framework.

TL_BACKEND=mindspore python examples/finetune.py
"""

from digits import Task

import tlx_optim
from tlx_optim.lr import CosineAnnealingDecay, LinearWarmup

UPDATES, WARM_UP, MICRO_BATCHES = 60, 10, 4


def pretrain(task):
    opt = tlx_optim.Momentum(0.05, 0.9, params=task.model)
    for _ in range(20):
        opt.step(task.loss)


def finetune(task):
    schedule = LinearWarmup(CosineAnnealingDecay(0.02, UPDATES - WARM_UP), WARM_UP, 0.0, 0.02)
    groups = tlx_optim.groups(
        task.model,
        {
            "*": {"lr_scale": 0.2},  # the backbone learns more slowly
            "fc?.bias": {"lr_scale": 0.2, "weight_decay": 0},
            "head.*": {},
            "head.bias": {"weight_decay": 0},
        },
    )
    opt = tlx_optim.AdamW(schedule, weight_decay=0.05, params=groups)
    losses = []
    for _ in range(UPDATES):
        parts = [opt.backward(lambda: task.loss(32) / MICRO_BATCHES) for _ in range(MICRO_BATCHES)]
        opt.clip_grad_norm(1.0)
        opt.step()
        schedule.step()
        losses.append(sum(task.backend.to_numpy(part).item() for part in parts))
    return losses


if __name__ == "__main__":
    task = Task()
    pretrain(task)
    losses = finetune(task)
    print(f"loss: {losses[0]:.4f} -> {losses[-1]:.4f}; test accuracy: {task.accuracy():.1%}")
