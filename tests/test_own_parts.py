import pickle

import numpy as np
import pytest

import fastbp as fb
from tests import twins
from tests.helpers import assert_close, assert_same_state


def mish(z):
    return z * np.tanh(np.log1p(np.exp(z)))


def mish_slope(z):
    gate = np.tanh(np.log1p(np.exp(z)))
    return gate + z * (1 - gate**2) / (1 + np.exp(-z))


def gain_forward(x, gain):
    return x * gain


def gain_backward(grad, x, gain):
    return grad * gain, {"gain": (grad * x).sum(0)}


def gain_parameters(shape, rng):
    return {"gain": rng.uniform(1, 2, shape)}


MISH, GAIN = (
    fb.Activation("mish", mish, mish_slope),
    fb.NumpyLayer("gain", gain_forward, gain_backward, gain_parameters),
)


def squared_error(output, y):
    return ((output - y) ** 2).mean(), 2 * (output - y) / y.size


def test_an_activation_serves_its_layer_and_hadamard(rng, dtype):
    z, grad = 3 * rng.standard_normal((2, 7, 11)).astype(dtype)
    net = fb.Network([MISH], 11, dtype)
    assert_close(net.forward(z), mish(z.astype(float)))
    assert_close(net.backward(grad), grad * mish_slope(z.astype(float)))
    assert_close(fb.ops.hadamard(grad, z, MISH), grad * mish_slope(z.astype(float)))


def test_every_numpy_function_that_an_activation_may_use(dtype):
    def everything(z):
        bounded = np.clip(z, -2, 3) + np.maximum(0, z) - np.minimum(z, 1) + np.sign(z) * (z > 1) + np.float64(2) * -z
        return (
            bounded
            + np.where(z < 0, np.expm1(z), np.log(1 + np.square(z)))
            + np.sqrt(np.abs(z)) ** 1.5
            + np.cos(z)
            + 2**z
        )

    z = np.linspace(-5, 5, 101, dtype=dtype)[None]
    assert_close(
        fb.Network([fb.Activation("all", everything, np.sin)], 101, dtype).predict(z), everything(z.astype(float))
    )


def test_activations_with_one_name_keep_their_own_code():
    nets = [fb.Network([fb.Activation("scale", lambda z, k=k: k * z, lambda z, k=k: k)], 1) for k in (2, 3)]
    assert [net.predict([[1]]).item() for net in nets] == [2, 3]


@pytest.mark.parametrize(
    ("function", "message"), [(lambda z: max(z, 0), "np.where"), (np.arcsinh, "arcsinh has no vector")]
)
def test_an_activation_that_cannot_be_compiled(function, message):
    with pytest.raises(ValueError, match=f"'mine' cannot be compiled.*{message}"):
        fb.Activation("mine", function, function)


def test_a_numpy_layer_between_compiled_ones(rng):
    net = fb.Network([fb.Dense(4), MISH, GAIN, fb.Dense(2)], 3, np.float64, seed=0)
    x, delta, state = rng.standard_normal((6, 3)), rng.standard_normal((6, 2)), net.state_dict()

    def output():
        return mish(x @ state["0.weight"] + state["0.bias"]) * state["2.gain"] @ state["3.weight"] + state["3.bias"]

    assert_close(net.forward(x), output())
    net.backward(delta)
    for name, gradient in net.gradients().items():
        assert_close(gradient, twins.finite_differences(lambda: np.vdot(output(), delta), state[name]), 1e-7)


def test_own_parts_are_saved_by_name_and_resume(rng, tmp_path):
    x, y = rng.standard_normal((2, 20, 3))
    net = fb.Network([fb.Dense(3), MISH, fb.Residual([GAIN])], 3)
    trainer, path = fb.Trainer(net, squared_error, fb.Adam(schedule=np.exp2)), tmp_path / "own.safetensors"
    trainer.fit(x, y, batch_size=8, progress=False)
    trainer.save(path)
    with pytest.raises(ValueError, match=r"pass custom=\{'gain'"):
        fb.load(path, custom={"mish": MISH})
    custom = {"mish": MISH, "gain": GAIN, "squared_error": squared_error, "exp2": np.exp2}
    copies = [fb.Trainer.load(path, custom), pickle.loads(pickle.dumps(trainer))]
    for each in (trainer, *copies):
        each.fit(x, y, batch_size=8, progress=False)
        assert_same_state(each.net.state_dict(), net.state_dict())


def test_check_gradients_passes_what_is_right(rng):
    net = fb.Network([fb.Dense(4), fb.ReLU(), MISH, fb.Residual([GAIN])], 3)
    before, report = net.state_dict(), fb.check_gradients(net, rng.random((5, 3)), rng.random((5, 4)), squared_error)
    assert report
    assert str(report) == "all 8 gradients agree with finite differences"
    assert_same_state(net.state_dict(), before)


def test_check_gradients_says_where_it_is_wrong(rng):
    wrong = fb.NumpyLayer(
        "gain", gain_forward, lambda g, x, gain: (g * gain, {"gain": (g * x).mean(0)}), gain_parameters
    )
    net = fb.Network([fb.Dense(4), fb.Residual([wrong]), fb.Activation("sine", np.sin, np.sin), fb.Dense(2)], 3)
    report = fb.check_gradients(net, rng.random((5, 3)), rng.random((5, 2)), lambda z, y: (((z - y) ** 2).sum(), z - y))
    assert not report
    assert [finding.where for finding in report.failures] == [
        "layer 1.body.0 (gain): the gradient of gain",
        "layer 2 (sine): the input's gradient",
        "the gradient of the loss <lambda>",
    ]
    assert not fb.check_gradients(fb.Activation("nearly", np.sin, lambda z: 1.001 * np.cos(z)))


def test_a_numpy_layer_that_returns_the_wrong_shape():
    net = fb.Network([fb.NumpyLayer("bad", lambda x: x, lambda grad, x: grad[0])], 3)
    with pytest.raises(ValueError, match=r"'bad': expected an input gradient of shape \(4, 3\), got \(3,\)"):
        net.backward(net.forward(np.ones((4, 3))))
