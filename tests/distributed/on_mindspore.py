"""MindSpore's data parallelism."""

from contextlib import contextmanager

import mindspore
from mindspore import communication, ops

import tlx_optim
from tests.distributed import problem
from tests.distributed.scenarios import Replicas, Report, train, trained
from tests.helpers.support import apply, is_quick_run, stop_mindspore_queueing, weight


def count_all_reduces():
    real = ops.AllReduce

    def counted(*args):
        DataParallel.all_reduces += 1
        return real(*args)

    ops.AllReduce = counted


class DataParallel(Replicas):
    all_reduces = 0

    def __init__(self, share=1.0):
        super().__init__("mindspore")
        self.rank, self._share = communication.get_rank(), share
        self.weights = {name: self.backend.new_weight(x) for name, x in problem.START.items()}

    def loss(self, batch):
        return problem.loss(self.weights.values(), batch).mean() * self._share

    def reductions(self):
        return DataParallel.all_reduces


class Compiled(DataParallel):
    def __init__(self):
        super().__init__()
        for name, each in self.weights.items():
            each.name = name

    def trained(self):
        opt = problem.build("lamb", self.weights)
        w1, b1, w2, b2 = self.weights.values()

        @mindspore.jit
        def step(batch):
            return opt.step(lambda: problem.loss((w1, b1, w2, b2), batch).mean())

        return train(self, opt, lambda _, __, batch: step(batch))


@contextmanager
def parallel_context(**settings):
    mindspore.set_auto_parallel_context(**settings)
    try:
        yield
    finally:
        mindspore.set_auto_parallel_context(parallel_mode="data_parallel", gradients_mean=True)


def own_gradients(dtypes=("float32",)):
    """Rank 0 passes 1 and rank 1 passes 2, with an empty and a scalar weight among the others."""
    backend, own = tlx_optim.get_backend("mindspore"), communication.get_rank() + 1
    results = []
    for dtype in dtypes:
        weights = [weight(backend, values, dtype) for values in ([0], [], 0)]
        apply(tlx_optim.SGD(1.0, kernel="ops"), backend, [[own], [], own], weights, dtype)
        results.append([backend.to_numpy(each).tolist() for each in weights])
    return results


def different_weights():
    replicas = DataParallel()
    weights = list(replicas.weights.values())
    tlx_optim.SGD(params=weights).step(lambda: weights[replicas.rank].sum())


def main():
    if is_quick_run():
        stop_mindspore_queueing()
    report = Report()
    report.add_example("mindspore")
    report.add("mindspore jit", lambda: Compiled().trained())
    count_all_reduces()
    report.add_common("mindspore", DataParallel)
    report.add("mindspore dtypes", lambda: own_gradients(("float16", "float32", "float64")))
    report.add_refusal("mindspore different weights", different_weights)
    with parallel_context(gradients_mean=False):
        report.add("mindspore summed", lambda: trained(DataParallel(share=0.5), "sgd"))
    with parallel_context(parallel_mode="stand_alone"):
        report.add("mindspore stand_alone", own_gradients)
    with parallel_context(parallel_mode="semi_auto_parallel"):
        report.add_refusal("mindspore other mode", own_gradients)
    report.write(communication.get_rank())
    tlx_optim.get_backend("mindspore").barrier()


if __name__ == "__main__":
    main()
