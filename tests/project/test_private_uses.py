"""Only a backend's private.py touches what its framework does not make public."""

import ast
import re
from pathlib import Path

import pytest

import tlx_optim
from tests.helpers.support import FRAMEWORK_MODULES, PROTECTED

PACKAGE, TESTS = Path(tlx_optim.__file__).parent, Path(__file__).parents[1]
TREES = {path: ast.parse(path.read_text()) for path in sorted(PACKAGE.rglob("*.py"))}
PRIVATE_FILES = [path for path in TREES if path.name == "private.py"]

UNDERSCORED = re.compile(r"_(?!_\w+__$)[a-zA-Z_]\w*$")
#: Modules that are internal although their names have no underscore.
INTERNAL = re.compile(
    r"(keras\.src|tensorflow\.(python|compiler)|paddle\.(base|framework|pir\.core|jit\.dy2static)"
    r"|flax\.nnx\.(graphlib|tracers)|mindspore\.graph|tensorlayerx\.nn\.core)\b"
)
#: Those of named tuples, and of `sys`.
OF_PYTHON = {"_asdict", "_fields", "_make", "_replace", "_getframe"}


def own_members():
    """The names that the package's classes define, in their bodies or on `self`."""
    names = set()
    for tree in TREES.values():
        for kind in (node for node in ast.walk(tree) if isinstance(node, ast.ClassDef)):
            for node in ast.walk(kind):
                if isinstance(node, ast.FunctionDef):
                    names.add(node.name)
                elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                    names.add(node.id)
                elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                    names.update([node.attr] if ast.unparse(node.value) in ("self", "cls") else [])
    return names


def private_uses(tree, allowed):
    """The code that names a private attribute or module, also by way of a string."""
    protected = {name for names in PROTECTED.values() for name in names}

    def is_private(path):
        is_underscored = any(map(UNDERSCORED.match, path.split(".")))
        return (
            path.partition(".")[0] in FRAMEWORK_MODULES and is_underscored or INTERNAL.match(path)
        )

    for node in ast.walk(tree):
        attributes, paths = [], []
        if isinstance(node, ast.Attribute):
            is_of_subclass = node.attr in protected and ast.unparse(node.value) in (
                "self",
                "super()",
            )
            attributes = [] if is_of_subclass else [node.attr]
            paths = [ast.unparse(node).partition("(")[0]]
        elif isinstance(node, ast.Import):
            paths = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            paths = [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Call) and LOOKS_UP.search(ast.unparse(node.func)):
            attributes = paths = [text for each in node.args for text in strings(each)]
        elif isinstance(node, ast.Subscript):
            attributes = paths = strings(node.slice)
        foreign = [x for x in attributes if UNDERSCORED.match(x) and x not in allowed - protected]
        if foreign or any(map(is_private, paths)):
            yield f"line {node.lineno}: {ast.unparse(node)}"


#: The functions that take the name of an attribute or a module.
LOOKS_UP = re.compile(r"(attr|attrgetter|attributes|import_module|modules\.get|vars\(.*\)\.get)$")


def strings(node):
    """The text of a string. An f-string has an x for each of its fields."""
    parts = node.values if isinstance(node, ast.JoinedStr) else [node]
    if not isinstance(node, ast.JoinedStr) and not isinstance(getattr(node, "value", 0), str):
        return []
    return ["".join(x.value if isinstance(x, ast.Constant) else "x" for x in parts)]


def test_no_other_file_uses_a_private_part():
    allowed = own_members() | OF_PYTHON
    found = {
        str(path.relative_to(PACKAGE)): list(private_uses(tree, allowed))
        for path, tree in TREES.items()
        if path not in PRIVATE_FILES and path.parts[len(PACKAGE.parts)] in ("backends", "adapters")
    }
    assert {path: uses for path, uses in found.items() if uses} == {}


@pytest.mark.parametrize(
    "code",
    [
        "tensor._version",
        "optimizer._learning_rate",
        "getattr(tensor, '_fsdp_flattened', False)",
        "getattr(layer, f'_{name}')",
        "vars(layer).get('_modules')",
        "import torch._dynamo",
        "from keras.src import backend",
        "from paddle import _C_ops",
        "paddle.base.core.globals()",
        "sys.modules.get('jax._src.core')",
    ],
)
def test_such_a_use_would_be_found(code):
    assert list(private_uses(ast.parse(code), own_members()))


@pytest.mark.parametrize("path", PRIVATE_FILES, ids=lambda path: path.parent.name)
def test_each_name_in_private_py_has_a_test(path):
    names = set()
    for node in TREES[path].body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(node, ast.Assign):
            names.update(x.id for x in ast.walk(node.targets[0]) if isinstance(x, ast.Name))
    tests = (TESTS / "backends/test_private.py").read_text()
    tested = re.findall(rf"in_{path.parent.name}\.(\w+)", tests)
    type_aliases = {"Function", "Place"}
    assert {x for x in names if not x.startswith("_")} - type_aliases - set(tested) == set()
