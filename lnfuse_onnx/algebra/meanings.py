"""What each operator computes, in the algebra's terms. Each is taught once."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import TYPE_CHECKING

from ..base.dtypes import FLOATS
from ..graph import folding
from ..graph.graph import Node, Varies
from ..graph.shapes import reduced_axes
from ..graph.sizes import Size, product, refine, symbols
from . import layout as layouts
from . import polynomial as poly
from .layout import Slot
from .polynomial import Polynomial
from .value import Unsupported, Value, doubted, flawed

if TYPE_CHECKING:
    from .evaluate import Algebra

_REDUCTIONS = frozenset(
    {"ReduceMean", "ReduceSum", "ReduceSumSquare", "ReduceL1", "ReduceL2"}
    | {"GlobalAveragePool", "AveragePool"}
)


Values = list[Value | None]
Meaning = Callable[["Algebra", Node, Values], Value | None]


def understands(node: Node, pointwise: bool = False) -> bool:
    if node.op in ("MatMul", "Einsum") and not reduces(node):
        return False
    return node.op in (POINTWISE_MEANING if pointwise else MEANING) and not node.fresh


def reduces(node: Node) -> bool:
    """Whether a node may be a sum or a mean. A MatMul is one if its second operand is a column."""
    if node.op == "MatMul":
        return (node.graph.fact(node.input(1)).shape or ())[1:] == (1,)
    return bool(_summed_axes(node)) if node.op == "Einsum" else node.op in _REDUCTIONS


def _summed_axes(einsum: Node) -> list[int]:
    """The negative axes that an Einsum sums, if it only multiplies like-named axes and sums."""
    try:
        terms, result = einsum.attribute("equation").decode().replace(" ", "").split("->")
    except folding.MALFORMED:
        return []
    [term, *others] = set(terms.split(","))
    letters = term.removeprefix("...")
    kept = "".join(c for c in term if c in result)
    if others or kept != result or len(set(letters)) != len(letters) or "." in letters:
        return []
    return [axis for axis in range(-len(letters), 0) if letters[axis] not in result]


def _only(values: Values) -> Value:
    """The first operand, where it alone depends on x."""
    if values[0] is None or any(values[1:]):
        raise Unsupported
    return values[0]


def _elementwise(function: Callable[..., Polynomial]) -> Meaning:
    def meaning(algebra: Algebra, node: Node, values: Values) -> Value:
        polynomials, rest = algebra.operands(node, values)
        return rest._replace(polynomial=function(*polynomials))

    return meaning


def _sum(algebra: Algebra, node: Node, values: Values) -> Value:
    addends, rest = algebra.operands(node, values)
    if node.op == "Sub":
        minuend, subtrahend = addends
        addends = [minuend, poly.scaled(subtrahend, -1)]
    elif node.op == "Mean":
        addends = [poly.scaled(addend, 1 / len(addends)) for addend in addends]
    return algebra.added(node, rest, addends)


def _root(exponent: float) -> Meaning:
    return lambda algebra, node, values: algebra.raised(node, _only(values), exponent)


def _divide(algebra: Algebra, node: Node, values: Values) -> Value:
    (dividend, divisor), rest = algebra.operands(node, values)
    inverse = algebra.raised(node, rest._replace(polynomial=divisor), -1)
    return inverse._replace(polynomial=poly.multiply(dividend, inverse.polynomial))


def _pow(algebra: Algebra, node: Node, values: Values) -> Value:
    (base, exponent), rest = algebra.operands(node, values)
    value = rest._replace(polynomial=base)
    if set(exponent) == {poly.UNIT}:
        return algebra.raised(node, value, exponent[poly.UNIT])
    _only(values)
    # An exponent that is quantised, or an input, is read as the one that a norm has there.
    return algebra.raised(node, flawed(value, "exponent", node), 0.5 if poly.moments(base) else 2)


def _exp(algebra: Algebra, node: Node, values: Values) -> Value | None:
    """exp(c · log v) is v to the power c."""
    [(monomial, factor)] = _only(values).polynomial.items()
    [(item, times)] = monomial
    if not isinstance(item, poly.Function) or item.op != "Log" or times != 1:
        return None
    return algebra.raised(node, _only(values)._replace(polynomial=item.argument), factor)


def _log(algebra: Algebra, node: Node, values: Values) -> Value | None:
    value = _only(values)
    if not poly.moments(value.polynomial):
        return None
    if not poly.is_non_negative(value.polynomial):
        value = doubted(value, "sign", node)
    return value._replace(polynomial=poly.function("Log", value.polynomial))


def _function(algebra: Algebra, node: Node, values: Values) -> Value:
    value = _only(values)
    return value._replace(polynomial=poly.function(node.op, value.polynomial))


def _cast(algebra: Algebra, node: Node, values: Values) -> Value:
    floating = algebra.graph.fact(node.outputs[0]).dtype in FLOATS
    return _only(values) if floating else flawed(_only(values), "rounded", node)


def _is_variance(algebra: Algebra, polynomial: Polynomial) -> bool:
    """Whether this is c·E[x²] or c·Var[x], plus what is not negative, with c positive."""
    factor, moments = poly.leading_factor(polynomial), poly.moments(polynomial)
    if factor is None or polynomial.get(poly.UNIT, 0) < 0:
        return False
    x, axes = poly.atom(algebra.input), moments[0].axes
    square = poly.mean(poly.power(x, 2), axes)
    variance = poly.variance(x, axes)
    rest = {monomial: value for monomial, value in polynomial.items() if monomial}
    return any(poly.equal(rest, poly.multiply(factor, form)) for form in (square, variance))


def _abs(algebra: Algebra, node: Node, values: Values) -> Value:
    value = _only(values)
    if _is_variance(algebra, value.polynomial):
        return value
    return value._replace(polynomial=poly.power(poly.power(value.polynomial, 2), 0.5))


def _altered(algebra: Algebra, node: Node, values: Values) -> Value | None:
    """An operator that no norm holds. On x alone it starts something new; later it is a flaw."""
    value = next(filter(None, values))
    inside = any(isinstance(item, poly.Mean) for item in poly.atoms(value.polynomial))
    return flawed(value, "altered", node) if inside else None


def _floor_at_zero(algebra: Algebra, node: Node, values: Values) -> Value | None:
    """Max, Relu and Clip leave a variance as it is, when they only keep it from going negative."""
    value = next(filter(None, values))
    if node.op == "Max":
        polynomials, rest = algebra.operands(node, values)
        harmless = sum(map(bool, polynomials)) == 1
        value = rest._replace(polynomial=value.polynomial)
    else:
        low, high = (
            algebra.graph.fact(node.input(index)).uniform
            if node.input(index)
            else node.attribute(name, default)
            for index, name, default in ((1, "min", 0), (2, "max", math.inf))
        )
        harmless = low == 0 and high >= 3e38
    if harmless and _is_variance(algebra, value.polynomial):
        return value
    return _altered(algebra, node, [value])


def _averaged(algebra: Algebra, node: Node, value: Value, axes: Sequence[int]) -> Value:
    """The mean, term by term, as terms may cancel in it."""
    terms = ({monomial: factor} for monomial, factor in value.polynomial.items())
    return algebra.added(node, value, [poly.mean(term, frozenset(axes)) for term in terms])


def _reduce(algebra: Algebra, node: Node, values: Values) -> Value:
    op = node.op
    if op == "Einsum":
        factors, rest = algebra.operands(node, values)
        values = [rest._replace(polynomial=reduce(poly.multiply, factors))]
    value = _only(values)
    rank = len(value.layout)
    if op == "AveragePool" and not _pools_everything(node):
        raise Unsupported
    try:
        if op == "Einsum":
            axes = _summed_axes(node)
        else:
            axes = list(range(2, rank)) if op.endswith("Pool") else reduced_axes(node, rank)
    except Varies:
        axes, value = [-1], flawed(value, "axes", node)
    positions, value = algebra.positions(node, value, axes, rank)
    along = layouts.full_axes([value.layout[position] for position in positions])
    polynomial = (_abs(algebra, node, [value]) if op == "ReduceL1" else value).polynomial
    if op in ("ReduceSumSquare", "ReduceL2"):
        polynomial = poly.power(polynomial, 2)
    value = _averaged(algebra, node, value._replace(polynomial=polynomial), along)
    polynomial = value.polynomial
    if op not in ("ReduceMean", "GlobalAveragePool", "AveragePool"):
        polynomial = poly.multiply(polynomial, algebra.count(along))
    keep = op != "Einsum" and node.attribute("keepdims", 1) == 1
    layout = tuple(
        Slot(slot.axes) if position in positions else slot
        for position, slot in enumerate(value.layout)
        if keep or position not in positions
    )
    value = value._replace(polynomial=polynomial, layout=layout)
    return algebra.raised(node, value, 0.5) if op == "ReduceL2" else value


def _matmul(algebra: Algebra, node: Node, values: Values) -> Value | None:
    value, factor = _only(values), algebra.uniform(node.inputs[1])
    *rest, last = value.layout
    if factor is None or not last.full:
        return None
    value = _averaged(algebra, node, value, last.axes)
    total = poly.multiply(value.polynomial, algebra.count(last.axes))
    polynomial = poly.multiply(total, poly.number(factor))
    return value._replace(polynomial=polynomial, layout=(*rest, Slot(last.axes)))


def _pools_everything(node: Node) -> bool:
    shape = node.graph.fact(node.inputs[0]).shape or ()
    unpadded = node.attribute("auto_pad", b"VALID") in (b"VALID", b"NOTSET")
    dense = set(node.attribute("dilations", [1])) == {1} and not any(node.attribute("pads", ()))
    return unpadded and dense and list(shape[2:]) == node.attribute("kernel_shape")


def _reshape(algebra: Algebra, node: Node, values: Values) -> Value | None:
    value, graph = _only(values), algebra.graph
    axes = folding.integers(node, "axes", 1) if node.op in ("Squeeze", "Unsqueeze") else None
    if axes and algebra.open:
        grows = node.op == "Unsqueeze"
        rank = len(value.layout) + len(axes) * grows
        positions, value = algebra.positions(node, value, axes, rank)
        slots = list(value.layout)
        for position in sorted(positions, reverse=not grows):
            if grows:
                slots.insert(position, Slot())
            elif slots.pop(position).full:
                raise Unsupported
        return value._replace(layout=layouts.labelled(tuple(slots), algebra.shape))
    target = graph.fact(node.outputs[0]).shape
    layout = None if target is None else layouts.regrouped(value.layout, algebra.shape, target)
    if layout is not None and not algebra.open:
        return value._replace(layout=layout, floor=0)
    if not any(map(poly.degree, value.polynomial)):
        return _lost(algebra, node, value)
    # A Reshape that splits an axis starts a new x. It is followed only to explain a norm that takes
    # its statistics after the split, and applies them before it.
    plain = layouts.full_axes(value.layout) == layouts.full_axes(layouts.own(algebra.shape))
    factors = refine(algebra.shape, target) if target and plain and not algebra.open else None
    if not (target and factors):
        return None
    spans = (tuple(old for old, new, _ in factors if new == a) for a in range(-len(target), 0))
    return flawed(value._replace(layout=tuple(Slot(s, bool(s)) for s in spans)), "split", node)


def _lost(algebra: Algebra, node: Node, value: Value) -> Value | None:
    """A statistic whose axes cannot be followed through a node, put back where it came from."""
    if any(map(poly.degree, value.polynomial)):
        return None
    full = layouts.full_axes(value.layout)
    layout = tuple(Slot(slot.axes, slot.axes[0] in full) for slot in layouts.own(algebra.shape))
    return flawed(value._replace(layout=layout), "reshaped", node)


def _transpose(algebra: Algebra, node: Node, values: Values) -> Value | None:
    value = _only(values)
    if algebra.open or algebra.graph.fact(node.inputs[0]).rank != len(value.layout):
        return None
    perm = node.attribute("perm") or range(len(value.layout))[::-1]
    if sorted(perm) != list(range(len(value.layout))):
        return None
    return value._replace(layout=tuple(value.layout[axis] for axis in perm))


def _stretched(algebra: Algebra, node: Node, value: Value) -> Value | None:
    """A value repeated to the node's shape, which may only give axes of x their length back."""
    target = algebra.graph.fact(node.outputs[0]).shape
    if target is None:
        return None
    slots = []
    for slot, dim in zip(layouts.padded(value.layout, len(target)), target, strict=True):
        if dim != 1 and dim != product(algebra.shape[axis] for axis in slot.axes):
            return None
        slots.append(Slot(slot.axes, dim != 1))
    return value._replace(layout=tuple(slots))


