"""Compile generated kernels for real cards, which needs neither a card nor torch."""

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from tlx_optim.ir.passes import split
from tlx_optim.ir.programs import update_for, update_program
from tlx_optim.kernels.base import Case
from tlx_optim.kernels.cuda.compiler import compiled
from tlx_optim.kernels.cuda.source import Grid

_TYPES = {
    **dict.fromkeys(("tables", "gradients"), "*i64"),
    **dict.fromkeys(("scalars", "device_scalars", "skip", "norms", "partials"), "*fp64"),
    **dict.fromkeys(("tensor_count", "part_count", "part_tiles"), "i32"),
}


def grids(optimizer, dtype):
    """One for each pass."""
    recipe = optimizer._store.recipe
    update = update_for(recipe.settings.rule, None, None, recipe.options.storage, None)
    clip = recipe.clipping.transform
    code = update_program(update, clip, dtype, simplify=False).code
    dtypes = Case(update, clip, dtype, dtype, "cuda", None).input_dtypes
    return [Grid(code, part, dtypes) for part in split(code)]


def binary(source, capability, **options):
    kernel = compiled(source)
    typed = ASTSource(kernel, {name: _TYPES[name] for name in kernel.arg_names})
    return triton.compile(typed, GPUTarget("cuda", capability, 32), options)


def ptx(grid, capability):
    forms = binary(grid.source(), capability, **grid.options()).asm
    assert forms["cubin"]
    return forms["ptx"]
