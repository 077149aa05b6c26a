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

from ..base.dtypes import BOOL, FLOAT, FLOATS, INT64, Array, narrowest, numpy_type, rounded
from ..base.limits import MAX_FOLDED
from .graph import Graph, Node, Unreadable, Varies, data_inputs
from .sizes import Size, is_whole, quotient, static

RESHAPES = frozenset({"Reshape", "Flatten", "Squeeze", "Unsqueeze"})
CASTS = frozenset({"Cast", "CastLike"})

MALFORMED = (Unreadable, ArithmeticError, AttributeError, LookupError, TypeError, ValueError)
"""What a node with unknown or senseless operands raises. Nothing is then known of its result."""

_DEEPEST = 32
_LARGEST_INDEXES = (2**31 - 1, 2**63 - 1)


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
    for start, end, step in zip(starts, ends, steps, strict=True):
        # Going backwards from before the start, ONNX takes the first element and Python none.
        # Going backwards to the largest index, onnxruntime takes every element and ONNX none.
        if step < 0 and (start < -1 or end in _LARGEST_INDEXES):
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


def _numeric(op: str, arrays: list[Array], dtype: int) -> Array | None:
    """An elementwise operator on numbers, with each step rounded to the result's type."""
    function = _NUMERIC[op]
    if dtype in FLOATS or op == "Pow":
        arrays = [array.astype(np.float64) for array in arrays]
    if function.nin == 1:
        return np.asarray(function(*arrays))
    if dtype in FLOATS:
        return reduce(lambda one, other: rounded(function(one, other), dtype), arrays)
    result = np.asarray(reduce(function, arrays))
    if op == "Pow":  # runtimes take an integer's power in floating point
        exact = (np.abs(result) < 2**24).all() and (result == np.trunc(result)).all()
        return result if exact else None
    return result


def _cast(array: Array, source: int, dtype: int) -> Array | None:
    """The elements to convert, unless runtimes saturate, round or print them in their own ways."""
    if source == dtype:
        return array
    if array.dtype == object:
        return _cast_lengths(array, source, dtype)
    kinds = numpy_type(source).kind + numpy_type(dtype).kind
    if "O" in kinds or "c" in kinds:  # strings and complex numbers
        return None
    if set(kinds) <= set("iub"):
        return array
    wide = array.astype(np.float64)
    if dtype in FLOATS or dtype == BOOL:
        return array if kinds[0] in "iu" else wide
    if kinds[1] in "iu":
        wide = np.trunc(wide)
        limits = np.iinfo(numpy_type(dtype))
        fits = (wide >= limits.min) & (wide < float(limits.max + 1))
    else:  # a type of 8 bits or fewer
        fits = np.isfinite(wide) & (rounded(wide, dtype) == wide)
    return wide if fits.all() else None


def _cast_lengths(array: Array, source: int, dtype: int) -> Array | None:
    """A length that has been a float may have been rounded, and is no longer an integer's equal."""
    if source == onnx.TensorProto.STRING:
        return None
    if dtype in FLOATS:
        return array
    return None if source in FLOATS or dtype == BOOL else array


def _arithmetic(node: Node, arrays: list[Array], dtype: int) -> Array | None:
    """Elementwise operators; exact on integers and on lengths."""
    op, floating = node.op, dtype in FLOATS
    if all(array.dtype != object for array in arrays) and (floating or op != "Div"):
        return _numeric(op, arrays, dtype)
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


def _dequantize(node: Node, arrays: list[Array], shape: tuple[int, ...]) -> Any:
    """An epsilon or an exponent. Quantised weights stay as they are."""
    if node.graph.fact(node.inputs[0]).shape not in ((), (1,)):
        return None
    value, scale, zero = (array.astype(np.float64) for array in [*arrays, np.zeros(())][:3])
    return rounded(value - zero, FLOAT) * scale


def _slice(node: Node, arrays: list[Array], shape: tuple[int, ...]) -> Any:
    cuts = slices(node, arrays[0].ndim)
    return arrays[0][tuple(cuts.get(axis, slice(None)) for axis in range(arrays[0].ndim))]