def _expand(algebra: Algebra, node: Node, values: Values) -> Value | None:
    value, source = _only(values), algebra.graph.producer(node.inputs[1])
    if node.op == "Expand" and source and source.op == "Shape" and not source.proto.attribute:
        like = algebra.value(source.inputs[0])
        if like and (layout := layouts.merged(value.layout, like.layout)):
            return value._replace(layout=layout)
    return _stretched(algebra, node, value) or _lost(algebra, node, value)


def _where(algebra: Algebra, node: Node, values: Values) -> Value | None:
    """Exporters guard a mean against a count of 0, for which the result is empty anyway."""
    graph = algebra.graph
    chosen = graph.fact(node.inputs[0]).uniform
    test = graph.producer(node.inputs[0])
    if chosen is None and test and test.op in ("Equal", "Greater", "Less"):
        left, right = (graph.fact(name).uniform for name in test.inputs)
        count, zero = (left, right) if isinstance(left, Size) else (right, left)
        ours = isinstance(count, Size) and set(symbols([count])) <= set(symbols(algebra.shape))
        if ours and count.factor > 0 and zero == 0:
            chosen = test.op == ("Greater" if count is left else "Less")
    if chosen is None:
        return _altered(algebra, node, values)
    value = values[1 if chosen else 2]
    others = (graph.fact(name).rank for name in (node.inputs[0], node.inputs[2 if chosen else 1]))
    return _stretched(algebra, node, value) if value and any(r != 0 for r in others) else value


