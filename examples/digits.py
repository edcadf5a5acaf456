"""Train a small CNN on scikit-learn's digits. Only the model, in models/, knows the framework.

TL_BACKEND=paddle python examples/digits.py adan
"""

import argparse
import os

import models
import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import trange

import tlx_optim

BATCH = 64
#: For the optimizers that want something other than a learning rate of 0.005.
SETTINGS = {
    "sgd": {"lr": 0.3},
    "momentum": {"lr": 0.05, "momentum": 0.9},
    "adagrad": {"lr": 0.2},
    "adadelta": {"lr": 1.0, "eps": 1e-5},
    "ftrl": {"lr": 0.02, "initial_accumulator_value": 1e-8},
    "lamb": {"lr": 0.02},
    "lars": {"lr": 3.0},
}


class Task:
    """The data, and the model with the same first weights on every framework."""

    def __init__(self, framework=None):
        self.backend = tlx_optim.get_backend(framework or os.environ.get("TL_BACKEND") or "torch")
        self._net = models.written_in(self.backend.name)
        self.model, self.weights = self._net.build()
        tlx_optim.load(models.START, None, self.model, layouts=models.layouts(self.backend.name))
        digits = load_digits()
        images = (digits.images[:, None] / 16).astype("float32")
        self._images, self._test_images, self._labels, self._test_labels = train_test_split(
            images, digits.target, test_size=0.2, random_state=0
        )
        self._rng = np.random.default_rng(0)

    def loss(self, size=BATCH):
        """The loss on the next random batch."""
        batch = self._rng.choice(len(self._images), size, replace=False)
        return self._net.loss(self.model, self._images[batch], self._labels[batch])

    def accuracy(self):
        return np.mean(self._net.predict(self.model, self._test_images) == self._test_labels)


def train(task, name, steps):
    settings = {"lr": 0.005, **SETTINGS.get(name, {})}
    lr = settings.pop("lr")
    # Ftrl's weights are proportional to its learning rate, so that must not decay to 0.
    schedule = tlx_optim.lr.CosineAnnealingDecay(lr, steps, eta_min=lr if name == "ftrl" else 0)
    opt = tlx_optim.create(name, lr=schedule, grad_clip=tlx_optim.ClipByGlobalNorm(1.0), **settings)
    losses = []
    for _ in (progress := trange(steps, desc=f"{name} on {task.backend.name}")):
        loss, grads = opt.value_and_gradient(task.loss, task.weights)
        opt.apply_gradients(zip(grads, task.weights))
        schedule.step()
        losses.append(task.backend.to_numpy(loss).item())
        progress.set_postfix(loss=f"{losses[-1]:.4f}", refresh=False)
    print(opt.explain())
    return losses


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "optimizer", nargs="?", default="adam", type=str.lower, choices=tlx_optim.list_optimizers()
    )
    parser.add_argument("--steps", type=int, default=300)
    options = parser.parse_args()
    task = Task()
    train(task, options.optimizer, options.steps)
    print(f"test accuracy: {task.accuracy():.1%}")
