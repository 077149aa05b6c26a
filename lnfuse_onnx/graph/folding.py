"""The operators that constants and shape arithmetic pass through, on numpy arrays.

Object arrays hold run-time lengths (Size), and None for elements of which nothing is known.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from fractions import Fraction
from functools import reduce
from typing import Any

import numpy as np
import onnx

from ..dtypes import FLOATS, INT64, Array, narrowest, numpy_type
from ..limits import MAX_FOLDED
from .graph import Graph, Node, Varies, data_inputs
from .sizes import Size, is_whole, quotient, static

RESHAPES = frozenset({"Reshape", "Flatten", "Squeeze", "Unsqueeze"})
CASTS = frozenset({"Cast", "CastLike"})

MALFORMED = (Varies, ArithmeticError, AttributeError, LookupError, TypeError, ValueError)
"""What a node with unknown or senseless operands raises. Nothing is then known of its result."""

_DEEPEST = 32


def integers(node: Node, name: str, index: int) -> list[int] | None:
    """A list that is an attribute in early opsets and an input in later ones; None if absent."""
    if not node.input(index):
        given = node.attribute(name)
        return None if given is None else list(given)
    value = node.graph.fact(node.inputs[index]).constant
    if value is None:
        raise Varies(f"the {name} of {node} are not constant")
    return [int(item) for item in value.ravel()]


def slices(node: Node, rank: int) -> dict[int, slice]:
    starts, ends = integers(node, "starts", 1) or [], integers(node, "ends", 2) or []
    axes = integers(node, "axes", 3) or range(len(starts))
    steps = integers(node, "steps", 4) or [1] * len(starts)
    # Going backwards from before the start, ONNX takes the first element and Python none.
    if any(step < 0 and start < -1 for start, step in zip(starts, steps, strict=True)):
        raise ValueError
    bounds = zip(axes, starts, ends, steps, strict=True)
    return {range(rank)[axis]: slice(*rest) for axis, *rest in bounds}


def _divide(dividend: Any, divisor: Any, exact: bool) -> Any:
    if isinstance(dividend, Size) or isinstance(divisor, Size):
        result = quotient(dividend, divisor)
        return result if exact or is_whole(result) else None
    return dividend / divisor if exact else math.trunc(Fraction(dividend, divisor))


def _equal(one: Any, other: Any) -> bool | None:
    if one == other or not (isinstance(one, Size) or isinstance(other, Size)):
        return bool(one == other)
    size, number = (one, other) if isinstance(one, Size) else (other, one)
    return False if not isinstance(number, Size) and number * size.factor < 0 else None


def _each(function: Callable[..., Any], *arrays: Array) -> Array:
    def guarded(*items: Any) -> Any:
        return None if any(item is None for item in items) else function(*items)

    return np.asarray(np.frompyfunc(guarded, len(arrays), 1)(*arrays), dtype=object)


def _arithmetic(node: Node, arrays: list[Array], dtype: int) -> Array | None:
    """Elementwise operators; exact on integers and on lengths."""
    op, floating = node.op, dtype in FLOATS
    if all(array.dtype != object for array in arrays) and (floating or op != "Div"):
        wide = [array.astype(np.float64) if floating else array for array in arrays]
        function = _NUMERIC[op]
        return function(*wide) if len(wide) == function.nin else reduce(function, wide)
    symbolic: dict[str, Callable[..., Any]] = {
        "Add": operator.add,
        "Sub": lambda one, other: one + other * -1,
        "Mul": operator.mul,
        "Div": lambda one, other: _divide(one, other, floating),
        "Reciprocal": lambda one: _divide(1, one, True),
        "Equal": _equal,
    }
    return _each(symbolic[op], *arrays) if op in symbolic else None


_NUMERIC: dict[str, Any] = {
    "Abs": np.abs,
    "Add": np.add,
    "Div": np.divide,
    "Equal": np.equal,
    "Exp": np.exp,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Max": np.maximum,
    "Min": np.minimum,
    "Mul": np.multiply,
    "Neg": np.negative,
    "Not": np.logical_not,
    "Pow": np.power,
    "Reciprocal": np.reciprocal,
    "Sqrt": np.sqrt,
    "Sub": np.subtract,
    "Sum": np.add,
}
_MOVING = {"Concat", "Expand", "Gather", "Identity", "Range", "ReduceProd", "Slice", "Transpose"}
FOLDED = frozenset(
    {*_NUMERIC, *_MOVING, *RESHAPES, *CASTS, "ConstantOfShape", "DequantizeLinear", "Where"}
)


def operands(node: Node) -> tuple[str, ...]:
    """The inputs that `fold` needs the values of. The others are in the result's shape."""
    if node.op == "ConstantOfShape":
        return ()
    first_only = node.op in RESHAPES or node.op in ("Expand", "ReduceProd", "Slice")
    return node.inputs[:1] if first_only else data_inputs(node)


def fold(node: Node, arrays: list[Array], dtype: int, shape: tuple[int, ...]) -> Array | None:
    """The result of a node, whose type and shape are already known."""
    with np.errstate(all="ignore"):
        result = _compute(node, arrays, dtype, shape)
        return None if result is None else settled(np.asarray(result).reshape(shape), dtype)


