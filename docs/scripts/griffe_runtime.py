"""A griffe extension for the reference: real signatures, and links between public classes.

Optimizers and schedules get their constructors at run time, where reading the source finds none.
"""

import importlib
import inspect
import re
from dataclasses import is_dataclass

import griffe

MODULES = ("tlx_optim", "tlx_optim.lr", "tlx_optim.torch")


class Runtime(griffe.Extension):
    def on_package(self, *, pkg, **_):
        if pkg.name != "tlx_optim":
            return
        paths, objects = {}, {}
        for module in map(importlib.import_module, MODULES):
            for name in module.__all__:
                value, path = getattr(module, name), f"{module.__name__}.{name}"
                if not getattr(value, "__module__", "").startswith("tlx_optim."):
                    continue
                found = objects[path] = pkg.modules_collection[path].final_target
                if inspect.isclass(value):
                    paths.setdefault(name, path)
                    if is_built_at_run_time(value):
                        found.set_member("__init__", constructor(value))
        for found in objects.values():
            for each in (found, *found.members.values()):
                if each.docstring:
                    link(each.docstring, {k: v for k, v in paths.items() if k != found.name})


def is_built_at_run_time(cls):
    return hasattr(cls.__init__, "__signature__") or is_dataclass(cls) or issubclass(cls, tuple)


def constructor(cls):
    parameters = [griffe.Parameter("self", kind=griffe.ParameterKind.positional_or_keyword)]
    for each in inspect.signature(cls).parameters.values():
        kind = griffe.ParameterKind(each.kind.description.replace("-or-", " or "))
        default = None if each.default is each.empty else repr(each.default)
        default = "{}" if each.kind is each.VAR_KEYWORD else default
        parameters.append(
            griffe.Parameter(each.name, kind=kind, default=default, annotation=type_of(each))
        )
    return griffe.Function("__init__", parameters=griffe.Parameters(*parameters))


def type_of(parameter):
    if parameter.annotation is parameter.empty:
        return "Any" if parameter.kind is parameter.VAR_KEYWORD else None
    text = getattr(parameter.annotation, "__forward_arg__", parameter.annotation)
    text = text if isinstance(text, str) else inspect.formatannotation(text)
    return re.sub(r"(\w+\.)+(?=\w)", "", text)


def link(docstring, paths):
    """Docstrings name classes in plain backticks, which read well in help()."""
    docstring.value = re.sub(
        r"`(\w+)`", lambda x: f"[{x[0]}][{paths[x[1]]}]" if x[1] in paths else x[0], docstring.value
    )
