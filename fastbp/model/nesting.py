"""Writes a function's graph as a list of layers, where its branches nest. Users can then slice and reuse that list."""

from typing import NamedTuple

from fastbp.graph.ops.elementwise import Apply
from fastbp.graph.ops.shapes import Concatenate, Reduce, Transpose, View
from fastbp.graph.values import Node, Value, pruned
from fastbp.layers.base import Layer
from fastbp.layers.pooling import GlobalAvgPool
from fastbp.layers.structure import Concat, Flatten, Reshape, Residual
from fastbp.model.definition import MAX_NESTING, CallLayer, Definition


class _Unit(NamedTuple):
    """One layer, which takes `source` and stands for these nodes."""

    layer: Layer
    source: Value
    nodes: list[Node]
    depth: int = 0


def _spine(value: Value, units: dict[Value, _Unit]) -> list[Value]:
    """The value, its unit's source, that one's source, and so on."""
    spine = [value]
    while spine[-1] in units:
        spine.append(units[spine[-1]].source)
    return spine


def _join(node: Node, units: dict[Value, _Unit]) -> _Unit | None:
    spines = [_spine(value, units) for value in node.inputs]
    if not (fork := next((value for value in spines[0] if all(value in spine for spine in spines)), None)):
        return None
    branches = [[units[value] for value in reversed(spine[: spine.index(fork)])] for spine in spines]
    inner = [unit for branch in branches for unit in branch]
    nodes = [*(each for unit in inner for each in unit.nodes), node]
    depth = 1 + max((unit.depth for unit in inner), default=0)
    if len({each.outputs for each in nodes}) < len(nodes) or depth >= MAX_NESTING:
        return None
    lists = [[unit.layer for unit in branch] for branch in branches]
    return _Unit(Concat(*lists) if isinstance(node.op, Concatenate) else Residual(*lists), fork, nodes, depth)


def _unit(node: Node, units: dict[Value, _Unit], makers: dict[Value, Node]) -> _Unit | None:
    (x, *others), (y, *_) = node.inputs, node.outputs
    last = len(x.shape) - 1
    match node.op:
        case CallLayer(layer=layer):
            return _Unit(layer, x, [node])
        case Apply("add") if x.shape == others[0].shape:
            return _join(node, units)
        case Concatenate(axis) if axis == last:
            return _join(node, units)
        case Reduce("mean", axes, False) if axes == tuple(range(last)) and axes:
            return _Unit(GlobalAvgPool(), x, [node])
        case View() if len(y.shape) == 1 and x in makers and makers[x].op == Transpose((last, *range(last))):
            return _Unit(Flatten(channels_first=True), makers[x].inputs[0], [makers[x], node])
        case View() if y.shape:
            return _Unit(Flatten() if len(y.shape) == 1 else Reshape(y.shape), x, [node])
    return None


def as_list(definition: Definition) -> Definition | None:
    """None unless a list of the same layer objects computes the same, with no weights shared."""
    if definition.input_structure.keys or definition.output_structure.keys:
        return None
    nodes = pruned(definition.nodes, definition.outputs)
    makers = {node.outputs[0]: node for node in nodes}
    units: dict[Value, _Unit] = {}
    for node in (node for node in nodes if node.inputs):
        if unit := _unit(node, units, makers):
            units[node.outputs[0]] = unit
    *values, source = _spine(definition.outputs[0], units)
    places = [node.op.place for node in nodes if isinstance(node.op, CallLayer)]
    is_whole = source is definition.inputs[0] and sum(len(units[value].nodes) for value in values) == len(nodes)
    if not (values and is_whole and len(set(places)) == len(places)):
        return None
    return Definition.chain([units[value].layer for value in reversed(values)], source.shape)
