"""Steps in which each rank takes its share of every batch."""

import array
import os
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fastbp import files
from fastbp.mpi.team import Team, team
from fastbp.network import Network
from fastbp.runtime.program import Segment
from fastbp.training.datasets import Examples
from fastbp.training.losses import Loss
from fastbp.training.optimizers import GradientsOnly, Optimizer
from fastbp.training.steps import Steps
from fastbp.training.trainer import Trainer


class Share(NamedTuple):
    """What one rank found on its rows."""

    loss: float = 0.0
    weight: float = 0.0
    outputs: np.ndarray | None = None
    fault: str = ""


class SharedSteps(Steps):
    optimizer: Optimizer

    def __init__(self, net: Network, loss: Loss, optimizer: Optimizer, ranks: Team) -> None:
        super().__init__(net, loss, optimizer)
        no_update = GradientsOnly()
        no_update.state(net).steps = optimizer.state(net).steps  # for an error to name the step
        self._team, self._local, self.shows_progress = ranks, Steps(net, loss, no_update), ranks.is_leader

    def agree_on(self, results: dict[str, float]) -> dict[str, float]:
        return self._team.meet("ending an epoch", results)[0]

    def run(
        self,
        examples: Examples,
        start: int,
        batch: int,
        steps: int,
        outputs: np.ndarray | None = None,
        ticks: Mapping[Segment, np.ndarray] | None = None,
    ) -> array.array:
        engine, losses = self.net.engine, array.array("d")
        statistics, random_state = engine.model.values[engine.model.learned_size :], engine.model.random_state
        for first in range(0, batch * steps, batch):
            with engine.lock:
                before, (seed, passes) = statistics.copy(), random_state.tolist()
                try:
                    random_state[0] += self._team.rank  # or every share would get the same dropout
                    own_outputs = None if outputs is None else outputs[first : first + batch]
                    losses.extend(self._step(examples, start + first, batch, own_outputs, statistics))
                    passes += 1
                except FloatingPointError:
                    statistics[:] = before
                    raise
                finally:
                    random_state[:] = seed, passes
        return losses

    def _own_share(self, examples: Examples, first: int, rows: int, keeps_outputs: bool) -> Share:
        outputs = np.empty((rows, *self.net.output_shape), self.net.dtype) if keeps_outputs else None
        if not rows:
            self.net.engine.begin_step()
            self.net.engine.model.gradients[:] = 0
            return Share(outputs=outputs)
        try:
            loss, weight = self._local.run(examples, first, rows, 1, outputs)
        except FloatingPointError as error:
            return Share(fault=f"on rank {self._team.rank}, {error}")
        return Share(loss, weight, outputs)

    def _step(
        self, examples: Examples, start: int, batch: int, outputs: np.ndarray | None, statistics: np.ndarray
    ) -> tuple[float, float]:
        ranks, gradients = self._team, self.net.engine.model.gradients
        first, stop = (batch * rank // ranks.size for rank in (ranks.rank, ranks.rank + 1))
        own = self._own_share(examples, start + first, stop - first, outputs is not None)
        shares: list[Share] = ranks.meet(f"training on rows {start} to {start + batch}", own)
        if fault := next((share.fault for share in shares if share.fault), None):
            raise FloatingPointError(fault)
        weight = sum(share.weight for share in shares)
        for mean, portion in ((gradients, weight and own.weight / weight), (statistics, (stop - first) / batch)):
            mean *= portion
            ranks.add_up(mean)
        self.optimizer.step(self.net)
        if outputs is not None:
            np.concatenate([np.asarray(share.outputs) for share in shares], out=outputs)
        return weight and sum(share.loss * share.weight for share in shares) / weight, weight


def _write_once(ranks: Team, path: str | os.PathLike[str], *content: Any) -> None:
    """The others wait for the file, or get the leader's error."""
    error = None
    try:
        if ranks.is_leader:
            files.write(path, *content)
    except (OSError, ValueError) as problem:
        error = problem
    if error := ranks.meet("saving", error)[0]:
        raise error


def distribute(trainer: Trainer) -> Trainer:
    """Makes this trainer share each batch among the ranks, from rank 0's weights and state on. Returns it."""
    if not isinstance(trainer, Trainer):
        raise ValueError(f"trainer must be a Trainer, got {trainer!r}")
    if (ranks := team()).size == 1:
        return trainer
    net, model, state = trainer.net, trainer.net.engine.model, trainer.optimizer.state(trainer.net)
    with net.engine.lock:
        activity = f"distributing a network of {len(model.values)} {net.dtype} numbers"
        trainer.epochs, moments = ranks.meet(activity, (trainer.epochs, list(state.moments)))[0]
        net.engine.revision += 1
        for name in moments:
            state.moment(name)
        for values in (model.values, model.random_state, state.steps, *map(state.moments.__getitem__, moments)):
            ranks.follow_leader(values)
    trainer.training_steps = SharedSteps(net, trainer.training_steps.loss, trainer.optimizer, ranks)
    net.write_file = partial(_write_once, ranks)
    return trainer
