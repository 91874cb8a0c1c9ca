"""Models from torchvision and timm, with which no threshold was chosen, and the calls that are timed on them."""

import copy

import timm
import torch
import torchvision

BATCH = 8, 3, 128, 128
MODELS = {
    "resnet34": torchvision.models.resnet34,
    "regnet_y_800mf": torchvision.models.regnet_y_800mf,
    "mobilenet_v3_large": torchvision.models.mobilenet_v3_large,
    "squeezenet1_1": torchvision.models.squeezenet1_1,
    "efficientnetv2_b0": lambda: timm.create_model("tf_efficientnetv2_b0"),
    "ghostnet_100": lambda: timm.create_model("ghostnet_100"),
}
USES = "train", "predict", "autocast"


def prepare(model, use, backend=None, layout=torch.contiguous_format):
    """Forward, loss and backward on a batch; or, for "predict", one sample. It works on a copy of the model."""
    model = copy.deepcopy(model).to(memory_format=layout).train(use != "predict")
    x, labels = torch.randn(BATCH).contiguous(memory_format=layout), torch.arange(BATCH[0])
    forward = torch.compile(model, backend=backend) if backend else model

    def train():
        model.zero_grad()
        with torch.autocast("cpu", enabled=use == "autocast"):
            logits = forward(x)
        torch.nn.functional.cross_entropy(logits.float(), labels).backward()

    return torch.no_grad()(lambda: forward(x[:1])) if use == "predict" else train


class Models:
    params, param_names, timeout = (list(MODELS), USES), ("model", "use"), 600

    def setup(self, name, use):
        self.call = prepare(MODELS[name](), use, "fastbp")
        self.call()

    def time_call(self, name, use):
        self.call()
