"""Steps in which each rank takes its share of every batch."""

import array
import os
from collections.abc import Mapping
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from fastbp import files
from fastbp.mpi.team import Team
from fastbp.network import Network
from fastbp.runtime.segment import Segment
from fastbp.training.datasets import Examples
from fastbp.training.loss import Loss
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
        self._follow_leader()

    def _follow_leader(self) -> None:
        """Takes over rank 0's weights, random state and optimizer state."""
        engine, model, state = self.net.engine, self.net.engine.model, self.optimizer.state(self.net)
        with engine.lock:
            activity = f"starting on a network of {len(model.values)} {model.dtype} numbers"
            moments = self._team.meet(activity, list(state.moments))[0]
            for name in moments:
                state.moment(name)
            for values in (model.values, model.random_state, state.steps, *(state.moments[name] for name in moments)):
                self._team.follow_leader(values)
            self._revision = engine.revision = engine.revision + 1  # at which the ranks last agreed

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
            # Ranks cut their runs differently, so each step must make the same exchanges.
            if any(self._team.meet("beginning a step", engine.revision != self._revision)):
                self._follow_leader()  # a script has loaded weights, or changed them by hand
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
                    random_state[:], self._revision = (seed, passes), engine.revision
        return losses

    def _own_share(self, examples: Examples, first: int, rows: int, keeps_outputs: bool) -> Share:
        outputs = np.empty((rows, *self.net.output_shape), self.net.dtype) if keeps_outputs else None
        if not rows:
            self.net.engine.begin_step()
            self.net.engine.model.gradients[:] = 0
            self.net.engine.end_step()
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


@cache
def start() -> None:
    """From now on, the ranks share each batch of every `Trainer`, and rank 0 alone prints and saves."""
    if (ranks := Team()).size > 1:
        Trainer.new_steps = staticmethod(partial(SharedSteps, ranks=ranks))
        Network.write_file = staticmethod(partial(_write_once, ranks))
