"""Each result of a convolution depends on its own window alone, whichever algorithm finds it."""

import numpy as np
import pytest

import fastbp as fb
from fastbp import ops
from tests import twins
from tests.helpers import assert_close, kernels_of

SAME, VALID = ((1, 1), (1, 1)), ((0, 0), (0, 0))

# x's shape, the kernel, the filters, and how it slides.
CONVOLUTIONS = {
    "3x3": ((6, 14, 14, 32), (3, 3), 32, {"padding": SAME}),
    "3x3, odd channels": ((5, 17, 11, 35), (3, 3), 41, {"padding": SAME}),
    "3x3, scattered backward": ((6, 14, 14, 32), (3, 3), 64, {"padding": VALID}),
    "3x3, large filters": ((2, 12, 12, 136), (3, 3), 200, {"padding": SAME}),
    "3x3, five points": ((24, 3, 6, 64), (3, 3), 64, {"padding": SAME}),
    "5x5": ((6, 12, 12, 32), (5, 5), 32, {"padding": ((2, 2), (2, 2))}),
    "causal": ((16, 1, 64, 32), (1, 3), 32, {"padding": ((0, 0), (2, 0))}),
    "dilated": ((16, 1, 64, 32), (1, 5), 48, {"padding": ((0, 0), (8, 0)), "dilation": (1, 2)}),
    "stride in whole blocks": ((12, 22, 22, 32), (4, 4), 96, {"stride": (2, 2)}),
    "stride with zeros added": ((8, 25, 25, 16), (7, 7), 64, {"stride": (2, 2), "padding": ((3, 3), (3, 3))}),
    "dilated in 2-D": ((4, 23, 24, 64), (3, 3), 64, {"padding": ((2, 2), (3, 1)), "dilation": (2, 3)}),
    "long, in equal pieces": ((8, 1, 124, 32), (1, 15), 64, {"padding": ((0, 0), (7, 7))}),
    "long, with zeros added": ((8, 1, 120, 32), (1, 11), 64, {"padding": ((0, 0), (10, 0))}),
    "in pieces along both axes": ((4, 20, 21, 16), (6, 9), 64, {"padding": ((2, 3), (4, 4))}),
    "wider rows": ((3, 9, 24, 4), (3, 5), 2, {"padding": ((1, 1), (2, 2))}),
}


@pytest.fixture(params=CONVOLUTIONS)
def case(request, rng, dtype):
    return Case(rng, dtype, *CONVOLUTIONS[request.param])


class Case:
    def __init__(self, rng, dtype, x_shape, kernel, filters, sliding):
        self.sliding = sliding
        self.x = rng.standard_normal(x_shape).astype(dtype)
        self.w = rng.uniform(-0.1, 0.1, (*kernel, x_shape[-1], filters)).astype(dtype)
        self.b = rng.uniform(-0.1, 0.1, filters).astype(dtype)
        self.delta = rng.standard_normal(self.forward().shape).astype(dtype)

    def forward(self, **options):
        return ops.conv2d(self.x, self.w, self.b, **self.sliding, **options)

    def backward(self):
        return ops.conv2d_backward(self.delta, self.x, self.w, **self.sliding)[:2]

    def truth(self):
        """y, ∂x and ∂F"""
        return self._twin(self.x, self.w, self.b, self.delta)

    def terms(self):
        """The sum of the sizes of each result's own terms, for weights of a usual size."""
        return self._twin(abs(self.x), 0.05 * (self.w != 0), abs(self.b), abs(self.delta))

    def _twin(self, x, w, b, delta):
        with np.errstate(invalid="ignore"):
            return twins.conv2d(x, w, b, **self.sliding), *twins.conv2d(x, w, b, delta, **self.sliding)[:2]

    def assert_local(self, *passes, y_roundings=128):
        """Each entry is within the rounding of its own terms, so without any it is exact."""
        found = self.forward(), *self.backward()
        triples = dict(zip(("y", "dx", "dw"), zip(found, self.truth(), self.terms(), strict=True), strict=True))
        for name in passes:
            actual, truth, terms = triples[name]
            sound = terms < np.finfo(actual.dtype).max
            np.testing.assert_array_equal(np.isfinite(actual)[np.isnan(terms)], False, err_msg=name)
            error = abs(actual[sound] - truth[sound])
            bound = terms * np.finfo(actual.dtype).eps * (y_roundings if name == "y" else 128)
            assert (error <= bound[sound]).all(), name


@pytest.mark.parametrize("name", [name for name in CONVOLUTIONS if name != "wider rows"])
def test_these_shapes_take_winograd(name):
    (batch, *shape), kernel, filters, sliding = CONVOLUTIONS[name]
    calls = kernels_of([fb.Conv2d(filters, kernel, **sliding)], shape, batch)
    assert {phase for _, phase, algorithm, _ in calls if algorithm == "winograd"} == {"forward", "backward"}


