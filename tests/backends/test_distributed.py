"""Two real replicas, with half of the batch each, against one float64 process with all of it.

Each framework is launched once, and goes through the scenarios in tests/distributed/.
"""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tlx_optim
from tests.distributed import problem
from tests.distributed.launch import launch
from tests.distributed.problem import BATCHES, POISONED, SAVED_AT, START, STEPS, OneProcess
from tests.helpers.support import FRAMEWORKS

FRAMEWORK_OF = {
    "ddp": "torch",
    "fsdp": "torch",
    "zero": "torch",
    "deepspeed": "deepspeed",
    "mirrored": "tensorflow",
    "mirrored_function": "tensorflow",
    "tensorflow": "tensorflow",
    "workers": "workers",
    "workers_function": "workers",
    "paddle": "paddle",
    "mindspore": "mindspore",
}
STRATEGIES = ["mirrored", "mirrored_function", "workers", "workers_function"]
ENGINES = ["ddp", "fsdp", *STRATEGIES, "paddle", "mindspore"]
#: Those whose reductions the scenarios can count.
COUNTING = ["ddp", "fsdp", "mirrored", "mirrored_function", "mindspore"]


def framework_of(name):
    return next(FRAMEWORK_OF[word] for word in name.split() if word in FRAMEWORK_OF)


def cases(arguments, rows):
    """Parametrize over the rows whose first item names a result of a framework under test."""
    rows = [row if isinstance(row, tuple) else (row,) for row in rows]
    tested = [*FRAMEWORKS, *["deepspeed"] * ("torch" in FRAMEWORKS)]
    tested += ["workers"] * ("tensorflow" in FRAMEWORKS)
    chosen = [pytest.param(*row, id=row[0]) for row in rows if framework_of(row[0]) in tested]
    return pytest.mark.parametrize(arguments, chosen)


class Runs:
    """Launches overlap, as most of a launch is spent importing or waiting."""

    def __init__(self, frameworks, folders, pool):
        self._folders = {each: folders.mktemp(each) for each in frameworks}
        self._reports = {
            each: pool.submit(launch, each, self._folders[each]) for each in frameworks
        }

    def folder(self, name):
        return self._folders[framework_of(name)]

    def __getitem__(self, name):
        """The result of each process."""
        results = [report[name] for report in self._reports[framework_of(name)].result()]
        for result in results:
            if isinstance(result, Exception):
                raise result
        return results


@pytest.fixture(scope="module")
def runs(request, tmp_path_factory):
    selected = [item for item in request.session.items if item.path == request.path]
    names = [item.callspec.id for item in selected if not item.get_closest_marker("skip")]
    with ThreadPoolExecutor(2) as pool:
        yield Runs(sorted(set(map(framework_of, names))), tmp_path_factory, pool)


def assert_near(values, expected):
    for value, wanted in zip(values, expected, strict=True):
        np.testing.assert_allclose(value, wanted, rtol=1e-5, atol=2e-6)


def assert_follows(results, alone):
    """The replicas have the same bits as each other, and the state of the one process."""
    first, second = (copy for result in results for copy in result["copies"])
    np.testing.assert_equal(first, second)
    assert_near(first, alone.weights.values())
    wanted = alone.opt.state_dict()
    for state in (result["state"] for result in results if "state" in result):
        assert state["iterations"] == wanted["iterations"]
        for ours, theirs in zip(state["weights"], wanted["weights"], strict=True):
            assert ours["count"] == theirs["count"]
            assert_near(ours["slots"].values(), theirs["slots"].values())


@cases(
    "name",
    [
        f"{engine} {style}"
        for engine in ENGINES
        for style in ("lamb", "recorded", "accumulated", "resumed")
    ]
    + [
        "ddp views",
        "fsdp other mesh",
        "fsdp after evaluation",
        "paddle to_static",
        "paddle compiled step",
        "mindspore jit",
    ],
)
def test_lamb_with_a_global_clip_equals_one_process(runs, name):
    alone = OneProcess().train()
    assert_follows(runs[name], alone)
    # Clipped Lamb would not notice a gradient that was summed twice, but the norm does.
    assert alone.opt.grad_norm > 0.5
    for result in runs[name]:
        assert result["grad_norm"] == pytest.approx(alone.opt.grad_norm, rel=1e-5)


