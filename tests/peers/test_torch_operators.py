"""PyTorch's own samples for each operation that the backend takes, read from where PyTorch is installed."""

import operator
import warnings

import pytest

torch = pytest.importorskip("torch")
from torch._subclasses import FakeTensorMode  # noqa: E402
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten  # noqa: E402

from fastbp.torch import backend  # noqa: E402

with warnings.catch_warnings(action="ignore"), torch.backends.__allow_nonbracketed_mutation():
    from torch.testing._internal.common_methods_invocations import op_db

pytestmark = pytest.mark.filterwarnings("ignore")

FUNCTIONS = """
    abs add addcmul addmm amax amin cat chunk clamp clamp_max clamp_min clone contiguous cos div.no_rounding_mode eq
    exp expand expm1 flatten flip ge gt le linalg.vector_norm log1p log_softmax logical_and logical_not
    logical_or logical_xor lt masked_fill matmul max.reduction_with_dim maximum mean minimum mm movedim mul narrow ne
    neg permute pow reciprocal repeat reshape roll rsqrt rsub select select_scatter sigmoid sin slice_scatter
    softmax split split_with_sizes sqrt square squeeze stack std sub sum t tanh transpose unbind unflatten unsqueeze var
    var_mean view where
"""
LAYERS = """
    adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d adaptive_max_pool1d adaptive_max_pool2d
    adaptive_max_pool3d avg_pool1d avg_pool2d avg_pool3d batch_norm binary_cross_entropy_with_logits celu
    channel_shuffle conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d cosine_similarity
    cross_entropy elu embedding gelu glu group_norm hardsigmoid hardswish hardtanh huber_loss instance_norm
    interpolate.area interpolate.bilinear interpolate.linear interpolate.nearest interpolate.trilinear l1_loss
    layer_norm leaky_relu linear logsigmoid max_pool1d max_pool2d max_pool3d mish mse_loss nll_loss normalize
    pad.circular pad.constant pad.reflect pad.replicate pixel_shuffle pixel_unshuffle prelu relu relu6 rms_norm selu
    silu smooth_l1_loss softplus softsign threshold
"""
OPERATIONS = {op.full_name: op for op in op_db}
NAMES = [*FUNCTIONS.split(), *(f"nn.functional.{name}" for name in LAYERS.split())]
USUAL_SAMPLES = 8  # that must have run on fastbp before the rest are left to `make test-sweep`


def as_dynamo_would(function, tensors):
    """A graph of one call. Its floats then go through a sum, as a lone view or probability would stay in PyTorch."""
    graph, fakes = torch.fx.Graph(), FakeTensorMode()

    def noting(node, value):
        node.meta["example_value"] = value
        return node

    def call(target, *arguments):
        with fakes:
            value = target(*torch.fx.map_arg(arguments, lambda node: node.meta["example_value"]))
        return noting(graph.call_function(target, arguments), value)

    inputs = [noting(graph.placeholder(f"x{n}"), fakes.from_tensor(x)) for n, x in enumerate(tensors)]
    results = call(function, *inputs)
    picked = [call(operator.getitem, results, n) for n in range(len(results.meta["example_value"]))]
    graph.output([call(operator.add, node, 0.0) for node in picked])
    return torch.fx.GraphModule(torch.nn.Module(), graph)


def outcome(function, tensors):
    tensors = [x.detach().clone().requires_grad_(x.requires_grad) for x in tensors]
    outputs = function(*tensors)
    learned, moving = ([x for x in each if x.requires_grad] for each in (tensors, outputs))
    deltas = [torch.arange(1.0, y.numel() + 1, dtype=y.dtype).sin().view(y.shape) for y in moving]
    return outputs, moving and torch.autograd.grad(moving, learned, deltas, allow_unused=True), tensors


def ran_on_fastbp(op, sample):
    """Checks the sample's results, gradients and writes."""
    leaves, structure = tree_flatten((sample.input, sample.args, sample.kwargs))
    tensors = [leaf.clone() for leaf in leaves if isinstance(leaf, torch.Tensor)]

    def under_test(*tensors):
        given = iter(tensors)
        first, args, kwargs = tree_unflatten([next(given) if torch.is_tensor(x) else x for x in leaves], structure)
        return tuple(y for y in tree_leaves(op.op(first, *args, **kwargs)) if y.dtype != torch.int64)

    try:
        module = as_dynamo_would(under_test, tensors)
    except RuntimeError:  # it needs data, so Dynamo would not have handed it over
        return False
    truth = outcome(module.forward, tensors)
    compiled = backend(module, tensors)
    if any(node.target is under_test for node in module.graph.nodes):
        return False
    torch.testing.assert_close(outcome(compiled, tensors), truth, equal_nan=True, msg=lambda text: f"{text}\n{sample}")
    return True


@pytest.mark.parametrize("name", NAMES)
def test_pytorchs_own_samples(name, request, record_property):
    op, ran, tried = OPERATIONS[name], 0, 0
    samples = list(op.sample_inputs("cpu", torch.float64, requires_grad=op.supports_autograd))
    for number in torch.randperm(len(samples), generator=torch.Generator().manual_seed(0)).tolist():
        if ran < USUAL_SAMPLES or request.config.getoption("sweep"):
            ran, tried = ran + ran_on_fastbp(op, samples[number]), tried + 1
    record_property("samples", f"{ran} of {tried}")
    assert ran