@pytest.mark.parametrize("fill", [-999, -9999, 1e20, 9.97e36, np.inf, np.nan])
def test_images_that_end_in_a_fill_value(case, rng, fill):
    for sample in case.x:
        sample[:, rng.integers(3, sample.shape[1]) :] = fill
    clean = twins.conv2d((abs(case.x) < 100) == 0, np.ones(case.w.shape), 0, **case.sliding) == 0
    case.delta *= clean  # as a masked loss would
    case.assert_local("y", "dx", "dw")


@pytest.mark.parametrize("fill", [-9999, 1e20, np.nan])
def test_a_fill_value_in_one_channel_of_a_few_pixels(case, rng, fill):
    spots = rng.random(case.x.shape[:3]) < 0.005
    case.x[spots, 3] = fill
    clean = twins.conv2d(spots[..., None], np.ones((*case.w.shape[:2], 1, 1)), 0, **case.sliding) == 0
    case.delta *= clean
    # In the fill's own windows, adding each further channel rounds at the size of the fill.
    case.assert_local("y", "dw", y_roundings=np.where(clean, 128, 192))
    if np.isfinite(fill):
        assert_close(case.forward(), case.truth()[0])


@pytest.mark.parametrize("fill", [-9999, 1e20, np.inf, np.nan])
def test_a_wild_gradient_at_a_few_pixels(case, rng, fill):
    case.delta[rng.random(case.delta.shape[:3]) < 0.01] = fill
    case.assert_local("dx")


@pytest.mark.parametrize("seed", range(3))
def test_one_masked_pixel_of_any_size_leaves_the_filters_gradient(seed):
    case = Case(np.random.default_rng(seed), np.float32, (16, 32, 32, 32), (3, 3), 32, {"padding": SAME})
    case.delta[3, 9:12, 13:16] = 0
    truth = case.truth()[2]
    for fill in np.geomspace(100, 1e6, 30):
        case.x[3, 10, 14] = -fill
        assert_close(case.backward()[1], truth)


def test_upsampling_by_one_leaves_a_nan_where_it_is():
    x = np.ones((1, 4, 4, 1), np.float32)
    x[0, 2, 2] = np.nan
    np.testing.assert_array_equal(fb.Network([fb.Upsample(1, "bilinear")], (4, 4, 1)).predict(x), x)


def test_a_nan_in_the_last_step_reaches_only_the_last_tap(rng, dtype):
    case = Case(rng, dtype, *CONVOLUTIONS["causal"])
    case.x[:, :, -1] = np.nan
    np.testing.assert_array_equal(np.isnan(case.backward()[1]).all((0, 2, 3)), [False, False, True])
    case.assert_local("dw")


def test_one_nan_pixel_spoils_nine_outputs(rng, dtype):
    case = Case(rng, dtype, *CONVOLUTIONS["3x3"])
    for position in range(3, 7):
        case.x[position - 3, position, position] = np.nan
    assert np.isnan(case.forward()).any(-1).sum((1, 2)).tolist() == [9, 9, 9, 9, 0, 0]


