"""Run the checks, and say how they went."""

import multiprocessing
import os
import time
import traceback
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import cache

import torch

from tests.cuda import at_size, checks, interfaces, on_jax, state
from tests.cuda.setting import PassedOver, Setting
from tlx_optim.kernels.base import PATHS


@cache
def groups(device):
    on_a_card = device != "cpu"
    found = {"jax": on_jax.checks(), "auto": interfaces.checks(on_a_card) | state.checks(on_a_card)}
    found |= {path: checks.checks(path, on_a_card) for path in PATHS}
    found["ops"] |= at_size.checks(on_a_card)
    return found


def outcome(device, group, name, deadline):
    """A check's result, and its reason or its figures."""
    started = time.time()
    try:
        if started > deadline:
            raise PassedOver("there was no time left")
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*takes the slower path")
            setting = Setting(device, group, steps=5 if device == "cpu" else 100)
            result, detail = "passed", groups(device)[group][name](setting)
    except PassedOver as reason:
        result, detail = "passed over", str(reason)
    except Exception:
        result, detail = "failed", traceback.format_exc()
    return {"result": result, "detail": detail, "seconds": round(time.time() - started, 1)}


def run_checks(device, wanted, deadline):
    """Most of a check's time goes into compiling, so each core takes some."""
    tasks = [
        (x, name) for x in groups(device) for name in groups(device)[x] if wanted in f"{x}: {name}"
    ]
    if device == "cpu":
        return {task: outcome(device, *task, deadline) for task in tasks}
    # Each process takes most of a gigabyte of the card's memory before it does anything.
    room = torch.cuda.get_device_properties(device).total_memory >> 32
    workers = max(1, min(os.cpu_count(), room, 12))
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        futures = {task: pool.submit(outcome, device, *task, deadline) for task in tasks}
    return {
        task: {"result": "failed", "detail": repr(x.exception())} if x.exception() else x.result()
        for task, x in futures.items()
    }


def summarize(outcomes):
    for (group, name), found in outcomes.items():
        if found["detail"] is not None:
            print(f"{found['result']}: {group}: {name}: {found['detail']}")
    for group in dict.fromkeys(group for group, _ in outcomes):
        results = [found["result"] for task, found in outcomes.items() if task[0] == group]
        ran = len(results) - results.count("passed over")
        print(f"{group}: {results.count('passed')} of {ran} checks pass", flush=True)
