"""`torch.optim`, on tlx_optim's kernels: `import tlx_optim.torch as optim`.

Each class only spells out its arguments, for editors and type checkers. `DropIn` does the work.
"""

import math
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch.optim import Optimizer, lr_scheduler, swa_utils

import tlx_optim
from tlx_optim.adapters.torch.drop_in import CommonArguments, DropIn, DropInOptions, Params, Rate
from tlx_optim.common import versions
from tlx_optim.common.aliases import Unpack
from tlx_optim.rules.muon import Triple

__all__ = [
    "LARS",
    "SGD",
    "AdEMAMix",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "Adan",
    "AdanBelief",
    "Ftrl",
    "Lamb",
    "Lion",
    "Momentum",
    "Muon",
    "NAdam",
    "Optimizer",
    "Prodigy",
    "RAdam",
    "RMSprop",
    "ScheduleFreeAdamW",
    "lr_scheduler",
    "swa_utils",
]

# For `from tlx_optim.torch.lr_scheduler import StepLR`.
sys.modules.update({f"{__name__}.lr_scheduler": lr_scheduler, f"{__name__}.swa_utils": swa_utils})


if not TYPE_CHECKING:  # A type checker would take it to mean that every name exists.

    def __getattr__(name: str) -> Any:
        advice = f": use torch.optim.{name}" if name in torch.optim.__all__ else ""
        raise AttributeError(f"tlx_optim.torch has no {name!r}{advice}")


class SGD(DropIn, torch.optim.SGD):
    """`torch.optim.SGD`, on tlx_optim's kernels.

    Example:
        >>> import torch, tlx_optim.torch as optim
        >>> w = torch.ones(2, requires_grad=True)
        >>> optimizer = optim.SGD([w], lr=0.1, momentum=0.9)
        >>> w.sum().backward()
        >>> optimizer.step()
        >>> w.detach()
        tensor([0.9000, 0.9000])
    """

    def __init__(
        self,
        params: Params,
        lr: Rate = 0.001,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        **options: Unpack[DropInOptions],
    ) -> None:
        self._build(locals())


class Adagrad(DropIn, torch.optim.Adagrad):
    """`torch.optim.Adagrad`, on tlx_optim's kernels.

    Example:
        >>> import torch, tlx_optim.torch as optim
        >>> w = torch.ones(2, requires_grad=True)
        >>> optimizer = optim.Adagrad([w], lr=0.1)
        >>> w.sum().backward()
        >>> optimizer.step()
        >>> w.detach()
        tensor([0.9000, 0.9000])
    """

    def __init__(
        self,
        params: Params,
        lr: Rate = 0.01,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **options: Unpack[DropInOptions],
    ) -> None:
        self._build(locals())


class Adadelta(DropIn, torch.optim.Adadelta):
    """`torch.optim.Adadelta`, on tlx_optim's kernels.

    Example:
        >>> import torch, tlx_optim.torch as optim
        >>> w = torch.ones(2, requires_grad=True)
        >>> optimizer = optim.Adadelta([w], rho=0.95)
        >>> w.sum().backward()
        >>> optimizer.step()
        >>> w.detach()
        tensor([0.9955, 0.9955])
    """

    def __init__(
        self,
        params: Params,
        lr: Rate = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        capturable: bool = False,
        maximize: bool = False,
        differentiable: bool = False,
        **options: Unpack[DropInOptions],
    ) -> None:
        self._build(locals())


class RMSprop(DropIn, torch.optim.RMSprop):
    """`torch.optim.RMSprop`, on tlx_optim's kernels.

    Example:
        >>> import torch, tlx_optim.torch as optim
        >>> w = torch.ones(2, requires_grad=True)
        >>> optimizer = optim.RMSprop([w], lr=0.01, centered=True)
        >>> w.sum().backward()
        >>> optimizer.step()
        >>> w.detach()
        tensor([0.8995, 0.8995])
    """

    def __init__(
        self,
        params: Params,
        lr: Rate = 0.01,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        **options: Unpack[DropInOptions],
    ) -> None:
        self._build(locals())


class Adam(DropIn, torch.optim.Adam):
    """`torch.optim.Adam`, on tlx_optim's kernels.

    Example:
        >>> import torch, tlx_optim.torch as optim
        >>> w = torch.ones(2, requires_grad=True)
        >>> optimizer = optim.Adam([w], lr=0.1, betas=(0.9, 0.95))
        >>> w.sum().backward()
        >>> optimizer.step()
        >>> w.detach()
        tensor([0.9000, 0.9000])
    """

    def __init__(
        self,
        params: Params,
        lr: Rate = 0.001,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        bias_correction: bool = True,
        **options: Unpack[DropInOptions],
    ) -> None:
        self._build(locals())


