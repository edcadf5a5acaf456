"""Our state as parameters of a cell: those are what MindSpore's checkpoints save and load."""

import json
from operator import is_

import numpy as np
from mindspore import Parameter, nn

from tlx_optim.adapters.trainer import OWN_STATE, Driver
from tlx_optim.common.aliases import Tensor
from tlx_optim.interface.registry import get_backend
from tlx_optim.lr import LRScheduler
from tlx_optim.state.store import Edit, Progress

#: For a schedule's state as JSON. A parameter loads only into one of the same shape.
_SCHEDULE_BYTES = 4096
#: Before the names of the numbers of each weight and of the whole optimizer, in checkpoints.
_PER_WEIGHT, _SHARED = "tally_", "shared_"


class SavedState:
    """Keeps the slots, the counts and the schedules among an optimizer cell's parameters."""

    def __init__(self, driver: Driver) -> None:
        self._driver, self._store = driver, driver.store
        #: The parameters that hold numbers, and the values that they were last given.
        self._numbers: dict[str, Parameter] = {}
        self._shown: dict[str, np.ndarray] = {}
        self._slots: list[dict[str, Parameter]] = []
        self._slot_names: list[str] = []
        self._number_names: list[str] = []

    def show(self, edit: Edit, cell: nn.Optimizer) -> None:
        backend, store = get_backend("mindspore"), self._store
        slots = [record.slots for record in store.records.values()]
        if len(slots) != len(self._slots) or not all(map(is_, slots, self._slots)):
            self._show_slots(edit, cell)
        progress = store.progress()
        self._shown = {"counts": progress.counts}
        self._shown |= {_PER_WEIGHT + name: progress.numbers[name] for name in self._number_names}
        self._shown |= {_SHARED + name: np.array([x]) for name, x in progress.shared.items()}
        for name, schedule in self._schedules().items():
            self._shown[name] = _as_bytes(schedule)
            schedule._watch(self._show_schedules)
        for name, value in self._shown.items():
            if name in self._numbers and self._numbers[name].shape == value.shape:
                backend.write(self._numbers[name], value)
            else:
                self._numbers[name] = backend.variable(value, None)
                _register(cell, f"{OWN_STATE}.{name}", self._numbers[name])
        self._iterations = self._driver.optimizer.iterations
        backend.write(cell.global_step, np.array([self._iterations], np.int32))

    def take_edits(self, edit: Edit, global_step: Tensor) -> bool:
        """Returns whether a checkpoint has been loaded. Its slots are in place already."""
        iterations, found = int(global_step.asnumpy()[0]), self._loaded()
        if not found and iterations == self._iterations:
            return False
        if not found:
            get_backend("mindspore").write(global_step, np.array([self._iterations], np.int32))
            raise ValueError(
                f"global_step was set to {iterations} without the slots, their counts and the "
                "schedule, so it has been set back. To go on from a checkpoint of one of "
                "MindSpore's optimizers, load it into that, and pass that to tlx_optim.from_native."
            )
        for name, schedule in self._schedules().items():
            if name in found:
                schedule.load_state_dict(json.loads(found[name].tobytes()))
        numbers = {name: found[_PER_WEIGHT + name] for name in self._number_names}
        shared = {name: found[_SHARED + name].item() for name in self._store.shared_numbers()}
        loaded = Progress(found["counts"], numbers, shared, self._store.counters())
        edit.set_progress(loaded.at_iteration(iterations))
        return True

    def _loaded(self) -> dict[str, np.ndarray]:
        """The numbers, if any is not as it was shown."""
        found = {name: np.array(self._numbers[name].asnumpy()) for name in self._shown}
        return {} if all(map(np.array_equal, found.values(), self._shown.values())) else found

    def _schedules(self) -> dict[str, LRScheduler]:
        sources = {id(x): x for x in self._store.recipe.settings.lr_sources()}.values()
        schedules = [source for source in sources if isinstance(source, LRScheduler)]
        return {f"schedule_{place}": schedule for place, schedule in enumerate(schedules)}

    def _show_schedules(self) -> None:
        """Shows a schedule that the user has stepped, which may be saved before the next update."""
        driven, schedules = self._driver.schedules(), self._schedules()
        names = [x for x in schedules.keys() & self._shown.keys() if schedules[x] not in driven]
        for name in names if names and not self._loaded() else ():
            self._shown[name] = _as_bytes(schedules[name])
            get_backend("mindspore").write(self._numbers[name], self._shown[name])

    def _show_slots(self, edit: Edit, cell: nn.Optimizer) -> None:
        """Makes any missing slots too, so that a checkpoint can be loaded before the first step."""
        backend, update_of = get_backend("mindspore"), self._store.recipe.update_of
        records = edit.expose_slots()
        for name in self._slot_names:
            del cell._params[name]
        self._slot_names = []
        for record in records:
            if not record.slots and backend.is_trainable(record.weight):
                with backend.updating():
                    slots = record.fitted_slots(backend, update_of(record), record.label)
                edit.set_slots(record, slots)
            for name, slot in record.slots.items():
                self._slot_names.append(f"{OWN_STATE}.{name}.{record.weight.name}")
                _register(cell, self._slot_names[-1], slot)
        self._slots = [record.slots for record in records]
        self._number_names = sorted(
            {name for record in records for name in update_of(record).number_names}
        )


def _as_bytes(schedule: LRScheduler) -> np.ndarray:
    text = json.dumps(schedule.state_dict()).encode()
    if len(text) > _SCHEDULE_BYTES:
        raise ValueError(
            f"the state of {schedule!r} takes {len(text)} bytes, and MindSpore's checkpoints get "
            f"{_SCHEDULE_BYTES} for it"
        )
    return np.frombuffer(text.ljust(_SCHEDULE_BYTES), np.uint8).copy()


def _register(cell: nn.Optimizer, name: str, parameter: Parameter) -> None:
    parameter.name = name
    cell.insert_param_to_cell(name, parameter, check_name_contain_dot=False)
