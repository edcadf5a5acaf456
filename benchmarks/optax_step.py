"""A jitted update and its compilation, against optax's, with weights and state donated.

    python -m benchmarks.optax_step

Both sides are `tx.update` and then `optax.apply_updates`. Above 1, ours is the faster.
"""

import argparse
import statistics
import time

import jax
import optax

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


def compiled_step(tx, weights, grads):
    """A function that takes one step, and the seconds that tracing and compiling it took."""

    @jax.jit(donate_argnums=0)
    def update(held, grads):
        params, state = held
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    params, grads = ([jax.numpy.array(x) for x in each] for each in (weights, grads))
    # A copy, since the state of optax's Prodigy holds the first weights themselves.
    held = params, jax.tree.map(jax.numpy.copy, tx.init(params))
    jax.clear_caches()
    start = time.perf_counter()
    compiled = update.lower(held, grads).compile()
    seconds = time.perf_counter() - start

    def step():
        nonlocal held
        held = compiled(held, grads)
        held[0][0].block_until_ready()  # All results are ready together.

    return step, seconds


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--optimizers", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--compilations", type=int, default=3, help="to take the median of")
    options = parser.parse_args()
    for size in options.workloads:
        arrays, ratios = workload(size), {}
        for case in options.optimizers:
            name, settings, theirs = CASES[case]
            ours = tlx_optim.to_native(tlx_optim.create(name, LR, backend="jax", **settings))
            steps, seconds = {}, {"optax": [], "ours": []}
            for side, tx in [("optax", theirs), ("ours", ours)] * options.compilations:
                steps[side], taken = compiled_step(tx, *arrays)
                seconds[side].append(taken)
            their_seconds, our_seconds = map(statistics.median, seconds.values())
            ms = median_ms(steps, rounds=3 if (size, case) == ("large", "Muon") else 15)
            ratios[case] = ms["optax"] / ms["ours"]
            print(
                f"{size:6}{case:18} step {ms['optax']:7.2f} ms, ours {ms['ours']:7.2f} ms, "
                f"{ms['optax'] / ms['ours']:5.2f}x   compile {their_seconds:5.2f} s, "
                f"ours {our_seconds:5.2f} s, {our_seconds / their_seconds:4.2f} times as long",
                flush=True,
            )
        if ratios.keys() >= set(HEADLINE):
            mean = statistics.geometric_mean(map(ratios.get, HEADLINE))
            print(f"{size}: geometric mean {mean:.2f}x")


if __name__ == "__main__":
    main()
