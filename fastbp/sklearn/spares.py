"""Planning a step can take longer than a whole small fit, so such a fit borrows a trainer that has its plans."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import numpy as np

from fastbp.training.trainer import Trainer

MOST_BYTES = 2**22  # of a spare's weights, and of its workspace


@lru_cache(maxsize=8)
def _shelf(_kind: Hashable) -> list[Trainer]:
    return []


def _kind_of(trainer: Trainer) -> Any:
    """All that its plans depend on."""
    net, optimizer = trainer.net, trainer.optimizer
    settings = repr({**optimizer.settings(), "lr": None})
    return net.layers, net.input_shape, net.dtype, net.engine.settings, trainer.loss, type(optimizer), settings


def _copy_state(source: Trainer, target: Trainer) -> None:
    """Into the arrays that the target has, for its plans point to them."""
    given, own = source.net.engine.arrays, target.net.engine.arrays
    target.net.engine.change_weights()
    own.values[:], own.random_state[:] = given.values, given.random_state
    target.optimizer.lr = source.optimizer.lr
    given_state, own_state = (trainer.optimizer.state(trainer.net) for trainer in (source, target))
    own_state.counts[:] = given_state.counts
    for name in {*given_state.moments, *own_state.moments}:
        own_state.moment(name)
        np.copyto(own_state.moments[name], given_state.moments.get(name, 0))


@contextmanager
def with_spare_trainer(mlp: Any) -> Iterator[None]:
    """Meanwhile a spare stands in for the estimator's trainer. A user's scorer could keep hold of it, so gets none."""
    own = mlp._trainer
    if own.net.engine.arrays.values.nbytes > MOST_BYTES or callable(mlp.scoring):
        yield
        return
    shelf = _shelf(_kind_of(own))
    try:
        spare = shelf.pop()  # in one step, for other threads may want it too
    except IndexError:
        spare = type(own)(own.net.copy(), own.loss, type(own.optimizer)(**own.optimizer.settings()))
    _copy_state(own, spare)
    mlp._trainer = spare
    try:
        yield
    finally:
        _copy_state(spare, own)
        mlp._trainer = own
        if not shelf and spare.net.engine.workspace.size <= MOST_BYTES:
            shelf.append(spare)
