"""Flips, crops and the dropouts of whole channels and samples."""

import itertools
from collections import Counter

import numpy as np
import pytest

import fastbp as fb
from tests.helpers import assert_close

LAYERS = [fb.RandomFlip(1), fb.RandomFlip(), fb.RandomCrop((1, 2)), fb.ChannelDropout(0.3), fb.DropPath(0.3)]


@pytest.mark.parametrize("channels", [1, 19])
@pytest.mark.parametrize("layer", LAYERS, ids=str)
def test_backward_is_the_adjoint_whatever_the_threads_and_inference_does_nothing(rng, layer, channels):
    x, delta = rng.standard_normal((2, 23, 4, 5, channels))
    net, alone = (fb.Network([layer], x.shape[1:], np.float64, seed=0, threads=threads) for threads in (7, 1))
    y = net.forward(x)
    assert np.vdot(net.backward(delta), x) == pytest.approx(np.vdot(delta, y))
    np.testing.assert_array_equal(alone.forward(x), y)
    assert (net.forward(x) != y).any()
    np.testing.assert_array_equal(net.predict(x), x)


def test_flips_and_crops_of_bytes_are_all_equally_likely():
    image = np.arange(1, 37, dtype=np.uint8).reshape(3, 4, 3)
    padded = [np.pad(each, ((1, 1), (2, 2), (0, 0))) for each in (image, image[:, ::-1])]
    crops = {each[i : i + 3, j : j + 4].tobytes() for each, i, j in itertools.product(padded, range(3), range(5))}
    net = fb.Network([fb.RandomFlip(2), fb.RandomCrop((1, 2))], image.shape, seed=0)
    counts = Counter(y.astype(np.uint8).tobytes() for y in net.forward(np.tile(image, (6000, 1, 1, 1))))
    assert set(counts) == crops
    assert 140 < min(counts.values()) <= max(counts.values()) < 260


def test_a_crop_may_leave_nothing():
    y = fb.Network([fb.RandomCrop(8)], (2, 1), seed=0).forward(np.ones((400, 2, 1)))
    assert set(y.sum((1, 2)).tolist()) == {0, 1, 2}


@pytest.mark.parametrize(("layer", "axes"), [(fb.ChannelDropout(0.25), (1, 2)), (fb.DropPath(0.25), (1, 2, 3))])
def test_whole_channels_or_samples_are_dropped(layer, axes):
    y = fb.Network([layer], (2, 3, 4), seed=0).forward(np.ones((2000, 2, 3, 4)))
    assert not np.ptp(y, axes).any()
    assert_close(np.unique(y), [0, 4 / 3])
    assert (y == 0).mean() == pytest.approx(0.25, abs=0.03)


@pytest.mark.parametrize("moving", [fb.RandomFlip(), fb.RandomCrop(1)], ids=str)
@pytest.mark.parametrize(
    "rest", [[fb.Conv2d(2, 1, stride=2)], [fb.Flatten(), fb.Dense(32), fb.Reshape((4, 4, 2))]], ids=["direct", "dense"]
)
def test_training_refuses_to_move_pixels_away_from_their_targets(moving, rest):
    trainer = fb.Trainer(net := fb.Network([moving, *rest], (4, 4, 1)), fb.MSE(), fb.SGD())
    x, y = np.ones((3, 4, 4, 1)), np.ones((3, *net.output_shape))
    assert trainer.evaluate(x, y)["loss"] > 0
    with pytest.raises(ValueError, match="moves the pixels but not the targets"):
        trainer.step(x, y)


@pytest.mark.parametrize("axis", [0, 3, -1, -4])
def test_only_positions_are_flipped(axis):
    with pytest.raises(ValueError, match="axis must lie between"):
        fb.Network([fb.RandomFlip(axis)], (4, 4, 3))


def test_a_crops_size_from_torchvision_is_refused():
    with pytest.raises(ValueError, match=r"write RandomCrop\(4\)"):
        fb.Network([fb.RandomCrop(28)], (32, 32, 3))
