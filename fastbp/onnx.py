"""Writes a network's inference pass as an ONNX model."""

import math
import os
from typing import Any

import numpy as np

import fastbp as fb
from fastbp.atomic_file import write_atomically
from fastbp.extras import import_extra
from fastbp.layers.base import Shape
from fastbp.layers.pooling import average_corrections
from fastbp.model import Node

onnx = import_extra("onnx", "onnx", "fastbp.onnx")

OPSET, IR_VERSION = 20, 9
SIMPLE = {fb.ReLU: "Relu", fb.Sigmoid: "Sigmoid", fb.Tanh: "Tanh", fb.Softmax: "Softmax", fb.Dropout: "Identity"}


class _Graph:
    """Tensors are channels-last between layers. Runtimes cancel the transposes around neighbouring image layers."""

    def __init__(self, state: dict[str, np.ndarray]) -> None:
        self.state, self.nodes, self.constants = state, list[Any](), list[Any]()

    def add(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        """Adds a node, and returns its output's name. An input that is not a name becomes a constant."""
        names = [value if isinstance(value, str) else self._constant(np.asarray(value)) for value in inputs]
        self.nodes.append(onnx.helper.make_node(operator, names, [f"t{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def _constant(self, array: np.ndarray) -> str:
        array = array.astype(np.float32 if array.dtype.kind == "f" else np.int64)
        self.constants.append(onnx.numpy_helper.from_array(array, f"c{len(self.constants)}"))
        return self.constants[-1].name

    def first(self, x: str, shape: Shape) -> str:
        return self.add("Transpose", x, perm=[0, len(shape), *range(1, len(shape))])

    def last(self, x: str, shape: Shape) -> str:
        return self.add("Transpose", x, perm=[0, *range(2, len(shape) + 1), 1])

    def chain(self, nodes: list[Node], x: str, shape: Shape) -> str:
        for node in nodes:
            x, shape = self.layer(node, x, shape), node.output_shape
        return x

    def layer(self, node: Node, x: str, shape: Shape) -> str:
        layer, add = node.layer, self.add
        arrays = {key: self.state[f"{node.name}.{key}"] for key in node.parameters}
        weight, bias = arrays.get("weight", np.ones(shape[-1])), arrays.get("bias", np.zeros(node.output_shape[-1]))
        match layer:
            case _ if type(layer) in SIMPLE:
                return add(SIMPLE[type(layer)], x)
            case fb.LeakyReLU():
                return add("LeakyRelu", x, alpha=layer.negative_slope)
            case fb.ELU():
                return add("Elu", x, alpha=layer.alpha)
            case fb.GELU():
                return add("Gelu", x, approximate=layer.approximate)
            case fb.SiLU():
                return add("Mul", x, add("Sigmoid", x))
            case fb.Softplus():
                scaled = add("Mul", x, layer.beta)
                curve = add("Div", add("Softplus", scaled), layer.beta)
                return add("Where", add("Greater", scaled, layer.threshold), x, curve)
            case fb.Dense():
                return add("Add", add("MatMul", x, weight), bias)
            case fb.Rescale():
                return add("Add", add("Mul", x, layer.scale), layer.offset)
            case fb.LayerNorm():
                return add("LayerNormalization", x, weight, bias, epsilon=layer.eps)
            case fb.Flatten() if layer.channels_first:
                *positions, channels = node.output_shape
                return self.last(add("Reshape", self.first(x, shape), [-1, channels, *positions]), node.output_shape)
            case fb.Flatten():
                return add("Reshape", x, [-1, *node.output_shape])
            case fb.Residual():
                return add("Add", *(self.chain(branch, x, shape) for branch in node.branches.values()))
            case fb.Concat():
                return add("Concat", *(self.chain(branch, x, shape) for branch in node.branches.values()), axis=-1)
            case fb.GlobalAvgPool():
                return add("Flatten", add("GlobalAveragePool", self.first(x, shape)))
            case fb.BatchNorm():
                inputs = self.first(x, shape), weight, bias, arrays["running_mean"], arrays["running_var"]
                y = add("BatchNormalization", *inputs, epsilon=layer.eps)
            case fb.Upsample():
                scales = [1.0, 1.0, *np.divide(node.output_shape, shape)[:-1]]
                y = add("Resize", self.first(x, shape), "", scales, mode=layer.mode.removeprefix("bi"))
            case fb.Conv1d() | fb.Conv2d() | fb.ConvTranspose2d():
                y = self.convolution(layer, self.first(x, shape), shape, weight, bias)
            case fb.MaxPool2d() | fb.AvgPool2d():
                y = self.pool(layer, self.first(x, shape), shape)
            case _:
                raise ValueError(f"layer {node.title} has no counterpart in ONNX")
        return self.last(y, node.output_shape)

    def convolution(self, layer: Any, x: str, shape: Shape, weight: np.ndarray, bias: np.ndarray) -> str:
        befores, afters = zip(*layer.geometry(shape).paddings()[-layer.axes :], strict=True)
        pads, sliding = [*befores, *(max(after, 0) for after in afters)], layer.sliding
        options = {"pads": pads, "strides": sliding.stride, "dilations": sliding.dilation, "group": layer.groups}
        filters = np.moveaxis(weight, (-1, -2), (0, 1))
        if isinstance(layer, fb.ConvTranspose2d):
            return self.add("ConvTranspose", x, filters, bias, output_padding=[max(-a, 0) for a in afters], **options)
        return self.add("Conv", x, filters, bias, **options)

    def pool(self, layer: Any, x: str, shape: Shape) -> str:
        sliding, axes = layer.sliding, layer.sliding.window(shape)[2 - layer.axes : 2]
        befores, afters = [axis.before for axis in axes], [max(axis.after, 0) for axis in axes]
        options = {"kernel_shape": sliding.kernel, "strides": sliding.stride}
        if isinstance(layer, fb.AvgPool2d):
            means = self.add("AveragePool", x, pads=[*befores, *afters], count_include_pad=1, **options)
            corrections = average_corrections(layer, shape)
            return means if np.allclose(corrections, 1, 1e-12, 0) else self.add("Mul", means, corrections)
        if max(sliding.dilation) == 1:
            return self.add("MaxPool", x, pads=[*befores, *afters], **options)
        padded = self.add("Pad", x, [0, 0, *befores, 0, 0, *afters], -math.inf)  # MaxPool's pads stay under its kernel
        return self.add("MaxPool", padded, dilations=sliding.dilation, **options)


def export(net: fb.Network, path: str | os.PathLike[str]) -> None:
    """The model takes "input" and gives "output" as `predict` does, for any batch size, in float32."""
    graph, helper = _Graph(net.state_dict()), onnx.helper
    result = graph.chain(net.engine.model.nodes, "input", net.input_shape)
    graph.nodes.append(helper.make_node("Identity", [result], ["output"]))
    ends = [
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", *shape])]
        for name, shape in (("input", net.input_shape), ("output", net.output_shape))
    ]
    options = {"producer_name": "fastbp", "ir_version": IR_VERSION, "opset_imports": [helper.make_opsetid("", OPSET)]}
    model = helper.make_model(helper.make_graph(graph.nodes, "fastbp", *ends, graph.constants), **options)
    write_atomically(path, model.SerializeToString())
