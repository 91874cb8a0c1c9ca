"""Random graphs agree with PyTorch, and survive a file, `to_torch` and ONNX Runtime."""

import numpy as np
import pytest

import fastbp as fb
from tests.graphs import RandomGraph
from tests.helpers import assert_all_close, assert_close, assert_same_state

torch, onnx, onnxruntime = map(pytest.importorskip, ("torch", "onnx", "onnxruntime"))
from tests.peers.torch_twin import TorchTwin  # noqa: E402


class Eager:
    """The `xp` for PyTorch."""

    stop_gradient = staticmethod(torch.detach)
    constant = staticmethod(torch.tensor)
    transpose = staticmethod(torch.permute)
    max = staticmethod(torch.amax)
    min = staticmethod(torch.amin)

    def __init__(self, twin):
        self.twin = twin

    def __getattr__(self, name):
        return getattr(torch, name)

    def Parameter(self, initial, name):
        return self.twin.arrays[name]

    def call(self, sequential, x):
        return self.twin.chain(sequential.layers, x, f"{sequential.name}.")

    def index(self, x, key):
        places = np.arange(x.numel()).reshape(x.shape)[key]
        return x.flatten()[places.copy()]

    def split(self, x, sections, axis):
        return x.chunk(sections, axis)

    def pad(self, x, widths, constant_values):
        return torch.nn.functional.pad(x, [size for pair in widths[::-1] for size in pair], value=constant_values)

    def take_along_axis(self, x, indices, axis):
        return torch.take_along_dim(x, indices % x.shape[axis], axis)


def pytorchs_results(graph, net):
    twin = TorchTwin(net)
    function = graph.function(Eager(twin))
    x = {key: torch.tensor(array, requires_grad=key != "indices") for key, array in graph.x.items()}
    twin.training = True
    outputs = function(**x)
    leaves = {name: leaf for name, leaf in (x | twin.arrays).items() if leaf.requires_grad}
    total = sum((outputs[key] * torch.tensor(delta)).sum() for key, delta in graph.deltas(net).items())
    gradients = torch.autograd.grad(total, list(leaves.values()), materialize_grads=True)
    results = {f"forward {key}": y for key, y in outputs.items()}
    results |= {f"∂{name}": gradient for name, gradient in zip(leaves, gradients, strict=True)}
    twin.training = False
    results |= twin.arrays | {f"predict {key}": y for key, y in function(**x).items()}
    return {name: tensor.detach().numpy() for name, tensor in results.items()}


@pytest.mark.parametrize("fuses", [True, False], ids=["fused", "unfused"])
def test_they_agree_with_pytorch(graph_seed, fuses):
    graph = RandomGraph.of(graph_seed)
    net = graph.network()
    net.fuses = fuses
    truths = pytorchs_results(graph, net)
    assert_all_close(graph.run(net), truths)


def test_they_survive_a_file(graph_seed, tmp_path):
    graph = RandomGraph.of(graph_seed)
    net = graph.network()
    net.save(tmp_path / "graph.safetensors")
    assert_same_state(graph.run(fb.load(tmp_path / "graph.safetensors")), graph.run(net))


def test_they_survive_to_torch(graph_seed):
    graph = RandomGraph.of(graph_seed)
    net = graph.network()
    module, deltas = fb.torch.to_torch(net), graph.deltas(net)
    x = {key: torch.tensor(array, requires_grad=key != "indices") for key, array in graph.x.items()}
    outputs = {key: y.movedim(1, -1) for key, y in module({key: t.movedim(-1, 1) for key, t in x.items()}).items()}
    assert_all_close({key: y.detach().numpy() for key, y in outputs.items()}, net.forward(graph.x, training=False))
    total = sum((outputs[key] * torch.tensor(delta)).sum() for key, delta in deltas.items())
    (gradient,) = torch.autograd.grad(total, x["image"], materialize_grads=True)
    assert_close(gradient.numpy(), net.backward(deltas)["image"], 1e-9, floor=1e-3)


def test_they_survive_onnx_runtime(graph_seed, tmp_path):
    graph, path = RandomGraph.of(graph_seed), tmp_path / "graph.onnx"
    net = graph.network()
    fb.onnx.export(net, path)
    onnx.checker.check_model(path, full_check=True)
    session = onnxruntime.InferenceSession(path)
    types = {end.name: np.int64 if "int64" in end.type else np.float32 for end in session.get_inputs()}
    assert list(types) == list(graph.x)
    outputs = session.run(None, {key: array.astype(types[key]) for key, array in graph.x.items()})
    truths = net.predict(graph.x)
    assert [end.name for end in session.get_outputs()] == list(truths)
    for output, truth in zip(outputs, truths.values(), strict=True):
        assert_close(output, truth, 1e-5, floor=1)
