"""Draw the loss curves of every installed framework: with its own RMSprop, and with ours.

    python examples/compare.py --plot curves.png

All get the same model, first weights, batches and settings. MLX's own RMSprop has no momentum and
no decay, so it cannot take those settings, and only ours runs there.
"""

import argparse

import numpy as np
from digits import Task
from matplotlib.figure import Figure

import tlx_optim

LR, RHO, MOMENTUM, EPS, DECAY = 3e-4, 0.99, 0.9, 1e-6, 0.01


def ours(weights):
    opt = tlx_optim.RMSprop(LR, RHO, MOMENTUM, EPS, weight_decay=DECAY)
    return lambda grads: opt.apply_gradients(zip(grads, weights))


def by_grad_attribute(optimizer, weights):
    def step(grads):
        for weight, grad in zip(weights, grads):
            weight.grad = grad
        optimizer.step()

    return step


def own_torch(weights):
    from torch.optim import RMSprop

    return by_grad_attribute(RMSprop(weights, LR, RHO, EPS, DECAY, MOMENTUM), weights)


def own_tensorflow(weights):
    from keras.optimizers import RMSprop

    optimizer = RMSprop(LR, RHO, MOMENTUM, EPS, weight_decay=DECAY)
    return lambda grads: optimizer.apply(grads, weights)


def own_paddle(weights):
    from paddle.optimizer import RMSProp

    optimizer = RMSProp(LR, RHO, EPS, MOMENTUM, parameters=weights, weight_decay=DECAY)
    return by_grad_attribute(optimizer, weights)


def own_mindspore(weights):
    from mindspore.nn import RMSProp

    optimizer = RMSProp(weights, LR, RHO, MOMENTUM, EPS, weight_decay=DECAY)
    return lambda grads: optimizer(tuple(grads))


# MindSpore comes first: it cannot be imported after Paddle.
OWN = {
    "mindspore": own_mindspore,
    "torch": own_torch,
    "tensorflow": own_tensorflow,
    "paddle": own_paddle,
}


def curve(framework, build, steps):
    task = Task(framework)
    step, differentiator, losses = build(task.weights), tlx_optim.SGD(backend=framework), []
    for _ in range(steps):
        loss, grads = differentiator.value_and_gradient(task.loss, task.weights)
        step(grads)
        losses.append(task.backend.to_numpy(loss).item())
    return losses


def compare(steps, path):
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    panels = {
        "each framework's own RMSprop": OWN,
        "tlx_optim.RMSprop": dict.fromkeys([*OWN, "mlx"], ours),
    }
    for axes, (title, builders) in zip(figure.subplots(1, 2, sharey=True), panels.items()):
        frameworks = [name for name in builders if name in tlx_optim.available_backends()]
        if not frameworks:
            continue
        curves = [curve(name, builders[name], steps) for name in frameworks]
        for name, losses, width in zip(frameworks, curves, (6, 4.5, 3, 1.8, 0.8)):
            axes.semilogy(losses, label=name, linewidth=width)
        gap = np.ptp(curves, axis=0).max()
        axes.set(title=f"{title}: up to {gap:.2g} apart", xlabel="step")
        print(f"{title}: the losses are up to {gap:.2g} apart")
    figure.axes[0].set_ylabel("training loss")
    figure.axes[1].legend(frameon=False)
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--plot", default="curves.png")
    options = parser.parse_args()
    compare(options.steps, options.plot)
