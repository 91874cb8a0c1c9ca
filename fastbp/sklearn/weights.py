"""Between an estimator's `coefs_` and `intercepts_` and its network's arrays.

The former are always those of a plain perceptron: batch norms and the targets' scaling are folded into them. The
network's own arrays are kept too, and serve for as long as they still fold into the same.
"""

from typing import Any

import numpy as np

import fastbp as fb

State = dict[str, np.ndarray]


def weights_of(mlp: Any) -> list[Any]:
    return [array for pair in zip(mlp.coefs_, mlp.intercepts_, strict=True) for array in pair]


def _dense_positions(net: fb.Network) -> list[int]:
    return [position for position, layer in enumerate(net.layers) if isinstance(layer, fb.Dense)]


def _dense_names(net: fb.Network) -> list[str]:
    return [f"{position}.{key}" for position in _dense_positions(net) for key in ("weight", "bias")]


def _is_plain(mlp: Any, net: fb.Network) -> bool:
    return mlp._target_scaling is None and len(net.engine.arrays.slots) == 2 * len(mlp.coefs_)


def _folded(mlp: Any, net: fb.Network, state: State) -> list[np.ndarray]:
    arrays = []
    for position in _dense_positions(net):
        w, b = state[f"{position}.weight"], state[f"{position}.bias"]
        if (variance := state.get(f"{position + 1}.running_var")) is not None:
            scale = state[f"{position + 1}.weight"] / np.sqrt(variance + fb.BatchNorm.eps)
            w, b = w * scale, (b - state[f"{position + 1}.running_mean"]) * scale + state[f"{position + 1}.bias"]
        arrays += [w, b]
    if mlp._target_scaling:
        mean, spread = mlp._target_scaling
        arrays[-2:] = (arrays[-2] * spread).astype(net.dtype), (arrays[-1] * spread + mean).astype(net.dtype)
    return arrays


def _unfolded(mlp: Any, net: fb.Network, earlier: State) -> State:
    """With batch norms that do nothing in inference. An activation keeps its `earlier` weights."""
    state = {}
    for entry in net.engine.model.entries:
        for name in () if isinstance(entry.layer, fb.Dense) else entry.arrays:
            weight = net.engine.model.weights[name]
            initial = weight.initial(np.random.default_rng(0)) - fb.BatchNorm.eps * name.endswith("running_var")
            is_kept = name in earlier and not isinstance(entry.layer, fb.BatchNorm)
            state[name] = earlier[name] if is_kept else np.full(weight.shape, initial)
    arrays = weights_of(mlp)
    if mlp._target_scaling:
        mean, spread = mlp._target_scaling
        arrays[-2:] = arrays[-2] / spread, (arrays[-1] - mean) / spread
    return state | dict(zip(_dense_names(net), arrays, strict=True))


def write_weights(mlp: Any, net: fb.Network) -> None:
    own, kept = net.engine.arrays, mlp._network_state or {}
    if {name: array.shape for name, array in kept.items()} != own.shapes(own.slots):
        kept = {}
    is_current = kept and all(map(np.array_equal, _folded(mlp, net, kept), weights_of(mlp), strict=True))
    net.load_state_dict(kept if is_current else _unfolded(mlp, net, kept))


def read_weights(mlp: Any, net: fb.Network) -> None:
    state = net.state_dict()
    arrays = _folded(mlp, net, state)
    mlp.coefs_, mlp.intercepts_ = arrays[::2], arrays[1::2]
    mlp._network_state = None if _is_plain(mlp, net) else net.state_dict()


def in_targets_units(mlp: Any, outputs: np.ndarray) -> np.ndarray:
    """From the outputs of the estimator's network."""
    if mlp._target_scaling is None:
        return outputs
    mean, spread = mlp._target_scaling
    return (outputs * spread + mean).astype(outputs.dtype)
