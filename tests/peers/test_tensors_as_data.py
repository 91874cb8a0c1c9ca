"""PyTorch's tensors, where fastbp expects arrays."""

import numpy as np
import pytest

import fastbp as fb

torch = pytest.importorskip("torch")

VALUES = np.arange(12, dtype=np.float32).reshape(4, 3) / 4  # exact in every type below


def results(x):
    trainer = fb.Trainer(fb.Network([fb.Dense(3)], 3, seed=0), fb.MSE(), fb.SGD(0.1))
    net = trainer.net
    history = trainer.fit(x, x, batch_size=2, progress=False)
    return history, trainer.step(x, x), net.predict(x), net.forward(x), net.backward(x), fb.ops.bias_grad(x)


@pytest.mark.parametrize("container", [lambda tensor: tensor, list])
@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("kind", ["float32", "float16", "bfloat16", "float8_e4m3fn"])
def test_a_tensor_counts_as_its_values(kind, requires_grad, container):
    tensor = torch.tensor(VALUES).to(getattr(torch, kind)).requires_grad_(requires_grad)
    np.testing.assert_equal(results(container(tensor)), results(VALUES))


def test_numpy_arrays_of_bfloat16_count_as_their_values():
    np.testing.assert_equal(results(VALUES.astype(pytest.importorskip("ml_dtypes").bfloat16)), results(VALUES))


def test_parameters_can_be_loaded_and_a_loss_may_return_tensors():
    def by_autograd(output, y):
        output = torch.tensor(output, requires_grad=True)
        value = torch.nn.functional.mse_loss(output, torch.tensor(y))
        return value, torch.autograd.grad(value, output)[0]

    net, linear = fb.Network([fb.Dense(3)], 3), torch.nn.Linear(3, 3)
    net.load_state_dict({"0.weight": linear.weight.T, "0.bias": linear.bias})
    expected = torch.nn.functional.mse_loss(linear(torch.tensor(VALUES)), torch.tensor(VALUES)).item()
    assert fb.Trainer(net, by_autograd, fb.SGD()).step(VALUES, VALUES) == pytest.approx(expected, rel=1e-5)
