"""Runs a user's probe, and records what goes into and comes out of each layer."""

import hashlib
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import islice, takewhile
from typing import NamedTuple

import numpy as np

from tlx_optim.checkpoint.contents import Contents
from tlx_optim.checkpoint.entry import Entry
from tlx_optim.checkpoint.metadata import LayerCall, ProbeRecord, activation_key, gradient_key
from tlx_optim.common.signals import interruptibly, uninterrupted
from tlx_optim.common.warn import warn
from tlx_optim.port.probe.activations import DEFAULT_TOLERANCE, gap
from tlx_optim.port.probe.stacks import ScannedLayers
from tlx_optim.weights import is_trainable

#: Later calls of a layer, such as those of a cell along a long sequence, are not watched.
_MOST_CALLS = 64
#: Weights of 0.02, which transformers starts with, give this gain at a width of 150.
_SMALL_GAIN, _FEW_LAYERS = 0.25, 8
_ABOUT_HEADS = re.compile("head|rot|rope|key_dim|d_kv")


class Call(NamedTuple):
    """A call of a layer that has tensors. `number` counts the layer's calls from 0."""

    owner: str
    number: int


Arrays = list[np.ndarray]
#: Gets a call, and its inputs or its first output.
Watcher = Callable[[Call, Arrays], None]


class Probe:
    """A user's function that runs the model on one batch. Running it leaves the model as it was."""

    def __init__(self, function: Callable[..., object], contents: Contents) -> None:
        # Equinox's `filter_jit` makes a module of a function.
        if not callable(function) or (contents.models.is_model(function) and not contents.copy):
            raise TypeError(
                "probe must be a function of no arguments that runs the model on one batch, such "
                f"as lambda: model(x); got {type(function).__name__}"
            )
        if contents.container != "model":
            raise TypeError(f"a probe needs a model with layers, not a {contents.container}")
        self._given, self.contents = function, contents
        self._function = partial(contents.copy.run, function) if contents.copy else function
        self.scanned = ScannedLayers(contents)
        self._is_differentiable = False

    @contextmanager
    def in_float32(self) -> Iterator["Probe"]:
        """Yields the probe of the model in float32, as half precision would hide most mistakes."""
        with self.contents.in_float32() as contents:
            yield Probe(self._given, contents)

    def run(self, before: Watcher, after: Watcher) -> Arrays:
        """Returns the result. The watchers see the calls of the layers that have tensors."""
        backend, counts = self.contents.backend, Counter[str]()
        #: For each layer, its calls that have not ended. None is one that is not watched.
        running: dict[str, list[Call | None]] = {name: [] for name in self.contents.owners}

        def start(name: str, inputs: Sequence[object]) -> None:
            owner = self.scanned.owner_called(name)
            call = (
                None
                if owner is None or counts[owner] == _MOST_CALLS
                else Call(owner, counts[owner])
            )
            running[name].append(call)
            if call:
                counts[call.owner] += 1
                # The inputs count up to the first one that holds no tensor.
                before(call, [first for (first,) in takewhile(bool, map(self._first, inputs))])
                self.scanned.update_called(name, call.owner)

        def end(name: str, output: object) -> None:
            call = running[name].pop()
            if call:
                after(call, self._first(output))

        with uninterrupted(), self._running(), ExitStack() as stack:
            for name, layer in self.contents.owners.items():
                stack.enter_context(
                    self.contents.models.watching(layer, partial(start, name), partial(end, name))
                )
            value = interruptibly(self._function)
        if not counts and any(entry.kind or entry.parts for entry in self.contents.entries):
            cause = "calls them only under vmap or grad, which hide their values"
            if self.contents.copy:
                cause = "does not run the model that it is given, as lambda model: model(x) does"
            raise ValueError(
                "the probe calls no layer of this model. It runs another one, uses only the "
                f"layers' tensors, or {cause}"
            )
        result = list(self._arrays(value))
        if not result:
            raise ValueError(f"the probe must return the model's output, got {value!r:.200}")
        is_tensor = backend.is_tensor(value) and "float" in backend.dtype(value)
        self._is_differentiable = is_tensor and result[0].size == 1
        return result

    def head_numbers(self) -> tuple[int, ...]:
        """Returns the layers' integers that may be the count or the size of attention's heads."""
        found = set()
        for layer in self.contents.models.layers(self.contents.model).values():
            for holder in layer, getattr(layer, "config", None):
                own = getattr(holder, "__dict__", {}).items()
                found |= {x for name, x in own if type(x) is int and _ABOUT_HEADS.search(name)}
        for entry in self.contents.entries:  # A projection may have an axis for its heads.
            if any(part.kind == "dense" for part in (entry.member or entry).parts):
                found.update((entry.member or entry).model_shape[1:][-2:])
        return tuple(sorted(found))

    def gradients(self) -> dict[str, np.ndarray]:
        """Returns each trainable weight's gradient by its name, if the result was one number."""
        contents, backend = self.contents, self.contents.backend
        trained = (x for x in contents.entries if is_trainable(backend, contents.params[x.name]))
        weights = {entry.name: contents.tensor(entry) for entry in trained if not entry.buffer}
        if not (self._is_differentiable and weights):
            return {}
        with uninterrupted(), self._running():
            differentiate = backend.gradients
            _, grads = interruptibly(differentiate, self._function, list(weights.values()))
        dense = {
            name: backend.densify(grad, weight) if backend.is_sparse(grad) else grad
            for (name, weight), grad in zip(weights.items(), grads)
            if grad is not None
        }
        return {name: _floats(backend.to_numpy(grad)) for name, grad in dense.items()}

    @contextmanager
    def _running(self) -> Iterator[None]:
        """Puts the model's buffers back afterwards. The caller must hold off signals meanwhile."""
        contents, backend = self.contents, self.contents.backend
        self.scanned.begin_pass()
        held = list(contents.models.buffers(contents.model))
        tensors = [tensor for *_, tensor in held]
        tensors += [contents.tensor(entry) for entry in contents.entries if entry.buffer]
        values = [(x, backend.to_numpy(x)) for x in {id(x): x for x in tensors}.values()]
        try:
            with contents.models.probing(), contents.models.unfused(contents.model):
                yield
        finally:
            for layer, name, tensor in held:
                now = getattr(layer, name)
                # A buffer that has grown is a cache, whose size the layer has noted elsewhere.
                if now is not tensor and getattr(now, "shape", None) == tensor.shape:
                    setattr(layer, name, tensor)
            for tensor, value in values:
                if not np.array_equal(backend.to_numpy(tensor), value):
                    backend.write(tensor, value)

    def _first(self, value: object) -> Arrays:
        return list(islice(self._arrays(value), 1))

    def _arrays(self, value: object) -> Iterator[np.ndarray]:
        backend = self.contents.backend
        tensor = backend.unwrap(value)
        if backend.is_tensor(tensor):
            value = np.asarray(backend.to_numpy(tensor))
        if isinstance(value, np.ndarray | np.number | float | int):
            if np.asarray(value).dtype.kind in "biufc":
                yield _floats(np.asarray(value))
        elif isinstance(value, Mapping | list | tuple):
            for item in value.values() if isinstance(value, Mapping) else value:
                yield from self._arrays(item)


