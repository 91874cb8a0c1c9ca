"""Every layer, loss and optimizer against PyTorch, to 1e-9 in float64."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fastbp as fb
from tests.helpers import assert_close
from tests.networks import LAYERS, NETWORKS, random_layers
from tests.strategies import seeds

torch = pytest.importorskip("torch")
from tests.peers.torch_twin import TorchTwin  # noqa: E402

nn, F = torch.nn, torch.nn.functional


def agree(actual, truth, floor=0.0):
    assert_close(actual, truth.detach().numpy(), 1e-9, floor)


def compare_passes(layers, shape, batch, rng):
    net = fb.Network(layers, shape, np.float64, seed=0)
    net.load_state_dict({name: value + rng.uniform(0, 0.1, value.shape) for name, value in net.state_dict().items()})
    twin, x = TorchTwin(net), torch.tensor(rng.standard_normal((batch, *shape)), requires_grad=True)
    agree(net.predict(x.detach()), twin(x, training=False))
    expected = twin(x, training=True)
    agree(net.forward(x.detach()), expected)
    delta = rng.standard_normal(expected.shape)
    expected.backward(torch.tensor(delta))
    agree(net.backward(delta), x.grad)
    for name, gradient in net.gradients().items():
        # A bias before a batch norm has no gradient but rounding errors, which scale with δ.
        agree(gradient, twin.arrays[name].grad, floor=1e-3 * np.linalg.norm(delta))
    for name, value in net.state_dict().items():
        agree(value, twin.arrays[name])


@pytest.mark.parametrize("batch", [2, 9])
@pytest.mark.parametrize(("layer", "shape"), LAYERS, ids=str)
def test_each_layer(rng, layer, shape, batch):
    compare_passes([layer], shape, batch, rng)


@pytest.mark.parametrize("batch", [2, 12])
@pytest.mark.parametrize("name", NETWORKS)
def test_whole_networks(rng, name, batch):
    compare_passes(*NETWORKS[name], batch, rng)


@settings(max_examples=100)
@given(seeds, st.sampled_from([1, 2, 3, 7]), st.integers(3, 14))
def test_random_networks(seed, threads, batch):
    fb.set_num_threads(threads)
    rng = np.random.default_rng(seed)
    compare_passes(*random_layers(rng), batch, rng)


@given(seeds, st.sampled_from([1, 2, 3, 7]), st.sampled_from([1, 2, 5, 8, 16, 17, 32, 33, 70, 150]))
def test_dense_networks_of_any_proportions(seed, threads, batch):
    fb.set_num_threads(threads)
    rng = np.random.default_rng(seed)
    inputs, *widths = rng.choice([1, 2, 3, 4, 9, 33, 130, 520, 1100], 4).tolist()
    layers = [layer for width in widths for layer in (fb.Dense(width, bool(rng.integers(4))), fb.LeakyReLU(0.3))]
    compare_passes(layers[: 5 + rng.integers(2)], (inputs,), batch, rng)


WEIGHTS = [0.5, 1.0, 0.0, 2.0, 3.0]
CLASSES = torch.tensor(WEIGHTS, dtype=torch.float64)


def cross_entropy(**options):
    return lambda z, y, **more: F.cross_entropy(
        z.movedim(-1, 1), y.movedim(-1, 1) if y.ndim == z.ndim else y, **options, **more
    )


def logistic(z, y, **options):
    return F.binary_cross_entropy_with_logits(z, y * 0.9 + 0.05, CLASSES + 1, pos_weight=CLASSES, **options)


LOSSES = [
    (fb.CrossEntropy(), cross_entropy(), "labels"),
    (fb.CrossEntropy(), cross_entropy(), "probabilities"),
    (fb.CrossEntropy(WEIGHTS), cross_entropy(weight=CLASSES), "labels"),
    (fb.CrossEntropy(WEIGHTS, 0.2), cross_entropy(weight=CLASSES, label_smoothing=0.2), "labels"),
    (fb.CrossEntropy(WEIGHTS, 0.2), cross_entropy(weight=CLASSES, label_smoothing=0.2), "probabilities"),
    (fb.BinaryCrossEntropy(), F.binary_cross_entropy_with_logits, "probabilities"),
    (fb.BinaryCrossEntropy(np.add(WEIGHTS, 1), WEIGHTS, 0.1), logistic, "probabilities"),
    (fb.MSE(), F.mse_loss, "probabilities"),
    (fb.MAE(), F.l1_loss, "probabilities"),
    (fb.Huber(0.7), lambda z, y, **options: F.huber_loss(z, y, delta=0.7, **options), "probabilities"),
]


@pytest.mark.parametrize("shape", [(13,), (6, 3, 4)], ids=["per sample", "per pixel"])
@pytest.mark.parametrize(("loss", "peer", "targets"), LOSSES)
def test_each_loss(rng, loss, peer, targets, shape):
    z = torch.tensor(4 * rng.standard_normal((*shape, 5)), requires_grad=True)
    y = rng.integers(5, size=shape) if targets == "labels" else rng.dirichlet(np.ones(5), shape)
    for weights in (None, rng.random(shape[0]), rng.random(shape)):
        if weights is None:
            expected = peer(z, torch.tensor(y))
        else:
            terms = peer(z, torch.tensor(y), reduction="none")
            each = torch.tensor(weights).reshape(*weights.shape, *[1] * (terms.ndim - weights.ndim)).expand_as(terms)
            of_class = CLASSES[y] if targets == "labels" and loss.weight else 1
            expected = (terms * each).sum() / (each * of_class).sum()
        value, gradient = loss(z.detach().numpy(), y, weights)
        agree(value, expected)
        agree(gradient, torch.autograd.grad(expected, z)[0])


OPTIMIZERS = [
    ("SGD", {}),
    ("SGD", {"lr": 0.05, "momentum": 0.9, "dampening": 0.2, "weight_decay": 0.1}),
    ("SGD", {"lr": 0.05, "momentum": 0.9, "nesterov": True}),
    ("Adam", {}),
    ("Adam", {"lr": 0.01, "betas": (0.8, 0.9), "eps": 1e-4, "weight_decay": 0.1}),
    ("AdamW", {}),
    ("RMSprop", {}),
    ("RMSprop", {"alpha": 0.9, "momentum": 0.5, "centered": True, "weight_decay": 0.1}),
]


@pytest.mark.parametrize("clip_norm", [None, 0.3])
@pytest.mark.parametrize("by_hand", [False, True])
@pytest.mark.parametrize(("name", "options"), OPTIMIZERS)
def test_ten_optimizer_steps_with_a_layer_frozen_for_some(rng, name, options, by_hand, clip_norm):
    layers = [fb.Conv2d(5, 3, bias=False), fb.BatchNorm(), fb.Tanh(), fb.Flatten(), fb.Dense(7), fb.Tanh(), fb.Dense(3)]
    net = fb.Network(layers, (5, 5, 2), np.float64, seed=0)
    trainer, twin = (
        fb.Trainer(net, fb.CrossEntropy(), getattr(fb, name)(**options, clip_norm=clip_norm)),
        TorchTwin(net),
    )
    learned = [array for array in twin.arrays.values() if array.requires_grad]
    optimizer = getattr(torch.optim, name)(learned, **options)
    for step in range(10):
        x, y = rng.standard_normal((6 + step % 3, 5, 5, 2)), rng.integers(3, size=6 + step % 3)
        optimizer.zero_grad()
        expected = F.cross_entropy(twin(torch.tensor(x), training=True), torch.tensor(y))
        expected.backward()
        net.unfreeze()
        if step in (0, 1, 5):
            net.freeze(4)
            twin.arrays["4.weight"].grad = twin.arrays["4.bias"].grad = None
        if clip_norm:
            nn.utils.clip_grad_norm_(learned, clip_norm)
        optimizer.step()
        if by_hand:
            value, delta = trainer.loss(net.forward(x), y)
            net.backward(delta, input_gradient=False)
            trainer.optimizer.step(net)
        else:
            value = trainer.step(x, y)
        agree(value, expected)
    for key, value in net.state_dict().items():
        agree(value, twin.arrays[key])


@pytest.mark.parametrize(
    ("schedule", "peer"),
    [
        (fb.StepLR(7, 0.5), lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 7, 0.5)),
        (
            fb.CosineLR(40, final_factor=0.1),
            lambda optimizer: torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 40, 0.1),
        ),
        (fb.OneCycleLR(40), lambda optimizer: torch.optim.lr_scheduler.OneCycleLR(optimizer, 1, 40)),
    ],
)
def test_schedules(schedule, peer):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    scheduler = peer(optimizer)
    for step in range(40):
        assert schedule(step) == pytest.approx(scheduler.get_last_lr()[0], rel=1e-9)
        optimizer.step()
        scheduler.step()


def test_the_plateau_schedule(rng):
    optimizer, schedule = torch.optim.SGD([torch.zeros(1)], lr=1), fb.ReduceLROnPlateau(0.5, patience=2)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=2)
    for loss in rng.random(40):
        schedule.observe(loss)
        scheduler.step(loss)
        assert schedule(0) == scheduler.get_last_lr()[0]
