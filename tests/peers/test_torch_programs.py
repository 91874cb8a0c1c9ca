"""Seeded random programs with writes in place, views, shared modules and frozen parts, against eager mode."""

import copy

import numpy as np
import pytest

torch = pytest.importorskip("torch")

from fastbp.torch import backend  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:The .grad attribute")
nn, F = torch.nn, torch.nn.functional


def assigned(a, key, value):
    a[key] = value
    return a


def without_gradient(function):
    with torch.no_grad():
        return function()


# All take and give (4, 4, 4, 4), so that the batch could be mistaken for any other axis.
STEPS = [
    *[lambda m, a, b: m.conv(a), lambda m, a, b: m.norm(a), lambda m, a, b: m.linear(a)] * 2,
    lambda m, a, b: m.frozen(a),
    lambda m, a, b: m.normalised(a),
    lambda m, a, b: m.group(a),
    lambda m, a, b: F.layer_norm(a, (4, 4)),
    lambda m, a, b: a @ m.linear.weight,
    lambda m, a, b: a * m.gain,
    lambda m, a, b: m.gain.expand(4, 4, 4, 4) - a,
    lambda m, a, b: a + b,
    lambda m, a, b: a * b.mean((2, 3), keepdim=True).sigmoid(),
    lambda m, a, b: a - b.mean(0),
    lambda m, a, b: a / (1 + b.square().sum(1, keepdim=True)),
    lambda m, a, b: torch.where(a > 0.1, a, b),
    lambda m, a, b: a.tanh(),
    lambda m, a, b: a.log_softmax(2),
    lambda m, a, b: a.permute(0, 2, 3, 1),
    lambda m, a, b: a.transpose(0, 2),
    lambda m, a, b: a.flatten(1).view(a.shape),
    lambda m, a, b: m.linear(a.reshape(-1, 4)).view(a.shape),
    lambda m, a, b: a.reshape(4, 2, 2, 16).transpose(1, 2).reshape(a.shape),
    lambda m, a, b: a.contiguous(memory_format=torch.channels_last),
    lambda m, a, b: a[:, 1:2].expand(a.shape) * 1,
    lambda m, a, b: torch.cat([a.chunk(2, 1)[1], b[:, ::2]], 1),
    lambda m, a, b: torch.cat([a[:1], b[1:]]),
    lambda m, a, b: torch.stack(a.unbind(3), 1),
    lambda m, a, b: F.pad(a, (1, -1, -2, 2), value=0.5),
    lambda m, a, b: F.interpolate(F.avg_pool2d(a, 2), scale_factor=2),
    lambda m, a, b: a.flip(2).roll(1, 3),
    lambda m, a, b: a.cumsum(1),
    lambda m, a, b: a.detach(),
    lambda m, a, b: without_gradient(lambda: m.conv(a)),
    lambda m, a, b: a.add_(b * 1),
    lambda m, a, b: a.mul_(0.5),
    lambda m, a, b: F.leaky_relu(a, 0.5, True),
    lambda m, a, b: F.hardswish(a[:, 1:3], True).repeat(1, 2, 1, 1),
    lambda m, a, b: assigned(a, np.s_[:, 0], b[:, 1] * 2),
    lambda m, a, b: assigned(a, np.s_[..., 2:], 0.25),
    lambda m, a, b: assigned(a, 0, 1.0),
]


class Program(nn.Module):
    def __init__(self, rng):
        super().__init__()
        self.conv, self.norm, self.linear = nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4, 0.1), nn.Linear(4, 4)
        self.frozen, self.group = nn.Conv2d(4, 4, 1).requires_grad_(False), nn.GroupNorm(2, 4, 0.1)
        self.normalised = nn.utils.parametrizations.weight_norm(nn.Conv2d(4, 4, 1))
        self.gain = nn.Parameter(torch.randn(4, 1, 1))
        self.steps = [(int(rng.integers(len(STEPS))), *rng.integers(1, 4, 2).tolist()) for _ in range(10)]
        self.double()

    def forward(self, x):
        tensors = [x * 1, x * 2, x * 3]
        for step, first, second in self.steps:
            tensors.append(STEPS[step](self, tensors[-first], tensors[-second]))
        return tensors[-3:]


def outcome(run, model, x):
    """The first output is left out of backward. A write to the last shows which others share its memory."""
    x = x.clone().requires_grad_()
    outputs = run(x)
    sum(y.sin().sum() for y in (x, *outputs[1:])).backward()
    values = [y.detach().clone() for y in outputs]
    outputs[-1].detach().add_(1)
    gradients = [x.grad, *(parameter.grad for parameter in model.parameters())]
    return values, outputs, [y.requires_grad for y in outputs], gradients, model.state_dict()


def test_random_programs(sweep_seed):
    torch.manual_seed(sweep_seed)
    torch.compiler.reset()
    rng, x = np.random.default_rng(sweep_seed), torch.randn(4, 4, 4, 4, dtype=torch.float64)
    while True:
        model = Program(rng)
        twin = copy.deepcopy(model)
        try:
            truth = outcome(model, model, x)
            break
        except RuntimeError:  # it overwrites what its backward needs
            continue
    torch.testing.assert_close(outcome(torch.compile(twin, backend=backend), twin, x), truth, rtol=1e-8, atol=1e-10)
