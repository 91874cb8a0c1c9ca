"""For each case of `asv_benchmarks/cases.py`, the same job done by its peers.

A rival is a list of calls, such as PyTorch in either memory format, of which the fastest counts. Peers get their data
already in their own tensors.
"""

import tempfile
from functools import partial, singledispatch
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from numpy.lib.stride_tricks import sliding_window_view
from sklearn import neural_network
from torch.nn import functional as F

import fastbp as fb
from asv_benchmarks import cases, projects
from race.contestants import torch_pass

aten = torch.ops.aten
CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def formats(x):
    """A channels-last array as PyTorch's tensors, in each memory format."""
    tensor = torch.from_numpy(x).movedim(-1, 1)
    return [tensor.contiguous(), tensor] if x.ndim in CHANNELS_LAST else [tensor.contiguous()]


def converted(net, tensor):
    """In the memory format of this input."""
    model = fb.torch.to_torch(net)
    return model if tensor.is_contiguous() else model.to(memory_format=CHANNELS_LAST[tensor.ndim])


@singledispatch
def rivals(case):
    raise NotImplementedError(case)


@rivals.register
def _(case: cases.Kernel):
    first, (n, h, w, c) = case.channels_first, case.shape
    x = cases.images(case.shape, first)
    tensor, axes = torch.from_numpy(x), (2, 3) if first else (1, 2)
    pad = [(int(axis in axes),) * 2 for axis in range(4)]
    order = (0, 2, 3, 1, 4, 5) if first else (0, 1, 2, 4, 5, 3)

    def numpy_im2row():
        return sliding_window_view(np.pad(x, pad), (3, 3), axes).transpose(order).reshape(-1, 9 * c)

    def torch_im2row():
        windows = (
            F.pad(tensor, [size for pair in pad[::-1] for size in pair]).unfold(axes[0], 3, 1).unfold(axes[1], 3, 1)
        )
        return windows.permute(order).reshape(-1, 9 * c)

    def col2im(zeros, taps):
        padded = zeros((n, h + 2, w + 2, c))
        for i, j in np.ndindex(3, 3):
            padded[:, i : i + h, j : j + w] += taps[..., i, j] if first else taps[..., i, j, :]
        return padded[:, 1:-1, 1:-1]

    if case.name == "im2row":
        calls = [numpy_im2row, torch_im2row]
    elif case.name == "col2im":
        taps = numpy_im2row().reshape(n, h, w, *((c, 3, 3) if first else (3, 3, c)))
        rows = torch.from_numpy(taps).reshape(n, h * w, -1)
        calls = [
            partial(col2im, partial(np.zeros, dtype=np.float32), taps),
            partial(col2im, torch.zeros, torch.from_numpy(taps)),
        ]
        calls += [lambda: F.fold(rows.transpose(1, 2), (h, w), 3, padding=1)] * first
    elif case.name == "bias_grad":
        calls = [partial(array.sum, (0, *axes)) for array in (x, tensor)]
    elif first:
        z, torch_z = x.copy(), tensor.clone()
        calls = [lambda: x * (1 - np.tanh(z) ** 2), lambda: aten.tanh_backward.default(tensor, torch_z.tanh())]
    else:
        z = x.copy()
        calls = [lambda: x * (z > 0), partial(aten.threshold_backward.default, tensor, torch.from_numpy(z), 0)]
    return {"NumPy or PyTorch": calls}


@rivals.register
def _(case: cases.Op):
    x, w = (torch.from_numpy(array) if np.ndim(array) else array for array in case.arrays())
    bias, window = torch.zeros(case.outputs), ([case.stride] * 2, [(case.kernel - 1) // 2] * 2, [1, 1])
    if case.name != "dense" and not case.channels_first:
        x = x.movedim(-1, 1)
        w = w.permute(3, 2, 0, 1).contiguous(memory_format=torch.channels_last) if case.outputs else w
    forward = {
        "dense": partial(torch.addmm, bias, x, w),
        "conv2d": partial(F.conv2d, x, w, bias, *window),
        "max_pool2d": partial(F.max_pool2d, x, w, *window),
    }[case.name]
    delta = forward()

    def pool_backward():
        """Like ours, it has only x to find the winners from."""
        winners = F.max_pool2d(x, w, *window, return_indices=True)[1]
        return aten.max_pool2d_with_indices_backward.default(delta, x, [w, w], *window, False, winners)

    backward = {
        "dense": lambda: (delta @ w.T, x.T @ delta, delta.sum(0)),
        "conv2d": partial(
            aten.convolution_backward.default, delta, x, w, [case.outputs], *window, False, [0, 0], 1, [True] * 3
        ),
        "max_pool2d": pool_backward,
    }[case.name]
    return {"PyTorch": [backward if case.is_backward else forward]}


def predictors(net, x):
    def eager(tensor):
        return partial(torch.inference_mode()(converted(net, tensor)), tensor)

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = fb.get_num_threads()
    with tempfile.TemporaryDirectory() as folder:
        fb.onnx.export(net, path := Path(folder, "model.onnx"))
        session = onnxruntime.InferenceSession(path, options)
    runtime = partial(session.run, None, {session.get_inputs()[0].name: x})
    return {"PyTorch": [eager(tensor) for tensor in formats(x)], "ONNX Runtime": [runtime]}


@rivals.register
def _(case: cases.Job):
    x, y = case.data()
    if case.interface == "predict":
        return predictors(case.trainer().net, x)
    if case.interface == "fit_bytes":
        return {"bare steps": [case._replace(interface="bare_steps").prepare()]}
    return {"PyTorch": [torch_pass(case.work, x, y, channels_last=last) for last in {False, x.ndim == 4}]}


@rivals.register
def _(case: cases.OneLayer):
    def both_passes(x):
        model = converted(fb.Network([case.layer], case.shape[1:]), x).train()
        sources = x.requires_grad_(), *model.parameters()
        delta = model(x).detach()
        return lambda: torch.autograd.grad(model(x), sources, delta)

    return {"PyTorch": [both_passes(x) for x in formats(cases.normal(*case.shape))]}


@rivals.register
def _(case: projects.Project):
    (first, *others), y = case.data()

    def stepper(x):
        model, inputs = converted(case.network(), x).train(), (x, *map(torch.from_numpy, others))
        optimizer = torch.optim.Adam(model.parameters(), projects.RATE, fused=True)

        def step():
            optimizer.zero_grad()
            F.cross_entropy(model(*inputs), torch.from_numpy(y)).backward()
            optimizer.step()

        return step

    return {"PyTorch": [stepper(x) for x in formats(first)]}


@rivals.register
def _(case: cases.OneLoss):
    losses = {"BinaryCrossEntropy": F.binary_cross_entropy_with_logits, "MAE": F.l1_loss, "Huber": F.huber_loss}
    z = torch.from_numpy(cases.normal(*case.shape)).requires_grad_()
    y = (z > 0.5).float()
    return {"PyTorch": [lambda: torch.autograd.grad(losses[case.name](z, y), z)]}


@rivals.register
def _(case: cases.OneOptimizer):
    parameters = list(fb.torch.to_torch(cases.Job("step", case.workload).trainer().net).parameters())
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter)
    kind, fastest = getattr(torch.optim, case.name), "fused" if case.name == "AdamW" else "foreach"
    return {"PyTorch": [kind(parameters, cases.RATE, **options).step for options in ({}, {fastest: True})]}


@rivals.register
def _(case: cases.SklearnFit):
    return {"scikit-learn": [case.prepare(neural_network)]}


@rivals.register
def _(case: cases.TorchScript):
    return {"eager": [case.prepare(backend=None)]}
