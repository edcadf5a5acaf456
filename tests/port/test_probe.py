"""With a probe, layers are matched by what they compute. The oracle is the saved model's output."""

import math
import pickle
from collections import OrderedDict

import numpy as np
import pytest
import torch
from torch import nn

import tlx_optim
from tlx_optim import PortError
from tlx_optim.common import progress

pytestmark = pytest.mark.filterwarnings("error::UserWarning:tests.port.test_probe")


class Net(nn.Module):
    """`function(self, x)` over the given layers, with every tensor random."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            setattr(self, name, layer)
        with torch.no_grad():
            for tensor in self.parameters():
                tensor.uniform_(-0.7, 0.7)

    def forward(self, x):
        return self.function(self, x)


def squares(names, size=6):
    return {name: nn.Linear(size, size) for name in names}


def chain(**layers):
    return nn.Sequential(OrderedDict(layers))


def attend(q, k, v):
    return torch.softmax(q @ k.mT / 2, -1) @ v


def values(model):
    return {name: tensor.numpy().copy() for name, tensor in model.state_dict().items()}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def x():
    return torch.randn(2, 5, 6)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


@pytest.fixture
def port(path, x):
    """Returns the report and the passes that the load took."""

    def save_and_load(source, target, batch=x, **options):
        passes = []
        tlx_optim.save(path, None, source, probe=lambda: source(batch))
        probe = lambda: passes.append(None) or target(batch)  # noqa: E731
        report = tlx_optim.load(path, None, target, probe=probe, **options)
        other = torch.randn_like(batch)
        torch.testing.assert_close(target(other), source(other))
        return report, len(passes)

    return save_and_load


def test_lookalikes_that_were_made_in_another_order_are_found(port):
    source = Net(
        lambda m, x: m.down(m.up(x) * m.gate(x).sigmoid()), **squares(["gate", "up", "down"])
    )
    target = Net(lambda m, x: m.a(m.c(x).sigmoid() * m.b(x)), **squares("abc"))
    report, _ = port(source, target)
    assert {(row.saved_name, row.name, row.matched_by) for row in report.tensors[::2]} == {
        ("down.weight", "a.weight", "probe"),
        ("up.weight", "b.weight", "probe"),
        ("gate.weight", "c.weight", "probe"),
    }
    assert report.comparison.agrees and report.comparison.first is None


def test_equal_names_are_only_the_first_guess(port):
    source = Net(lambda m, x: m.c(m.a(x) * m.b(x).sigmoid()), **squares("abc"))
    port(source, Net(lambda m, x: m.a(m.b(x) * m.c(x).sigmoid()), **squares("abc")))


def test_names_still_override_the_probe(port):
    source, target = (Net(lambda m, x: m.a(x) * m.b(x).sigmoid(), **squares("ab")) for _ in "12")
    with pytest.raises(PortError):
        port(source, target, names={"a": "b"})


def attention_block(order):
    def function(m, x):
        made = {role: getattr(m, name)(x) for name, role in zip("abc", order)}
        return x + m.d(attend(made["q"], made["k"], made["v"]))

    return Net(function, **squares("abcd"))


def fused_block():
    return Net(
        lambda m, x: x + m.out(attend(*m.all(x).chunk(3, -1))),
        all=nn.Linear(6, 18),
        out=nn.Linear(6, 6),
    )


@pytest.mark.parametrize("order", ["qkv", "qvk", "kqv", "kvq", "vqk", "vkq"])
def test_a_fused_matrix_meets_three_in_any_order(port, order):
    port(fused_block(), attention_block(order))
    port(attention_block(order), fused_block())


def test_shares_of_unequal_size_are_found(port):
    def mix(q, k, v):
        return attend(q[..., :2] + q[..., 2:4], k, v) + q[..., 4:]

    source = Net(lambda m, x: mix(*m.all(x).split([6, 2, 2], -1)), all=nn.Linear(6, 10))
    layers = {"a": nn.Linear(6, 2), "b": nn.Linear(6, 2), "c": nn.Linear(6, 6)}
    port(source, Net(lambda m, x: mix(v=m.a(x), k=m.b(x), q=m.c(x)), **layers))


def test_slots_are_split_and_joined_with_their_weights(path, x):
    def train(model, opt):
        for _ in range(3):
            opt.step(model(x).square().mean())

    runs = [
        (m, tlx_optim.Adam(0.01, params=m))
        for m in (fused_block(), attention_block("vqk"), fused_block())
    ]
    train(*runs[0])
    for (old, old_opt), (new, new_opt) in zip(runs, runs[1:]):
        tlx_optim.save(path, old_opt, old, probe=lambda old=old: old(x))
        tlx_optim.load(path, new_opt, new, probe=lambda new=new: new(x))
    for run in runs:
        train(*run)
    torch.testing.assert_close(runs[1][0](x), runs[0][0](x))
    np.testing.assert_equal(values(runs[2][0]), values(runs[0][0]))


def test_the_passes_grow_linearly_with_the_layers(port):
    orders = ["vqk", "kvq", "qvk", "kqv"]

    def passes(blocks):
        source = nn.Sequential(*(chain(a=fused_block(), n=nn.LayerNorm(6)) for _ in range(blocks)))
        layers = (chain(x=attention_block(orders[i % 4]), y=nn.LayerNorm(6)) for i in range(blocks))
        return port(
            source.double(), nn.Sequential(*layers).double(), torch.randn(2, 5, 6).double()
        )[1]

    assert passes(8) <= 2 * passes(4) + 6


@pytest.mark.parametrize("seed", range(3))
def test_many_branches_of_one_input_are_put_in_order(port, seed):
    def branches(order):
        def function(m, x):
            outputs = {place: layer(x).tanh() for place, layer in zip(order, m.all)}
            return m.mix(torch.cat([outputs[place] for place in range(7)], -1))

        return Net(function, all=nn.ModuleList(squares(range(7)).values()), mix=nn.Linear(42, 9))

    port(branches(range(7)), branches(np.random.default_rng(seed).permutation(7).tolist()))


def test_towers_that_part_early_and_meet_late(port):
    def towers(first, second):
        def function(m, x):
            ends = {name: getattr(m, name)(x) for name in sorted((first, second))}
            return ends[first] * ends[second].sigmoid()

        return Net(function, **{n: chain(**squares("uvw")) for n in (first, second)})

    port(towers("a", "b"), towers("y", "x"))


@pytest.mark.parametrize("norm", [nn.Identity, nn.BatchNorm1d, nn.LayerNorm])
def test_the_order_of_a_flatten_is_found(port, norm):
    def cnn(turn):
        layers = {"conv": nn.Conv2d(2, 4, 2), "norm": norm(24), "head": nn.Linear(24, 3)}
        return Net(lambda m, x: m.head(m.norm(turn(m.conv(x)).flatten(1))), **layers).eval()

    models = cnn(lambda x: x), cnn(lambda x: x.movedim(1, -1))
    for source, target in (models, models[::-1]):
        report, _ = port(source, target, torch.randn(3, 2, 3, 4))
        assert "another flatten order" in str(report)


def test_bare_tensors_are_found_with_their_layouts(port):
    def parameter(*shape):
        return nn.Parameter(torch.zeros(shape))

    source = Net(
        lambda m, x: (m.fc(x + m.places) * m.scale + m.token) @ m.matrix,
        fc=nn.Linear(6, 6),
        places=parameter(1, 5, 6),
        scale=parameter(6),
        token=parameter(1, 1, 6),
        matrix=parameter(6, 6),
    )
    inner = Net(lambda m, x: x @ m.w.T + m.b, w=parameter(6, 6), b=parameter(6))
    target = Net(
        lambda m, x: (m.inner(x + m.p.T) * m.v + m.u) @ m.m.T,
        inner=inner,
        u=parameter(6),
        v=parameter(6),
        p=parameter(6, 5),
        m=parameter(6, 6),
    )
    port(source, target)


def test_a_layer_that_is_used_but_not_called_is_confirmed(port):
    source = Net(
        lambda m, x: m.fc(x + m.a(torch.arange(5))), a=nn.Embedding(9, 6), **squares(["fc"])
    )
    port(
        source, Net(lambda m, x: m.fc(x + m.b.weight[:5]), b=nn.Embedding(9, 6), **squares(["fc"]))
    )


def test_a_tensor_may_be_used_before_its_layer_is_called(port):
    port(*(Net(lambda m, x: m.b(m.a(x @ m.b.weight)), **squares("ab")) for _ in "12"))


def test_what_the_probe_cannot_tell_is_refused(port):
    source = Net(lambda m, x: m.a(x) + m.b(x), **squares("ab"))
    with pytest.raises(ValueError, match="cannot confirm 'a -> c', 'b -> d'"):
        port(source, Net(lambda m, x: m.c(x) + m.d(x), **squares("cd")))
    source = Net(lambda m, x: m.fc(x), **squares(["fc", "mlm_head"]))
    with pytest.raises(ValueError, match="cannot confirm 'mlm_head -> pooler'"):
        port(source, Net(lambda m, x: m.fc(x), **squares(["fc", "pooler"])))


def test_a_head_that_is_called_but_not_used_is_refused(port):
    source = Net(lambda m, x: (y := m.fc(x), m.mlm_head(y))[0], **squares(["fc", "mlm_head"]))
    target = Net(lambda m, x: (y := m.fc(x), m.pooler(y))[0], **squares(["fc", "pooler"]))
    with pytest.raises(ValueError, match="cannot confirm 'mlm_head -> pooler'"):
        port(source, target)


def test_one_token_cannot_tell_a_query_from_a_key(path):
    source, target, x = fused_block(), attention_block("kqv"), torch.randn(2, 1, 6)
    tlx_optim.save(path, None, source, probe=lambda: source(x))
    with pytest.raises(ValueError, match="cannot confirm 'all.0 -> a', 'all.1 -> b'"):
        tlx_optim.load(path, None, target, probe=lambda: target(x))


def mlp(eps=1e-5, bend=torch.tanh, residual=1, last=torch.sin):
    def function(m, x):
        x = residual * x + m.narrow(bend(m.widen(m.norm(x))))
        return last(m.head(x))

    layers = {"widen": nn.Linear(6, 9), "narrow": nn.Linear(9, 6), "head": nn.Linear(6, 2)}
    return Net(function, norm=nn.LayerNorm(6, eps=eps), **layers)


@pytest.mark.parametrize(
    ("mistake", "first", "cause"),
    [
        ({"eps": 1e-2}, "norm", "inside this layer: eps is 1e-05 in the file and 0.01 here"),
        ({"bend": torch.sigmoid}, "narrow", "before this layer: .* after 'widen'"),
        ({"residual": 0}, "head", "before this layer: .* after 'narrow'"),
        ({"last": torch.tanh}, "output", "in the probe's output.* after 'head'"),
        (
            {"last": lambda y: y[0]},
            "output",
            r"shapes \[\(2, 5, 2\)\] in the file and \[\(5, 2\)\]",
        ),
        ({"last": lambda y: (y.sin(), y)}, "output", "has the shapes"),
        ({"bend": lambda y: y * math.nan}, "narrow", "by a NaN"),
    ],
)
def test_a_mistake_is_named_and_nothing_changes(path, x, mistake, first, cause):
    source, target = mlp(), mlp(**mistake)
    opts = [tlx_optim.Adam(lr, params=model) for lr, model in ((0.1, source), (0.2, target))]
    opts[0].step(source(x).sum())
    tlx_optim.save(path, opts[0], source, probe=lambda: source(x))
    before = values(target), opts[1].state_dict()
    with pytest.raises(PortError, match=cause) as caught:
        tlx_optim.load(path, opts[1], target, probe=lambda: target(x))
    comparison = tlx_optim.compare(path, target, lambda: target(x))
    np.testing.assert_equal((values(target), opts[1].state_dict()), before)
    assert isinstance(caught.value, ValueError)
    for each in (comparison, pickle.loads(pickle.dumps(caught.value)).comparison):
        assert (each.agrees, each.first) == (False, first)
    assert [
        line.split()[0] for line in str(comparison).splitlines() if "first to differ" in line
    ] == [first]


def test_a_layer_that_the_file_lacks_is_named(port):
    target = chain(a=nn.Linear(6, 6), extra=nn.LayerNorm(6), b=nn.Linear(6, 6))
    with pytest.raises(
        PortError, match=r"'extra': the file has no layer_norm layer of the shape \(6,\)"
    ):
        port(chain(**squares("ab")), target)


def test_a_layer_that_the_model_lacks_needs_skip(port):
    source, target = Net(lambda m, x: m.a(x), **squares("ab")), chain(**squares("c"))
    with pytest.raises(ValueError, match="no place for 'b.weight', 'b.bias'.*skip="):
        port(source, target)
    port(source, target, skip=["b"])


def test_a_new_head_is_skipped_and_the_rest_is_checked(path, x):
    def classifier(classes, bend=nn.Tanh):
        return chain(a=nn.Linear(6, 6), bend=bend(), b=nn.Linear(6, 6), head=nn.Linear(6, classes))

    source, target, wrong = classifier(9), classifier(2), classifier(2, nn.ReLU)
    tlx_optim.save(path, None, source, probe=lambda: source(x))
    head = values(target.head)
    tlx_optim.load(path, None, target, probe=lambda: target(x), skip=["head"])
    np.testing.assert_equal((values(target[:3]), values(target.head)), (values(source[:3]), head))
    assert tlx_optim.compare(path, wrong, lambda: wrong(x), skip=["head"]).first == "b"


def test_a_search_that_cannot_succeed_ends_and_shows_its_progress(port, monkeypatch, capsys):
    def branches(bend):
        function = lambda m, x: bend(torch.cat([layer(x) for layer in m.all], -1))  # noqa: E731
        return Net(function, all=nn.ModuleList(squares(range(6)).values()))

    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    with pytest.raises(PortError, match="gave up after 200 passes.*names="):
        port(branches(torch.sin), branches(torch.cos))
    assert "tlx_optim: matching: 100%" in capsys.readouterr().err


def test_the_tolerance_can_be_set(path, x):
    source, target = mlp(), mlp(bend=lambda y: y.tanh() * 1.001)
    tlx_optim.save(path, None, source, probe=lambda: source(x))
    assert not tlx_optim.compare(path, target, lambda: target(x)).agrees
    tlx_optim.load(path, None, target, probe=lambda: target(x), tolerance=1e-2)
    np.testing.assert_equal(values(target), values(source))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_the_tolerance_is_that_of_float32_whatever_the_models_hold(path, x, dtype):
    x, slightly = x.to(dtype), lambda y: y.tanh() * 1.001
    source, target, wrong = mlp().to(dtype), mlp().to(dtype), mlp(bend=slightly).to(dtype)
    tlx_optim.save(path, None, source, probe=lambda: source(x))
    assert tlx_optim.compare(path, wrong, lambda: wrong(x)).first == "narrow"
    tlx_optim.load(path, None, target, probe=lambda: target(x))
    torch.testing.assert_close(target.state_dict(), source.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_batch_that_only_one_side_rounds_is_named(path, x, dtype):
    source, target = mlp(), mlp().to(dtype)
    tlx_optim.save(path, None, source, probe=lambda: source(x))
    name = str(dtype).removeprefix("torch.")
    with pytest.raises(PortError, match=f"input is rounded to {name} in this model.*tolerance="):
        tlx_optim.load(path, None, target, probe=lambda: target(x.to(dtype)))
    assert tlx_optim.compare(path, target, lambda: target(x.to(dtype)), tolerance=0.05).agrees
    assert tlx_optim.compare(path, target, lambda: target(x)).agrees


def test_a_loss_has_its_gradients_checked(path, x):
    source, target = mlp(), mlp()
    wrong = mlp(bend=lambda y: y.tanh().detach() + (y - y.detach()))
    tlx_optim.save(path, None, source, probe=lambda: source(x).square().mean())
    assert "so do their gradients" in str(
        tlx_optim.compare(path, target, lambda: target(x).square().mean())
    )
    with pytest.raises(PortError, match="outputs agree, but the gradient of 'widen' differs"):
        tlx_optim.load(path, None, wrong, probe=lambda: wrong(x).square().mean())
    assert all(weight.grad is None for model in (source, target) for weight in model.parameters())


def test_a_probe_leaves_the_buffers_as_they_were(path):
    source, target = (chain(fc=nn.Linear(6, 6), norm=nn.BatchNorm1d(6)) for _ in "12")
    x = torch.randn(8, 6)
    source(x)
    saved, own = values(source), values(target)
    tlx_optim.save(path, None, source, probe=lambda: source(x).sum())
    tlx_optim.compare(path, target, lambda: target(x).sum())
    np.testing.assert_equal((values(source), values(target)), (saved, own))
    tlx_optim.load(path, None, target, probe=lambda: target(x).sum())
    np.testing.assert_equal(values(target), saved)
    with pytest.raises(PortError, match="training mode"):
        tlx_optim.load(path, None, target.eval(), probe=lambda: target(x).sum())


@pytest.mark.parametrize("error", [KeyboardInterrupt, RuntimeError])
def test_a_probe_that_raises_midway_changes_nothing(path, x, error):
    source, calls = mlp(), []

    def bend(y):
        calls.append(None)
        if len(calls) == 2:
            raise error
        return y.tanh()

    target = mlp(bend=bend)
    before = values(target)
    tlx_optim.save(path, None, source, probe=lambda: source(x))
    with pytest.raises(error):
        tlx_optim.load(path, None, target, probe=lambda: target(x))
    np.testing.assert_equal(values(target), before)
    assert not any(layer._forward_pre_hooks or layer._forward_hooks for layer in target.modules())


def test_a_momentum_that_no_output_shows_is_a_note(port):
    source, target = (chain(norm=nn.BatchNorm1d(5, momentum=m)).eval() for m in (0.1, 0.5))
    assert "is 0.9 in the file and 0.5 here" in port(source, target)[0].notes[0]


def test_bad_probes_are_refused_before_anything_is_written(path, x):
    model, other = chain(fc=nn.Linear(6, 6), drop=nn.Dropout()), mlp()
    for probe, error, message in [
        (model, TypeError, "function of no arguments"),
        (x, TypeError, "function of no arguments"),
        (lambda: other(x), ValueError, "calls no layer of this model"),
        (lambda: [model(x), None][1], ValueError, "must return the model's output"),
        (lambda: model(x), ValueError, "another result each time"),
        (lambda: model(x) * math.nan, ValueError, "holds a NaN"),
    ]:
        with pytest.raises(error, match=message):
            tlx_optim.save(path, None, model, probe=probe)
    with pytest.raises(TypeError, match="needs a model with layers, not a dict"):
        tlx_optim.save(path, None, model.state_dict(), probe=lambda: model(x))
    assert not path.exists()
    tlx_optim.save(path, None, model)
    with pytest.raises(ValueError, match="no record of a probe"):
        tlx_optim.load(path, None, model, probe=lambda: model(x))
    with pytest.raises(TypeError, match="pass probe= too"):
        tlx_optim.load(path, None, model, tolerance=0.1)
    with pytest.raises(ValueError, match="tolerance must be above 0"):
        tlx_optim.compare(path, model, lambda: model(x), tolerance=0)


def test_the_plot_draws_each_error_and_marks_the_first(path, x, tmp_path):
    source, target = mlp(), mlp(residual=0)
    tlx_optim.save(path, None, source, probe=lambda: source(x))
    ax = tlx_optim.compare(path, target, lambda: target(x)).plot(tmp_path / "errors.png")
    errors, limits, first = (line.get_ydata() for line in ax.lines)
    assert list(np.greater(errors, limits)) == [False, False, False, True, True]
    assert first[0] == errors[3] and (tmp_path / "errors.png").stat().st_size


class Averaging(nn.Module):
    """Replaces its buffers, where a batch norm writes into them."""

    def __init__(self, start):
        super().__init__()
        self.register_buffer("mean", torch.full((6,), start))
        self.register_buffer("calls", torch.zeros(()), persistent=False)

    def forward(self, x):
        self.mean, self.calls = 0.9 * self.mean + 0.1 * x.detach().mean(), self.calls + 1
        return x - self.mean


def test_buffers_that_a_pass_replaces_are_kept_and_loaded(path, x):
    source, target = (chain(fc=nn.Linear(6, 6), avg=Averaging(start)) for start in (5.0, 0.0))
    tlx_optim.save(path, None, source, probe=lambda: source(x))
    tlx_optim.load(path, None, target, probe=lambda: target(x))
    for model in (source, target):
        assert (model.avg.mean.tolist(), model.avg.calls.item()) == ([5] * 6, 0)


def test_every_pass_starts_from_the_saved_buffers(port):
    port(*(chain(fc=nn.utils.spectral_norm(nn.Linear(6, 6)), last=nn.Linear(6, 2)) for _ in "12"))


def test_a_weight_that_a_pass_changes_is_put_back(path):
    source, target = (chain(a=nn.Embedding(4, 6, max_norm=0.1), b=f()) for f in (nn.Tanh, nn.ReLU))
    ids, before = torch.arange(4), values(target)
    tlx_optim.save(path, None, source, probe=lambda: source(ids))
    assert not tlx_optim.compare(path, target, lambda: target(ids)).agrees
    np.testing.assert_equal(values(target), before)


@pytest.mark.parametrize("seed", range(4))
def test_the_weights_may_decide_which_layers_are_called(port, seed):
    def experts():
        def function(m, x):
            return m.all[m.router(x).mean((0, 1)).argmax()](x)

        return Net(function, router=nn.Linear(6, 5), all=chain(**squares("abcde")))

    torch.manual_seed(seed)
    port(*(nn.Sequential(experts(), experts()) for _ in "12"))


def test_names_hold_for_single_tensors(path, x):
    def model(*names):
        return Net(
            lambda m, x: m.fc(x),
            fc=nn.Linear(6, 6),
            **{n: nn.Parameter(torch.zeros(3)) for n in names},
        )

    source, target = model("mu", "sd"), model("scale", "loc")
    tlx_optim.save(path, None, source, probe=lambda: source(x))
    tlx_optim.load(path, None, target, {"mu": "loc", "sd": "scale"}, probe=lambda: target(x))
    assert torch.equal(target.loc, source.mu) and torch.equal(target.scale, source.sd)
    with pytest.raises(ValueError, match="cannot confirm 'mu, sd -> scale, loc'"):
        tlx_optim.load(path, None, target, probe=lambda: target(x))


def test_unused_heads_among_many_are_refused(port):
    def heads(names):
        return Net(lambda m, x: [getattr(m, n)(x) for n in names][1:4], **squares(names))

    with pytest.raises(ValueError, match="cannot confirm .*a -> v"):
        port(heads("abcde"), heads("vwxyz"))


def test_layers_that_a_skip_leaves_unchecked_are_named(path, x):
    source, target = (chain(stem=nn.Linear(6, 6), **squares("ab")) for _ in "12")
    tlx_optim.save(path, None, source, probe=lambda: source(x))
    report = tlx_optim.load(path, None, target, probe=lambda: target(x), skip=["stem"])
    assert "could not check 'a', 'b'" in str(report)
    assert "2 of the layers and the result went unchecked" in str(report)


def test_the_search_leaves_frozen_lookalikes_their_own_weights(path, x):
    source, target = attention_block("qkv"), attention_block("kqv")
    target.a.load_state_dict(source.b.requires_grad_(False).state_dict())
    tlx_optim.save(path, None, source, probe=lambda: source(x), trainable_only=True)
    tlx_optim.load(path, None, target, probe=lambda: target(x))
    torch.testing.assert_close(target(x), source(x))


def test_positions_may_be_repeated_along_the_batch(port):
    places = torch.arange(5)

    def model(function):
        return Net(function, u=nn.Embedding(5, 6), v=nn.Embedding(5, 6))

    source = model(lambda m, x: x * m.u(places) + m.v(places.flip(0) // 2))
    port(
        source,
        model(lambda m, x: m.u(places.flip(0).expand(2, 5) // 2) + x * m.v(places.expand(2, 5))),
    )


def test_a_batch_or_a_result_that_hides_an_order_is_noticed(path):
    source, target = (
        Net(f, fc=nn.Linear(6, 6)) for f in (lambda m, x: m.fc(x), lambda m, x: m.fc(x).T)
    )
    with pytest.warns(UserWarning, match="same value everywhere"):
        tlx_optim.save(path, None, source, probe=lambda: source(torch.zeros(2, 6)))
    x = torch.randn(6, 6)
    tlx_optim.save(path, None, source, probe=lambda: source(x))
    with pytest.raises(ValueError, match="only with two of its axes"):
        tlx_optim.load(path, None, target, probe=lambda: target(x))


@pytest.mark.parametrize("names", [None, {"0.ls1.g": "0.u", "0.ls2.g": "0.v"}])
def test_scales_may_be_layers_on_one_side_and_bare_on_the_other(port, names):
    def vector():
        return nn.Parameter(torch.zeros(6))

    def block(is_bare):
        layers = {"n": nn.LayerNorm(6), **squares("ab")}
        if is_bare:
            return Net(
                lambda m, x: x + m.v * m.b(m.u * m.a(m.n(x))), **layers, u=vector(), v=vector()
            )
        scales = {name: Net(lambda m, x: m.g * x, g=vector()) for name in ("ls1", "ls2")}
        return Net(lambda m, x: x + m.ls2(m.b(m.ls1(m.a(m.n(x))))), **layers, **scales)

    port(*(nn.Sequential(block(is_bare), block(is_bare)) for is_bare in (False, True)), names=names)


def test_weights_that_the_file_could_not_give_are_blamed_first(path, x):
    source, target = (chain(**squares("ab")) for _ in "12")
    source.a.requires_grad_(False)
    tlx_optim.save(path, None, source, probe=lambda: source(x), trainable_only=True)
    with pytest.raises(
        PortError, match="': The file leaves out the frozen .*Load the weights of the base"
    ):
        tlx_optim.load(path, None, target, probe=lambda: target(x))
    source, target = (
        Net(lambda m, x: m.fc(x + m.p[:5]), **squares(["fc"]), p=nn.Parameter(torch.zeros(n, 6)))
        for n in (9, 7)
    )
    tlx_optim.save(path, None, source, probe=lambda: source(x))
    with pytest.raises(
        PortError, match=r"': The file has no value for 'p'.*shapes \(7, 6\) and \(9, 6\)"
    ):
        tlx_optim.load(path, None, target, probe=lambda: target(x))


@pytest.mark.parametrize("is_channels_last", [False, True])
def test_a_convolution_that_makes_patches_goes_into_a_dense_layer(path, is_channels_last):
    def by_patches(m, images):
        patches = images.unflatten(2, (3, 2)).unflatten(4, (3, 2))  # (batch, c, y, h, x, w)
        order = (0, 2, 4, 3, 5, 1) if is_channels_last else (0, 2, 4, 1, 3, 5)
        return m.last(m.dense(patches.permute(order).reshape(-1, 9, 12)))

    old = Net(
        lambda m, images: m.head(m.conv(images).flatten(2).mT),
        conv=nn.Conv2d(3, 5, 2, stride=2),
        head=nn.Linear(5, 4),
    )
    new = Net(by_patches, dense=nn.Linear(12, 5), last=nn.Linear(5, 4))
    seen, unseen = torch.randn(2, 2, 3, 6, 6)
    tlx_optim.save(path, None, old, probe=lambda: old(seen))
    tlx_optim.load(path, None, new, probe=lambda: new(seen))
    torch.testing.assert_close(new(unseen), old(unseen))


def test_a_dense_layer_goes_into_a_convolution_of_size_one(path):
    old = Net(lambda m, x: m.dense(x.mT).mT, dense=nn.Linear(3, 5))
    new = Net(lambda m, x: m.conv(x), conv=nn.Conv1d(3, 5, 1))
    seen, unseen = torch.randn(2, 2, 3, 6)
    tlx_optim.save(path, None, old, probe=lambda: old(seen))
    tlx_optim.load(path, None, new, probe=lambda: new(seen))
    torch.testing.assert_close(new(unseen), old(unseen))


@pytest.mark.parametrize("is_fused", [False, True])
def test_two_interleaved_heads_with_a_quarter_turned_go_into_rope_in_pairs(path, is_fused):
    def attend(m, parts, in_pairs):
        def turned(x):
            angles = torch.arange(7)[:, None] * 10.0 ** -torch.arange(4)
            a, b = (x[..., 0:8:2], x[..., 1:8:2]) if in_pairs else (x[..., :4], x[..., 4:8])
            z = torch.complex(a, b) * torch.exp(1j * angles)
            return torch.cat([z.real, z.imag, x[..., 8:]], -1)

        q, k, v = (x.reshape(2, 7, 2, 32).transpose(1, 2) for x in parts)
        mixed = nn.functional.scaled_dot_product_attention(turned(q), turned(k), v)
        return m.out(mixed.transpose(1, 2).flatten(2))

    def by_head(m, x):
        return attend(m, m.qkv(x).unflatten(-1, (2, 3, 32)).unbind(-2), in_pairs=False)

    def end_to_end(m, x):
        parts = m.abc(x).chunk(3, -1) if is_fused else (m.a(x), m.b(x), m.c(x))
        return attend(m, parts, in_pairs=True)

    old = Net(by_head, qkv=nn.Linear(48, 192), out=nn.Linear(64, 5))
    old.num_heads, old.head_dim = 2, 32
    layers = {"abc": nn.Linear(48, 192)} if is_fused else {x: nn.Linear(48, 64) for x in "abc"}
    new = Net(end_to_end, **layers, out=nn.Linear(64, 5))
    seen, unseen = torch.randn(2, 2, 7, 48)
    tlx_optim.save(path, None, old, probe=lambda: old(seen))
    tlx_optim.load(path, None, new, probe=lambda: new(seen))
    torch.testing.assert_close(new(unseen), old(unseen))


def language_model(function, **more):
    layers = {"words": nn.Embedding(11, 6), "mix": nn.Linear(6, 6), "head": nn.Linear(6, 11, False)}
    return Net(lambda m, ids: m.head(m.mix(m.words(ids) + function(m, ids))), **layers, **more)


def assert_ports_but_trains_otherwise(path, old, new):
    seen, unseen = torch.randint(11, (2, 2, 5))
    tlx_optim.save(path, None, old, probe=lambda: old(seen))
    report = tlx_optim.load(path, None, new, probe=lambda: new(seen))
    torch.testing.assert_close(new(unseen), old(unseen))
    assert sum("training will differ" in note for note in report.notes) == 1


def test_a_tied_table_is_copied_into_a_separate_head(path):
    old, new = (language_model(lambda m, ids: 0) for _ in "12")
    old.head.weight = old.words.weight
    assert_ports_but_trains_otherwise(path, old, new)


def test_a_table_of_one_row_is_added_to_the_positions(path):
    old = language_model(
        lambda m, ids: m.places(torch.arange(5)) + m.types(0 * ids),
        places=nn.Embedding(7, 6),
        types=nn.Embedding(1, 6),
    )
    new = language_model(lambda m, ids: m.places(torch.arange(5)), places=nn.Embedding(7, 6))
    assert_ports_but_trains_otherwise(path, old, new)


def test_a_shared_layer_may_get_its_inputs_in_another_order(port):
    old = Net(lambda m, x: m.last(m.a(x) * m.a(x.sin()).cos()), **squares(["a", "last"]))
    new = Net(lambda m, x: m.end(m.b(x.sin()).cos() * m.b(x)), **squares(["end", "b"]))
    assert port(old, new)[0].comparison.agrees


def test_a_mistake_in_a_later_call_of_a_shared_layer_is_refused(port):
    old = Net(lambda m, x: m.a(m.a(x).relu()), **squares("a"))
    with pytest.raises(PortError, match=r"first differ at 'a \(call 2\)'"):
        port(old, Net(lambda m, x: m.a(m.a(x).tanh()), **squares("a")))


def test_a_layer_that_may_amplify_a_small_error_is_not_blamed_for_it(tmp_path):
    class Net(torch.nn.Module):
        def __init__(self, slip):
            super().__init__()
            self.first, self.norm, self.slip = torch.nn.Linear(8, 8), torch.nn.LayerNorm(8), slip

        def forward(self, x):  # The offset hides the slip, until the norm takes it away.
            return self.norm(self.first(x) + 20 + self.slip * x)

    torch.manual_seed(0)
    x, old, new, path = torch.randn(16, 8), Net(0), Net(1e-4), tmp_path / "old.safetensors"
    tlx_optim.save(path, None, old, probe=lambda: old(x))
    comparison = tlx_optim.compare(path, new, lambda: new(x))
    assert comparison.first == "norm" and "Its input agrees" not in str(comparison)
    assert "inside it or before it. The error first jumps in the input of 'norm'" in str(comparison)
