"""Runs reads of a file side by side. They release the GIL, so each can have a core."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

#: More threads than this would only wait for the memory or the disk.
THREADS = min(os.cpu_count() or 1, 4)


def run_in_threads(calls: Sequence[Callable[[], None]]) -> None:
    """Makes the calls in any order. If one raises, so does this, once no call is running."""
    waiting = list(reversed(calls))

    def work() -> None:
        while True:
            try:
                call = waiting.pop()
            except IndexError:
                return
            call()

    with ThreadPoolExecutor(THREADS) as pool:
        helpers = []
        try:
            # The pool takes no work once the interpreter is exiting. This thread then does it all.
            with suppress(RuntimeError):
                for _ in range(min(THREADS, len(calls)) - 1):
                    helpers.append(pool.submit(work))
            work()
        finally:
            waiting.clear()
    for helper in helpers:
        helper.result()
