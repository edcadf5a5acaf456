"""Give each matrix one owner among the ranks, which alone computes its products.

Every rank runs the rule's elementwise stages on what it holds of a weight: a shard under FSDP2, or
a copy under DDP. The stage between them runs on the owner, which gets the shards of its inputs in
one all-to-all, and returns the results in another.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from tlx_optim.backends.torch import data_parallel, private, shards
from tlx_optim.common.aliases import Columns, Shape, Tensor, Weight
from tlx_optim.interface.backend import Backend
from tlx_optim.ir.code import WEIGHT, Code, compute_dtype
from tlx_optim.ir.stages import stages_of
from tlx_optim.kernels import interpreter
from tlx_optim.kernels.stacked import BATCH_VALUES, Job


class Ranks(NamedTuple):
    """The processes that share out the work on a weight."""

    group: dist.ProcessGroup | None
    #: The device on which they exchange tensors. That of an offloaded weight is not its own.
    device: torch.device | None = None
    #: The axis along which the weight is cut across them. None if each has all of it.
    axis: int | None = None
    #: If not, this rank does the work of every owner, in the same batches and so to the same bits.
    is_shared: bool = True


ALONE = Ranks(None, is_shared=False)


def ranks_of(jobs: Sequence[Job]) -> list[Ranks]:
    """The ranks for each job. Under DDP this may be a collective."""
    found = [ALONE] * len(jobs)
    if not shards.in_group():
        return found
    copied = []
    for place, job in enumerate(jobs):
        if shards.is_sharded(job.columns[WEIGHT][0]):
            found[place] = _ranks_of_shards(job.columns[WEIGHT][0])
        elif job.code.has_products:
            copied.append(place)
    groups = iter(data_parallel.groups_of([x for i in copied for x in jobs[i].columns[WEIGHT]]))
    by_group = defaultdict(list)
    for place in copied:
        group, *others = {next(groups) for _ in jobs[place].columns[WEIGHT]}
        if group is not None and not others:
            by_group[group].append(place)
    for group, places in by_group.items():
        chosen = [jobs[place] for place in places]
        tensors = [x for job in chosen for x in _read_by_owner(job)]
        is_shared = (
            data_parallel.in_step([x for job in chosen for x in job.columns[WEIGHT]])
            and bool(tensors)
            and data_parallel.are_alike(
                group, tensors, [float(x) for job in chosen for x in job.scalars]
            )
        )
        for place, job in zip(places, chosen):
            found[place] = Ranks(group, job.columns[WEIGHT][0].device, is_shared=is_shared)
    return found


def _ranks_of_shards(weight: Weight) -> Ranks:
    mesh, cut = weight.device_mesh, shards.single_cut(weight)
    device = torch.device(mesh.device_type)
    if cut is not None:
        return Ranks(cut[0], device, cut[1])
    # A weight that is cut twice, as by tensor parallelism too, is first gathered on every rank.
    return Ranks(mesh.get_group(max(range(mesh.ndim), key=mesh.size)), device)


def _read_by_owner(job: Job) -> list[Tensor]:
    stages = stages_of(job.code, job.batching)
    read = {x.position for code in stages.before for x in code.nodes if x.op == "input"}
    return [x for position in sorted({*read, *stages.own_slots}) for x in job.columns[position]]


def execute(backend: Backend, jobs: Sequence[tuple[Job, Ranks]]) -> None:
    """Runs the jobs. Every rank must pass the same ones, in the same order."""
    alike = defaultdict(list)
    for job, ranks in jobs:
        dtype = compute_dtype(backend.dtype(job.columns[WEIGHT][0]))
        alike[ranks.group, ranks.device, ranks.is_shared, getattr(torch, dtype)].append(
            (job, ranks)
        )
    for (group, device, is_shared, dtype), chosen in alike.items():
        for tasks in _rounds(backend, chosen, 1 if group is None else group.size()):
            if is_shared:
                _run_round(tasks, group, torch.empty(0, dtype=dtype, device=device))
            else:
                for task in tasks:
                    task.finish(task.middle(task.before()))


class _Task:
    """Some weights of one job, which have one owner. Its lists of tensors go column by column."""

    def __init__(
        self, backend: Backend, job: Job, ranks: Ranks, places: list[int], owner: int
    ) -> None:
        self._backend, self._job, self.ranks, self.owner = backend, job, ranks, owner
        self._stages = stages = stages_of(job.code, job.batching)
        columns = [[column[place] for place in places] for column in job.columns]
        self._weights, self._count = columns[WEIGHT], len(places)
        self._slots = [x for position in stages.own_slots for x in columns[position]]
        # The elementwise stages read no slot of its own shape, and could not cut one into pieces.
        for position in stages.own_slots:
            columns[position] = self._weights
        self._columns = shards.local_columns(columns)
        self.is_gathered = ranks.axis is None and shards.is_sharded(self._weights[0])

    def before(self) -> list[Tensor]:
        """What this rank holds of the inputs of the middle stage."""
        results = []
        for code in self._stages.before:
            own = self._elementwise(code, self._columns)
            if self.is_gathered:
                own = list(map(shards.gathered, map(shards.as_shard_of, self._weights, own)))
            results += own
        return results

    def middle(self, inputs: list[Tensor]) -> list[Tensor]:
        """From whole inputs: the tensors that the last stage reads, and then the new own slots."""
        stages, count = self._stages, self._count
        if not stages.middle.outputs:
            return []
        tensors = [*inputs, *(x.to(self.ranks.device) for x in self._slots)]
        columns = [tensors[start : start + count] for start in range(0, len(tensors), count)]
        backend, dtype = self._backend, self._backend.dtype(self._weights[0])
        shared = interpreter.shared_values(backend, stages.middle, self._job.scalars, tensors[0])
        results = dict(enumerate(columns)) | interpreter.evaluate_batch(
            backend, stages.middle, shared, columns, stages.batching, dtype
        )
        order = [*range(len(columns), len(results)), *range(len(stages.before), len(columns))]
        return [x for position in order for x in results[position]]

    def finish(self, results: list[Tensor]) -> None:
        """Writes the weights and slots, given this rank's part of what `middle` returned."""
        count, handed = self._count, self._stages.handed * self._count
        columns = list(self._columns)
        for start in range(0, handed, count):
            own = results[start : start + count]
            if self.is_gathered:
                own = list(map(shards.own_part, own, self._weights))
            columns.append(list(map(self._backend.align, own, self._columns[WEIGHT])))
        self._backend.mark_written(self._weights)
        self._elementwise(self._stages.after, columns)
        if results[handed:]:
            private.foreach_copy_(self._slots, results[handed:])

    def _elementwise(self, code: Code, columns: Columns) -> list[Tensor]:
        # The foreach operations round by bits, and this code is written for floats.
        is_rounded = any(node.op == "place" for node in code.nodes)
        backend: Any = self._backend
        run = partial(interpreter.execute, backend) if is_rounded else backend.kernels.execute
        return run(code, columns, self._job.scalars)

    def part_for(self, rank: int, whole: Tensor) -> Tensor:
        axis, ranks = self.ranks.axis, dist.get_world_size(self.ranks.group)
        if axis is None:
            return whole
        start, stop = shards.shard_bounds(whole.shape[axis], ranks, rank)
        return whole.narrow(axis, start, stop - start)

    def parts_for(self, rank: int, results: list[Tensor]) -> list[Tensor]:
        """What `rank` holds of each of the results of `middle`."""
        handed = self._stages.handed * self._count
        return [*(self.part_for(rank, x) for x in results[:handed]), *results[handed:]]

    def input_shapes(self, rank: int) -> list[Shape]:
        """The shapes of `before()` on `rank`."""
        return [self._shape_on(rank)] * len(self._stages.before) * self._count

    def result_shapes(self, rank: int) -> list[Shape]:
        """The shapes of `parts_for(rank, ...)`."""
        slots = self._slots if self._stages.middle.outputs else []
        handed = [self._shape_on(rank)] * self._stages.handed * self._count
        return [*handed, *(x.shape for x in slots)]

    def _shape_on(self, rank: int) -> Shape:
        return self.part_for(rank, torch.empty(self._weights[0].shape, device="meta")).shape


