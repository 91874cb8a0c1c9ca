"""Optimizers. Each updates all parameters in one pass, after the gradients have been found finite."""

import array
import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, fields
from functools import partial
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastbp.kernels import copying, tables, updates
from fastbp.lowering.tables import over_rows
from fastbp.lowering.thresholds import LINE
from fastbp.network import Network
from fastbp.network.arrays import checked_arrays
from fastbp.network.gradient_guard import Marks, SquaredNorm, explain, guard_gradients, spans
from fastbp.network.pauses import Pauses
from fastbp.runtime.layout import aligned_zeros
from fastbp.runtime.loops import Label
from fastbp.runtime.plan import STEP, Plan
from fastbp.runtime.program import Program
from fastbp.runtime.segment import Stopped
from fastbp.runtime.sizing import Sizing, parts_for
from fastbp.runtime.symbols import Reference, address, null, reference
from fastbp.support.checks import flag, real_number
from fastbp.support.components import Component, Describer
from fastbp.training.averaging import no_average
from fastbp.training.optimizer_state import OptimizerState, StatesByNetwork
from fastbp.training.parameter_groups import Groups, as_dicts, checked_groups, overrides
from fastbp.training.schedules import is_built_in

UPDATE_WORK = 16  # updating a weight takes about as long as this many multiply-adds
NO_NORM = SquaredNorm(null(np.float64), 0)

Schedule = Callable[[int], float]


class Rule(NamedTuple):
    """An optimizer's kernel, the names of the moments that it takes or None for those it lacks, and its settings."""

    kernel: Callable[..., None]
    moments: tuple[str | None, ...]
    settings: tuple[Any, ...]
    decay: float = 0.0  # that is added to the gradient
    own_rate: float | None = None  # of a group, in place of `lr`

    @property
    def is_plain_descent(self) -> bool:
        """Then a weight without a gradient stays as it is."""
        return self.kernel is updates.sgd and not (self.decay or any(self.moments))


