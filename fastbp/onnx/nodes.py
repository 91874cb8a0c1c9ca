"""A graph's ops as ONNX nodes, in inference mode and float32."""

import math
from collections.abc import Iterable, Mapping
from functools import singledispatchmethod
from typing import Any

import numpy as np
import onnx

from fastbp.graph.ops import elementwise, linear, norms, randomness, shapes, windows
from fastbp.graph.ops.tables import LookUp
from fastbp.graph.values import Graph, Op, Value, pruned
from fastbp.lowering.resampling import average_corrections, weights_of

FAR = 2**62  # an end beyond any axis
IN_TRAINING_ONLY = randomness.Drop | randomness.DropTogether | randomness.Jitter
NAMES = {
    **{
        name.lower(): name
        for name in ["Add", "Cos", "Equal", "Exp", "Greater", "Less", "Log", "Sign", "Sin", "Sqrt", "Tanh", "Where"]
    },
    **{"absolute": "Abs", "divide": "Div", "multiply": "Mul", "negative": "Neg", "power": "Pow", "subtract": "Sub"},
    **{"maximum": "Max", "minimum": "Min", "greater_equal": "GreaterOrEqual", "less_equal": "LessOrEqual"},
    **{"logical_and": "And", "logical_or": "Or", "logical_xor": "Xor", "logical_not": "Not"},
}


