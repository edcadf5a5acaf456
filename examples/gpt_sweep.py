"""Give Muon and AdamW the same learning rates on the GPT of gpt.py, and draw the best of each.

python examples/gpt_sweep.py --plot gpt.png
"""

import argparse

import gpt
import numpy as np
from matplotlib.figure import Figure

NAMES = {"muon": "Muon", "adamw": "AdamW"}
RATES = (0.002, 0.005, 0.012, 0.03)


def sweep(steps, seeds, path, rates=RATES, **sizes):
    text = gpt.python_docs()

    def run(name, lr, seed=0):
        task = gpt.Task(text, seed=seed, **sizes)
        rows = np.array(gpt.train(task, name, steps, lr)["held_out"])
        print(f"{name}, lr {lr}, seed {seed}: {rows[-1, 1]:.3f}, EMA {rows[-1, 2]:.3f}", flush=True)
        return rows

    figure = Figure(figsize=(9, 3.6), layout="constrained")
    curves, ends = figure.subplots(1, 2, width_ratios=(3, 2))
    for (name, label), color in zip(NAMES.items(), ("C0", "C1")):
        runs = {lr: run(name, lr) for lr in rates}
        last = {lr: rows[-1, 1] for lr, rows in runs.items()}
        best = min(last, key=last.get)
        # Other seeds show whether the gap is more than chance.
        repeats = [run(name, best, seed)[-1, 1] for seed in range(1, seeds)]
        step, trained, averaged = runs[best].T
        curves.plot(step, trained, color, label=f"{label}, lr {best}")
        curves.plot(step, averaged, color, linestyle="--", label=f"{label}, EMA weights")
        ends.semilogx(rates, list(last.values()), color, marker="o")
        ends.plot([best] * len(repeats), repeats, f"{color}x")
    curves.set(title="the best rate of each", xlabel="step", ylabel="held-out loss")
    ends.set(title="at the end (x: other seeds)", xlabel="learning rate")
    ends.set_xticks(rates, map(str, rates))
    ends.minorticks_off()
    curves.legend(frameon=False)
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=gpt.STEPS)
    parser.add_argument("--seeds", type=int, default=3, help="how many to run at the best rates")
    parser.add_argument("--plot", default="gpt.png")
    options = parser.parse_args()
    sweep(options.steps, options.seeds, options.plot)