def test_a_blank_window_gives_exactly_the_bias(case, rng):
    case.x[:, :, : case.x.shape[2] // 2 + 1] = 0
    case.x[0] *= rng.random((*case.x.shape[1:3], 1)) < 0.02
    blank = twins.conv2d(case.x != 0, np.ones(case.w.shape), 0, **case.sliding)[..., 0] == 0
    np.testing.assert_array_equal(case.forward()[blank], np.broadcast_to(case.b, (blank.sum(), len(case.b))))


@pytest.mark.parametrize("density", [0.003, 0.03])
@pytest.mark.parametrize("has_sparse_filters", [False, True])
def test_a_gradient_whose_every_term_is_zero_is_zero(case, rng, density, has_sparse_filters):
    case.x *= rng.random(case.x.shape) < density
    case.delta *= rng.random(case.delta.shape) < density
    case.w *= rng.random(case.w.shape) < (0.1 if has_sparse_filters else 1)
    for actual, truth, terms in zip(case.backward(), case.truth()[1:], case.terms()[1:], strict=True):
        assert not actual[terms == 0].any()
        assert_close(actual, truth)


def test_rounding_that_cancelling_neighbours_leave_in_such_zeros_is_rare_and_tiny():
    """The one known exception, which the manual states: a tile's only terms cancel, and hide its rounding."""
    leftovers = []
    for seed in range(12):
        rng = np.random.default_rng(seed)
        case = Case(rng, np.float32, (8, 1, 120, 96), (1, 5), 64, {"padding": ((0, 0), (2, 2))})
        for array, density in ((case.x, 0.003), (case.delta, 0.003), (case.w, 0.1)):
            array *= rng.random(array.shape) < density
        pairs = zip(case.backward(), case.terms()[1:], strict=True)
        leftovers += [abs(actual[terms == 0]) / abs(actual).max() for actual, terms in pairs]
    leftovers = np.concatenate(leftovers)
    assert np.count_nonzero(leftovers) < 1e-5 * len(leftovers)
    assert leftovers.max() < 1e-6


def test_a_masked_filter_does_not_look_ahead(rng, dtype):
    case = Case(rng, dtype, *CONVOLUTIONS["3x3"])
    case.w[2] = case.w[1, 1:] = 0
    case.delta[:] = 0
    case.delta[:, 6, 5] = 1
    assert np.argwhere(case.backward()[0].any((0, 3))).tolist() == [[5, 4], [5, 5], [5, 6], [6, 4]]


def test_one_sample_never_changes_the_bits_of_another(case):
    y, dx = case.forward(), case.backward()[0]
    case.x[0, :, ::5] = case.delta[0, :, ::5] = 1e20
    case.x[0, 0, 1] = case.delta[0, 0, 1] = np.nan
    np.testing.assert_array_equal(case.forward()[1:], y[1:])
    np.testing.assert_array_equal(case.backward()[0][1:], dx[1:])


def test_exact_precision_gives_equal_windows_equal_bits(case):
    case.x[:] = case.x[0, 0, 0]
    case.sliding = {**case.sliding, "padding": VALID}
    y = case.forward(precision="exact")
    np.testing.assert_array_equal(y, np.broadcast_to(y[0, 0, 0], y.shape))


def test_relu_stays_off_on_a_blank_background(rng, dtype):
    net = fb.Network([fb.Conv2d(32, 3, padding=1), fb.ReLU()], (16, 16, 32), dtype, seed=0)
    w = net.state_dict()["0.weight"]
    net.load_state_dict({"0.weight": w, "0.bias": np.zeros(32)})
    x = np.zeros((4, 16, 16, 32), dtype)
    x[:, 5:10, 6:9] = rng.random((4, 5, 3, 32))
    net.backward(np.ones_like(net.forward(x)))
    active = twins.conv2d(x, w, 0, padding=SAME) > 0
    np.testing.assert_array_equal(net.gradients()["0.bias"], active.sum((0, 1, 2)))


@pytest.mark.parametrize("seed", range(5))
def test_adam_leaves_the_weights_that_one_hot_input_never_meets(seed):
    rng = np.random.default_rng(seed)
    x = np.eye(32, dtype=np.float32)[rng.integers(32, size=(16, 64))]
    layers = [fb.Conv1d(32, 3, padding=1), fb.MaxPool1d(64), fb.Flatten(), fb.Dense(2)]
    assert any(algorithm == "winograd" for _, _, algorithm, _ in kernels_of(layers, (64, 32), 16))
    net = fb.Network(layers, (64, 32), seed=seed)
    before, trainer = net.state_dict()["0.weight"], fb.Trainer(net, fb.CrossEntropy(), fb.Adam())
    z = twins.conv2d(x[:, None], before[None], 0, padding=((0, 0), (1, 1)))
    may_win = z >= z.max(2, keepdims=True) - 1e-5
    met = twins.conv2d(x[:, None], before[None], 0, may_win, padding=((0, 0), (1, 1)))[1][0] > 0
    trainer.step(x, rng.integers(2, size=16))
    assert np.mean(~met) > 0.3
    np.testing.assert_array_equal(net.state_dict()["0.weight"][~met], before[~met])


def test_precision_can_be_assigned_and_is_saved(rng, tmp_path):
    net = fb.Network([fb.Conv2d(32, 3)], (18, 18, 32), seed=0)
    trainer, x = fb.Trainer(net, fb.MSE(), fb.SGD(0)), np.ones((8, 18, 18, 32), np.float32)

    def distinct_outputs():
        y = net.predict(x)
        return len(np.unique(y[..., 0])), len(np.unique(net.forward(x)[..., 0])), trainer.step(x, y)

    assert min(distinct_outputs()[:2]) > 1
    net.precision = "exact"
    assert distinct_outputs() == (1, 1, 0)
    net.save(tmp_path / "net")
    assert fb.load(tmp_path / "net").precision == "exact"
    with pytest.raises(ValueError, match="precision must be one of 'exact', 'full', 'mixed', got 'half'"):
        net.precision = "half"


@pytest.mark.parametrize(("length", "dilation", "padding"), [(301, 4, "causal"), (203, 3, "same"), (150, 8, 5)])
def test_dilated_signals_of_any_length(rng, length, dilation, padding):
    layers = [fb.Conv1d(64, 3, padding=padding, dilation=dilation)]
    assert any(algorithm == "winograd" for _, _, algorithm, _ in kernels_of(layers, (length, 64), 8))
    x, results = rng.standard_normal((8, length, 64)), []
    for precision in ("full", "exact"):
        net = fb.Network(layers, x.shape[1:], np.float64, seed=0, precision=precision)
        y = net.forward(x)
        results.append([y, net.backward(np.sin(y)), *net.gradients().values()])
    for actual, truth in zip(*results, strict=True):
        assert_close(actual, truth)
