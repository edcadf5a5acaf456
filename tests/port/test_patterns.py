"""Steps become moves, moves become patterns, and patterns move values as the steps did."""

import math
import random
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tlx_optim import Layout
from tlx_optim.checkpoint.entry import plain_entry
from tlx_optim.checkpoint.metadata import Metadata, tensor_key
from tlx_optim.port import steps
from tlx_optim.port.files.stored import WeightFile
from tlx_optim.port.regions import Axis, Region
from tlx_optim.port.replay import moves
from tlx_optim.port.replay.backward import Reversal
from tlx_optim.port.replay.deriving import entries_for
from tlx_optim.port.replay.folding import source_step
from tlx_optim.port.replay.forward import Replay
from tlx_optim.port.replay.weight_mapping import WeightMapping
from tlx_optim.port.steps import Assemble, Copy, Join, Read, Rearrange, Shift


class Numbered:
    """A file in which no two values are equal."""

    def __init__(self):
        self.entries, self.arrays = {}, {}

    def read(self, name, *shape):
        start = 1 + sum(x.size for x in self.arrays.values())
        self.arrays[name] = np.arange(start, start + math.prod(shape), dtype="float64").reshape(
            shape
        )
        self.entries[name] = plain_entry(name, shape, "float64")
        return Read(self.entries[name])

    def run(self, step):
        return steps.run(step, lambda entry: self.arrays[entry.name])

    @property
    def file(self):
        arrays = {tensor_key(name): x.view for name, x in self.arrays.items()}
        return WeightFile(Metadata("numpy", "dict", list(self.entries.values())), arrays)


def targets(made):
    return {name: plain_entry(name, steps.shape_of(x), "float64") for name, x in made.items()}


def derived(source, made):
    filled = {name: moves.moves_of(step) for name, step in made.items()}
    entries = entries_for(filled, source.entries, targets(made))
    return WeightMapping({"entries": [entry.as_data() for entry in entries]})


def check_both_ways(mapping, source, made, sizes=None):
    model = list(targets(made).values())
    replay = Replay(mapping, sizes or {}, source.file, Metadata("numpy", "dict", model))
    values = {x.target.name: source.run(x.step) for x in replay.matching().entries}
    assert values.keys() == made.keys()
    for name, step in made.items():
        assert_array_equal(values[name], source.run(step), strict=True)

    def negated(entry, subscript):
        return -values[entry.name][tuple(slice(None) if x is None else x for x in subscript)]

    back = Reversal(replay.moves, {}, source.file, model, negated)
    arrived = np.concatenate([x.ravel() for x in values.values()])
    for name, array in source.arrays.items():
        if name in source.entries and "+ 1" not in repr(mapping):
            assert_array_equal(back.value(name), np.where(np.isin(array, arrived), -array, array))


def rows(step, copies, count):
    """Returns a tensor of `count` rows, from pairs of regions of rows."""
    rest = steps.shape_of(step)[1:]
    each = (Copy(step, a.of_rows(rest), b.of_rows(rest)) for a, b in copies)
    return Assemble(tuple(each), (count, *rest))


def span(start, count):
    return Region(start, (Axis(count, 1),))


def stacked(members, axis):
    inner = steps.shape_of(members[0])
    shape = (*inner[:axis], len(members), *inner[axis:])
    places = (Region.member(shape, [axis], [i]) for i in range(len(members)))
    return Assemble(tuple(Copy(x, Region.whole(inner), y) for x, y in zip(members, places)), shape)


