"""Which kernel runs, when it is compiled, and where it is kept."""

import os
import subprocess
import sys
import textwrap
from collections import Counter

import numpy as np
import pytest

import tlx_optim
from tests.helpers.support import apply, weight
from tlx_optim.kernels.cpu.compiler import compiled

NATIVE = {
    "SGD": ("_fused_sgd_", "ResourceApplyGradientDescent", "sgd_", "ApplyGradientDescent"),
    "Momentum": ("_fused_sgd_", "ResourceApplyMomentum", "merged_momentum_", "ApplyMomentum"),
    "Adagrad": ("_fused_adagrad_", "ResourceApplyAdagradV2", "adagrad_", "ApplyAdagradV2"),
    "Adam": ("_fused_adam_", "ResourceApplyAdam", "merged_adam_", "Adam"),
    "AdamW": ("_fused_adamw_", "ResourceApplyAdam", "adamw_", "AdamWeightDecay"),
    "Adadelta": ("_foreach_addcmul_", "ResourceApplyAdadelta", "adadelta_", "ApplyAdadelta"),
    "Adamax": ("_foreach_maximum_", "ResourceApplyAdaMax", "adamax_", "ApplyAdaMax"),
}


def torch_calls(step):
    from torch.utils._python_dispatch import TorchDispatchMode

    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            calls.append(op.overloadpacket.__name__)
            return op(*args, **(kwargs or {}))

    calls = []
    with Spy():
        step()
    return calls


def python_calls(step):
    """The compiled functions and the MindSpore primitives that `step` calls."""
    calls = []

    def watch(frame, event, function):
        if event == "c_call":
            calls.append(function.__name__)
        elif event == "call" and frame.f_code.co_name == "_run_op":
            calls.append(frame.f_locals["op_name"])

    sys.setprofile(watch)
    try:
        step()
    finally:
        sys.setprofile(None)
    return calls


@pytest.mark.parametrize("name", NATIVE)
@pytest.mark.parametrize("framework_name", ["torch", "tensorflow", "paddle", "mindspore"])
def test_the_native_kernel_is_what_runs(framework_name, name):
    backend = tlx_optim.get_backend(framework_name)
    expected = NATIVE[name][["torch", "tensorflow", "paddle", "mindspore"].index(framework_name)]
    options = {"momentum": 0.9} if name == "Momentum" else {}
    optimizer = tlx_optim.create(name, 1.0, weight_decay=0.1, kernel="native", **options)
    w = weight(backend, [1, 1])

    def step():
        apply(optimizer, backend, [[1, 1]], [w])

    if framework_name == "tensorflow":
        step()
        step()
        calls = [op.type for op in graph_of(optimizer).graph.get_operations()]
    else:
        calls = torch_calls(step) if framework_name == "torch" else python_calls(step)
    assert expected in calls
    assert (backend.to_numpy(w) < 1).all()


def kernel_of(optimizer):
    return optimizer._store.plans.plans[0].buckets[0].kernel


def code_of(optimizer):
    kernel = kernel_of(optimizer)
    return getattr(kernel, "_kernel", kernel).code


def graph_of(optimizer):
    return kernel_of(optimizer).graph


@pytest.mark.parametrize("kernel", ["native", "ops"])
def test_a_step_reads_no_tensor_on_the_host(kernel):
    backend = tlx_optim.get_backend("torch")
    clips = [tlx_optim.ClipGradByNorm(1), tlx_optim.ClipByGlobalNorm(1)]
    optimizer, w = tlx_optim.Adam(grad_clip=clips, kernel=kernel), weight(backend, [1, 1])
    calls = Counter(torch_calls(lambda: apply(optimizer, backend, [[1, 1]], [w])))
    assert calls["_foreach_norm"] == 2 and not calls["_local_scalar_dense"]


@pytest.mark.parametrize(("name", "decay"), [("numpy", 0.0), ("tensorflow", 1e-9)])
def test_new_numbers_need_no_new_kernel(name, decay):
    backend = tlx_optim.get_backend(name)
    optimizer, w = tlx_optim.Adam(0.1, weight_decay=decay, kernel="generated"), weight(backend, [1])
    apply(optimizer, backend, [[1]], [w])
    code = code_of(optimizer)
    compilations = compiled.cache_info().misses
    optimizer.lr, optimizer.beta_1, optimizer.eps, optimizer.weight_decay = 1.0, 0.5, 1e6, 1e3
    apply(optimizer, backend, [[1]], [w])
    assert code_of(optimizer) == code
    assert compiled.cache_info().misses == compilations
    mean, root = (0.05 + 901 / 2) / 0.75, np.sqrt((0.999e-3 + 1e-3 * 901**2) / (1 - 0.999**2))
    assert backend.to_numpy(w).item() == pytest.approx(0.9 - mean / (root + 1e6), abs=1e-6)


