"""Steps in which each rank takes its share of every batch."""

import array
import os
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from fastbp.graph.ops.norms import NormaliseBatch
from fastbp.model.model import Model
from fastbp.mpi.same_data import DataComparison
from fastbp.mpi.team import Team
from fastbp.network import Network, processes
from fastbp.runtime.segment import Segment
from fastbp.training.datasets import Examples
from fastbp.training.losses import CrossEntropy
from fastbp.training.objective import Objective
from fastbp.training.optimizers import GradientsOnly, Optimizer
from fastbp.training.steps import Outputs, Steps


class Share(NamedTuple):
    """What one rank found on its rows. `means` and `weights` have an entry for each head."""

    rows: int
    means: np.ndarray
    weights: np.ndarray
    outputs: Outputs = ()
    fault: Exception | None = None


class SharedSteps(Steps):
    optimizer: Optimizer

    def __init__(self, net: Network, objective: Objective, optimizer: Optimizer, ranks: Team) -> None:
        super().__init__(net, objective, optimizer)
        no_update = GradientsOnly()
        no_update.state(net).counts = optimizer.state(net).counts  # for an error to name the step
        self._team = ranks
        self._local = Steps(net, objective, no_update)
        self.shows_progress = ranks.is_leader
        self._comparison = DataComparison(ranks)
        self._follow_leader()

    def _follow_leader(self) -> None:
        """Takes over rank 0's weights, random state and optimizer state."""
        engine, arrays, state = self.net.engine, self.net.engine.arrays, self.optimizer.state(self.net)
        with engine.lock:
            activity = f"starting on a network of {len(arrays.values)} {arrays.dtype} numbers"
            moments = self._team.meet(activity, list(state.moments))[0]
            for name in moments:
                state.moment(name)
            engine.change_weights()
            for values in (
                arrays.values,
                arrays.random_state,
                state.counts,
                *(state.moments[name] for name in moments),
            ):
                self._team.follow_leader(values)
            state.regroup()
            self._revision = engine.revision  # at which the ranks last agreed

    def agree_on(self, results: dict[str, float]) -> dict[str, float]:
        return self._team.meet("ending an epoch", results)[0]

    def run(
        self,
        examples: Examples,
        start: int,
        batch: int,
        steps: int,
        outputs: Outputs = (),
        ticks: Mapping[Segment, np.ndarray] | None = None,
    ) -> array.array:
        engine = self.net.engine
        losses = self.losses = array.array("d")
        for first in range(0, batch * steps, batch):
            # Ranks cut their runs differently, so each step must make the same exchanges.
            if any(self._team.meet("beginning a step", engine.revision != self._revision)):
                self._follow_leader()  # a script has loaded weights, or changed them by hand
            self._comparison.check(examples, start + first, batch)
            with engine.lock:
                try:
                    own_outputs = [output[first : first + batch] for output in outputs]
                    losses.extend(self._step(examples, start + first, batch, own_outputs))
                finally:
                    self._revision = engine.revision
        return losses

    def _step(self, examples: Examples, start: int, batch: int, outputs: Outputs) -> Iterable[float]:
        ranks, arrays = self._team, self.net.engine.arrays
        sharers = 1 if batch < 2 * ranks.size and self._needs_two_rows(examples.inputs.model) else ranks.size
        shares, movement = self._shares(examples, start, batch, sharers, bool(outputs))
        if not self._can_be_added(shares, bool(examples.weights)):
            shares, movement = self._shares(examples, start, batch, 1, bool(outputs))
        portions = _portions(shares)
        arrays.mark_all_rows()
        for mean, portion in ((arrays.gradients, portions[ranks.rank, 0]), (movement, shares[ranks.rank].rows / batch)):
            mean *= float(portion)
            ranks.add_up(mean)
        self.optimizer.step(self.net)
        arrays.values[arrays.learned_size :] += movement
        arrays.random_state[1] += 1
        if self.average:
            self.average.update()
        for number, output in enumerate(outputs):
            np.concatenate([share.outputs[number] for share in shares], out=output)
        means = (portions * [share.means for share in shares]).sum(axis=0)
        return np.column_stack([means, sum(share.weights for share in shares)]).ravel().tolist()

    def _needs_two_rows(self, model: Model) -> bool:
        """Whether a batch norm would find no statistics in a share of one row."""
        frozen = self.net.engine.settings.frozen
        moving = {value for name, value in model.graph.weights.items() if model.owners[name] not in frozen}
        norms = [node.inputs for node in model.graph.nodes if isinstance(node.op, NormaliseBatch)]
        return any(x.size == x.shape[-1] and variance in moving for x, *_, variance in norms)

    def _can_be_added(self, shares: list[Share], has_weights: bool) -> bool:
        """A share's gradient has one factor for all heads, and for all terms of a sum, whose weights may differ.

        And under label smoothing, a class of weight 0 still has terms, which a share of that class alone drops.
        """
        portions = _portions(shares)
        for number, (_, loss, _, _) in enumerate(self.objective.heads):
            weighted = [part for _, part in loss.parts() if isinstance(part, CrossEntropy) and part.weight is not None]
            if len(loss.parts()) > 1 and (weighted or has_weights):
                return False
            has_weightless_terms = any(part.label_smoothing for part in weighted)
            if has_weightless_terms and any(share.rows and not share.weights[number] for share in shares):
                return False
        return np.allclose(portions, portions[:, :1], rtol=1e-12, atol=0)

    def _shares(
        self, examples: Examples, start: int, batch: int, sharers: int, keeps_outputs: bool
    ) -> tuple[list[Share], np.ndarray]:
        """The first `sharers` ranks divide the batch, and each finds its gradients. Nothing else changes.

        Returns all the shares, and how far this rank's would move the running statistics.
        """
        ranks, arrays = self._team, self.net.engine.arrays
        first, stop = (batch * min(rank, sharers) // sharers for rank in (ranks.rank, ranks.rank + 1))
        statistics = arrays.values[arrays.learned_size :]
        old_statistics = statistics.copy()
        old_random_state = arrays.random_state.copy()
        try:
            arrays.random_state[0] += ranks.rank  # or every share would get the same dropout
            own = self._own_share(examples, start + first, stop - first, keeps_outputs)
            movement = statistics - old_statistics
        finally:
            statistics[:] = old_statistics
            arrays.random_state[:] = old_random_state
        shares: list[Share] = ranks.meet(f"training on rows {start} to {start + batch}", own)
        if fault := next((share.fault for share in shares if share.fault), None):
            raise fault
        return shares, movement

    def _own_share(self, examples: Examples, first: int, rows: int, keeps_outputs: bool) -> Share:
        engine, nothing = self.net.engine, np.zeros(len(self.objective.heads))
        outputs = self.new_outputs(examples, rows) if keeps_outputs else ()
        if not rows:
            step, _ = self._local.prepared(examples, 1, keeps_outputs=keeps_outputs)
            engine.begin_step()
            engine.arrays.gradients[:] = 0
            engine.found = step.found
            return Share(0, nothing, nothing, outputs)
        try:
            losses = np.array(self._local.run(examples, first, rows, 1, outputs))
        except (FloatingPointError, ValueError) as error:
            kind = FloatingPointError if isinstance(error, FloatingPointError) else ValueError
            return Share(0, nothing, nothing, fault=kind(f"on rank {self._team.rank}, {error}"))
        return Share(rows, losses[::2], losses[1::2], outputs)


def _portions(shares: list[Share]) -> np.ndarray:
    """Of each head's total weight, for each rank. With one share, that is all, even of nothing."""
    weights = np.array([share.weights for share in shares])
    totals = weights.sum(axis=0)
    portions = weights / np.where(totals, totals, 1)
    if not any(share.rows for share in shares[1:]):
        portions[0] = 1
    return portions


class Ranks(processes.Processes):
    def __init__(self, team: Team) -> None:
        self._team = team

    def shared_steps(self, net: Network, objective: Objective, optimizer: Optimizer) -> SharedSteps:
        return SharedSteps(net, objective, optimizer, self._team)

    def write_file(
        self, path: str | os.PathLike[str], description: dict[str, Any], arrays: dict[str, np.ndarray]
    ) -> None:
        """The leader writes. The others wait for the file, or get its error."""
        error = None
        try:
            if self._team.is_leader:
                super().write_file(path, description, arrays)
        except (OSError, ValueError) as problem:
            error = problem
        if error := self._team.meet("saving", error)[0]:
            raise error


def share_training() -> None:
    if (team := Team()).size > 1:
        processes.join(Ranks(team))
