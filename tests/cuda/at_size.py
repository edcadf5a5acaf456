"""The "ops" path with large weights, changing sets of weights, and mixed gradients."""

from contextlib import contextmanager
from functools import partial

import numpy as np
import torch

import tlx_optim
from tests.cuda.dispatch import Dispatches
from tests.cuda.setting import host, never_waiting, normal

CLIP = tlx_optim.ClipByGlobalNorm(1.0)
SMALL = {"slot_dtype": "int8", "residual": False}
#: A float32 copy of the first weight would take 412 MB. The others fill several flat batches.
LARGE = [(50257, 2048), *[(768, 768), (768,)] * 40]
#: The optimizer, the weights' dtype and the options.
AT_SIZE = {
    "AdamW in float32": ("AdamW", "float32", {"grad_clip": CLIP}),
    "AdamW in bfloat16": ("AdamW", "bfloat16", {"grad_clip": CLIP}),
    "AdamW with small slots": ("AdamW", "bfloat16", {"grad_clip": CLIP, **SMALL}),
    "Lamb in bfloat16": ("Lamb", "bfloat16", {"grad_clip": tlx_optim.ClipGradByNorm(1.0)}),
    "LARS in float32": ("LARS", "float32", {}),
    "fused AdamW with a clip": ("AdamW", "float32", {"grad_clip": CLIP, "kernel": "native"}),
}


@contextmanager
def no_waits(setting):
    with never_waiting(setting), Dispatches() as seen:
        yield seen
    assert not seen.faults, seen.faults


def temporaries_stay_small(setting, name, dtype, options):
    """Two steps, of which the first also makes the slots. Those count as kept."""
    like = {"dtype": getattr(torch, dtype), "device": setting.device}
    weights = [torch.nn.Parameter(torch.randn(shape, **like)) for shape in LARGE]
    grads = [torch.randn(shape, **like) for shape in LARGE]
    optimizer = tlx_optim.create(name, weight_decay=0.1, **{"kernel": "ops", **options})
    for _ in range(2):
        torch.cuda.reset_peak_memory_stats()
        optimizer.apply_gradients(zip(grads, weights))
        temporaries = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
        assert temporaries < 256e6, f"{temporaries / 1e6:.0f} MB"
    with never_waiting(setting):
        optimizer.apply_gradients(zip(grads, weights))


def a_new_subset_makes_no_upload(setting, name, kernel="ops", **options):
    shapes, rng = [(65, 65), (7,)] * 10, np.random.default_rng(0)
    weights = [setting.weight(x, "bfloat16") for x in normal(shapes, 0)]
    grads = [setting.tensor(x, "bfloat16") for x in normal(shapes, 1)]
    optimizer = tlx_optim.create(name, grad_clip=CLIP, kernel=kernel, **options)
    optimizer.apply_gradients(zip(grads, weights))
    for _ in range(3):
        with no_waits(setting):
            optimizer.apply_gradients([(grads[i], weights[i]) for i in rng.permutation(20)[:12]])


def mixed_gradients_share_their_launches(setting):
    def dispatched(copies):
        arrays = normal([(3, 5), (0,), (7,)] * copies, 0)
        dtypes = ["bfloat16", "bfloat16", "float32"] * copies
        grads = list(map(setting.tensor, arrays, dtypes))
        weights = [setting.weight(x, "bfloat16") for x in arrays]
        optimizer = tlx_optim.SGD(0.1, grad_clip=CLIP, kernel="ops")
        optimizer.apply_gradients(zip(grads, weights))
        with no_waits(setting) as seen:
            optimizer.apply_gradients(zip(grads, weights))
        wanted = np.linalg.norm(np.concatenate([host(grad).ravel() for grad in grads]))
        np.testing.assert_allclose(float(optimizer.grad_norm), wanted, rtol=1e-12)
        return seen.names

    assert dispatched(2) == dispatched(20)


def checks(on_a_card):
    found = {
        "a new subset of weights": partial(a_new_subset_makes_no_upload, name="Lamb"),
        "a new subset with small slots": partial(
            a_new_subset_makes_no_upload, name="AdamW", **SMALL
        ),
        "mixed gradients under a global clip": mixed_gradients_share_their_launches,
    }
    if on_a_card:
        found["a new subset in Triton"] = partial(
            a_new_subset_makes_no_upload, name="AdamW", kernel="generated", **SMALL
        )
        for label, (name, dtype, options) in AT_SIZE.items():
            found[f"temporaries of {label}"] = partial(
                temporaries_stay_small, name=name, dtype=dtype, options=options
            )
    return found
