"""The time of an update on MLX, against MLX's own optimizer under `mx.compile`.

    python -m benchmarks.mlx_step

A ratio above 1 means that ours is faster.
"""

import argparse
import statistics
from functools import partial

import mlx.core as mx
from mlx import nn, optimizers

import tlx_optim
from benchmarks.common import WORKLOADS, median_ms, workload

RATE = 1e-3
#: MLX's optimizer, and ours with the same arithmetic but for where eps goes.
PAIRS = {
    "SGD": (optimizers.SGD, tlx_optim.SGD),
    "Momentum": (partial(optimizers.SGD, momentum=0.9), partial(tlx_optim.SGD, momentum=0.9)),
    "Adagrad": (optimizers.Adagrad, tlx_optim.Adagrad),
    "Adadelta": (optimizers.AdaDelta, tlx_optim.Adadelta),
    "RMSprop": (optimizers.RMSprop, tlx_optim.RMSprop),
    "Adam": (partial(optimizers.Adam, bias_correction=True), tlx_optim.Adam),
    "AdamW": (
        partial(optimizers.AdamW, bias_correction=True),
        partial(tlx_optim.AdamW, weight_decay=0.01),
    ),
    "Adamax": (optimizers.Adamax, tlx_optim.Adamax),
    "Lion": (optimizers.Lion, tlx_optim.Lion),
    "Adafactor": (optimizers.Adafactor, tlx_optim.Adafactor),
}


def model_of(weights, dtype):
    model = nn.Module()
    model.weights = [mx.array(array, dtype) for array in weights]
    return model


def update_of(optimizer, model, grads, *, compiled):
    optimizer.init(model.trainable_parameters())
    state = [model.state, optimizer.state]

    def update(grads):
        optimizer.update(model, grads)

    call = mx.compile(update, inputs=state, outputs=state) if compiled else update
    return lambda: (call({"weights": grads}), mx.eval(state))


def measure(name, weights, grads, dtype):
    theirs, ours = PAIRS[name]
    grads, model = [mx.array(array, dtype) for array in grads], model_of(weights, dtype)
    steps = {"MLX": update_of(theirs(RATE), model, grads, compiled=True)}
    for form, compiled in {"to_native, compiled": True, "to_native": False}.items():
        model = model_of(weights, dtype)
        native = tlx_optim.to_native(ours(RATE, params=model))
        steps[form] = update_of(native, model, grads, compiled=compiled)
    optimizer = ours(RATE, params=model_of(weights, dtype))
    params = optimizer.param_groups[0]["params"]
    steps["apply_gradients"] = lambda: optimizer.apply_gradients(zip(grads, params))
    return median_ms(steps, mx.synchronize)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--optimizers", nargs="+", choices=PAIRS, default=list(PAIRS))
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    options = parser.parse_args()
    for size in options.workloads:
        arrays, ratios = workload(size), {}
        for name in options.optimizers:
            times = measure(name, *arrays, getattr(mx, options.dtype))
            peer = times.pop("MLX")
            for form, ms in times.items():
                ratios.setdefault(form, []).append(peer / ms)
            cells = "  ".join(f"{form} {peer / ms:5.2f}x" for form, ms in times.items())
            print(f"{size:6}{name:10}MLX {peer:7.2f} ms  {cells}", flush=True)
        means = (f"{form} {statistics.geometric_mean(x):.2f}x" for form, x in ratios.items())
        print(f"{size}: geometric mean  {'  '.join(means)}")


if __name__ == "__main__":
    main()
