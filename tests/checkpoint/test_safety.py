"""Nothing is lost: a failed save keeps the old file, and a failed load changes nothing."""

import copy
import json
import pickle
import random
import signal
import stat
import subprocess
import sys
from functools import reduce
from operator import getitem

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import tlx_optim
from tests.helpers.checkpoint_kit import document_of, rewrite
from tests.helpers.support import freeze, values
from tlx_optim.checkpoint import atomic, file, metadata
from tlx_optim.cli import main


def make_run(steps, cls=tlx_optim.Adam, **arrays):
    weights = {"w": np.full((2, 3), steps, "float32"), "b": np.zeros(3, "float32")} | arrays
    weights = {name: array for name, array in weights.items() if array is not None}
    opt = cls(tlx_optim.lr.LinearWarmup(tlx_optim.lr.StepDecay(0.1, 2), 2, 0.01, 0.1))
    for _ in range(steps):
        opt.apply_gradients((np.ones_like(weight), weight) for weight in weights.values())
        opt.lr.step()
    return opt, weights


def snapshot(opt, weights):
    return opt.state_dict(), opt.current_lr, {name: w.copy() for name, w in weights.items()}


def assert_refused(path, message, run=None):
    opt, weights = run or make_run(1)
    before = snapshot(opt, weights)
    with pytest.raises(ValueError, match=message):
        tlx_optim.load(path, opt, weights)
    np.testing.assert_equal(snapshot(opt, weights), before)


def header_end(data):
    return 8 + int.from_bytes(data[:8], "little")


def array_ranges(data):
    """The positions of each array's bytes in a file."""
    start = header_end(data)
    header = json.loads(data[8:start])
    del header["__metadata__"]
    return {key: range(start, len(data))[slice(*x["data_offsets"])] for key, x in header.items()}


def flipped(data, position, bit):
    return data[:position] + bytes([data[position] ^ 1 << bit]) + data[position + 1 :]


@pytest.fixture
def path(tmp_path):
    tlx_optim.save(tmp_path / "run.safetensors", *make_run(3))
    return tmp_path / "run.safetensors"


def test_a_file_cut_anywhere_is_refused(path):
    data, run = path.read_bytes(), make_run(1)
    for size in [*range(12), *range(12, len(data), 37), len(data) - 1]:
        path.write_bytes(data[:size])
        assert_refused(path, "truncated", run)


def test_a_flipped_bit_in_any_array_is_refused(path):
    rng, data, run = random.Random(2), path.read_bytes(), make_run(1)
    assert {key.split("/")[0] for key in array_ranges(data)} == {"model", "slot"}
    for key, positions in array_ranges(data).items():
        for position in positions:
            path.write_bytes(flipped(data, position, rng.randrange(8)))
            assert_refused(path, f"damaged: the array '{key}' does not have its checksum", run)


@pytest.mark.parametrize("sample", [200, pytest.param(None, marks=pytest.mark.exhaustive)])
def test_a_flipped_bit_in_the_header_is_refused(path, sample):
    data, run = path.read_bytes(), make_run(1)
    bits = range(8 * header_end(data))
    if sample:  # With all of the header's length and its first brace, which tell the format.
        bits = [*bits[:72], *random.Random(3).sample(bits, sample)]
    for bit in bits:
        path.write_bytes(flipped(data, *divmod(bit, 8)))
        assert_refused(path, path.name, run)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b'iterations\\":3', b'iterations\\":2', "its metadata does not have its checksum"),
        (b'{\\"format_version\\":3', b'{\\"format_version\\":1', "does not have its checksum"),
        (b'"tlx_optim_crc32"', b'"tlx_optim_crc33"', "does not have its checksum"),
        (b'"tlx_optim"', b'"tlx_optil"', "its metadata is missing"),
    ],
)
def test_damage_does_not_pass_for_another_run_or_an_older_or_foreign_file(path, old, new, message):
    path.write_bytes(path.read_bytes().replace(old, new, 1))
    assert_refused(path, f"it is damaged: .*{message}")


def test_a_file_that_safetensors_writes_with_our_checksums_loads(path):
    rewrite(path, document_of(path))
    run = make_run(1)
    tlx_optim.load(path, *run)
    np.testing.assert_equal(run[1], make_run(3)[1])


def test_foreign_files_are_refused(path):
    save_file({"w": np.zeros(3)}, path)
    assert_refused(path, "tlx_optim.save did not write it, so it holds no optimizer")
    for data, message in [
        (pickle.dumps(make_run(0)[1]), "tlx_optim.save did not write it"),
        (b"PK\x03\x04" + bytes(60), "truncated or damaged"),
        (b"plain text, not more", "not a safetensors file, nor one of PyTorch"),
    ]:
        path.write_bytes(data)
        assert_refused(path, message)
    assert_refused(path.parent, "not a safetensors file")  # It is the only file in its folder.
    with pytest.raises(FileNotFoundError):
        tlx_optim.load(path.parent / "nothing", *make_run(0))


