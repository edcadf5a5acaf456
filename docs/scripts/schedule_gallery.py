"""Draws docs/images/schedules.png. Run: python docs/scripts/schedule_gallery.py"""

import io
from pathlib import Path

from matplotlib import pyplot
from PIL import Image

from tlx_optim import lr

STEPS = 100
SCHEDULES = [
    lr.Constant(1),
    lr.Linear(1, 0.2, 70),
    lr.StepDecay(1, 25, 0.5),
    lr.MultiStepDecay(1, [50, 80], 0.3),
    lr.PiecewiseDecay([20, 60], [0.4, 1, 0.1]),
    lr.ExponentialDecay(1, 0.97),
    lr.NaturalExpDecay(1, 0.06),
    lr.InverseTimeDecay(1, 0.1),
    lr.PolynomialDecay(1, 80, power=0.5),
    lr.LambdaDecay(1, lambda step: abs(step % 50 - 25) / 25),
    lr.CosineAnnealingDecay(1, 100),
    lr.CosineAnnealingWarmRestarts(1, 14, 2),
    lr.OneCycle(1, 100),
    lr.NoamDecay(1, 16, 4),
    lr.LinearWarmup(lr.CosineAnnealingDecay(1, 80), 20, 0, 1),
    lr.WarmupStableDecay(1, 10, 55, 30),
    lr.MultiStepLRWarmup(1, [50, 80], 0.3, 20),
    lr.CosineAnnealingLRWarmup(1, 100, 0, 20),
    lr.SchedulerWrapper("poly", 1, 100, warmup_epochs=20),
    lr.Composed([lr.CosineAnnealingWarmRestarts(1, 25), lr.Linear(1, 0, 120)]),
    lr.Sequential([lr.Linear(0, 1, 10), 1, lr.Linear(1, 0, 25)], [10, 75]),
    lr.Repeat(lr.Linear(1, 0.2, 20), 33),
]


def plateau_values():
    """The plateau's answer to a loss that stops falling at step 30."""
    plateau, values = lr.ReduceOnPlateau(1, factor=0.5, patience=15), []
    for step in range(STEPS):
        values.append(plateau())
        plateau.step(max(30 - step, 1))
    return values


def main():
    pyplot.rcParams.update({"font.size": 9, "axes.titlesize": 9.5})
    figure, grid = pyplot.subplots(6, 4, figsize=(10, 9), layout="constrained")
    axes = list(grid.flat)
    for schedule in SCHEDULES:
        lr.plot(schedule, STEPS, ax=axes.pop(0)).set_title(type(schedule).__name__)
    axes[0].plot(plateau_values())
    axes[0].set_title("ReduceOnPlateau")
    for ax in axes[1:]:
        ax.remove()
    for ax in figure.axes:
        ax.set(xlabel="", ylabel="", ylim=(-0.05, 1.05), xticks=[0, 50, 100], yticks=[0, 1])
        ax.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("step")
    figure.supylabel("learning rate")

    drawn = io.BytesIO()
    figure.savefig(drawn, dpi=90)
    small = Image.open(drawn).convert("RGB").quantize(32, Image.Quantize.FASTOCTREE)
    small.save(Path(__file__).parents[1] / "images" / "schedules.png", optimize=True)


if __name__ == "__main__":
    main()