class Gradients(NamedTuple):
    flat: Reference
    norm: SquaredNorm
    marks: Marks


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
class Optimizer(Component):
    """Settings may be changed between steps. State is kept for each network that it is used on.

    `clip_norm` scales the gradients down to that global norm. `schedule(step)` gives a factor on `lr`.
    `groups` gives other settings to the parameters whose names match shell patterns, as in
    `{"*.bias": {"weight_decay": 0}, "stem.*": {"lr": 1e-5}}`. Every group that matches applies, and later ones win.
    """

    lr: float = 1e-3
    _: KW_ONLY
    clip_norm: float | None = None
    schedule: Schedule | None = None
    groups: Groups | None = None

    def __post_init__(self) -> None:
        self.revision: object  # a new one whenever a setting changes
        self._states = StatesByNetwork({}, [])

    def __setattr__(self, name: str, value: Any) -> None:
        is_built_in_optimizer = type(self).__module__ == __name__  # a subclass may have attributes of its own
        if is_built_in_optimizer and not hasattr(self, name) and not name.startswith("_"):
            settings = ", ".join(field.name for field in fields(self))
            raise AttributeError(f"{type(self).__name__} has no setting {name!r}: it has {settings}")
        if name == "groups":
            own = [field.name for field in fields(self) if field.name not in ("clip_norm", "schedule", "groups")]
            value = checked_groups(value, {setting: CHECKS[setting] for setting in own if setting in CHECKS})
        vars(self)[name] = CHECKS[name](value, name) if name in CHECKS else value
        if name not in ("lr", "schedule"):  # the other settings are built into plans
            vars(self)["revision"] = object()

    def _pickled_state(self) -> dict[str, Any]:
        settings = {key: value for key, value in vars(self).items() if key != "revision"}
        settings["groups"] = as_dicts(self.groups)
        return {**settings, "_states": dict(self._states.states), "_waiting": [*map(tuple, self._states.waiting())]}

    def _restore_pickled(self, state: dict[str, Any]) -> None:
        states = StatesByNetwork(state["_states"], state.pop("_waiting", []))
        vars(self).update(state, _states=states, revision=object())
        self.groups = state.get("groups")

    def saved_settings(self, describer: Describer) -> dict[str, Any]:
        groups = self.groups and [(pattern, [*own.items()]) for pattern, own in self.groups.items()]
        return {key: describer.plain(value) for key, value in (self.settings() | {"groups": groups or None}).items()}

    @classmethod
    def from_settings(cls, settings: dict[str, Any]) -> Component:
        if isinstance(groups := settings.get("groups"), tuple):
            settings = settings | {"groups": {pattern: dict(own) for pattern, own in groups}}
        return super().from_settings(settings)

    def state(self, net: Network) -> OptimizerState:
        return self._states.of(net)

    def state_dict(self, net: Network) -> dict[str, np.ndarray]:
        """Copies of what it remembers about this network, as arrays.

        Those are "steps" and, for each parameter, "updates/<name>" and moments such as "mean/<name>".
        """
        with net.engine.lock:
            state = self.state(net)
            for name in self._moment_names(net) if state.steps else ():
                state.moment(name)  # also those that only frozen parameters would use
            return state.to_arrays(net.engine.arrays)

    def load_state_dict(self, net: Network, state: Mapping[str, ArrayLike]) -> None:
        """Replaces all that it remembers about this network, or raises an error and changes nothing."""
        with net.engine.lock:
            self.state(net).load_arrays(net.engine.arrays, state, self._moment_names(net))

    def _moment_names(self, net: Network) -> list[str]:
        return sorted({name for rule in self._rules(net).values() for name in rule.moments if name})

    def prepare(self, net: Network, names: tuple[str, ...], steps: int) -> tuple[Any, array.array]:
        """For the coming steps on these parameters: what identifies their plan, and the `rates` of each."""
        if not names:
            net.engine.refuse_if_all_frozen()
        state = self._states.of(net)
        state.enrol(names)
        pauses = net.engine.pauses
        if self.schedule:
            rates = array.array("d", [rate for step in range(steps) for rate in self.rates(state, pauses, step)])
        else:
            rates = array.array("d", self.rates(state, pauses)) * steps
        return (self.revision, state, state.revision), rates

    def rates(self, state: OptimizerState, pauses: Pauses, ahead: int = 0) -> tuple[float, float]:
        """The learning rate and the schedule's factor, of the next step or of one further ahead."""
        factor = 1.0 if self.schedule is None else pauses.call(self.schedule, state.steps + ahead)
        if not (type(factor) is float and 0 <= factor < math.inf):  # the full check is slow beside a small step
            factor = real_number(factor, "the schedule's factor", 0)
        state.last_rate = rate = self.lr * factor
        return rate, factor

    @property
    def has_own_schedule(self) -> bool:
        """Whether the schedule is a user's function, which may depend on more than the step."""
        return self.schedule is not None and not is_built_in(self.schedule)

    def step(self, net: Network, gradients: Mapping[str, ArrayLike] | None = None) -> None:
        """Applies the gradients of the network's last `backward`, or the caller's own."""
        engine, arrays = net.engine, net.engine.arrays
        with engine.lock:
            engine.refuse_if_paused()
            flat, names = arrays.gradients, engine.trainable
            if gradients is not None:
                flat = aligned_zeros(arrays.learned_size, arrays.dtype)
                arrays.fill(flat, checked_arrays(gradients, arrays.shapes(names), "gradients"))
            else:
                engine.gradient_handover.collect()
                if (reached := engine.last_found().reached) is not names:
                    names = tuple(filter(set(reached).__contains__, names))
            key, rates = self.prepare(net, names, 1)
            parts = parts_for(UPDATE_WORK * arrays.learned_size, engine.settings.threads)
            is_checked = gradients is None  # by the pass that found them

            def build() -> Program:
                plan = Plan(Sizing.exactly(1, parts), arrays.dtype)
                pointer = plan.external("gradients")
                needs_norm = self.clip_norm or not is_checked
                norm = guard_gradients(plan, arrays, names, pointer, {}) if needs_norm else NO_NORM
                self.add_update(plan, net, names, Gradients(pointer, norm, {}), no_average(plan))
                return Program(plan)

            program = engine.programs.get((key, names, parts, is_checked), build)
            engine.change_weights()
            try:
                program.run(engine.workspace, 1, {"gradients": address(flat), "rates": rates.buffer_info()[0]})
            except Stopped as stop:
                raise FloatingPointError(f"{explain(stop, arrays, flat, names)}; no weight was changed") from None

    def _rules(self, net: Network) -> dict[str, Rule]:
        """For each parameter, with the settings of its groups."""
        rules = {}
        for name, own in overrides(self.groups, net.engine.arrays.learned).items():
            variant = object.__new__(type(self))
            vars(variant).update(vars(self), **own)
            rules[name] = variant._rule()._replace(decay=variant._coupled_decay(), own_rate=own.get("lr"))
        return rules

    def add_update(
        self, plan: Plan, net: Network, names: tuple[str, ...], gradients: Gradients, average: updates.Average
    ) -> None:
        """It awaits the checks of the gradients. The input "rates" has each step's `rates`."""
        arrays, state, rules = net.engine.arrays, self.state(net), self._rules(net)
        state.enrol(names)
        plan.label = Label("optimizer", "update")
        rates, values = plan.external("rates", np.float64) + STEP * 2, reference(arrays.values)
        counts = plan.buffer(len(state.counts), np.int64)  # a copy, so that they can go up while other parts update
        plan.split(1).call(copying.copy, state.counts, counts, len(state.counts))
        for span in spans(arrays, {name: (state.cohorts[name], rules[name]) for name in names}):
            name, rule = span.first_name, rules[span.first_name]
            rate, rate_scale = (rates, 1.0) if rule.own_rate is None else (rates + 1, rule.own_rate)
            squares, square_count = gradients.norm
            update_of = functools.partial(
                updates.Update,
                rate=rate,
                rate_scale=rate_scale,
                earlier=counts + state.places[name],
                decay=rule.decay,
                clip_norm=self.clip_norm or 0.0,
                squares=squares,
                square_count=square_count,
            )
            if name in gradients.marks and rule.is_plain_descent and average.values.is_null:
                block, rows = over_rows(plan, arrays.slots[name].shape, gradients.marks[name])
                update = update_of(
                    arrays.pointer(values, name), arrays.pointer(gradients.flat, name), 0, average=average
                )
                block.call(tables.descend_rows, update, rows, awaits_checks=True, moved=1)
                continue
            block = plan.split(span.size, LINE)
            own_average = average if average.values.is_null else average._replace(values=span.of(average.values, block))
            update = update_of(span.of(values, block), span.of(gradients.flat, block), block.count, average=own_average)
            moments = [span.of(state.moment(each), block) if each else null(plan.dtype) for each in rule.moments]
            moved = span.size * (3 + 2 * sum(map(bool, rule.moments)))
            block.call(rule.kernel, update, *moments, *rule.settings, awaits_checks=True, moved=moved)
        increments = np.zeros_like(state.counts)
        increments[[0, *(state.places[name] for name in names)]] = 1
        plan.split(1).call(copying.count_up, state.counts, increments, len(increments), awaits_checks=True)

    def _coupled_decay(self) -> float:
        return vars(self)["weight_decay"]

    def _rule(self) -> Rule:
        raise NotImplementedError


