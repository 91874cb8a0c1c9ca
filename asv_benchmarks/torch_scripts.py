"""PyTorch training scripts: for the workloads, and for models in which fastbp and PyTorch take turns.

Each model's function returns it with the shape of a batch. It has ten classes.
"""

import torch
from torch import nn
from torch.nn import functional as F

import fastbp as fb


def _step(model, optimizer, criterion, x, y, backend):
    torch.compiler.reset()
    model = torch.compile(model, backend=backend) if backend else model

    def step():
        optimizer.zero_grad()
        criterion(model(x), y).backward()
        optimizer.step()

    return step


def workload_step(job, rate, backend):
    work, (x, y) = job.work, map(torch.from_numpy, job.data())
    layers = [fb.Flatten(channels_first=True) if type(layer) is fb.Flatten else layer for layer in work.layers(fb)]
    model = fb.torch.to_torch(fb.Network(layers, work.input_shape, seed=0)).train()
    kind, options = (torch.optim.Adam, {}) if work.optimizer == "adam" else (torch.optim.SGD, {"momentum": 0.9})
    criterion = nn.MSELoss() if work.loss == "mse" else nn.CrossEntropyLoss()
    return _step(model, kind(model.parameters(), rate, **options), criterion, x.movedim(-1, 1).contiguous(), y, backend)


def classifier_step(model, shape, rate, backend):
    optimizer = torch.optim.SGD(model.parameters(), rate, momentum=0.9)
    return _step(model, optimizer, nn.CrossEntropyLoss(), torch.randn(shape), torch.arange(shape[0]) % 10, backend)


class Module(nn.ModuleList):
    """Layers, and a function of x and them."""

    def __init__(self, function, *layers):
        super().__init__(layers)
        self.function = function

    def forward(self, x):
        return self.function(x, *self)


def mish_mlp():
    hidden = [layer for _ in range(8) for layer in (nn.Linear(64, 64), nn.Mish())]
    return nn.Sequential(*hidden, nn.Linear(64, 10)), (64, 64)


def gated_mlp():
    def gated(x, gate, up, down):
        return x + down(F.silu(gate(x)) * up(x))

    blocks = [Module(gated, nn.Linear(96, 192), nn.Linear(96, 192), nn.Linear(192, 96)) for _ in range(3)]
    return nn.Sequential(*blocks, nn.Linear(96, 10)), (64, 96)


def recurrent():
    def unrolled(x, read, remember, answer):
        state = x.new_zeros(len(x), 64)
        for moment in x.unbind(1):
            state = torch.tanh(read(moment) + remember(state))
        return answer(state)

    return Module(unrolled, nn.Linear(16, 64), nn.Linear(64, 64), nn.Linear(64, 10)), (32, 12, 16)


def transformer():
    def attend(x, heads, merge, mlp):
        mixed = F.scaled_dot_product_attention(*heads(x).unflatten(2, (3, 4, 16)).permute(2, 0, 3, 1, 4))
        x = x + merge(mixed.transpose(1, 2).flatten(2))
        return x + mlp(x)

    def block():
        mlp = nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64))
        return Module(attend, nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 192)), nn.Linear(64, 64), mlp)

    return nn.Sequential(block(), block(), nn.Flatten(), nn.Linear(32 * 64, 10)), (16, 32, 64)


def mobile():
    layers = [nn.Conv2d(3, 16, 3, 2)]
    for _ in range(3):
        layers += [nn.Conv2d(16, 64, 1, bias=False), nn.BatchNorm2d(64), nn.ReLU6()]
        layers += [nn.Conv2d(64, 64, 3, 1, 1, groups=64, bias=False), nn.BatchNorm2d(64), nn.Hardswish()]
        layers += [nn.Conv2d(64, 16, 1, bias=False), nn.BatchNorm2d(16)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10)), (16, 3, 32, 32)
