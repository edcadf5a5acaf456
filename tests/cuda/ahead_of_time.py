"""Compile generated kernels for real cards, which needs neither a card nor torch."""

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from tlx_optim.ir.passes import split
from tlx_optim.ir.programs import rule_for, update_program
from tlx_optim.kernels.base import Case
from tlx_optim.kernels.cuda.compiler import OPTIONS, compiled
from tlx_optim.kernels.cuda.source import Grid

_TYPES = {
    **dict.fromkeys(("owners", "rows"), "*i32"),
    **dict.fromkeys(("tensors", "step", "bounds"), "*i64"),
    **dict.fromkeys(("global_norm", "norms", "partials"), "*fp64"),
    **dict.fromkeys(("tensor_count", "chunk_count"), "i32"),
}


def kernels(optimizer, dtype):
    """The Triton function of each pass."""
    recipe = optimizer._recipe
    rule = rule_for(recipe.settings.rule, None, None, recipe.policy.storage)
    clip = recipe.clipping.transform
    code = update_program(rule, clip, dtype, simplify=False).code
    dtypes = Case(rule, clip, dtype, dtype, "cuda", None).input_dtypes
    return [compiled(Grid(code, part, dtypes).source()) for part in split(code)]


def ptx(kernel, capability):
    source = ASTSource(kernel, {name: _TYPES[name] for name in kernel.arg_names})
    binary = triton.compile(source, GPUTarget("cuda", capability, 32), OPTIONS)
    assert binary.asm["cubin"]
    return binary.asm["ptx"]
