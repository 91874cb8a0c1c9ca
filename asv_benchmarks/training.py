"""Whole training steps."""

import numpy as np

import fastbp as fb

from .workloads import WORKLOADS


def warmed_up(name, threads=None):
    """A trainer that has taken one step, and its batch."""
    work, rng = WORKLOADS[name], np.random.default_rng(0)
    net = fb.Network(work.layers(fb), work.input_shape, seed=0, threads=threads)
    optimizer = fb.Adam(lr=1e-4) if work.optimizer == "adam" else fb.SGD(lr=1e-4, momentum=0.9)
    trainer = fb.Trainer(net, fb.MSE() if work.loss == "mse" else fb.CrossEntropy(), optimizer)
    x, outputs = rng.standard_normal((work.batch, *work.input_shape), np.float32), net.output_shape[0]
    y = rng.random((work.batch, outputs), np.float32) if work.loss == "mse" else rng.integers(outputs, size=work.batch)
    trainer.step(x, y)
    return trainer, x, y


class Step:
    params = (list(WORKLOADS),)
    param_names = ("workload",)
    timeout = 300

    def setup(self, name):
        self.trainer, self.x, self.y = warmed_up(name)

    def time_step(self, name):
        self.trainer.step(self.x, self.y)


class Denormals:
    """Weights and Adam's moments that have decayed to denormals must be as fast as any others."""

    params = ([1.0, 1e-38],)
    param_names = ("scale",)
    timeout = 300

    def setup(self, scale):
        self.trainer, self.x, self.y = warmed_up("mlp")
        net, self.trainer.optimizer.lr = self.trainer.net, 0.0
        net.load_state_dict({name: value * scale for name, value in net.state_dict().items()})
        for moment in self.trainer.optimizer.state(net).moments.values():
            moment[:] = 0.05 * scale

    def time_step(self, scale):
        self.trainer.step(self.x, self.y)
