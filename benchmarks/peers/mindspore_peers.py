import mindspore
from mindspore import nn

from tlx_optim.backends.mindspore.private import wait

__all__ = ["modes", "wait"]

CLASSES = {"RMSprop": "RMSProp", "Adamax": "AdaMax", "AdamW": "AdamWeightDecay"}
OPTIONS = {"Momentum": {"momentum": 0.9}, "AdamW": {"weight_decay": 0.01}}


def _step(name, weights, grads, jit):
    params = [mindspore.Parameter(mindspore.Tensor(a), name=f"w{i}") for i, a in enumerate(weights)]
    tensors = tuple(mindspore.Tensor(array) for array in grads)
    build = getattr(nn, CLASSES.get(name, name))
    optimizer = build(params, learning_rate=1e-3, **OPTIONS.get(name, {}))

    def apply(*tensors):
        return optimizer(tensors)

    run = mindspore.jit(apply) if jit else apply
    return lambda: run(*tensors)


def modes(name, weights, grads):
    # MindSpore has no Adan, and no Lamb kernel for the CPU.
    if name in ("Adan", "Lamb"):
        return {}
    return {"eager": _step(name, weights, grads, False), "jit": _step(name, weights, grads, True)}
