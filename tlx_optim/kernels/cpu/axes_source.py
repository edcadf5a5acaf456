"""Write the Python source of a matrix rule whose only operations on axes are means and norms.

To the kernel every tensor has five axes: the members s of its stack, their parts p, a batch b of
matrices, their rows r and their columns c. A value **spans** those along which it varies. Each
depth of reductions gets loops that add into scratch memory, and write nothing else. The last loops
compute the update afresh.
"""

from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import groupby

from tlx_optim.ir.code import Code, ancestors, compute_dtype
from tlx_optim.ir.operations import ON_AXES, REDUCTIONS
from tlx_optim.ir.passes import indented
from tlx_optim.ir.programs import Batching
from tlx_optim.kernels.base import Unavailable
from tlx_optim.kernels.cpu.source import HEADER, element, loop, store

AXES = "spbrc"

_TEMPLATE = """\
        tensor, cohort = chunks[chunk, 0], chunks[chunk, 1]
        S, P, B, R, C = chunks[chunk, 2:7]
{body}
"""


class Nest:
    """Writes the nested loops.

    A row of `chunks` is a whole tensor: its place, cohort, five sizes, and each sum's address.
    `per_tensor` has a row for each of `numbers`.
    """

    def __init__(self, code: Code, batching: Batching, dtypes: tuple[str, ...]) -> None:
        self._code, self._batching, self._dtypes = code, batching, dtypes
        view, nodes = batching.view, code.nodes
        others = [x.op for x in nodes if x.op in ON_AXES and x.op not in REDUCTIONS]
        if others:
            raise Unavailable(f"the rule has a {others[-1]}, which the framework does best")
        if view.is_transposed and not view.is_transposed_matrix:
            raise Unavailable("the weight's axes are stored in another order than the rule's")
        self._memory_order = "scpbr" if view.is_transposed else AXES
        #: The kernel's name for the parts' axis, and for each that the rule sees.
        self._names = "p" + ("b" * (len(view.shape) - 2) + "rc")[-len(view.shape) :]
        self.reductions = [index for index, node in enumerate(nodes) if node.op in REDUCTIONS]
        self.numbers = [index for index, node in enumerate(nodes) if node.op == "narrow"]
        self.spans: list[set[str]] = []
        self._depths: list[int] = []
        for node in nodes:
            span = set().union(*(self.spans[arg] for arg in node.args))
            if node.op == "input":
                span = self._input_span(node.position)
            self.spans.append(span - self._named(node.axes))
            self._depths.append(
                max((self._depths[a] for a in node.args), default=0) + bool(node.axes)
            )

    @cached_property
    def source(self) -> str:
        nodes = self._code.nodes
        lines = [f"at{place} = addresses[{place}, tensor]" for place in range(len(self._dtypes))]
        for column, index in enumerate(self.reductions, 7):
            lines += [f"sum{index} = chunks[chunk, {column}]"]
            lines += _filled(index, self.spans[index], "0.0")

        def stage(index: int) -> tuple[int, list[str]]:
            return self._depths[index], sorted(self.spans[nodes[index].args[0]])

        for (_, span), together in groupby(sorted(self.reductions, key=stage), stage):
            lines += self._reduce(set(span), list(together))

        # A small slot is read by the larger values around it, so it is written after them.
        def extent(output: tuple[int, int]) -> tuple[int, list[str]]:
            span = self._input_span(output[0])
            return -len(span), sorted(span)

        for (_, span), outputs in groupby(sorted(self._code.outputs, key=extent), extent):
            written = dict(outputs)
            ending = [
                store(self._code, self._dtypes, at, self._place(at), i) for at, i in written.items()
            ]
            lines += self._loops(set(span), written.values(), [], ending, [])
        return HEADER + _TEMPLATE.format(body=indented(lines, 8))

    def _reduce(self, span: set[str], reductions: Sequence[int]) -> list[str]:
        innermost = [axis for axis in self._memory_order if axis in span][-1:]
        before, each, after, finish = [], [], [], []
        for index in reductions:
            node, kept = self._code.nodes[index], self.spans[index]
            x = f"float64(x{node.args[0]})"
            term, at = x if node.op == "mean" else f"{x} * {x}", f"sum{index}, {_index(AXES, kept)}"
            if kept.issuperset(innermost):
                each.append(f"store_float64({at}, load_float64({at}) + {term})")
            else:
                before.append(f"total{index} = 0.0")
                each.append(f"total{index} = accumulate(total{index}, {term})")
                after.append(f"store_float64({at}, load_float64({at}) + total{index})")
            total = f"load_float64(sum{index}, i)"
            result = (
                f"{total} / ({_size(span - kept)})" if node.op == "mean" else f"math.sqrt({total})"
            )
            finish += _filled(index, kept, result)
        operands = [self._code.nodes[index].args[0] for index in reductions]
        return self._loops(span, operands, before, each, after) + finish

    def _loops(
        self,
        span: set[str],
        results: Iterable[int],
        before: list[str],
        each: list[str],
        after: list[str],
    ) -> list[str]:
        """Each value is computed in the outermost loop that it can be, and then comes `each`.

        `before` and `after` stand around the innermost loop.
        """
        axes = [axis for axis in self._memory_order if axis in span]
        levels: list[list[str]] = [[] for _ in range(len(axes) + 1)]
        for index in ancestors(
            self._code.nodes, results, lambda x: x.op not in (*REDUCTIONS, "narrow")
        ):
            level = max((axes.index(axis) + 1 for axis in self.spans[index]), default=0)
            levels[level].append(f"x{index} = {self._value(index)}")
        lines = levels.pop() + each
        for axis in reversed(axes):
            lines = loop(f"for {axis} in range({axis.upper()}):", lines)
            lines, before, after = [*levels.pop(), *before, *lines, *after], [], []
        return lines

    def _value(self, index: int) -> str:
        node, wide = self._code.nodes[index], compute_dtype(self._dtypes[0])
        if node.op in REDUCTIONS:
            return f"{wide}(load_float64(sum{index}, {_index(AXES, self.spans[index])}))"
        if node.op == "narrow":
            return f"{wide}(per_tensor[{self.numbers.index(index)}, tensor])"
        if node.op == "place":
            # Each member of a stack gets the noise that it would get as a weight of its own.
            return f"place({_index(AXES, self.spans[index] - {'s'})})"
        return element(node, self._dtypes, self._place(node.position) if node.op == "input" else "")

    def _place(self, position: int) -> str:
        order = self._memory_order if self._batching.own_shapes[position] is None else AXES
        return _index(order, self._input_span(position))

    def _input_span(self, position: int) -> set[str]:
        if self._batching.own_shapes[position] is None:
            return {"s", *self._names}
        spans = self._batching.spans[position]
        if len(spans) != len(self._names) - 1 or spans[0] == "shape":
            raise Unavailable("the rule has a slot whose axes are not the weight's")
        return {"s", "p"} | self._named([i - len(spans) for i, along in enumerate(spans) if along])

    def _named(self, axes: Sequence[int]) -> set[str]:
        names = [self._names[axis] for axis in axes]
        if names.count("b") not in (0, self._names.count("b")):
            raise Unavailable("the rule tells apart the axes before the last two")
        return set(names)


def _filled(index: int, span: set[str], value: str) -> list[str]:
    """Returns the loop that sets each of the sums of the reduction `index` to `value`."""
    return loop(f"for i in range({_size(span)}):", [f"store_float64(sum{index}, i, {value})"])


def _size(span: set[str]) -> str:
    return " * ".join(sorted(map(str.upper, span))) or "1"


def _index(order: str, span: set[str]) -> str:
    """Where an element lies in a block of memory that has the axes of `span`, in `order`."""
    index = ""
    for axis in filter(span.__contains__, order):
        index = f"({index}) * {axis.upper()} + {axis}" if index else axis
    return index or "0"
