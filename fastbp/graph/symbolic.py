"""Building graphs by writing NumPy. Users' functions, layers and gradient rules all do."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar, Token
from typing import Any, ClassVar, NoReturn, Self

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from fastbp.data.numeric import as_numbers
from fastbp.graph.geometry import check_size
from fastbp.graph.ops.elementwise import MIXES_SAMPLES, Apply
from fastbp.graph.values import Kind, Node, Op, Shape, Value
from fastbp.runtime.loops import Label

_CURRENT: ContextVar[Builder] = ContextVar("builder")
NO_VALUE = "it is symbolic, and has no value while the function is read"
FROM_PYTORCH = {
    "chunk": "np.split(t, sections, axis)",
    "clamp": "t.clip(low, high)",
    "detach": "fb.stop_gradient(t)",
    "flatten": "t.reshape(t.shape[0], -1)",
    "float": "t.astype(float)",
    "gather": "np.take_along_axis(t, indices, axis)",
    "permute": "t.transpose(axes)",
    "size": "t.shape[axis]",
    "unsqueeze": "t[:, None]",
    "view": "t.reshape(shape)",
}


class Refused(ValueError):
    """Its arguments are the operation with its shapes, and the reason."""

    def __str__(self) -> str:
        return ": ".join(self.args)


class Builder:
    """Within `with builder:`, operations on symbolic tensors add nodes to it."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.label = Label()
        self._tokens: list[Token[Builder]] = []

    def __enter__(self) -> Self:
        self._tokens.append(_CURRENT.set(self))
        return self

    def __exit__(self, *_: object) -> None:
        _CURRENT.reset(self._tokens.pop())

    def add(self, op: Op, inputs: Sequence[Value]) -> Sequence[Value]:
        outputs = tuple(op.infer(*inputs))
        for value in outputs[:1]:
            check_size(value.shape, "the output")
        self.nodes.append(Node(op, tuple(inputs), outputs, self.label))
        return outputs

    def wrap(self, value: Value) -> Symbolic:
        return Symbolic(value, self)

    def value_of(self, tensor: Symbolic) -> Value:
        if tensor.builder is not self:
            raise ValueError("this tensor belongs to another network's function, or to another call of it")
        return tensor.value

    def call(self, layer: Any, x: Symbolic) -> Any:
        raise ValueError("layers can be called only within the function of a network")


def current() -> Builder:
    if (builder := _CURRENT.get(None)) is None:
        raise ValueError("symbolic tensors and Parameters can be used only within the function of a network")
    return builder


def symbolic(operand: Any) -> Symbolic:
    """A tensor as it is, and numbers as a constant."""
    if isinstance(operand, Symbolic):
        return operand
    array = np.array(as_numbers(operand, "a constant"), np.float64)
    if not array.size:
        raise ValueError(f"a constant of shape {array.shape} has no elements")
    return current().wrap(Value(array.shape, is_batch=False, constant=array))


def emit_all(op: Op, *operands: Any) -> list[Symbolic]:
    """Adds a node, and returns its outputs."""
    builder = current()
    return [*map(builder.wrap, builder.add(op, [builder.value_of(symbolic(operand)) for operand in operands]))]


def emit(op: Op, *operands: Any) -> Symbolic:
    return emit_all(op, *operands)[0]


def real(operand: Any) -> Symbolic:
    """Masks count as 0 and 1."""
    tensor = symbolic(operand)
    return tensor if tensor.value.kind is Kind.REAL else emit(Apply("real"), tensor)


def channels_first(x: Symbolic) -> Symbolic:
    return x.transpose(0, -1, *range(1, x.ndim - 1))


def channels_last(x: Symbolic) -> Symbolic:
    return x.transpose(0, *range(2, x.ndim), 1)


def _method(function: Callable[..., Any]) -> Callable[..., Symbolic]:
    return lambda self, *arguments, **options: function(self, *arguments, **options)


def _shown(operand: Any) -> list[str]:
    if isinstance(operand, Symbolic):
        return [repr(operand.value)]
    if isinstance(operand, list | tuple):
        return [text for member in operand if not isinstance(member, list | tuple) for text in _shown(member)]
    return [str(operand.shape)] if isinstance(operand, np.ndarray) else []


class OpenSize:
    """In a tensor's shape, a size that may change from call to call. None would pass for the end of a slice."""

    def __repr__(self) -> str:
        return "<open size>"

    def _refuse(self, *_: Any) -> NoReturn:
        raise ValueError(
            "the batch size, or a size that was given as None, is not known while the function is read. Only a "
            "reshape takes it: count a slice's end from the back, and divide by a size with mean"
        )

    __index__ = __float__ = __array__ = __neg__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse
    __add__ = __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = __pow__ = _refuse
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rfloordiv__ = _refuse


