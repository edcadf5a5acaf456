"""What a step asks of torch's dispatcher, and which of it would be slow on a card."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_WAITS = {"_local_scalar_dense", "nonzero", "equal", "is_nonzero", "masked_select", "lift_fresh"}


class Dispatches(TorchDispatchMode):
    """`names` has every operation. `faults` has those that wait, or take a launch for each tensor.

    torch's rule for one launch: the lists' tensors agree in their sizes and strides, have no gaps,
    and share one dtype, except that a copy may go from one dtype to another.
    """

    def __init__(self):
        super().__init__()
        self.names, self.faults = [], []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name = op.overloadpacket.__name__
        self.names.append(name)
        if name in _WAITS or (name.startswith(("_foreach_", "_fused_")) and _is_slow(name, args)):
            self.faults.append(str(op))
        return op(*args, **(kwargs or {}))


def _is_slow(name, args):
    lists = [x for x in args if isinstance(x, list | tuple) and x and torch.is_tensor(x[0])]
    if name.startswith("_fused_"):
        lists = lists[:-1]  # The counts of steps.
    dtypes = [{x.dtype for x in each} for each in lists]
    dtypes += [{x.dtype} for x in args if torch.is_tensor(x)]
    if max(map(len, dtypes)) > 1 or (name != "_foreach_copy_" and len(set().union(*dtypes)) > 1):
        return True
    return any(len({_layout(x) for x in row}) > 1 or _has_gaps(row[0]) for row in zip(*lists))


def _layout(tensor):
    steps = [step for size, step in zip(tensor.shape, tensor.stride()) if size > 1]
    return tensor.shape, *steps


def _has_gaps(tensor):
    reach = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride()))
    return reach + 1 != tensor.numel()