def test_a_newer_file_is_refused_whatever_else_it_holds(path):
    rewrite(path, {"format_version": 4, "tensors": "in a new way"})
    assert_refused(path, "format version 4, and this tlx_optim reads up to 3")


def test_oversized_metadata_is_refused(path):
    rewrite(path, json.dumps(document_of(path)) + " " * file.MAX_HEADER_BYTES)
    assert_refused(path, "over the limit of 33554432")


@pytest.mark.parametrize("depth", [metadata.MAX_NESTING, 1_000_000])
def test_deeply_nested_metadata_is_refused(path, depth):
    rewrite(path, '{"quote": "\\\\\\"]]\\\\", "x": ' + "[" * depth + "]" * depth + "}")
    assert_refused(path, "nested more than 64 levels")


def test_brackets_in_a_name_are_not_nesting(path):
    name = '\\"' + "[" * 100
    target = {name: np.zeros(1)}
    tlx_optim.save(path, None, {name: np.ones(1)})
    tlx_optim.load(path, None, target)
    assert target[name] == 1


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"cls": tlx_optim.Adamax}, "Adam.*Adamax|Adamax.*Adam"),
        ({"extra": np.zeros(2, "float32")}, "the file has no value for 'extra'"),
        ({"b": None}, "the model has no place for 'b'"),
        ({"b": np.zeros(4, "float32")}, r"'b' has the shape \(3,\) in the file, but .* \(4,\)"),
    ],
)
def test_another_run_is_refused(path, changes, message):
    assert_refused(path, message, make_run(1, **changes))


def test_a_model_that_cannot_take_the_values_is_refused(path):
    assert_refused(path, "'float32' in the file, but .* 'int32'", make_run(0, b=np.zeros(3, "i4")))
    frozen = np.broadcast_to(np.float32(0), 3)
    assert_refused(path, "cannot load into 'b': it is read-only", make_run(0, b=frozen))
    tlx_optim.save(path, *make_run(3, b=np.full(3, 1e6, "float32")))
    assert_refused(path, "'b' holds values that do not fit", make_run(1, b=np.zeros(3, "f2")))


def test_a_file_without_an_optimizer_is_refused_for_one(path):
    tlx_optim.save(path, None, make_run(3)[1])
    assert_refused(path, "holds no optimizer")


@pytest.mark.parametrize(
    ("key", "array", "message"),
    [
        ("model/b", None, "'model/b' is missing"),
        ("model/c", np.zeros(3, "float32"), "'model/c' is not in its metadata"),
        ("model/b", np.zeros(4, "float32"), "does not have its stated shape"),
        ("model/b", np.zeros(3, "int32"), "is I32, not F32"),
    ],
)
def test_arrays_that_contradict_the_metadata_are_refused(path, key, array, message):
    arrays = load_file(path) | {key: array}
    rewrite(path, document_of(path), {k: v for k, v in arrays.items() if v is not None})
    assert_refused(path, message)


ODD_VALUES = [
    *(None, True, 0, 1, -1, 2, 2**63, 10**400, 0.5, -1e308, float("nan"), float("inf")),
    *("", "w", "dense", "model", "int8", "\x1b[2J", "\ud800", "a/b"),
    *([], [[]], [0], [1, 0], [3, 2], [2**40, 2**40], [None], ["m", "m"], {}, {"type": "w"}),
]


def places(node, trail=()):
    if isinstance(node, dict | list):
        for key in node if isinstance(node, dict) else range(len(node)):
            yield (*trail, key)
            yield from places(node[key], (*trail, key))


def corrupt(document, rng, targets=places):
    """Remove one of the values, or put an odd one in its place."""
    *trail, key = rng.choice(list(targets(document)))
    parent = reduce(getitem, trail, document)
    if rng.random() < 0.15:
        del parent[key]
    else:
        parent[key] = json.loads(json.dumps(rng.choice(ODD_VALUES)))


def misplace(document, rng, targets):
    """Put one value in the place of another of its type, which passes more of the checks."""
    found = {trail: reduce(getitem, trail, document) for trail in targets(document)}
    trail = rng.choice(list(found))
    alike = [value for value in found.values() if type(value) is type(found[trail])]
    reduce(getitem, trail[:-1], document)[trail[-1]] = copy.deepcopy(rng.choice(alike))


