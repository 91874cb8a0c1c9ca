"""Layers that are written as in PyTorch are refused, with the right call."""

import copy
import pickle
import re

import numpy as np
import pytest

import fastbp as fb
from tests.helpers import ROOT, assert_close


def build(call):
    return eval(call, vars(fb).copy())


@pytest.mark.parametrize(
    ("typed", "right"),
    [
        ("BatchNorm(64)", "BatchNorm()"),
        ("BatchNorm(1)", "BatchNorm()"),
        ("BatchNorm(64, 1e-3, 0.2)", "BatchNorm(eps=0.001, momentum=0.2)"),
        ("BatchNorm(64, eps=1e-3)", "BatchNorm(eps=0.001)"),
        ("BatchNorm(num_features=64, affine=False)", "BatchNorm(affine=False)"),
        ("BatchNorm(64.0)", "BatchNorm()"),
        ("BatchNorm(eps=1)", "BatchNorm()"),
        ("LayerNorm(64)", "LayerNorm()"),
        ("LayerNorm([64], 1e-6)", "LayerNorm(eps=1e-06)"),
        ("LayerNorm((8, 8))", "LayerNorm()"),
        ("LayerNorm(normalized_shape=64)", "LayerNorm()"),
        ("LayerNorm(eps=2.5)", "LayerNorm()"),
        ("Dense(10, 1)", "Dense(1)"),
        ("Dense(784, 256)", "Dense(256)"),
        ("Dense(784, 256, False)", "Dense(256, bias=False)"),
        ("Dense(784, 256, bias=False)", "Dense(256, bias=False)"),
        ("Dense(784, out_features=10)", "Dense(10)"),
        ("Dense(in_features=784, out_features=10)", "Dense(10)"),
        ("Dense(out_features=10)", "Dense(10)"),
        ("Conv2d(3, 16, 3)", "Conv2d(16, 3)"),
        ("Conv2d(3, 16, 3, 2, 1)", "Conv2d(16, 3, stride=2, padding=1)"),
        ("Conv2d(3, 16, kernel_size=(3, 5), stride=2)", "Conv2d(16, (3, 5), stride=2)"),
        ("Conv2d(in_channels=3, out_channels=16, kernel_size=3)", "Conv2d(16, 3)"),
        ("Conv1d(4, 8, 5, padding='same')", "Conv1d(8, 5, padding='same')"),
        ("ConvTranspose2d(16, 8, 3, 2, 1, 1)", "ConvTranspose2d(8, 3, stride=2, padding=1, output_padding=1)"),
    ],
)
def test_an_input_size_is_refused_with_the_right_call(typed, right):
    with pytest.raises(ValueError, match=rf"[Ii]nput sizes are inferred: write {re.escape(right)}"):
        build(typed)
    assert type(build(right)).__name__ == typed.partition("(")[0]


@pytest.mark.parametrize(
    ("typed", "advice"),
    [
        ("ReLU(inplace=True)", "in place is chosen for you: write ReLU()"),
        ("ReLU(True)", "write ReLU()"),
        ("SiLU(inplace=True)", "write SiLU()"),
        ("LeakyReLU(0.2, True)", "write LeakyReLU(negative_slope=0.2)"),
        ("ELU(inplace=True)", "write ELU()"),
        ("Dropout(0.1, inplace=True)", "write Dropout(p=0.1)"),
        ("Softmax(dim=1)", "holds the channels: write Softmax()"),
        ("Flatten(1)", "write Flatten()"),
        ("LayerNorm((8, 8))", "join these 2 axes with a Reshape"),
        ("BatchNorm(64, track_running_stats=False)", "write BatchNorm(), which has no track_running_stats"),
        ("Conv2d(16, 3, 2)", "by keyword: Conv2d(16, 3, stride=2)"),
        ("Conv2d(5, 4, 2, 'same')", "this layer. If the third argument is the stride"),
        ("Conv2d(3, 0, 0)", "Its settings are filters, kernel_size, stride"),
        ("Dense(10, bias=1)", "bias must be True or False, got 1"),
        ("Dense(10, 0)", "bias must be True or False, got 0"),
        ("Dense(10, 1.0)", "bias must be True or False, got 1.0"),
        ("Conv2d(4, 3, bias=1)", "bias must be True or False, got 1"),
        ("BatchNorm(eps=1.0)", "eps must be less than 1, got 1.0"),
    ],
)
def test_other_slips_are_explained(typed, advice):
    with pytest.raises(ValueError, match=re.escape(advice)):
        build(typed)


def test_calls_that_cannot_be_mistaken_stay():
    assert fb.Dense(10, False) == fb.Dense(units=10, bias=np.False_)
    assert fb.BatchNorm(0.5, 1, False).settings() == {"eps": 0.5, "momentum": 1, "affine": False}
    assert fb.LayerNorm(0).eps == 0
    assert fb.Conv2d(16, kernel_size=3) == fb.Conv2d(16, 3)


def test_a_subclass_may_take_other_arguments():
    class Grid(fb.Dense):
        def __init__(self, rows, columns):
            super().__init__(rows * columns)

    assert Grid(3, 4).units == 12


@pytest.mark.parametrize(
    "open_old",
    [
        lambda: fb.load(ROOT / "tests/saved/pytorch-style.safetensors"),
        lambda: pickle.loads((ROOT / "tests/saved/pytorch-style.pickle").read_bytes()),
    ],
    ids=["file", "pickle"],
)
def test_networks_that_were_saved_with_such_settings_stay_whole(open_old, tmp_path):
    """Both hold Conv2d(3, 2, 2), BatchNorm(64), LayerNorm(64, 1) and Dense(2, 1), from when those were accepted."""
    net, x = open_old(), np.arange(16.0).reshape(1, 4, 4, 1)
    net.save(tmp_path / "again")
    for twin in (net, fb.load(tmp_path / "again"), pickle.loads(pickle.dumps(net)), copy.deepcopy(net)):
        assert twin.layers[1].eps == twin.layers[3].body[0].eps == 64
        assert_close(twin.predict(x), [[-0.054347289323370435, 0.05453285408157217]])
