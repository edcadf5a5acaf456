"""Count what a step asks of a card: operations, bytes moved, and temporaries. It needs no card.

python -m benchmarks.counts

The weights are torch's meta tensors, which have a shape and a dtype but no memory. An operation
moves the bytes of its tensor arguments and of its results. A view moves none, and is not counted.
A Triton launch is not run. It moves the tensors that its source loads and stores, and its tables.
"""

import math
import re
import weakref
from contextlib import contextmanager
from typing import NamedTuple
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import tlx_optim
from benchmarks.common import MODELS
from tlx_optim.backends.torch import foreach, kernels, launcher, memory, self_test
from tlx_optim.ir.code import item_size

SMALL = {"slot_dtype": "int8", "residual": False}
GLOBAL_CLIP = {"grad_clip": tlx_optim.ClipByGlobalNorm(1.0)}
#: The optimizer, the weights' dtype and the options of each row.
ROWS = {
    "AdamW, float32": ("AdamW", "float32", {}),
    "with a global clip": ("AdamW", "float32", GLOBAL_CLIP),
    "with ema=": ("AdamW", "float32", {"ema": 0.999}),
    "AdamW, bfloat16": ("AdamW", "bfloat16", {}),
    "with int8 slots and no residual": ("AdamW", "bfloat16", SMALL),
    "Lamb, float32": ("Lamb", "float32", {}),
    "Lamb, bfloat16": ("Lamb", "bfloat16", {}),
}


class Counts(NamedTuple):
    operations: int
    bytes_a_value: float
    #: The most bytes that the step had allocated at once.
    peak_bytes: int


class Counter(TorchDispatchMode):
    """Counts the operations that run under it, on any device."""

    def __init__(self):
        super().__init__()
        self.operations = self.moved = self.peak = 0
        self._made = weakref.WeakSet()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if op.is_view:
            return result
        inputs, outputs = _tensors([*args, *(kwargs or {}).values()]), _tensors([result])
        if op.__name__.startswith("new_"):  # It only looks at the dtype and the device.
            inputs = []
        if op._schema.is_mutable:
            outputs = outputs or _tensors(args[:1])
            if "copy_" in op.__name__:  # A copy does not read its target.
                inputs = _tensors(args[1:])
        else:
            self._made.update(x.untyped_storage() for x in outputs)
        self.peak = max(self.peak, sum(storage.nbytes() for storage in self._made))
        if "empty" not in op.__name__:
            self.operations += 1
            self.moved += sum(x.nbytes for x in (*inputs, *outputs))
        return result


def _tensors(values):
    items = [x for value in values for x in (value if isinstance(value, list | tuple) else [value])]
    return [x for x in items if isinstance(x, torch.Tensor)]


def count(shapes, name, dtype, kernel="ops", **options):
    """The counts of a step after the first."""
    grads = [torch.empty(shape, dtype=getattr(torch, dtype), device="meta") for shape in shapes]
    weights = [torch.nn.Parameter(torch.empty_like(grad)) for grad in grads]
    optimizer = tlx_optim.create(name, weight_decay=0.1, kernel=kernel, **options)
    with _meta_as_a_card():
        optimizer.apply_gradients(zip(grads, weights))
        with Counter() as seen:
            optimizer.apply_gradients(zip(grads, weights))
    return Counts(seen.operations, seen.moved / sum(map(math.prod, shapes)), seen.peak)


@contextmanager
def _meta_as_a_card():
    with (
        mock.patch.object(memory.TorchMemory, "weight_fault", lambda *_: None),
        mock.patch.object(memory, "_holds_its_values", lambda _: True),
        mock.patch.object(foreach, "_FUSED_NORMS", ("meta",)),
    ):
        yield


class DefaultCounts(NamedTuple):
    #: With the copies from the host, and any of torch's operations.
    launches: int
    bytes_a_value: float
    #: The bytes of the kernels' tables, which are all their scratch.
    scratch_bytes: int


def count_default(shapes, name, dtype, **options):
    """Those of a step with default settings and a global clip, whose gradients have all moved."""
    grads = [torch.empty(shape, dtype=getattr(torch, dtype), device="meta") for shape in shapes]
    weights = [torch.nn.Parameter(torch.empty_like(grad)) for grad in grads]
    optimizer = tlx_optim.create(name, weight_decay=0.1, **GLOBAL_CLIP, **options)
    launches = []
    with (
        _meta_as_a_card(),
        mock.patch.object(kernels, "is_card", lambda _: True),
        mock.patch.object(self_test, "fault_of", lambda *_: None),
        mock.patch.object(launcher.Launcher, "__call__", lambda *call: launches.append(call)),
    ):
        optimizer.apply_gradients(zip(grads, weights))
        launches.clear()
        in_use = {id(x.kernel._tables): x.kernel for x in optimizer._store.plans.plans[0].filled}
        for kernel in in_use.values():
            kernel._gradients = b"", None
        with Counter() as seen:
            optimizer.apply_gradients(zip(grads, weights))
    moved, tables = seen.moved, {}
    for function, _, *arguments in launches:
        tables |= {id(x): x.nbytes for x in _tensors(arguments)}
        moved += sum(x.nbytes for x in _tensors(arguments))
        if kernel := in_use.get(id(arguments[0])):
            moved += _bytes_accessed(kernel, function._function.src)
    values = sum(map(math.prod, shapes))
    return DefaultCounts(seen.operations + len(launches), moved / values, sum(tables.values()))


def _bytes_accessed(kernel, source):
    """`p3` points into the program's input 3. The source has each access for whole tiles first."""
    values = [sum(x.numel() for x in column) for column in (kernel.weights, *kernel.slots)]
    sizes = [n * item_size(x) for n, x in zip([values[0], *values], kernel.case.input_dtypes)]
    whole_tiles = source.partition("while start < end:")[0]
    # The compiler merges two loads of one input.
    accesses = set(re.findall(r"tl\.(load|store)\(p(\d+)\b", whole_tiles))
    return sum(sizes[int(at)] for _, at in accesses)


def main():
    print(f"{'default, global clip':34}{'model':10}{'launches':>11}{'bytes a value':>15}{'MB':>9}")
    for label, (name, dtype, options) in ROWS.items():
        for model, shapes in MODELS.items() if options is not GLOBAL_CLIP else ():
            launches, moved, scratch = count_default(shapes, name, dtype, **options)
            print(f"{label:34}{model:10}{launches:11}{moved:15.2f}{scratch / 1e6:9.2f}")
    print(f"{'kernel=ops':34}{'model':10}{'operations':>11}{'bytes a value':>15}{'peak MB':>9}")
    for label, (name, dtype, options) in ROWS.items():
        for model, shapes in MODELS.items():
            operations, moved, peak = count(shapes, name, dtype, **options)
            print(f"{label:34}{model:10}{operations:11,}{moved:15.0f}{peak / 1e6:9.0f}", flush=True)


if __name__ == "__main__":
    main()
