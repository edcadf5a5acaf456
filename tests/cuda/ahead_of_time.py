"""Compile generated kernels for real cards, which needs neither a card nor torch."""

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from tlx_optim.kernels.cuda.compiler import OPTIONS, compiled
from tlx_optim.kernels.cuda.source import Grid
from tlx_optim.kernels.passes import split
from tlx_optim.kernels.programs import slot_defaults, update_program

_TYPES = {
    **dict.fromkeys(("owners", "rows"), "*i32"),
    **dict.fromkeys(("tensors", "step", "bounds"), "*i64"),
    **dict.fromkeys(("global_norm", "norms", "partials"), "*fp64"),
    **dict.fromkeys(("tensor_count", "chunk_count"), "i32"),
}


def kernels(optimizer, dtype):
    """The Triton function of each pass."""
    engine = optimizer._engine
    rule = engine.settings.rule
    code = update_program(rule, engine.clipping.transform, dtype, simplify=False).code
    slots = len(slot_defaults(rule, dtype))
    return [compiled(Grid(code, part, dtype, dtype, slots).source()) for part in split(code)]


def ptx(kernel, capability):
    source = ASTSource(kernel, {name: _TYPES[name] for name in kernel.arg_names})
    binary = triton.compile(source, GPUTarget("cuda", capability, 32), OPTIONS)
    assert binary.asm["cubin"]
    return binary.asm["ptx"]