def _product(node: Node, arrays: list[Array], shape: tuple[int, ...]) -> Any:
    """As a Python number, so that a product too large for its type raises an error."""
    items = arrays[0].ravel().tolist()
    if math.prod(shape) != 1 or any(item is None for item in items):
        return None
    return np.array(math.prod(items), object)


def _where(node: Node, arrays: list[Array], shape: tuple[int, ...]) -> Any:
    return None if arrays[0].dtype == object else np.where(*arrays)


_OTHERS: dict[str, Callable[[Node, list[Array], tuple[int, ...]], Any]] = {
    "Concat": lambda node, arrays, shape: np.concatenate(arrays, node.attribute("axis")),
    "ConstantOfShape": lambda node, arrays, shape: np.full(shape, filler(node)),
    "DequantizeLinear": _dequantize,
    "Expand": lambda node, arrays, shape: np.broadcast_to(arrays[0], shape),
    "Gather": lambda node, arrays, shape: np.take(
        arrays[0], arrays[1].astype(np.int64), node.attribute("axis", 0)
    ),
    "Range": lambda node, arrays, shape: arrays[0].item() + arrays[2].item() * np.arange(shape[0]),
    "ReduceProd": _product,
    "Slice": _slice,
    "Transpose": lambda node, arrays, shape: arrays[0].transpose(node.attribute("perm")),
    "Where": _where,
}
FOLDED = frozenset({*_NUMERIC, *_OTHERS, *RESHAPES, *CASTS, "Identity"})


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
    kind = numpy_type(dtype)
    if array.dtype != object or not any(map(_is_symbolic, array.flat)):
        return array.astype(kind, copy=False)
    if dtype not in FLOATS and dtype not in _WIDE_ENOUGH:
        return None

    def stored_as(item: Any) -> Any:
        return item if _is_symbolic(item) else np.array(item, object).astype(kind).item()

    return _each(stored_as, array)


def _is_symbolic(item: Any) -> bool:
    return item is None or isinstance(item, Size)


_WIDE_ENOUGH = (INT64, onnx.TensorProto.INT32, BOOL)


def _compute(node: Node, arrays: list[Array], dtype: int, shape: tuple[int, ...]) -> Any:
    if node.op in _NUMERIC:
        return _arithmetic(node, arrays, dtype)
    if node.op in CASTS:
        return _cast(arrays[0], node.graph.fact(node.inputs[0]).dtype, dtype)
    if node.op in RESHAPES or node.op == "Identity":
        return arrays[0]
    return _OTHERS[node.op](node, arrays, shape)


def filler(node: Node) -> Array:
    """The one value of a ConstantOfShape."""
    tensor = node.attribute("value")
    value = np.zeros(1, np.float32) if tensor is None else node.graph.model.weights.read(tensor)
    return np.reshape(value, ())  # type: ignore[arg-type]


def literal(node: Node) -> onnx.TensorProto | None:
    """A Constant node's tensor, however it is written."""
    [attribute] = node.proto.attribute
    value = node.attribute(attribute.name)
    if attribute.name == "value" or value is None:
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
        graph = graph.scope_of(name) or graph  # where no name that it is made from is shadowed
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
    graph = graph.scope_of(name) or graph
    fact, node = graph.fact(name), graph.producer(name)
    if fact.uniform is not None:
        return True
    if depth == 0 or node is None or node.op not in FOLDED:
        return False
    return all(measures(graph, item, depth - 1) for item in node.inputs[:3])


def stored_type(graph: Graph, name: str) -> int:
    """The narrowest float type that a constant has had on its way here."""
    types = [graph.fact(name).dtype]
    while node := (graph.scope_of(name) or graph).producer(name):
        if node.op not in CASTS and node.op != "Identity":
            break
        graph, name = node.graph, node.input(0)
        types.append(graph.fact(name).dtype)
    return narrowest(*types)
