"""Compares backward passes with finite differences, one layer at a time, so that a fault has an address."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastbp.data import Rows
from fastbp.layers.base import Layer
from fastbp.model import Node
from fastbp.network import Network
from fastbp.parts import name_of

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


def _alone(node: Node, state: dict[str, np.ndarray], x: np.ndarray) -> tuple[Network, dict[str, np.ndarray]]:
    """One layer as a float64 network, and its arrays."""
    net = Network([node.layer], x.shape[1:], np.float64, seed=0)
    arrays = {key: state[node.name + key.removeprefix("0")].astype(np.float64) for key in net.state_dict()}
    net.load_state_dict(arrays)
    return net, arrays


def _check_layer(node: Node, state: dict[str, np.ndarray], x: np.ndarray, rng: Any) -> Iterator[Finding]:
    x = x + rng.uniform(1e-3, 1e-2, x.shape)  # away from the kinks and ties that a ReLU leaves behind
    (net, arrays), direction = _alone(node, state, x), rng.standard_normal((len(x), *node.output_shape))

    def objective() -> np.ndarray:
        net.load_state_dict(arrays)
        net.engine.model.random_state[1] = 0  # the same dropout mask every time
        return net.forward(x) * direction

    objective()
    try:
        dx: Any = net.backward(direction)
    except FloatingPointError:
        yield Finding(f"layer {node.title}: a parameter's gradient", (), np.nan, np.nan, np.nan)
        return
    for key, gradient in net.gradients().items():
        where = f"layer {node.title}: the gradient of {key.removeprefix('0.')}"
        yield _compare(where, gradient, arrays[key], objective, rng)
    yield _compare(f"layer {node.title}: the input's gradient", dx, x, objective, rng)


def _check_chain(
    nodes: Sequence[Node], state: dict[str, np.ndarray], x: np.ndarray, rng: Any, findings: list[Finding]
) -> np.ndarray:
    for node in nodes:
        for branch in node.branches.values():
            _check_chain(branch, state, x, rng, findings)
        if not node.branches:
            findings += _check_layer(node, state, x, rng)
        x = _alone(node, state, x)[0].forward(x)
    return x


def check_gradients(
    model: Network | Layer,
    x: ArrayLike | None = None,
    y: ArrayLike | None = None,
    loss: Callable[..., Any] | None = None,
    tolerance: float = 1e-5,
) -> GradientReport:
    """Checks a layer, or each layer of a network, in float64 on the batch `x` (random by default).

    With `y` and `loss`, it checks the loss too. The network does not change.
    """
    rng, findings = np.random.default_rng(0), list[Finding]()
    if (y is None) != (loss is None):
        raise ValueError("to check a loss, pass both y and loss")
    net = model if isinstance(model, Network) else Network([model], (16,) if x is None else np.shape(x)[1:], seed=0)
    rows = Rows(rng.standard_normal((3, *net.input_shape)) if x is None else x, "x").expect_samples_of(net.input_shape)
    batch = rows.take(slice(None)).astype(np.float64).reshape(-1, *net.input_shape)
    output = _check_chain(net.engine.model.nodes, net.state_dict(), batch, rng, findings)
    if loss is not None:
        claimed, where = np.asarray(loss(output.copy(), y)[1]), f"the gradient of the loss {name_of(loss)}"
        findings.append(_compare(where, claimed, output, lambda: loss(output.copy(), y)[0], rng))
    return GradientReport(findings, tolerance)