OPEN = OpenSize()


class Symbolic(NDArrayOperatorsMixin):
    """Stands for an array while a function is read. Axis 0 of a batch is the batch."""

    numpy_functions: ClassVar[dict[Any, Callable[..., Any]]] = {}  # filled by numpy_calls.py

    def __init__(self, value: Value, builder: Builder | None) -> None:
        self.value = value
        self.builder = builder

    @property
    def sizes(self) -> Shape:
        """With None for those that are open, as the batch's is."""
        return (None, *self.value.shape) if self.value.is_batch else self.value.shape

    @property
    def shape(self) -> Shape:
        return tuple(OPEN if size is None else size for size in self.sizes)

    @property
    def ndim(self) -> int:
        return len(self.sizes)

    @property
    def T(self) -> Symbolic:
        return np.transpose(self)  # type: ignore[return-value]

    def __repr__(self) -> str:
        return f"<symbolic tensor {self.value}>"

    def _numpy(self, function: Any, name: str, operands: Sequence[Any], options: dict[str, Any]) -> Any:
        """An error names the operation that the user wrote, not one that it is made of."""
        try:
            if function not in self.numpy_functions:
                raise ValueError("it is not among the operations that fastbp compiles")
            return self.numpy_functions[function](*operands, **options)
        except (ValueError, TypeError, IndexError) as error:
            shapes = " and ".join(text for operand in operands for text in _shown(operand))
            raise Refused(f"{name} of {shapes}", _reason(error)) from None

    def __array_ufunc__(self, function: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        if (out := options.get("out")) and out[0] is operands[0] is self:  # h += x gives a new tensor
            del options["out"]
        if method != "__call__":
            return self._numpy(None, f"{function.__name__}.{method}", operands, options)
        return self._numpy(function, function.__name__, operands, options)

    def __array_function__(self, function: Any, types: Any, operands: Any, options: Any) -> Any:
        return self._numpy(function, function.__name__, operands, options)

    def __getitem__(self, key: Any) -> Symbolic:
        return self._numpy("indexing", "indexing", (self,), {"key": key})

    def reshape(self, *shape: Any) -> Symbolic:
        return np.reshape(self, shape[0] if len(shape) == 1 else shape)  # type: ignore[return-value]

    def transpose(self, *axes: Any) -> Symbolic:
        return np.transpose(self, axes[0] if len(axes) == 1 else axes or None)  # type: ignore[return-value]

    def astype(self, dtype: Any) -> Symbolic:
        if np.dtype(dtype).kind != "f":
            self._refuse("astype", "tensors have the network's float type, and an index needs no conversion")
        return real(self)

    sum = _method(np.sum)
    mean = _method(np.mean)
    max = _method(np.max)
    min = _method(np.min)
    var = _method(np.var)
    std = _method(np.std)
    clip = _method(np.clip)
    squeeze = _method(np.squeeze)
    swapaxes = _method(np.swapaxes)
    repeat = _method(np.repeat)
    dot = _method(np.dot)

    def _refuse(self, operation: str, reason: str) -> NoReturn:
        raise Refused(f"{operation} of {self.value}", reason)

    def __bool__(self) -> NoReturn:
        self._refuse("the truth value", f"{NO_VALUE}, so it cannot branch: use np.where, np.maximum or np.minimum")

    def __float__(self) -> NoReturn:
        self._refuse("the number", f"{NO_VALUE}: use NumPy's functions, not those of math")

    __int__ = __index__ = __float__

    def __array__(self, *_: Any, **options: Any) -> NoReturn:
        self._refuse("an array", f"{NO_VALUE}: join tensors with np.stack, and index with np.take_along_axis")

    def __len__(self) -> int:
        if self.value.is_batch:
            self._refuse("len", "the batch size is not known. In a reshape, t.shape[0] or -1 stands for it")
        return self.shape[0]

    def __iter__(self) -> Any:
        if self.value.is_batch:
            self._refuse("iteration", MIXES_SAMPLES)
        return (self[index] for index in range(len(self)))

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        self._refuse("assignment to a part", "tensors do not change. Make a new one with np.where or np.concatenate")

    def __getattr__(self, name: str) -> NoReturn:
        hint = f"write {FROM_PYTORCH[name]}" if name in FROM_PYTORCH else "docs/functions.md lists what it takes"
        raise AttributeError(f"a symbolic tensor has no {name!r}: {hint}")


def _reason(error: Exception) -> str:
    """Without the name of an inner operation, or of a private function whose arguments are wrong."""
    if isinstance(error, Refused):
        return error.args[1]
    return str(error).split("() ", 1)[-1] if isinstance(error, TypeError) else str(error)
