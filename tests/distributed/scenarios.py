"""What the replicas of every framework go through."""

import io
import pickle
import runpy
import sys
import traceback
from contextlib import nullcontext, redirect_stdout
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

import tlx_optim
from tests.distributed import problem
from tests.distributed.problem import BATCHES, POISONED, SAVED_AT, STEPS
from tests.helpers.support import is_quick_run

EXAMPLE = Path(__file__).parents[2] / "examples" / "data_parallel.py"


class Replicas:
    """The network on two replicas. Each framework fills in `weights`, `loss` and `reductions`."""

    rank = 0
    no_sync = nullcontext

    def __init__(self, backend):
        self.backend = tlx_optim.get_backend(backend)

    def stepper(self, step):
        """A function of a whole batch, which calls `step` with each replica's half."""
        return lambda batch: step(self.backend.from_numpy(np.split(batch, 2)[self.rank]))

    def copies(self):
        """The weights of each replica in this process."""
        return [[self.backend.to_numpy(weight) for weight in self.weights.values()]]


def pairs(replicas, opt, batch):
    weights = list(replicas.weights.values())
    opt.apply_gradients(zip(opt.gradient(lambda: replicas.loss(batch), weights), weights))


def recorded(replicas, opt, batch):
    with opt.record():
        loss = replicas.loss(batch)
    opt.gradient(loss)
    opt.apply_gradients()


def accumulated(replicas, opt, batch):
    with replicas.no_sync():
        opt.backward(lambda: replicas.loss(batch[:1]) / 4)
        opt.backward(lambda: replicas.loss(batch[1:2]) / 4)
    opt.step(lambda: replicas.loss(batch[2:]) / 2)


def clipped_by_hand(replicas, opt, batch):
    """With no `no_sync`, so that a framework that averages in every backward pass does."""
    opt.backward(lambda: replicas.loss(batch[:2]) / 2)
    opt.backward(lambda: replicas.loss(batch[2:]) / 2)
    opt.clip_grad_norm(0.5)
    opt.step()


def train(replicas, opt, style=pairs, steps=range(STEPS), batches=BATCHES):
    step = replicas.stepper(lambda batch: style(replicas, opt, batch))
    for index in steps:
        before = replicas.reductions()
        step(batches[index])
        opt.lr.step()
    return {
        "copies": replicas.copies(),
        "state": opt.state_dict(),
        "grad_norm": opt.grad_norm,
        "reductions": None if before is None else replicas.reductions() - before,
        "explain": opt.explain(),
    }


def trained(replicas, optimizer="lamb", style=pairs, batches=BATCHES, **options):
    opt = problem.build(optimizer, replicas.weights, **options)
    return train(replicas, opt, style, batches=batches)


def _by_hand(replicas):
    opt = problem.build("lamb", replicas.weights)
    opt.grad_clip = None
    return train(replicas, opt, clipped_by_hand)


def _poisoned(replicas, style, **options):
    batches = BATCHES.copy()
    batches[POISONED, -1, 0] = np.nan  # In the second replica's half alone.
    return trained(replicas, style=style, batches=batches, **options)


def _saved(replicas, name):
    opt = problem.build("lamb", replicas.weights)
    train(replicas, opt, steps=range(SAVED_AT))
    tlx_optim.save(f"{name}.{replicas.rank}.safetensors", opt, replicas.weights)
    return Path(f"{name}.0.safetensors").exists()


def resumed(replicas, path):
    opt = problem.build("lamb", replicas.weights)
    tlx_optim.load(path, opt, replicas.weights)
    return train(replicas, opt, steps=range(SAVED_AT, STEPS))


def recipe(make, optimizer, path):
    """Evaluate the averages and save halfway. Then go on, and also resume in new replicas."""
    replicas, rest = make(), range(SAVED_AT, STEPS)
    opt = problem.build(optimizer, replicas.weights)
    train(replicas, opt, steps=range(SAVED_AT))
    losses = [replicas.evaluate(BATCHES[0])]
    with opt.averaged():
        losses.append(replicas.evaluate(BATCHES[0]))
        averages = replicas.copies()
    losses.append(replicas.evaluate(BATCHES[0]))
    tlx_optim.save(path, opt, replicas.weights)
    result = train(replicas, opt, steps=rest) | {"stats": opt.stats()}
    replicas = make()
    opt = problem.build(optimizer, replicas.weights)
    tlx_optim.load(path, opt, replicas.weights)
    resumed = train(replicas, opt, steps=rest)
    return result | {"losses": losses, "averages": averages, "resumed": resumed}


class Report:
    """Results by name, written to the current folder. An exception is a result too."""

    def __init__(self):
        self._results = {}

    def add(self, name, action):
        try:
            self._results[name] = action()
        except Exception as error:
            self._results[name] = RuntimeError("".join(traceback.format_exception(error)))

    def add_refusal(self, name, action):
        self.add(name, lambda: refusal(action))

    def add_common(self, name, make):
        """`make()` gives new `Replicas`."""
        for optimizer in ("lamb", "sgd"):
            self.add(f"{name} {optimizer}", lambda each=optimizer: trained(make(), each))
        self.add(f"{name} recorded", lambda: trained(make(), style=recorded))
        self.add(f"{name} accumulated", lambda: trained(make(), style=accumulated))
        self.add(f"{name} clipped_by_hand", lambda: _by_hand(make()))
        self.add(f"{name} skip", lambda: _poisoned(make(), pairs, on_nonfinite="skip"))
        self.add(f"{name} loss_scale", lambda: _poisoned(make(), accumulated, loss_scale="dynamic"))
        self.add(f"{name} saved", lambda: _saved(make(), name))
        self.add(f"{name} resumed", lambda: resumed(make(), "one_process.safetensors"))

    def add_if_wanted(self, name, action):
        if not (is_quick_run() and problem.is_exhaustive(name)):
            self.add(name, action)

    def add_recipe(self, name, make, optimizer):
        name = f"{name} {optimizer}"
        self.add_if_wanted(name, lambda: recipe(make, optimizer, f"{name}.safetensors"))

    def add_example(self, name):
        def run():
            sys.argv = [str(EXAMPLE), name]
            with redirect_stdout(io.StringIO()) as printed:
                runpy.run_path(str(EXAMPLE), run_name="__main__")
            return printed.getvalue().splitlines()[-1], load_file("line.safetensors")

        self.add(f"example {name}", run)

    def write(self, rank):
        Path(f"report.{rank}.pickle").write_bytes(pickle.dumps(self._results))


def refusal(action):
    try:
        action()
    except (ValueError, TypeError, RuntimeError) as error:
        return str(error)
    return "nothing was raised"
