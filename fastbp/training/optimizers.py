"""Optimizers. Each updates all parameters in one pass, after the gradients have been found finite."""

import array
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any, ClassVar
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import ArrayLike

from fastbp.checks import flag, real_number
from fastbp.engine import parts_for
from fastbp.gradient_guard import SquaredNorm, explain, guard_gradients, stretches
from fastbp.kernels import copying, updates
from fastbp.model import checked_arrays
from fastbp.network import Network
from fastbp.parts import Part
from fastbp.passes.reductions import LINE
from fastbp.runtime.layout import aligned_zeros
from fastbp.runtime.plan import STEP, Block, Label, Plan
from fastbp.runtime.program import Program
from fastbp.runtime.segment import Stopped
from fastbp.runtime.symbols import Reference, address, null, reference
from fastbp.training.optimizer_state import OptimizerState

UPDATE_WORK = 16  # updating a weight takes about as long as this many multiply-adds
NO_NORM = SquaredNorm(null(np.float64), 0)

Schedule = Callable[[int], float]
Moment = Callable[[str, Any], Reference]  # by name; null unless the second argument is true


def _betas(value: Any, name: str) -> tuple[float, ...]:
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise ValueError(f"betas must be two numbers, got {value!r}")
    return tuple(real_number(beta, name, 0, 1, strict="most") for beta in value)


def _schedule(value: Any, name: str) -> Schedule | None:
    if value is not None and not callable(value):
        raise ValueError(f"schedule must be a function from the step to a factor on lr, got {value!r}")
    return value


CHECKS: dict[str, Callable[[Any, str], Any]] = {
    **dict.fromkeys(("lr", "weight_decay", "eps", "momentum"), partial(real_number, least=0)),
    **dict.fromkeys(("dampening", "alpha"), partial(real_number, least=0, most=1)),
    **dict.fromkeys(("nesterov", "centered"), flag),
    "betas": _betas,
    "schedule": _schedule,
    "clip_norm": lambda value, name: value if value is None else real_number(value, name, 0, strict="least"),
}


@dataclass(eq=False)
class Optimizer(Part):
    """Settings may be changed between steps. State is kept for each network that it is used on.

    `clip_norm` scales the gradients down to that global norm. `schedule(step)` gives a factor on `lr`.
    """

    lr: float = 1e-3
    _: KW_ONLY
    clip_norm: float | None = None
    schedule: Schedule | None = None

    def __post_init__(self) -> None:
        self.revision: object  # a new one whenever a setting changes
        self._states: WeakKeyDictionary[Network, OptimizerState] = WeakKeyDictionary()

    def __setattr__(self, name: str, value: Any) -> None:
        vars(self)[name] = CHECKS[name](value, name) if name in CHECKS else value
        if name not in ("lr", "schedule"):  # the other settings are built into plans
            vars(self)["revision"] = object()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_states": dict(self._states)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _states=WeakKeyDictionary(state["_states"]))

    def state(self, net: Network) -> OptimizerState:
        if (state := self._states.get(net)) is None:
            state = self._states[net] = OptimizerState(net.engine.model)
        return state

    def prepare(self, net: Network, names: tuple[str, ...], steps: int) -> tuple[Any, array.array]:
        """For the coming steps on these parameters: what identifies their plan, and their learning rates."""
        state = self.state(net)
        state.activate(names)
        rates = [self.rate(state, step) for step in range(steps)] if self.schedule else [self.lr] * steps
        return (self.revision, state, state.revision), array.array("d", rates)

    def rate(self, state: OptimizerState, ahead: int = 0) -> float:
        """The learning rate of the next step, or of one further ahead."""
        if self.schedule is None:
            return self.lr
        return self.lr * real_number(self.schedule(int(state.steps[0]) + ahead), "the schedule's factor", 0)

    def step(self, net: Network, gradients: Mapping[str, ArrayLike] | None = None) -> None:
        """Applies the gradients of the network's last `backward`, or the caller's own."""
        engine, model = net.engine, net.engine.model
        with engine.lock:
            flat, names = model.gradients, model.trainable
            if gradients is not None:
                flat = aligned_zeros(model.learned_size, model.dtype)
                model.fill(flat, checked_arrays(gradients, model.shapes(names), "gradients"))
            else:
                engine.gradient_handover.collect()
                if (found := engine.gradient_names()) is not names:
                    names = tuple(name for name in names if name in found)
            key, rates = self.prepare(net, names, 1)
            parts = parts_for(UPDATE_WORK * model.learned_size, engine.threads)

            def build() -> Program:
                plan = Plan(1, model.dtype, parts)
                pointer, is_checked = plan.external("gradients"), gradients is None  # by the pass that found them
                norm = NO_NORM if is_checked and not self.clip_norm else guard_gradients(plan, model, names, pointer)
                self.trace(plan, net, names, pointer, norm)
                return Program(plan)

            try:
                inputs = {"gradients": address(flat), "rates": rates.buffer_info()[0]}
                engine.revision += 1
                engine.programs.get((key, parts, gradients is None), build).run(engine.workspace, inputs)
            except Stopped as stop:
                raise FloatingPointError(f"{explain(stop, model, flat)}; no weight was changed") from None

    def trace(self, plan: Plan, net: Network, names: tuple[str, ...], gradients: Reference, norm: SquaredNorm) -> None:
        """Adds the update, for gradients that are known to be finite. The input "rates" has each step's rate."""
        model, state = net.engine.model, self.state(net)
        plan.label, rate = Label("optimizer", "update"), plan.external("rates", np.float64) + STEP
        taken = plan.buffer(1, np.int64)  # a copy, so that the count can go up while other parts still update
        plan.after(1).call(copying.copy, state.steps, taken, 1)
        plan.barrier()
        for place, missed in stretches(model, state.missed(names)):
            block = plan.after(len(place), LINE)
            first, settings = block.first + place.start, (self._coupled_decay(), self.clip_norm or 0.0)
            weights = reference(model.values) + first
            update = updates.Update(weights, gradients + first, block.count, rate, taken, missed, *settings, *norm)

            def moment(name: str, wanted: Any, first: Any = first) -> Reference:
                return state.moment(name) + first if wanted else null(plan.dtype)

            self._update(block, update, moment)
        plan.after(1).call(copying.count_up, state.steps)

    def _coupled_decay(self) -> float:
        return vars(self)["weight_decay"]

    def _update(self, block: Block, update: updates.Update, moment: Moment) -> None:
        raise NotImplementedError


