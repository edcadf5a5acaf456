"""Each private part of a framework that tlx_optim uses still does what private.py says.

A failure here means that the framework has changed, and names what has.
"""

import importlib
import inspect
import pkgutil
import re
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal

from tests.helpers.support import BACKENDS, PROTECTED
from tlx_optim.common import versions


def modules(framework, name=None):
    """A fixture for a framework's module, and one for its private.py."""

    def importing(path):
        if framework not in BACKENDS:
            pytest.skip(f"needs {framework}")
        return importlib.import_module(path)

    name = name or framework
    return (
        pytest.fixture(lambda: importing(name), name=name),
        pytest.fixture(lambda: importing(f"tlx_optim.backends.{name}.private"), name=f"in_{name}"),
    )


_torch, _in_torch = modules("torch")
_paddle, _in_paddle = modules("paddle")
_tensorflow, _in_tensorflow = modules("tensorflow")
_keras, _in_keras = modules("tensorflow", "keras")
_jax, _in_jax = modules("jax")
_mindspore, _in_mindspore = modules("mindspore")
_mlx, _in_mlx = modules("mlx")


# torch


def test_torch_swaps_memory(torch, in_torch):
    weight = torch.nn.Parameter(torch.empty(2, device="meta"))
    in_torch.swap_memory(weight, torch.ones(2, requires_grad=True))
    weight.sum().backward()
    assert type(weight) is torch.nn.Parameter and weight.tolist() == weight.grad.tolist() == [1, 1]


