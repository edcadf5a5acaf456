"""What each of two MPI ranks does. It writes what it saw to FOLDER/RANK.json."""

import json
import sys
from pathlib import Path

import jittor as jt

import tlx_optim
from tests.helpers.support import tensor, weight

backend = tlx_optim.get_backend("jittor")
folder, rank = Path(sys.argv[1]), jt.rank


def listed(*tensors):
    return [None if each is None else backend.to_numpy(each).tolist() for each in tensors]


def dot(w, values):
    return (w * tensor(backend, values)).sum()


def passed_gradients():
    w, half = weight(backend, [0, 0]), weight(backend, [0, 0], "float16")
    grad = tensor(backend, [[1, 2], [3, 6]][rank])
    tlx_optim.SGD(1.0).apply_gradients([(grad, w), (backend.cast(grad, "float16"), half)])
    return listed(w, half, grad)


def accumulated_and_clipped():
    w = weight(backend, [0, 0])
    optimizer = tlx_optim.SGD(1.0, params=[w])
    for _ in range(2):
        optimizer.backward(dot(w, [[3, 0], [0, 4]][rank]))
    norm = float(optimizer.clip_grad_norm(1.0))
    optimizer.step()
    return [norm, *listed(w)[0]]


def used_by_one_rank():
    *used, unused = weights = [weight(backend, [1, 1]) for _ in range(3)]
    optimizer = tlx_optim.SGD(1.0, weight_decay=0.5, params=weights)
    optimizer.step(lambda: dot(used[rank], [2 + 2 * rank] * 2))
    return listed(*used, unused)


def skipped_together():
    w, optimizer = weight(backend, [0, 0]), tlx_optim.SGD(1.0, on_nonfinite="skip")
    optimizer.apply_gradients([(tensor(backend, [1, float("nan") if rank else 1]), w)])
    return [optimizer.skipped_steps, *listed(w)]


def drift(**options):
    """How far this rank is from the first after each update, when it strays by 1 before each."""
    w, optimizer, seen = weight(backend, [0, 0]), tlx_optim.SGD(1.0, **options), []
    for _ in range(7):
        backend.write(w, backend.to_numpy(w) + rank)
        optimizer.apply_gradients([(tensor(backend, [0, 0]), w)])
        seen.append(listed(w)[0][0])
    return seen


def checkpoint():
    w, loaded = weight(backend, [5 + rank, 0]), weight(backend, [0, 0])
    tlx_optim.save(folder / "run.safetensors", None, [w])
    tlx_optim.load(folder / "run.safetensors", None, [loaded])
    return listed(loaded)


checks = passed_gradients, accumulated_and_clipped, used_by_one_rank, skipped_together, checkpoint
seen = {check.__name__: check() for check in checks}
seen |= {"drift": drift(), "drift with 3": drift(param_sync_iter=3)}
(folder / f"{rank}.json").write_text(json.dumps(seen))