def _rounds(backend: Backend, jobs: list[tuple[Job, Ranks]], ranks: int) -> Iterator[list[_Task]]:
    """Deals the weights out, the most costly first, each to the rank with the least work so far.

    A round ends before it would hold more than a batch's values, unless a rank is still idle.
    """
    weights = [(at, i) for at, (job, _) in enumerate(jobs) for i in range(len(job.columns[WEIGHT]))]
    weights.sort(key=lambda each: -_cost(jobs[each[0]][0]))
    work, values = [0] * ranks, 0
    dealt: dict[tuple[int, int], list[int]] = defaultdict(list)

    def tasks() -> list[_Task]:
        return [_Task(backend, *jobs[at], places, owner) for (at, owner), places in dealt.items()]

    for at, place in weights:
        job = jobs[at][0]
        size, owner = job.columns[WEIGHT][place].numel(), work.index(min(work))
        if values + size > BATCH_VALUES and any(each == owner for _, each in dealt):
            yield tasks()
            dealt, values = defaultdict(list), 0
        dealt[at, owner].append(place)
        work[owner] += _cost(job)
        values += size
    yield tasks()


def _cost(job: Job) -> int:
    """The multiplications for one weight, in proportion, as Muon's iterations count them."""
    view = job.batching.view
    short, long = sorted((view.shape[0], math.prod(view.shape[1:])))
    return view.parts * short * short * (long + 3 * short)


