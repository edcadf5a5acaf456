"""Runs a user's probe, and records what goes into and comes out of each layer."""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import islice, takewhile

import numpy as np

from tlx_optim.checkpoint.contents import Contents
from tlx_optim.checkpoint.entry import Entry
from tlx_optim.checkpoint.metadata import LayerCall, ProbeRecord, activation_key, gradient_key
from tlx_optim.common.signals import interruptibly, uninterrupted
from tlx_optim.common.warn import warn
from tlx_optim.port.probe.activations import default_tolerance, gap
from tlx_optim.weights import is_trainable

Arrays = list[np.ndarray]
#: Gets a layer's name, and its inputs or its first output.
Watcher = Callable[[str, Arrays], None]


class Probe:
    """A user's function that runs the model on one batch. Running it leaves the model as it was."""

    def __init__(self, function: Callable[[], object], contents: Contents) -> None:
        if not callable(function) or contents.models.is_model(function):
            raise TypeError(
                "probe must be a function of no arguments that runs the model on one batch, such "
                f"as lambda: model(x); got {type(function).__name__}"
            )
        if contents.container != "model":
            raise TypeError(f"a probe needs a model with layers, not a {contents.container}")
        self._function, self.contents = function, contents
        self._is_differentiable = False

    def run(self, before: Watcher, after: Watcher) -> Arrays:
        """Returns the result. The watchers see the first call of each layer that has tensors."""
        backend, owners = self.contents.backend, self.contents.owners
        started: set[str] = set()
        ended: set[str] = set()

        def start(name: str, inputs: Sequence[object]) -> None:
            if name not in started:
                started.add(name)
                # The inputs count up to the first one that holds no tensor.
                before(name, [first for (first,) in takewhile(bool, map(self._first, inputs))])

        def end(name: str, output: object) -> None:
            if name not in ended:
                ended.add(name)
                after(name, self._first(output))

        with uninterrupted(), self._running(), ExitStack() as stack:
            for name, layer in owners.items():
                stack.enter_context(
                    self.contents.models.watching(layer, partial(start, name), partial(end, name))
                )
            value = interruptibly(self._function)
        if not started and any(entry.kind or entry.parts for entry in self.contents.entries):
            raise ValueError(
                "the probe calls no layer of this model. It runs another one, or uses only the "
                "layers' tensors"
            )
        result = list(self._arrays(value))
        if not result:
            raise ValueError(f"the probe must return the model's output, got {value!r:.200}")
        is_tensor = backend.is_tensor(value) and "float" in backend.dtype(value)
        self._is_differentiable = is_tensor and result[0].size == 1
        return result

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


def record(probe: Probe, contents: Contents) -> tuple[ProbeRecord, dict[str, np.ndarray]]:
    """Returns the record of a probe for a checkpoint, and its arrays by their keys."""
    places: dict[tuple[tuple[int, ...], bytes], int] = {}
    activations: Arrays = []
    inputs: dict[str, tuple[int, ...]] = {}
    outputs: dict[str, tuple[int, ...]] = {}

    def keep(seen: dict[str, tuple[int, ...]], name: str, arrays: Arrays) -> None:
        keys = [(x.shape, hashlib.blake2b(x.reshape(-1).data).digest()) for x in arrays]
        for key, array in zip(keys, arrays):
            if key not in places:
                places[key] = len(activations)
                activations.append(array)
        seen[name] = tuple(places[key] for key in keys)

    result = probe.run(partial(keep, inputs), partial(keep, outputs))
    if any(np.isnan(array).any() for array in result):
        raise ValueError("the probe's result holds a NaN, so it can prove nothing")
    again = probe.run(lambda *_: None, lambda *_: None)
    tolerance = default_tolerance(contents.entries).most
    if any(gap(a, b, tolerance).largest > tolerance for a, b in zip(result, again)):
        raise ValueError(
            "the probe gives another result each time, so no other model could agree with it. "
            "Turn dropout off, as with model.eval(), and give it one fixed batch"
        )
    gradients = probe.gradients()
    calls = [LayerCall(name, seen, outputs.get(name, ())) for name, seen in inputs.items()]
    if has_constant_batch(calls, contents.entries, activations.__getitem__):
        warn(
            "the probe's batch has the same value everywhere, which hides mistakes such as the "
            "order of a flatten. Give it real or random data"
        )

    final: dict[str, tuple[int, ...]] = {}
    keep(final, "result", result)
    arrays = {activation_key(index): array for index, array in enumerate(activations)}
    arrays |= {gradient_key(name): gradient for name, gradient in gradients.items()}
    return ProbeRecord(
        [x.shape for x in activations], calls, final["result"], list(gradients)
    ), arrays


def has_constant_batch(
    calls: Sequence[LayerCall], entries: Sequence[Entry], activation: Callable[[int], np.ndarray]
) -> bool:
    """Returns whether the first layer, unless it is an embedding, got one value everywhere."""
    if not calls or any(x.kind == "embedding" and x.owner_name == calls[0].layer for x in entries):
        return False
    return any(x.size > 1 and x.min() == x.max() for x in map(activation, calls[0].inputs))


def _floats(array: np.ndarray) -> np.ndarray:
    if array.dtype.kind == "c":
        array = np.stack([array.real, array.imag], -1)
    return array.astype("float64" if array.dtype == "float64" else "float32", order="C")
