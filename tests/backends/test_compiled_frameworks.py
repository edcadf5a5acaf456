"""What is particular to each framework's compiler."""

import subprocess
import sys

import numpy as np
import pytest

import tlx_optim
from tests.helpers import compiled_kits as kits
from tests.helpers.compiled_kits import in_temporary_folder  # noqa: F401
from tests.helpers.support import FRAMEWORKS, tensor, values, weight


def on(name):
    """Run a test on one framework, which it gets as `chosen`."""
    names = [name] if name in FRAMEWORKS else []
    return pytest.mark.parametrize("chosen", names, indirect=True)


@pytest.fixture
def chosen(request):
    return tlx_optim.get_backend(request.param)


@on("torch")
def test_torch_compiles_the_model_and_nothing_of_the_optimizer(chosen):
    import torch

    graphs = []

    def record(graph, inputs):
        graphs.append([str(node.target) for node in graph.graph.nodes if "call" in node.op])
        return graph

    w = weight(chosen, [0.0])
    opt = tlx_optim.Adam(0.5, params=[w], kernel="ops")

    def step(x):
        return opt.step(lambda: (w + x).sin())

    torch.compiler.reset()
    compiled = torch.compile(step, backend=record)
    for _ in range(3):
        compiled(torch.zeros(1))
    assert graphs == [["<built-in function add>", "sin"]]
    assert opt.iterations == 3
    torch.compiler.reset()
    advice = "leave out fullgraph=True" if torch.__version__ >= "2.8" else "Optimizer.step"
    with pytest.raises(RuntimeError, match=advice):
        torch.compile(step, backend=record, fullgraph=True)(torch.zeros(1))


@on("tensorflow")
@pytest.mark.parametrize("compile_", [kits.tf_function, kits.tf_xla])
@pytest.mark.parametrize("sparse", ["dense", "rows"])
def test_tensorflow_sparse_gradients(chosen, compile_, sparse):
    import tensorflow as tf

    def train(compile_):
        table = weight(chosen, np.arange(10).reshape(5, 2))
        clip = tlx_optim.ClipByGlobalNorm(1.0)
        opt = tlx_optim.Adam(0.1, grad_clip=clip, sparse=sparse, on_nonfinite="skip")

        def step(rows):
            grads = opt.gradient(lambda: tf.reduce_sum(tf.gather(table, rows) ** 2), [table])
            opt.apply_gradients(zip(grads, [table]))

        step = compile_(step)
        for rows in ([0, 0, 3], [1, 3, 2], [2, 2, 2]):
            step(tf.constant(rows))
        return table.numpy()

    compiled = train(lambda step: compile_(step)[0])
    np.testing.assert_allclose(compiled, train(lambda step: step), atol=1e-6)


@on("tensorflow")
def test_tensorflow_refuses_before_it_has_seen_a_weight(chosen):
    opt = tlx_optim.SGD(1.0)

    def step():
        opt.lr = 0.5

    with pytest.raises(RuntimeError, match="would happen once"):
        kits.tf_function(step)[0]()


@pytest.mark.parametrize(
    "compiler",
    [each for each in kits.COMPILERS if each.name in ("tf.function", "paddle.full_graph")],
    ids=lambda compiler: compiler.name,
)
def test_a_sum_that_a_graph_would_lose_is_refused(compiler):
    backend = tlx_optim.get_backend(compiler.framework)
    w = weight(backend, [1.0])
    opt = tlx_optim.SGD(1.0, params=[w])

    def accumulate(x):
        return opt.backward(lambda: w * x)

    with pytest.raises(RuntimeError, match="ends with that step"):
        compiler.compile(accumulate)[0](tensor(backend, [1.0]))
        opt.step()


@on("paddle")
@pytest.mark.parametrize("full_graph", [False, True])
def test_paddle_compiles_a_layer_that_trains_itself(chosen, full_graph):
    import paddle
    from paddle.jit.sot.symbolic.compile_cache import CompileSIRCache

    class Trainer(paddle.nn.Layer):
        def __init__(self):
            super().__init__()
            paddle.seed(0)
            self.model = paddle.nn.Sequential(*(paddle.nn.Linear(2, 2) for _ in range(10)))
            self.opt = tlx_optim.SGD(0.01)

        def forward(self, x):
            weights = self.parameters()
            loss, grads = self.opt.value_and_gradient(lambda: self.model(x).sum() ** 2, weights)
            self.opt.apply_gradients(zip(grads, weights))
            return loss

    eager, compiled = Trainer(), paddle.jit.to_static(Trainer(), full_graph=full_graph)
    graphs = len(CompileSIRCache().cache)
    x = paddle.ones([1, 2])
    for _ in range(3):
        assert float(compiled(x)) == pytest.approx(float(eager(x)), rel=1e-4)
    assert len(CompileSIRCache().cache) - graphs == (0 if full_graph else 1)


