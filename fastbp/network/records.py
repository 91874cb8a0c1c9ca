"""A network as a description and arrays, which is how files and pickles hold it, and back from any format."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fastbp.data.columns import checked_names
from fastbp.layers.structure import layer_list
from fastbp.model import records
from fastbp.model.definition import Definition
from fastbp.model.model import Model
from fastbp.network.arrays import checked_arrays
from fastbp.network.engine import Engine, Settings
from fastbp.network.files import Record
from fastbp.runtime.threads import MAX_THREADS
from fastbp.support.checks import float_type, precision_name, sample_shape, whole_number
from fastbp.support.components import Describer, rebuild


def thread_count(threads: Any) -> int | None:
    return None if threads is None else whole_number(threads, "threads", most=MAX_THREADS)


def frozen_names(engine: Engine) -> list[str]:
    return [entry.place.name for entry in engine.model.entries if entry.place.name in engine.settings.frozen]


def to_record(engine: Engine, describer: Describer) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    constants: dict[str, np.ndarray] = {}
    with engine.lock:
        description = {
            "graph": records.describe(engine.model.definition, describer, constants),
            "dtype": engine.arrays.dtype.name,
            "threads": engine.settings.threads,
            "precision": engine.settings.precision,
            "frozen": frozen_names(engine),
            "columns": dict(engine.columns),
            "random_state": engine.arrays.random_state.tolist(),
        }
        arrays = engine.arrays.copies(engine.arrays.values, engine.arrays.slots)
    return {"network": description}, arrays | {f"constant/{key}": array for key, array in constants.items()}


def from_record(record: Record, custom: Mapping[str, Any]) -> Engine:
    saved = record.section("network", dtype=str, frozen=list, random_state=list)
    if "layers" in saved:
        return from_format_1({**saved, "layers": rebuild(saved["layers"], custom)}, record.group(""))
    return _engine(records.rebuild_model(saved.get("graph"), custom, record.group("constant")), saved, record.group(""))


def from_format_1(saved: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> Engine:
    """That had a list of layers in place of a graph."""
    chain = Definition.chain(
        layer_list(saved["layers"], "layers"), sample_shape(saved.get("input_shape"), "input_shape")
    )
    return _engine(Model(chain), saved, arrays)


def _engine(model: Model, saved: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> Engine:
    """The arrays are compared with the model first, so that a false description allocates nothing."""
    found = checked_arrays(arrays, {name: weight.shape for name, weight in model.weights.items()}, "its content")
    engine = Engine(model, float_type(saved["dtype"]))
    restore(engine, saved, found)
    precision = precision_name(saved.get("precision", "full"))  # the first files and pickles have none
    engine.settings = Settings(thread_count(saved.get("threads")), precision, frozenset(map(str, saved["frozen"])))
    return engine


def restore(engine: Engine, saved: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> None:
    own, columns = engine.arrays, checked_names(saved.get("columns", {}))
    found = checked_arrays(arrays, own.shapes(own.slots), "its content")
    own.random_state[:] = [whole_number(n, "random_state", 0, 2**62) for n in saved["random_state"]]
    own.fill(own.values, found)
    engine.columns.update(columns)
