"""The meanings of elementwise operators."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from typing import TYPE_CHECKING, Any

from ..base.dtypes import FLOATS
from ..graph.graph import Node
from . import domain
from . import polynomial as poly
from .broadcast import broadcast
from .polynomial import Polynomial
from .value import Guard, Value, Values, doubted, flawed, guarded, only_first

if TYPE_CHECKING:
    from .evaluate import Algebra

_NO_LIMIT = 3e38
"""Exporters write a Clip with no upper limit as one to about the largest float32."""

# The largest guards that are tiny. Either changes a row of spread 3e-3 by 5e-5 of itself.
_TINY_FLOOR = 3e-5
_TINY_EPSILON = 1.5e-7


# Sums and powers of values. They note where floating point parts from exact arithmetic.


def added(node: Node, value: Value, addends: Sequence[Polynomial]) -> Value:
    """`value`, holding the sum of some polynomials."""
    total = value.holding(poly.add(*addends))
    if domain.rounds(addends, total.polynomial):
        return doubted(total, "cancels", node)
    return total


def guarded_sum(algebra: Algebra, node: Node, value: Value, addends: Sequence[Polynomial]) -> Value:
    """A sum, in which a tiny number that is added to a deviation is a guard."""
    total = added(node, value, addends)
    epsilon = total.polynomial.get(poly.UNIT, 0)
    if epsilon <= 0 or len(total.polynomial) != 2:
        return total
    rest = poly.add(total.polynomial, poly.number(-epsilon))
    size = _as_deviation(algebra, rest, epsilon) if _root_of(rest) else None
    if size is None or size > _TINY_EPSILON:
        return total
    return guarded(total.holding(rest), Guard("outside", node, poly.moments(rest)[0].axes, size))


def _root_of(polynomial: Polynomial) -> Polynomial | None:
    """v, where the polynomial is √v times a positive factor of numbers and lengths."""
    if len(polynomial) != 1:
        return None
    [(monomial, factor)] = polynomial.items()
    others = [(item, times) for item, times in monomial if not isinstance(item, poly.Length)]
    if factor <= 0 or len(others) != 1:
        return None
    [(root, times)] = others
    return root.base if isinstance(root, poly.Power) and times == 0.5 else None


def _as_deviation(algebra: Algebra, statistic: Polynomial, number: float) -> float | None:
    """A bound on the deviation of x at which a variance, or its root, reaches a number."""
    if _root_of(statistic):
        statistic, number = poly.power(statistic, 2), number * number
    factor = poly.leading_factor(statistic)
    if factor is None or not _is_variance(algebra, statistic):
        return None
    [(lengths, coefficient)] = factor.items()
    if number and any(times < 0 for _, times in lengths):  # it may be as small as it likes
        return None
    return math.sqrt(number / coefficient)


def raised(algebra: Algebra, node: Node, value: Value, exponent: float) -> Value:
    base = value.polynomial
    is_root = exponent % 1 != 0
    if is_root and not poly.is_non_negative(base):
        value = doubted(value, "sign", node)
    if (is_root or exponent < 0) and (factor := poly.leading_factor(base)):
        # N·E[x²] is a sum of squares that has not been divided by its count N.
        counts = (algebra.count(moment.axes) for moment in poly.moments(base))
        value = value._replace(summed=any(poly.equal(factor, count) for count in counts))
    return value.holding(poly.power(base, exponent))


def absolute(algebra: Algebra, value: Value) -> Value:
    """|v| = √(v²). A variance is left as it is."""
    if _is_variance(algebra, value.polynomial):
        return value
    return value.holding(poly.power(poly.power(value.polynomial, 2), 0.5))


def _is_variance(algebra: Algebra, polynomial: Polynomial) -> bool:
    """Whether this is c·E[x²] or c·Var[x], with c positive, plus a number that is not negative."""
    factor = poly.leading_factor(polynomial)
    if factor is None or polynomial.get(poly.UNIT, 0) < 0:
        return False
    x, axes = poly.atom(algebra.input), poly.moments(polynomial)[0].axes
    forms = (poly.mean(poly.power(x, 2), axes), poly.variance(x, axes))
    without_number = {term: value for term, value in polynomial.items() if term != poly.UNIT}
    return any(poly.equal(without_number, poly.multiply(factor, form)) for form in forms)


# The operators


def identity(algebra: Algebra, node: Node, values: Values) -> Value:
    return only_first(values)


def cast(algebra: Algebra, node: Node, values: Values) -> Value:
    value = only_first(values)
    if algebra.graph.fact(node.outputs[0]).dtype in FLOATS:
        return value
    return flawed(value, "rounded", node)


def quantise(algebra: Algebra, node: Node, values: Values) -> Value:
    return flawed(only_first(values), "quantised", node)


def negate(algebra: Algebra, node: Node, values: Values) -> Value:
    value = only_first(values)
    return value.holding(poly.scaled(value.polynomial, -1))


def add(algebra: Algebra, node: Node, values: Values) -> Value:
    """Add, Sub, Sum and Mean."""
    addends, result = broadcast(algebra, node, values)
    if node.op == "Sub":
        addends[1] = poly.scaled(addends[1], -1)
    elif node.op == "Mean":
        addends = [poly.scaled(addend, 1 / len(addends)) for addend in addends]
    return guarded_sum(algebra, node, result, addends)


def multiply(algebra: Algebra, node: Node, values: Values) -> Value:
    factors, result = broadcast(algebra, node, values)
    return result.holding(reduce(poly.multiply, factors))


def divide(algebra: Algebra, node: Node, values: Values) -> Value:
    (dividend, divisor), result = broadcast(algebra, node, values)
    inverse = raised(algebra, node, result.holding(divisor), -1)
    return inverse.holding(poly.multiply(dividend, inverse.polynomial))


def square_root(algebra: Algebra, node: Node, values: Values) -> Value:
    return raised(algebra, node, only_first(values), 0.5)


def reciprocal(algebra: Algebra, node: Node, values: Values) -> Value:
    return raised(algebra, node, only_first(values), -1)


def power(algebra: Algebra, node: Node, values: Values) -> Value | None:
    (base, exponent), result = broadcast(algebra, node, values)
    value = result.holding(base)
    if set(exponent) == {poly.UNIT}:
        return raised(algebra, node, value, exponent[poly.UNIT])
    if values[1]:
        return None
    # An exponent that is quantised, or an input, is read as the one that a norm has there.
    likely = 0.5 if poly.moments(base) else 2
    return raised(algebra, node, flawed(value, "exponent", node), likely)


def magnitude(algebra: Algebra, node: Node, values: Values) -> Value:
    return absolute(algebra, only_first(values))


def function(algebra: Algebra, node: Node, values: Values) -> Value:
    """Erf, Tanh, Exp or Log of anything."""
    value = only_first(values)
    return value.holding(poly.function(node.op, value.polynomial))


def erfc(algebra: Algebra, node: Node, values: Values) -> Value:
    """ONNX has no such operator, and Keras exports it all the same."""
    value = only_first(values)
    erf = poly.function("Erf", value.polynomial)
    return value.holding(poly.add(poly.number(1), poly.scaled(erf, -1)))


def log_of_moment(algebra: Algebra, node: Node, values: Values) -> Value | None:
    """A Log, where it may be the first half of a root of a variance: exp(−½ · log v)."""
    value = only_first(values)
    if not poly.moments(value.polynomial):
        return None
    if not poly.is_non_negative(value.polynomial):
        value = doubted(value, "sign", node)
    return function(algebra, node, [value])


def exp_of_log(algebra: Algebra, node: Node, values: Values) -> Value | None:
    """exp(c · log v) is v to the power c."""
    value = only_first(values)
    if len(value.polynomial) != 1:
        return None
    [(monomial, factor)] = value.polynomial.items()
    inner = poly.lone_atom(monomial)
    if not isinstance(inner, poly.Function) or inner.op != "Log":
        return None
    return raised(algebra, node, value.holding(inner.argument), factor)


def alter(algebra: Algebra, node: Node, values: Values) -> Value | None:
    """An operator that no norm holds. Before any mean it starts a new x; later it is a flaw."""
    value = next(filter(None, values))
    if any(isinstance(item, poly.Mean) for item in poly.atoms(value.polynomial)):
        return flawed(value, "altered", node)
    return None


def accumulate(algebra: Algebra, node: Node, values: Values) -> Value | None:
    """A CumSum of squares or of a statistic is a flaw. One of the data starts a new x."""
    value = only_first(values)
    has_mean = any(isinstance(item, poly.Mean) for item in poly.atoms(value.polynomial))
    if has_mean or any(poly.degree(monomial) == 2 for monomial in value.polynomial):
        return flawed(value, "cumulative", node)
    return None


def clamp(algebra: Algebra, node: Node, values: Values) -> Value | None:
    """Max, Relu and Clip of a variance or its root: nothing at 0, and a guard at a tiny floor."""
    value, floor = _floored(algebra, node, values)
    is_floor = isinstance(floor, int | float) and floor >= 0
    size = _as_deviation(algebra, value.polynomial, floor) if is_floor else None
    if size is None or size > _TINY_FLOOR:
        return alter(algebra, node, [value])
    if floor == 0:
        return value
    return guarded(value, Guard("floor", node, poly.moments(value.polynomial)[0].axes, size))


def _floored(algebra: Algebra, node: Node, values: Values) -> tuple[Value, Any]:
    """What a node clamps, and its floor; None in the place of that if it does more."""
    value = next(filter(None, values))
    if node.op != "Max":
        high = _limit(node, 2, "max", math.inf)
        is_open = isinstance(high, int | float) and high >= _NO_LIMIT
        return value, _limit(node, 1, "min", 0) if is_open else None
    operands, result = broadcast(algebra, node, values)
    numbers = [operand.get(poly.UNIT, 0) for operand in operands if set(operand) <= {poly.UNIT}]
    only_numbers = len(numbers) == len(operands) - 1
    return result.holding(value.polynomial), max(numbers, default=0) if only_numbers else None


def _limit(clip: Node, index: int, attribute: str, default: float) -> Any:
    """A limit that is an attribute in early opsets and an input in later ones; None if unknown."""
    if clip.input(index):
        return clip.graph.fact(clip.input(index)).uniform
    return clip.attribute(attribute, default)


def batch_norm(algebra: Algebra, node: Node, values: Values) -> Value | None:
    """Keras hands BatchNormalization the statistics of its own input."""
    first = values[0]
    training = node.attribute("training_mode") or any(node.outputs[1:])
    if first is None or algebra.open or training or not node.attribute("spatial", 1):
        return None
    # The four other operands lie along axis 1, and so before the spatial axes.
    spatial = max(len(first.layout) - 2, 0)
    operands, result = broadcast(algebra, node, values, trailing=[0, *[spatial] * 4])
    data, scale, bias, mean, variance = operands
    epsilon = poly.number(node.attribute("epsilon", 1e-5))

    inverse_root = raised(algebra, node, added(node, result, [variance, epsilon]), -0.5)
    centred = added(node, inverse_root, [data, poly.scaled(mean, -1)])
    scaled = reduce(poly.multiply, (centred.polynomial, inverse_root.polynomial, scale))
    return added(node, centred, [scaled, bias])
