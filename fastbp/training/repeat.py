"""`Trainer.step` on batch after batch of one form, without the Python that a small network would mostly wait for."""

import array
from collections.abc import Callable
from typing import Any

import numpy as np

from fastbp.data import Rows
from fastbp.network import Network
from fastbp.runtime.segment import Stopped
from fastbp.runtime.symbols import address
from fastbp.runtime.threads import get_num_threads
from fastbp.training.datasets import Examples
from fastbp.training.loss import Loss
from fastbp.training.optimizers import Optimizer
from fastbp.training.steps import Steps


class RepeatingSteps(Steps):
    """Keeps the program of the last step, for which only the batch's addresses and the learning rate change."""

    optimizer: Optimizer

    def __init__(self, net: Network, loss: Loss, optimizer: Optimizer) -> None:
        super().__init__(net, loss, optimizer)
        self._state = optimizer.state(net)
        self._last: tuple[Any, Callable[..., None]] | None = None
        self._numbers = array.array("d", (0, 0, 0))  # the loss, its weight and the learning rate
        self._losses, self._rates = self._numbers.buffer_info()[0], self._numbers.buffer_info()[0] + 16

    def step(self, x: Any, y: Any, sample_weight: Any) -> float:
        if not (type(x) is type(y) is np.ndarray and sample_weight is None):
            return super().step(x, y, sample_weight)
        with self.net.engine.lock:
            if self._last and self._last[0] == self._form(x, y):
                try:
                    return self._repeat(self._last[1], x, y)
                except Stopped:  # nothing has changed, and an ordinary step explains why
                    pass
            examples = Examples.checked(self.net, self.loss, x, y)
            loss = self.run(examples, 0, examples.size, 1)[0]
            x_rows, y_rows = examples.x, examples.targets.y
            if x_rows.values is x and y_rows.values is y and x_rows.in_place_type and y_rows.in_place_type:
                program = self.program(examples, len(x), steps=0)[0]
                if program.is_compiled:
                    self._last = self._form(x, y), program.caller(["x", "y", "losses", "rates"])
            return loss

    def _form(self, x: np.ndarray, y: np.ndarray) -> Any:
        plan = self.optimizer.revision, self._state.revision, get_num_threads(), self.net.engine.model.frozen
        return x.shape, x.strides, x.dtype, y.shape, y.strides, y.dtype, plan

    def _repeat(self, run: Callable[..., None], x: np.ndarray, y: np.ndarray) -> float:
        engine = self.net.engine
        if self.loss.takes_logits:  # the other losses accept any targets of the right shape
            self.loss.check_targets(Rows(y, "y"), engine.model.output_shape)
        self._numbers[2] = self.optimizer.rate(self._state)
        engine.begin_step()
        run(engine.workspace.address, address(x), address(y), self._losses, self._rates)
        engine.end_step()
        return self._numbers[0]