class Nodes:
    """Tensors are channels-last between ops. Runtimes cancel the transposes around neighbouring image ops."""

    def __init__(self, graph: Graph, state: Mapping[str, np.ndarray], inputs: list[str], taken: Iterable[str]) -> None:
        self.nodes: list[Any] = []
        self.constants: dict[str, np.ndarray] = {}
        self._prefix = "_" * (1 + max(len(name) - len(name.lstrip("_")) for name in taken))  # of no user's name
        self._first_input = inputs[0]
        self._arrays = {value: state[name] for name, value in graph.weights.items()}
        self._names: dict[Any, str] = dict(zip(graph.inputs, inputs, strict=True))
        for op, sources, (result, *_), label in pruned(graph.nodes, graph.outputs):
            try:
                self._names[result] = self._convert(op, *sources)
            except NotImplementedError:
                raise ValueError(f"layer {label.layer} has no counterpart in ONNX") from None
            except ValueError as error:
                raise ValueError(f"layer {label.layer}: {error}") from None

    def name(self, operand: Any) -> str:
        """A value's, or that of a new constant. A name stays as it is."""
        if isinstance(operand, str):
            return operand
        if not isinstance(operand, Value):
            return self._constant(np.asarray(operand))
        if operand not in self._names:
            self._names[operand] = self._constant(self._array(operand))
        return self._names[operand]

    def add(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        names = [*map(self.name, inputs)]
        self.nodes.append(onnx.helper.make_node(operator, names, [f"{self._prefix}t{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def _array(self, value: Value) -> np.ndarray:
        return self._arrays[value] if value.constant is None else value.constant

    def _constant(self, array: np.ndarray) -> str:
        name = f"{self._prefix}c{len(self.constants)}"
        with np.errstate(over="ignore"):
            self.constants[name] = array.astype(np.float32 if array.dtype.kind == "f" else np.int64, copy=False)
        return name

    def _first(self, x: Value) -> str:
        return self.add("Transpose", x, perm=[0, len(x.shape), *range(1, len(x.shape))])

    def _last(self, y: str, like: Value) -> str:
        return self.add("Transpose", y, perm=[0, *range(2, len(like.shape) + 1), 1])

    def _filters(self, w: Value) -> str:
        """Once for all calls of a shared layer."""
        if (w, "filters") not in self._names:
            self._names[w, "filters"] = self.name(np.moveaxis(self._array(w), (-1, -2), (0, 1)))
        return self._names[w, "filters"]

    @singledispatchmethod
    def _convert(self, op: Op, *inputs: Value) -> str:
        raise NotImplementedError

    @_convert.register
    def _(self, op: elementwise.Apply, x: Value, *others: Value) -> str:
        add = self.add
        match op.function:
            case "real":
                return add("Cast", x, to=onnx.TensorProto.FLOAT)
            case "epsilon":
                return add("Mul", x, float(np.finfo(np.float32).eps))
            case "not_equal":
                return add("Not", add("Equal", x, *others))
            case "clip":
                return add("Min", add("Max", x, others[0]), others[1])
            case "expm1":  # these two keep their digits near 0
                return add("Mul", add("Tanh", add("Mul", x, 0.5)), add("Add", add("Exp", x), 1.0))
            case "log1p":
                near_zero = add("Mul", add("Atanh", add("Div", x, add("Add", x, 2.0))), 2.0)
                return add("Where", add("Less", add("Abs", x), 0.5), near_zero, add("Log", add("Add", x, 1.0)))
        return add(NAMES[op.function], x, *others)

    @_convert.register
    def _(self, op: elementwise.Activate, z: Value) -> str:
        add, settings = self.add, op.settings
        match op.name:
            case "ReLU" | "Sigmoid" | "Tanh" | "Mish" | "SELU":
                return add(op.name.capitalize(), z)
            case "LeakyReLU":
                return add("LeakyRelu", z, alpha=settings["negative_slope"])
            case "ELU":
                return add("Elu", z, alpha=settings["alpha"])
            case "GELU":
                return add("Gelu", z, approximate=settings["approximate"])
            case "Hardtanh" | "ReLU6":
                return add("Clip", z, settings.get("min_val", 0.0), settings.get("max_val", 6.0))
            case "Hardsigmoid":
                return add("HardSigmoid", z, alpha=1 / 6)
            case "Hardswish":
                return add("HardSwish", z)
            case "SiLU":
                return add("Mul", z, add("Sigmoid", z))
            case "Softplus":
                scaled = add("Mul", z, settings["beta"])
                curve = add("Div", add("Softplus", scaled), settings["beta"])
                return add("Where", add("Greater", scaled, settings["threshold"]), z, curve)
        raise NotImplementedError

    @_convert.register
    def _(self, op: elementwise.StopGradient | IN_TRAINING_ONLY, x: Value) -> str:
        return self.name(x)

    @_convert.register
    def _(self, op: randomness.NoiseLike, x: Value) -> str:
        return self.add("ConstantOfShape", self.add("Shape", x))

    @_convert.register
    def _(self, op: elementwise.Broadcast, x: Value) -> str:
        batch = [self.add("Shape", self._first_input, end=1)] if op.is_batch else []
        return self.add("Expand", x, self.add("Concat", *batch, np.array(op.shape, np.int64), axis=0))

    @_convert.register
    def _(self, op: linear.MatMul, x: Value, w: Value, *bias: Value) -> str:
        y = self.add("MatMul", x, self.add("Transpose", w) if op.is_transposed else w)
        return self.add("Add", y, *bias) if bias else y

    @_convert.register
    def _(self, op: linear.Convolve, x: Value, w: Value, *bias: Value) -> str:
        befores, afters = zip(*op.sliding.paddings(x.shape), strict=True)
        options = {"strides": op.sliding.stride, "dilations": op.sliding.dilation, "group": op.groups}
        return self._last(
            self.add("Conv", self._first(x), self._filters(w), *bias, pads=[*befores, *afters], **options), x
        )

    @_convert.register
    def _(self, op: linear.ConvolveTransposed, x: Value, w: Value, *bias: Value) -> str:
        sliding, image = op.sliding, self._first(x)
        befores, afters = zip(*sliding.croppings(op.output_padding), strict=True)
        # ONNX Runtime wants output_padding under the stride. A line of zeros after the input stands for a whole stride.
        zero_lines, output_padding = np.divmod([max(-after, 0) for after in afters], sliding.stride)
        if zero_lines.any():
            image = self.add("Pad", image, [0] * (len(zero_lines) + 4) + [*zero_lines])
        options = {"strides": sliding.stride, "dilations": sliding.dilation, "group": op.groups}
        options |= {"pads": [*befores, *(max(after, 0) for after in afters)], "output_padding": output_padding.tolist()}
        return self._last(self.add("ConvTranspose", image, self._filters(w), *bias, **options), x)

    @_convert.register
    def _(self, op: norms.NormaliseBatch, x: Value, *weights: Value) -> str:
        return self._last(self.add("BatchNormalization", self._first(x), *weights, epsilon=op.eps), x)

    @_convert.register
    def _(self, op: norms.NormaliseRows, x: Value, *weights: Value) -> str:
        return self.add("LayerNormalization", x, *weights, epsilon=op.eps)

    @_convert.register
    def _(self, op: norms.ToProbabilities, z: Value) -> str:
        return self.add("Softmax", z)

    @_convert.register
    def _(self, op: norms.ToLogProbabilities, z: Value) -> str:
        return self.add("LogSoftmax", z)

    @_convert.register
    def _(self, op: norms.NormaliseGroups, x: Value, gamma: Value, beta: Value) -> str:
        image = self._first(x)
        plain = np.ones(op.groups), np.zeros(op.groups)
        groups = self.add("Reshape", image, [0, op.groups, -1])
        # Distances from the first element keep their digits, where the runtime's own mean of a flat image would not.
        distances = self.add("Sub", groups, self.add("Gather", groups, [0], axis=2))
        units = self.add("InstanceNormalization", distances, *plain, epsilon=op.eps)
        units = self._last(self.add("Reshape", units, self.add("Shape", image)), x)
        return self.add("Add", self.add("Mul", units, gamma), beta)

    @_convert.register
    def _(self, op: LookUp, table: Value, ids: Value) -> str:
        """Gather would count a negative id from the end, so bad ids go past the end, where it fails."""
        exact = self.add("Cast", ids, to=onnx.TensorProto.DOUBLE)
        whole = self.add("Cast", ids, to=onnx.TensorProto.INT64)
        is_id = self.add("Equal", exact, self.add("Abs", self.add("Floor", exact)))
        return self.add("Gather", table, self.add("Where", is_id, whole, np.array(table.shape[0])))

    @_convert.register
    def _(self, op: windows.Extend, x: Value) -> str:
        return self.add("Pad", x, np.transpose([(0, 0), *op.widths, (0, 0)]).ravel(), mode=op.mode)

    @_convert.register
    def _(self, op: windows.Refit, x: Value) -> str:
        """Axis by axis, for runtimes interpolate only along some."""
        y = self.name(x)
        for axis, (size, out) in enumerate(zip(x.shape, op.sizes, strict=False), 1):
            if out and out != size:
                y = self._refitted(y, axis, len(x.shape) + 1, size, op.along([axis - 1]))
        return y

    def _refitted(self, y: str, axis: int, rank: int, size: int | None, op: windows.Refit) -> str:
        if size:
            inputs, weights = weights_of(op, (size, 1))[0].windows()
            if op.method == "nearest":
                return self.add("Gather", y, inputs[:, 0], axis=axis)
            weights = weights.reshape(*weights.shape, *[1] * (rank - 1 - axis))
            terms = self.add("Mul", self.add("Gather", y, inputs, axis=axis), weights)
            return self.add("ReduceSum", terms, [axis + 1], keepdims=0)
        if op.method == "average":
            if op.sizes != (1,):
                raise ValueError("its windows depend on the input's size, so that must be fixed")
            return self.add("ReduceMean", y, [axis])
        places = {"nearest": "asymmetric", "linear": "half_pixel", "corners": "align_corners"}[op.method]
        options = {"mode": "nearest", "nearest_mode": "floor"} if op.method == "nearest" else {"mode": "linear"}
        shape = self.add("Shape", y)
        rest = self.add("Shape", y, start=axis + 1)
        lines = self.add(
            "Reshape",
            self.add("Flatten", y, axis=axis),
            self.add("Concat", [0, 1, -1], self.add("ReduceProd", rest), axis=0),
        )
        lines = self.add("Resize", lines, "", "", op.sizes, axes=[2], coordinate_transformation_mode=places, **options)
        return self.add("Reshape", lines, self.add("ScatterElements", shape, [axis], op.sizes))

    @_convert.register
    def _(self, op: windows.MaxPool, x: Value) -> str:
        sliding, image = op.sliding, self._first(x)
        befores, afters = zip(*sliding.paddings(x.shape), strict=True)
        options = {"kernel_shape": sliding.kernel, "strides": sliding.stride}
        if max(sliding.dilation) == 1:
            return self._last(self.add("MaxPool", image, pads=[*befores, *afters], **options), x)
        # MaxPool's own pads must stay under its kernel.
        padded = self.add("Pad", image, [0, 0, *befores, 0, 0, *afters], -math.inf)
        return self._last(self.add("MaxPool", padded, dilations=sliding.dilation, **options), x)

    @_convert.register
    def _(self, op: windows.AveragePool, x: Value) -> str:
        befores, afters = zip(*op.sliding.paddings(x.shape), strict=True)
        options = {"kernel_shape": op.sliding.kernel, "strides": op.sliding.stride, "pads": [*befores, *afters]}
        means = self.add("AveragePool", self._first(x), count_include_pad=int(op.counts_padding), **options)
        if op.counts_padding and op.sliding.ceil_mode:  # what the last window covers beyond the padding does not count
            means = self.add("Mul", means, average_corrections(op, x.shape))
        return self._last(means, x)

    @_convert.register
    def _(self, op: windows.Enlarge, x: Value) -> str:
        scales = np.array([1, 1, *op.factors], float)
        return self._last(self.add("Resize", self._first(x), "", scales, mode="nearest" if op.repeats else "linear"), x)

    @_convert.register
    def _(self, op: shapes.View, x: Value) -> str:
        return self.add(
            "Reshape", x, np.array([0] * x.is_batch + [*(op.shape if None in x.shape else op.infer(x)[0].shape)], int)
        )

    @_convert.register
    def _(self, op: shapes.Transpose, x: Value) -> str:
        order = [0] * x.is_batch + [axis + x.is_batch for axis in op.axes]
        return self.add("Transpose", x, perm=order) if order else self.name(x)

    @_convert.register
    def _(self, op: shapes.Slice, x: Value) -> str:
        y, axis = self.name(x), int(x.is_batch)
        for entry in op.key:
            if entry is None:
                y = self.add("Unsqueeze", y, [axis])
            elif isinstance(entry, int):
                y = self.add("Gather", y, entry, axis=axis)
            elif entry != (None, None, None):
                start, stop, step = (bound and max(-FAR, min(bound, FAR)) for bound in entry)
                far = FAR if (step or 1) > 0 else -FAR
                y = self.add(
                    "Slice", y, [-far if start is None else start], [far if stop is None else stop], [axis], [step or 1]
                )
            axis += not isinstance(entry, int)
        return y

    @_convert.register
    def _(self, op: shapes.Pad, x: Value, filler: Value) -> str:
        widths = [(0, 0)] * x.is_batch + list(op.widths)
        return self.add("Pad", x, np.transpose(widths).ravel(), filler)

    @_convert.register
    def _(self, op: shapes.Concatenate, *pieces: Value) -> str:
        return self.add("Concat", *pieces, axis=op.axis + pieces[0].is_batch)

    @_convert.register
    def _(self, op: shapes.Reduce, x: Value) -> str:
        if not op.axes:
            return self.name(x)
        if op == shapes.Reduce("mean", tuple(range(len(x.shape) - 1))) and x.is_batch:  # runtimes fuse this form
            return self.add("Flatten", self.add("GlobalAveragePool", self._first(x)))
        axes = [axis + x.is_batch for axis in op.axes]
        return self.add(f"Reduce{op.function.capitalize()}", x, axes, keepdims=int(op.keeps_axes))

    @_convert.register
    def _(self, op: shapes.TakeAlong, x: Value, indices: Value) -> str:
        is_batch = x.is_batch or indices.is_batch
        axis = op.axis + is_batch
        is_other_axis = np.arange(len(x.shape) + is_batch) != axis
        operands = self.name(x), self.add("Cast", indices, to=onnx.TensorProto.INT64)
        ranked = [
            self.add("Unsqueeze", name, [0]) if is_batch > value.is_batch else name
            for name, value in zip(operands, (x, indices), strict=True)
        ]
        # Each is broadcast against the other, but for the axis itself.
        sizes = [
            self.add("Max", self.add("Mul", self.add("Shape", name), is_other_axis.astype(int)), 1) for name in ranked
        ]
        spread = (self.add("Expand", name, others) for name, others in zip(ranked, sizes[::-1], strict=True))
        return self.add("GatherElements", *spread, axis=axis)
