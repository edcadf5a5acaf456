"""Names for the frameworks' objects, which share no type."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

if TYPE_CHECKING:
    from typing_extensions import Unpack as Unpack
elif sys.version_info >= (3, 11):
    from typing import Unpack as Unpack
else:  # Only type checkers read `Unpack[Options]`, so on Python 3.10 any generic type will do.
    Unpack = type

#: A framework's tensor.
Tensor: TypeAlias = Any
#: A tensor that an optimizer updates in place, and knows by its identity.
Weight: TypeAlias = Any
#: A weight as users pass it: the weight itself, or a wrapper such as a Keras variable.
Param: TypeAlias = Any
#: A dense or sparse tensor, or None for a weight that the loss did not reach.
Gradient: TypeAlias = Any
#: A tensor of one element, or a function with no arguments that computes one.
Loss: TypeAlias = Tensor | Callable[[], Tensor]
#: A Python number, or a tensor of one element.
Number: TypeAlias = Any
#: A framework's model, a dict of name to weight, a tree or a list of weights, or one weight.
WeightSource: TypeAlias = Any
#: A pytree of JAX's, such as a model's parameters or the state of a chain of transformations.
Tree: TypeAlias = Any

Weights: TypeAlias = Sequence[Weight]
Params: TypeAlias = Sequence[Param]
Grads: TypeAlias = Sequence[Gradient]
Shape: TypeAlias = tuple[int, ...]
#: Numbers by name. In a graph, or where one has been measured on a device, it is a tensor.
Numbers: TypeAlias = Mapping[str, Number]
#: A number or a tensor for each scalar that a program reads.
Scalars: TypeAlias = Sequence[Number]
#: A list of tensors for each input of a program: the weights, their gradients, and each slot.
Columns: TypeAlias = Sequence[Sequence[Tensor]]