@cases(
    "name, optimizer",
    [(f"{engine} sgd", "sgd") for engine in ENGINES]
    + [(f"{engine} clipped_by_hand", "lamb") for engine in ENGINES]
    + [(f"fsdp {each} {kernel}", each) for each in problem.OPTIMIZERS for kernel in ("auto", "ops")]
    + [
        ("fsdp tensor_clip native", "tensor_clip"),
        ("fsdp two_clips native", "two_clips"),
        ("fsdp bare clip", "lamb"),
        ("mirrored across runs", "sgd"),
        ("mirrored outside run", "lamb"),
        ("mindspore summed", "sgd"),
    ],
)
def test_other_optimizers_and_clips_equal_one_process(runs, name, optimizer):
    assert_follows(runs[name], OneProcess(optimizer).train())


@cases(
    "name",
    [f"{e} {style}" for e in COUNTING for style in ("lamb", "accumulated")]
    + [f"{engine} clipped_by_hand" for engine in ("mirrored", "mirrored_function", "mindspore")],
)
def test_an_update_reduces_once(runs, name):
    assert {result["reductions"] for result in runs[name]} == {1}


@cases("name", ["paddle no_sync"])
def test_no_sync_keeps_each_ranks_own_gradients(runs, name):
    for (grads, attributes), half in zip(runs[name], np.split(BATCHES[0], 2), strict=True):
        assert_near(grads, problem.gradients(START.values(), half))
        assert attributes == [None, None, None, [7]]


@cases(
    "name",
    [f"{engine} {how}" for engine in ENGINES for how in ("skip", "loss_scale")]
    + ["fsdp one shard"],
)
def test_all_skip_when_one_is_not_finite(runs, name):
    assert_follows(runs[name], OneProcess().train(left_out=POISONED))
    for result in runs[name]:
        assert result["state"]["skipped_steps"] == 1
        if name.endswith("loss_scale"):
            assert result["state"]["loss_scale"]["scale"] == tlx_optim.LossScale().initial_scale / 2


@cases("engine", ENGINES)
def test_the_chief_writes_a_checkpoint_that_one_process_resumes(runs, engine):
    assert all(runs[f"{engine} saved"]), "save() returned before the file was there"
    (path,) = runs.folder(engine).glob(f"{engine}.*.safetensors")
    resumed = OneProcess()
    tlx_optim.load(path, resumed.opt, resumed.weights)
    resumed.train(range(SAVED_AT, STEPS))
    assert_near(resumed.weights.values(), OneProcess().train().weights.values())


@cases(
    "name, resumed_by",
    [
        ("fsdp drop-in", "drop-in"),
        ("fsdp to_native", "to_native"),
        ("fsdp torch.optim", "drop-in"),
    ],
)
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_sharded_checkpoint_resumes_on_two_processes_and_on_one(runs, name, resumed_by):
    from tests.distributed.on_torch import TorchLoop

    for result in runs[name]:
        np.testing.assert_equal(result["resumed"], result["unbroken"])
    alone = TorchLoop(resumed_by).load(runs.folder(name) / name.removeprefix("fsdp "))
    np.testing.assert_equal(alone.arrays(), result["saved"])
    wanted = TorchLoop("torch.optim").train(range(STEPS)).arrays()
    assert_near(alone.train(range(SAVED_AT, STEPS)).arrays(), wanted)
    assert_near(result["unbroken"], wanted)


@cases(
    "name",
    [f"fsdp {each}" for each in problem.RECIPES]
    + [
        f"{engine} {each}"
        for engine in STRATEGIES
        for each in ("Muon global", "Adafactor tensor", "Prodigy global")
    ],
)
@pytest.mark.exhaustive(when=problem.is_exhaustive)
def test_matrix_rules_averages_and_statistics_equal_one_process(runs, name):
    def loss():
        return problem.loss(alone.weights.values(), BATCHES[0]).mean()

    optimizer = name.partition(" ")[2]
    alone = OneProcess(optimizer).train(range(SAVED_AT))
    with alone.opt.averaged():
        inside, averages = loss(), [weight.copy() for weight in alone.weights.values()]
    outside = loss()
    assert abs(inside / outside - 1) > 1e-3
    alone.train(range(SAVED_AT, STEPS))
    assert_follows(runs[name], alone)
    for result in runs[name]:
        assert_near(result["losses"], [outside, inside, outside])
        assert result["losses"][0] == result["losses"][2]
        for copy in result["averages"]:
            assert_near(copy, averages)
        for weight, norms in alone.opt.stats().items():
            assert result["stats"][weight] == pytest.approx(norms, rel=1e-5, abs=2e-6)
        for key in ("copies", "state"):
            np.testing.assert_equal(result["resumed"][key], result[key])
    resumed = OneProcess(optimizer)
    tlx_optim.load(runs.folder(name) / f"{name}.safetensors", resumed.opt, resumed.weights)
    assert_near(resumed.train(range(SAVED_AT, STEPS)).weights.values(), alone.weights.values())


