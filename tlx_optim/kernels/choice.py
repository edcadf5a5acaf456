"""Which kernel serves a case."""

import importlib
from collections.abc import Sequence
from types import ModuleType
from typing import Any, ClassVar

from tlx_optim.common.aliases import Columns, Scalars, Tensor
from tlx_optim.common.signals import uninterrupted
from tlx_optim.interface.backend import Backend
from tlx_optim.ir.code import Code
from tlx_optim.kernels import interpreter
from tlx_optim.kernels.base import (
    PATHS,
    Case,
    Kernel,
    Unavailable,
    Write,
    require_blocks_in_memory,
    require_regular,
)
from tlx_optim.kernels.native import NativeKernel, NativeOps
from tlx_optim.kernels.stacked import HostStack, Stack, StackedKernel


class Kernels:
    """`backend.kernels`: a method for each path. The defaults serve any backend."""

    native_ops: ClassVar[type[NativeOps] | None] = None

    def __init__(self, backend: Any) -> None:
        self.backend = backend

    def preference(self, case: Case) -> Sequence[str]:
        """The paths that `kernel="auto"` tries, fastest first."""
        return PATHS

    def generated(self, case: Case) -> Kernel:
        return self._numba(case).NumbaKernel(self.backend, case)

    def native(self, case: Case) -> Kernel:
        if self.native_ops is None:
            raise Unavailable(f"{self.backend.name} has no optimizer kernels")
        return NativeKernel(self.backend, case)

    def ops(self, case: Case) -> Kernel:
        return interpreter.OpsKernel(self.backend, case)

    def for_matrix_rule(self, path: str, case: Case) -> Kernel:
        if path == "native":
            raise Unavailable(f"no standard kernel equals {case.update.name}")
        if path == "ops":
            return StackedKernel(self.backend, case, self.stack(case.device))
        return self._numba(case).AxesKernel(self.backend, case)

    def stack(self, device: str) -> Stack:
        """Returns what runs a matrix rule in ordinary operations."""
        return (Stack if self.backend.matrices else HostStack)(self.backend)

    def execute(self, code: Code, columns: Columns, scalars: Scalars) -> list[Tensor]:
        """Run `code` in ordinary operations, as `interpreter.execute` does."""
        return interpreter.execute(self.backend, code, columns, scalars)

    def in_turn(self, writes: Sequence[Write]) -> None:
        """Run each write to its end before the next begins, so that one's temporaries are freed."""
        for write in writes:
            write()

    def _numba(self, case: Case) -> ModuleType:
        if not self.backend.has_addresses:
            raise Unavailable(f"{self.backend.name} does not expose the memory of its tensors")
        if case.device != "cpu":
            raise Unavailable(f"there is no generator for {self.backend.name} on {case.device}")
        require_regular(case)
        require_blocks_in_memory(case)
        try:
            return importlib.import_module("tlx_optim.kernels.cpu.kernel")
        except ImportError as error:
            raise Unavailable(f"Numba cannot be imported ({error}): pip install numba") from error


def kernels_of(backend: Backend) -> Kernels:
    return backend.kernels or Kernels(backend)


def choose(backend: Backend, wanted: str, case: Case) -> tuple[str, Kernel, dict[str, Unavailable]]:
    """Returns the first path that works, its kernel, and why each faster path does not."""
    kernels = kernels_of(backend)
    passed_over: dict[str, Unavailable] = {}
    # A path may import a compiler, and an import that is cut short stays broken.
    with uninterrupted():
        for path in kernels.preference(case) if wanted == "auto" else [wanted]:
            try:
                if case.update.view is not None:
                    return path, kernels.for_matrix_rule(path, case), passed_over
                return path, getattr(kernels, path)(case), passed_over
            except Unavailable as reason:
                passed_over[path] = type(reason)(str(reason))  # Its traceback would hold tensors.
    raise Unavailable("; ".join(map(str, passed_over.values())))