@on("paddle")
def test_paddle_full_graph_refuses_a_weight_as_an_argument(chosen):
    opt = tlx_optim.SGD(1.0)

    def takes_the_weight(w):
        opt.apply_gradients([(w * 2, w)])
        return w + 1

    with pytest.raises(ValueError, match="is an argument or a result of the compiled function"):
        kits.paddle_full_graph(takes_the_weight)[0](weight(chosen, [1.0]))


@on("paddle")
@pytest.mark.parametrize("compile_", [kits.paddle_sot, kits.paddle_full_graph])
def test_paddle_sparse_embeddings(chosen, compile_):
    import paddle

    table = paddle.nn.Embedding(3, 1, sparse=True)
    table.weight.set_value(paddle.zeros([3, 1]))
    opt = tlx_optim.SGD(1.0)

    def step(rows):
        opt.gradient(lambda: table(rows).sum(), table.parameters())
        opt.apply_gradients()
        return rows + 1

    compile_(step)[0](paddle.to_tensor([1, 1, 2]))
    assert table.weight.tolist() == [[0], [-2], [-1]]


@on("mindspore")
def test_mindspore_tells_weights_of_one_shape_apart(chosen):
    import mindspore

    class Trainer(mindspore.nn.Cell):
        def __init__(self):
            super().__init__()
            self.a, self.b, self.c = (weight(chosen, [0.0]) for _ in range(3))
            groups = [{"params": [self.c], "lr": 10.0}, {"params": [self.b, self.a]}]
            self.opt = tlx_optim.SGD(1.0, params=groups)

        @mindspore.jit(fullgraph=True)
        def construct(self, x):
            weights = [self.a, self.b, self.c]
            grads = self.opt.gradient(lambda: self.a * x + 2 * self.b + 3 * self.c, weights)
            self.opt.apply_gradients([(grads[2], self.c), (None, self.b), (grads[0], self.a)])
            return x

    trainer = Trainer()
    trainer(tensor(chosen, [1.0]))
    assert values(chosen, [trainer.a, trainer.b, trainer.c]) == [-1, 0, -30]


@on("mindspore")
def test_mindspore_steps_two_models_of_one_shape(chosen):
    a, b = weight(chosen, [0.0]), weight(chosen, [0.0])
    first, second = tlx_optim.SGD(1.0, params=[a]), tlx_optim.SGD(10.0, params=[b])

    def step(x):
        def loss():
            return a * x + 2 * b

        return first.step(loss), second.step(loss)

    kits.mindspore_jit(step)[0](tensor(chosen, [1.0]))
    assert values(chosen, [a, b]) == [-1, -20]


@on("mindspore")
def test_mindspore_refusals(chosen):
    a, b, x = weight(chosen, [0.0]), weight(chosen, [0.0]), tensor(chosen, [1.0])
    opt, without_params = tlx_optim.SGD(1.0, params=[a, b]), tlx_optim.SGD(1.0)

    def no_params(x):
        return without_params.apply_gradients([(x, a)])

    def a_part(x):
        return opt.apply_gradients([(x, a)])

    def swapped(x):
        return opt.apply_gradients([(a, x), (b, x)])

    def a_tensor(x):
        return opt.gradient(a * x)

    def accumulates(x):
        return opt.backward(lambda: a * x)

    def no_scalar(x):
        return opt.step(lambda: a * x.tile((2,)))

    for function, message in [
        (no_params, "build it with params="),
        (a_part, "pass all of the optimizer's params"),
        (swapped, "weight 0 is not a Parameter"),
        (a_tensor, "differentiates functions"),
        (accumulates, "cannot keep gradients"),
        (no_scalar, "must be one number"),
    ]:
        with pytest.raises((ValueError, RuntimeError), match=message):
            kits.mindspore_jit(function)[0](x)
    assert values(chosen, [a, b]) == [0, 0]


OTHER_CAPTURE_MODES = """
import mindspore, numpy as np, tlx_optim

backend = tlx_optim.get_backend("mindspore")
w, x = backend.new_weight(np.zeros(1, "float32")), backend.from_numpy(np.ones(1, "float32"))
opt = tlx_optim.SGD(1.0, params=[w])

def step(x):
    return opt.step(lambda: w * x)

for mode in ("trace", "trace", "bytecode"):
    try:
        mindspore.jit(step, capture_mode=mode)(x)
    except RuntimeError as error:
        print(error)
print(w.asnumpy())
"""


@on("mindspore")
def test_mindspore_refuses_its_other_capture_modes(chosen, tmp_path):
    # In a process of its own: after an error, the bytecode mode can go on capturing every frame.
    script = tmp_path / "modes.py"
    script.write_text(OTHER_CAPTURE_MODES)
    printed = subprocess.run([sys.executable, script], capture_output=True, text=True).stdout
    assert printed.count("runs its first call twice") == 2
    assert "copies of the weights" in printed or "does not support Python 3.12" in printed
    assert printed.endswith("[0.]\n")
