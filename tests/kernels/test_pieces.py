"""Large weights on the "ops" path: pieces give the same results, and temporaries stay small."""

import math
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal

import tlx_optim
from tests.helpers.support import BACKENDS, apply, tensor, values, weight
from tlx_optim.kernels import pieces

CUTTING = [name for name in ("numpy", "torch", "paddle", "mindspore") if name in BACKENDS]
#: The least piece has 65,536 values. The first weight makes three, and ends inside a block.
SHAPES = [(3, 45_001), (5, 7)]
SMALL = {"slot_dtype": "int8", "residual": False}
CASES = {
    "AdamW": ("AdamW", "float32", {"grad_clip": tlx_optim.ClipGradByValue()}),
    "a residual": ("AdamW", "bfloat16", {}),
    "small slots": ("AdamW", "bfloat16", SMALL),
    "bfloat16 slots": ("Adam", "float32", {"slot_dtype": "bfloat16"}),
    "Lamb": ("Lamb", "float32", {"grad_clip": tlx_optim.ClipGradByNorm(1.0)}),
    "LARS": ("LARS", "float64", {}),
}


@pytest.fixture(params=CUTTING)
def backend(request):
    return tlx_optim.get_backend(request.param)


@pytest.fixture
def cut_from_now_on(monkeypatch):
    """Calling it makes pieces as small as can be. It returns the number of pieces of each cut."""

    def start():
        counts, cut = [], pieces.cut

        def counted(*args):
            counts.append(len(found := cut(*args)))
            return found

        monkeypatch.setattr(pieces, "TEMPORARY_BYTES", 0)
        monkeypatch.setattr(pieces, "cut", counted)
        return counts

    return start


def train(backend, name, dtype, shapes=SHAPES, lay_out=lambda weight: weight, **options):
    rng, options = np.random.default_rng(0), {"kernel": "ops", **options}
    weights = [lay_out(weight(backend, rng.standard_normal(x), dtype)) for x in shapes]
    optimizer = tlx_optim.create(name, 0.1, weight_decay=0.1, **options)
    for _ in range(2):
        apply(optimizer, backend, [rng.standard_normal(x) for x in shapes], weights, dtype)
    return optimizer, weights


def trained(backend, *args, **options):
    """The weights, and then all their slots."""
    optimizer, weights = train(backend, *args, **options)
    slots = [x for each in optimizer.state_dict()["weights"] for x in each["slots"].values()]
    return [*values(backend, weights), *slots]


@pytest.mark.parametrize("case", CASES)
def test_pieces_give_the_results_of_whole_weights(backend, case, cut_from_now_on):
    name, dtype, options = CASES[case]
    if backend.name == "numpy" and dtype == "bfloat16":
        dtype = "float16"
    whole = trained(backend, name, dtype, **options)
    counts = cut_from_now_on()
    found = trained(backend, name, dtype, **options)
    assert counts == [3, 3]
    for ours, wanted in zip(found, whole, strict=True):
        if case in ("Lamb", "LARS"):  # A norm is summed in another order, in float64.
            error = 4 * np.finfo(dtype).eps + math.sqrt(wanted.size) * np.finfo("float64").eps
            assert_allclose(ours, wanted, rtol=0, atol=error * abs(wanted).max())
        else:
            assert_equal(ours, wanted)


@pytest.mark.parametrize("options", [{}, {"slot_dtype": "int8"}], ids=["float32", "int8"])
@pytest.mark.parametrize("name", [x for x in CUTTING if x in ("numpy", "torch")])
def test_a_transposed_weight_is_cut_between_its_rows(name, options, cut_from_now_on):
    backend = tlx_optim.get_backend(name)

    def transposed(w):
        return np.asfortranarray(w) if name == "numpy" else type(w)(w.data.T.contiguous().T)

    arguments = backend, "Adam", "float32", [(1100, 128)], transposed
    whole = trained(*arguments, **options)
    counts = cut_from_now_on()
    assert_equal(trained(*arguments, **options), whole)
    assert counts == [3, 3]


def test_the_average_of_a_large_weight(backend, cut_from_now_on):
    def averaged():
        optimizer, weights = train(backend, "Adam", "float32", ema=0.5, slot_dtype="int8")
        with optimizer.averaged():
            return values(backend, weights)

    whole = averaged()
    cut_from_now_on()
    assert_equal(averaged(), whole)


@pytest.mark.skipif("torch" not in BACKENDS, reason="needs the main environment")
@pytest.mark.parametrize("clip", [tlx_optim.ClipByGlobalNorm(1.0), tlx_optim.ClipGradByNorm(1.0)])
def test_torchs_fused_kernel_gets_clipped_gradients_in_pieces(clip, cut_from_now_on):
    arguments = tlx_optim.get_backend("torch"), "AdamW", "float32"
    whole = trained(*arguments, kernel="native", grad_clip=clip)
    counts = cut_from_now_on()
    for ours, wanted in zip(trained(*arguments, kernel="native", grad_clip=clip), whole):
        assert_allclose(ours, wanted, rtol=0, atol=5e-7 * abs(wanted).max())
    assert counts == [3, 3]