class AdamW(Adam, torch.optim.AdamW):
    """`torch.optim.AdamW`, on tlx_optim's kernels.

    Example:
        >>> import torch, tlx_optim.torch as optim
        >>> w = torch.ones(2, requires_grad=True)
        >>> optimizer = optim.AdamW([w], lr=0.1, weight_decay=0.5, ema=0.99)
        >>> w.sum().backward()
        >>> optimizer.step()
        >>> w.detach()
        tensor([0.8500, 0.8500])
    """

    def __init__(
        self,
        params: Params,
        lr: Rate = 0.001,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        bias_correction: bool = True,
        **options: Unpack[DropInOptions],
    ) -> None:
        self._build(locals())


class Adamax(DropIn, torch.optim.Adamax):
    """`torch.optim.Adamax`, on tlx_optim's kernels.

    Example:
        >>> import torch, tlx_optim.torch as optim
        >>> w = torch.ones(2, requires_grad=True)
        >>> optimizer = optim.Adamax([w], lr=0.1)
        >>> w.sum().backward()
        >>> optimizer.step()
        >>> w.detach()
        tensor([0.9000, 0.9000])
    """

    def __init__(
        self,
        params: Params,
        lr: Rate = 0.002,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
        **options: Unpack[DropInOptions],
    ) -> None:
        self._build(locals())


class NAdam(DropIn, torch.optim.NAdam):
    """`torch.optim.NAdam`, on tlx_optim's kernels.

    Example:
        >>> import torch, tlx_optim.torch as optim
        >>> w = torch.ones(2, requires_grad=True)
        >>> optimizer = optim.NAdam([w], lr=0.1)
        >>> w.sum().backward()
        >>> optimizer.step()
        >>> w.detach()
        tensor([0.8944, 0.8944])
    """

    def __init__(
        self,
        params: Params,
        lr: Rate = 0.002,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum_decay: float = 0.004,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        **options: Unpack[DropInOptions],
    ) -> None:
        self._build(locals())


class RAdam(DropIn, torch.optim.RAdam):
    """`torch.optim.RAdam`, on tlx_optim's kernels.

    Example:
        >>> import torch, tlx_optim.torch as optim
        >>> w = torch.ones(2, requires_grad=True)
        >>> optimizer = optim.RAdam([w], lr=0.1)
        >>> w.sum().backward()
        >>> optimizer.step()
        >>> w.detach()
        tensor([0.9000, 0.9000])
    """

    def __init__(
        self,
        params: Params,
        lr: Rate = 0.001,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        **options: Unpack[DropInOptions],
    ) -> None:
        self._build(locals())


class Adafactor(DropIn, torch.optim.Adafactor):
    """`torch.optim.Adafactor`, on tlx_optim's kernels.

    Example:
        >>> import torch, tlx_optim.torch as optim
        >>> w = torch.ones(2, requires_grad=True)
        >>> optimizer = optim.Adafactor([w], lr=0.1)
        >>> w.sum().backward()
        >>> optimizer.step()
        >>> w.detach()
        tensor([0.9000, 0.9000])
    """

    def __init__(
        self,
        params: Params,
        lr: Rate = 0.01,
        beta2_decay: float = -0.8,
        eps: tuple[float | None, float] = (None, 0.001),
        d: float = 1.0,
        weight_decay: float = 0.0,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        split: int | tuple[int, ...] = 1,
        **options: Unpack[DropInOptions],
    ) -> None:
        self._build(locals())


