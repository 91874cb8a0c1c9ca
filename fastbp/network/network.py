"""The network that users hold."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from fastbp.data.columns import Names
from fastbp.graph.symbolic import Symbolic, current
from fastbp.layers.base import Layer
from fastbp.layers.structure import Sequential, layer_list
from fastbp.model import functions
from fastbp.model.definition import Definition
from fastbp.model.expansion import Included
from fastbp.model.model import Model
from fastbp.network import files, processes, records
from fastbp.network.arrays import checked_arrays, known_arrays
from fastbp.network.engine import Engine
from fastbp.network.inference import Predictor
from fastbp.network.tape import Tape
from fastbp.support.checks import flag, float_type, precision_name, whole_number
from fastbp.support.components import Describer
from fastbp.support.pickles import Pickled


class LoadReport(NamedTuple):
    missing_keys: list[str]  # of the network's arrays that were not loaded
    unexpected_keys: list[str]  # of the given arrays that were not used


class Network(Pickled):
    """A list of layers, or a function of symbolic tensors, with weights. Samples have `input_shape`, channels last.

    For a function, `input_shape` may be a dict or a tuple of shapes, and the result a tensor, a tuple or a dict. A size
    of None may change from call to call. `seed` fixes the initial weights, dropout, noise, and every shuffle and split
    in training. `threads` overrides `set_num_threads` for this network. `precision="exact"` sums every result from its
    own terms alone, so that equal windows give equal bits; "full" takes the fastest algorithm that is safe;
    "mixed" also gives large products 16-bit operands.
    """

    def __init__(
        self,
        layers: Sequence[Layer] | Callable[..., Any],
        input_shape: Any,
        dtype: DTypeLike = np.float32,
        seed: int | None = None,
        threads: int | None = None,
        precision: str = "full",
    ) -> None:
        reading = _read(layers, input_shape)
        model = Model(reading.definition)
        model.check_own_names()
        rng = np.random.default_rng(seed and whole_number(seed, "seed", 0, math.inf))
        self._start(Engine(model, float_type(dtype)))
        frozen = reading.frozen | model.initially_frozen
        self._change(threads=records.thread_count(threads), precision=precision_name(precision), frozen=frozen)
        arrays, given = self.engine.arrays, {**model.initial, **reading.initial}
        for name, weight in model.weights.items():
            arrays.fill(arrays.values, {name: given[name] if name in given else weight.initial(rng)})
        arrays.random_state[0] = rng.integers(2**62)

    @classmethod
    def blank(cls, model: Model, dtype: DTypeLike) -> Network:
        """A network whose arrays are all zero, for those who are about to load their own."""
        return cls._of(Engine(model, float_type(dtype)))

    @classmethod
    def _of(cls, engine: Engine) -> Network:
        network = cls.__new__(cls)
        network._start(engine)
        return network

    def _start(self, engine: Engine) -> None:
        self.engine = engine
        self._tape = Tape(engine)
        self._predictor = Predictor(engine)
        self._stand_in: Network | None = None
        self._stand_in_pause: object | None = None  # the pause in which it last took over our state

    def _change(self, **settings: Any) -> None:
        with self.engine.lock:
            self.engine.settings = self.engine.settings._replace(**settings)

    @property
    def layers(self) -> tuple[Layer, ...]:
        """Those of its list or, for a function, those that hold no others, in the order of their first calls."""
        return self.engine.model.definition.layers

    @property
    def input_shape(self) -> Any:
        return self.engine.model.input_structure.join(self.engine.model.input_shapes)

    @property
    def output_shape(self) -> Any:
        return self.engine.model.output_structure.join(self.engine.model.output_shapes)

    @property
    def dtype(self) -> np.dtype:
        return self.engine.arrays.dtype

    @property
    def columns(self) -> dict[str, Names]:
        """The column names of the first DataFrames in training, under "x", "y", "x['table']"… Later ones must agree."""
        return self.engine.columns

    @property
    def precision(self) -> str:
        return self.engine.settings.precision

    @precision.setter
    def precision(self, value: str) -> None:
        self._change(precision=precision_name(value))

    @property
    def threads(self) -> int | None:
        """The network's own number of threads, or None to follow `set_num_threads`."""
        return self.engine.settings.threads

    @threads.setter
    def threads(self, value: int | None) -> None:
        self._change(threads=records.thread_count(value))

    @property
    def fuses(self) -> bool:
        """Set it to False to run each operation by itself, which is slower and changes only rounding."""
        return self.engine.settings.fuses

    @fuses.setter
    def fuses(self, value: bool) -> None:
        self._change(fuses=flag(value, "fuses"))

    def predict(self, x: Any) -> Any:
        """Outputs of (n, *output_shape) in inference mode, for x of (n, *input_shape) with any n."""
        return self._predictor.predict(x)

    def forward(self, x: Any, training: bool = True) -> Any:
        """Outputs in training mode, or else in inference mode, keeping what `backward` needs.

        x is (n, *input_shape), and the result (n, *output_shape).
        """
        return self._acting()._tape.forward(x, flag(training, "training"))

    def backward(self, grad_output: Any, input_gradient: bool = True) -> Any:
        """Replaces the parameters' gradients with those of the last `forward`. Returns the input's, if wanted.

        `grad_output` has the shape of that pass's outputs. Without `input_gradient`, the result is None.
        """
        return self._acting()._tape.backward(grad_output, input_gradient)

    def vjp(self, x: Any, training: bool = True) -> tuple[Any, Callable[[Any], Any]]:
        """The outputs of a pass of its own, and `backward(grad_output) -> (the input's gradient, {name: gradient})`.

        Any number of passes may be alive, until the weights change.
        """
        return self._acting()._tape.vjp(x, flag(training, "training"))

    def gradients(self) -> dict[str, np.ndarray]:
        """Copies of the last backward pass's gradients, by name. Frozen layers have none."""
        engine = self._acting().engine
        with engine.lock:
            engine.gradient_handover.check()
            trainable, reached = engine.last_found()
            found = engine.arrays.copies(engine.arrays.gradients, reached)
            shapes = engine.arrays.shapes(trainable)
            return {name: found[name] if name in found else np.zeros(shapes[name], self.dtype) for name in trainable}

    def _acting(self) -> Network:
        """Itself or, during a pause, a copy: the waiting pass needs its gradients, statistics and dropout intact."""
        with self.engine.lock:
            pause = self.engine.pauses.current
            if pause is None:
                return self
            if self._stand_in is None:
                self._stand_in = Network.blank(self.engine.model, self.dtype)
            if self._stand_in_pause is not pause:
                self._stand_in._take_over(self)
                self._stand_in_pause = pause
            return self._stand_in._acting()

    def _take_over(self, other: Network) -> None:
        """The settings, and those arrays that this network has too."""
        self.load_state_dict(other.state_dict(), strict=False)
        self.engine.settings = other.engine.settings
        self.engine.columns = {key: list(names) for key, names in other.columns.items()}
        self.engine.arrays.random_state[:] = other.engine.arrays.random_state

    def copy(self) -> Network:
        """A network of its own, with the same layers, settings, weights and random state."""
        network = Network.blank(self.engine.model, self.dtype)
        with self.engine.lock:
            network._take_over(self)
        return network

    def extract(self, name: int | str | Sequence[int | str]) -> Network:
        """A new network, with copies of the weights, that ends at this layer. A list gives a dict of outputs."""
        network = Network.blank(Model(self.engine.model.ending_at(name)), self.dtype)
        with self.engine.lock:
            network._take_over(self)
        network.engine.columns = {key: names for key, names in network.columns.items() if key.startswith("x")}
        return network

    def as_layer(self) -> Layer:
        """What stands for it in a list of layers, or in a function: its layers, with a copy of its present weights."""
        with self.engine.lock:
            return Included(self.engine.model.definition, self.state_dict(), frozenset(self.frozen))

    def __call__(self, x: Any = None, *more: Any, **named: Any) -> Any:
        """Within the function of another network."""
        given: Any = named or ((x, *more) if more else x)
        members = (
            given.values() if isinstance(given, Mapping) else given if isinstance(given, tuple | list) else [given]
        )
        if not any(isinstance(member, Symbolic) for member in members):
            raise ValueError(
                "a network can be called only within the function of another: for arrays, use net.predict(x)"
            )
        structure = self.engine.model.input_structure
        return current().call(self, structure.join(given) if more and structure.size == len(given) else given)

    def state_dict(self) -> dict[str, np.ndarray]:
        """Copies of the weights and running statistics, by name."""
        with self.engine.lock:
            return self.engine.arrays.copies(self.engine.arrays.values, self.engine.arrays.slots)

    def load_state_dict(self, arrays: Mapping[str, ArrayLike], strict: bool = True) -> LoadReport:
        """Replaces all weights and running statistics, or raises an error and changes none.

        Unless `strict`, it loads those that fit by name and shape. It returns the names of the network's arrays that
        it has not loaded, and of the given ones that it has not used.
        """
        own = self.engine.arrays
        shapes = own.shapes(own.slots)
        found = (checked_arrays if strict else known_arrays)(arrays, shapes, "the state")
        fitting = {
            name: array.astype(self.dtype, copy=False) for name, array in found.items() if array.shape == shapes[name]
        }
        with self.engine.lock:
            self.engine.change_weights()
            own.fill(own.values, fitting)
        return LoadReport(
            [name for name in shapes if name not in fitting], [name for name in arrays if name not in fitting]
        )

    @property
    def frozen(self) -> list[str]:
        """The names of the frozen layers, or their positions."""
        return records.frozen_names(self.engine)

    def freeze(self, *layers: int | str) -> None:
        """Stops these layers (0, −1, "3.body", "stem"), or all, from learning and from costing gradients."""
        with self.engine.lock:
            self._change(frozen=self.engine.settings.frozen | self.engine.model.names_within(layers))

    def unfreeze(self, *layers: int | str) -> None:
        """The opposite of `freeze`."""
        with self.engine.lock:
            self._change(frozen=self.engine.settings.frozen - self.engine.model.names_within(layers))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one safetensors file. An old file at this path stays whole until the new one is."""
        processes.current().write_file(path, *self.to_record())

    def to_record(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """What a file holds: a description for JSON, and the arrays."""
        return records.to_record(self.engine, Describer())

    @classmethod
    def from_record(cls, record: files.Record, custom: Mapping[str, Any] | None) -> Network:
        return cls._of(records.from_record(record, custom or {}))

    def restore(self, record: files.Record) -> None:
        """Takes the arrays, the random state and the column names from the record of an equal network."""
        with self.engine.lock:
            self.engine.change_weights()
            records.restore(self.engine, record.section("network", random_state=list), record.group(""))

    def _pickled_state(self) -> dict[str, Any]:
        describer = Describer()
        description, arrays = records.to_record(self.engine, describer)
        return {"description": description, "arrays": arrays, "custom": describer.custom}

    def _restore_pickled(self, state: dict[str, Any]) -> None:
        if "description" in state:
            self._start(records.from_record(files.Record.of(state["description"], state["arrays"]), state["custom"]))
        else:
            self._start(records.from_format_1(state, state["arrays"]))

    def __repr__(self) -> str:
        return self.engine.model.table(self.engine.settings.frozen)


def _read(layers: Any, input_shape: Any) -> functions.Reading:
    structure, shapes = functions.input_shapes(input_shape)
    if isinstance(layers, Sequential):
        layers = [layers] if layers.name else layers.layers
    if callable(layers) and not isinstance(layers, type):
        return functions.read(functions.with_inputs(layers, structure), structure, shapes)
    chain = layer_list(layers, "layers")
    if structure.size > 1:
        raise ValueError("a list of layers takes one input: for several, write the network as a function")
    return functions.Reading(Definition.chain(chain, shapes[0])._replace(input_structure=structure), {}, frozenset())


def load(path: str | os.PathLike[str], custom: Mapping[str, Any] | None = None) -> Network:
    """The network in a file from `Network.save` or `Trainer.save`. `custom` supplies your own parts by name."""
    with files.read(path) as record:
        return Network.from_record(record, custom)
