"""A list of layers with weights."""

import math
import os
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from fastbp import files, parts
from fastbp.checks import float_type, sample_shape, whole_number
from fastbp.engine import Engine
from fastbp.inference import Predictor
from fastbp.layers.base import Layer, Shape
from fastbp.layers.structure import layer_list
from fastbp.model import Model, bind, checked_arrays, named_parameters, walk
from fastbp.runtime.threads import MAX_THREADS
from fastbp.tape import Tape


class Network:
    """Layers applied in order to samples of `input_shape`, channels last.

    `seed` fixes the initial weights, dropout, and every shuffle and split in training. `threads` overrides
    `set_num_threads` for this network.
    """

    write_file: ClassVar[Any] = staticmethod(files.write)  # under MPI, one rank writes for all

    def __init__(
        self,
        layers: Sequence[Layer],
        input_shape: int | Sequence[int],
        dtype: DTypeLike = np.float32,
        seed: int | None = None,
        threads: int | None = None,
    ) -> None:
        self._build(layers, input_shape, dtype, threads)
        self.engine.model.initialise(np.random.default_rng(seed and whole_number(seed, "seed", 0, math.inf)))

    @classmethod
    def blank(
        cls, layers: Sequence[Layer], input_shape: Any, dtype: DTypeLike, threads: int | None = None
    ) -> "Network":
        """A network whose arrays are all zero, for those who are about to load their own."""
        network = cls.__new__(cls)
        network._build(layers, input_shape, dtype, threads)
        return network

    def _build(self, layers: Sequence[Layer], input_shape: Any, dtype: DTypeLike, threads: int | None) -> None:
        self.layers = layer_list(layers, "layers")
        model = Model(self.layers, sample_shape(input_shape, "input_shape"), float_type(dtype))
        self.engine = Engine(model, None if threads is None else whole_number(threads, "threads", most=MAX_THREADS))
        self._tape, self._predictor = Tape(self.engine), Predictor(self.engine)

    @property
    def input_shape(self) -> Shape:
        return self.engine.model.input_shape

    @property
    def output_shape(self) -> Shape:
        return self.engine.model.output_shape

    @property
    def dtype(self) -> np.dtype:
        return self.engine.model.dtype

    def predict(self, x: ArrayLike) -> np.ndarray:
        """Outputs in inference mode, for any number of rows."""
        return self._predictor.predict(x)

    def forward(self, x: ArrayLike) -> np.ndarray:
        """Outputs in training mode, keeping what `backward` needs."""
        return self._tape.forward(x)

    def backward(self, grad_output: ArrayLike, input_gradient: bool = True) -> np.ndarray | None:
        """Replaces the parameters' gradients with those of the last `forward`. Returns the input's, if wanted."""
        return self._tape.backward(grad_output, input_gradient)

    def gradients(self) -> dict[str, np.ndarray]:
        """Copies of the last backward pass's gradients, by name. Frozen layers have none."""
        with self.engine.lock:
            self.engine.gradient_handover.check()
            return self.engine.model.copies(self.engine.model.gradients, self.engine.gradient_names())

    def state_dict(self) -> dict[str, np.ndarray]:
        """Copies of the weights and running statistics, by name."""
        with self.engine.lock:
            return self.engine.model.copies(self.engine.model.values, self.engine.model.slots)

    def load_state_dict(self, arrays: Mapping[str, ArrayLike]) -> None:
        """Replaces all weights and running statistics, or raises an error and changes none."""
        model = self.engine.model
        found = checked_arrays(arrays, model.shapes(model.slots), "the state")
        converted = {name: array.astype(self.dtype, copy=False) for name, array in found.items()}
        with self.engine.lock:
            self.engine.revision += 1
            model.fill(model.values, converted)

    @property
    def frozen(self) -> list[str]:
        """The positions of the frozen layers."""
        return [node.name for node in walk(self.engine.model.nodes) if node.name in self.engine.model.frozen]

    def freeze(self, *layers: int | str) -> None:
        """Stops the layers at these positions (0, −1, "3.body"), or all, from learning and from costing gradients."""
        with self.engine.lock:
            self.engine.model.set_frozen(self.engine.model.frozen | self._named(layers))

    def unfreeze(self, *layers: int | str) -> None:
        """The opposite of `freeze`."""
        with self.engine.lock:
            self.engine.model.set_frozen(self.engine.model.frozen - self._named(layers))

    def _named(self, positions: Sequence[int | str]) -> set[str]:
        names, count, found = [node.name for node in walk(self.engine.model.nodes)], len(self.layers), set()
        for position in positions or range(count):
            prefix = f"{position + count if isinstance(position, int) and -count <= position < 0 else position}."
            if not (matches := {name for name in names if f"{name}.".startswith(prefix)}):
                raise ValueError(f"there is no layer at position {position!r}; print the network to see them")
            found |= matches
        return found

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one safetensors file. An old file at this path stays whole until the new one is."""
        self.write_file(path, *self.to_record())

    def to_record(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """What a file holds: a description for JSON, and the arrays."""
        with self.engine.lock:
            description = {**self._settings(), "layers": parts.describe(self.layers), "dtype": self.dtype.name}
            return {"network": description}, self.state_dict()

    @classmethod
    def from_record(cls, record: files.Record, custom: Mapping[str, Any] | None) -> "Network":
        state = record.section("network", layers=list, input_shape=list, dtype=str, frozen=list, random_state=list)
        state["layers"] = layer_list(parts.rebuild(state["layers"], custom or {}), "layers")
        # The arrays are compared with the layers first, so that a false description allocates nothing.
        expected = named_parameters(bind(state["layers"], sample_shape(state["input_shape"], "input_shape")))
        arrays = record.arrays("", {name: parameter.shape for name, parameter in expected.items()})
        network = cls.__new__(cls)
        network.__setstate__({"threads": None, **state, "arrays": arrays})
        return network

    def _settings(self) -> dict[str, Any]:
        random_state = self.engine.model.random_state.tolist()
        return {
            "input_shape": self.input_shape,
            "threads": self.engine.threads,
            "frozen": self.frozen,
            "random_state": random_state,
        }

    def __getstate__(self) -> dict[str, Any]:
        with self.engine.lock:
            return {**self._settings(), "layers": self.layers, "dtype": self.dtype, "arrays": self.state_dict()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._build(state["layers"], state["input_shape"], state["dtype"], state["threads"])
        self.load_state_dict(state["arrays"])
        self.engine.model.random_state[:] = [whole_number(n, "random_state", 0, 2**62) for n in state["random_state"]]
        self.engine.model.set_frozen(frozenset(map(str, state["frozen"])))

    def __repr__(self) -> str:
        model = self.engine.model
        table = [("layer", "output shape", "parameters"), ("input", str(self.input_shape), "")]
        for node in walk(model.nodes):
            count = sum(math.prod(parameter.shape) for parameter in node.parameters.values() if parameter.learned)
            mark = " frozen" if count and node.name in model.frozen else ""
            table.append((node.title + mark, str(node.output_shape), f"{count:,}" if count else ""))
        table.append(("total", "", f"{sum(map(math.prod, model.shapes(model.learned).values())):,}"))
        left, middle, right = (max(len(row[column]) for row in table) for column in range(3))
        return "\n".join(f"{a:{left}}  {b:{middle}}  {c:>{right}}".rstrip() for a, b, c in table)


def load(path: str | os.PathLike[str], custom: Mapping[str, Any] | None = None) -> Network:
    """The network in a file from `Network.save` or `Trainer.save`. `custom` supplies your own parts by name."""
    with files.read(path) as record:
        return Network.from_record(record, custom)
