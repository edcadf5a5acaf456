"""Write the docstrings into docs/reference/, so that those pages also read as plain Markdown.

    python docs/scripts/reference.py

A page has a mark for each object, with the level of its heading, and may list the members to show:
`<!-- ## tlx_optim.Adam -->`, or `<!-- ### tlx_optim.Backend: cast copy -->`. What follows it,
up to `<!-- end -->`, is replaced.
"""

import inspect
import pkgutil
import re
import textwrap
from pathlib import Path

import griffe

import tlx_optim

FOLDER = Path(__file__).parents[1] / "reference"
MARK = re.compile(r"^(<!-- (#+) ([\w.]+)(?:: (.*))? -->)\n(?s:.*?)^<!-- end -->", re.M)
#: Users are given these, or subclass them, and never call their constructors.
GIVEN = ("Backend", "Comparison", "LoadReport", "NonFiniteGradientError", "KerasOptimizer")


def pages():
    """The text that each page should have."""
    texts = {path: path.read_text(encoding="utf-8") for path in sorted(FOLDER.glob("*.md"))}
    links = {
        name: f"{path.name}#{name.lower()}"
        for path, text in texts.items()
        for name in re.findall(r"^<!-- #+ tlx_optim(?:\.lr)?\.([A-Z]\w+)[ :]", text, re.M)
    }

    def filled(mark):
        body = "\n\n".join(entry(mark[2], mark[3], mark[4], links))
        return f"{mark[1]}\n\n{body}\n\n<!-- end -->"

    return {path: MARK.sub(filled, text) for path, text in texts.items()}


def entry(level, path, listed, links):
    value, name = pkgutil.resolve_name(path), path.rpartition(".")[2]
    links = {key: link for key, link in links.items() if key != name}
    yield f"{level} {name}"
    if callable(value) and name not in GIVEN and not (listed and inspect.isclass(value)):
        yield signature(name, value)
    yield from sections(value, links)
    for member in listed.split() if listed else members(value):
        yield f"{level}# {name}.{member}"
        if callable(found := getattr(value, member)):
            yield signature(member, found)
        yield from sections(found, links)


def members(value):
    """A class's own, and those of the private classes that it is made of."""
    if not inspect.isclass(value) or value.__module__ == "tlx_optim.torch":
        return []
    public = {id(x) for module in (tlx_optim, tlx_optim.lr) for x in vars(module).values()}
    shown = [base for base in value.__mro__[1:] if id(base) in public]
    bases = [x for x in value.__mro__ if not any(issubclass(other, x) for other in shown)]
    names = (x for base in bases if base.__module__.startswith("tlx_optim.") for x in vars(base))
    return [x for x in dict.fromkeys(names) if x[0] != "_" and is_documented(getattr(value, x))]


def is_documented(member):
    return (inspect.isfunction(member) or isinstance(member, property)) and bool(member.__doc__)


def signature(name, value):
    parameters = [
        each.replace(annotation=each.empty)
        for each in inspect.signature(value).parameters.values()
        if each.name != "self"
    ]
    text = textwrap.fill(f"{name}{inspect.Signature(parameters)}", 90, subsequent_indent="    ")
    return f"```text\n{text}\n```"


def sections(value, links):
    def linked(text):
        return re.sub(
            r"`(\w+)`", lambda x: f"[{x[0]}]({links[x[1]]})" if x[1] in links else x[0], text
        )

    def table(heading, items):
        cells = (" ".join(x.description.replace("|", r"\|").split()) for x in items)
        names = (getattr(x, "name", None) or x.annotation for x in items)
        rows = (f"| `{name}` | {linked(cell)} |" for name, cell in zip(names, cells))
        return "\n".join([heading, "|---|---|", *rows])

    options = {"warnings": False, "returns_multiple_items": False, "returns_named_value": False}
    for section in griffe.Docstring(inspect.getdoc(value) or "").parse("google", **options):
        match section.kind.value:
            case "text":
                yield linked(section.value)
            case "parameters":
                yield table("| Argument | Meaning |", section.value)
            case "attributes":
                yield table("| Attribute | Meaning |", section.value)
            case "raises":
                yield table("| Raises | When |", section.value)
            case "returns":
                yield f"**Returns.** {linked(section.value[0].description)}"
            case "admonition":
                text = section.value.description
                text = f"```pycon\n{text}\n```" if section.title == "Example" else text
                yield f"**{section.title}**\n\n{text}"
            case other:
                raise ValueError(f"the docstring of {value} has an unknown section, {other!r}")


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
