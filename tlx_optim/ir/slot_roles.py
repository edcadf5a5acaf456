"""Find out from a rule's arithmetic which 8-bit form each of its slots can have."""

from collections import Counter

from tlx_optim.ir.trace import Trace

#: An operand is an earlier entry, or else a constant.
_Operand = int | float
_NORMS = ("norm", "norm_over")


def never_negative(trace: Trace, candidates: set[int]) -> set[int]:
    """Those of the inputs `candidates`, which start at 0 or more, that no step takes below 0."""
    entries, outputs = _with_constants(trace), dict(trace.form.outputs)
    known: list[bool] = []

    def holds(x: _Operand) -> bool:
        return known[x] if type(x) is int else x >= 0

    for index, (op, args) in enumerate(entries):
        if op == "mul":
            factors = Counter(_factors(entries, index))
            known.append(all(count % 2 == 0 or holds(x) for (_, x), count in factors.items()))
        elif op in ("add", "div", "minimum", "where", "mean", "transpose", "reshape"):
            known.append(all(map(holds, args[-2:])))
        elif op == "maximum":
            known.append(any(map(holds, args)))
        elif op == "pow":
            known.append(holds(args[0]) or (type(args[1]) is float and args[1] % 2 == 0))
        elif op == "input":
            known.append(trace.form.entries[index][1] in candidates)
        else:
            known.append(op in ("abs", "sqrt", *_NORMS))
    kept = {position for position in candidates if known[outputs[position]]}
    return kept if kept == candidates else never_negative(trace, kept)


def divisors(trace: Trace) -> set[int]:
    """The input positions that something is divided by, other than through a square or a norm."""
    entries, reached = _with_constants(trace), set[_Operand]()
    for index, (op, args) in reversed(list(enumerate(entries))):
        tensors = [x for x in args if type(x) is int]
        is_square = op == "mul" and len(tensors) == 2 and tensors[0] == tensors[1]
        if index in reached and op not in _NORMS and not is_square:
            reached.update(tensors)
        elif op in ("div", "pow"):
            operand = args[1] if op == "div" else args[0]  # A power may be negative.
            if type(operand) is int:
                reached.add(operand)
    leaves = enumerate(trace.form.entries)
    return {entry[1] for index, entry in leaves if entry[0] == "input" and index in reached}


def _with_constants(trace: Trace) -> list[tuple[str, list[_Operand]]]:
    """Each entry's operation and operands, with the value of each constant filled in."""
    constants, entries = iter(trace.constants), []
    for op, *args in trace.form.entries:
        is_leaf = op in ("input", "scalar", "device_scalar")
        operands = [] if is_leaf else [x for x in args if type(x) is not tuple]
        entries.append((op, [x if type(x) is int else next(constants) for x in operands]))
    return entries


def _factors(entries: list[tuple[str, list[_Operand]]], x: _Operand) -> list[tuple[type, _Operand]]:
    """The factors of a product, each with its type, since the entry 2 is not the constant 2."""
    if type(x) is not int or entries[x][0] != "mul":
        return [(type(x), x)]
    return [factor for arg in entries[x][1] for factor in _factors(entries, arg)]