def record(probe: Probe) -> tuple[ProbeRecord, dict[str, np.ndarray]]:
    """Returns the record of a probe for a checkpoint, and its arrays by their keys."""
    places: dict[tuple[tuple[int, ...], bytes], int] = {}
    activations: Arrays = []
    inputs: dict[Call, tuple[int, ...]] = {}
    outputs: dict[Call, tuple[int, ...]] = {}

    def place(array: np.ndarray) -> int:
        key = array.shape, hashlib.blake2b(array.reshape(-1).data).digest()
        if key not in places:
            places[key] = len(activations)
            activations.append(array)
        return places[key]

    def keep(seen: dict[Call, tuple[int, ...]], call: Call, arrays: Arrays) -> None:
        seen[call] = tuple(map(place, arrays))

    with probe.in_float32() as exact:
        result = exact.run(partial(keep, inputs), partial(keep, outputs))
        if any(np.isnan(array).any() for array in result):
            raise ValueError("the probe's result holds a NaN, so it can prove nothing")
        again, tolerance = exact.run(lambda *_: None, lambda *_: None), DEFAULT_TOLERANCE.most
        if any(gap(a, b, tolerance).largest > tolerance for a, b in zip(result, again)):
            raise ValueError(
                "the probe gives another result each time, so no other model could agree with it. "
                "Turn dropout off, as with model.eval(), and give it one fixed batch"
            )
        gradients = exact.gradients()
    calls = [LayerCall(call.owner, seen, outputs.get(call, ())) for call, seen in inputs.items()]
    if has_constant_batch(calls, probe.contents.entries, activations.__getitem__):
        warn(
            "the probe's batch has the same value everywhere, which hides mistakes such as the "
            "order of a flatten. Give it real or random data"
        )
    returned = tuple(map(place, result))
    arrays = {activation_key(index): array for index, array in enumerate(activations)}
    arrays |= {gradient_key(name): gradient for name, gradient in gradients.items()}
    hints = probe.head_numbers(), tuple(probe.contents.half_constants())
    shapes = [x.shape for x in activations]
    return ProbeRecord(shapes, calls, returned, list(gradients), *hints), arrays


def has_constant_batch(
    calls: Sequence[LayerCall], entries: Sequence[Entry], activation: Callable[[int], np.ndarray]
) -> bool:
    """Returns whether the first layer, unless it is an embedding, got one value everywhere."""
    if not calls or any(x.kind == "embedding" and x.owner_name == calls[0].layer for x in entries):
        return False
    return any(x.size > 1 and x.min() == x.max() for x in map(activation, calls[0].inputs))


def has_small_weights(
    calls: Sequence[LayerCall], entries: Sequence[Entry], activation: Callable[[int], np.ndarray]
) -> bool:
    """Returns whether most of a deep model's dense layers shrink their input to a small share."""
    dense = {entry.owner_name for entry in entries if entry.kind == "dense"}
    seen = (x for x in calls if x.layer in dense and x.inputs and x.outputs)
    pairs = [(activation(x.inputs[0]), activation(x.outputs[0])) for x in seen]
    shrinks = [y.std() < _SMALL_GAIN * x.std() for x, y in pairs if x.size and y.size]
    return len(shrinks) >= _FEW_LAYERS and 2 * sum(shrinks) > len(shrinks)


def _floats(array: np.ndarray) -> np.ndarray:
    if array.dtype.kind == "c":
        array = np.stack([array.real, array.imag], -1)
    return array.astype("float64" if array.dtype == "float64" else "float32", order="C")