@pytest.mark.skipif("mindspore" not in BACKENDS, reason="needs the main environment")
def test_mindspore_keeps_its_graph_for_the_small_weights(cut_from_now_on):
    backend, shapes = tlx_optim.get_backend("mindspore"), [(2,)] * 4 + SHAPES + [(2,)] * 4
    wanted = values(backend, train(backend, "SGD", "float32", shapes, kernel="generated")[1])
    counts = cut_from_now_on()
    optimizer, weights = train(backend, "SGD", "float32", shapes)
    assert "in one graph" in optimizer.explain() and counts == [3, 3]
    for ours, theirs in zip(values(backend, weights), wanted):
        assert_allclose(ours, theirs, atol=1e-6)


@pytest.mark.parametrize("order", [1, 2, math.inf])
@pytest.mark.parametrize(("dtype", "size"), [("float32", 1e30), ("float64", 1e200)])
def test_a_norm_in_pieces(backend, monkeypatch, order, dtype, size):
    monkeypatch.setattr("tlx_optim.interface.backend.NORM_VALUES", 8)
    x = np.random.default_rng(0).standard_normal((5, 7))
    found = backend.norm(tensor(backend, size * x, dtype), order)
    assert_allclose(float(found), size * np.linalg.norm(x.ravel(), order), rtol=1e-6)
    x[3, 3] = math.nan
    assert math.isnan(float(backend.norm(tensor(backend, x, dtype), order)))


@pytest.mark.parametrize("case", ["small slots", "Lamb", "LARS"])
def test_numpys_temporaries_stay_within_the_limit(monkeypatch, case):
    limit, (name, dtype, options) = 16_000_000, CASES[case]
    monkeypatch.setattr(pieces, "TEMPORARY_BYTES", limit)
    monkeypatch.setattr("tlx_optim.interface.backend.NORM_VALUES", 1 << 18)
    monkeypatch.setattr("tlx_optim.step.eager.UNDO_BYTES", 0)
    options = {"grad_clip": tlx_optim.ClipByGlobalNorm(1.0), **options}
    w, grad = np.ones((2, 2000, 1000), dtype.replace("bfloat16", "float16"))
    optimizer = tlx_optim.create(name, kernel="ops", **options)
    optimizer.apply_gradients([(grad, w)])
    tracemalloc.start()
    try:
        optimizer.apply_gradients([(grad, w)])
        assert tracemalloc.get_traced_memory()[1] < limit
    finally:
        tracemalloc.stop()


@pytest.mark.skipif("torch" not in BACKENDS, reason="needs the main environment")
@pytest.mark.parametrize("size", [1000, 140_001], ids=["in a flat batch", "in pieces"])
def test_torch_rounds_to_bfloat16_as_the_generated_kernel_does(size, cut_from_now_on):
    import torch

    exact = torch.from_numpy(np.random.default_rng(0).standard_normal(size, np.float32))
    # CUDA's NaN has every bit set but the sign, so that any noise would carry it over.
    exact.view(torch.int32)[:5] = torch.tensor([0x7FFFFFFF, -1, 0x7F800000, 0x7F7FFFFF, 0])
    cut_from_now_on()

    def rounded(kernel):
        weights = [torch.zeros(x, dtype=torch.bfloat16, requires_grad=True) for x in (70, size)]
        optimizer = tlx_optim.SGD(1.0, residual=False, kernel=kernel)
        optimizer.apply_gradients(zip([-exact[:70], -exact], weights))
        return torch.cat(weights).detach().float().numpy()

    assert np.isnan(rounded("ops")[70:72]).all()
    assert_equal(rounded("ops"), rounded("generated"))


@pytest.mark.skipif("torch" not in BACKENDS, reason="needs the main environment")
def test_torch_reads_old_codes_that_are_written_into_slots_in_use():
    import torch

    w = torch.zeros(64, 64, requires_grad=True)
    optimizer = tlx_optim.SGD(1.0, 0.5, params=[w], slot_dtype="int8", kernel="ops")
    for _ in range(2):
        optimizer.apply_gradients([(torch.zeros_like(w), w)])
    # In format version 2, the top code stands for a positive scale.
    [record] = optimizer._store.records.values()
    for slot, value in zip(record.slots.values(), (127, 3.0), strict=True):
        slot.fill_(value)
    optimizer.apply_gradients([(torch.zeros_like(w), w)])
    assert_allclose(w.detach(), -1.5, rtol=1e-6)


@pytest.mark.skipif("torch" not in BACKENDS, reason="needs the main environment")
def test_torchs_fused_kernel_gets_no_pieces_with_gaps(cut_from_now_on):
    import torch

    def trained_on(kernel):
        torch.manual_seed(0)
        weight = torch.nn.Parameter(torch.randn(300, 700).T)
        clip = tlx_optim.ClipByGlobalNorm(1.0)
        optimizer = tlx_optim.AdamW(0.1, grad_clip=clip, kernel=kernel)
        for _ in range(2):
            optimizer.apply_gradients([(torch.randn_like(weight), weight)])
        return weight

    cut_from_now_on()
    torch.testing.assert_close(trained_on("native"), trained_on("generated"))
