"""The examples in the docstrings of public names give the output that they show.

They run in one new process, since some register a class or a backend for good. Each has an empty
current folder and no names but those that it imports.
"""

import doctest
import importlib
import inspect
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

MODULES = ["", ".lr", ".torch", ".keras", ".backends", ".testing", ".cli"]


def is_ours(value):
    return (getattr(value, "__module__", None) or "").startswith("tlx_optim.")


def public_names():
    """Each public class and function, under the first name that it has."""
    found = {}
    for module in (importlib.import_module(f"tlx_optim{each}") for each in MODULES):
        for name in module.__all__:
            value = getattr(module, name)
            if is_ours(value) and value not in found.values():
                found[f"{module.__name__}.{name}"] = value
    return found


def public_members(kind):
    """The methods and properties that a class has from this package."""
    for base in filter(is_ours, kind.__mro__):
        for name, member in vars(base).items():
            if not name.startswith("_") and (callable(member) or hasattr(member, "__get__")):
                yield f"{base.__module__}.{base.__name__}.{name}", getattr(base, name)


def examples():
    """Each docstring that has an example, by the name of what it describes."""
    values = public_names()
    for kind in filter(inspect.isclass, list(values.values())):
        values.update(public_members(kind))
    return {name: x.__doc__ for name, x in values.items() if ">>> " in (x.__doc__ or "")}


def failure_of(name, text):
    report = []
    example = doctest.DocTestParser().get_doctest(text, {"__name__": "__main__"}, name, None, 0)
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    doctest.DocTestRunner(verbose=False, optionflags=flags).run(example, out=report.append)
    return "".join(report)


@pytest.fixture(scope="module")
def failures(request, tmp_path_factory):
    """What went wrong in each selected example; "" if nothing did."""
    selected = [x for x in request.session.items if x.path == request.path]
    names = [x.callspec.params["name"] for x in selected if "failures" in x.fixturenames]
    folder = tmp_path_factory.mktemp("examples")
    command = [sys.executable, "-m", __name__, folder, *names]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True)
    return json.loads((folder / "failures.json").read_text())


@pytest.mark.parametrize("name", examples())
def test_the_example_gives_what_it_shows(failures, name):
    assert not failures[name], failures[name]


def test_every_public_class_and_function_has_an_example():
    assert public_names().keys() - examples().keys() == set()


if __name__ == "__main__":
    folder, texts, found = Path(sys.argv[1]), examples(), {}
    for name in sys.argv[2:]:
        (folder / name).mkdir()
        os.chdir(folder / name)
        found[name] = failure_of(name, texts[name])
    (folder / "failures.json").write_text(json.dumps(found))
