"""A definition as what JSON can hold, and back. The names here are part of the file format."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fastbp.data.numeric import as_numbers
from fastbp.data.structure import Structure
from fastbp.graph.ops import shapes
from fastbp.graph.ops.elementwise import SIGNATURES, Apply, Broadcast, StopGradient
from fastbp.graph.ops.linear import MatMul
from fastbp.graph.ops.randomness import NoiseLike
from fastbp.graph.values import Node, Op, Value
from fastbp.layers.structure import layer_list
from fastbp.model.definition import MAX_NODES, CallLayer, Definition, Group, Place, UseParameter
from fastbp.model.expansion import TOO_LARGE
from fastbp.model.model import Model
from fastbp.runtime.loops import Label
from fastbp.support.checks import array_name, flag, one_of, per_axis, sample_shape, whole_number
from fastbp.support.components import Describer, rebuild

OPS: dict[str, type[Op]] = {
    "apply": Apply,
    "broadcast": Broadcast,
    "concatenate": shapes.Concatenate,
    "matmul": MatMul,
    "noise_like": NoiseLike,
    "pad": shapes.Pad,
    "reduce": shapes.Reduce,
    "reshape": shapes.View,
    "slice": shapes.Slice,
    "stop_gradient": StopGradient,
    "take_along_axis": shapes.TakeAlong,
    "transpose": shapes.Transpose,
}
NAMES = {kind: name for name, kind in OPS.items()}


def describe(
    definition: Definition, describer: Describer, arrays: dict[str, np.ndarray] | None = None
) -> dict[str, Any]:
    """Values are numbered: the inputs, and then the result of each node. Constant arrays go to `arrays`, if given."""
    numbers = {value: number for number, value in enumerate(definition.inputs)}
    layers: dict[Place, tuple[int, dict[str, Any]]] = {}
    nodes: list[dict[str, Any]] = []

    def add(result: Value, node: dict[str, Any]) -> None:
        numbers[result] = len(definition.inputs) + len(nodes)
        nodes.append(node)

    def number_of(value: Value) -> int:
        if value.constant is not None and value not in numbers:
            if arrays is None or value.size == 1:
                add(value, {"op": "constant", "value": value.constant.tolist()})
            else:
                arrays[str(len(nodes))] = value.constant
                add(value, {"op": "constant", "array": str(len(nodes))})
        return numbers[value]

    for op, sources, (result, *_), _ in definition.nodes:
        inputs = [*map(number_of, sources)]
        if isinstance(op, CallLayer):
            if op.place not in layers:
                layer = {"group": op.layer.title} if isinstance(op.layer, Group) else describer.plain(op.layer)
                layers[op.place] = len(layers), {**op.place._asdict(), "layer": layer}
            add(result, {"op": "layer", "layer": layers[op.place][0], "inputs": inputs})
        elif isinstance(op, UseParameter):
            add(result, {"op": "parameter", **op.place._asdict(), "shape": list(op.shape)})
        else:
            settings = {key: describer.plain(setting) for key, setting in vars(op).items()}
            add(result, {"op": NAMES[type(op)], "settings": settings, "inputs": inputs})
    return {
        "input_keys": describer.plain(definition.input_structure.keys),
        "input_shapes": [list(value.shape) for value in definition.inputs],
        "outputs": [*map(number_of, definition.outputs)],
        "output_keys": describer.plain(definition.output_structure.keys),
        "layers": [layer for _, layer in layers.values()],
        "nodes": nodes,
    }


def _place(saved: dict[str, Any]) -> Place:
    """A name that starts with a digit is a position."""
    for word in (saved["position"], saved["name"]):
        array_name(word if not word[0].isdigit() else f"_{word}")
    return Place(saved["position"], saved["name"])


def _call(saved: dict[str, Any], custom: Mapping[str, Any]) -> CallLayer:
    match saved["layer"]:
        case {"group": str(title)}:
            return CallLayer(_place(saved), Group(title))
        case description:
            return CallLayer(_place(saved), *layer_list([rebuild(description, custom)], "layers"))


def _op(saved: dict[str, Any]) -> Op:
    op = OPS[one_of(saved["op"], "an operation", OPS)](**{key: rebuild(v, {}) for key, v in saved["settings"].items()})
    match op:
        case Apply(function=function):
            one_of(function, "a function", SIGNATURES)
        case Broadcast(shape=shape, is_batch=is_batch):
            per_axis(shape, "a shape", len(shape))
            flag(is_batch, "is_batch")
        case MatMul(is_transposed=is_transposed):
            flag(is_transposed, "is_transposed")
    return op


def _constant(saved: dict[str, Any], arrays: Mapping[str, np.ndarray]) -> Value:
    array = np.array(
        as_numbers(arrays[saved["array"]] if "array" in saved else saved["value"], "a constant"), np.float64
    )
    if not array.size:
        raise ValueError("a constant has no elements")
    return Value(array.shape, is_batch=False, constant=array)


def _definition(saved: dict[str, Any], custom: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> Definition:
    if max(len(saved["nodes"]), len(saved["layers"])) > 2 * MAX_NODES:  # constants are nodes here too
        raise ValueError(TOO_LARGE)
    inputs = [Value(sample_shape(shape, "an input's shape")) for shape in saved["input_shapes"]]
    calls = [_call(layer, custom) for layer in saved["layers"]]
    values, nodes = list(inputs), []

    def among(members: list[Any], number: Any) -> Any:
        return members[whole_number(number, "a number in the graph", 0, len(members) - 1)]

    for node in saved["nodes"]:
        if node["op"] == "constant":
            values.append(_constant(node, arrays))
            continue
        if node["op"] == "parameter":
            op: Op = UseParameter(_place(node), per_axis(node["shape"], "a shape", len(node["shape"])))
        else:
            op = among(calls, node["layer"]) if node["op"] == "layer" else _op(node)
        sources = tuple(among(values, number) for number in node.get("inputs", ()))
        values.append(Value(()))
        nodes.append(Node(op, sources, (values[-1],), Label()))
    outputs = [among(values, number) for number in saved["outputs"]]
    structures = [Structure.checked(saved[f"{end}_keys"], f"the {end}s") for end in ("input", "output")]
    if [structure.size for structure in structures] != [len(inputs), len(outputs)]:
        raise ValueError("its keys do not match its inputs and outputs")
    return Definition(structures[0], inputs, nodes, structures[1], outputs)


def rebuild_model(saved: Any, custom: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> Model:
    """The inverse of `describe`. Every op checks its settings and inputs, and no weight is allocated."""
    try:
        return Model(_definition(saved, custom, arrays))
    except (TypeError, LookupError, AttributeError, OverflowError) as error:
        raise ValueError(f"its graph is damaged ({type(error).__name__}: {error})") from error