def _run_round(tasks: list[_Task], group: dist.ProcessGroup, like: Tensor) -> None:
    me, ranks = dist.get_rank(group), range(group.size())
    of_rank = [[task for task in tasks if task.owner == rank] for rank in ranks]
    inputs = _inputs_on_owner(of_rank, group, like)
    results = {task: task.middle(inputs.pop(task)) for task in of_rank[me]}
    if not any(task.result_shapes(me) for task in tasks):  # The rule works element by element.
        returned: list[Iterator[Tensor]] = [iter(()) for _ in ranks]
    else:
        sent = [[x for task, own in results.items() for x in task.parts_for(r, own)] for r in ranks]
        shapes = [[x for task in each for x in task.result_shapes(me)] for each in of_rank]
        returned = _all_to_all(sent, shapes, group, like)
    for task in tasks:
        task.finish([next(returned[task.owner]) for _ in task.result_shapes(me)])


def _inputs_on_owner(
    of_rank: list[list[_Task]], group: dist.ProcessGroup, like: Tensor
) -> dict[_Task, list[Tensor]]:
    """Returns the whole inputs of each task that this rank owns."""
    me, ranks = dist.get_rank(group), range(group.size())
    inputs, sent = dict[_Task, list[Tensor]](), [list[Tensor]() for _ in ranks]
    for owner, tasks in enumerate(of_rank):
        for task in tasks:
            if task.ranks.axis is not None:
                sent[owner] += task.before()
            elif owner == me or task.is_gathered:  # Gathering needs every rank.
                own = task.before()
                inputs |= {task: own} if owner == me else {}
    cut = [task for task in of_rank[me] if task.ranks.axis is not None]
    shapes = [[x for task in cut for x in task.input_shapes(rank)] for rank in ranks]
    received = _all_to_all(sent, shapes, group, like) if any(sent) else []
    for task in cut:
        parts = ([next(each) for each in received] for _ in task.input_shapes(me))
        inputs[task] = [torch.cat(each, task.ranks.axis) for each in parts]
    return inputs


def _all_to_all(
    sent: list[list[Tensor]], shapes: list[list[Shape]], group: dist.ProcessGroup, like: Tensor
) -> list[Iterator[Tensor]]:
    """Sends each rank its list of tensors. Returns those of each rank, which have `shapes`."""
    me = dist.get_rank(group)
    kept = (x.to(like.device) for x in sent[me])  # What stays on this rank needs no copy.
    sent, shapes = ([*each[:me], [], *each[me + 1 :]] for each in (sent, shapes))
    sizes = [list(map(math.prod, each)) for each in shapes]
    totals, sent_totals = list(map(sum, sizes)), [sum(x.numel() for x in each) for each in sent]
    outgoing = torch.cat([like, *(x.reshape(-1).to(like.device) for each in sent for x in each)])
    incoming = like.new_empty(sum(totals))
    dist.all_to_all_single(incoming, outgoing, totals, sent_totals, group=group)
    received = [
        map(torch.Tensor.view, part.split(own_sizes), own_shapes)
        for part, own_sizes, own_shapes in zip(incoming.split(totals), sizes, shapes)
    ]
    return [*received[:me], kept, *received[me + 1 :]]
