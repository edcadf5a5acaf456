"""Other people's implementations of our optimizers, in float64."""

from functools import cache

import numpy as np

import tlx_optim
from benchmarks.peers.timm_optim import timm_optimizer
from tests.helpers.support import BACKENDS
from tlx_optim.testing.parity import RunResult, Scenario, run

SCENARIO = Scenario.of()

DECAY = {"weight_decay": 0.01}
BETAS = {"beta_1": 0.8, "beta_2": 0.95}
#: Between them these set every argument of every optimizer, but for `maximize`, `convention` and
#: `split`.
CASES = {
    "SGD": ("SGD", {"lr": 0.01, **DECAY}),
    "SGD-dampening": ("SGD", {"lr": 0.01, "momentum": 0.8, "dampening": 0.3, **DECAY}),
    "Momentum": ("Momentum", {"lr": 0.01, "momentum": 0.9}),
    "Momentum-nesterov": ("Momentum", {"lr": 0.01, "momentum": 0.9, "nesterov": True, **DECAY}),
    "Adagrad": ("Adagrad", {"lr": 0.1, "initial_accumulator_value": 0.0, "eps": 1e-7}),
    "Adagrad-decay": ("Adagrad", {"lr": 0.1, "lr_decay": 0.01, **DECAY}),
    "Adadelta": ("Adadelta", {"lr": 1.0, "rho": 0.9, "eps": 1e-6, **DECAY}),
    "RMSprop": ("RMSprop", {"lr": 0.005}),
    "RMSprop-centered": (
        "RMSprop",
        {"lr": 0.001, "rho": 0.995, "momentum": 0.5, "eps": 1e-7, "centered": True, **DECAY},
    ),
    "Adam": ("Adam", {"lr": 0.01}),
    "Adam-amsgrad": ("Adam", {"lr": 0.005, "eps": 1e-7, "amsgrad": True, **BETAS, **DECAY}),
    "Adam-decoupled": ("Adam", {"lr": 0.01, "decoupled_weight_decay": True, "weight_decay": 0.1}),
    "AdamW": ("AdamW", {"lr": 0.01, "weight_decay": 0.1}),
    "Adamax": ("Adamax", {"lr": 0.01, "eps": 1e-7}),
    # With more decay it would cancel the tiny gradients, and leave only rounding in their mean.
    "Adamax-decay": ("Adamax", {"lr": 0.005, "weight_decay": 1e-7, **BETAS}),
    "Nadam": ("Nadam", {"lr": 0.01}),
    "Nadam-decay": ("Nadam", {"lr": 0.005, "eps": 1e-7, **BETAS, **DECAY}),
    "Nadam-decoupled": (
        "Nadam",
        {"lr": 0.01, "momentum_decay": 0.02, "decoupled_weight_decay": True, "weight_decay": 0.1},
    ),
    "Ftrl": ("Ftrl", {"lr": 0.1}),
    "Ftrl-regularised": (
        "Ftrl",
        {
            "lr": 0.1,
            "lr_power": -0.4,
            "initial_accumulator_value": 0.2,
            "beta": 0.5,
            "l1_regularization_strength": 0.3,
            "l2_regularization_strength": 0.1,
            "l2_shrinkage_regularization_strength": 0.05,
            **DECAY,
        },
    ),
    "Adan": ("Adan", {"lr": 0.01, "weight_decay": 0.1}),
    "Adan-no-prox": (
        "Adan",
        {
            "lr": 0.01,
            "beta_3": 0.9,
            "eps": 1e-7,
            "no_prox": True,
            "max_grad_norm": 5.0,
            "weight_decay": 0.1,
            **BETAS,
        },
    ),
    "AdanBelief": ("AdanBelief", {"lr": 0.01, "weight_decay": 0.1}),
    "Lamb": ("Lamb", {"lr": 0.02, **DECAY}),
    "Lamb-untrusting": ("Lamb", {"lr": 0.01, "eps": 1e-7, "trust_ratio": False, **BETAS, **DECAY}),
    "LARS": ("LARS", {"lr": 1.0, **DECAY}),
    "LARS-nesterov": (
        "LARS",
        {"lr": 0.2, "momentum": 0.5, "trust_coefficient": 0.02, "eps": 1e-7, "nesterov": True},
    ),
    "LARS-untrusting": ("LARS", {"lr": 0.01, "trust_ratio": False, **DECAY}),
    "AdamW-uncorrected": ("AdamW", {"lr": 0.005, "bias_correction": False, "weight_decay": 0.1}),
    "Adam-uncorrected": ("Adam", {"lr": 0.005, "bias_correction": False}),
    "Lion": ("Lion", {"lr": 0.01}),
    "Lion-decay": ("Lion", {"lr": 0.005, "weight_decay": 0.1, **BETAS}),
    "RAdam": ("RAdam", {"lr": 0.01}),
    # As for Adamax.
    "RAdam-decay": ("RAdam", {"lr": 0.01, "eps": 1e-7, "weight_decay": 1e-4, **BETAS}),
    "RAdam-decoupled": ("RAdam", {"lr": 0.01, "decoupled_weight_decay": True, "weight_decay": 0.1}),
    "ScheduleFreeAdamW": ("ScheduleFreeAdamW", {"lr": 0.01}),
    "ScheduleFreeAdamW-warmup": (
        "ScheduleFreeAdamW",
        {"lr": 0.02, "warmup_steps": 20, "eps": 1e-7, "weight_decay": 0.1, **BETAS},
    ),
    "Muon": ("Muon", {"lr": 0.01, "weight_decay": 0.1}),
    "Muon-original": (
        "Muon",
        {
            "lr": 0.02,
            "momentum": 0.8,
            "nesterov": False,
            "ns_steps": 3,
            "scale": "original",
            "ns_coefficients": (1.875, -1.25, 0.375),
            "ns_eps": 1e-6,
            "eps": 1e-7,
            **BETAS,
        },
    ),
    "AdEMAMix": ("AdEMAMix", {"lr": 0.005}),
    "AdEMAMix-warmup": (
        "AdEMAMix",
        {"lr": 0.005, "beta_3": 0.99, "alpha": 2.0, "eps": 1e-7, "eps_root": 1e-15}
        | {"warmup_steps": 30, "weight_decay": 0.1, **BETAS},
    ),
    "Prodigy": ("Prodigy", {"lr": 0.1}),
    "Prodigy-warmup": (
        "Prodigy",
        {"lr": 1.0, "use_bias_correction": True, "safeguard_warmup": True, "growth_rate": 1.1}
        | {"beta3": 0.9, "d0": 1e-4, "d_coef": 0.5, "eps": 1e-7, **BETAS, **DECAY},
    ),
    "Prodigy-coupled": (
        "Prodigy",
        {"lr": 0.1, "beta_1": 0.0, "beta_2": 0.99, "decouple": False, **DECAY},
    ),
    # The default of eps[0] follows the dtype, and these runs are in two.
    "Adafactor": ("Adafactor", {"lr": 0.05, "eps": (2**-23, 1e-3)}),
    "Adafactor-decay": (
        "Adafactor",
        {"lr": 0.2, "beta_2_decay": -0.5, "eps": (1e-9, 0.1), "d": 1.2, "weight_decay": 0.1},
    ),
}

