"""Paddle's DataParallel."""

import paddle

import tlx_optim
from tests.distributed import problem
from tests.distributed.scenarios import Replicas, Report, train, trained


class Network(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        for name, value in problem.START.items():
            self.add_parameter(name, self.create_parameter(value.shape)).set_value(value)

    def forward(self, batch):
        # Through `w.T`, whose gradient Paddle's reducer would leave unaveraged.
        return problem.loss(self.parameters(), batch).mean()


class DataParallel(Replicas):
    def __init__(self, compiled=False):
        super().__init__("paddle")
        model = (
            paddle.jit.to_static(Network(), full_graph=True, backend=None)
            if compiled
            else Network()
        )
        self.rank, self.loss = paddle.distributed.get_rank(), paddle.DataParallel(model)
        self.weights = dict(zip(problem.START, self.loss.parameters()))
        self.no_sync = self.loss.no_sync

    def reductions(self):
        """Paddle's reducer does not show its collectives to Python."""
        return


def under_no_sync():
    """What a rank has summed, and what the weights' own .grad holds after `gradient`."""
    replicas = DataParallel()
    opt = tlx_optim.SGD(params=replicas.weights)
    replicas.weights["b2"].grad = paddle.to_tensor([7.0])
    with replicas.no_sync():
        replicas.stepper(lambda batch: opt.gradient(replicas.loss(batch)))(problem.BATCHES[0])
    weights = replicas.weights.values()
    attributes = [None if weight.grad is None else weight.grad.tolist() for weight in weights]
    opt.zero_grad()
    with replicas.no_sync():
        replicas.stepper(lambda batch: opt.backward(replicas.loss(batch)))(problem.BATCHES[0])
    return [opt.find_grad(weight).numpy() for weight in weights], attributes


def embedding():
    """Each rank's own, since Paddle cannot average sparse gradients on the CPU."""
    model = paddle.nn.Embedding(4, 1, sparse=True)
    model.weight.set_value(paddle.zeros([4, 1]))
    opt = tlx_optim.SGD(1.0, params=model)
    rows = paddle.to_tensor([paddle.distributed.get_rank(), 2])
    model(rows).sum().backward()
    opt.gradient(model(rows).sum())
    is_kept = model.weight.grad.is_selected_rows()
    opt.zero_grad()
    opt.backward(model(rows).sum())
    opt.step(model(rows).sum())
    return model.weight.numpy().ravel().tolist(), is_kept


def compiled_step(replicas):
    opt, model = problem.build("lamb", replicas.weights), replicas.loss

    @paddle.jit.to_static(backend=None)
    def step(batch):
        return opt.step(model(batch))

    return train(replicas, opt, lambda _, __, batch: step(batch))


def one_graph(replicas):
    opt, model = tlx_optim.SGD(params=replicas.weights), replicas.loss

    @paddle.jit.to_static(full_graph=True, backend=None)
    def step(batch):
        return opt.gradient(lambda: model(batch))

    step(paddle.to_tensor(problem.BATCHES[0]))


def second_pass():
    replicas = DataParallel()
    opt = tlx_optim.SGD(params=replicas.weights)
    loss = replicas.loss(paddle.to_tensor(problem.BATCHES[0]))
    opt.gradient(loss)
    opt.gradient(loss)


def split_weight():
    weight = paddle.create_parameter([2], "float32")
    weight.is_distributed = True  # As fleet's tensor-parallel layers mark theirs.
    tlx_optim.SGD().apply_gradients([(paddle.ones([2]), weight)])


def main():
    report = Report()
    report.add_example("paddle")
    report.add_common("paddle", DataParallel)
    report.add("paddle compiled step", lambda: compiled_step(DataParallel()))
    report.add("paddle to_static", lambda: trained(DataParallel(compiled=True)))
    report.add_refusal("paddle full graph", lambda: one_graph(DataParallel()))
    report.add("paddle no_sync", under_no_sync)
    report.add_refusal("paddle second pass", second_pass)
    report.add_refusal("paddle split weight", split_weight)
    report.add("paddle embedding", embedding)
    report.write(paddle.distributed.get_rank())
    paddle.distributed.barrier()


if __name__ == "__main__":
    main()
