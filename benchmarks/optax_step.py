"""A jitted update and its compilation, against optax's, with weights and state donated.

    python -m benchmarks.optax_step
    python -m benchmarks.optax_step --form nnx.jit --optimizers AdamW

Above 1, ours is the faster. The forms are:

jax.jit        Both sides are `tx.update` and then `optax.apply_updates`.
nnx.Optimizer  Both sides are in an `nnx.Optimizer`, under `nnx.jit`.
nnx.jit        Optax's is as in the last form, and ours is the optimizer itself.
control        Both sides are optax's, which shows how far from 1 a ratio is by chance.
"""

import argparse
import statistics
import time
from functools import partial

import jax
import optax
from flax import nnx

import tlx_optim
from benchmarks.common import WORKLOADS, median_ms, workload
from benchmarks.step_time import HEADLINE

LR, DECAY = 1e-3, 0.01
#: Our class and settings, and optax's optimizer.
CASES = {
    "Momentum": ("Momentum", {"momentum": 0.9}, optax.sgd(LR, 0.9)),
    "Adam": ("Adam", {}, optax.adam(LR)),
    "RMSprop": ("RMSprop", {}, optax.rmsprop(LR)),
    "Adamax": ("Adamax", {}, optax.adamax(LR)),
    "Adadelta": ("Adadelta", {}, optax.adadelta(LR)),
    "Lamb": ("Lamb", {}, optax.lamb(LR)),
    "Adan": ("Adan", {}, optax.adan(LR)),
    "SGD": ("SGD", {}, optax.sgd(LR)),
    "Adagrad": ("Adagrad", {}, optax.adagrad(LR)),
    "AdamW": ("AdamW", {"weight_decay": DECAY}, optax.adamw(LR, weight_decay=DECAY)),
    "AdamW, clip": (
        "AdamW",
        {"weight_decay": DECAY, "grad_clip": tlx_optim.ClipByGlobalNorm(1.0)},
        optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(LR, weight_decay=DECAY)),
    ),
    "Nadam": ("Nadam", {}, optax.nadam(LR)),
    "RAdam": ("RAdam", {}, optax.radam(LR)),
    "Lion": ("Lion", {"weight_decay": DECAY}, optax.lion(LR, weight_decay=DECAY)),
    "LARS": ("LARS", {}, optax.lars(LR)),
    "Adafactor": ("Adafactor", {}, optax.adafactor(LR, min_dim_size_to_factor=1)),
    "Muon": ("Muon", {"use_muon": True}, optax.contrib.muon(LR)),
    "ScheduleFreeAdamW": ("ScheduleFreeAdamW", {}, optax.contrib.schedule_free_adamw(LR)),
    "AdEMAMix": ("AdEMAMix", {}, optax.contrib.ademamix(LR)),
    "Prodigy": ("Prodigy", {}, optax.contrib.prodigy(LR)),
}
FORMS = ("jax.jit", "nnx.Optimizer", "nnx.jit", "control")


def compiled(function, *args):
    """The compiled `function`, and the seconds that tracing and compiling it took."""
    jax.clear_caches()
    start = time.perf_counter()
    return function.lower(*args).compile(), time.perf_counter() - start


def under_jax_jit(tx, weights, grads):
    """A function that takes one step, and the seconds to compile it."""

    @jax.jit(donate_argnums=0)
    def update(held, grads):
        params, state = held
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    params, grads = ([jax.numpy.array(x) for x in each] for each in (weights, grads))
    # A copy, since the state of optax's Prodigy holds the first weights themselves.
    held = params, jax.tree.map(jax.numpy.copy, tx.init(params))
    update, seconds = compiled(update, held, grads)

    def step():
        nonlocal held
        held = update(held, grads)
        held[0][0].block_until_ready()  # All results are ready together.

    return step, seconds


def under_nnx_jit(optimizer_of, weights, grads):
    """Likewise. `optimizer_of(model)` gives an `nnx.Optimizer`, or one of ours."""

    @nnx.jit(donate_argnums=(0, 1))
    def update(model, optimizer, grads):
        if isinstance(optimizer, nnx.Optimizer):
            optimizer.update(model, jax.tree.structure(nnx.state(model)).unflatten(grads))
        else:
            optimizer.apply_gradients(zip(grads, model))

    model = nnx.List([nnx.Param(jax.numpy.array(x)) for x in weights])
    optimizer, grads = optimizer_of(model), list(map(jax.numpy.array, grads))
    update, seconds = compiled(update, model, optimizer, grads)

    def step():
        update(model, optimizer, grads)
        model[0].get_value().block_until_ready()

    return step, seconds


def in_nnx_optimizer(tx):
    def init(params):
        return jax.tree.map(jax.numpy.copy, tx.init(params))

    return partial(nnx.Optimizer, tx=optax.GradientTransformation(init, tx.update), wrt=nnx.Param)


def new_step(form, side, case, arrays):
    name, settings, tx = CASES[case]
    create = partial(tlx_optim.create, name, LR, backend="jax", **settings)
    if (form, side) == ("nnx.jit", "ours"):
        return under_nnx_jit(lambda model: create(params=model), *arrays)
    if side == "ours" and form != "control":
        tx = tlx_optim.to_native(create())
    if form.startswith("nnx"):
        return under_nnx_jit(in_nnx_optimizer(tx), *arrays)
    return under_jax_jit(tx, *arrays)


def measure(form, case, arrays, sides, rounds):
    """Milliseconds for a step of optax's and of ours, and the seconds to compile each."""
    steps, seconds = {}, {}
    for side in sides:
        steps[side], seconds[side] = new_step(form, side, case, arrays)
    ms = median_ms(steps, rounds=rounds)
    return ms["optax"], ms["ours"], seconds["optax"], seconds["ours"]


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--form", choices=FORMS, default=FORMS[0])
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--optimizers", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--compilations", type=int, default=4, help="to take the median of")
    options = parser.parse_args()
    for size in options.workloads:
        arrays, ratios = workload(size), {}
        for case in options.optimizers:
            # Of two equal programs, the one compiled first can be a tenth faster: take turns.
            orders = [("optax", "ours"), ("ours", "optax")] * options.compilations
            rounds = 1 if (size, case) == ("large", "Muon") else 5
            runs = [
                measure(options.form, case, arrays, sides, rounds)
                for sides in orders[: options.compilations]
            ]
            their_ms, our_ms, their_seconds, our_seconds = map(statistics.median, zip(*runs))
            ratios[case] = statistics.median(theirs / ours for theirs, ours, *_ in runs)
            print(
                f"{size:6}{case:18} step {their_ms:7.2f} ms, ours {our_ms:7.2f} ms, "
                f"{ratios[case]:5.2f}x   compile {their_seconds:5.2f} s, "
                f"ours {our_seconds:5.2f} s, {our_seconds / their_seconds:4.2f} times as long",
                flush=True,
            )
        if ratios.keys() >= set(HEADLINE):
            mean = statistics.geometric_mean(map(ratios.get, HEADLINE))
            print(f"{size}: geometric mean {mean:.2f}x")


if __name__ == "__main__":
    main()