def test_explain_says_what_serves_which_weights_and_why():
    base = np.zeros(8, np.float32)
    weights = {"plain": np.zeros((2, 3), np.float32), "strided": base[::2]}
    assert tlx_optim.Lamb(params=weights).explain().splitlines() == [
        f"Lamb on numpy {np.__version__}, kernel='auto'",
        "generated: a Numba kernel",
        "  for 6 float32 values on cpu: weight 'plain'",
        "ops: numpy operations",
        "  for 4 float32 values on cpu: weight 'strided'",
        "  passed over generated: the weight is a view with gaps in its memory",
        "  passed over native: numpy has no optimizer kernels",
    ]


STEP = """
    import numpy as np, tlx_optim
    w, g = np.zeros(2_000_000, "float32"), np.ones(2_000_000, "float32")
    opt = tlx_optim.SGD(1.0)
    opt.apply_gradients([(g, w)])
    assert (w == -1).all()
    print(opt.explain())
"""


def start(*scripts, **environment):
    source = "".join(map(textwrap.dedent, scripts))
    environment = (
        os.environ | {"OMP_NUM_THREADS": "2"} | {k: str(v) for k, v in environment.items()}
    )
    return subprocess.Popen(
        [sys.executable, "-c", source], env=environment, stdout=subprocess.PIPE, text=True
    )


def output(process):
    text = process.communicate(timeout=200)[0]
    assert process.returncode == 0
    return text


def test_the_disk_cache_serves_racing_processes_and_outlives_damage(tmp_path):
    settings = {"TLX_OPTIM_CACHE": tmp_path, "NUMBA_DEBUG_CACHE": 1}
    assert any("data saved" in output(each) for each in [start(STEP, **settings) for _ in range(2)])
    warm = output(start(STEP, **settings))
    assert "data loaded" in warm and "data saved" not in warm
    (data,), (index,), (source,) = map(tmp_path.rglob, ["*.nbc", "*.nbi", "*.py"])
    whole, text = data.read_bytes(), source.read_text()
    data.write_bytes(whole[:4096] + bytes(4096) + whole[8192:])
    source.write_text("")
    assert "data saved" in output(start(STEP, **settings)) and source.read_text() == text
    index.write_bytes(bytes([index.read_bytes()[0] ^ 1]) + index.read_bytes()[1:])
    assert "data saved" in output(start(STEP, **settings))
    assert "data loaded" in output(start(STEP, **settings))


def test_a_home_that_cannot_be_written(tmp_path):
    # Not a permission bit, which root ignores: nothing can be made under a file.
    (tmp_path / "file").touch()
    process = start(STEP, HOME=tmp_path / "file" / "home", XDG_CACHE_HOME="", TLX_OPTIM_CACHE="")
    assert "a Numba kernel" in output(process)


def test_without_numba_another_path_serves():
    explained = output(start("import sys; sys.modules['numba'] = None", STEP))
    assert "\nops: " in explained and "Numba cannot be imported" in explained


def test_a_forked_child_can_step():
    child = """
        import os
        if (pid := os.fork()) == 0:
            opt.apply_gradients([(g, w)])
            os._exit(0 if (w == -2).all() else 1)
        assert os.waitpid(pid, 0)[1] == 0
        opt.apply_gradients([(g, w)])
        print(w.min(), w.max())
    """
    assert output(start(STEP, child)).endswith("-2.0 -2.0\n")


@pytest.mark.filterwarnings("ignore:.*fork")
def test_steps_between_the_batches_of_a_forked_data_loader():
    script = """
        import torch, tlx_optim
        from torch.utils.data import DataLoader
        w, opt = torch.nn.Parameter(torch.zeros(1_000_000)), tlx_optim.SGD(1.0)
        loader = DataLoader(torch.ones(3), num_workers=1, multiprocessing_context="fork")
        for epoch in range(2):
            for value in loader:
                opt.apply_gradients([(value.expand_as(w), w)])
        print(w.unique().tolist())
    """
    assert output(start(script)) == "[-6.0]\n"
