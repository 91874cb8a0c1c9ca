"""Compares backward passes with finite differences, one layer at a time, so that a fault has an address."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fastbp.data.numeric import as_numbers
from fastbp.data.structure import SINGLE, Structure
from fastbp.graph.ops.elementwise import StopGradient
from fastbp.graph.values import Kind
from fastbp.layers.base import Layer
from fastbp.model.definition import CallLayer, Definition, Group
from fastbp.model.model import Model
from fastbp.network import Network
from fastbp.support.components import name_of

STEP = 1e-6
ENTRIES = 48  # that are tried in each array


class Finding(NamedTuple):
    """The entry of one gradient that is furthest from its finite difference."""

    where: str
    entry: tuple[int, ...]
    backward: float
    finite_difference: float
    error: float  # relative to the largest entry that was tried


@dataclass(frozen=True)
class GradientReport:
    """True if every gradient is right. Print it to see which are not."""

    findings: list[Finding]
    tolerance: float

    @property
    def failures(self) -> list[Finding]:
        return [finding for finding in self.findings if not finding.error <= self.tolerance]

    def __bool__(self) -> bool:
        return not self.failures

    def __repr__(self) -> str:
        lines = [
            f"{f.where} is wrong: at {list(f.entry)}, backward gives {f.backward:.6g} and finite differences "
            f"{f.finite_difference:.6g}"
            for f in self.failures
        ]
        return "\n".join(lines) or f"all {len(self.findings)} gradients agree with finite differences"


def _compare(where: str, claimed: np.ndarray, values: np.ndarray, objective: Callable[[], Any], rng: Any) -> Finding:
    """`objective` reads `values`, and returns terms whose sum has the gradient `claimed`."""
    tried = [np.unravel_index(flat, values.shape) for flat in rng.choice(values.size, min(values.size, ENTRIES), False)]
    measured, rounding = [], 1e-9 * np.abs(objective()).max()
    for index in tried:
        original, sides = values[index], []
        for shift in (STEP, -STEP):
            values[index] = original + shift
            sides.append(objective())
        values[index] = original
        measured.append(np.sum(sides[0] - sides[1]) / (2 * STEP))
    given = np.array([claimed[index] for index in tried])
    errors = np.maximum(abs(given - measured) - 100 * rounding, 0) / max(abs(np.append(given, measured)).max(), 1e-300)
    worst = errors.argmax()
    entry = tuple(map(int, tried[worst]))
    return Finding(where, entry, float(given[worst]), float(measured[worst]), float(errors[worst]))


def _in_float64(model: Model, state: dict[str, np.ndarray]) -> Network:
    net = Network.blank(model, np.float64)
    net.load_state_dict({name: state[name] for name in model.weights})
    return net


def _check(where: str, net: Network, inputs: list[np.ndarray], prefix: str, rng: Any) -> Iterator[Finding]:
    """All gradients of a float64 network, whose arrays' names are shown without the prefix."""
    model, arrays = net.engine.model, net.state_dict()
    kinds = [value.kind for value in model.graph.inputs]
    # Away from the kinks and ties that a ReLU leaves behind.
    inputs = [x + rng.uniform(1e-3, 1e-2, x.shape) * (kind is Kind.REAL) for x, kind in zip(inputs, kinds, strict=True)]

    def outputs() -> list[np.ndarray]:
        net.load_state_dict(arrays)
        net.engine.arrays.random_state[1] = 0  # the same dropout mask every time
        return model.output_structure.split(net.forward(model.input_structure.join(inputs)), "the output")

    directions = [rng.standard_normal(output.shape) for output in outputs()]

    def objective() -> np.ndarray:
        return np.concatenate([(y * direction).ravel() for y, direction in zip(outputs(), directions, strict=True)])

    try:
        of_inputs = model.input_structure.split(net.backward(model.output_structure.join(directions)), "the gradient")
    except FloatingPointError:
        yield Finding(f"{where}: a parameter's gradient", (), np.nan, np.nan, np.nan)
        return
    for name, gradient in net.gradients().items():
        yield _compare(f"{where}: the gradient of {name.removeprefix(prefix)}", gradient, arrays[name], objective, rng)
    for name, gradient, x in zip(model.input_structure.names("the input"), of_inputs, inputs, strict=True):
        if gradient is not None:
            yield _compare(f"{where}: {name}'s gradient", gradient, x, objective, rng)