@cases(
    "name",
    [f"fsdp {adapter} {kind}" for adapter in ("drop-in", "to_native") for kind in problem.KINDS],
)
@pytest.mark.exhaustive(when=problem.is_exhaustive)
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_sharded_checkpoint_holds_factors_numbers_and_averages(runs, name):
    from tests.distributed.on_torch import TorchLoop

    adapter = name.removeprefix("fsdp ")
    for result in runs[name]:
        np.testing.assert_equal(result["resumed"], result["unbroken"])
    alone = TorchLoop(adapter).load(runs.folder(name) / adapter)
    np.testing.assert_equal(alone.arrays(), result["saved"])
    wanted = TorchLoop(adapter).train(range(STEPS)).arrays()
    assert_near(alone.train(range(SAVED_AT, STEPS)).arrays(), wanted)
    assert_near(result["unbroken"], wanted)


@cases("name", [f"fsdp attention {x} {axis}" for x in ("Muon", "Adafactor") for axis in (0, 1)])
@pytest.mark.exhaustive(when=problem.is_exhaustive)
def test_the_parts_of_a_fused_weight_need_not_be_its_shards(runs, name):
    from tests.distributed.on_torch import attention

    for weights in runs[name]:
        assert_near(weights, attention(name.split()[2]))


@cases(
    "name",
    [
        f"fsdp {rule} by {placement}"
        for rule in ("Muon", "Muon with a clip", "Adafactor", "Means", "Whitening")
        for placement in ("rows", "columns", "copies")
    ],
)
def test_a_matrix_rule_on_shards_equals_one_process(runs, name):
    from tests.distributed.matrix_rules import on_every_shape

    wanted = on_every_shape(name.removeprefix("fsdp ").partition(" by ")[0])
    for arrays in runs[name]:
        for found, expected in zip(arrays, wanted, strict=True):
            np.testing.assert_allclose(found, expected, rtol=1e-9, atol=1e-11)


@cases("name", ["ddp Muon work", "fsdp Muon work"])
def test_each_of_two_ranks_does_half_of_muons_products_at_the_same_time(runs, name):
    from tests.distributed.matrix_rules import work

    wanted, all_products, _ = work(lambda model: model, "Muon")
    for weights, products, collectives in runs[name]:
        assert_near(weights, wanted)
        assert products == all_products / 2
        # One round for all shapes: DDP compares the ranks and sends results, FSDP2 sends both ways.
        assert len(collectives) == 2


@cases("name", ["fsdp Adafactor work"])
def test_adafactor_sends_only_its_factors(runs, name):
    from tests.distributed.matrix_rules import work

    for weights, _, collectives in runs[name]:
        assert_near(weights, work(lambda model: model, "Adafactor")[0])
        assert {kind for kind, _ in collectives} == {"allreduce_.default"}
        assert max(size for _, size in collectives) == 64


@cases("name", ["ddp Muon resumed"])
def test_muon_resumes_exactly_under_ddp(runs, name):
    for unbroken, resumed in runs[name]:
        np.testing.assert_equal(resumed, unbroken)


@cases(
    "name",
    [
        f"ddp Muon {how}"
        for how in ("local steps", "own gradients", "one rank", "one optimizer", "join", "zero")
    ],
)
def test_ranks_that_step_apart_each_compute_their_own_update(runs, name):
    from tests.distributed.matrix_rules import apart

    how = name.removeprefix("ddp Muon ")
    for rank, weights in enumerate(runs[name]):
        assert_near(weights, apart(how, rank, lambda model: model))


@cases("name, count", [("ddp kept", 4), ("ddp first layer", 2)])
def test_gradient_returns_the_average(runs, name, count):
    for grads in runs[name]:
        assert_near(grads, problem.gradients(START.values(), BATCHES[0])[:count])


@cases("name", ["workers fit"])
def test_fit_on_two_workers_equals_one_process_and_resumes(runs, name):
    assert_follows(runs[name], OneProcess().train())


@cases("name", ["tensorflow two devices"])
def test_tensorflow_variables_on_two_devices(runs, name):
    np.testing.assert_allclose(runs[name], [[0.125] * 2 + [-0.5] * 2], 1e-4)


@cases("name", ["fsdp sgd"])
def test_shards_get_the_fast_kernel(runs, name):
    for result in runs[name]:
        assert "generated: a Numba kernel, on this rank's shards" in result["explain"]


