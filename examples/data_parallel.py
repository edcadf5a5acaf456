r"""Fit a line on two replicas, each with half of the batch, on any of four frameworks.

torchrun --nproc-per-node=2 examples/data_parallel.py ddp
torchrun --nproc-per-node=2 examples/data_parallel.py fsdp
python examples/data_parallel.py tensorflow
TF_CONFIG=... python examples/data_parallel.py workers  # on each machine
PADDLE_DISTRI_BACKEND=gloo python -m paddle.distributed.launch --nproc_per_node=2 \
    --host=127.0.0.1 examples/data_parallel.py paddle
MS_WORKER_IP=127.0.0.1 msrun --worker_num=2 --local_worker_num=2 --join=True \
    examples/data_parallel.py mindspore
"""

import sys

import numpy as np

import tlx_optim

X = np.random.default_rng(0).normal(size=(64, 3)).astype(np.float32)
Y = X @ np.float32([[1], [2], [3]])


def train(model, step):
    """The same on every framework. `step(opt)` makes one update."""
    schedule = tlx_optim.lr.CosineAnnealingDecay(0.1, T_max=100)
    opt = tlx_optim.Lamb(schedule, grad_clip=tlx_optim.ClipByGlobalNorm(1.0), params=model)
    for _ in range(100):
        step(opt)
        schedule.step()
    # Every process saves, and the first one writes.
    tlx_optim.save("line.safetensors", opt, model)
    print(f"{opt.iterations} updates, last gradient norm {opt.grad_norm:.3g}")


def on_torch(shard):
    import torch
    from torch.distributed.fsdp import fully_shard

    if not torch.distributed.is_initialized():
        torch.distributed.init_process_group("gloo")
    rank, size = torch.distributed.get_rank(), torch.distributed.get_world_size()
    x, y = torch.tensor(X[rank::size]), torch.tensor(Y[rank::size])
    torch.manual_seed(0)
    model = torch.nn.Linear(3, 1)
    if shard:
        fully_shard(model, mesh=torch.distributed.init_device_mesh("cpu", (size,)))
    else:
        model = torch.nn.parallel.DistributedDataParallel(model)
    train(model, lambda opt: opt.step(((model(x) - y) ** 2).mean()))


def on_tensorflow(has_workers):
    import tensorflow as tf

    if has_workers:
        strategy = tf.distribute.MultiWorkerMirroredStrategy()  # TF_CONFIG lists the machines.
    else:
        halves = [tf.config.LogicalDeviceConfiguration()] * 2
        cpu = tf.config.list_physical_devices("CPU")[0]
        tf.config.set_logical_device_configuration(cpu, halves)
        strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    with strategy.scope():
        tf.keras.utils.set_random_seed(0)
        model = tf.keras.Sequential([tf.keras.Input([3]), tf.keras.layers.Dense(1)])
    batch = next(
        iter(strategy.experimental_distribute_dataset(tf.data.Dataset.from_tensors((X, Y))))
    )

    def replica_step(opt, x, y):
        # TensorFlow sums the replicas' gradients, so divide by the size of the whole batch.
        opt.step(lambda: tf.reduce_sum((model(x) - y) ** 2) / len(X))

    train(model, tf.function(lambda opt: strategy.run(replica_step, (opt, *batch))))


def on_paddle():
    import paddle

    group = paddle.distributed.init_parallel_env()
    x, y = (paddle.to_tensor(each[group.rank :: group.nranks]) for each in (X, Y))
    paddle.seed(0)
    model = paddle.DataParallel(paddle.nn.Linear(3, 1))
    train(model, lambda opt: opt.step(((model(x) - y) ** 2).mean()))


def on_mindspore():
    import mindspore
    from mindspore import communication

    tlx_optim.get_backend("mindspore")  # Absorbs the error of MindSpore's first op under NumPy 2.
    communication.init("mccl")
    mindspore.set_auto_parallel_context(parallel_mode="data_parallel", gradients_mean=True)
    rank, size = communication.get_rank(), communication.get_group_size()
    x, y = (mindspore.Tensor(each[rank::size].copy()) for each in (X, Y))
    mindspore.set_seed(0)  # Nothing else makes the ranks start from the same weights.
    model = mindspore.nn.Dense(3, 1)
    train(model, lambda opt: opt.step(lambda: ((model(x) - y) ** 2).mean()))


RUNS = {
    "ddp": lambda: on_torch(shard=False),
    "fsdp": lambda: on_torch(shard=True),
    "tensorflow": lambda: on_tensorflow(has_workers=False),
    "workers": lambda: on_tensorflow(has_workers=True),
    "paddle": on_paddle,
    "mindspore": on_mindspore,
}

if __name__ == "__main__":
    if len(sys.argv) != 2 or sys.argv[1] not in RUNS:
        sys.exit(__doc__)
    RUNS[sys.argv[1]]()
