"""The reference has every public name, and the docstrings describe the real parameters."""

import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import griffe
import pytest

import tlx_optim
from docs.scripts import reference

PAGES = [x.read_text() for x in (Path(__file__).parents[2] / "docs/reference").glob("*.md")]
RENDERED = [name for page in PAGES for name in re.findall(r"^<!-- #+ ([\w.]+)", page, re.M)]
OWN = ("tlx_optim", "tlx_optim.lr", "tlx_optim.backends", "tlx_optim.testing")
#: Subclasses of a framework's optimizer. Their pages describe their arguments.
ADAPTERS = ("tlx_optim.torch", "tlx_optim.keras")


def exported(*modules):
    return {
        f"{module}.{name}": getattr(importlib.import_module(module), name)
        for module in modules
        for name in importlib.import_module(module).__all__
    }


def is_ours(value):
    return getattr(value, "__module__", "").startswith("tlx_optim.")


def members(cls):
    """Public methods and properties. Those of a backend are the ones that the reference lists."""
    (listed,) = re.findall(r"^<!-- #+ tlx_optim.Backend: (.*) -->", "".join(PAGES), re.M)
    for name in listed.split() if cls is tlx_optim.Backend else dir(cls):
        value = getattr(cls, name)
        if isinstance(value, property):
            value = value.fget
        if not name.startswith("_") and inspect.isfunction(value) and is_ours(value):
            yield value


def documented():
    found = [value for value in exported(*OWN).values() if is_ours(value)]
    found += [member for cls in filter(inspect.isclass, list(found)) for member in members(cls)]
    return list(dict.fromkeys(found))


def label(value):
    return f"{value.__module__.removeprefix('tlx_optim.')}.{value.__qualname__}"


def parameters(value):
    if value.__name__ in reference.GIVEN:
        return set()
    return inspect.signature(value).parameters.keys() - {"self"}


def text_of(value):
    """A method that overrides another may inherit its docstring. A class may not."""
    text = value.__doc__ if inspect.isclass(value) else inspect.getdoc(value)
    return inspect.cleandoc(text or "")


def listed(value):
    """What the Args section describes; None if there is none."""
    for section in griffe.Docstring(text_of(value)).parse("google", warnings=False):
        if section.kind is griffe.DocstringSectionKind.parameters:
            return {each.name.lstrip("*") for each in section.value if each.description.strip()}
    return None


def described(value):
    """A short docstring of a function names its parameters in the text."""
    if not inspect.isclass(value):
        return listed(value) or set(re.findall(r"\w+", " ".join(in_backticks(value))))
    names = set(listed(value) or ())
    for base in value.__mro__[1:]:
        if base.__name__ in in_backticks(value):
            names |= described(base)
    if value is tlx_optim.Optimizer:
        names |= {"maximize"} & in_backticks(value)  # It is the rules', and all ours have it.
    return names


def in_backticks(value):
    return set(re.findall(r"`([^`\n]+)`", text_of(value)))


def test_the_pages_have_the_docstrings_of_today():
    stale = [path.name for path, text in reference.pages().items() if path.read_text() != text]
    assert not stale, "run: python docs/scripts/reference.py"


def test_every_public_name_is_in_the_reference():
    rendered = list(map(pkgutil.resolve_name, RENDERED))
    tables = "\n".join(line for page in PAGES for line in page.splitlines() if line[:1] == "|")
    for path, value in exported(*OWN, *ADAPTERS).items():
        if path != "tlx_optim.lr":
            assert re.search(rf"[`.]{path.rpartition('.')[2]}`", tables), f"no table names {path}"
        assert not is_ours(value) or rendered.count(value) == 1, f"{path} must stand once"


@pytest.mark.parametrize("value", documented(), ids=label)
def test_the_docstring_describes_the_parameters(value):
    assert text_of(value)
    assert parameters(value) - described(value) == set()
    assert (listed(value) or set()) - parameters(value) == set()


@pytest.mark.parametrize(
    "cls",
    [
        value
        for value in exported("tlx_optim").values()
        if inspect.isclass(value) and tlx_optim.Optimizer in value.__mro__[1:]
    ],
    ids=label,
)
def test_an_optimizer_has_its_formula_and_its_paper(cls):
    text = text_of(cls)
    assert re.search(r"^```text\n[^`]*=[^`]*^```", text, re.M)
    references = " ".join(text.partition("\nReferences:\n")[2].split())
    assert re.search(r'\w\.? \(\d{4}\), ".+?".*? <https://\S+>', references)


def test_the_page_of_tlx_optim_torch_describes_what_is_not_torchs_or_ours():
    import torch

    (page,) = (page for page in PAGES if "## tlx_optim.torch." in page)
    on_the_page = set(re.findall(r"`(\w+)`", page))
    namesakes = {name.lower(): value for name, value in vars(tlx_optim).items()}
    for cls in filter(is_ours, exported("tlx_optim.torch").values()):
        known = on_the_page | parameters(namesakes[cls.__name__.lower()])
        if theirs := getattr(torch.optim, cls.__name__, None):
            known |= parameters(theirs)
        assert cls.__doc__
        assert parameters(cls) - known == set(), cls
