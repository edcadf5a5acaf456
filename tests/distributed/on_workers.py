"""MultiWorkerMirroredStrategy on two processes: eagerly, inside `tf.function` and under `fit`."""

from functools import partial
from unittest import mock

import keras
import numpy as np
import tensorflow as tf

import tlx_optim
from tests.distributed import problem
from tests.distributed.on_tensorflow import embedding, keras_fit
from tests.distributed.problem import BATCHES, SAVED_AT
from tests.distributed.scenarios import Replicas, Report, trained


class ForKeras(tf.distribute.MultiWorkerMirroredStrategy):
    """As in docs/distributed.md. Keras passes `reduce` a whole batch, and scalars with axis=0."""

    def reduce(self, reduce_op, value, axis=None):
        def reduce_one(each):
            has_axes = self.experimental_local_results(each)[0].shape.rank
            return super(ForKeras, self).reduce(reduce_op, each, axis if has_axes else None)

        return tf.nest.map_structure(reduce_one, value)


class Workers(Replicas):
    def __init__(self, strategy, compiled):
        super().__init__("tensorflow")
        self._strategy, self._compiled = strategy, compiled
        self.rank = strategy.cluster_resolver.task_id
        with strategy.scope():
            self.weights = {name: tf.Variable(value) for name, value in problem.START.items()}

    def loss(self, batch):
        return tf.reduce_mean(problem.loss(self.weights.values(), batch, tf.transpose)) / 2

    def evaluate(self, batch):
        return 2 * float(self.loss(tf.constant(batch)))

    def reductions(self):
        return None

    def stepper(self, step):
        def run(half):
            self._strategy.run(step, (half,))

        self.step = tf.function(run, autograph=False) if self._compiled else run
        return super().stepper(self.step)


def traces(strategy):
    workers = Workers(strategy, compiled=True)
    trained(workers)
    return workers.step.experimental_get_tracing_count()


def dtypes(strategy, compiled):
    """The workers' gradients are 1 and 2."""
    kinds = [("float32", 1), ("float64", 1), ("float32", 0), ("float16", 1)]
    with strategy.scope():
        weights = [tf.Variable(tf.zeros([size], dtype)) for dtype, size in kinds]
    opt, own = tlx_optim.SGD(1.0), strategy.cluster_resolver.task_id + 1

    def step():
        opt.apply_gradients([(own * tf.ones_like(weight), weight) for weight in weights])

    strategy.run(tf.function(step, autograph=False) if compiled else step)
    return [weight.numpy().astype(float).tolist() for weight in weights]


def different_weights(strategy, compiled):
    with strategy.scope():
        weights = [tf.Variable(0.0, name=name) for name in "ab"]
    opt, own = tlx_optim.SGD(params=weights), weights[strategy.cluster_resolver.task_id]

    def step():
        opt.step(lambda: own * 2)

    try:
        strategy.run(tf.function(step, autograph=False) if compiled else step)
    except (ValueError, tf.errors.InvalidArgumentError) as error:
        assert [weight.numpy() for weight in weights] == [0, 0]
        return str(error)
    return "nothing was raised"


class Network(keras.Model):
    def __init__(self):
        super().__init__()
        self.own = [
            self.add_weight(value.shape, keras.initializers.Constant(value), name=name)
            for name, value in problem.START.items()
        ]

    def call(self, batch):
        return problem.loss(self.own, batch, tf.transpose)


def fit(strategy):
    """Saves halfway, and goes on in a new model."""

    def start():
        with strategy.scope():
            model = Network()
            opt = problem.build("lamb", dict(zip(problem.START, model.own)))
            model.compile(tlx_optim.to_native(opt), "mae")
        return model, opt

    def train(model, batches):
        rows = np.concatenate(batches)
        model.fit(rows, np.zeros(len(rows)), len(batches[0]), shuffle=False, verbose=0)

    model, opt = start()
    train(model, BATCHES[:SAVED_AT])
    tlx_optim.save("fit.safetensors", model.optimizer, model)
    model, opt = start()
    tlx_optim.load("fit.safetensors", model.optimizer, model)
    train(model, BATCHES[SAVED_AT:])
    return {"copies": [[weight.numpy() for weight in model.own]], "state": opt.state_dict()}


def keras_alone(strategy):
    with strategy.scope():
        model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1)])
        model.compile("sgd", "mae")
    model.fit(np.ones((2, 1)), np.ones((2, 1)), verbose=0)


def main():
    report = Report()
    # All share one strategy, since the collectives of a second would have the keys of the first's.
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    for name, compiled in (("workers", False), ("workers_function", True)):
        make = partial(Workers, strategy, compiled)
        report.add_common(name, make)
        for optimizer in ("Muon global", "Adafactor tensor", "Prodigy global"):
            report.add_recipe(name, make, optimizer)
        for sparse in ("dense", "rows"):
            report.add(f"{name} embedding {sparse}", partial(embedding, strategy, compiled, sparse))
        report.add(f"{name} dtypes", partial(dtypes, strategy, compiled))
    report.add("workers traces", partial(traces, strategy))
    with mock.patch.object(tf.distribute, "MultiWorkerMirroredStrategy", lambda: strategy):
        report.add_example("workers")
    report.add_refusal("workers fit of Keras alone", partial(keras_alone, strategy))
    strategy.__class__ = ForKeras
    report.add("workers fit", partial(fit, strategy))
    for name, halving in [
        ("ours", tlx_optim.lr.ExponentialDecay(1.0, 0.5)),
        ("keras", keras.optimizers.schedules.ExponentialDecay(1.0, 1, 0.5)),
    ]:
        report.add(f"workers fit, schedule of {name}", partial(keras_fit, strategy, halving, 2))
    nans = np.full_like(BATCHES, np.nan)
    report.add_refusal(
        "workers raise",
        lambda: trained(Workers(strategy, compiled=False), batches=nans, on_nonfinite="raise"),
    )
    # Last, since an error in a graph ends TensorFlow's collectives for good.
    for name, compiled in (("workers", False), ("workers_function", True)):
        report.add(f"{name} different weights", partial(different_weights, strategy, compiled))
    report.write(strategy.cluster_resolver.task_id)


if __name__ == "__main__":
    main()
