import paddle

CLASSES = {"RMSprop": "RMSProp"}
OPTIONS = {"Lamb": {"lamb_weight_decay": 0.0, "always_adapt": True}}


def _step(name, weights, grads, **options):
    params = []
    for array, grad in zip(weights, grads):
        initializer = paddle.nn.initializer.Constant(0.0)
        param = paddle.create_parameter(array.shape, "float32", default_initializer=initializer)
        param.set_value(array)
        param.grad = paddle.to_tensor(grad)
        params.append(param)
    build = getattr(paddle.optimizer, CLASSES.get(name, name))
    return build(1e-3, parameters=params, **OPTIONS.get(name, {}), **options).step


def modes(name, weights, grads):
    if name == "Adan":
        return {}
    steps = {"default": _step(name, weights, grads)}
    if name in ("Momentum", "Adam"):
        steps["multi-tensor"] = _step(name, weights, grads, use_multi_tensor=True)
    return steps


def wait():
    pass
