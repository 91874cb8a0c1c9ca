"""The sweep over batch sizes and thread counts, against PyTorch."""

import pytest

from tests.sweep import MOMENTUM, RATE, Case

torch = pytest.importorskip("torch")

from tests.peers.torch_twin import TorchTwin  # noqa: E402


def run_in_pytorch(case):
    twin, x, y = TorchTwin(case.network()), torch.tensor(case.x), torch.tensor(case.y)
    learned = {name: array for name, array in twin.arrays.items() if array.requires_grad}
    optimizer = torch.optim.SGD(learned.values(), RATE, momentum=MOMENTUM)
    first, second = slice(case.batch), slice(case.batch, None)

    def step(rows):
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(twin(x[rows], training=True), y[rows])
        loss.backward()
        optimizer.step()
        return loss.item()

    results = {"step": step(first)}
    results |= {f"gradient of {name}": array.grad.numpy().copy() for name, array in learned.items()}
    results["fit"] = sum(step(rows) * len(x[rows]) for rows in (first, second)) / len(x)
    with torch.no_grad():
        outputs = twin(x[first], training=False)
    results["evaluate"] = torch.nn.functional.cross_entropy(outputs, y[first]).item()
    results["predict"] = outputs.numpy()
    return results | {name: array.detach().numpy() for name, array in twin.arrays.items()}


def test_random_networks_give_what_pytorch_gives(sweep_seed, monkeypatch):
    case = Case.of(sweep_seed)
    case.check(run_in_pytorch(case), monkeypatch)