@dataclass(eq=False)
class SGD(Optimizer):
    """Gradient descent, with plain or Nesterov momentum."""

    momentum: float = 0.0
    dampening: float = 0.0
    weight_decay: float = 0.0
    nesterov: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.nesterov and (self.dampening or not self.momentum):
            raise ValueError("nesterov needs a momentum above 0 and no dampening")

    def _update(self, block: Block, update: updates.Update, moment: Moment) -> None:
        settings, moved = (self.momentum, self.dampening, self.nesterov), block.loop.items * (5 if self.momentum else 3)
        block.call(updates.sgd, update, moment("velocity", self.momentum), *settings, moved=moved)


@dataclass(eq=False)
class Adam(Optimizer):
    """Adam. Its weight decay is added to the gradient."""

    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0

    corrects_eps: ClassVar[bool] = True  # whether ε is added after the second moment's bias is corrected

    def _update(self, block: Block, update: updates.Update, moment: Moment) -> None:
        moments, shrink = (moment("mean", True), moment("mean_square", True)), self.weight_decay - update.decay
        settings = *self.betas, self.eps, self.corrects_eps, shrink
        block.call(updates.adam, update, *moments, *settings, moved=block.loop.items * 7)


@dataclass(eq=False)
class AdamW(Adam):
    """Adam whose weight decay shrinks the weights directly."""

    weight_decay: float = 1e-2

    def _coupled_decay(self) -> float:
        return 0.0


@dataclass(eq=False)
class RMSprop(Optimizer):
    """Divides the gradient by the root of its running mean square."""

    lr: float = 1e-2
    alpha: float = 0.99
    eps: float = 1e-8
    weight_decay: float = 0.0
    momentum: float = 0.0
    centered: bool = False

    def _update(self, block: Block, update: updates.Update, moment: Moment) -> None:
        moments = moment("mean_square", True), moment("mean", self.centered), moment("velocity", self.momentum)
        moved = block.loop.items * (5 + 2 * self.centered + 2 * bool(self.momentum))
        block.call(updates.rmsprop, update, *moments, self.alpha, self.eps, self.momentum, moved=moved)


class GradientsOnly(Optimizer):
    """Leaves the update to someone else."""

    saved_by_name = True

    def trace(self, plan: Plan, net: Network, names: tuple[str, ...], gradients: Reference, norm: SquaredNorm) -> None:
        plan.barrier()
