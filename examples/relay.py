"""One training run, handed from PyTorch to TensorFlow to Paddle to MindSpore to JAX to MLX.

Each framework trains the same CNN on the 8x8 digits in a process of its own, and gets nothing from
the one before but a checkpoint. The plot shows the loss over that of an unbroken PyTorch run.

    python examples/relay.py --plot relay.png

Needs the six frameworks, scikit-learn and matplotlib. The models are in models/.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import models
import numpy as np

import tlx_optim

FRAMEWORKS = ["torch", "tensorflow", "paddle", "mindspore", "jax", "mlx"]


def train(framework, folder, stop, total):
    """Resume the run in `folder` if there is one, train up to step `stop`, and save."""
    net = models.written_in(framework)
    model, weights = net.build()
    schedule = tlx_optim.lr.CosineAnnealingDecay(3e-3, T_max=total)
    opt = tlx_optim.AdamW(lr=schedule, weight_decay=0.01)
    layouts = models.layouts(framework)

    checkpoint = folder / "run.safetensors"
    if checkpoint.exists():
        print(tlx_optim.load(checkpoint, opt, model, layouts=layouts), end="\n\n")

    digits = np.load(folder.parent / "digits.npz")
    images, labels = digits["images"], digits["labels"]
    losses = []
    while opt.iterations < stop:
        batch = np.random.default_rng(opt.iterations).choice(len(images), 64, replace=False)
        loss, grads = opt.value_and_gradient(
            lambda batch=batch: net.loss(model, images[batch], labels[batch]), weights
        )
        opt.apply_gradients(zip(grads, weights))
        schedule.step()
        losses.append(float(loss.numpy() if framework == "tensorflow" else loss.item()))

    tlx_optim.save(checkpoint, opt, model, layouts=layouts)
    (folder / f"{framework}.json").write_text(json.dumps(losses))


def in_new_process(framework, folder, stop, total):
    folder.mkdir(exist_ok=True)
    leg = ["--leg", framework, str(folder), str(stop), str(total)]
    subprocess.run([sys.executable, __file__, *leg], check=True)
    return json.loads((folder / f"{framework}.json").read_text())


def plot(path, unbroken, legs):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 5), layout="constrained")
    top, bottom = figure.subplots(2, sharex=True, height_ratios=(2, 1))
    top.semilogy(unbroken, color="0.8", linewidth=5, label="torch, unbroken")
    start = 0
    for framework, losses in legs.items():
        steps = np.arange(start, start + len(losses))
        top.semilogy(steps, losses, linewidth=1.3, label=framework)
        bottom.plot(steps, np.abs(np.subtract(losses, np.take(unbroken, steps))), linewidth=1)
        start += len(losses)
    top.set(title="One run, six frameworks", ylabel="training loss")
    top.legend(frameon=False)
    bottom.set(xlabel="step", ylabel="gap to unbroken")
    figure.savefig(path, dpi=110)


def relay(steps, plot_path):
    from sklearn.datasets import load_digits

    total = steps * len(FRAMEWORKS)
    with tempfile.TemporaryDirectory() as name:
        folder, digits = Path(name), load_digits()
        images = (digits.images[:, None] / 16).astype("float32")
        np.savez(folder / "digits.npz", images=images, labels=digits.target)
        unbroken = in_new_process("torch", folder / "unbroken", total, total)
        legs = {
            framework: in_new_process(framework, folder / "relay", steps * (index + 1), total)
            for index, framework in enumerate(FRAMEWORKS)
        }
    losses = np.concatenate(list(legs.values()))
    print(f"loss: {losses[0]:.4f} -> {losses[-1]:.4f} in {total} steps")
    print(f"largest gap to the unbroken run: {np.abs(losses - unbroken).max():.1e}")
    plot(plot_path, unbroken, legs)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=50, help="steps in each framework")
    parser.add_argument("--plot", default="relay.png")
    parser.add_argument("--leg", nargs=4, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.leg:
        framework, folder, stop, total = options.leg
        train(framework, Path(folder), int(stop), int(total))
    else:
        relay(options.steps, options.plot)
