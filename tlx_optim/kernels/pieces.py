"""Keep the temporaries of ordinary operations small, whatever the size of the weights.

Small weights run in batches, and a large one is cut into pieces that run one after another. A rule
that needs a tensor's norm, such as Lamb, first reads a large weight's pieces once for each norm.
"""

from collections.abc import Callable, Iterator, Sequence

from tlx_optim.common.aliases import Columns, Scalars, Tensor
from tlx_optim.interface.backend import Backend
from tlx_optim.ir.blocks import BLOCK, block_count, scale_positions
from tlx_optim.ir.code import GRADIENT, WEIGHT, Code, compute_dtype, item_size
from tlx_optim.ir.passes import given_norms, measured_tensors
from tlx_optim.ir.rounding import NOISE_RANGE
from tlx_optim.kernels.base import size_of

#: What a step may allocate beside the weights, the gradients and the slots.
TEMPORARY_BYTES = 250_000_000
#: On a CPU a small batch also stays in the cache. On a GPU, this many hide the cost of a launch.
_CPU_VALUES, _GPU_VALUES = 1 << 21, 1 << 23
#: The tensors that a norm or an 8-bit slot needs while it is worked out. Any other node needs one.
_WORKING_TENSORS = 5

#: Updates some weights in place, all at once, and returns their new gradients.
Runner = Callable[[Columns], list[Tensor]]
#: Makes the runner of some code with these scalars.
RunnerFor = Callable[[Code, Scalars], Runner]
#: Maps a vector of the norms of shards to those of the whole tensors.
WholeNorms = Callable[[Tensor], Tensor]


def not_sharded(norms: Tensor) -> Tensor:
    return norms


def values_at_once(code: Code, dtype: str, device: str, copies: int) -> int:
    """The most values in a batch or a piece, where `copies` of the inputs are cast or copied."""
    working = _WORKING_TENSORS if code.norms or scale_positions(code) else 1
    tensors = code.most_alive + copies + working
    values = TEMPORARY_BYTES // (tensors * item_size(compute_dtype(dtype)))
    values = min(values, _CPU_VALUES if device == "cpu" else _GPU_VALUES)
    return max(values // NOISE_RANGE, 1) * NOISE_RANGE


def cast_inputs(dtypes: Sequence[str]) -> int:
    """How many of the inputs are stored in another dtype than they are computed in."""
    return sum(dtype != compute_dtype(dtypes[WEIGHT]) for dtype in dtypes)


def batches(sizes: Sequence[int], limit: int) -> Iterator[slice]:
    """Runs of `sizes` that add up to `limit` at most. A larger size is a batch of its own."""
    start = values = 0
    for end, size in enumerate(sizes):
        if values + size > limit and end > start:
            yield slice(start, end)
            start, values = end, 0
        values += size
    if sizes:
        yield slice(start, len(sizes))


def execute(
    backend: Backend,
    runner_for: RunnerFor,
    code: Code,
    columns: Columns,
    scalars: Scalars,
    sizes: Sequence[int] | None = None,
    whole_norms: WholeNorms = not_sharded,
) -> list[Tensor]:
    """Update weights of one dtype and device in place, and return their new gradients.

    All ranks must take the norms of their shards together, so they pass `sizes` that are the same.
    """
    sizes = sizes or [size_of(backend, weight) for weight in columns[WEIGHT]]
    like = columns[WEIGHT][0]
    dtype, slots = backend.dtype(like), [column[0] for column in columns[GRADIENT + 1 :]]
    copies = cast_inputs([dtype, dtype, *map(backend.dtype, slots)])
    limit = values_at_once(code, dtype, backend.device(like), copies)
    run, grads = runner_for(code, scalars), []
    # Code that makes new gradients has to return them whole.
    returns_gradients = GRADIENT in dict(code.outputs)
    for batch in batches(sizes, limit):
        chosen = [column[batch] for column in columns]
        tensors = [column[0] for column in chosen]
        if sizes[batch.start] <= limit or returns_gradients or not can_cut(backend, tensors):
            grads += run(chosen)
            continue
        pieces, run_piece = cut(backend, code, tensors, limit), run
        if code.norms:
            run_piece = after_measuring(backend, runner_for, code, pieces, scalars, whole_norms)
        for piece in pieces:
            run_piece(piece)
        grads.append(tensors[GRADIENT])
    return grads


def can_cut(backend: Backend, tensors: Sequence[Tensor]) -> bool:
    return all(map(backend.has_views, tensors))


def cut(backend: Backend, code: Code, tensors: Sequence[Tensor], limit: int) -> list[Columns]:
    """The columns of each piece of one weight, with its gradient and its slots."""
    shape = backend.shape(tensors[WEIGHT])
    like_weight = [x for x in tensors if backend.shape(x) == shape]
    scales = [position for position, x in enumerate(tensors) if backend.shape(x) != shape]
    # The noise of rounding repeats after this many values, and a block ends there too. So a piece
    # that starts at a multiple of it is rounded as it would be in the whole weight. Other pieces
    # need only be aligned for vector loads.
    multiple = NOISE_RANGE if scales or any(node.op == "place" for node in code.nodes) else BLOCK
    pieces: list[Columns] = []
    start = 0
    for views in backend.pieces(like_weight, limit, multiple):
        stop = start + block_count(size_of(backend, views[WEIGHT]))
        for position in scales:
            views.insert(position, backend.slice_rows(tensors[position], start, stop))
        pieces.append([[view] for view in views])
        start = stop
    return pieces


def after_measuring(
    backend: Backend,
    runner_for: RunnerFor,
    code: Code,
    pieces: Sequence[Columns],
    scalars: Scalars,
    whole_norms: WholeNorms = not_sharded,
) -> Runner:
    """Take the norms that `code` needs of a whole weight, and return the runner for its pieces."""
    numbers = list(scalars[: code.scalar_count])
    for each in measured_tensors(code):
        run = runner_for(each, tuple(numbers))
        parts = backend.math.stack([backend.norms(run(piece))[0] for piece in pieces])
        numbers.append(whole_norms(backend.math.stack([backend.norm(parts)]))[0])
    return runner_for(given_norms(code), numbers)