@dataclass(eq=False)
class SGD(Optimizer):
    """Gradient descent: v = momentum·v + (1 − dampening)·g, and w −= lr·v, or lr·(g + momentum·v) with `nesterov`.

    g is the gradient plus weight_decay·w. `clip_norm` limits the gradients' global norm, `schedule(step)` is a factor
    on `lr`, and `groups` gives other settings to parameters by name, as in {"*.bias": {"weight_decay": 0}}.
    """

    momentum: float = 0.0
    dampening: float = 0.0
    weight_decay: float = 0.0
    nesterov: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.nesterov and (self.dampening or not self.momentum):
            raise ValueError("nesterov needs a momentum above 0 and no dampening")

    def _rule(self) -> Rule:
        moments = ("velocity" if self.momentum else None,)
        return Rule(updates.sgd, moments, (self.momentum, self.dampening, self.nesterov))


@dataclass(eq=False)
class Adam(Optimizer):
    """w −= lr·m / (√v + eps), where m and v are unbiased running means of g and g², which decay by `betas`.

    g is the gradient plus weight_decay·w. `clip_norm` limits the gradients' global norm, `schedule(step)` is a factor
    on `lr`, and `groups` gives other settings to parameters by name, as in {"*.bias": {"weight_decay": 0}}.
    """

    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0

    corrects_eps: ClassVar[bool] = True  # whether ε is added after the second moment's bias is corrected

    def _rule(self) -> Rule:
        shrink = self.weight_decay - self._coupled_decay()
        return Rule(updates.adam, ("mean", "mean_square"), (*self.betas, self.eps, self.corrects_eps, shrink))


@dataclass(eq=False)
class AdamW(Adam):
    """`Adam`, with the same arguments, except that the decay acts directly: w −= lr·weight_decay·w."""

    weight_decay: float = 1e-2

    def _coupled_decay(self) -> float:
        return 0.0


@dataclass(eq=False)
class RMSprop(Optimizer):
    """w −= lr·g / (√v + eps), where v is a running mean of g², which decays by `alpha`.

    If `centered`, v is the variance. With `momentum`, steps add up as in `SGD`. g is the gradient plus weight_decay·w.
    `clip_norm` limits the gradients' global norm, `schedule(step)` is a factor on `lr`, and `groups` gives other
    settings to parameters by name, as in {"*.bias": {"weight_decay": 0}}.
    """

    lr: float = 1e-2
    alpha: float = 0.99
    eps: float = 1e-8
    weight_decay: float = 0.0
    momentum: float = 0.0
    centered: bool = False

    def _rule(self) -> Rule:
        moments = "mean_square", "mean" if self.centered else None, "velocity" if self.momentum else None
        return Rule(updates.rmsprop, moments, (self.alpha, self.eps, self.momentum))


class GradientsOnly(Optimizer):
    """Leaves the update to someone else."""

    saved_by_name = True

    def add_update(self, *_: Any) -> None:
        pass
