"""Give a built-in schedule its constructor, so that each argument is declared once.

Not as a dataclass: that would put inherited arguments first, and pass its fields on to users'
subclasses.
"""

from collections.abc import Callable
from functools import partial
from inspect import Parameter, Signature
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from tlx_optim.common.arguments import flag, integer
from tlx_optim.lr.base import LRScheduler

if TYPE_CHECKING:
    from typing_extensions import dataclass_transform
else:  # Only type checkers read it, and Python 3.10 lacks it.
    dataclass_transform = lambda **_: lambda function: function  # noqa: E731

S = TypeVar("S", bound="Declared")
_ANYWHERE = Parameter.POSITIONAL_OR_KEYWORD


class Declared(LRScheduler):
    #: The parameter and the check behind each attribute.
    _declarations: ClassVar[dict[str, tuple[Parameter, Callable[..., Any]]]] = {}

    def _check_arguments(self) -> None:
        """Check the arguments against each other, and set `base_lr` if it is not one of them."""

    def _kind(self) -> str:
        """With those of the schedules among its arguments, which are read but never stepped."""
        values = [getattr(self, name, None) for name in self._declarations]
        items = [x for each in values for x in (each if isinstance(each, list) else [each])]
        parts = ", ".join(item._kind() for item in items if isinstance(item, LRScheduler))
        return super()._kind() + (parts and f"({parts})")


def argument(
    check: Callable[..., Any], *, default: Any = Parameter.empty, alias: str = "", **options: Any
) -> Any:
    """An attribute that is `check(name, value, **options)`. `alias` names its argument."""
    # Only type checkers go by kw_only: see Resumable.
    options.pop("kw_only", None)
    return partial(check, **options), default, alias


@dataclass_transform(eq_default=False, field_specifiers=(argument,))
def declared(cls: type[S]) -> type[S]:
    """The constructor takes the inherited arguments and the class's own, then Resumable's."""
    inherited = [getattr(base, "_declarations", {}) for base in reversed(cls.__bases__)]
    cls._declarations = declarations = {k: v for each in inherited for k, v in each.items()}
    for attribute, annotation in cls.__annotations__.items():
        check, default, alias = vars(cls)[attribute]
        delattr(cls, attribute)
        parameter = Parameter(alias or attribute, _ANYWHERE, default=default, annotation=annotation)
        declarations[attribute] = parameter, check
    parameters = [parameter for parameter, _ in declarations.values()]
    parameters.sort(key=lambda parameter: parameter.name in ("last_epoch", "verbose"))
    signature = Signature([Parameter("self", _ANYWHERE), *parameters], return_annotation="None")

    def __init__(self: S, *args: Any, **kwargs: Any) -> None:
        try:
            given = signature.bind(self, *args, **kwargs).arguments
        except TypeError as error:
            raise TypeError(f"{cls.__name__}(): {error}") from None
        self.last_epoch, self.verbose = -1, False
        for attribute, (each, check) in declarations.items():
            setattr(self, attribute, check(each.name, given.get(each.name, each.default)))
        self._check_arguments()
        super(Declared, self).__init__(self.base_lr, self.last_epoch, self.verbose)

    __init__.__signature__ = signature  # type: ignore[attr-defined]
    cls.__init__ = __init__  # type: ignore[method-assign, assignment]
    return cls


@declared
class Resumable(Declared):
    # These may come by position too, but only kw_only makes a type checker put them last.
    last_epoch: int = argument(integer, at_least=-1, default=-1, kw_only=True)
    verbose: bool = argument(flag, default=False, kw_only=True)