def test_torch_shows_what_transformers_saves(torch, in_torch):
    from tests.real_models import llama

    class Operations(in_torch.DispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    seen, x = [], torch.zeros(2)
    with Operations():
        x.clone().double().add_(1)
    assert tuple(seen[:2]) == in_torch.COPYING_OPERATIONS
    assert list(map(in_torch.writes_in_place, seen)) == [False, False, True]
    model = llama.tiny("mixtral", num_local_experts=2)
    model._weight_conversions = []  # As after loading a file that has the live names.
    saved = in_torch.as_transformers_saves(model, model.state_dict())
    assert "model.layers.0.block_sparse_moe.experts.1.w3.weight" in saved
    assert model._weight_conversions == []


def test_torch_tensors(torch, in_torch):
    x = torch.zeros(4)
    before = in_torch.version_of(x)
    assert in_torch.version_of(x.add_(1)) > before
    assert in_torch.is_view(x[:2]) and not in_torch.is_view(x)
    assert in_torch.is_zero_tensor(torch._efficientzerotensor(2)) and not in_torch.is_zero_tensor(x)
    repeated = torch.sparse_coo_tensor([[0, 0]], [1.0, 2.0], (2,))
    assert in_torch.sparse_values(repeated).tolist() == [1, 2]
    objects = [in_torch.storage_object(each.untyped_storage()) for each in (x, x[:2], x + 1)]
    assert objects[0] == objects[1] != objects[2]
    assert in_torch.tensor_object(x) == in_torch.tensor_object(x) != in_torch.tensor_object(x[:2])


@pytest.mark.filterwarnings("error")
def test_torch_compares_many_tensors_in_one_call(torch, in_torch):
    is_alike = in_torch.traits_guard([torch.zeros(2, 3)])
    assert is_alike(torch.ones(2, 3))
    others = [torch.ones(3, 2), torch.ones(3, 2).T, torch.ones(2, 3).double()]
    assert not any(map(is_alike, [*others, torch.ones(2, 3, requires_grad=True)]))


def test_torch_without_that_comparison_is_a_warning(torch, in_torch, monkeypatch):
    monkeypatch.delattr(torch._C._dynamo.guards, "TensorGuards")
    with pytest.warns(UserWarning, match="has changed TensorGuards, so steps .* are slower"):
        assert in_torch.traits_guard([torch.zeros(1)]) is None
    with pytest.warns(UserWarning, match="has changed this"):
        in_torch.warn_of_slower_steps("this")


def test_torch_operations_on_lists(torch, in_torch):
    xs = [torch.zeros(1)]
    in_torch.foreach_copy_(xs, [torch.ones(1)])
    in_torch.foreach_add_(xs, [7.0])
    in_torch.foreach_mul_(xs, 2)
    in_torch.foreach("sqrt_")(xs)
    assert in_torch.foreach_norm(in_torch.foreach_mul(xs, -2), 1, dtype=torch.float64)[0] == 8


def test_torch_fused_kernels(torch, in_torch):
    assert in_torch.has_fused_kernel("adam", "cpu") and not in_torch.has_fused_kernel("adam", "xla")
    shared = {"lr": 0.5, "weight_decay": 0.0, "maximize": False}
    adam = {"beta1": 0.0, "beta2": 0.0, "eps": 0.0, "amsgrad": False, **shared}
    w, g, late = [torch.zeros(1)], [torch.ones(1)], [torch.tensor(1e30)]
    in_torch.fused_adam_(w, g, [torch.zeros(1)], [torch.zeros(1)], [], late, **adam)
    in_torch.fused_adamw_(w, g, [torch.zeros(1)], [torch.zeros(1)], [], late, **adam)
    in_torch.fused_adagrad_(w, g, [torch.zeros(1)], late, lr_decay=0.0, eps=0.0, **shared)
    plain = {"momentum": 0.0, "dampening": 0.0, "nesterov": False, "is_first_step": False}
    in_torch.fused_sgd_(w, g, [], **plain, **shared)
    assert w[0].item() == -2


def test_torch_sharded_tensors(torch, in_torch, monkeypatch):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import _common_utils

    versions.require("FSDP2 on a CPU", "torch", "2.9")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        layer, mesh = torch.nn.Linear(2, 2), init_device_mesh("cpu", (1,))
        sys.modules[in_torch.FSDP2].fully_shard(layer, mesh=mesh)
        assert layer in in_torch.sharded_modules()
        shard = in_torch.local_shard(layer.weight)
        assert type(shard) is torch.Tensor and shard is in_torch.local_shard(layer.weight)
        wide = in_torch.as_shard_of(layer.weight, shard.double())
        assert (wide.dtype, wide.placements) == (torch.float64, layer.weight.placements)
        check_data_parallel(torch, in_torch)
    finally:
        torch.distributed.destroy_process_group()
    assert not in_torch.is_flattened_by_fsdp1(shard)
    _common_utils._set_fsdp_flattened(shard)
    assert in_torch.is_flattened_by_fsdp1(shard)


def check_data_parallel(torch, in_torch):
    layer, group = torch.nn.Linear(2, 2), torch.distributed.group.WORLD
    ddp = torch.nn.parallel.DistributedDataParallel(layer)
    assert in_torch.data_parallel_places()[id(layer.bias)] == [(ddp, 1)]

    def changes(through):
        """Whether a backward pass counts as averaged, and whether it has run a collective."""
        before = in_torch.last_averaged_pass(ddp), in_torch.collective_count(group)
        through(torch.ones(2)).sum().backward()
        return in_torch.last_averaged_pass(ddp) != before[0], in_torch.collective_count(
            group
        ) > before[1]

    assert changes(ddp) == changes(ddp) == (True, True)
    assert changes(layer) == (False, False) and not in_torch.lets_ranks_differ(ddp)
    with ddp.no_sync():
        assert changes(ddp) == (False, False) and in_torch.lets_ranks_differ(ddp)
    with ddp.join():
        assert in_torch.lets_ranks_differ(ddp)
    assert [in_torch.store_of(group).add("key", 1) for _ in range(2)] == [1, 2]


def test_torch_knows_the_cpus_instructions(in_torch):
    flags = Path("/proc/cpuinfo").read_text().split()
    assert in_torch.cpu_has_bfloat16() == ("avx512_bf16" in flags or "bf16" in flags)


def test_torch_compiler(torch, in_torch):
    seen, graphs = [], []

    def compile_(function, **options):
        return torch.compile(function, backend=lambda g, _: graphs.append(g) or g, **options)

    @in_torch.run_while_compiling
    def look():
        seen.append(in_torch.forbids_graph_breaks())
        return 1

    def unread(x):
        seen.append(torch.compiler.is_compiling())
        in_torch.swap_frame_hook(hook := in_torch.swap_frame_hook(None))
        seen.append(hook is not None)
        return x.sin()

    in_torch.never_compile(unread.__code__)
    in_torch.break_graph_at(unread, "our reason")
    x = torch.ones(1)
    in_torch.mark_static_address(x)
    compile_(lambda x: x + look(), fullgraph=True)(x)
    compile_(lambda x: unread(x + look()) * 2)(x)
    assert (seen[:2], seen[-2:], len(graphs)) == ([True, False], [False, True], 3)
    assert in_torch.is_compiler_imported() and in_torch.has_compiled_code()
    with pytest.raises(Exception, match="our reason|torch._dynamo.disable"):
        compile_(lambda x: unread(x), fullgraph=True)(x)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_torch_modules(torch, in_torch):
    layer = torch.nn.Linear(1, 1)
    layer.register_buffer("saved", torch.ones(1))
    layer.register_buffer("unsaved", torch.ones(1), persistent=False)
    assert in_torch.is_saved_buffer(layer, "saved") and not in_torch.is_saved_buffer(
        layer, "unsaved"
    )
    layer.register_forward_pre_hook(print)
    assert list(in_torch.forward_pre_hooks(layer)) == [print]
    other = in_torch.with_parameters(layer, {"weight": torch.full((1, 1), 9.0)})
    assert other.weight == 9 != layer.weight
    for norm in "weight_norm", "spectral_norm":
        normed = getattr(torch.nn.utils.parametrizations, norm)(torch.nn.Linear(1, 1))
        (hook,) = in_torch.forward_pre_hooks(getattr(torch.nn.utils, norm)(torch.nn.Linear(1, 1)))
        for each in hook, normed.parametrizations.weight[0]:
            assert in_torch.NORMS[type(each)] == norm and each.dim == 0
    with in_torch.unlocked_backend_flags():
        assert not torch.backends.flags_frozen()


def test_torch_optimizers(torch, in_torch):
    from torch.optim.optimizer import register_optimizer_step_post_hook as after_every_step
    from torch.optim.optimizer import register_optimizer_step_pre_hook as before_every_step

    optimizer = torch.optim.SGD([torch.ones(1)])
    own = optimizer.register_step_pre_hook, optimizer.register_step_post_hook
    for register in (*own, before_every_step, after_every_step):
        with register(print):
            assert in_torch.is_step_observed(optimizer)
            assert in_torch.step_hooks(optimizer) == [print] * (register in own)
    with torch.autograd.profiler.profile():
        assert in_torch.is_step_observed(optimizer)
    assert not in_torch.is_step_observed(optimizer) and not in_torch.has_scheduler(optimizer)
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    assert in_torch.has_scheduler(optimizer)
    assert all(x.startswith(in_torch.HOOKS_PREFIX) for x in vars(optimizer) if "hooks" in x)


def test_torch_trees(in_torch):
    class Entry(dict):
        pass

    in_torch.register_pytree_like(Entry, dict)
    assert in_torch.tree_leaves([Entry(a=1), {"b": (2, 3)}]) == [1, 2, 3]


# Paddle


def test_paddle_parameters(paddle, in_paddle):
    weight, value = paddle.nn.Linear(1, 2).bias, paddle.ones([2])
    weight.stop_gradient = True
    other = in_paddle.parameter_like(weight, value)
    assert in_paddle.is_parameter(other) and not in_paddle.is_parameter(value)
    assert other.stop_gradient and other.tolist() == [1, 1] and weight.tolist() == [0, 0]


def test_paddle_tensors(paddle, in_paddle):
    w = paddle.create_parameter([3, 1], "float32")
    assert in_paddle.grad_of(w) is None and in_paddle.has_memory(w)
    in_paddle.share_as_grad(w, grad := paddle.ones([3, 1]))
    assert in_paddle.grad_of(w).data_ptr() == grad.data_ptr()
    assert in_paddle.view_of_rows(grad, 1, 3).data_ptr() == grad.data_ptr() + 4
    assert in_paddle.copy_to(grad, w.place).tolist() == grad.tolist()
    before = w.inplace_version
    in_paddle.mark_written(w)
    assert w.inplace_version > before
    w.clear_gradient(False)
    assert not in_paddle.has_memory(grad)
    table = paddle.nn.Embedding(4, 1, sparse=True)
    table(paddle.to_tensor([2, 2])).sum().backward()
    assert in_paddle.values_of_rows(table.weight.grad).tolist() == [[1], [1]]


def test_paddle_kernels_and_flags(paddle, in_paddle):
    """tests/rules/test_parity.py checks what each kernel computes."""
    w = paddle.zeros([1])
    in_paddle.kernels.sgd_(w, paddle.to_tensor([0.5]), paddle.ones([1]), None, False)
    assert w.item() == -0.5
    assert in_paddle.is_flag_set("FLAGS_enable_pir_api") and not in_paddle.is_flag_set("FLAGS_none")


def test_paddle_programs(paddle, in_paddle):
    w, seen = paddle.create_parameter([1], "float32"), []

    def look(x):
        value = in_paddle.as_program_value(w)
        seen.append(isinstance(value, paddle.pir.Value) and in_paddle.is_building_program())
        seen.append(any(each is w for each in in_paddle.tensors_in_programs()))
        with in_paddle.outside_program():
            seen.append(not in_paddle.is_building_program() and paddle.ones([1]).item() == 1)
        return x + value

    def step(x):
        return look(x)

    in_paddle.break_graph_at(look)
    paddle.jit.to_static(step, full_graph=True)(paddle.ones([1]))
    assert seen == [True] * 3 and not in_paddle.is_building_program()
    assert in_paddle.swap_frame_hook(None) is None
    paddle.jit.enable_to_static(False)
    try:
        assert not in_paddle.is_to_static_enabled()
    finally:
        paddle.jit.enable_to_static(True)
    assert in_paddle.is_to_static_enabled()


def test_paddle_layers(paddle, in_paddle):
    nn = paddle.nn
    layer = nn.utils.weight_norm(nn.Linear(1, 1))
    layer.register_buffer("saved", paddle.ones([1]))
    layer.register_buffer("unsaved", paddle.ones([1]), persistable=False)
    assert [in_paddle.is_saved_buffer(layer, x) for x in ("saved", "unsaved")] == [True, False]
    assert [in_paddle.NORMS[type(x)] for x in in_paddle.forward_pre_hooks(layer)] == ["weight_norm"]
    before = layer.weight
    with in_paddle.without_norm_hooks(layer) as (hook,):
        layer(paddle.ones([1, 1]))
    assert layer.weight is before and list(in_paddle.forward_pre_hooks(layer)) == [hook]
    with paddle.LazyGuard():
        lazy = nn.Linear(1, 1)
    assert in_paddle.is_lazy(lazy.weight) and not in_paddle.is_lazy(layer.bias)
    assert in_paddle.Attributes(paddle.regularizer.L2Decay(0.25)).coeff == 0.25


@pytest.mark.parametrize(
    ("kind", "first", "given"),
    [
        ("BatchNorm2D", [2], {"epsilon": 0.5, "momentum": 0.25}),
        ("InstanceNorm2D", [], {"num_features": 2, "epsilon": 0.5}),
        ("GroupNorm", [], {"num_groups": 2, "num_channels": 4, "epsilon": 0.5}),
        ("LayerNorm", [], {"normalized_shape": [2, 3], "epsilon": 0.5}),
        ("Conv1D", [2, 2], {"kernel_size": [3], "stride": [2], "dilation": [3], "groups": 2}),
        ("Conv1D", [2, 2, 3], {"padding": 1, "padding_mode": "reflect", "data_format": "NLC"}),
        ("Embedding", [], {"num_embeddings": 3, "embedding_dim": 1, "padding_idx": 1}),
        ("Embedding", [3, 1], {"max_norm": 2.0, "norm_type": 1.0}),
    ],
)
def test_paddle_layers_keep_their_arguments(paddle, in_paddle, kind, first, given):
    options = in_paddle.Attributes(getattr(paddle.nn, kind)(*first, **given))
    assert {name: getattr(options, name) for name in given} == given
    assert not hasattr(options, "nonsense")


def test_paddle_optimizers(paddle, in_paddle):
    w, clip = paddle.create_parameter([1], "float32"), paddle.nn.ClipGradByNorm(1.0)
    optimizer = paddle.optimizer.Adam(0.5, parameters=[{"params": [w]}], grad_clip=clip, name="a")
    w.sum().backward()
    optimizer.step()
    kept = in_paddle.Attributes(optimizer)
    assert (kept.learning_rate, kept.grad_clip, kept.name) == (0.5, clip, "a")
    assert kept.param_groups[0]["params"][0] is w and kept.default_dict["beta1"] == 0.9
    assert list(kept.accumulators["a_moment1"]) == [w.name]
    assert kept.master_weights == kept.accumulators_holder == {}


# TensorFlow


def test_tensorflow_variables_and_calls(tensorflow, in_tensorflow):
    tf = tensorflow
    with tf.distribute.MirroredStrategy(["CPU:0"]).scope():
        variable = in_tensorflow.UnmirroredVariable(tf.ones([2, 3]), trainable=False)
    assert isinstance(variable, tf.Variable)
    assert not isinstance(variable, tf.distribute.DistributedValues)
    assert in_tensorflow.element_count(x := tf.ones([2, 3])) == 6
    stand_in = in_tensorflow.variable_without_memory(variable)
    double = tf.function(lambda x: 2 * x, autograph=False).get_concrete_function(stand_in)
    assert_equal(in_tensorflow.call_unchecked(double, [variable.handle]).numpy(), 2)
    function = tf.function(lambda x: x + variable).get_concrete_function(x)
    assert_equal(in_tensorflow.call_unchecked(function, [x]).numpy(), 2)


@pytest.mark.parametrize("xla", [False, True])
def test_tensorflow_graphs(tensorflow, in_tensorflow, xla):
    seen = []

    @tensorflow.function(jit_compile=xla, autograph=False)
    def square(x):
        in_tensorflow.at_end_of_graph(lambda: seen.append("end"))
        seen.append(in_tensorflow.is_in_xla())
        return in_tensorflow.exact_matmul(1)(in_tensorflow.optimization_barrier(x), x) if xla else x

    result = square(x := np.float32([[[1, 2], [3, 4]]]))
    assert seen == [xla, "end"]
    assert_equal(result.numpy(), x @ x if xla else x)


def test_tensorflow_outside_a_cluster(in_tensorflow):
    """tests/distributed/on_workers.py runs inside one."""
    in_tensorflow.wait_for_workers()
    assert in_tensorflow.is_chief()


def test_tensorflow_marks_what_autograph_leaves_alone(tensorflow):
    assert tensorflow.autograph.experimental.do_not_convert(lambda: 0).autograph_info__ is None


def test_tensorlayerx_modules(in_tensorflow, tlx):
    norm = tlx.nn.BatchNorm(num_features=2)
    assert in_tensorflow.is_tensorlayerx_module(norm)
    assert not in_tensorflow.is_tensorlayerx_module(tlx)
    trained = {name: x for name, _, x in in_tensorflow.tensorlayerx_variables(norm)}
    assert trained == {"gamma": True, "beta": True, "moving_mean": False, "moving_var": False}
    assert in_tensorflow.is_unbuilt(tlx.nn.Linear(2)) and not in_tensorflow.is_unbuilt(norm)


# Keras


def test_keras_scopes_and_variables(keras, in_keras):
    seen = []

    class Looking(keras.Layer):
        def call(self, x):
            seen.append(in_keras.in_symbolic_scope())
            return x

    Looking()(keras.Input([1]))
    assert seen[-1] and not in_keras.in_symbolic_scope()
    with keras.StatelessScope() as scope:
        assert in_keras.open_stateless_scope() is scope and scope.state_mapping == {}
    assert in_keras.open_stateless_scope() is None
    first, second = (keras.Variable(np.ones(1)) for _ in range(2))
    numbers = [int(in_keras.unique_id(each).rpartition("_")[2]) for each in (first, second)]
    assert numbers[0] < numbers[1] and not in_keras.has_no_value(first)
    first._value = None  # As JAX's trainer does.
    assert in_keras.has_no_value(first)
    trainer = Path(keras.src.__file__).parent / "backend/jax/trainer.py"  # Importing it needs JAX.
    assert "_value = None" in trainer.read_text()


def test_a_keras_variable_holds_a_copy(keras, in_keras):
    variable = keras.Variable(np.ones(2), dtype="float16")
    before = dict(vars(variable))
    in_keras.hold_a_copy(variable, "float32")
    variable.assign(np.full(2, 1e9))
    assert variable.dtype == "float32" and variable.numpy().tolist() == [1e9, 1e9]
    vars(variable).update(before)
    assert variable.dtype == "float16" and variable.numpy().tolist() == [1, 1]


def test_keras_layers(keras, in_keras):
    norm = keras.layers.BatchNormalization(name="norm")
    inner, x = keras.Sequential([norm]), keras.Input([2])
    model = keras.Model(x, inner(x))
    assert inner in in_keras.sublayers(model) and norm not in in_keras.sublayers(model)
    assert {model, inner, norm} <= set(in_keras.all_layers(model))
    assert list(map(len, in_keras.nodes_by_depth(model))) == [1, 1]
    assert in_keras.torch_submodules(model) == {}
    norm.trainable = False
    trainable, others = in_keras.own_variables(norm)
    assert [x.name for x in (trainable[0], others[0])] == ["gamma", "moving_mean"]
    variables = in_keras.file_places(inner)[1]
    assert variables["layers", "batch_normalization"]["0"] is norm.gamma


def test_keras_attention_windows(keras, in_keras):
    kind = keras.layers.MultiHeadAttention
    assert in_keras.sliding_window(kind(1, 2)) is None
    if "sliding_window" in inspect.signature(kind.__init__).parameters:
        assert in_keras.sliding_window(kind(1, 2, sliding_window=3)) == 3


def test_keras_optimizers(keras, in_keras):
    kernel, bias = keras.Variable(np.ones((2, 2)), name="k"), keras.Variable(np.ones(2), name="b")
    schedule = keras.optimizers.schedules.ExponentialDecay(0.1, 1, 0.5)
    optimizer = keras.optimizers.AdamW(schedule, use_ema=True)
    optimizer.exclude_from_weight_decay(var_names=["b"])
    assert in_keras.rate_as_given(optimizer) is schedule
    for count in (0, 2):  # Before and after it is built.
        assert [in_keras.decays(optimizer, x) for x in (kernel, bias)] == [True, False]
        assert len(in_keras.trained_variables(optimizer)) == count
        assert len(in_keras.moving_averages(optimizer)) == count
        optimizer.build([kernel, bias])
    assert in_keras.call_count(optimizer).numpy() == 0
    if hasattr(keras.optimizers, "Muon"):
        muon = keras.optimizers.Muon()
        assert [in_keras.muon_leaves_to_adam(muon, x) for x in (kernel, bias)] == [False, True]


# JAX and Flax


def test_jax_traces(jax, in_jax):
    seen = []

    def look(x):
        seen.append((in_jax.current_trace(), in_jax.graph_trace()))
        return x

    look(1.0), jax.grad(look)(1.0), jax.jit(jax.vmap(jax.grad(look)))(np.ones(1))
    (outermost, none), (_, none_in_grad), (innermost, graph) = seen
    assert none is None and none_in_grad is None and in_jax.parent_of(outermost) is None
    assert graph not in (None, innermost) and in_jax.parent_of(graph) is not None


def test_jax_remat_without_tracing(jax, in_jax):
    seen = []

    def scaled(x, power, *, by):
        seen.append(isinstance(x, jax.core.Tracer))
        return {"y": by * x**power}

    scaled, x = jax.checkpoint(scaled, static_argnums=1), jax.numpy.float32(3)
    with jax.disable_jit(), in_jax.remat_without_tracing(), in_jax.remat_without_tracing():
        assert scaled(x, 2, by=x) == scaled(x, 3, by=1.0) == {"y": 27}
        assert seen == [False, False]
        assert jax.grad(lambda x: scaled(x, 2, by=x)["y"])(x) == 27
    assert scaled(x, 2, by=x) == {"y": 27} and seen[-1]


def test_the_values_under_vmap(jax, in_jax):
    x, seen = jax.numpy.arange(24.0).reshape(2, 3, 4), []

    def look(value):
        seen.append(in_jax.is_eager_but_for_vmap())
        if seen[-1]:
            with jax.core.eval_context():
                np.testing.assert_array_equal(in_jax.whole_batch(value), x.transpose(2, 0, 1))
        return value.sum()

    jax.vmap(jax.vmap(look), in_axes=2)(x)
    jax.grad(lambda x: jax.vmap(look)(x).sum())(x)
    jax.vmap(jax.jit(look))(x)
    assert seen == [True, False, False]


def test_an_array_is_overwritten_and_its_alias_is_not(jax, in_jax):
    original = jax.numpy.zeros(2)
    alias = in_jax.alias(original)
    assert np.asarray(alias).tolist() == [0, 0]
    in_jax.overwrite(alias, jax.numpy.ones(2))
    assert np.asarray(alias).tolist() == (alias * 1).tolist() == [1, 1]
    assert (original * 1).tolist() == [0, 0]


def test_flax_modules(jax, in_jax):
    from flax import nnx

    class Unsorted(nnx.Module):
        def __init__(self):
            self.b, self.a = nnx.Param(np.ones(1)), nnx.Param(np.ones(1))

    seen = []

    @nnx.jit
    def look(model):
        seen.append((list(in_jax.attributes_as_made(model)), in_jax.is_in_flax_transformation()))

    look(Unsorted())
    assert seen == [(["b", "a"], True)] and not in_jax.is_in_flax_transformation()


def test_flax_takes_a_new_kind_of_node(jax, in_jax):
    from flax import nnx

    class Box:
        pass

    def flatten(box):
        return list(vars(box).items()), None

    def fill(box, items):
        vars(box).update(items)

    in_jax.register_graph_node(Box, flatten, setattr, delattr, lambda _: Box(), id, fill)
    fill(box := Box(), {"w": nnx.Param(np.ones(1))})
    assert nnx.clone(box).w is not box.w


def test_flax_allows_changes_under_grad(jax, in_jax):
    from flax import nnx

    count, outside = nnx.BatchStat(jax.numpy.zeros(())), in_jax.current_trace()

    def loss(x):
        with in_jax.flax_allowing_changes(outside) as assigned:
            count.set_value(x + 1)
            assert list(assigned) == [id(count)]
            return count.get_value()

    assert jax.grad(loss)(1.0) == 1 and count.get_value() == 0


# MindSpore


def test_mindspore_tensors(mindspore, in_mindspore):
    x = mindspore.Tensor.from_numpy(array := np.ones((2, 3), "float32"))
    in_mindspore.wait()
    assert in_mindspore.address_of(x) == array.ctypes.data
    assert in_mindspore.is_contiguous(x) and not in_mindspore.is_contiguous(x.T)
    assert tuple(getattr(x, in_mindspore.SHAPE)) == (2, 3)
    assert getattr(x, in_mindspore.DTYPE) == mindspore.float32


def test_mindspore_gradients(mindspore, in_mindspore):
    used, unused = (mindspore.Parameter(np.float32([3])) for _ in range(2))
    with in_mindspore.recording(False):
        assert not in_mindspore.was_recorded(used * used)
    with in_mindspore.recording():
        loss = used * used
    assert in_mindspore.was_recorded(loss)
    grads = in_mindspore.backward(loss, [used, unused], None, keep_graph=False)
    assert grads[0].asnumpy() == 6 and grads[1] is None


def test_mindspore_compiler(mindspore, in_mindspore, tmp_path, monkeypatch):
    """test_compiled_frameworks.py checks that the other two modes of `jit` are recognized."""
    monkeypatch.chdir(tmp_path)
    seen = []

    @mindspore.ops.constexpr(reuse_result=False, check=False)
    def look():
        seen.append((in_mindspore.is_compiling(), in_mindspore.compiled_code_assigns("lr")))
        return 2

    def double(x):
        return x * look()

    x = mindspore.Tensor([1.0])
    assert_allclose(in_mindspore.compiled(double, [x])(x).asnumpy(), 2)
    assert seen[0] == (True, False) and not in_mindspore.is_compiling()
    assert not in_mindspore.is_reading_bytecode() and not in_mindspore.stop_recording_graph()


def test_mindspore_cells(mindspore, in_mindspore):
    cell = mindspore.nn.Cell()
    cell.register_buffer("saved", mindspore.Tensor([1.0]))
    cell.register_buffer("unsaved", mindspore.Tensor([1.0]), persistent=False)
    assert [in_mindspore.is_saved_buffer(cell, x) for x in ("saved", "unsaved")] == [True, False]
    cell.listed = mindspore.ParameterTuple([mindspore.Parameter(np.ones(1), name="w")])
    assert "listed" in vars(cell) | in_mindspore.parameter_lists(cell)


def test_mindspore_training(mindspore, in_mindspore):
    nn, train = mindspore.nn, mindspore.train
    cell = nn.Dense(1, 1)
    groups = [{"params": [cell.weight], "lr": 0.5}, {"params": [cell.bias]}]
    optimizer = nn.SGD(groups, nn.ExponentialDecayLR(0.1, 0.5, 1))
    assert isinstance(optimizer.learning_rate[0], in_mindspore.ConstantRateCell)
    manager = mindspore.amp.FixedLossScaleManager(drop_overflow_update=False)
    scaled = train.Model(cell, nn.MSELoss(), optimizer, loss_scale_manager=manager)
    assert in_mindspore.has_loss_scale_manager(scaled)
    assert not in_mindspore.has_loss_scale_manager(train.Model(cell))


# Protected members, which our subclasses of the frameworks' optimizers override or use


@pytest.mark.parametrize("owner", PROTECTED)
def test_the_frameworks_still_use_what_our_subclasses_override(owner):
    framework = owner.partition(".")[0].replace("keras", "tensorflow")
    if framework not in BACKENDS:
        pytest.skip(f"needs {framework}")
    classes = pkgutil.resolve_name(owner).__mro__[:-1]
    source = "".join(map(inspect.getsource, classes))
    assert [name for name in PROTECTED[owner] if not re.search(rf'[."]{name}\b', source)] == []


# MLX


def test_mlx_names_frozen_parameters(in_mlx):
    from mlx import nn

    layer = nn.Linear(2, 2).freeze(keys="bias")
    assert in_mlx.frozen_names(layer) == layer.parameters().keys() - layer.trainable_parameters()


def test_mlx_schedules(in_mlx):
    from mlx import optimizers

    schedule = optimizers.cosine_decay(0.1, 10)
    assert in_mlx.schedules_of(optimizers.SGD(schedule)) == {"learning_rate": schedule}
    assert in_mlx.schedules_of(optimizers.SGD(0.1)) == {}
