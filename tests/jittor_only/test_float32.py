from jittor import nn

from tests.helpers.float32_kit import check_two_dense_layers


def test_a_jittor_model_computes_in_float32():
    model = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False))
    for layer in model:
        layer.weight = layer.weight.float16()
    check_two_dense_layers(model, model)
