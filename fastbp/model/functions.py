"""Reads a user's function, by calling it once on symbolic tensors."""

import inspect
import traceback
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fastbp.data.structure import Structure
from fastbp.graph.symbolic import Symbolic
from fastbp.graph.values import Shape, Value
from fastbp.model.definition import Definition
from fastbp.model.expansion import Expansion
from fastbp.support.checks import sample_shape

LIBRARIES = Path(__file__).parents[1], Path(np.__file__).parent


class Reading(NamedTuple):
    definition: Definition
    initial: Mapping[str, np.ndarray]  # of Parameters, and of the networks that it calls
    frozen: frozenset[str]  # in those networks


def input_shapes(given: Any) -> tuple[Structure, list[Shape]]:
    """From one shape, a dict of shapes, or a list or tuple of shapes."""
    is_nested = isinstance(given, tuple | list) and any(isinstance(member, tuple | list) for member in given)
    structure = Structure.of(given, "input_shape", tuple | list if is_nested else ())
    shapes = structure.split(given, "input_shape")
    return structure, [*map(sample_shape, shapes, structure.names("input_shape"), strict=True)]


def with_inputs(function: Callable[..., Any], structure: Structure) -> Callable[..., Any]:
    """A dict of inputs goes by keyword, unless none of its keys is a parameter's name."""
    parameters = inspect.signature(function).parameters.values() if structure.is_dict else ()
    keys: Sequence[Any] = structure.keys or ()
    if any(each.name in keys or each.kind is each.VAR_KEYWORD for each in parameters):
        return lambda *inputs: function(**structure.join(inputs))
    return function


def read(function: Callable[..., Any], structure: Structure, shapes: Sequence[Shape]) -> Reading:
    """`function` takes one tensor for each shape."""
    inputs = [*map(Value, shapes)]
    with Expansion() as expansion:
        try:
            result = function(*map(expansion.wrap, inputs))
        except (ValueError, TypeError, AttributeError) as error:
            raise ValueError(f"{error}{_users_line(error)}") from error
        output_structure = Structure.of(result, "the function's result", tuple | list)
        tensors = output_structure.split(result, "the function's result")
        if wrong := [type(tensor).__name__ for tensor in tensors if not isinstance(tensor, Symbolic)]:
            raise ValueError(f"the function must return a tensor, or a flat tuple or dict of them, but gave {wrong[0]}")
        outputs = [*map(expansion.value_of, tensors)]
    definition = Definition(structure, inputs, expansion.steps, output_structure, outputs)
    return Reading(definition, expansion.initial, frozenset(expansion.frozen))


def _users_line(error: Exception) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not any(map(Path(frame.filename).is_relative_to, LIBRARIES))]
    return f"\n  in {own[-1].filename}, line {own[-1].lineno}: {own[-1].line}" if own else ""