def settled(array: Array, dtype: int) -> Array | None:
    """The array in its own type, once no element is symbolic."""
    if array.dtype == object and any(item is None or isinstance(item, Size) for item in array.flat):
        return array if dtype in FLOATS or dtype in _WIDE_ENOUGH else None
    return array.astype(numpy_type(dtype), copy=False)


_WIDE_ENOUGH = (INT64, onnx.TensorProto.INT32, onnx.TensorProto.BOOL)


def _compute(node: Node, arrays: list[Array], dtype: int, shape: tuple[int, ...]) -> Any:
    op = node.op
    if op in _NUMERIC:
        return _arithmetic(node, arrays, dtype)
    if op in CASTS and arrays[0].dtype == object and dtype not in FLOATS:
        exact = dtype != onnx.TensorProto.BOOL
        return _each(lambda item: item if exact and is_whole(item) else None, arrays[0])
    if op in RESHAPES or op in CASTS or op == "Identity":
        return arrays[0]
    if op == "Concat":
        return np.concatenate(arrays, node.attribute("axis"))
    if op == "ConstantOfShape":
        return np.full(shape, filler(node))
    if op == "DequantizeLinear":  # an epsilon or an exponent; quantised weights stay as they are
        value, scale, zero = (array.astype(np.float64) for array in [*arrays, np.zeros(())][:3])
        return (
            (value - zero) * scale if node.graph.fact(node.inputs[0]).shape in ((), (1,)) else None
        )
    if op == "Expand":
        return np.broadcast_to(arrays[0], shape)
    if op == "Slice":
        cuts = slices(node, arrays[0].ndim)
        return arrays[0][tuple(cuts.get(axis, slice(None)) for axis in range(arrays[0].ndim))]
    if op == "Transpose":
        return arrays[0].transpose(node.attribute("perm"))
    if op == "ReduceProd":
        return math.prod(arrays[0].ravel().tolist()) if math.prod(shape) == 1 else None
    if op == "Gather":
        return np.take(arrays[0], arrays[1].astype(np.int64), node.attribute("axis", 0))
    if op == "Range":
        return arrays[0].item() + arrays[2].item() * np.arange(shape[0])
    return np.where(*arrays) if arrays[0].dtype != object else None


def filler(node: Node) -> Array:
    """The one value of a ConstantOfShape."""
    tensor = node.attribute("value")
    value = np.zeros(1, np.float32) if tensor is None else node.graph.model.weights.read(tensor)
    return np.reshape(value, ())  # type: ignore[arg-type]


def literal(node: Node) -> onnx.TensorProto | None:
    """A Constant node's tensor, however it is written."""
    [attribute] = node.proto.attribute
    value = node.attribute(attribute.name)
    if attribute.name == "value":
        return value
    dtype = {"value_float": np.float32, "value_int": np.int64}.get(attribute.name.rstrip("s"))
    return onnx.numpy_helper.from_array(np.array(value, dtype)) if dtype else None


def stored(graph: Graph, name: str) -> onnx.TensorProto | None:
    """The tensor behind a name, if it is an initializer or the result of a Constant node."""
    scope = graph.scope_of(name) or graph
    node = scope.producers.get(name)
    if node is None or node.op != "Constant":
        return scope.initializers.get(name)
    try:
        return literal(node)
    except MALFORMED:
        return None


def constant(graph: Graph, name: str) -> Array | None:
    """The value of a tensor that no input changes, if it is not too large to be worth knowing."""
    known: dict[tuple[Graph, str], Array | None] = {}

    def compute(graph: Graph, name: str, depth: int) -> Array | None:
        fact = graph.fact(name)
        if fact.value is not None:
            return fact.constant
        shape = static(fact.shape)
        if shape is None or math.prod(shape) > MAX_FOLDED or depth > _DEEPEST:
            return None
        if (tensor := stored(graph, name)) is not None:
            return graph.model.weights.read(tensor)
        node = graph.producer(name)
        if node is None or node.op not in FOLDED:
            return None
        arrays = []
        for operand in operands(node):
            if (node.graph, operand) not in known:
                known[node.graph, operand] = compute(node.graph, operand, depth + 1)
            if (array := known[node.graph, operand]) is None:
                return None
            arrays.append(array)
        try:
            return fold(node, arrays, fact.dtype, shape)
        except MALFORMED:
            return None

    return compute(graph, name, 0)


def measures(graph: Graph, name: str, depth: int = 4) -> bool:
    """Whether a tensor is a few steps of arithmetic on lengths and constants alone."""
    fact, node = graph.fact(name), graph.producer(name)
    if fact.uniform is not None:
        return True
    if depth == 0 or node is None or node.op not in FOLDED:
        return False
    return all(measures(graph, item, depth - 1) for item in node.inputs[:3])


def stored_type(graph: Graph, name: str) -> int:
    """The narrowest float type that a constant has had on its way here."""
    types = [graph.fact(name).dtype]
    while (node := graph.producer(name)) and (node.op in CASTS or node.op == "Identity"):
        name = node.input(0)
        types.append(graph.fact(name).dtype)
    return narrowest(*types)
