from functools import partial

import torch

from benchmarks.peers.timm_optim import timm_optimizer

UNFUSED = {"loop": {"foreach": False}, "foreach": {"foreach": True}}
ALL_MODES = {**UNFUSED, "fused": {"fused": True}}


def _builders(name):
    if name == "Lamb":
        return {
            "timm": partial(
                timm_optimizer("Lamb"), always_adapt=True, max_grad_norm=None, weight_decay=0
            )
        }
    if name == "Adan":
        return {
            f"timm {mode}": partial(timm_optimizer("Adan"), **options)
            for mode, options in UNFUSED.items()
        }
    if name == "Lion":
        return {f"timm {x}": partial(timm_optimizer("Lion"), **y) for x, y in UNFUSED.items()}
    if name == "ScheduleFreeAdamW":
        return {mode: partial(_schedule_free, **options) for mode, options in UNFUSED.items()}
    if name == "Prodigy":
        from prodigyopt import Prodigy

        # With slice_p it estimates its step size from every 11th value, as its authors advise.
        return {"exact": Prodigy, "slice_p=11": partial(Prodigy, slice_p=11)}
    build = (
        partial(torch.optim.SGD, momentum=0.9) if name == "Momentum" else getattr(torch.optim, name)
    )
    modes = ALL_MODES if name in ("SGD", "Momentum", "Adagrad", "Adam", "AdamW") else UNFUSED
    decay = 0.01 if name == "AdamW" else 0.0
    return {mode: partial(build, weight_decay=decay, **options) for mode, options in modes.items()}


def _schedule_free(params, **options):
    from schedulefree import AdamWScheduleFree

    optimizer = AdamWScheduleFree(params, **options)
    optimizer.train()
    return optimizer


def parameters(weights, grads):
    params = [torch.nn.Parameter(torch.tensor(array)) for array in weights]
    for param, grad in zip(params, grads):
        param.grad = torch.tensor(grad)
    return params


def modes(name, weights, grads):
    return {
        mode: build(parameters(weights, grads), lr=1e-3).step
        for mode, build in _builders(name).items()
    }


def wait():
    pass
