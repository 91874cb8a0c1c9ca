"""Models in and out."""

import tempfile
from pathlib import Path

import fastbp as fb

from .cases import Job


class Conversions:
    params, param_names, timeout, rounds = (["mlp", "resnet18"],), ("workload",), 600, 1

    def setup(self, name):
        import torch

        self.net, self.folder = Job("step", name).trainer().net, tempfile.TemporaryDirectory()
        self.module, self.example = fb.torch.to_torch(self.net), torch.zeros(1, *self.net.input_shape).movedim(-1, 1)

    def teardown(self, name):
        self.folder.cleanup()

    def time_to_torch(self, name):
        fb.torch.to_torch(self.net)

    def time_from_torch(self, name):
        fb.torch.from_torch(self.module, self.example)

    def time_onnx_export(self, name):
        fb.onnx.export(self.net, Path(self.folder.name, "model.onnx"))
