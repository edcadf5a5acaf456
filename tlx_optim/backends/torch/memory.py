"""Where torch's tensors lie, and whether they have moved."""

import ctypes
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cache
from itertools import chain
from operator import add
from typing import Any

import numpy as np
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from tlx_optim.backends import strides
from tlx_optim.backends.torch import private, shards
from tlx_optim.backends.torch.shards import any_sharded
from tlx_optim.common.aliases import Gradient, Grads, Tensor, Weight, Weights
from tlx_optim.interface.backend import Backend, attributes

_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_DATA_PTR, _IS_CONTIGUOUS = torch.Tensor.data_ptr, torch.Tensor.is_contiguous
#: Elsewhere `data_ptr()` need not be an address. On Apple's MPS it is the handle of a buffer.
_WITH_ADDRESSES = ("cpu", "cuda")


def _holds_its_values(tensor: Tensor) -> bool:
    """False for a negated view, and for a lazy tensor such as XLA's, which has no memory."""
    return not tensor.is_neg() and bool(tensor.data_ptr() or not tensor.numel())


def is_freed(tensor: Tensor) -> bool:
    """Whether its storage is too short. Autograd's zero gradients have none, but can be read."""
    if type(tensor) not in _PLAIN_TYPES or tensor.layout != torch.strided:
        return False
    if not tensor.numel() or private.is_zero_tensor(tensor):
        return False
    if tensor.is_contiguous():
        end = tensor.storage_offset() + tensor.numel()
    else:
        end = strides.extent(tensor.storage_offset(), tensor.shape, tensor.stride(), 1)[1]
    return tensor.untyped_storage().nbytes() < end * tensor.element_size()


