"""Tables and lists for people to read. The names in them may come from an untrusted file."""

from collections.abc import Iterable, Sequence


def printable(text: str) -> str:
    """Escape whatever a terminal could take as a command, line breaks included."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> list[str]:
    cells = [[printable(str(cell)) for cell in row] for row in (header, *rows)]
    # One enormous name must not pad every other row.
    widths = [min(max(map(len, column)), 60) for column in zip(*cells)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def listed(names: Sequence[str], limit: int = 8) -> str:
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(f"{name!r:.200}" for name in names[:limit]) + more