class Muon(DropIn, getattr(torch.optim, "Muon", Optimizer)):  # type: ignore[misc]
    """`torch.optim.Muon`, which also takes weights that have other than two axes.

    It iterates in bfloat16, as torch does, on a device that has instructions for it. Elsewhere it
    iterates in float32, and for float64 weights in float64. `ns_dtype` overrides that.

    Pass the model as `params`, or groups with `use_muon`. All that is no hidden matrix then gets
    AdamW, with `betas` and `adamw_eps`.

    Example:
        >>> import torch, tlx_optim.torch as optim
        >>> model = torch.nn.Linear(4, 4)
        >>> optimizer = optim.Muon(model, lr=0.02)
        >>> model(torch.ones(4)).sum().backward()
        >>> optimizer.step()
        >>> list(optimizer.state[model.weight])
        ['momentum_buffer']
        >>> sorted(optimizer.state[model.bias])
        ['exp_avg', 'exp_avg_sq', 'step']
    """

    def __init__(
        self,
        params: Params,
        lr: Rate = 0.001,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: Triple | Sequence[Triple] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        split: int | tuple[int, ...] = 1,
        maximize: bool = False,
        adamw_eps: float = 1e-8,
        use_muon: bool | None = None,
        ns_dtype: str | None = "auto",
        betas: tuple[float, float] = (0.9, 0.999),
        **options: Unpack[DropInOptions],
    ) -> None:
        if not hasattr(torch.optim, "Muon"):
            raise RuntimeError(
                f"{versions.shortfall('tlx_optim.torch.Muon', 'torch', '2.9')}. With torch's "
                "defaults, it is tlx_optim.to_native(tlx_optim.Muon(weight_decay=0.1, "
                'scale="original", params=model))'
            )
        self._build(locals())

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        is_adamw = isinstance(param_group, dict) and param_group.get("use_muon") is False
        if is_adamw and "eps" in param_group:  # Elsewhere that is the iteration's.
            param_group.setdefault("adamw_eps", param_group["eps"])
        super().add_param_group(param_group)

    def _set_up(self, params: Params, values: dict[str, Any]) -> None:
        # torch's constructor checks the arguments, but would refuse those weights.
        Optimizer.__init__(self, params, torch.optim.Muon([torch.empty(0, 0)], **values).defaults)


class Momentum(DropIn, kind=tlx_optim.Momentum):
    """`tlx_optim.Momentum` as a `torch.optim.Optimizer`.

    Example:
        >>> import torch, tlx_optim.torch as optim
        >>> w = torch.ones(2, requires_grad=True)
        >>> optimizer = optim.Momentum([w], lr=0.1, momentum=0.9)
        >>> w.sum().backward()
        >>> optimizer.step()
        >>> w.detach()
        tensor([0.9000, 0.9000])
    """

    def __init__(
        self,
        params: Params,
        lr: Rate = 0.001,
        momentum: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        *,
        dampening: float = 0.0,
        **options: Unpack[CommonArguments],
    ) -> None:
        self._build(locals())


class Ftrl(DropIn, kind=tlx_optim.Ftrl):
    """`tlx_optim.Ftrl` as a `torch.optim.Optimizer`.

    Example:
        >>> import torch, tlx_optim.torch as optim
        >>> w = torch.ones(2, requires_grad=True)
        >>> optimizer = optim.Ftrl([w], lr=0.1)
        >>> w.sum().backward()
        >>> optimizer.step()
        >>> w.detach()
        tensor([0.6031, 0.6031])
    """

    def __init__(
        self,
        params: Params,
        lr: Rate = 0.001,
        lr_power: float = -0.5,
        initial_accumulator_value: float = 0.1,
        l1_regularization_strength: float = 0.0,
        l2_regularization_strength: float = 0.0,
        beta: float = 0.0,
        l2_shrinkage_regularization_strength: float = 0.0,
        weight_decay: float = 0.0,
        **options: Unpack[CommonArguments],
    ) -> None:
        self._build(locals())


class Adan(DropIn, kind=tlx_optim.Adan):
    """`tlx_optim.Adan` as a `torch.optim.Optimizer`.

    Example:
        >>> import torch, tlx_optim.torch as optim
        >>> w = torch.ones(2, requires_grad=True)
        >>> optimizer = optim.Adan([w], lr=0.1, betas=(0.98, 0.92, 0.99))
        >>> w.sum().backward()
        >>> optimizer.step()
        >>> w.detach()
        tensor([0.9000, 0.9000])
    """

    def __init__(
        self,
        params: Params,
        lr: Rate = 0.001,
        betas: tuple[float, float, float] = (0.98, 0.92, 0.99),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        max_grad_norm: float = 0.0,
        no_prox: bool = False,
        **options: Unpack[CommonArguments],
    ) -> None:
        self._build(locals())


class AdanBelief(Adan, kind=tlx_optim.AdanBelief):
    """`tlx_optim.AdanBelief` as a `torch.optim.Optimizer`.

    Example:
        >>> import torch, tlx_optim.torch as optim
        >>> w = torch.ones(2, requires_grad=True)
        >>> optimizer = optim.AdanBelief([w], lr=0.1)
        >>> w.sum().backward()
        >>> optimizer.step()
        >>> w.detach()
        tensor([0.8980, 0.8980])
    """