class TorchMemory(Backend):
    has_addresses = True

    def weight_fault(self, tensor: Tensor) -> str | None:
        if not tensor.is_leaf:
            return "is the result of an operation, not a leaf tensor, so an update would be lost"
        if tensor.layout != torch.strided or tensor.is_meta:
            return "is not a dense tensor with storage"
        if shards.is_sharded(tensor):
            return shards.weight_fault(self, tensor)
        if is_freed(tensor):
            return "has had its storage freed, or cut short"
        if private.is_flattened_by_fsdp1(tensor):
            return "belongs to FullyShardedDataParallel, which hides its shape: use fully_shard"
        if tensor.is_inference() and not torch.is_inference_mode_enabled():
            return "was made in inference mode, and cannot be updated outside it"
        return (
            None if tensor.is_contiguous() else strides.self_overlap(tensor.shape, tensor.stride())
        )

    def gradient_fault(self, grad: Gradient, weight: Weight) -> str | None:
        if is_freed(grad):
            return "has no storage"
        fault = shards.gradient_fault(grad, weight) if any_sharded([grad, weight]) else None
        return fault or super().gradient_fault(grad, weight)

    def fingerprint(self, weights: Weights, grads: Grads) -> object:
        # A weight that changes device gets a new address, so its device need not be read.
        traits = (
            attributes(weights, "shape", "dtype", "requires_grad"),
            attributes(grads, "shape", "dtype", "device"),
            list(map(torch.Tensor.is_neg, grads)),
        )
        if any_sharded(weights):
            weights = [shards.local(each) if shards.is_sharded(each) else each for each in weights]
        else:
            # Sparse tensors are not contiguous, and some raise when asked.
            with suppress(RuntimeError):
                if all(map(_IS_CONTIGUOUS, (*weights, *grads))):
                    return traits, self.addresses(weights), self.storage_ends(weights)
        return (
            traits,
            list(map(self._placement, weights)),
            [self._placement(g, False) for g in grads],
        )

    def watch(
        self, weights: Weights, slots: Sequence[Tensor], grads: Grads
    ) -> Callable[[Grads], bool]:
        tensors = [*weights, *grads]
        are_plain = all(type(x) in _PLAIN_TYPES and x.layout == torch.strided for x in tensors)
        same_traits = private.traits_guard(tensors) if are_plain else None
        if same_traits is None:
            return super().watch([*weights, *slots], (), grads)
        # A slot that no user holds moves only with its storage, which is quicker to ask. A storage
        # that has been cut short may have its old address.
        storages_stay = watch_storages([*weights, *slots])
        addresses_stay, expected = watch_addresses(weights), self.fingerprint(weights, grads)
        return lambda later: (
            (same_traits(*weights, *later) or self.fingerprint(weights, later) == expected)
            and addresses_stay()
            and storages_stay()
        )

    def _placement(self, tensor: Tensor, with_address: bool = True) -> Any:
        if tensor.layout != torch.strided:
            return tensor.layout
        return (
            tensor.stride(),
            tensor.device,
            with_address and (self.extent(tensor), is_freed(tensor)),
        )

    def irregularity(self, weight: Weight) -> str | None:
        if type(weight) not in _PLAIN_TYPES:
            return f"the weight is a {type(weight).__name__}, a subclass of Tensor"
        if not _holds_its_values(weight):
            return "the weight's memory does not hold its values"
        is_gapless = weight.is_contiguous() or strides.is_gapless(weight.shape, weight.stride())
        return None if is_gapless else strides.GAPS

    def is_row_major(self, weight: Weight) -> bool:
        weight = shards.local(weight) if shards.is_sharded(weight) else weight
        return type(weight) in _PLAIN_TYPES and weight.is_contiguous()

    def align(self, tensor: Tensor, weight: Weight) -> Tensor:
        if shards.is_sharded(tensor) and tensor.placements == getattr(weight, "placements", None):
            own = shards.local(tensor)
            aligned = self.align(own, shards.local(weight))
            return tensor if aligned is own else shards.as_shard_of(weight, aligned)
        if self.irregularity(weight):
            return tensor.to(weight.device)
        if type(tensor) in _PLAIN_TYPES and tensor.device == weight.device and not tensor.is_neg():
            own, wanted = tensor.stride(), weight.stride()
            if own == wanted or strides.same_order(weight.shape, own, wanted):
                return tensor
        return torch.empty_like(weight, dtype=tensor.dtype).copy_(tensor)

    def has_views(self, tensor: Tensor) -> bool:
        # Dynamo's tensors pass for plain ones, but a compiler plans its own memory.
        is_plain = type(tensor) in _PLAIN_TYPES and not torch.compiler.is_compiling()
        return is_plain and _holds_its_values(tensor)

    def has_address(self, tensor: Tensor) -> bool:
        return ("cpu" if tensor.is_cpu else tensor.device.type) in _WITH_ADDRESSES

    def addresses(self, tensors: Sequence[Tensor]) -> list[int]:
        return list(map(_DATA_PTR, tensors))

    def storage_ends(self, tensors: Sequence[Tensor]) -> list[int]:
        storages, kind = list(map(torch.Tensor.untyped_storage, tensors)), torch.UntypedStorage
        return list(map(add, map(kind.data_ptr, storages), map(kind.nbytes, storages)))

    def extent(self, tensor: Tensor) -> tuple[int, int] | None:
        tensor = shards.local(tensor) if shards.is_sharded(tensor) else tensor
        if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            return None  # It may wrap other tensors, and have no memory of its own.
        if not tensor.numel():
            return None  # This rank's shard of a weight may be empty.
        item = tensor.element_size()
        if self.has_address(tensor):
            start = tensor.data_ptr()
        elif is_freed(tensor):
            return None
        else:
            start = stand_in_address(tensor.untyped_storage()) + tensor.storage_offset() * item
        if tensor.is_contiguous():
            return start, start + tensor.numel() * item
        return strides.extent(start, tensor.shape, [step * item for step in tensor.stride()], item)

    mark_written = staticmethod(torch.autograd.graph.increment_version)

    def drop_caches(self, weights: Weights) -> None:
        torch.clear_autocast_cache()
        if any_sharded(weights):
            shards.reshard_all()

    def copies(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        if all(type(each) in _PLAIN_TYPES for each in tensors):
            return private.foreach_mul(tensors, 1)
        return super().copies(tensors)

    def thread_count(self) -> int:
        return torch.get_num_threads()


#: Fewer words than any release's object has: a table, counts, a pointer with its owner, a size.
_WORDS, _WORD = 8, ctypes.sizeof(ctypes.c_void_p)
#: The same for a tensor's C++ object, and for the Python object around that.
_TENSOR_WORDS, _PYTHON_WORDS = 22, 4
#: The storages, and the tensors, from which a gather is quicker than asking each.
_MANY, _VERY_MANY = 4, 16


class _StandInAddresses:
    """Gives each storage a range of numbers of its own, above all real addresses.

    On a device that hides its addresses, these still show which tensors overlap.
    """

    def __init__(self) -> None:
        self._ranges = weakref.WeakKeyDictionary[Any, range]()
        self._free = 1 << 60

    def __call__(self, storage: Any) -> int:
        own = self._ranges.get(storage)
        if own is None or len(own) < storage.nbytes():
            own = self._ranges[storage] = range(self._free, self._free + storage.nbytes())
            self._free = own.stop
        return own.start


stand_in_address = _StandInAddresses()


def watch_storages(tensors: Sequence[Tensor]) -> Callable[[], bool]:
    """A function that tells whether the storages of `tensors` have kept address and size.

    It does not keep their memory alive, so a weight that moves off a GPU frees its memory there.

    Asking each storage through Python is a fifth of a step on small weights. So this reads them all
    in one gather, from the two words of a storage's C++ object that hold its address and size.
    """
    expected = _addresses_and_sizes(tensors)
    fields = _address_and_size_words() if len(tensors) >= _MANY else None
    if fields:
        # A weak reference keeps the C++ object readable, and not its memory.
        references = [StorageWeakRef(tensor.untyped_storage()) for tensor in tensors]
        stay = _watch_words([each.cdata for each in references], fields, expected, references)
        if stay:
            return stay
    return lambda: _addresses_and_sizes(tensors) == expected


def watch_addresses(tensors: Sequence[Tensor]) -> Callable[[], bool]:
    """A function that tells whether `tensors` start where they do now.

    For many tensors, this too reads words: the storage and the offset in each one's C++ object.
    """
    fields = _tensor_words() if len(tensors) >= _VERY_MANY else None
    if fields:
        objects, places = zip(*[(private.tensor_object(x), _place(x)) for x in tensors])
        # `swap_tensors` gives a tensor another object, and the first may then be freed.
        are_own = _watch_words(list(map(id, tensors)), fields[:1], zip(objects), tensors)
        stay = _watch_words(objects, fields[1:], places, None)
        if are_own and stay:
            storages_stay = watch_storages(tensors)
            return lambda: are_own() and stay() and storages_stay()
    expected = list(map(_DATA_PTR, tensors))
    return lambda: list(map(_DATA_PTR, tensors)) == expected


def _watch_words(
    objects: Sequence[int], fields: list[int], expected: Iterable[tuple[int, ...]], owners: object
) -> Callable[[], bool] | None:
    """A function that tells whether some words of each object are `expected`, if they are now."""
    starts = np.array(objects, np.intp) // _WORD
    first, offsets = int(starts.min()), np.add.outer(starts - starts.min(), fields).ravel()
    words = _words(first * _WORD, int(offsets.max()) + 1)
    found = words[offsets]
    if found.tolist() != list(chain.from_iterable(expected)):
        return None
    as_bytes = found.tobytes()
    return lambda alive=owners: words[offsets].tobytes() == as_bytes  # type: ignore[misc]


def _addresses_and_sizes(tensors: Sequence[Tensor]) -> list[tuple[int, int]]:
    return [(x.data_ptr(), x.nbytes()) for x in map(torch.Tensor.untyped_storage, tensors)]


def _place(tensor: Tensor) -> tuple[int, int]:
    return private.storage_object(tensor.untyped_storage()), int(tensor.storage_offset())


@cache
def _address_and_size_words() -> list[int] | None:
    """Which words of a storage's C++ object hold its address and its size; None if none does."""
    storage = torch.UntypedStorage(72, device="cpu")
    words, follows = _words(private.storage_object(storage), _WORDS), np.ones((2, _WORDS), bool)
    for size in (136, 264):
        storage.resize_(size)
        follows &= words == np.array([[storage.data_ptr()], [size]])
    return _first_words(follows, "the layout of a storage")


@cache
def _tensor_words() -> list[int] | None:
    """The word of a tensor that holds its C++ object, and that one's for storage and offset."""
    follows = np.zeros((3, _TENSOR_WORDS), bool)
    follows[0, :_PYTHON_WORDS] = follows[1:] = True
    for offset in (13, 29):
        tensor = torch.empty(32, device="cpu")[offset:]
        own = private.tensor_object(tensor)
        follows[0, :_PYTHON_WORDS] &= _words(id(tensor), _PYTHON_WORDS) == own
        follows[1:] &= _words(own, _TENSOR_WORDS) == np.array(_place(tensor))[:, None]
    return _first_words(follows, "the layout of a tensor")


def _first_words(follows: np.ndarray, what: str) -> list[int] | None:
    if not follows.any(axis=1).all():
        private.warn_of_slower_steps(what)
        return None
    return follows.argmax(axis=1).tolist()


def _words(address: int, count: int) -> np.ndarray:
    first = np.ctypeslib.as_array((ctypes.c_ssize_t * 1).from_address(address))
    return np.lib.stride_tricks.as_strided(first, (count,), (_WORD,), writeable=False)