def _batch_norm(algebra: Algebra, node: Node, values: Values) -> Value | None:
    """Keras hands BatchNormalization the statistics of its own input."""
    x = values[0]
    training = node.attribute("training_mode") or any(node.outputs[1:])
    if x is None or algebra.open or training or not node.attribute("spatial", 1):
        return None
    pad = [0, *[len(x.layout) - 2] * 4]
    (data, scale, bias, mean, variance), rest = algebra.operands(node, values, pad)
    base = algebra.added(node, rest, [variance, poly.number(node.attribute("epsilon", 1e-5))])
    root = algebra.raised(node, base, -0.5)
    centred = algebra.added(node, root, [data, poly.scaled(mean, -1)])
    scaled = reduce(poly.multiply, (centred.polynomial, root.polynomial, scale))
    return algebra.added(node, centred, [scaled, bias])


MEANING: dict[str, Meaning] = {
    **dict.fromkeys(("Add", "Sub", "Sum", "Mean"), _sum),
    "Neg": _elementwise(lambda one: poly.scaled(one, -1)),
    "Mul": _elementwise(poly.multiply),
    "Div": _divide,
    "Pow": _pow,
    "Sqrt": _root(0.5),
    "Reciprocal": _root(-1),
    "Log": _log,
    "Exp": _exp,
    "Abs": _abs,
    "Identity": lambda algebra, node, values: _only(values),
    "Transpose": _transpose,
    "Expand": _expand,
    "Tile": _expand,
    "MatMul": _matmul,
    "Einsum": _reduce,
    "Gather": lambda algebra, node, values: _lost(algebra, node, _only(values)),
    "Where": _where,
    "BatchNormalization": _batch_norm,
    **dict.fromkeys(folding.CASTS, _cast),
    **dict.fromkeys(folding.RESHAPES, _reshape),
    **dict.fromkeys(_REDUCTIONS, _reduce),
    **dict.fromkeys(("Max", "Relu", "Clip"), _floor_at_zero),
    **dict.fromkeys(("Min", "Round", "Floor", "Ceil", "Tanh", "Sigmoid", "Softplus"), _altered),
    **dict.fromkeys(
        (
            f"{domain}{op}Linear"
            for domain in ("", "com.microsoft::")
            for op in ("Quantize", "Dequantize")
        ),
        lambda algebra, node, values: flawed(_only(values), "quantised", node),
    ),
}

POINTWISE_MEANING = MEANING | dict.fromkeys(("Erf", "Tanh", "Exp", "Log"), _function)
