"""Write the C++ of a `jt.code` operation that runs a program on one flat tensor.

Input 0 holds the program's scalars, in float64, and then the global norm. The program's own inputs
follow, and the outputs are those of the code, in order.
"""

from collections.abc import Iterable
from functools import lru_cache

from tlx_optim.ir.code import WEIGHT, Code, ancestors, compute_dtype
from tlx_optim.ir.operations import NEAREST_BFLOAT16, expressions

_EXPRESSIONS = expressions(
    where="{0} ? {1} : {2}", pow="std::pow({0}, {1})", abs="std::abs({0})", sqrt="std::sqrt({0})"
)

HEADER = """
#include <cmath>
#include <cstring>

namespace tlx {

// Work is cut at fixed places, so that sums come out the same on any number of threads.
constexpr long long CHUNK = 1 << 15;

// Jittor's own cast cuts the lower bits off. It is exact on the result of this.
inline float round_bfloat16(float x) {
    unsigned bits;
    float rounded;
    std::memcpy(&bits, &x, 4);
    bits = NEAREST_BFLOAT16 << 16;
    std::memcpy(&rounded, &bits, 4);
    return x != x ? x : rounded;
}

template <class F> inline void each_chunk(long long size, F work) {
    #pragma omp parallel for if (size > 2 * CHUNK)
    for (long long start = 0; start < size; start += CHUNK)
        work(start, start + CHUNK < size ? start + CHUNK : size);
}

template <class F> inline void each(long long size, F work) {
    each_chunk(size, [=](long long start, long long end) {
        const F own = work;
        #pragma omp simd
        for (long long i = start; i < end; i++) own(i);
    });
}

template <class F> inline double sum(long long size, F term) {
    std::vector<double> parts((size + CHUNK - 1) / CHUNK);
    each_chunk(size, [&](long long start, long long end) {
        double part = 0;
        #pragma omp simd reduction(+ : part)
        for (long long i = start; i < end; i++) part += term(i);
        parts[start / CHUNK] = part;
    });
    double total = 0;
    for (double part : parts) total += part;
    return total;
}

template <class F> inline double norm(long long size, F value) {
    for (double scale = 1;; scale = std::ldexp(1.0, -600)) {
        double total = sum(size, [=](long long i) { double x = value(i) * scale; return x * x; });
        if (!std::isinf(total) || scale != 1) return std::sqrt(total) / scale;
    }
}

}
""".replace("NEAREST_BFLOAT16", NEAREST_BFLOAT16)

#: The norm of input 1, of the order that input 0 holds.
NORM = """
const long long size = in1_shape0;
auto value = [=](long long i) { return std::abs(double(in1_p[i])); };
double result = 0;
if (in0_p[0] == 2) result = tlx::norm(size, value);
else if (in0_p[0] == 1) result = tlx::sum(size, value);
else for (long long i = 0; i < size; i++) result = LARGER;
out0_p[0] = result;
""".replace("LARGER", _EXPRESSIONS["maximum"].format("result", "value(i)"))

ROUND_TO_BFLOAT16 = """
tlx::each(in0_shape0, [=](long long i) { out0_p[i] = tlx::round_bfloat16(in0_p[i]); });
"""
PASS_GRADIENT = "tlx::each(in0_shape0, [=](long long i) { out0_p[i] = dout_p[i]; });"

_ROUND = {"float16": "float32(float16({0}))", "bfloat16": "tlx::round_bfloat16({0})"}


@lru_cache(maxsize=256)
def update_source(code: Code, dtype: str) -> str:
    """A pass for each norm, and then one that computes every output."""

    def statement(index: int) -> str:
        return f"const auto x{index} = {value(index)};"

    def value(index: int) -> str:
        node, real = code.nodes[index], compute_dtype(dtype)
        args = [f"x{arg}" for arg in node.args]
        if node.op == "norm":
            return f"tlx::norm(size, {function(node.args, [f'return {args[0]};'])})"
        special = {
            "input": f"{real}(in{1 + node.position}_p[i])",
            "scalar": f"{real}(in0_p[{node.position}])",
            "wide_scalar": f"in0_p[{node.position}]",
            "device_scalar": f"in0_p[{node.position}]",
            "narrow": f"{real}({{0}})",
            "round": _ROUND.get(dtype, ""),
        }
        return (_EXPRESSIONS | special)[node.op].format(*args)

    def function(results: Iterable[int], ending: list[str]) -> str:
        needed = ancestors(code.nodes, results, follow=lambda node: node.elementwise)
        body = [statement(index) for index in needed if code.nodes[index].elementwise]
        return "\n".join(["[=](long long i) {", *body, *ending, "}"])

    stores = [f"out{place}_p[i] = x{index};" for place, (_, index) in enumerate(code.outputs)]
    return "\n".join(
        [
            f"const long long size = in{1 + WEIGHT}_shape0;",
            *(statement(index) for index, node in enumerate(code.nodes) if not node.elementwise),
            f"tlx::each(size, {function([index for _, index in code.outputs], stores)});",
        ]
    )
