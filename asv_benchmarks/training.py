"""Whole training steps: their time, their gain from threads, their memory, and the wait for the first."""

import subprocess
import sys
import tempfile

import fastbp as fb

from .cases import WORKLOADS, Job

TWO_STEPS = """
import os
os.environ["NUMBA_CACHE_DIR"] = {cache!r}
import numpy as np, fastbp as fb
pooled = lambda filters, padding: [fb.Conv2d(filters, 5, padding=padding), fb.ReLU(), fb.MaxPool2d(2)]
head = [fb.Flatten(), fb.Dense(120), fb.ReLU(), fb.Dense(84), fb.ReLU(), fb.Dense(10)]
trainer = fb.Trainer(fb.Network(pooled(6, 2) + pooled(16, 0) + head, (28, 28, 1)), fb.CrossEntropy(), fb.Adam())
trainer.fit(np.ones((256, 28, 28, 1), np.float32), np.zeros(256, int), progress=False)
"""


class Step:
    params, param_names, timeout = (list(WORKLOADS),), ("workload",), 600

    def setup(self, name):
        self.step = Job("step", name).prepare()
        self.step()

    def time_step(self, name):
        self.step()


class Precision:
    params, param_names = (["wide-mlp", "vgg", "resnet18"], ["exact", "full", "mixed"]), ("workload", "precision")
    timeout = 600

    def setup(self, name, precision):
        job = Job("step", name)
        self.trainer, self.batch = job.trainer(), job.data()
        self.trainer.net.precision = precision
        self.time_step(name, precision)

    def time_step(self, name, precision):
        self.trainer.step(*self.batch)


class Changes:
    """200 steps of a small network, at a mean batch size of 116."""

    params, param_names, timeout = (["nothing", "batch size", "freeze"],), ("what",), 600

    def setup(self, what):
        job = Job("step", "tiny-mlp", batch=216)
        self.trainer, (x, y) = job.trainer(), job.data()
        sizes = range(17, 217) if what == "batch size" else [116] * 200
        self.batches = [(x[:size], y[:size]) for size in sizes]
        self.time_steps(what)

    def time_steps(self, what):
        net = self.trainer.net
        for number, batch in enumerate(self.batches):
            if what == "freeze":
                (net.freeze if number % 2 else net.unfreeze)(0)
            self.trainer.step(*batch)


class Threads:
    params, param_names, timeout = (["convnet", "resnet20"], [1, 2, 4, 8]), ("workload", "threads"), 600

    def setup(self, name, threads):
        if threads > fb.get_num_threads():
            raise NotImplementedError  # which asv reads as "skip"
        self.step = Job("step", name, threads=threads).prepare()
        self.step()

    def time_step(self, name, threads):
        self.step()


class Memory:
    params, param_names, timeout = (["lenet5", "resnet18"],), ("workload",), 600

    def setup_cache(self):
        for name in self.params[0]:  # so that the compiler's memory is not counted
            Job("step", name).prepare()()

    def peakmem_step(self, name):
        Job("step", name).prepare()()


class Start:
    """From a new process to the end of two steps of LeNet-5."""

    params, param_names, timeout = (["cold", "warm"],), ("cache",), 600
    number, repeat, rounds, warmup_time = 1, 3, 1, 0

    def setup(self, cache):
        self.folder = tempfile.TemporaryDirectory()
        self.command = [sys.executable, "-c", TWO_STEPS.format(cache=self.folder.name)]
        if cache == "warm":
            self.time_two_steps(cache)

    def teardown(self, cache):
        self.folder.cleanup()

    def time_two_steps(self, cache):
        subprocess.run(self.command, check=True, capture_output=True)


class Denormals:
    """Weights and Adam's moments that have decayed to denormals must be as fast as any others."""

    params, param_names, timeout = ([1.0, 1e-38],), ("scale",), 600

    def setup(self, scale):
        self.trainer, self.batch = Job("step", "mlp").trainer(), Job("step", "mlp").data()
        self.trainer.step(*self.batch)
        net, self.trainer.optimizer.lr = self.trainer.net, 0.0
        net.load_state_dict({name: value * scale for name, value in net.state_dict().items()})
        for moment in self.trainer.optimizer.state(net).moments.values():
            moment[:] = 0.05 * scale

    def time_step(self, scale):
        self.trainer.step(*self.batch)