def assert_loads_or_changes_nothing(path, capsys):
    """Returns whether the file loaded."""
    opt, weights = make_run(1)
    before = snapshot(opt, weights)
    try:
        printed = str(tlx_optim.load(path, opt, weights))
    except ValueError as error:
        np.testing.assert_equal(snapshot(opt, weights), before)
        assert "\x1b" not in str(error)
        return False
    assert main(["inspect", str(path)]) in (0, 1)
    assert main(["diff", str(path), str(path)]) == 0
    assert "\x1b" not in printed + capsys.readouterr().out
    return True


def test_fuzzed_metadata_loads_or_is_refused_cleanly(path, capsys):
    rng, text, arrays = random.Random(0), json.dumps(document_of(path)), load_file(path)
    outcomes = []
    for _ in range(800):
        document = json.loads(text)
        for _ in range(rng.choice([1, 1, 2])):
            corrupt(document, rng)
        rewrite(path, document, arrays)
        outcomes.append(assert_loads_or_changes_nothing(path, capsys))
    assert 0 < sum(outcomes) < len(outcomes) / 2


def test_fuzzed_bytes_load_or_are_refused_cleanly(path, capsys):
    rng, data = random.Random(1), path.read_bytes()
    outcomes = []
    for _ in range(500):
        damaged = bytearray(data)
        for _ in range(rng.randint(1, 3)):
            position = rng.randrange(header_end(data))
            damaged[position] = rng.choice([rng.randrange(256), *b'019"\\[{,\x1b'])
        path.write_bytes(damaged)
        outcomes.append(assert_loads_or_changes_nothing(path, capsys))
    assert sum(outcomes) < len(outcomes) / 2


class Described:
    """A run whose file has every field and kind of array that version 2 added."""

    def __init__(self, name, seed=0):
        self.backend = tlx_optim.get_backend(name)
        nn = __import__(name).nn
        if name == "torch":
            rnn, base = nn.GRU(2, 2, batch_first=True), nn.Module
        else:
            rnn, base = nn.GRU(2, 2), nn.Layer
        self.model = model = base()
        model.words, model.rnn, model.norm = nn.Embedding(3, 2), rnn, nn.LayerNorm(2)
        self.tokens = self.backend.from_numpy(np.array([[0, 2, 1], [1, 1, 0]]))
        for stream, weight in enumerate(model.parameters()):
            rng = np.random.default_rng([seed if stream else 0, stream])  # Frozen ones agree.
            self.backend.write(weight, rng.normal(size=tuple(weight.shape)).astype("float32"))
        freeze(self.backend, model.words.weight)
        self.opt = tlx_optim.Adam(params=model, kernel="ops")
        self.opt.step(self.probe)

    def probe(self):
        model = self.model
        return (model.norm(model.rnn(model.words(self.tokens))[0]) ** 3).sum()

    def state(self):
        return self.opt.state_dict(), values(self.backend, self.model.parameters())


@pytest.fixture
def described(tmp_path):
    run, path = Described("torch"), tmp_path / "described.safetensors"
    tlx_optim.save(path, run.opt, run.model, probe=run.probe, trainable_only=True)
    return path