def random_step(rng, source, depth):
    if not depth:
        shape = [rng.choice([1, 2, 3, 4, 6]) for _ in range(rng.randint(1, 4))]
        return source.read("t" + "x" * len(source.entries), *shape)
    step = random_step(rng, source, depth - 1)
    shape = steps.shape_of(step)
    axes = rng.sample(range(len(shape)), len(shape))
    first, rest = shape[0], shape[1:]
    start = rng.randrange(first)
    factor = rng.choice([x for x in range(1, first + 1) if first % x == 0])
    other = "u" + "x" * len(source.entries)
    return rng.choice(
        [
            lambda: Rearrange(step, Layout(axes, flipped=rng.random() < 0.3)),
            lambda: Rearrange(step, Layout(shape=(factor, -1, *rest))),
            lambda: Rearrange(step, Layout(shape=(-1, *rest[1:]))),
            lambda: Rearrange(step, Layout(rows=((start, first),))),
            lambda: Rearrange(step, Layout(rows=((start, first), (0, start)))),
            lambda: (
                Rearrange(step, Layout(channels=shape[-1] // 2, channels_last=True))
                if shape[-1] % 2 == 0
                else step
            ),
            lambda: Join(((Layout(shape=shape), step),), (*rest, first)),
            lambda: steps.concatenated([step, source.read(other, 2, *rest)]),
            lambda: stacked([step, source.read(other, *shape)], rng.randint(0, len(shape))),
            lambda: rows(step, [(span(0, first), span(0, first))], first + 2),
        ]
    )()


def test_moves_do_what_any_steps_do():
    for seed in range(600):
        source = Numbered()
        step = random_step(random.Random(seed), source, seed % 6)
        assert bool(moves.moves_of(step)) == source.run(step).any()
        for found in filter(None, [moves.moves_of(step), moves.simplified(moves.moves_of(step))]):
            made = moves.step_of(
                found, steps.shape_of(step), partial(source_step, file=source.entries)
            )
            assert_array_equal(source.run(made), source.run(step), f"seed {seed}", strict=True)


def test_a_pattern_is_right_or_refused():
    refused = []
    for seed in range(400):
        source = Numbered()
        made = {"w": random_step(random.Random(seed), source, seed % 4)}
        taken = {name for x in moves.moves_of(made["w"]) for name in x.source.names}
        if not taken:
            continue
        for name in source.entries.keys() - taken:
            del source.entries[name]
        try:
            mapping = derived(source, made)
        except ValueError as error:
            assert "no pattern can say" in str(error), seed
            refused.append(seed)
        else:
            check_both_ways(mapping, source, made)
    assert len(refused) < 60


def to_pairs(step, head_size, rotary):
    count = steps.shape_of(step)[0]
    heads, half = Axis(count // head_size, head_size, "heads"), rotary // 2
    taken = Region(0, (heads, Axis(2, half, "two"), Axis(half, 1, "half")))
    copies = [(taken, Region(0, (heads, Axis(2, 1, "two"), Axis(half, 2, "half"))))]
    if rotary < head_size:
        copies.append([Region(rotary, (heads, Axis(head_size - rotary, 1, "rest")))] * 2)
    return rows(step, copies, count)


def transposed(step, *shape):
    return Rearrange(step, Layout((1, 0), (steps.shape_of(step)[1], *(shape or [-1]))))


def rope(source, heads, size, rotary, width):
    return {"w": transposed(to_pairs(source.read("q", heads * size, width), size, size))}


def rope_with_head_axes(source, heads, size, rotary, width):
    return {
        "w": transposed(to_pairs(source.read("q", heads * size, width), size, size), heads, size)
    }


def partial_rope(source, heads, size, rotary, width):
    return {"w": transposed(to_pairs(source.read("q", heads * size, width), size, rotary))}


def fused(source, heads, size, rotary, width):
    whole, edges = source.read("qkv", (heads + 2) * size, width), [0, heads, heads + 1, heads + 2]
    parts = (Layout(rows=((a * size, b * size),)) for a, b in zip(edges, edges[1:]))
    return {name: transposed(Rearrange(whole, x)) for name, x in zip("qkv", parts)}


def interleaved(source, heads, size, rotary, width):
    whole, axes = (
        source.read("qkv", heads * 3 * size, width),
        (Axis(heads, 3 * size, "heads"), Axis(size, 1)),
    )
    parts = ([(Region(i * size, axes), span(0, heads * size))] for i in range(3))
    return {name: transposed(rows(whole, x, heads * size)) for name, x in zip("qkv", parts)}


def interleaved_with_rope(source, heads, size, rotary, width):
    made = interleaved(source, heads, size, rotary, width)
    return made | {x: transposed(to_pairs(made[x].source, size, rotary)) for x in "qk"}


def experts(source, heads, size, rotary, width):
    def expert(i):
        halves = [source.read(f"e.{i}.{x}", size, width) for x in ("gate", "up")]
        return transposed(steps.concatenated(halves))

    return {"w": stacked(list(map(expert, range(heads))), 1)}


def cut_and_padded(source, heads, size, rotary, width):
    positions = rows(source.read("p", size + 2, width), [(span(2, size), span(0, size))], size)
    words = rows(source.read("t", size + 5, width), [[span(0, size + 5)] * 2], 2 * size)
    return {"positions": positions, "words": words}


def tied(source, heads, size, rotary, width):
    table = source.read("t", size, width)
    return {"table": table, "head": transposed(table), "norm": Shift(source.read("n", width), 1)}


def flipped(source, heads, size, rotary, width):
    return {
        "w": Rearrange(source.read("k", heads, width, 3, size), Layout((1, 0, 2, 3), flipped=True))
    }


HEAD, BOTH = {"head_size": 14}, {"head_size": 14, "rotary_size": 4}
KINDS = {
    rope: (HEAD, '"(heads two half) a -> a (heads half two)" where head_size = two half'),
    rope_with_head_axes: ({}, '"(heads two half) a -> a heads (half two)"'),
    partial_rope: (BOTH, '"(heads (two half + rest)) a -> a (heads (half two + rest))"'),
    fused: ({}, 'q, k, v <- qkv: "(q + k + v) a -> a q, a k, a v"'),
    interleaved: (HEAD, '"(heads (q + k + v)) a -> a (heads q), a (heads k), a (heads v)"'),
    interleaved_with_rope: (BOTH, "(heads (two half + rest + two half_2 + rest_2 + v))"),
    experts: ({}, 'w[:, {i}] <- e.{i}.gate, e.{i}.up: "gate a, up a -> a (gate + up)"'),
    cut_and_padded: ({}, '"(2 + a) b -> a b"\nwords <- t: "a b -> (a + pad) b"'),
    tied: ({}, 'table <- t\nhead <- t: "a b -> b a"\nnorm <- n + 1'),
    flipped: ({}, '"a b -c -d -> b a c d"'),
}


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.__name__)
def test_a_pattern_holds_at_other_sizes(kind):
    sizes, text = KINDS[kind]
    small, large = Numbered(), Numbered()
    tiny, made = kind(small, 2, 8, 4, 16), kind(large, 5, 14, 4, 9)
    mapping = derived(small, tiny)
    assert text in repr(mapping)
    check_both_ways(mapping, small, tiny)
    check_both_ways(mapping, large, made, sizes)
    if sizes:
        with pytest.raises(ValueError, match=r'Pass sizes=\{"head_size": \.\.\.'):
            check_both_ways(mapping, large, made)


@pytest.mark.parametrize("kind", [rope, rope_with_head_axes, partial_rope])
def test_a_single_head_does_not_hide_that_there_may_be_several(kind):
    small, large = Numbered(), Numbered()
    mapping = derived(small, kind(small, 1, 8, 4, 16))
    check_both_ways(mapping, large, kind(large, 3, 14, 4, 9), KINDS[kind][0])


def renaming(pairs):
    source = Numbered()
    return repr(derived(source, {new: source.read(old, 2) for new, old in pairs.items()})).split(
        "\n"
    )


def test_numbers_that_vary_together_become_indices():
    pairs = {f"b.{i}.e{j + 1}": f"h_{i + 2}.{j}" for i in range(2) for j in range(3)}
    assert renaming(pairs) == ["b.{i}.e{j+1} <- h_{i+2}.{j}"]


def test_other_numbers_stay():
    assert renaming({"a.0": "b.0", "a.1": "b.2"}) == ["a.0 <- b.0", "a.1 <- b.2"]
    swapped = {f"b.{i}.w{j}": f"h.{i}.fc{3 - j}" for i in range(2) for j in (1, 2)}
    assert renaming(swapped) == ["b.{i}.w1 <- h.{i}.fc2", "b.{i}.w2 <- h.{i}.fc1"]


def test_a_lone_block_takes_the_index_of_the_others():
    pairs = {f"b.{i}.norm": f"h.{i}.ln" for i in range(2)} | {"b.0.dense": "h.0.mlp"}
    pairs |= {f"b.1.experts.{j}": f"h.1.moe.{j}" for j in range(2)}
    assert renaming(pairs)[1:] == ["b.{i}.dense <- h.{i}.mlp", "b.{i}.experts.{j} <- h.{i}.moe.{j}"]


def test_no_two_entries_claim_one_tensor():
    pairs = {f"b.{i}.norm": f"h.{i}.ln" for i in range(3)} | {"b.0.w": "h.0.first"}
    pairs |= {f"b.{i}.w": f"h.{i}.later" for i in (1, 2)}
    assert renaming(pairs)[1:] == ["b.0.w <- h.0.first", "b.1.w <- h.1.later", "b.2.w <- h.2.later"]


def test_braces_and_brackets_may_be_part_of_a_name():
    source = Numbered()
    made = {"a[0]{b}": source.read("c[x].007", 2)}
    check_both_ways(derived(source, made), source, made)
