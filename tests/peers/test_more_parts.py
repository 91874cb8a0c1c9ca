"""Volumes, embeddings, losses on labels, parameter groups and the weight average, beside PyTorch's."""

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import fastbp as fb
from tests.helpers import assert_close, kernels_of
from tests.strategies import seeds

torch, onnxruntime = map(pytest.importorskip, ("torch", "onnxruntime"))
from tests.peers.test_pytorch import agree, compare_passes  # noqa: E402

nn, F = torch.nn, torch.nn.functional


def triples(least, most):
    return st.tuples(*[st.integers(least, most)] * 3)


@settings(max_examples=40)
@given(triples(1, 3), triples(1, 3), triples(0, 2), triples(1, 2), triples(3, 6), st.integers(0, 3), seeds)
def test_any_window_over_a_volume(kernel, stride, padding, dilation, size, kind, seed):
    sliding = {"stride": stride, "padding": padding, "dilation": dilation, "groups": 1 + seed % 2}
    small_padding = tuple(np.minimum(padding, np.array(kernel) // 2).tolist())
    layer = [
        fb.Conv3d(4, kernel, **sliding),
        fb.ConvTranspose3d(4, kernel, **sliding, output_padding=tuple(step // 2 for step in stride)),
        fb.MaxPool3d(kernel, stride, small_padding, ceil_mode=seed % 2 > 0),
        fb.AvgPool3d(kernel, stride, small_padding, ceil_mode=seed % 2 > 0, count_include_pad=seed % 3 > 0),
    ][kind]
    try:
        fb.Network([layer], (*size, 2))
    except ValueError:
        assume(False)
    compare_passes([layer], (*size, 2), 3, np.random.default_rng(seed))


def test_a_volume_with_many_channels_goes_by_winograd(rng):
    layers = [fb.Conv3d(32, 3, padding=1), fb.ReLU(), fb.ConvTranspose3d(16, 3, padding=1)]
    assert "winograd" in {algorithm for _, _, algorithm, _ in kernels_of(layers, (6, 8, 8, 16))}
    compare_passes(layers, (6, 8, 8, 16), 6, rng)


@pytest.mark.parametrize("pool", [fb.MaxPool3d(2), fb.GlobalMaxPool()], ids=str)
def test_the_first_of_equal_maxima_gets_the_gradient(rng, pool):
    x = torch.tensor(rng.integers(2, size=(3, 4, 4, 4, 2)).astype(float), requires_grad=True)
    net = fb.Network([pool], x.shape[1:], np.float64)
    F.max_pool3d(x.movedim(-1, 1), getattr(pool, "kernel_size", 4)).sum().backward()
    agree(net.backward(np.ones_like(net.forward(x.detach()))), x.grad)


OPEN_SIZED = [
    fb.Resize((5, 11)),
    fb.Resize(6, "bilinear"),
    fb.Resize((None, 4), "bilinear", align_corners=True),
    fb.AdaptiveAvgPool(1),
    fb.GlobalMaxPool(),
    fb.GroupNorm(2),
    fb.Conv2d(3, 3, padding="same", padding_mode="reflect"),
]


@pytest.mark.parametrize("layer", OPEN_SIZED, ids=str)
def test_exports_take_any_size(rng, tmp_path, layer):
    net, x = fb.Network([layer], (None, None, 4), seed=0), rng.standard_normal((2, 7, 9, 4), np.float32)
    fb.onnx.export(net, tmp_path / "net.onnx")
    assert_close(onnxruntime.InferenceSession(tmp_path / "net.onnx").run(None, {"input": x})[0], net.predict(x))
    assert_close(fb.torch.to_torch(net)(torch.tensor(x).movedim(-1, 1)).movedim(1, -1).detach(), net.predict(x))


def shared_table(rows):
    table = fb.Embedding(rows, 5, padding_idx=1, name="table")
    return lambda ids: fb.Dense(2, name="head")(table(ids[:, :3]).mean(1) * table(ids[:, 3]))


OPTIMIZERS = [
    ("SGD", {"lr": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.9}),
    ("SGD", {"lr": 0.1, "weight_decay": 0.1}),
    ("Adam", {"lr": 0.01}),
]


@pytest.mark.parametrize("clip_norm", [None, 0.1])
@pytest.mark.parametrize("rows", [7, 5000])
@pytest.mark.parametrize(("name", "options"), OPTIMIZERS, ids=str)
def test_training_a_shared_embedding(rng, name, options, rows, clip_norm):
    net = fb.Network(shared_table(rows), 4, np.float64, seed=0)
    module = fb.torch.to_torch(net)
    trainer = fb.Trainer(net, fb.MSE(), getattr(fb, name)(**options, clip_norm=clip_norm))
    optimizer = getattr(torch.optim, name)(module.parameters(), **options)
    for step in range(6):
        ids, y = rng.integers(rows, size=(9, 4)), rng.standard_normal((9, 2))
        ids[:3, 0] = 1, rows - 1, rows - 1
        optimizer.zero_grad()
        F.mse_loss(module(torch.tensor(ids)), torch.tensor(y)).backward()
        if step == 3:  # a loop by hand leaves gradients in other rows
            net.backward(trainer.loss(net.forward(ids), y)[1])
            trainer.optimizer.step(net)
        else:
            trainer.step(ids, y)
        agree(net.gradients()["table.weight"], module["table"].weight.grad)
        nn.utils.clip_grad_norm_(module.parameters(), clip_norm or np.inf)
        optimizer.step()
        agree(net.state_dict()["table.weight"], module["table"].weight)
    assert not net.state_dict()["table.weight"][1].any()


def test_an_embedding_in_onnx(rng, tmp_path):
    net, ids = fb.Network(shared_table(9), 4, seed=0), rng.integers(9, size=(5, 4))
    fb.onnx.export(net, tmp_path / "net.onnx")
    assert_close(onnxruntime.InferenceSession(tmp_path / "net.onnx").run(None, {"input": ids})[0], net.predict(ids))


def one_hot(z, labels):
    counts = (labels != 255)[..., None].double()
    return F.one_hot(labels.clamp(max=z.shape[-1] - 1), z.shape[-1]) * counts, counts


def cross_entropy(z, labels, **options):
    return F.cross_entropy(z.movedim(-1, 1), labels, ignore_index=255, **options)


def focal(z, labels, gamma=2):
    terms = cross_entropy(z, labels, reduction="none")
    return ((1 - (-terms).exp()).clamp(min=1e-30) ** gamma * terms).sum() / (labels != 255).sum()


def dice(z, labels):
    y, counts = one_hot(z, labels)
    p = z.softmax(-1) * counts
    return 1 - ((2 * (p * y).sum((1, 2)) + 1) / ((p + y).sum((1, 2)) + 1)).mean()


CLASS_WEIGHTS = torch.tensor([1.0, 2.0, 0.5], dtype=torch.float64)
LABEL_LOSSES = [
    (fb.CrossEntropy(ignore_index=255), cross_entropy),
    (
        fb.CrossEntropy(CLASS_WEIGHTS.tolist(), 0.1, ignore_index=255),
        lambda z, labels: cross_entropy(z, labels, weight=CLASS_WEIGHTS, label_smoothing=0.1),
    ),
    (fb.Focal(ignore_index=255), focal),
    (fb.Focal(0.5, ignore_index=255), lambda z, labels: focal(z, labels, 0.5)),
    (fb.Dice(ignore_index=255), dice),
    (fb.CrossEntropy(ignore_index=255) + 0.5 * fb.Dice(), lambda *pair: cross_entropy(*pair) + 0.5 * dice(*pair)),
]


@pytest.mark.parametrize(("loss", "truth_of"), LABEL_LOSSES, ids=lambda value: repr(value)[:40].split(" at ")[0])
def test_losses_on_labels_with_and_without_ignored_ones(rng, loss, truth_of):
    net = fb.Network([fb.Scale()], (4, 5, 3), np.float64)
    trainer = fb.Trainer(net, loss, fb.SGD(0))
    for share in (0, 0, 0.3, 0):  # calls of one form take a shortcut, which must not miss them
        z, labels = rng.standard_normal((6, 4, 5, 3)), rng.integers(3, size=(6, 4, 5))
        labels[rng.random(labels.shape) < share] = 255
        truth = truth_of(tensor := torch.tensor(z, requires_grad=True), torch.tensor(labels))
        truth.backward()
        value, gradient = loss(z, labels)
        assert value == pytest.approx(truth.item(), 1e-9)
        agree(gradient, tensor.grad)
        assert trainer.step(z, labels) == pytest.approx(truth.item(), 1e-9)
        agree(net.gradients()["0.weight"], (tensor.grad * tensor).sum((0, 1, 2)))
        assert trainer.evaluate(z, labels.astype(np.uint8))["accuracy"] == pytest.approx(
            (z.argmax(-1) == labels)[labels != 255].mean()
        )


def test_dice_and_focal_on_one_logit(rng):
    z, y = rng.standard_normal((6, 4, 5, 1)), rng.integers(2, size=(6, 4, 5))
    tensor, mask = torch.tensor(z, requires_grad=True), torch.tensor(y)[..., None].double()
    p, terms = tensor.sigmoid(), F.binary_cross_entropy_with_logits(tensor, mask, reduction="none")
    overlap = (2 * (p * mask).sum((1, 2)) + 1) / ((p + mask).sum((1, 2)) + 1)
    truth = terms.mean() + (1 - overlap.mean()) / 4 + 3 * ((p - mask) ** 2 * terms).mean()
    value, gradient = sum([fb.BinaryCrossEntropy(), fb.Dice() / 4, fb.Focal() * 3])(z, y)
    assert value == pytest.approx(truth.item(), 1e-9)
    agree(gradient, *torch.autograd.grad(truth, tensor))


def test_groups_and_the_weight_average(rng):
    net = fb.Network([fb.Dense(6, name="stem"), fb.BatchNorm(), fb.Tanh(), fb.Dense(2)], 4, np.float64, seed=0)
    module = fb.torch.to_torch(net).train()
    groups = {"*.bias": {"weight_decay": 0}, "stem.*": {"lr": 1e-3, "eps": 0.1}, "stem.bias": {"lr": 0.02}}
    optimizer = fb.AdamW(0.01, weight_decay=0.3, groups=groups, schedule=fb.StepLR(2, 0.5))
    trainer = fb.Trainer(net, fb.MSE(), optimizer, ema=0.8)
    stem = {"lr": 1e-3, "eps": 0.1}
    own = {"stem.weight": stem, "stem.bias": stem | {"lr": 0.02, "weight_decay": 0}}
    own |= {"1.bias": {"weight_decay": 0}, "3.bias": {"weight_decay": 0}}
    peers = [{"params": [weight], **own.get(name, {})} for name, weight in module.named_parameters()]
    peer = torch.optim.AdamW(peers, 0.01, weight_decay=0.3)
    schedule = torch.optim.lr_scheduler.StepLR(peer, 2, 0.5)
    averaged = torch.optim.swa_utils.AveragedModel(module, avg_fn=lambda a, w, _: 0.8 * a + 0.2 * w, use_buffers=True)
    x, y = rng.standard_normal((8, 4)), rng.standard_normal((8, 2))
    for _ in range(5):
        trainer.step(x, y)
        peer.zero_grad()
        F.mse_loss(module(torch.tensor(x)), torch.tensor(y)).backward()
        peer.step()
        schedule.step()
        averaged.update_parameters(module)
        for ours, theirs in ((net, module), (trainer.averaged, averaged.module)):
            for name, array in ours.state_dict().items():
                agree(array.T, theirs.state_dict()[name], floor=1e-3)
        assert_close(trainer.averaged.predict(x), trainer.averaged.copy().predict(x))


@pytest.mark.parametrize("bad", [-1, 1.5, 4])
def test_onnx_refuses_the_ids_that_predict_refuses(tmp_path, bad):
    onnxruntime = pytest.importorskip("onnxruntime")
    net = fb.Network(lambda table: fb.Embedding(4, 2)(table[:, 0]) + table[:, 1:], 3)
    fb.onnx.export(net, tmp_path / "model")
    session, x = onnxruntime.InferenceSession(tmp_path / "model"), np.array([[3, 1, 2], [0, 1, 2]], np.float32)
    np.testing.assert_allclose(session.run(None, {"input": x})[0], net.predict(x))
    x[1, 0] = bad
    with pytest.raises(Exception, match="out of data bounds"):
        session.run(None, {"input": x})


@pytest.mark.parametrize("layer", [fb.Resize(80, "bilinear"), fb.AdaptiveAvgPool(5), fb.GroupNorm(2)], ids=str)
def test_onnx_on_a_flat_image_and_beside_a_nan(tmp_path, layer):
    onnxruntime = pytest.importorskip("onnxruntime")
    net, x = fb.Network([layer], (64, 64, 4)), np.full((1, 64, 64, 4), 255.1, np.float32)
    x[0, 0, 0, 0] = np.nan
    fb.onnx.export(net, tmp_path / "model")
    (y,) = onnxruntime.InferenceSession(tmp_path / "model").run(None, {"input": x})
    np.testing.assert_allclose(y, net.predict(x), 1e-5, 1e-5)