@cases("name", ["fsdp bfloat16"])
def test_small_updates_of_half_precision_shards_add_up(runs, name):
    np.testing.assert_allclose(runs[name], 0.9, atol=2**-9)


@cases("name", ["fsdp small slots auto", "fsdp small slots ops"])
def test_shards_have_bfloat16_slots(runs, name):
    np.testing.assert_array_equal(runs[name], -2.5)


@cases("name", ["fsdp int8 AdamW auto", "fsdp int8 AdamW ops", "fsdp int8 Muon auto"])
def test_shards_have_8_bit_slots(runs, name):
    from tests.distributed.on_torch import EightBitLoop

    start = (exact := EightBitLoop(name.split()[2])).weights()
    wanted = exact.train(range(6)).weights()
    for result, rows in zip(runs[name], (33, 32)):
        assert {("torch.int8", rows, 128), ("torch.float32", rows, 2)} <= set(result["shards"][0])
        assert set(result["shards"][1]) == {("torch.bfloat16", 32, 65)}
        np.testing.assert_equal(result["at one shard"], result["saved"])
        for run in ("resumed", "from a file", "from whole tensors", "offloaded"):
            np.testing.assert_equal(result[run], result["unbroken"])
        for run in ("unbroken", "resumed at one shard"):
            for found, expected, first in zip(result[run], wanted, start):
                assert np.linalg.norm(found - expected) < 0.05 * np.linalg.norm(expected - first)


@cases("name", ["fsdp eval mode ScheduleFreeAdamW", "fsdp eval mode AdamW"])
def test_a_sharded_checkpoint_resumes_from_eval_mode(runs, name):
    for result in runs[name]:
        np.testing.assert_equal(result["evaluated"], result["averaged"])
        np.testing.assert_equal(result["went on"], result["unbroken"])
        assert_near(result["resumed"], result["unbroken"])


@cases("name", ["zero AdamW", "zero int8", "zero int8 momentum", "zero tensor clip"])
def test_zero_redundancy_equals_one_process_and_resumes(runs, name):
    for result in runs[name]:
        np.testing.assert_equal(result["unbroken"], result["alone"])
        np.testing.assert_equal(result["resumed"], result["alone"])


@cases(
    "name",
    [
        f"deepspeed {stage} {x}"
        for stage in (1, 2, 3)
        for x in ("AdamW", "to_native", "SGD", "NAdam")
    ],
)
@pytest.mark.exhaustive
def test_deepspeed_trains_as_with_torchs_optimizer_and_resumes(runs, name):
    for result in runs[name]:
        assert_near(result["unbroken"], result["torch"])
        np.testing.assert_equal(result["resumed"], result["unbroken"])
        assert abs(result["unbroken"][0] - START["w1"]).max() > 0.01


@cases(
    "name, message",
    [
        (f"deepspeed {stage} {name}", message)
        for stage in (1, 2, 3)
        for name, message in [
            ("Muon", "Muon needs whole tensors"),
            ("Muon in the second group", "Muon needs whole tensors"),
            ("Adafactor", "Adafactor needs whole tensors"),
            ("Lamb", "Lamb needs whole tensors"),
            ("LARS", "LARS needs whole tensors"),
            ("ScheduleFreeAdamW", "ScheduleFreeAdamW needs the model's own weights"),
            ("max_grad_norm", 'Set "gradient_clipping"'),
            ("ClipGradByNorm", "needs whole tensors"),
            ("ClipByGlobalNorm", 'Set "gradient_clipping"'),
            ("on_nonfinite", "needs all the gradients"),
            ("ema", "ema= needs the model's own weights"),
            ("stats", "stats=True needs whole tensors"),
            ("a schedule", "use a torch scheduler"),
        ]
    ],
)
@pytest.mark.exhaustive
def test_under_deepspeed_the_first_step_refuses_what_needs_the_model(runs, name, message):
    for refusal, weights in runs[name]:
        assert message in refusal
        np.testing.assert_equal(weights, list(START.values()))


@cases("name", ["fsdp pieces", "fsdp pieces int8"])
def test_large_shards_are_cut_and_get_the_norms_of_whole_tensors(runs, name):
    assert max(runs[name]) < 1e-6


@cases("name", ["fsdp new strides"])
def test_slots_follow_the_memory_order_of_a_shard(runs, name):
    assert list(runs[name]) == [[[0, -2.5], [0, 0]] * 2] * 2


@cases("name", ["fsdp partial sums"])
def test_a_global_norm_spans_all_placements_without_overflow(runs, name):
    for weights in runs[name]:
        assert_near(weights, [[-3], [0, -4], [-12]])


