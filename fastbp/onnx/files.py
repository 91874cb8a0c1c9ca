"""Writes a network's inference pass as an ONNX model."""

import os
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx

from fastbp.data.structure import Structure
from fastbp.graph.values import Graph, Kind, Value
from fastbp.network import Network
from fastbp.onnx.nodes import Nodes
from fastbp.support.atomic_file import writing_atomically

OPSET, IR_VERSION = 20, 9
MAX_INLINE_BYTES = 2**31 - 2**26  # protobuf's limit on a message, less room for the nodes


def _stored_beside(array: np.ndarray, name: str, data_file: BinaryIO, location: str) -> Any:
    """Appends a constant to the data file, and returns a tensor that points there."""
    if array.ndim < 2:  # runtimes infer shapes from lists of sizes before they read any data file
        return onnx.numpy_helper.from_array(array, name)
    place = {"location": location, "offset": data_file.tell(), "length": array.nbytes}
    data_file.write(array.ravel().data)
    return onnx.TensorProto(
        name=name,
        dims=array.shape,
        data_type=onnx.helper.np_dtype_to_tensor_dtype(array.dtype),
        data_location=onnx.TensorProto.EXTERNAL,
        external_data=[{"key": key, "value": str(value)} for key, value in place.items()],
    )


def _names(structure: Structure, word: str) -> list[str]:
    return [str(key) if structure.is_dict else f"{word}_{key}" for key in structure.keys] if structure.keys else [word]


def _declaration(name: str, value: Value) -> Any:
    kind = onnx.TensorProto.INT64 if value.kind is Kind.INDEX else onnx.TensorProto.FLOAT
    return onnx.helper.make_tensor_value_info(name, kind, ["batch", *value.shape])


def _serialized(graph: Graph, inputs: list[str], outputs: list[str], nodes: list[Any], tensors: list[Any]) -> bytes:
    helper = onnx.helper
    ends = (
        [*map(_declaration, inputs, graph.inputs, strict=True)],
        [*map(_declaration, outputs, graph.outputs, strict=True)],
    )
    options = {"producer_name": "fastbp", "ir_version": IR_VERSION, "opset_imports": [helper.make_opsetid("", OPSET)]}
    return helper.make_model(helper.make_graph(nodes, "fastbp", *ends, tensors), **options).SerializeToString()


def export(net: Network, path: str | os.PathLike[str]) -> None:
    """The model takes and gives what `predict` does, for any batch size, in float32 and with indices as int64.

    The names are "input" and "output", or a dict's keys, or "input_0" and so on for a tuple. Weights of about 2 GB or
    more go in a second file, whose name is the model's with ".data" after it.
    """
    model = net.engine.model
    inputs, outputs = _names(model.input_structure, "input"), _names(model.output_structure, "output")
    if shared := sorted(set(inputs) & set(outputs)):
        raise ValueError(
            f"ONNX cannot have an input and an output of one name, {shared[0]!r}: give the output another key"
        )
    converted = Nodes(model.graph, net.state_dict(), inputs, taken=inputs + outputs)
    for name, value in zip(outputs, model.graph.outputs, strict=True):
        converted.nodes.append(onnx.helper.make_node("Identity", [converted.name(value)], [name]))
    constants = converted.constants.items()
    with writing_atomically(path) as file:
        if sum(array.nbytes for _, array in constants) <= MAX_INLINE_BYTES:
            tensors = [onnx.numpy_helper.from_array(array, name) for name, array in constants]
            file.write(_serialized(model.graph, inputs, outputs, converted.nodes, tensors))
            return
        data_path = Path(f"{os.fspath(path)}.data")
        with writing_atomically(data_path) as data_file:
            tensors = [_stored_beside(array, name, data_file, data_path.name) for name, array in constants]
            file.write(_serialized(model.graph, inputs, outputs, converted.nodes, tensors))
            file.flush()  # so that a full disk shows before either old file is replaced