_TORCH_SLOTS = {
    "momentum_buffer": "momentum", "sum": "accumulator", "square_avg": "mean_square",
    "acc_delta": "mean_square_delta", "grad_avg": "mean", "exp_avg": "mean",
    "exp_avg_sq": "mean_square", "max_exp_avg_sq": "max_mean_square", "exp_inf": "peak",
    "exp_avg_diff": "mean_difference", "z": "z", "s": "s", "variance": "mean_square",
    "row_var": "row_mean_square", "col_var": "column_mean_square",
}  # fmt: skip


@cache
def oracle(case):
    name, options = CASES[case]
    if "jittor" in BACKENDS:
        # Its environment has no oracle. The other one holds this run to them, within 1e-9.
        return run(tlx_optim.create(name, kernel="ops", **options), SCENARIO, "numpy", "float64")
    if name == "Ftrl":
        return _keras_ftrl(**options)
    if name == "AdEMAMix":
        return _optax_ademamix(**options)
    if name == "AdanBelief":
        return _adan_belief(**options)
    if not options.get("bias_correction", True):
        return _uncorrected_adam(**options)
    return _torch(name, dict(options))


def _torch(name, options):
    import torch

    # Nadam keeps its product of momenta in the default dtype.
    torch.set_default_dtype(torch.float64)
    try:
        params = [torch.nn.Parameter(torch.tensor(w).double()) for w in SCENARIO.weights]
        if name == "Muon":
            params = [torch.nn.Parameter(x.flatten(1)) if x.ndim > 2 else x for x in params]
        max_grad_norm, lr = options.pop("max_grad_norm", None), options["lr"]
        optimizer = _torch_optimizer(name, options, params)
        for step, grads in enumerate(SCENARIO.grads):
            for group in optimizer.param_groups:
                group["lr"] = lr * SCENARIO.lr_factor(step)
            for param, grad in zip(params, grads):
                if param.numel() or name not in ("Adafactor", "Muon"):  # They divide by its size.
                    param.grad = torch.tensor(grad).double().reshape(param.shape)
            if max_grad_norm:
                torch.nn.utils.clip_grad_norm_(params, max_grad_norm)
            optimizer.step()
    finally:
        torch.set_default_dtype(torch.float32)

    def array(tensor, param, like):
        return (
            tensor.detach()
            .numpy()
            .reshape(
                like.shape if tensor.shape in (param.shape, (param.numel(),)) else tensor.shape
            )
        )

    slots = [
        {
            ours: array(slot, param, like)
            for theirs, ours in _TORCH_SLOTS.items()
            if (slot := optimizer.state.get(param, {}).get(theirs)) is not None
        }
        for param, like in zip(params, SCENARIO.weights)
    ]
    return RunResult([array(x, x, like) for x, like in zip(params, SCENARIO.weights)], slots)


