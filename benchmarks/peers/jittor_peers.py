import jittor as jt

CLASSES = {"Momentum": "SGD"}
OPTIONS = {"Momentum": {"momentum": 0.9}, "AdamW": {"weight_decay": 0.01}}


def modes(name, weights, grads):
    build = getattr(jt.optim, CLASSES.get(name, name), None)
    if build is None:
        return {}
    params = [jt.array(array) for array in weights]
    optimizer = build(params, 1e-3, **OPTIONS.get(name, {}))
    optimizer.n_step = 1
    optimizer.param_groups[0]["grads"] = [jt.array(grad).stop_grad() for grad in grads]

    def step():
        # Its backward() would cut the weights' history. Left out, the graph would grow.
        with jt.no_grad():
            optimizer.step()
        for param in params:
            param.start_grad()
        jt.sync(params)

    return {"default": step}


def wait():
    jt.sync_all(True)
