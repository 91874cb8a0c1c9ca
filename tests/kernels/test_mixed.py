"""precision="mixed", against products in float64."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fastbp as fb
from fastbp.lowering import thresholds
from fastbp.simd.cpu import PAIRS
from tests.helpers import assert_close, planned, program_of

pytestmark = pytest.mark.skipif(PAIRS.speed == 1, reason="this CPU gains nothing from 16-bit products")
PRODUCT, WINOGRAD = 5e-4, 2e-3
COARSEST = 3e-3  # for a row that is only just taken in integers
FILL = -9999


@pytest.fixture
def always(monkeypatch):
    """Small products take 16 bits too."""
    monkeypatch.setattr(thresholds, "WORTH_MIXING", np.inf)


def passes(layers, x, delta=None, weight=None):
    """(y, ∂x, ∂w) in mixed precision, and in float64."""
    nets = fb.Network(layers, x.shape[1:], seed=0, precision="mixed"), fb.Network(layers, x.shape[1:], np.float64)
    state = nets[0].state_dict() | ({} if weight is None else {"0.weight": np.float32(weight)})
    results = []
    for net in nets:
        net.load_state_dict(state)
        y = net.forward(np.float32(x))
        given = np.random.default_rng(1).standard_normal(y.shape) if delta is None else delta
        results.append((y, net.backward(np.float32(given)), net.gradients()["0.weight"]))
    return results


def errors(results):
    return [np.linalg.norm(actual - truth) / np.linalg.norm(truth) for actual, truth in zip(*results, strict=True)]


@pytest.mark.parametrize(
    ("layer", "shape", "bound"),
    [
        (fb.Dense(900), (600, 1100), PRODUCT),
        (fb.Conv2d(256, 1), (12, 14, 14, 256), PRODUCT),
        (fb.Conv2d(320, 3, stride=2, dilation=2), (12, 20, 20, 320), PRODUCT),
        (fb.Conv2d(384, 3, padding=1), (24, 12, 12, 384), WINOGRAD),
    ],
)
def test_gaussian_data_is_rounded_within_the_bound(rng, layer, shape, bound):
    fb.set_num_threads(2)
    found = errors(passes([layer], rng.standard_normal(shape)))
    assert max(found) < bound
    assert min(found[0], found[2]) > 2e-5  # or else float32 did the work


@settings(max_examples=25)
@given(rows=st.integers(33, 130), inputs=st.integers(17, 1100), units=st.sampled_from([16, 31, 64, 125, 640]))
def test_any_sizes(always, rows, inputs, units):
    x = np.random.default_rng(0).standard_normal((rows, inputs))
    assert max(errors(passes([fb.Dense(units)], x))) < PRODUCT


@pytest.mark.parametrize(
    "layers",
    [
        [fb.Dense(64), fb.Tanh(), fb.Dense(64), fb.Sigmoid()],
        [fb.Conv2d(64, 3, padding=1, groups=2), fb.Tanh(), fb.ConvTranspose2d(32, 3, stride=2)],
        [fb.Conv2d(48, 5, stride=3, padding=4), fb.Tanh(), fb.Conv2d(32, 3)],
    ],
)
def test_with_epilogues_groups_and_regions(always, rng, layers):
    assert max(errors(passes(layers, rng.standard_normal((9, 11, 10, 32))))) < WINOGRAD


@pytest.mark.parametrize("depth", [16, 512, 1030])
@pytest.mark.parametrize("pattern", [lambda k: 1 + 0 * k, lambda k: k == 3, lambda k: k < 2, lambda k: (-1) ** k])
def test_lines_that_agree_in_every_term_do_not_overflow(always, pattern, depth):
    line = pattern(np.arange(depth))[None] * 1.0
    results = passes([fb.Dense(64, bias=False)], line.repeat(96, 0), np.ones((96, 64)), line.T.repeat(64, 1))
    assert max(errors(results)) < PRODUCT


@pytest.mark.parametrize(("x_scale", "delta_scale"), [(1, 1e-20), (1e25, 1e-25), (1e-33, 1e20), (1e33, 1e-9)])
def test_scale_does_not_matter(always, rng, x_scale, delta_scale):
    x, delta = x_scale * rng.standard_normal((96, 200)), delta_scale * rng.standard_normal((96, 64))
    assert max(errors(passes([fb.Dense(64, bias=False)], x, delta))) < PRODUCT


@pytest.mark.parametrize("filled", [1, 48, 90])
def test_fill_values_in_masked_samples_spoil_no_gradient(always, rng, filled):
    x, delta = rng.standard_normal((96, 200)), rng.standard_normal((96, 64))
    x[:filled, ::3], delta[:filled] = FILL, 0
    assert errors(passes([fb.Dense(64)], x, delta))[2] < PRODUCT


@pytest.mark.parametrize("scale", [1e4, 1e-4])
def test_features_in_other_units_spoil_no_output(always, rng, scale):
    x, weight = rng.standard_normal((96, 200)), rng.standard_normal((200, 64))
    x[:, 7], weight[7] = x[:, 7] * scale, weight[7] / scale
    assert errors(passes([fb.Dense(64)], x, weight=weight))[0] < PRODUCT


@pytest.mark.parametrize("codes", [(FILL, -999), (FILL, -99), (1e20, 1e19), (300, 30)])
def test_several_fill_codes_spoil_no_gradient(always, rng, codes):
    x, delta = rng.standard_normal((400, 200)), rng.standard_normal((400, 64))
    for first, code in enumerate(codes):
        x[first::20], delta[first::20] = code, 0
    assert errors(passes([fb.Dense(64)], x, delta))[2] < COARSEST


@pytest.mark.parametrize("fill", [-99, FILL, 1e20])
@pytest.mark.parametrize("channels", [np.s_[:], np.s_[::2], 3])
@pytest.mark.parametrize("place", [np.s_[-1:, :], np.s_[-5:, :], np.s_[:, -7:]])
@pytest.mark.parametrize("kind", [fb.Conv2d, fb.ConvTranspose2d])
def test_filled_regions_under_a_masked_loss_spoil_no_filter(always, rng, kind, place, channels, fill):
    x, delta = rng.standard_normal((2, 9, 14, 13, 64))
    x[*place, :, channels] = fill
    delta[place[0], slice(-8, None) if place[1].start else slice(None)] = 0
    assert errors(passes([kind(64, 3, padding=1)], x, delta))[2] < 2 * COARSEST


@pytest.mark.parametrize("decades", [1, 2, 3, 5, 8])
def test_any_spread_of_scales_that_the_other_operand_undoes(always, rng, decades):
    x, weight, delta = rng.standard_normal((200, 200)), rng.standard_normal((200, 64)), rng.standard_normal((200, 64))
    scales = 10 ** rng.uniform(0, decades, (200, 1))
    assert errors(passes([fb.Dense(64)], x * scales.T, weight=weight / scales))[0] < COARSEST
    assert errors(passes([fb.Dense(64)], x * scales, delta / scales))[2] < COARSEST


@pytest.mark.parametrize("intruder", [1e20, FILL, np.inf, np.nan])
@pytest.mark.parametrize("layer", [fb.Dense(64), fb.Conv2d(64, 3)])
def test_a_bad_pixel_reaches_only_its_windows(always, rng, layer, intruder):
    x = rng.standard_normal((6, 14, 14, 64))
    net = fb.Network([layer], x.shape[1:], seed=0, precision="mixed")
    clean = net.predict(x)
    x[2, 5, 5, 9] = intruder
    spoiled, windows = net.predict(x), np.s_[2, 5, 5] if layer.kind == "Dense" else np.s_[2, 3:6, 3:6]
    assert not (abs(spoiled[windows]).max(-1) < 9).any()
    spoiled[windows] = clean[windows]
    np.testing.assert_array_equal(np.delete(spoiled, 2, 0), np.delete(clean, 2, 0))
    assert_close(spoiled[2], clean[2], WINOGRAD)


def test_blank_windows_give_the_bias_and_blank_taps_no_gradient(always, rng):
    x, delta = np.zeros((12, 14, 14, 64)), rng.standard_normal((12, 12, 12, 64))
    x[:, 0] = rng.standard_normal((12, 14, 64))
    (y, _, dw), (truth, *_) = passes([fb.Conv2d(64, 3)], x, delta)
    np.testing.assert_array_equal(y[:, 1:], np.float32(truth[:, 1:]))
    assert not dw[1:].any()


def test_only_large_products_take_it_and_only_when_asked():
    def bodies(units, **options):
        trainer = fb.Trainer(fb.Network([fb.Dense(units)], units, **options), fb.MSE(), fb.SGD())
        return {body for *_, body in planned(program_of(trainer, *np.zeros((2, 512, units))))}

    assert "multiply_mixed" in bodies(1024, precision="mixed")
    others = bodies(1024), bodies(24, precision="mixed"), bodies(1024, precision="mixed", dtype=np.float64)
    assert "multiply_mixed" not in set().union(*others)


def test_a_file_keeps_it(tmp_path):
    fb.Network([fb.Dense(2)], 3, precision="mixed").save(tmp_path / "net")
    assert fb.load(tmp_path / "net").precision == "mixed"