@pytest.mark.parametrize("with_probe", [False, True])
def test_a_flipped_bit_in_a_model_or_its_record_is_refused(described, with_probe):
    rng, data, run = random.Random(4), described.read_bytes(), Described("torch", seed=1)
    before, ranges = run.state(), array_ranges(data)
    assert {key.split("/")[0] for key in ranges} == {"model", "slot", "activation", "gradient"}
    for key, positions in ranges.items():
        described.write_bytes(flipped(data, rng.choice(positions), rng.randrange(8)))
        with pytest.raises(ValueError, match=f"the array '{key}' does not have its checksum"):
            tlx_optim.load(described, run.opt, run.model, probe=run.probe if with_probe else None)
    np.testing.assert_equal(run.state(), before)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("rounds", [10, pytest.param(150, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("field", ["parts", "settings", "probe", "left_out", "keys", "made"])
def test_fuzzed_descriptions_load_or_are_refused_cleanly(described, field, rounds, capsys):
    start, arrays = document_of(described), load_file(described)
    for place, entry in enumerate(reversed(start["tensors"])):
        # Only tied weights and Keras's layers would have these.
        entry.update(made=place, keys=[entry["name"], f"tied.{place}"])
    rng, runs = random.Random(field), [Described("torch", seed=1), Described("paddle", seed=1)]
    rewrite(described, start, arrays)
    for run in runs:
        assert tlx_optim.load(described, run.opt, run.model, probe=run.probe).iterations == 1

    def in_the_field(document):
        return (trail for trail in places(document) if field in trail)

    path = str(described)
    for index in range(rounds):
        document, run = copy.deepcopy(start), runs[index % 2]
        rng.choice([corrupt, misplace])(document, rng, in_the_field)
        rewrite(described, document, arrays)
        for probe in (None, run.probe):
            run.opt.step(run.probe)  # So that it has something to lose.
            before = run.state()
            try:
                print(tlx_optim.load(path, run.opt, run.model, probe=probe))
            except ValueError as error:
                print(error)
                np.testing.assert_equal(run.state(), before)
        for command in (["inspect", path], ["diff", path, path], ["convert", path, f"{path}.pt"]):
            assert main(command) in (0, 1, 2)
        assert "\x1b" not in "".join(capsys.readouterr())


# A limit on file size stands in for a full disk. By default the kernel also kills the writer.
INTERRUPTED_SAVE = """
import resource, signal, sys
import numpy as np
import safetensors.numpy, tlx_optim
signal.signal(signal.SIGXFSZ, getattr(signal, sys.argv[2]))
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, 1_000_000))
tlx_optim.save(sys.argv[1], None, {model})
"""


def interrupted_save(path, handler, model="[np.ones(1_000_000)]"):
    command = [sys.executable, "-c", INTERRUPTED_SAVE.format(model=model), str(path), handler]
    return subprocess.run(command, capture_output=True, text=True)


def test_a_full_disk_leaves_the_old_file_and_no_litter(path):
    old = path.read_bytes()
    assert "OSError: cannot save to" in interrupted_save(path, "SIG_IGN").stderr
    assert path.read_bytes() == old
    assert list(path.parent.iterdir()) == [path]


def test_a_kill_while_writing_leaves_the_old_file(path):
    old = path.read_bytes()
    assert interrupted_save(path, "SIG_DFL").returncode == -signal.SIGXFSZ
    assert path.read_bytes() == old


def test_a_save_that_could_not_be_loaded_is_refused(path):
    old = path.read_bytes()
    with pytest.raises(ValueError, match="over the limit"):
        tlx_optim.save(path, None, {"w" * (file.MAX_HEADER_BYTES // 2): np.zeros(1)})
    assert path.read_bytes() == old


def test_a_model_past_the_headers_limit_is_refused_before_an_array_is_written(path):
    old = path.read_bytes()
    # Writing the header or any one array would pass the limit on size, and kill the process.
    model = "{f'{i:200000}': np.zeros(200_000) for i in range(100)}"
    result = interrupted_save(path, "SIG_DFL", model)
    assert "ValueError: cannot save to" in result.stderr
    assert "for 100 tensors, over the limit of 33554432 (32 MiB)" in result.stderr
    assert path.read_bytes() == old
    assert list(path.parent.iterdir()) == [path]


def test_saving_keeps_links_and_permissions(path):
    ordinary, link = path.with_name("ordinary"), path.with_name("latest")
    ordinary.touch()
    assert path.stat().st_mode == ordinary.stat().st_mode
    path.chmod(0o640)
    link.symlink_to(path)
    tlx_optim.save(link, *make_run(5))
    assert link.is_symlink()
    assert stat.S_IMODE(path.stat().st_mode) == 0o640
    assert tlx_optim.load(path, *make_run(0)).iterations == 5


@pytest.mark.parametrize("platform", ["linux", "win32"])
def test_a_drafts_folder_is_private_except_where_the_file_would_stay_so(
    tmp_path, monkeypatch, platform
):
    # On Windows, only the mode 0o700 stops a folder from inheriting its parent's access list.
    (ordinary := tmp_path / "ordinary").mkdir()
    expected = stat.S_IMODE(ordinary.stat().st_mode) if platform == "win32" else 0o700
    monkeypatch.setattr(sys, "platform", platform)
    with atomic.replacing(tmp_path / "file") as draft:
        draft.touch()
        assert stat.S_IMODE(draft.parent.stat().st_mode) == expected
    assert not draft.parent.exists()


def test_bad_arguments_to_save_are_refused(path):
    old, (opt, weights) = path.read_bytes(), make_run(1)
    for arguments, error, message in [
        ((path, weights, opt), TypeError, r"the arguments are \(path, optimizer, model\)"),
        ((path, opt, iter(weights.values())), TypeError, "model must be"),
        ((path, opt, weights["w"]), TypeError, "model must be"),
        ((path, opt, {}), ValueError, "the dict has no weights"),
        ((path, opt, {0: weights["w"]}), TypeError, "str keys"),
        ((path, opt, weights | {"c": 1.0}), TypeError, "'c' must be a numpy tensor, got float"),
        ((path, opt, weights | {"c": np.array(["a"])}), TypeError, "a checkpoint cannot hold"),
        ((path, opt, {"w": weights["w"]}), ValueError, r"of shape \(3,\), is not in the dict"),
        ((path.parent, opt, weights), ValueError, "not a regular file"),
        ((path.parent / "no" / "f", opt, weights), FileNotFoundError, "folder does not exist"),
    ]:
        with pytest.raises(error, match=message):
            tlx_optim.save(*arguments)
    assert path.read_bytes() == old