def _check_layers(model: Model, state: dict[str, np.ndarray], inputs: list[np.ndarray], rng: Any) -> Iterator[Finding]:
    """Each layer by itself, on what its first call gets."""
    calls = [
        node for node in model.flat.nodes if isinstance(node.op, CallLayer) and not isinstance(node.op.layer, Group)
    ]
    first_calls = {node.op.place: node for node in reversed(calls) if node.inputs[0].is_batch}  # type: ignore[attr-defined]
    nodes = [node for node in calls if first_calls.get(node.op.place) is node]  # type: ignore[attr-defined]
    if not nodes:
        return
    sources = [node.inputs[0] for node in nodes]
    tapped = model.flat._replace(output_structure=Structure(tuple(range(len(nodes)))), outputs=sources)
    arrivals = _in_float64(Model(tapped), state).forward(model.input_structure.join(inputs))
    for node, x in zip(nodes, arrivals, strict=True):
        assert isinstance(node.op, CallLayer)
        name = node.op.place.name
        alone = _in_float64(Model(Definition(SINGLE, node.inputs, [node], SINGLE, node.outputs)), state)
        yield from _check(f"layer {name} ({node.op.layer.kind})", alone, [x], f"{name}.", rng)


def _random_inputs(model: Model, rng: Any) -> Any:
    if model.has_open_sizes:
        raise ValueError("this network's input sizes may vary, so pass x")
    arrays = [rng.standard_normal((3, *value.shape)) * (value.kind is Kind.REAL) for value in model.graph.inputs]
    return model.input_structure.join(arrays)


def check_gradients(
    model: Network | Layer,
    x: Any = None,
    y: Any = None,
    loss: Callable[..., Any] | None = None,
    tolerance: float = 1e-5,
) -> GradientReport:
    """Checks a layer, or each layer of a network, in float64 on the batch `x` (random by default).

    A network that has expressions between its layers is checked as a whole too, unless one stops a gradient. With `y`
    and `loss`, it checks the loss too. The network does not change.
    """
    rng = np.random.default_rng(0)
    if (y is None) != (loss is None):
        raise ValueError("to check a loss, pass both y and loss")
    net = model if isinstance(model, Network) else Network([model], (16,) if x is None else np.shape(x)[1:], seed=0)
    sized, arrays = net.engine.inputs(_random_inputs(net.engine.model, rng) if x is None else x)
    pairs = zip(arrays, sized.input_shapes, strict=True)
    inputs = [rows.take(slice(None)).astype(np.float64).reshape(-1, *shape) for rows, shape in pairs]
    state, ops = net.state_dict(), [node.op for node in sized.definition.nodes]
    findings = list(_check_layers(sized, state, inputs, rng))
    whole = _in_float64(sized, state)
    if not (all(isinstance(op, CallLayer) for op in ops) or any(isinstance(op, StopGradient) for op in ops)):
        findings += _check("the whole network", whole, inputs, "", rng)
    if loss is not None:
        findings += _check_loss(loss, whole.forward(sized.input_structure.join(inputs)), y, sized.output_structure, rng)
    return GradientReport(findings, tolerance)


def _check_loss(loss: Callable[..., Any], output: Any, y: Any, structure: Structure, rng: Any) -> Iterator[Finding]:
    outputs = structure.split(output, "the output")

    def results() -> Any:
        return loss(structure.join([each.copy() for each in outputs]), y)

    for claimed, values in zip(structure.split(results()[1], "the gradient"), outputs, strict=True):
        where = f"the gradient of the loss {name_of(loss)}"
        yield _compare(where, as_numbers(claimed, "the gradient"), values, lambda: results()[0], rng)
