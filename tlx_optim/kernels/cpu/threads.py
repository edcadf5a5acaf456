"""Run a kernel on several threads.

They are plain Python threads, not OpenMP's: several frameworks bring their own OpenMP runtimes
into one process, and none of those survives a fork.
"""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache

from tlx_optim.common.signals import uninterrupted


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="tlx_optim")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)


def run_on_threads(
    kernel: Callable[..., None], arguments: tuple[object, ...], threads: int
) -> None:
    """Call `kernel` on each thread, this one included. The calls share out the work themselves."""
    helpers = []
    # Even on Ctrl-C, the caller must not free memory that a helper is still reading.
    with uninterrupted():
        # The pool takes no work once the interpreter is exiting. This thread then does it all.
        with suppress(RuntimeError):
            for _ in range(threads - 1):
                helpers.append(_pool().submit(kernel, *arguments))
        kernel(*arguments)
        for helper in helpers:
            if not helper.cancel():
                helper.result()
