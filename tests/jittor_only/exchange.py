"""Hand checkpoints between Jittor's environment and that of the other frameworks.

Run as a module, this is their side: it checks what Jittor left in a folder, and leaves its own.
"""

import sys
from pathlib import Path

import numpy as np

import tlx_optim
from tests.helpers import layer_kits
from tests.helpers.porting_kits import kit
from tests.helpers.porting_runs import MODELS, flatten, optimizer, run, training_output
from tests.helpers.support import stop_mindspore_queueing

# MindSpore cannot be imported after Paddle.
OTHERS = ("mindspore", "paddle", "tensorflow", "torch")
# Jittor compiles for seconds to train each new layer, so these only cross as weights.
LAYERS = (
    *("conv1d", "conv3d", "grouped", "transposed2d", "transposed3d"),
    *("embedding", "layer_norm", "group_norm"),
)
CROSSINGS = [*((name, "cnn") for name in OTHERS), *(("torch", case) for case in LAYERS)]
#: The cases of `layer_kits`, which take Jittor minutes to compile.
BLOCKS = [case for case in layer_kits.CASES if layer_kits.has("jittor", case)]
SLOW_CROSSINGS = [(name, case) for name in OTHERS for case in BLOCKS if layer_kits.has(name, case)]


def _outputs(framework, case, model, opt):
    x = MODELS[case][1] if case in MODELS else layer_kits.SEQUENCES
    outputs = {"now": framework.output(model, x)}
    if opt is not None:
        run(framework, model, opt, x, 2)
        outputs |= {"later": training_output(framework, model, x), "steps": opt.iterations}
    return outputs


def _build(name, case, seed):
    if case not in MODELS:
        return layer_kits.kit(name).model(case, seed), None, None
    model = kit(name).build(MODELS[case][0], seed)
    return (model, optimizer(), flatten(name)) if case == "cnn" else (model, None, None)


def leave(folder, source, case):
    """Save a run, with what `source` itself makes of it."""
    model, opt, layouts = _build(source, case, seed=1)
    if opt is not None:
        run(kit(source), model, opt, MODELS[case][1], 2)
    tlx_optim.save(folder / f"{source}-{case}.safetensors", opt, model, layouts=layouts)
    np.savez(folder / f"{source}-{case}.npz", **_outputs(kit(source), case, model, opt))


def resume(folder, source, target, case):
    model, opt, layouts = _build(target, case, seed=2)
    tlx_optim.load(folder / f"{source}-{case}.safetensors", opt, model, layouts=layouts)
    outputs = _outputs(kit(target), case, model, opt)
    np.savez(folder / f"{source}-{case}-on-{target}.npz", **outputs)


if __name__ == "__main__":
    stop_mindspore_queueing()
    for name, case in SLOW_CROSSINGS if "--slow" in sys.argv else CROSSINGS:
        resume(Path(sys.argv[1]), "jittor", name, case)
        leave(Path(sys.argv[1]), name, case)
