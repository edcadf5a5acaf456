"""Train a small GPT on characters. Only the model, in gpt_models/, knows the framework.

TL_BACKEND=paddle python examples/gpt.py --optimizer muon
"""

import argparse
import json
import os
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import gpt_models
import numpy as np
from safetensors.numpy import save_file
from tqdm import trange

import tlx_optim

STEPS, EVALUATE_EVERY, HELD_OUT_BATCHES = 800, 50, 16
#: The best of gpt_sweep.py.
RATES = {"muon": 0.012, "adamw": 0.005}


def python_docs():
    """The text of `help()`, (c) the Python Software Foundation, less what its topics repeat.

    A repeated paragraph could be both trained on and held out.
    """
    paragraphs = "\n\n".join(topics.values()).split("\n\n")
    return "\n\n".join({"".join(each.split()): each for each in paragraphs}.values())


def first_weights(rng, characters, context, width, depth):
    """With torch's names and layouts. The norms start alike in every framework."""
    shapes = {"tokens": (characters, width), "positions": (context, width)}
    dense = {"qkv": (3, 1), "out": (1, 1), "up": (4, 1), "down": (1, 4)}
    for block in range(depth):
        for name, (outputs, inputs) in dense.items():
            shapes[f"blocks.{block}.{name}"] = (outputs * width, inputs * width)
    shapes["head"] = (characters, width)
    return {f"{name}.weight": rng.normal(0, 0.02, x).astype("f4") for name, x in shapes.items()}


class Task:
    """The text and the model. A seed gives the same weights and batches on every framework."""

    def __init__(self, text, framework=None, seed=0, batch=16, context=64, width=64, depth=2):
        characters, tokens = np.unique([ord(each) for each in text], return_inverse=True)
        if len(tokens) < 10 * (context + 1):
            raise ValueError(f"the text needs {10 * (context + 1)} characters or more")
        self._training, held_out = np.split(tokens, [len(tokens) * 9 // 10])
        self._batch, self._window = batch, np.arange(context + 1)
        starts = np.linspace(0, len(held_out) - context - 1, HELD_OUT_BATCHES * batch, dtype=int)
        self._held_out = held_out[starts.reshape(-1, batch, 1) + self._window]
        self._rng = np.random.default_rng(seed)

        self.backend = tlx_optim.get_backend(framework or os.environ.get("TL_BACKEND") or "torch")
        self._net = gpt_models.written_in(self.backend.name)
        self.model = self._net.build(len(characters), context, width, depth, heads=4)
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "start.safetensors")
            save_file(first_weights(self._rng, len(characters), context, width, depth), path)
            tlx_optim.load(path, None, self.model, source="torch", skip=["*norm*"])

    def loss(self):
        """The loss on the next random batch."""
        starts = self._rng.integers(len(self._training) - self._window[-1], size=(self._batch, 1))
        return self._loss(self._training[starts + self._window])

    def held_out_loss(self):
        losses = [self.backend.to_numpy(self._loss(batch)) for batch in self._held_out]
        return float(np.mean(losses))

    def _loss(self, windows):
        return self._net.loss(self.model, windows[:, :-1].copy(), windows[:, 1:].copy())


def optimizer(name, model, schedule, **options):
    patterns = {"*norm*": {"weight_decay": 0}}
    if name == "muon":
        # Muon leaves the embeddings, the norms and the head to AdamW by itself.
        patterns |= {"*.qkv.*": {"split": 3}}
    return tlx_optim.create(
        name,
        lr=schedule,
        params=tlx_optim.groups(model, patterns),
        beta_2=0.99,
        weight_decay=0.1,
        grad_clip=tlx_optim.ClipByGlobalNorm(1.0),
        ema=0.95,
        **options,
    )


def schedule_for(name, steps, lr=None):
    warmup, decay = steps // 10, steps * 3 // 10
    return tlx_optim.lr.WarmupStableDecay(
        RATES[name] if lr is None else lr,
        warmup,
        steps - warmup - decay,
        decay,
        decay_type="linear",
    )


def train(task, name, steps, lr=None, **options):
    """Each step's training loss, and rows of (step, held-out loss, that of the EMA weights)."""
    schedule = schedule_for(name, steps, lr)
    opt = optimizer(name, task.model, schedule, **options)
    losses, held_out = [], []
    for step in (progress := trange(1, steps + 1, desc=f"{name} on {task.backend.name}")):
        losses.append(task.backend.to_numpy(opt.backward(task.loss)).item())
        opt.step()
        schedule.step()
        progress.set_postfix(loss=f"{losses[-1]:.4f}", refresh=False)
        if step % EVALUATE_EVERY == 0 or step == steps:
            trained = task.held_out_loss()
            with opt.averaged():
                held_out.append((step, trained, task.held_out_loss()))
    return {"losses": losses, "held_out": held_out}


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--optimizer", default="muon", type=str.lower, choices=RATES)
    parser.add_argument("--steps", type=int, default=STEPS)
    parser.add_argument("--lr", type=float, help=f"the highest rate; by default {RATES}")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--text", type=Path, help="a UTF-8 file; by default Python's documentation")
    parser.add_argument("--losses", type=Path, help="a JSON file to write the curves to")
    options = parser.parse_args(arguments)
    if options.steps < 1:
        parser.error("--steps must be at least 1")
    text = options.text.read_text("utf-8") if options.text else python_docs()
    run = train(Task(text, seed=options.seed), options.optimizer, options.steps, options.lr)
    for step, trained, averaged in run["held_out"]:
        print(f"step {step}: held-out loss {trained:.4f}, with the EMA weights {averaged:.4f}")
    if options.losses:
        options.losses.write_text(json.dumps(run))


if __name__ == "__main__":
    main()