class Lamb(DropIn, kind=tlx_optim.Lamb):
    """`tlx_optim.Lamb` as a `torch.optim.Optimizer`.

    Example:
        >>> import torch, tlx_optim.torch as optim
        >>> w = torch.ones(2, requires_grad=True)
        >>> optimizer = optim.Lamb([w], lr=0.1)
        >>> w.sum().backward()
        >>> optimizer.step()
        >>> w.detach()
        tensor([0.9000, 0.9000])
    """

    def __init__(
        self,
        params: Params,
        lr: Rate = 0.001,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        *,
        trust_ratio: bool = True,
        **options: Unpack[CommonArguments],
    ) -> None:
        self._build(locals())


class LARS(DropIn, kind=tlx_optim.LARS):
    """`tlx_optim.LARS` as a `torch.optim.Optimizer`.

    Example:
        >>> import torch, tlx_optim.torch as optim
        >>> w = torch.ones(2, requires_grad=True)
        >>> optimizer = optim.LARS([w], lr=1.0, trust_coefficient=0.1)
        >>> w.sum().backward()
        >>> optimizer.step()
        >>> w.detach()
        tensor([0.9000, 0.9000])
    """

    def __init__(
        self,
        params: Params,
        lr: Rate = 0.001,
        momentum: float = 0.9,
        trust_coefficient: float = 0.001,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        nesterov: bool = False,
        trust_ratio: bool = True,
        **options: Unpack[CommonArguments],
    ) -> None:
        self._build(locals())


class Lion(DropIn, kind=tlx_optim.Lion):
    """`tlx_optim.Lion` as a `torch.optim.Optimizer`.

    Example:
        >>> import torch, tlx_optim.torch as optim
        >>> w = torch.ones(2, requires_grad=True)
        >>> optimizer = optim.Lion([w], lr=0.1, betas=(0.9, 0.99))
        >>> w.sum().backward()
        >>> optimizer.step()
        >>> w.detach()
        tensor([0.9000, 0.9000])
    """

    def __init__(
        self,
        params: Params,
        lr: Rate = 0.0001,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0.0,
        **options: Unpack[CommonArguments],
    ) -> None:
        self._build(locals())


class ScheduleFreeAdamW(DropIn, kind=tlx_optim.ScheduleFreeAdamW):
    """`tlx_optim.ScheduleFreeAdamW` as a `torch.optim.Optimizer`. Evaluate after `eval()`.

    Example:
        >>> import torch, tlx_optim.torch as optim
        >>> w = torch.ones(2, requires_grad=True)
        >>> optimizer = optim.ScheduleFreeAdamW([w], lr=0.1)
        >>> w.sum().backward()
        >>> optimizer.step()
        >>> w.detach()
        tensor([0.9000, 0.9000])
    """

    def __init__(
        self,
        params: Params,
        lr: Rate = 0.0025,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        warmup_steps: int = 0,
        **options: Unpack[CommonArguments],
    ) -> None:
        self._build(locals())


class AdEMAMix(DropIn, kind=tlx_optim.AdEMAMix):
    """`tlx_optim.AdEMAMix` as a `torch.optim.Optimizer`.

    Example:
        >>> import torch, tlx_optim.torch as optim
        >>> w = torch.ones(2, requires_grad=True)
        >>> optimizer = optim.AdEMAMix([w], lr=0.1, betas=(0.9, 0.999, 0.9999))
        >>> w.sum().backward()
        >>> optimizer.step()
        >>> w.detach().round(decimals=2)
        tensor([0.9000, 0.9000])
    """

    def __init__(
        self,
        params: Params,
        lr: Rate = 0.001,
        betas: tuple[float, float, float] = (0.9, 0.999, 0.9999),
        alpha: float = 5.0,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        eps_root: float = 0.0,
        warmup_steps: int = 0,
        **options: Unpack[CommonArguments],
    ) -> None:
        self._build(locals())


class Prodigy(DropIn, kind=tlx_optim.Prodigy):
    """`tlx_optim.Prodigy` as a `torch.optim.Optimizer`. Each group shows the estimate as "d".

    Example:
        >>> import torch, tlx_optim.torch as optim
        >>> w = torch.ones(2, requires_grad=True)
        >>> optimizer = optim.Prodigy([w], safeguard_warmup=True)
        >>> w.sum().backward()
        >>> optimizer.step()
        >>> optimizer.param_groups[0]["d"]
        1e-06
    """

    def __init__(
        self,
        params: Params,
        lr: Rate = 1.0,
        betas: tuple[float, float] = (0.9, 0.999),
        beta3: float | None = None,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        decouple: bool = True,
        use_bias_correction: bool = False,
        safeguard_warmup: bool = False,
        d0: float = 1e-6,
        d_coef: float = 1.0,
        growth_rate: float = math.inf,
        **options: Unpack[CommonArguments],
    ) -> None:
        self._build(locals())
