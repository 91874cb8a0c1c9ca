"""Modules as people write them."""

import torch
from torch import nn
from torch.nn import functional as F


class Branchy(nn.Module):
    """All of it runs on fastbp."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(3, 8, 3, padding="same", bias=False), nn.BatchNorm2d(8), nn.ReLU(inplace=True)
        )
        self.body = nn.Sequential(nn.Conv2d(8, 8, 3, 2, 1, groups=2), nn.GELU(), nn.ConvTranspose2d(8, 8, 2, 2))
        self.side, self.up = nn.Conv2d(8, 4, 1), nn.Upsample(scale_factor=2, mode="bilinear")
        self.head = nn.Sequential(nn.Linear(12 * 9, 200), nn.LayerNorm(200), nn.LeakyReLU(0.2, True), nn.Linear(200, 5))
        self.mix = nn.Linear(5, 5)

    def forward(self, x):
        x = self.stem(x)
        out = self.body(x)
        out += x
        x = F.max_pool2d(out.relu_(), 2)
        x = torch.cat([x, self.up(F.avg_pool2d(torch.tanh(self.side(x)), 2))], dim=1)
        x = F.adaptive_avg_pool2d(x, 3)
        return self.mix(self.head(self.flatten(x)).softmax(-1))

    def flatten(self, x):
        return x.view(x.size(0), -1)


class Mixed(nn.Module):
    """Unsupported operations, a layer used twice, a tensor used twice, and changes in place."""

    def __init__(self):
        super().__init__()
        self.first, self.twice = nn.Conv2d(3, 4, 3), nn.Sequential(nn.Conv2d(4, 4, 1, bias=False), nn.BatchNorm2d(4))
        self.last = nn.Linear(10, 5)

    def forward(self, x):
        x = x * 2
        a = self.first(x)
        F.hardswish(x.detach().clone()).add_(1)
        b = self.twice(F.silu(self.twice(a)))
        c = b * torch.sigmoid(a)
        flat = c.view(len(c), 4, 100)
        flat.relu_()
        return self.last(c.transpose(2, 3)).tanh().mean((1, 2))


class Broken(nn.Module):
    """Graph breaks inside blocks of one class, which therefore share a compiled graph."""

    class Block(nn.Linear):
        def forward(self, x):
            torch._dynamo.graph_break()
            return torch.tanh(F.linear(x, self.weight, self.bias))

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(self.Block(5, 5) for _ in range(3))

    def forward(self, x):
        x = x.flatten(1)[:, :5]
        for block in self.blocks:
            x = block(x)
        return x


class Attention(nn.Module):
    """On (batch, time, 8), with the channels last."""

    def __init__(self):
        super().__init__()
        self.heads, self.merge = nn.Sequential(nn.ReLU(), nn.LayerNorm(8), nn.Linear(8, 24)), nn.Linear(8, 8)
        self.mlp = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8))

    def forward(self, x):
        mixed = F.scaled_dot_product_attention(*self.heads(x).view(*x.shape[:2], 3, 2, 4).permute(2, 0, 3, 1, 4))
        x = x + self.merge(mixed.transpose(1, 2).reshape(x.shape))
        return x + self.mlp(x)


def random_step(rng, shape):
    """A module or a function that takes tensors of this shape. Some do not run on fastbp, and some give views."""
    channels, last, width = shape[1], shape[-1], int(rng.choice([1, 3, 8, 70]))
    steps = [
        *(F.relu, torch.tanh, F.gelu, F.mish, nn.Dropout().eval(), nn.Softmax(1), nn.Softmax(-1)),
        *(nn.Linear(last, width), nn.Linear(last, width, bias=False), nn.LayerNorm(last, 0.1)),
        lambda x: x.flatten(1),
        lambda x: x.reshape(x.shape[0], -1, last),
        lambda x: x.unsqueeze(1) if x.ndim < 4 else x.flatten(2),
        lambda x: x.transpose(1, -1),
        lambda x: x + x.sigmoid(),
        lambda x: torch.cat([x, F.leaky_relu(x)], 1),
        lambda x: torch.cat([F.silu(x), x], -1),
        lambda x: x[..., ::2],
        lambda x: (x * 2).relu_(),
        (nn.BatchNorm2d if len(shape) == 4 else nn.BatchNorm1d)(channels, 0.1),
    ]
    if len(shape) == 3:
        steps += [nn.Conv1d(channels, width, 3, padding=1), nn.AvgPool1d(3, 2, 1), lambda x: x.mean(1)] * 2
    if len(shape) == 4:
        steps += [nn.Conv2d(channels, width, 3, 2, 1), nn.ConvTranspose2d(channels, 2, 2), nn.AvgPool2d(3, 2, 1)] * 2
        steps += [lambda x: x.mean((2, 3)), lambda x: x.contiguous(memory_format=torch.channels_last)]
    return steps[rng.integers(len(steps))]


class Random(nn.Module):
    def __init__(self, rng, x):
        super().__init__()
        self.steps, self.layers = [], nn.ModuleList()
        for _ in range(rng.integers(1, 9)):
            self.steps.append(step := random_step(rng, x.shape))
            self.layers.extend([step.double()] if isinstance(step, nn.Module) else [])
            x = step(x)

    def forward(self, x):
        for step in self.steps:
            x = step(x)
        return x


def signal():
    layers = nn.Flatten(2), nn.Conv1d(3, 6, 5, 2, dilation=2), nn.ELU(0.5), nn.MaxPool1d(3, 2, ceil_mode=True)
    return nn.Sequential(*layers, nn.Softplus(2), nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(6, 5))
