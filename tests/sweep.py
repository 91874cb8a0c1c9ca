"""Seeded random networks, each at a batch size and a thread count that stand in some awkward relation."""

from typing import NamedTuple

import numpy as np

import fastbp as fb
from fastbp.runtime import sizing
from tests.helpers import assert_all_close
from tests.networks import random_layers

MOST = 128  # rows in a batch, and threads
RATE, MOMENTUM = 0.01, 0.9
USUAL_PART_WORK = sizing.PART_WORK


def _batch_and_threads(seed, rng):
    threads = int(rng.integers(2, MOST + 1))
    batches = [
        threads - 1,
        threads * rng.uniform(0.85, 1),  # some parts would get no sample
        threads,
        threads + 1,
        threads * rng.integers(2, 5) + rng.integers(-2, 2),
        threads / rng.integers(2, 9),
        rng.integers(1, 4),
        rng.integers(1, MOST + 1),
    ]
    return int(np.clip(batches[seed % len(batches)], 1, MOST)), threads


def _dense_layers(rng):
    layers = []
    for _ in range(rng.integers(1, 4)):
        layers += [fb.Dense(int(rng.choice([3, 17, 64, 300]))), rng.choice([fb.ReLU(), fb.Tanh(), fb.LayerNorm(0.01)])]
    return [*layers, fb.Dense(4)], (int(rng.choice([5, 100, 784])),)


def _signal_layers(rng):
    layers = []
    for _ in range(rng.integers(1, 3)):
        size, dilation = int(rng.choice([1, 3, 5])), int(rng.choice([1, 2]))
        sliding = {"padding": dilation * (size // 2), "dilation": dilation, "stride": int(rng.choice([1, 1, 2]))}
        layers += [fb.Conv1d(int(rng.choice([2, 24, 40])), size, **sliding), fb.BatchNorm(0.01), fb.SiLU()]
    return [*layers, fb.MaxPool1d(2), fb.GlobalAvgPool(), fb.Dense(4)], (int(rng.integers(16, 50)), 24)


class Case(NamedTuple):
    layers: list
    seed: int
    batch: int
    threads: int
    part_work: int  # 1 gives every thread a part, however small the job
    x: np.ndarray  # one batch, and then a shorter one
    y: np.ndarray

    @staticmethod
    def of(seed):
        rng = np.random.default_rng(seed)
        batch, threads = _batch_and_threads(seed, rng)
        layers, shape = [random_layers, _dense_layers, _signal_layers][seed % 3](rng)
        rows = batch + int(rng.integers(1, batch + 1))
        x, y = rng.standard_normal((rows, *shape)), rng.integers(4, size=rows)
        return Case(layers, seed, batch, threads, int(rng.choice([1, 1, USUAL_PART_WORK])), x, y)

    def network(self, threads=None):
        return fb.Network(self.layers, self.x.shape[1:], np.float64, self.seed, threads)

    def run(self, threads):
        """What `step`, `fit`, `evaluate` and `predict` give, in turn, by name."""
        net, x, y, batch = self.network(threads), self.x, self.y, self.batch
        trainer = fb.Trainer(net, fb.CrossEntropy(), fb.SGD(RATE, momentum=MOMENTUM))
        results = {"step": trainer.step(x[:batch], y[:batch])}
        results |= {f"gradient of {name}": gradient for name, gradient in net.gradients().items()}
        results["fit"] = trainer.fit(x, y, batch_size=batch, shuffle=False, progress=False)["loss"][0]
        results["evaluate"] = trainer.evaluate(x[:batch], y[:batch])["loss"]
        results["predict"] = net.predict(x[:batch])
        return results | net.state_dict()

    def check(self, truths, monkeypatch):
        monkeypatch.setattr(sizing, "PART_WORK", self.part_work)
        assert_all_close(self.run(self.threads), truths)
