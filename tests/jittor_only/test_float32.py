from jittor import nn

from tests.helpers.float32_kit import check_probes, check_two_dense_layers


def test_a_jittor_model_computes_in_float32():
    model = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False))
    for layer in model:
        layer.weight = layer.weight.float16()
    check_two_dense_layers(model, model)


def tied_in_jittor(dtype):
    model = nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in "abc"))
    for layer in model:
        layer.weight = layer.weight.cast(dtype)
    model[2].weight = model[0].weight
    return model


def test_a_jittor_probe_runs_in_float32_and_leaves_the_run_as_it_was(tmp_path):
    check_probes(tied_in_jittor, "float16", tmp_path)
