"""Products that skip zeros give the numbers of those that do not."""

import numpy as np
import pytest

import fastbp as fb
from fastbp.lowering import thresholds
from fastbp.simd.cpu import CPU, GENERIC
from tests.helpers import assert_close, assert_same_state, kernels_of

# Rows, inputs, outputs and threads: split by rows, by columns and by depth, in whole and in ragged blocks.
SIZES = [(200, 530, 128, 1), (601, 700, 250, 2), (64, 1100, 120, 2), (150, 520, 770, 3)]


def layers(outputs):
    return [fb.ReLU(), fb.Dense(outputs), fb.ReLU()]


def results(x, delta, threads):
    net = fb.Network(layers(delta.shape[1]), x.shape[1], x.dtype, seed=0, threads=threads)
    return {"y": net.forward(x), "dx": net.backward(delta), **net.gradients()}, net.state_dict()


@pytest.mark.parametrize("share", [0, 0.1, 0.5, 1])
@pytest.mark.parametrize(("rows", "inputs", "outputs", "threads"), SIZES)
def test_either_way_gives_numpys_results_and_the_same_bits(
    rng, dtype, monkeypatch, share, rows, inputs, outputs, threads
):
    x = (rng.random((rows, inputs)) * (rng.random((rows, inputs)) < share)).astype(dtype)
    delta = rng.standard_normal((rows, outputs)).astype(dtype)
    monkeypatch.setattr(thresholds, "SKIPPING_SHARE", 1.0)
    skipped, weights = results(x, delta, threads)
    monkeypatch.setattr(thresholds, "SKIPPING_SHARE", -1.0)
    assert_same_state(skipped, results(x, delta, threads)[0])
    w, bias = (array.astype(float) for array in weights.values())
    gated = delta.astype(float) * (skipped["y"] > 0)
    truths = np.maximum(x @ w + bias, 0), gated @ w.T * (x > 0), x.T @ gated, gated.sum(0)
    for actual, truth in zip(skipped.values(), truths, strict=True):
        assert_close(actual, truth)


@pytest.mark.skipif(CPU is GENERIC, reason="its tile of three vectors does not divide a row of sums")
def test_all_three_products_of_a_wide_layer_may_skip():
    calls = kernels_of([fb.Dense(768), *layers(768)], 3, batch=150)
    passes = {direction for _, direction, _, body in calls if body == "multiply_skipping"}
    assert passes == {"forward", "backward", "weight gradient"}


@pytest.mark.parametrize("wild", [np.nan, np.inf])
def test_what_is_not_finite_shows_even_beside_a_zero(wild):
    x, w = np.zeros((200, 300), np.float32), np.ones((300, 256), np.float32)
    x[7, 299] = w[63, 200] = w[130, 5] = wild
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(fb.ops.dense(x, w), (x[:, :, None] * w).sum(1))
