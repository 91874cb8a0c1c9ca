"""`Trainer.step` on plain arrays, without the Python that a small network would mostly wait for."""

import array
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fastbp.data.rows import Rows
from fastbp.graph.values import Shape
from fastbp.network import Network
from fastbp.network.engine import Found
from fastbp.network.shortcuts import Shortcuts
from fastbp.runtime.segment import Stopped
from fastbp.runtime.symbols import address
from fastbp.training.datasets import Examples
from fastbp.training.objective import Objective
from fastbp.training.optimizers import Optimizer
from fastbp.training.steps import Steps


class _Shortcut(NamedTuple):
    call: Callable[..., None]
    found: Found | None
    output_shape: Shape


class RepeatingSteps(Steps):
    """From step to step, only the batch's size and addresses and the learning rate change."""

    optimizer: Optimizer

    def __init__(self, net: Network, objective: Objective, optimizer: Optimizer) -> None:
        super().__init__(net, objective, optimizer)
        self._engine = net.engine
        self._state = optimizer.state(net)
        self._shortcuts = Shortcuts[_Shortcut](net.engine)
        loss = objective.heads[0].loss
        # The other losses accept any targets of the right shape.
        self._check_labels = loss.target_shape if loss.takes_logits else None
        self._numbers = array.array("d", (0, 0, 0, 0))  # the loss, its weight and the optimizer's rates
        self._losses = self._numbers.buffer_info()[0]
        self._rates = self._losses + 2 * self._numbers.itemsize

    def step(self, x: Any, y: Any, sample_weight: Any) -> float:
        if not (type(x) is type(y) is np.ndarray and sample_weight is None):
            return super().step(x, y, sample_weight)
        with self._engine.lock:
            shortcut = self._shortcuts.find(self._form(x, y), (x.shape, y.shape))
            if shortcut and not (self._check_labels and self._ignores_some(y, shortcut)):
                try:
                    if not self.average:
                        return self._repeat(shortcut, x, y)
                    with self.average.changing():
                        return self._repeat(shortcut, x, y)
                except Stopped:  # nothing has changed, and an ordinary step explains why
                    pass
            examples = Examples.checked(self.net, self.objective, x, y)
            loss = self.run(examples, 0, examples.size, 1)[0]
            self._remember(examples, x, y)
            return loss

    def _form(self, x: np.ndarray, y: np.ndarray) -> Any:
        return x.strides, x.dtype, y.strides, y.dtype, self.optimizer.revision, self._state.revision

    def _remember(self, examples: Examples, x: np.ndarray, y: np.ndarray) -> None:
        model = examples.inputs.model
        is_y_as_given = any(rows.values is y and rows.in_place_type for rows in examples.targets[0].arrays)
        if examples.inputs.is_as_given(x) and is_y_as_given and not examples.weights:
            (program, found), _ = self.prepared(examples, len(x), steps=0)
            self._engine.workspace.reserve(program.workspace_size)
            if program.is_compiled:
                call = program.caller(["x", "y", "losses", "rates"])
                shortcut = _Shortcut(call, found, model.output_shapes[0] or (1,))
                self._shortcuts.add(self._form(x, y), (x.shape, y.shape), model, shortcut)

    def _ignores_some(self, y: np.ndarray, shortcut: _Shortcut) -> bool:
        """Ignored labels take a plan with weights. Bad ones raise an error."""
        assert self._check_labels
        self._check_labels(labels := Rows(y, "y"), shortcut.output_shape)
        return labels.ignored is not None

    def _repeat(self, shortcut: _Shortcut, x: np.ndarray, y: np.ndarray) -> float:
        engine = self._engine
        self._numbers[2], self._numbers[3] = self.optimizer.rates(self._state, engine.pauses)
        engine.begin_step()
        shortcut.call(engine.workspace.address, len(x), address(x), address(y), self._losses, self._rates)
        engine.found = shortcut.found
        return self._numbers[0]
