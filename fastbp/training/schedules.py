"""Learning-rate schedules. A schedule is a function from the number of steps taken to a factor on the rate."""

import math
from dataclasses import dataclass
from typing import Any

from fastbp.support.checks import real_number, whole_number
from fastbp.support.components import Component


def is_built_in(schedule: object) -> bool:
    """These may be asked about any step at any time."""
    return type(schedule) in (StepLR, CosineLR, OneCycleLR, ReduceLROnPlateau)


def refuse_if_mostly_zero(schedule: Any, first_step: int, steps: int) -> None:
    """A built-in schedule that has reached 0 stays there, so the middle step tells."""
    if steps > 0 and is_built_in(schedule) and schedule(first_step + (steps - 1) // 2) == 0:
        raise ValueError(
            f"{schedule} would give a factor of 0 for over half of this fit's {steps} steps, which start at step "
            f"{first_step}. Schedules count steps, not epochs: make it last until step {first_step + steps}"
        )


def _cosine(start: float, end: float, fraction: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * min(fraction, 1))) / 2


@dataclass(frozen=True)
class StepLR(Component):
    """Multiplies the rate by `gamma` every `step_size` steps."""

    step_size: int
    gamma: float = 0.1

    def __post_init__(self) -> None:
        self._settle(step_size=whole_number(self.step_size, "step_size", most=2**62))
        self._settle(gamma=real_number(self.gamma, "gamma", 0, 1))

    def __call__(self, step: int) -> float:
        return self.gamma ** (step // self.step_size)


@dataclass(frozen=True)
class CosineLR(Component):
    """Rises in a line for `warmup_steps`, then falls along a cosine to `final_factor` at `total_steps`."""

    total_steps: int
    warmup_steps: int = 0
    final_factor: float = 0.0

    def __post_init__(self) -> None:
        self._settle(total_steps=whole_number(self.total_steps, "total_steps", most=2**62))
        self._settle(warmup_steps=whole_number(self.warmup_steps, "warmup_steps", 0, self.total_steps - 1))
        self._settle(final_factor=real_number(self.final_factor, "final_factor", 0))

    def __call__(self, step: int) -> float:
        if step < self.warmup_steps:
            return (step + 1) / self.warmup_steps
        return _cosine(1, self.final_factor, (step - self.warmup_steps) / (self.total_steps - self.warmup_steps))


@dataclass(frozen=True)
class OneCycleLR(Component):
    """Rises from lr / div_factor to the optimizer's lr, then falls to a further `final_div_factor` below the start.

    The cycle takes `total_steps`, of which the rise takes the share `pct_start`.
    """

    total_steps: int
    pct_start: float = 0.3
    div_factor: float = 25.0
    final_div_factor: float = 1e4

    def __post_init__(self) -> None:
        self._settle(total_steps=whole_number(self.total_steps, "total_steps", most=2**62))
        self._settle(pct_start=real_number(self.pct_start, "pct_start", 0, 1, strict="most"))
        for name in ("div_factor", "final_div_factor"):
            self._settle(**{name: real_number(getattr(self, name), name, 0, strict="least")})

    def __call__(self, step: int) -> float:
        peak = self.pct_start * self.total_steps - 1
        if step < peak:
            return _cosine(1 / self.div_factor, 1, step / peak)
        return _cosine(1, 1 / self.div_factor / self.final_div_factor, (step - peak) / (self.total_steps - 1 - peak))


@dataclass
class ReduceLROnPlateau(Component):
    """Multiplies the rate by `factor` when the loss has not fallen by a share `threshold` for over `patience` epochs.

    `fit` shows it the validation loss, or else the training loss. In a loop of your own, call `observe`.

    The factor never falls below `min_factor`. The other arguments are its state.
    """

    factor: float = 0.1
    patience: int = 10
    threshold: float = 1e-4
    min_factor: float = 0.0
    current: float = 1.0
    best: float | None = None
    waited: int = 0

    def __post_init__(self) -> None:
        for name in ("factor", "threshold", "min_factor", "current"):
            setattr(self, name, real_number(getattr(self, name), name, 0, 1))
        self.patience, self.waited = whole_number(self.patience, "patience", 0), whole_number(self.waited, "waited", 0)
        self.best = None if self.best is None else real_number(self.best, "best")

    def observe(self, loss: float) -> None:
        loss = real_number(loss, "the loss")
        if self.best is None or loss < self.best - abs(self.best) * self.threshold:
            self.best, self.waited = loss, 0
        elif self.waited < self.patience:
            self.waited += 1
        else:
            self.current, self.waited = max(self.current * self.factor, self.min_factor), 0

    def __call__(self, step: int) -> float:
        return self.current
