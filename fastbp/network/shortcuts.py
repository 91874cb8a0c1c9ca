"""Calls on plain arrays of a known form skip the checks and the planning, which take longer than a small network."""

from collections.abc import Hashable
from typing import Any

from fastbp.graph.values import Shape
from fastbp.network.engine import Engine
from fastbp.runtime.sizing import Sizing
from fastbp.runtime.threads import get_num_threads
from fastbp.support.recent import Recent

MOST_SHAPES = 512
type Shapes = tuple[Shape, ...]  # of a call's arrays


class _Known:
    """The shortcuts of one form."""

    def __init__(self) -> None:
        self.by_samples = Recent(16)  # for the shapes of single samples, their model and a shortcut for each sizing
        self.by_shapes: dict[Shapes, Any] = {}


class _Plans:
    def __init__(self) -> None:
        self.model: Any = None
        self.by_sizing: dict[Sizing, Any] = {}


class Shortcuts[Shortcut]:
    """A *form* is all that a call's plan depends on, but for its arrays' shapes and the engine's settings."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._by_form = Recent(8)
        self._key: Hashable = None
        self._known = _Known()

    def find(self, form: Hashable, shapes: Shapes) -> Shortcut | None:
        key = form, self._engine.settings, get_num_threads()
        if key != self._key:
            vars(self).update(_key=key, _known=self._by_form.get(key, _Known))  # at once, in case of Ctrl-C
        return self._known.by_shapes.get(shapes) or self._for_new_batch(shapes)

    def _plans(self, shapes: Shapes) -> _Plans:
        return self._known.by_samples.get(tuple([shape[1:] for shape in shapes]), _Plans)

    def _for_new_batch(self, shapes: Shapes) -> Shortcut | None:
        plans, by_shapes = self._plans(shapes), self._known.by_shapes
        batch, *others = {shape[0] if shape else 0 for shape in shapes}
        if others or not (batch and plans.model):
            return None
        if shortcut := plans.by_sizing.get(self._engine.sizing(plans.model, batch)):
            if len(by_shapes) == MOST_SHAPES:
                by_shapes.clear()
            by_shapes[shapes] = shortcut
        return shortcut

    def add(self, form: Hashable, shapes: Shapes, model: Any, shortcut: Shortcut) -> None:
        self.find(form, shapes)
        plans = self._plans(shapes)
        plans.model = model
        plans.by_sizing[self._engine.sizing(model, shapes[0][0])] = shortcut
