"""The layers of docs/architecture.md, and the public surface of docs/index.md."""

import ast
import importlib
import re
from fnmatch import fnmatchcase
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import tlx_optim
from tests.helpers.support import FRAMEWORK_MODULES

PACKAGE = Path(tlx_optim.__file__).parent
SOURCES = {path.relative_to(PACKAGE).as_posix(): path for path in sorted(PACKAGE.rglob("*.py"))}
PAGE = (Path(__file__).parents[2] / "docs/architecture.md").read_text()
#: The patterns in the first column of the page's table of layers, from the top down.
LAYERS = [
    re.findall(r"`(.+?)`", cell)
    for cell in re.findall(r"^\| (`.+?) \|", PAGE.split("## Layers")[1].split("\n## ")[0], re.M)
]

# A name here can never be taken away once it is released.
PUBLIC = {
    "tlx_optim": """
        SGD Momentum Adagrad Adadelta RMSprop Adam AdamW Adamax Nadam Ftrl Adan AdanBelief Lamb LARS
        Optimizer Rule create list_optimizers groups from_config from_native to_native lr
        GradClip ClipGradByValue ClipGradByNorm ClipByGlobalNorm LossScale NonFiniteGradientError
        save load Layout LoadReport Backend available_backends get_backend register_backend
        export compare Comparison PortError register_layer
        Muon Adafactor Lion RAdam ScheduleFreeAdamW MatrixRule Slot
    """,
    "tlx_optim.lr": """
        LRScheduler Constant Linear StepDecay MultiStepDecay PiecewiseDecay ExponentialDecay
        NaturalExpDecay InverseTimeDecay PolynomialDecay LambdaDecay CosineAnnealingDecay
        CosineAnnealingWarmRestarts OneCycle LinearWarmup NoamDecay MultiStepLRWarmup
        CosineAnnealingLRWarmup SchedulerWrapper ReduceOnPlateau Composed Sequential Repeat
        WarmupStableDecay from_config plot
    """,
    "tlx_optim.torch": """
        SGD Momentum Adagrad Adadelta RMSprop Adam AdamW Adamax NAdam Ftrl Adan AdanBelief Lamb LARS
        Muon Adafactor Lion RAdam ScheduleFreeAdamW Optimizer lr_scheduler swa_utils
    """,
    "tlx_optim.keras": "KerasOptimizer",
    "tlx_optim.backends": "Backend math_of available_backends get_backend register_backend",
    "tlx_optim.testing": "backend_checks check_backend check_optimizer",
    "tlx_optim.cli": "main",
}
MEMBERS = {
    tlx_optim.Optimizer: """
        record gradient value_and_gradient apply_gradients backward step zero_grad clip_grad_norm
        find_grad param_groups add_param_group lr current_lr grad_clip iterations skipped_steps
        grad_norm current_loss_scale explain get_config state_dict load_state_dict averaged stats
    """,
    tlx_optim.Rule: """
        convention conventions slots scalars slots_of_weights exact_slots tallies averaged_weight
    """,
    tlx_optim.MatrixRule: """
        convention conventions slots scalars tallies averaged_weight shape split rule_for_others
        exact_slots
        slots_of_weights
    """,
    tlx_optim.lr.LRScheduler: "last_lr get_lr step at get_config state_dict load_state_dict",
}


def depth(source):
    for index, patterns in enumerate(LAYERS):
        if any(fnmatchcase(source, each + "*" * each.endswith("/")) for each in patterns):
            return index
    raise AssertionError(f"{source} is in no layer of docs/architecture.md")


def imports(node):
    """The dotted names that a module imports: at its top, in a function or to name a type."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        assert not node.level, "imports are absolute"
        yield from (f"{node.module}.{alias.name}" for alias in node.names)
    else:
        for child in ast.iter_child_nodes(node):
            yield from imports(child)


def source_of(parts):
    found = {"/".join(parts) + ".py", "/".join([*parts, "__init__.py"])} & SOURCES.keys()
    return found.pop() if found else source_of(parts[:-1])


@pytest.fixture(scope="module")
def edges():
    return [
        (source, name.split("."))
        for source, path in SOURCES.items()
        for name in imports(ast.parse(path.read_text()))
    ]


def test_imports_run_downwards(edges):
    own = [(source, source_of(parts[1:])) for source, parts in edges if parts[0] == "tlx_optim"]
    assert own
    assert [(source, target) for source, target in own if depth(target) < depth(source)] == []


def test_no_module_imports_itself_by_way_of_others(edges):
    needs = {source: set() for source in SOURCES}
    for source, parts in edges:
        if parts[0] == "tlx_optim":
            needs[source].add(source_of(parts[1:]))
    assert len(list(TopologicalSorter(needs).static_order())) == len(SOURCES)


def test_only_backends_import_a_framework(edges):
    importers = {source.split("/")[0] for source, parts in edges if parts[0] in FRAMEWORK_MODULES}
    assert importers == {"backends"}


def test_the_public_names():
    listing = [source for source, path in SOURCES.items() if "__all__ =" in path.read_text()]
    assert sorted(listing) == sorted(source_of(name.split(".")[1:]) for name in PUBLIC)
    for name, names in PUBLIC.items():
        module = importlib.import_module(name)
        assert sorted(module.__all__) == sorted(names.split())
        assert set(module.__all__) <= vars(module).keys()


@pytest.mark.parametrize("kind", MEMBERS)
def test_the_public_members(kind):
    assert {name for name in dir(kind) if not name.startswith("_")} == set(MEMBERS[kind].split())
