"""MirroredStrategy on two logical CPUs, eagerly and inside `tf.function`."""

from functools import partial

import keras
import numpy as np
import tensorflow as tf

import tlx_optim
from tests.distributed import problem
from tests.distributed.scenarios import Replicas, Report, trained

DEVICES = ["CPU:0", "CPU:1"]


class CountedSums(tf.distribute.ReductionToOneDevice):
    """Counts as the graph runs, not as it is traced."""

    def __init__(self):
        super().__init__()
        self.count = tf.Variable(0)

    def batch_reduce_implementation(self, *args, **kwargs):
        self.count.assign_add(1)
        return super().batch_reduce_implementation(*args, **kwargs)


class Mirrored(Replicas):
    def __init__(self, compiled):
        super().__init__("tensorflow")
        self._sums, self._compiled = CountedSums(), compiled
        self.strategy = tf.distribute.MirroredStrategy(DEVICES, self._sums)
        with self.strategy.scope():
            self.weights = {name: tf.Variable(value) for name, value in problem.START.items()}

    def loss(self, batch):
        return tf.reduce_mean(problem.loss(self.weights.values(), batch, tf.transpose)) / 2

    def evaluate(self, batch):
        return 2 * float(self.loss(tf.constant(batch)))

    def reductions(self):
        return int(self._sums.count)

    def stepper(self, step):
        def run(batch):
            halves = self.strategy.experimental_distribute_values_from_function(
                lambda context: tf.split(batch, 2)[context.replica_id_in_sync_group]
            )
            self.strategy.run(step, (halves,))

        self.step = tf.function(run, autograph=False) if self._compiled else run
        return lambda batch: self.step(tf.constant(batch))

    def copies(self):
        return [[weight.values[i].numpy() for weight in self.weights.values()] for i in (0, 1)]


def traces():
    replicas = Mirrored(compiled=True)
    trained(replicas)
    return replicas.step.experimental_get_tracing_count()


def across_runs():
    """Each replica keeps its own sum between runs, and zero_grad() outside drops both."""
    replicas = Mirrored(compiled=False)
    opt = problem.build("sgd", replicas.weights)
    backward = replicas.stepper(lambda batch: opt.backward(lambda: replicas.loss(batch)))
    for batch in problem.BATCHES:
        backward(batch * 2)
        opt.zero_grad()
        backward(batch)
        replicas.strategy.run(opt.step)
        opt.lr.step()
    return {"copies": replicas.copies()}


def embedding(strategy, compiled, sparse):
    """Both replicas look up row 2, and each one other row."""
    with strategy.scope():
        table = tf.Variable(tf.zeros((4, 1)))
    opt = tlx_optim.Momentum(1.0, 0.9, params=[table], sparse=sparse)

    def step():
        own = tf.distribute.get_replica_context().replica_id_in_sync_group
        opt.step(lambda: tf.reduce_sum(tf.gather(table, [own, 2])))

    strategy.run(tf.function(step) if compiled else step)
    return [copy.numpy().ravel().tolist() for copy in table.values]


def constant_gradient(strategy):
    with strategy.scope():
        weight = tf.Variable(0.0)
    opt, one = tlx_optim.SGD(1.0), tf.constant(1.0)
    strategy.run(lambda: opt.apply_gradients([(one, weight)]))
    return [float(copy) for copy in strategy.experimental_local_results(weight)]


def outside_run():
    """Gradients that the caller has reduced are applied once, to every copy."""
    replicas = Mirrored(compiled=False)
    opt, weights = problem.build("lamb", replicas.weights), list(replicas.weights.values())
    for batch in problem.BATCHES:
        grads = problem.gradients(replicas.copies()[0], batch)
        opt.apply_gradients(zip(map(tf.constant, grads), weights))
        opt.lr.step()
    return {"copies": replicas.copies()}


def different_weights(strategy):
    with strategy.scope():
        weights = [tf.Variable(0.0), tf.Variable(0.0)]
    opt = tlx_optim.SGD(params=weights)

    def step():
        own = int(tf.distribute.get_replica_context().replica_id_in_sync_group)
        opt.step(lambda: weights[own] * 2)

    strategy.run(step)


def keras_fit(strategy, lr=1.0, epochs=1):
    with strategy.scope():
        model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1, None, False, "zeros")])
        model.compile(tlx_optim.to_native(tlx_optim.SGD(lr, params=model)), "mae")
    model.fit(np.float32([[1], [3]]), np.float32([[9], [9]]), 2, epochs, verbose=0)
    return [copy.numpy().item() for copy in model.weights[0].value.values]


def two_devices():
    """No strategy: one optimizer has a variable on each device."""
    results = []
    for name in ("lamb", "adam"):
        weights = []
        for device in DEVICES:
            with tf.device(device):
                weights.append(tf.Variable([1.0]))
        opt = tlx_optim.create(name, 0.5, grad_clip=tlx_optim.ClipByGlobalNorm(9))
        for _ in range(3):
            opt.apply_gradients([(tf.ones(1), w) for w in weights])
        results += [w.numpy().item() for w in weights]
    return results


def raising():
    batches = np.full_like(problem.BATCHES, np.nan)
    trained(Mirrored(compiled=False), batches=batches, on_nonfinite="raise")


def main():
    report = Report()
    report.add_example("tensorflow")
    # The example has had the default collectives, which only one strategy of a process can use.
    mirrored = tf.distribute.MirroredStrategy(DEVICES, tf.distribute.ReductionToOneDevice())
    for name, compiled in (("mirrored", False), ("mirrored_function", True)):
        report.add_common(name, partial(Mirrored, compiled))
        for optimizer in ("Muon global", "Adafactor tensor", "Prodigy global"):
            report.add_recipe(name, partial(Mirrored, compiled), optimizer)
        for sparse in ("dense", "rows"):
            report.add(f"{name} embedding {sparse}", partial(embedding, mirrored, compiled, sparse))
    report.add("mirrored fit", lambda: keras_fit(mirrored))
    for name, halving in [
        ("ours", tlx_optim.lr.ExponentialDecay(1.0, 0.5)),
        ("keras", keras.optimizers.schedules.ExponentialDecay(1.0, 1, 0.5)),
    ]:
        report.add(f"mirrored fit, schedule of {name}", partial(keras_fit, mirrored, halving, 2))
    report.add("tensorflow two devices", two_devices)
    report.add("mirrored traces", traces)
    report.add("mirrored across runs", across_runs)
    report.add("mirrored outside run", outside_run)
    report.add("mirrored constant", lambda: constant_gradient(mirrored))
    report.add(
        "mirrored one device", lambda: constant_gradient(tf.distribute.OneDeviceStrategy("CPU:1"))
    )
    central = tf.distribute.experimental.CentralStorageStrategy(DEVICES)
    report.add_refusal("mirrored other strategy", lambda: constant_gradient(central))
    report.add_refusal("mirrored different weights", lambda: different_weights(mirrored))
    report.add_refusal("mirrored raise", raising)
    report.add_refusal("mirrored schedule", lambda: mirrored.run(tlx_optim.lr.Constant(1).step))
    report.write(0)


if __name__ == "__main__":
    main()
