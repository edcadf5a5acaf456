"""Write the Triton source of `ir/blocks.py`, by running that on symbols."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tlx_optim.ir import blocks


def _operator(form: str) -> Callable[..., "_Symbol"]:
    return lambda *operands: operands[0].writer.emit(form, *operands)


@dataclass
class _Symbol:
    """A variable of the kernel. Each of its operators adds a line."""

    writer: "BlockWriter"
    name: str

    __add__, __sub__, __mul__ = _operator("{} + {}"), _operator("{} - {}"), _operator("{} * {}")
    __floordiv__, __mod__ = _operator("{} // {}"), _operator("{} % {}")
    __lt__, __le__, __gt__ = _operator("{} < {}"), _operator("{} <= {}"), _operator("{} > {}")
    __neg__, __rtruediv__ = _operator("-{}"), _operator("{1} / {0}")

    def __str__(self) -> str:
        return self.name


class BlockWriter(blocks.BlockOps):
    """Adds to `lines`. Its methods for a whole slot take and give the names of variables."""

    def __init__(self, lines: list[str], prefix: str) -> None:
        self._lines, self._prefix = lines, prefix

    def decoded(self, decode: Callable[..., _Symbol], names: Sequence[str], dtype: str) -> str:
        codes, scales = names
        inputs = self.emit(f"{codes}.to(tl.int32)"), self.emit(f"{scales}.to(tl.float32)")
        return decode(self, *inputs, dtype).name

    def encoded(self, values: str, noise: str, dtype: str) -> str:
        inputs = self.emit(f"{values}.to(tl.float32)"), self.emit(noise)
        return "{}, {}".format(*blocks.encode(self, *inputs, dtype))

    def emit(self, form: str, *operands: object) -> _Symbol:
        name = f"{self._prefix}{len(self._lines)}"
        self._lines.append(f"{name} = {form.format(*operands)}")
        return _Symbol(self, name)

    def apply(self, name: str, *operands: object) -> _Symbol:
        return self.emit(f"tl.{name}({', '.join(map(str, operands))})")

    def cast(self, x: _Symbol, dtype: str) -> _Symbol:
        return self.emit(f"{x}.to(tl.{dtype})")

    def reinterpret(self, x: _Symbol, dtype: str) -> _Symbol:
        return self.emit(f"{x}.to(tl.{dtype}, bitcast=True)")

    def row_maxima(self, rows: _Symbol) -> _Symbol:
        return self.emit(f"tl.max({rows}, 1)[:, None]")

    def masked(self, condition: _Symbol, x: _Symbol) -> _Symbol:
        return self.apply("where", condition, x, 0)