def _torch_optimizer(name, options, params):
    import torch

    options.setdefault("weight_decay", 0.0)
    if "beta_1" in options:
        options["betas"] = tuple(
            options.pop(k) for k in ("beta_1", "beta_2", "beta_3") if k in options
        )
    if name == "Muon":
        from benchmarks.peers.muon import MuonWithAdamW

        adamw = {key: options.pop(key) for key in ("betas", "eps") if key in options}
        options["eps"] = options.pop("ns_eps", 1e-7)
        options["adjust_lr_fn"] = options.pop("scale", "match_rms_adamw")
        return MuonWithAdamW(params, exact=True, adamw=adamw, **options)
    if name == "ScheduleFreeAdamW":
        from schedulefree import AdamWScheduleFree

        optimizer = AdamWScheduleFree(params, **options)
        optimizer.train()
        return optimizer
    if name == "Prodigy":
        from prodigyopt import Prodigy

        return Prodigy(params, **options)
    if name == "Adafactor":
        options["beta2_decay"] = options.pop("beta_2_decay", -0.8)
    if name == "Lion":
        return timm_optimizer("Lion")(params, foreach=False, **options)
    if name == "Adan":
        return timm_optimizer("Adan")(params, foreach=False, **options)
    if name in ("Lamb", "LARS"):
        if not options.pop("trust_ratio", True):
            # With no trust ratio they are these two.
            plain = torch.optim.AdamW if name == "Lamb" else torch.optim.SGD
            return plain(params, **options, **({"momentum": 0.9} if name == "LARS" else {}))
        if name == "Lamb":
            return timm_optimizer("Lamb")(params, always_adapt=True, max_grad_norm=None, **options)
        options = {
            "momentum": 0.9,
            "trust_coeff": options.pop("trust_coefficient", 0.001),
            **options,
        }
        return timm_optimizer("Lars")(params, always_adapt=True, **options)
    if name == "RMSprop":
        options["alpha"] = options.pop("rho", 0.99)
    if name == "Adagrad":
        options.setdefault("initial_accumulator_value", 0.1)
    return getattr(torch.optim, {"Momentum": "SGD", "Nadam": "NAdam"}.get(name, name))(
        params, **options
    )


