"""Give an optimizer the signature of its rule, so that each hyperparameter is declared once."""

import dataclasses
from inspect import Parameter, Signature
from typing import Any

from tlx_optim.optimizer import Optimizer
from tlx_optim.rule import Rule
from tlx_optim.state.settings import refuse_weights_as_lr


class _RuleOptimizer(Optimizer):
    """`class Adam(RuleOptimizer, rule=AdamRule)` takes lr, the rule's positional fields,
    weight_decay and grad_clip; and by keyword the rule's other fields and the usual options.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError(f"{type(self).__name__} has no rule")

    def __init_subclass__(
        cls,
        rule: type[Rule] | None = None,
        lr: float = 0.001,
        before_grad_clip: str = "",
        **kwargs: Any,
    ) -> None:
        super().__init_subclass__(**kwargs)
        if rule is None:
            return
        fields = {x.name: x for x in dataclasses.fields(rule) if x.init and x.name != "convention"}
        signature = _signature(fields, lr, ["weight_decay", *before_grad_clip.split()])

        def __init__(self: Optimizer, *args: Any, **kwargs: Any) -> None:
            if args:
                refuse_weights_as_lr(args[0])
            try:
                given = signature.bind(self, *args, **kwargs).arguments
            except TypeError as error:
                raise TypeError(f"{cls.__name__}(): {error}") from None
            own = {name: given.pop(name) for name in fields if name in given}
            options = given.pop("options", {})
            given.setdefault("lr", lr)
            Optimizer.__init__(given.pop("self"), rule(**own), **given, **options)

        __init__.__signature__ = signature  # type: ignore[attr-defined]
        cls.__init__ = __init__  # type: ignore[method-assign]


# The underscore keeps it out of `list_optimizers()`.
RuleOptimizer = _RuleOptimizer


def _signature(fields: dict[str, dataclasses.Field[Any]], lr: float, last: list[str]) -> Signature:
    def parameter(name: str, kind: Any) -> Parameter:
        return Parameter(name, kind, default=fields[name].default, annotation=fields[name].type)

    anywhere = Parameter.POSITIONAL_OR_KEYWORD
    positional = [name for name, spec in fields.items() if not spec.kw_only] + last
    return Signature(
        [
            Parameter("self", anywhere),
            Parameter("lr", anywhere, default=lr, annotation="LearningRate"),
            *(parameter(name, anywhere) for name in positional),
            Parameter("grad_clip", anywhere, default=None, annotation="Clips"),
            *(parameter(name, Parameter.KEYWORD_ONLY) for name in fields if name not in positional),
            Parameter("options", Parameter.VAR_KEYWORD),
        ]
    )
