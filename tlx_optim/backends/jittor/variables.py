"""How to compute with Jittor's variables, and how to give one a new value.

Jittor compiles a kernel for each new pattern of fused operations and numbers of axes, in about a
second, and with flags that assume there is no NaN.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import jittor as jt
import numpy as np

from tlx_optim.common.aliases import Tensor

# After Jittor's `-Ofast`, these bring back IEEE arithmetic.
_IEEE_FLAGS = " -O3 -fno-math-errno -fno-trapping-math -ffp-contract=off -fno-strict-aliasing "
IEEE = {f"FLAGS:{_IEEE_FLAGS}": 1}


@contextmanager
def exactly() -> Iterator[None]:
    """Operations in this block keep NaNs, and compile once each for all rules."""
    if jt.flags.use_cuda or IEEE.keys() <= jt.flags.compile_options.keys():
        yield
        return
    # Only `jt.code` takes its flags from the options. For ordinary operations they just keep the
    # kernels apart from the user's, and `cc_flags` counts as it is when they run.
    jt.sync_all()
    flags = jt.flags.cc_flags + _IEEE_FLAGS
    with jt.flag_scope(no_fuse=1, compile_options=dict(IEEE), cc_flags=flags):
        yield
        jt.sync_all()


def flat(tensor: Tensor) -> Tensor:
    return tensor if tensor.ndim == 1 else jt.ops.reshape(tensor, (tensor.numel(),))


def constant(array: np.ndarray) -> Tensor:
    """A copy of `array` in its own dtype. Jittor has no shape (), and makes it (1,)."""
    array = np.asarray(array, order="C")
    with jt.flag_scope(auto_convert_64_to_32=0):
        if array.shape in ((), (1,)):
            # Jittor would compile a lone number into the kernels that read it.
            return flat(jt.ops.array(array.reshape(1, 1))).stop_grad()
        return jt.ops.array(array).stop_grad()


def replace(target: Tensor, value: Tensor) -> None:
    """Make `target` stand for `value`, with no history. Call `jt.sync` on it afterwards.

    The old memory is not written, so queued operations that read it stay right.
    """
    # A new variable, since one made `exactly` would pass its flags on to the user's gradients.
    fresh = jt.ops.reshape(value, target.shape).stop_grad()
    target.update(fresh if target.is_stop_grad() else fresh.start_grad())