def _keras_ftrl(lr, lr_power=-0.5, weight_decay=0.0, **options):
    import keras

    variables = [keras.Variable(w.astype("float64"), dtype="float64") for w in SCENARIO.weights]
    optimizer = keras.optimizers.Ftrl(learning_rate_power=lr_power, **options)
    optimizer.build(variables)
    # Keras rounds this first value to float32.
    for total in optimizer._accumulators:
        total.assign(np.full(total.shape, optimizer.initial_accumulator_value))
    for step, grads in enumerate(SCENARIO.grads):
        # Not apply(), which would round the learning rate to float32.
        rate = np.float64(lr * SCENARIO.lr_factor(step))
        for variable, grad in zip(variables, grads):
            optimizer.update_step(grad + weight_decay * variable.numpy(), variable, rate)
    slots = [
        {"accumulator": np.array(total), "linear": np.array(linear)}
        for total, linear in zip(optimizer._accumulators, optimizer._linears)
    ]
    return RunResult([np.array(variable) for variable in variables], slots)


def _optax_ademamix(
    lr, beta_1=0.9, beta_2=0.999, beta_3=0.9999, alpha=5.0, warmup_steps=0, **options
):
    import jax
    import optax

    def share(count):
        return min((int(count) + 1) / warmup_steps, 1) if warmup_steps else 1

    def half_life(beta):
        return np.log(0.5) / np.log(beta)

    def slow_beta(count):
        return 0.5 ** (1 / np.interp(share(count), [0, 1], [half_life(beta_1), half_life(beta_3)]))

    with jax.enable_x64():
        tx = optax.contrib.ademamix(
            lambda count: lr * SCENARIO.lr_factor(int(count)),
            *(beta_1, beta_2, slow_beta, lambda count: alpha * share(count)),
            **options,
        )
        weights = [jax.numpy.array(w, "float64") for w in SCENARIO.weights]
        state = tx.init(weights)
        for grads in SCENARIO.grads:
            updates, state = tx.update([g.astype("float64") for g in grads], state, weights)
            weights = optax.apply_updates(weights, updates)
    slots = [
        dict(zip(("mean", "slow_mean", "mean_square"), map(np.array, each)))
        for each in zip(state[0].m1, state[0].m2, state[0].nu)
    ]
    return RunResult(list(map(np.array, weights)), slots)


def _uncorrected_adam(lr, bias_correction, weight_decay=0.0):
    """torch's AdamW, told that it has taken so many steps that its corrections are 1."""
    import torch

    params = [torch.nn.Parameter(torch.tensor(w).double()) for w in SCENARIO.weights]
    optimizer = torch.optim.AdamW(params, weight_decay=weight_decay)
    for param in params:
        zeros = {key: torch.zeros_like(param) for key in ("exp_avg", "exp_avg_sq")}
        optimizer.state[param] = {"step": torch.tensor(1e6), **zeros}
    for step, grads in enumerate(SCENARIO.grads):
        optimizer.param_groups[0]["lr"] = lr * SCENARIO.lr_factor(step)
        for param, grad in zip(params, grads):
            param.grad = torch.tensor(grad).double()
        optimizer.step()
    slots = [{"mean": optimizer.state[param]["exp_avg"].numpy()} for param in params]
    return RunResult([param.detach().numpy() for param in params], slots)


def _adan_belief(lr, weight_decay, b1=0.98, b2=0.92, b3=0.99, eps=1e-8):
    """Nobody else implements it, so this is the formula, line by line."""
    weights, slots = [], []
    for index, w in enumerate(SCENARIO.weights):
        w, m, d, n, previous = w.astype("float64"), 0.0, 0.0, 0.0, None
        for t, grads in enumerate(SCENARIO.grads, 1):
            g, rate = grads[index].astype("float64"), lr * SCENARIO.lr_factor(t - 1)
            delta = 0 * g if previous is None else g - previous
            m = b1 * m + (1 - b1) * g
            d = b2 * d + (1 - b2) * delta
            n = b3 * n + (1 - b3) * (g + b2 * delta - m) ** 2
            s = rate * (m / (1 - b1**t) + b2 * d / (1 - b2**t)) / (np.sqrt(n / (1 - b3**t)) + eps)
            w, previous = (w - s) / (1 + rate * weight_decay), g
        weights.append(np.array(w))
        named = {"mean": m, "mean_difference": d, "mean_square": n, "previous_gradient": previous}
        slots.append({name: np.array(value) for name, value in named.items()})
    return RunResult(weights, slots)
