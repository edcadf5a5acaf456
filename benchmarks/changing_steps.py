"""AdamW on steps that are never the same twice, against the framework's own.

python -m benchmarks.changing_steps torch     # edits of every group, and random subsets
python -m benchmarks.changing_steps paddle    # random subsets
python -m benchmarks.changing_steps tensorflow
"""

import argparse
import itertools
import os

import numpy as np

import tlx_optim
from benchmarks.common import median_ms, random_arrays

SHAPE = (32, 32)


def report(title, times):
    theirs = {name: ms for name, ms in times.items() if not name.startswith("ours")}
    best = min(theirs.values())
    cells = [
        f"{name} {ms:.2f} ms" + ("" if name in theirs else f" ({best / ms:.2f}x)")
        for name, ms in times.items()
    ]
    print(f"{title}: {', '.join(cells)}", flush=True)


def torch_adamws(build):
    import torch

    modes = {"torch": {}, "torch foreach": {"foreach": True}, "torch fused": {"fused": True}}
    return {name: torch.optim.AdamW(build(), **options) for name, options in modes.items()}


def group_edits(count, with_decay):
    """Each group has a weight and a bias, and gets values of its own that never come again."""
    from benchmarks.peers.torch_peers import parameters

    def groups():
        shapes = [SHAPE, SHAPE[:1]] * count
        weights = parameters(random_arrays(shapes, 0), random_arrays(shapes, 1))
        return [{"params": weights[i : i + 2]} for i in range(0, len(weights), 2)]

    def edited(optimizer, step):
        values = (1e-3 + 1e-9 * i for i in itertools.count())

        def run():
            for group, value in zip(optimizer.param_groups, values):
                group["lr"] = value
                if with_decay:
                    group["weight_decay"] = 10 * value
            step()

        return run

    steps = {name: edited(each, each.step) for name, each in torch_adamws(groups).items()}
    ours, adapter = (tlx_optim.AdamW(weight_decay=0.01, params=groups()) for _ in range(2))
    pairs = [(w.grad, w) for group in ours.param_groups for w in group["params"]]
    adapter = tlx_optim.to_native(adapter)
    steps["ours"] = edited(ours, lambda: ours.apply_gradients(pairs))
    steps["ours, to_native"] = edited(adapter, adapter.step)
    report(f"lr{' and decay' * with_decay} of {count} groups", median_ms(steps))


def subsets(framework):
    """Half of 200 weights get a gradient, drawn anew on each step."""
    backend, shapes = tlx_optim.get_backend(framework), [SHAPE] * 200
    arrays, grads = random_arrays(shapes, 0), [*map(backend.from_numpy, random_arrays(shapes, 1))]

    def on_subsets(step):
        random = np.random.default_rng(0)
        return lambda: step(np.sort(random.choice(200, 100, replace=False)).tolist())

    def pairs_of(weights, optimizer):
        return on_subsets(
            lambda at: optimizer.apply_gradients([(grads[i], weights[i]) for i in at])
        )

    if framework == "torch":

        def through_grad(optimizer):
            weights = optimizer.param_groups[0]["params"]

            def step(chosen):
                for i in chosen:
                    weights[i].grad = grads[i]
                optimizer.step()
                for i in chosen:
                    weights[i].grad = None

            return on_subsets(step)

        theirs = torch_adamws(lambda: list(map(backend.new_weight, arrays)))
        steps = {name: through_grad(optimizer) for name, optimizer in theirs.items()}
    elif framework == "paddle":
        import paddle

        params = [paddle.create_parameter(SHAPE, "float32") for _ in arrays]
        own = paddle.optimizer.AdamW(parameters=params)
        # What its step() calls, once that has collected the pairs.
        steps = {
            "paddle": on_subsets(
                lambda at: own._apply_optimize(None, None, [(params[i], grads[i]) for i in at])
            )
        }
    else:
        import keras

        variables, own = list(map(keras.Variable, arrays)), keras.optimizers.AdamW()
        own.build(variables)
        steps = {"keras, eager": pairs_of(variables, own)}
    ours = tlx_optim.AdamW(weight_decay=0.01)
    steps["ours"] = pairs_of(list(map(backend.new_weight, arrays)), ours)
    # Until the weights' step counts have spread out.
    for step in steps.values() if framework != "tensorflow" else [steps["ours"]]:
        for _ in range(200):
            step()
    report("100 of 200 weights", median_ms(steps))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("framework", choices=["torch", "paddle", "tensorflow"])
    framework = parser.parse_args().framework
    os.environ.setdefault("OMP_NUM_THREADS", str(os.cpu_count()))
    if framework == "torch":
        for with_decay, count in itertools.product([False, True], [100, 1000]):
            group_edits(count, with_decay)
    subsets(framework)


if __name__ == "__main__":
    main()
