"""`Trainer.step` on batch after batch of one form, without the Python that a small network would mostly wait for."""

import array
from typing import Any

import numpy as np

from fastbp.data import Rows
from fastbp.runtime.program import Segment
from fastbp.runtime.threads import get_num_threads
from fastbp.training.datasets import Examples
from fastbp.training.optimizers import Optimizer
from fastbp.training.steps import Steps


class RepeatedStep:
    """Keeps the launch of the last step, in which only the batch's addresses and the learning rate change."""

    def __init__(self, steps: Steps, optimizer: Optimizer) -> None:
        self._steps, self._optimizer, self._engine = steps, optimizer, steps.net.engine
        self._state = optimizer.state(steps.net)
        self._key: Any = None
        self._losses, self._rate = array.array("d", (0, 0)), array.array("d", (0,))

    def _key_of(self, x: np.ndarray, y: np.ndarray) -> Any:
        engine, plan = self._engine, (self._optimizer.revision, self._state.revision, get_num_threads())
        return (
            x.shape,
            x.strides,
            x.dtype,
            y.shape,
            y.strides,
            y.dtype,
            engine.model.frozen,
            engine.workspace.address,
            plan,
        )

    def remember(self, x: Any, y: Any, examples: Examples) -> None:
        """After an ordinary step on (x, y)."""
        x_rows, y_rows, self._key = examples.x, examples.targets.y, None
        if (
            type(x) is type(y) is np.ndarray
            and x_rows.values is x
            and y_rows.values is y
            and x_rows.in_place_type
            and y_rows.in_place_type
        ):
            program = self._steps.program(examples, len(x), steps=0)[0]
            segment, *others = program.segments()
            if isinstance(segment, Segment) and not others:
                inputs = {"losses": self._losses.buffer_info()[0], "rates": self._rate.buffer_info()[0]}
                self._values, self._program = program.variables(self._engine.workspace, inputs), program
                self._launch, self._key = segment.launcher(self._values, 0, 1, 0), self._key_of(x, y)

    def step(self, x: Any, y: Any) -> float | None:
        """The loss. None means that nothing was changed, and that an ordinary step must do, or explain, the rest."""
        if not (type(x) is type(y) is np.ndarray and self._key == self._key_of(x, y)):
            return None
        engine, loss = self._engine, self._steps.loss
        if loss.takes_logits:  # the other losses accept any targets of the right shape
            loss.check_targets(Rows(y, "y"), engine.model.output_shape)
        self._values[self._program.slots["x"]], self._values[self._program.slots["y"]] = x.ctypes.data, y.ctypes.data
        self._rate[0] = self._optimizer.rate(self._state)
        engine.revision, engine.with_gradients = engine.revision + 1, engine.model.trainable
        return None if self._launch()[0] else self._losses[0]
