"""Schedules under Keras on TensorFlow, where no Python runs between the updates of a graph."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.ops.control_flow_util import GraphOrParentsInXlaContext

from tlx_optim.backends.tensorflow import replicas
from tlx_optim.backends.tensorflow.schedules import Schedules
from tlx_optim.interop.trainer import Driver
from tlx_optim.scalars import Traced
from tlx_optim.step.rates import GraphRate, PerUpdate, read_rates
from tlx_optim.step.settings import LearningRate


class GraphSchedules(Schedules):
    """Steps the driver's schedules once for each update that a graph makes.

    An ordinary graph calls out to Python for that, which serves any schedule. XLA cannot, so its
    graph computes the schedule's formula, and the schedule itself catches up later.
    """

    def __init__(self, driver: Driver) -> None:
        super().__init__(driver)
        #: The updates that graphs have made, and those of them that the schedules have not had.
        self._updates: Any = None
        self._lag: Any = None
        #: The schedules whose formulas the last graph holds, with their arguments at the time.
        self._computed: dict[LearningRate, str] = {}

    def updates(self) -> int:
        return 0 if self._updates is None else int(self._updates)

    def catch_up(self) -> None:
        if self._lag is None or not (lag := int(self._lag)):
            return
        self._lag.assign(0)
        self._driver.check_schedules(int(self._driver.optimizer._store.counters().iterations) - lag)
        self._driver.advance(lag)
        missed = [x for x in self._driver.schedules() if self._computed.get(x) != repr(x)]
        if missed and lag > 1:
            raise RuntimeError(
                f"the last {lag} updates did not follow lr={missed[0]!r}: Keras's step was traced "
                "before that. Call model.compile() again after setting or changing a schedule."
            )

    def rates(self, rates: Mapping[int, GraphRate], iterations: Traced) -> dict[int, Traced]:
        if self._lag is None:
            with tf.init_scope():
                self._lag = replicas.single_variable(np.int64, iterations.like)
                self._updates = replicas.single_variable(np.int64, iterations.like)
        schedules, found = self._driver.schedules(), read_rates(rates, iterations)
        needs_python = schedules or self._driver.optimizer._fronts.kept
        if needs_python and not GraphOrParentsInXlaContext(tf.compat.v1.get_default_graph()):
            return found | self._from_python(rates, iterations)
        lag, self._computed = iterations.wrap(tf.cast(self._lag, iterations.tensor.dtype)), {}
        for group, rate in rates.items():
            if rate.source in schedules:
                try:
                    found[group] = rate.ahead(lag)
                    self._computed[rate.source] = repr(rate.source)
                except TypeError as error:
                    if not self.has_callback:
                        raise TypeError(
                            f"XLA cannot compute this {type(rate.source).__name__}, which needs "
                            "Python. Compile with jit_compile=False, or with "
                            "steps_per_execution=1 pass "
                            "callbacks=[optimizer.schedule_callback] to fit()."
                        ) from error
        with tf.init_scope():
            self._driver.advance(0)  # From here on, any other step of a schedule is noticed.
        self._lag.assign_add(1)
        self._updates.assign_add(1)
        return found

    def _from_python(self, rates: Mapping[int, GraphRate], iterations: Traced) -> dict[int, Traced]:
        own = {k: rate for k, rate in rates.items() if not isinstance(rate.source, PerUpdate)}

        def read_and_advance(updates: Any, before: Any) -> Any:
            # The graph's count, as the variable may be assigned at any moment of this call.
            self.before_update(int(before))
            for origin in self._driver.optimizer._fronts.kept:
                origin._take_edits()
            values = np.array([rate.now() for rate in own.values()], np.float64)
            self._driver.advance(iterations=int(before) + 1)
            return values

        # `_updates` ties each call to the one before.
        values = tf.py_function(read_and_advance, [self._updates, iterations.tensor], tf.float64)
        with tf.control_dependencies([values]):
            self._updates.assign_add(1)
        values = tf.cast(tf.ensure_shape(values, [len(own)]), iterations.tensor.dtype)
        return {group: iterations.wrap(values[place]) for place, group in enumerate(own)}
