"""Networks for text, tables, segmentation and volumes, each at a small and a large size."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import fastbp as fb

RATE = 1e-4


def text_cnn(words, width, ids):
    h = fb.Embedding(words, width, padding_idx=0)(ids)
    found = [fb.Sequential([fb.Conv1d(width, size), fb.ReLU(), fb.GlobalMaxPool()])(h) for size in (3, 4, 5)]
    return fb.Dense(4)(fb.Dropout()(np.concatenate(found, -1)))


def tabular(categories, width, ids, numbers):
    columns = [fb.Embedding(categories, width // 16)(ids[:, column]) for column in range(10)]
    hidden = [layer for units in (width, width // 2) for layer in (fb.Dense(units), fb.ReLU(), fb.BatchNorm())]
    return fb.Sequential([*hidden, fb.Dense(4)])(np.concatenate([*columns, numbers], -1))


def u_net(width, image):
    def block(filters):
        layers = [[fb.Conv2d(filters, 3, padding=1, bias=False), fb.GroupNorm(8), fb.ReLU()] for _ in range(2)]
        return fb.Sequential([*layers[0], *layers[1]])

    def level(h, filters, below):
        h = block(filters)(h)
        if not below:
            return h
        deeper = level(fb.MaxPool2d(2)(h), 2 * filters, below - 1)
        return block(filters)(np.concatenate([h, fb.ConvTranspose2d(filters, 2, stride=2)(deeper)], -1))

    return fb.Conv2d(4, 1)(level(image, width, 2))


def volume_cnn(width, volume):
    for filters in (width, 2 * width, 4 * width):
        volume = fb.Sequential([fb.Conv3d(filters, 3, padding=1), fb.BatchNorm(), fb.ReLU(), fb.MaxPool3d(2)])(volume)
    return fb.Dense(4)(fb.GlobalAvgPool()(volume))


class Project(NamedTuple):
    """One training step with Adam. If there is an `id_limit`, the first input holds ids."""

    function: Callable[..., Any]
    shapes: list[tuple[int, ...]]
    batch: int
    id_limit: int = 0

    def network(self):
        return fb.Network(self.function, self.shapes, seed=0)

    def data(self):
        rng = np.random.default_rng(0)
        x = [rng.standard_normal((self.batch, *shape), np.float32) for shape in self.shapes]
        if self.id_limit:
            x[0] = rng.integers(self.id_limit, size=x[0].shape)
        return tuple(x), rng.integers(4, size=(self.batch, *self.network().output_shape[:-1]))

    def prepare(self):
        return partial(fb.Trainer(self.network(), fb.CrossEntropy(), fb.Adam(RATE)).step, *self.data())


PROJECTS = {
    "text-cnn small": Project(partial(text_cnn, 5000, 48), [(40,)], 32, 5000),
    "text-cnn large": Project(partial(text_cnn, 30_000, 128), [(200,)], 64, 30_000),
    "tabular small": Project(partial(tabular, 50, 128), [(10,), (6,)], 128, 50),
    "tabular large": Project(partial(tabular, 10_000, 512), [(10,), (30,)], 1024, 10_000),
    "u-net small": Project(partial(u_net, 16), [(32, 32, 1)], 8),
    "u-net large": Project(partial(u_net, 32), [(128, 128, 3)], 4),
    "3d-cnn small": Project(partial(volume_cnn, 8), [(16, 16, 16, 1)], 8),
    "3d-cnn large": Project(partial(volume_cnn, 32), [(16, 56, 56, 3)], 4),
}