@cases(
    "name, expected",
    [
        (
            "fsdp slots",
            [[{(3, 4)}, {(3,)}, {(1, 5)}, {(1,)}], [{(2, 4)}, {(2,)}, {(0, 5)}, {(0,)}]],
        ),
        ("mirrored traces", [1]),
        ("mirrored fit", [[2, 2]]),
        ("mirrored fit, schedule of ours", [[3, 3]]),
        ("mirrored fit, schedule of keras", [[3, 3]]),
        ("mirrored constant", [[-2, -2]]),
        ("mirrored one device", [[-1]]),
        *(
            (f"{engine} embedding {sparse}", [[[-1, -1, -2, 0]] * 2])
            for engine in ("mirrored", "mirrored_function")
            for sparse in ("dense", "rows")
        ),
        *(
            (f"{engine} {what}", [result] * 2)
            for engine in ("workers", "workers_function")
            for what, result in [
                ("embedding dense", [[-1, -1, -2, 0]]),
                ("embedding rows", [[-1, -1, -2, 0]]),
                ("dtypes", [[-3], [-3], [], [-3]]),
            ]
        ),
        ("workers traces", [1, 1]),
        ("workers fit, schedule of ours", [[3], [3]]),
        ("workers fit, schedule of keras", [[3], [3]]),
        ("paddle embedding", [([-2, 0, -2, 0], True), ([0, -2, -2, 0], True)]),
        ("mindspore dtypes", [[[[-1.5], [], -1.5]] * 3] * 2),
        ("mindspore stand_alone", [[[[-1], [], -1]], [[[-2], [], -2]]]),
    ],
)
def test_exact_results(runs, name, expected):
    assert runs[name] == expected


@cases(
    "name, message",
    [
        ("ddp second pass", "would not average a second backward pass"),
        ("fsdp raise", "the gradient of weight 'w1' is not finite"),
        ("fsdp generated", "norms of whole tensors"),
        *(
            (f"fsdp {kind} {kernel}", f"kernel={kernel!r}")
            for kind in ("Muon", "Adafactor")
            for kernel in ("generated", "native")
        ),
        ("fsdp gathered", "a copy that FSDP2 gathered"),
        ("fsdp plain gradient", "is a plain tensor, but the weight is a DTensor"),
        ("ddp in backward", "before the replicas have averaged it"),
        ("fsdp first version", "use fully_shard"),
        ("zero ClipByGlobalNorm", "Call torch.nn.utils.clip_grad_norm_"),
        ("zero later clip", "Call torch.nn.utils.clip_grad_norm_"),
        ("zero GradClip", "needs all the gradients at once, but ZeroRedundancyOptimizer"),
        ("zero max_grad_norm", "max_grad_norm needs all the gradients"),
        ("zero on_nonfinite", "on_nonfinite='skip' needs all the gradients"),
        ("zero ema", "ema= needs the model's own weights"),
        ("zero ScheduleFreeAdamW", "ScheduleFreeAdamW needs the model's own weights"),
        ("mirrored other strategy", "CentralStorageStrategy: tlx_optim supports"),
        ("mirrored different weights", "gradients for different weights"),
        ("mirrored raise", "is not finite"),
        ("mirrored schedule", "once for each replica"),
        ("workers different weights", "gradients for different weights"),
        ("workers_function different weights", "gradients for different weights"),
        ("workers raise", "is not finite"),
        # When Keras has mended this, its strategy needs no subclass: update docs/distributed.md.
        ("workers fit of Keras alone", "Attempt to convert a value (PerReplica"),
        ("paddle second pass", "would not average a second backward pass"),
        ("paddle full graph", "does not average gradients that are taken inside to_static"),
        ("paddle split weight", "split across ranks"),
        ("mindspore different weights", "gradients for different weights"),
        ("mindspore other mode", "not 'semi_auto_parallel'"),
    ],
)
def test_every_rank_refuses(runs, name, message):
    for refusal in runs[name]:
        assert message in refusal


@cases(
    "name",
    [f"example {x}" for x in ("ddp", "fsdp", "tensorflow", "workers", "paddle", "mindspore")],
)
def test_the_example_finds_its_line(runs, name):
    (printed,) = {line for line, _ in runs[name]}
    assert printed.startswith("100 updates")
    for _, arrays in runs[name]:
        slopes = [array for array in arrays.values() if array.shape == (1, 3)]
        assert any(np.allclose(each, [[1, 2, 3]], atol=0.05) for each in slopes), arrays
