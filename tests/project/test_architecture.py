"""The folders of docs/architecture.md, and the public surface of docs/index.md."""

import ast
import importlib
import re
import subprocess
import sys
from collections import defaultdict
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import tlx_optim
from tests.helpers.support import FRAMEWORK_MODULES
from tlx_optim.testing.conformance import built_in_optimizers

ROOT, PACKAGE = Path(__file__).parents[2], Path(tlx_optim.__file__).parent
SOURCES = {path.relative_to(PACKAGE).as_posix(): path for path in sorted(PACKAGE.rglob("*.py"))}
TABLE = (ROOT / "docs/architecture.md").read_text().split("## Folders")[1].split("\n## ")[0]
#: The row of each folder or top-level file in the page's table, from the top down.
ROWS = {
    name.removesuffix("/"): row
    for row, cell in enumerate(re.findall(r"^\| (`.+?) \|", TABLE, re.M))
    for name in re.findall(r"`(.+?)`", cell)
}
OPTIMIZER_HALF = {"optimizer.py", "param_groups.py", "rules", "config", "step", "state", "kernels"}
PORTING_HALF = {"port", "checkpoint"}
OPTIMIZERS = " ".join(built_in_optimizers())

# A name here can never be taken away once it is released.
PUBLIC = {
    "tlx_optim": f"""
        {OPTIMIZERS}
        Optimizer Rule create list_optimizers groups from_config from_native to_native lr
        GradClip ClipGradByValue ClipGradByNorm ClipByGlobalNorm LossScale NonFiniteGradientError
        save load Layout LoadReport Backend available_backends get_backend register_backend
        export compare verify Comparison PortError register_layer MatrixRule Slot WeightMapping
    """,
    "tlx_optim.lr": """
        LRScheduler Constant Linear StepDecay MultiStepDecay PiecewiseDecay ExponentialDecay
        NaturalExpDecay InverseTimeDecay PolynomialDecay LambdaDecay CosineAnnealingDecay
        CosineAnnealingWarmRestarts OneCycle LinearWarmup NoamDecay MultiStepLRWarmup
        CosineAnnealingLRWarmup SchedulerWrapper ReduceOnPlateau Composed Sequential Repeat
        WarmupStableDecay from_config plot
    """,
    "tlx_optim.torch": f"{OPTIMIZERS.replace('Nadam', 'NAdam')} Optimizer lr_scheduler swa_utils",
    "tlx_optim.keras": "KerasOptimizer",
    "tlx_optim.backends": "Backend math_of available_backends get_backend register_backend",
    "tlx_optim.testing": "backend_checks check_backend check_optimizer",
    "tlx_optim.cli": "main",
}
RELEASED_OPTIMIZERS = """
    SGD Momentum Adagrad Adadelta RMSprop Adam AdamW Adamax Nadam Ftrl Adan AdanBelief Lamb LARS
    Muon Adafactor Lion RAdam ScheduleFreeAdamW
"""
RULE = """
    convention conventions slots scalars slots_of_weights exact_slots tallies averaged_weight
    sums shared_numbers next_shared shared_settings
"""
MEMBERS = {
    tlx_optim.Optimizer: """
        record gradient value_and_gradient apply_gradients backward step zero_grad clip_grad_norm
        find_grad param_groups add_param_group lr current_lr grad_clip iterations skipped_steps
        grad_norm current_loss_scale explain get_config state_dict load_state_dict averaged stats
    """,
    tlx_optim.Rule: RULE,
    tlx_optim.MatrixRule: f"{RULE} shape split rule_for_others",
    tlx_optim.lr.LRScheduler: "last_lr get_lr step at get_config state_dict load_state_dict",
}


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


def folder(source):
    return source.split("/")[0]


@pytest.fixture(scope="module")
def own_edges(edges):
    return [(source, source_of(parts[1:])) for source, parts in edges if parts[0] == "tlx_optim"]


def in_order(edges):
    """Raises a `CycleError` that names the circle, if there is one."""
    needs = defaultdict(set)
    for source, target in edges:
        needs[source] |= {target} - {source}
    return list(TopologicalSorter(needs).static_order())


def test_the_table_has_every_folder():
    assert set(map(folder, SOURCES)) == ROWS.keys()


def test_imports_run_downwards(own_edges):
    assert [(a, b) for a, b in own_edges if ROWS[folder(b)] < ROWS[folder(a)]] == []


def test_no_folder_and_no_module_imports_itself_by_way_of_others(own_edges):
    assert len(in_order((folder(a), folder(b)) for a, b in own_edges)) == len(ROWS)
    # A backend holds its reader of models, which names the backend as a type.
    assert in_order(set(own_edges) - {("interface/models.py", "interface/backend.py")})


def test_the_two_halves_do_not_import_each_other(own_edges):
    def crosses(a, b):
        return folder(a) in OPTIMIZER_HALF and folder(b) in PORTING_HALF

    assert [(a, b) for a, b in own_edges if crosses(a, b) or crosses(b, a)] == []


def test_only_backends_and_adapters_import_a_framework(edges):
    importers = {source for source, parts in edges if parts[0] in FRAMEWORK_MODULES}
    others = {source for source in importers if folder(source) not in ("backends", "adapters")}
    assert others == {"torch.py", "port/formats/through_torch.py", "port/formats/msgpack.py"}


def test_training_loads_nothing_of_porting_and_no_other_framework():
    program = (
        "import sys, numpy, tlx_optim\n"
        "tlx_optim.SGD(kernel='ops').apply_gradients([(numpy.ones(1), numpy.ones(1))])\n"
        "print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    unwanted = {"tlx_optim.io", "tlx_optim.port", "tlx_optim.checkpoint", "safetensors", "h5py"}
    assert "tlx_optim.step" in loaded
    assert (unwanted | set(FRAMEWORK_MODULES)) & set(loaded) == set()


def test_only_the_store_and_a_step_assign_to_the_state():
    """Everything else goes through `store.edit()`."""
    owners = re.compile(r"\b_?(store|record|recipe)$")
    found = [
        (source, ast.unparse(node))
        for source, path in SOURCES.items()
        if folder(source) not in ("state", "step")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        if owners.search(ast.unparse(node.value))
    ]
    assert found == []


def test_no_two_classes_share_a_name():
    places = defaultdict(list)
    for source, path in SOURCES.items():
        for node in ast.parse(path.read_text()).body:
            # The drop-ins have the names of torch's classes, and so of ours.
            if isinstance(node, ast.ClassDef) and source != "torch.py":
                places[node.name].append(source)
    assert {name: sources for name, sources in places.items() if len(sources) > 1} == {}


def test_no_test_file_imports_another():
    found = [
        (path.name, name)
        for path in (ROOT / "tests").rglob("*.py")
        for name in imports(ast.parse(path.read_text()))
        if name.startswith("tests.") and ".test_" in name
    ]
    assert found == []


def test_the_public_names():
    listing = [source for source, path in SOURCES.items() if "__all__ =" in path.read_text()]
    assert sorted(listing) == sorted(source_of(name.split(".")[1:]) for name in PUBLIC)
    for name, names in PUBLIC.items():
        module = importlib.import_module(name)
        assert sorted(module.__all__) == sorted(names.split())
        assert set(module.__all__) <= set(dir(module))
    assert set(RELEASED_OPTIMIZERS.split()) <= built_in_optimizers().keys()


@pytest.mark.parametrize("kind", MEMBERS)
def test_the_public_members(kind):
    assert {name for name in dir(kind) if not name.startswith("_")} == set(MEMBERS[kind].split())
