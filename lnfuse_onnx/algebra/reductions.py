"""The meanings of sums and means. A sum is a mean times the count of its elements."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ..graph.graph import Node, Unreadable, Varies
from ..graph.shapes import reduced_axes
from . import arithmetic
from . import layout as layouts
from . import polynomial as poly
from .errors import Unsupported
from .layout import Slot
from .movement import named_slots
from .value import Value, Values, flawed, only_first

if TYPE_CHECKING:
    from .evaluate import Algebra

_POOLS = frozenset({"GlobalAveragePool", "AveragePool"})
_MEANS = _POOLS | {"ReduceMean"}
REDUCTIONS = _MEANS | {"ReduceSum", "ReduceSumSquare", "ReduceL1", "ReduceL2"}


def reduces(node: Node) -> bool:
    """Whether a node may be a sum or a mean. A MatMul is one if its second operand is a column."""
    if node.op == "MatMul":
        shape = node.graph.fact(node.input(1)).shape
        return shape is not None and shape[1:] == (1,)
    if node.op == "Einsum":
        return bool(_einsum_axes(node))
    return node.op in REDUCTIONS


def reduction(algebra: Algebra, node: Node, values: Values) -> Value:
    """The Reduce operators, the pools and Einsum."""
    if node.op == "Einsum":
        value = arithmetic.multiply(algebra, node, values)
    else:
        value = only_first(values)
    rank = len(value.layout)
    try:
        axes = _axes_of(node, rank)
    except Varies:
        axes, value = [-1], flawed(value, "axes", node)
    positions, value = named_slots(algebra, node, value, axes, rank)
    along = layouts.full_axes([value.layout[position] for position in positions])

    if node.op == "ReduceL1":
        value = arithmetic.absolute(algebra, value)
    elif node.op in ("ReduceSumSquare", "ReduceL2"):
        value = value.holding(poly.power(value.polynomial, 2))
    value = _mean(node, value, along) if node.op in _MEANS else _sum(algebra, node, value, along)

    keeps_axes = node.op != "Einsum" and node.attribute("keepdims", 1) == 1
    slots = []
    for position, slot in enumerate(value.layout):
        if position not in positions:
            slots.append(slot)
        elif keeps_axes:
            slots.append(Slot(slot.axes, full=False))
    value = value._replace(layout=tuple(slots))
    return arithmetic.raised(algebra, node, value, 0.5) if node.op == "ReduceL2" else value


def matmul(algebra: Algebra, node: Node, values: Values) -> Value | None:
    """A product with a column of one number is that number times the sum over the last axis."""
    value, factor = only_first(values), algebra.uniform(node.inputs[1])
    if factor is None or not value.layout or not value.layout[-1].full:
        return None
    along = value.layout[-1].axes
    total = _sum(algebra, node, value, along)
    polynomial = poly.multiply(total.polynomial, poly.number(factor))
    layout = (*value.layout[:-1], Slot(along, full=False))
    return total._replace(polynomial=polynomial, layout=layout)


def _mean(node: Node, value: Value, along: Sequence[int]) -> Value:
    """The mean is taken term by term, to notice terms that cancel in it."""
    axes = frozenset(along)
    means = [poly.mean({monomial: factor}, axes) for monomial, factor in value.polynomial.items()]
    return arithmetic.added(node, value, means)


def _sum(algebra: Algebra, node: Node, value: Value, along: Sequence[int]) -> Value:
    if not value.flaw and _is_widened(algebra, node, value, along):
        raise Unsupported("a parameter has given an axis another length than x has")
    mean = _mean(node, value, along)
    return mean.holding(poly.multiply(mean.polynomial, algebra.count(along)))


def _is_widened(algebra: Algebra, node: Node, value: Value, along: Sequence[int]) -> bool:
    """Whether a sum may have another number of addends than x has elements along its axes."""
    shape = algebra.graph.fact(node.inputs[0]).shape or ()
    for slot, dim in zip(reversed(value.layout), reversed(shape), strict=False):
        is_summed = slot.full and slot.axes[0] in along
        if is_summed and isinstance(dim, int) and dim != layouts.length(algebra.shape, slot.axes):
            return True
    return False


def _axes_of(node: Node, rank: int) -> list[int]:
    """The axes that a node reduces, as it numbers them."""
    if node.op == "Einsum":
        return _einsum_axes(node)
    if node.op == "AveragePool" and not _pools_everything(node):
        raise Unsupported("the pool has more than one window")
    if node.op in _POOLS:
        return list(range(2, rank))
    return reduced_axes(node, rank)


def _pools_everything(pool: Node) -> bool:
    """Whether an AveragePool's one window is the whole of the spatial axes."""
    shape = pool.graph.fact(pool.inputs[0]).shape or ()
    pads_itself = pool.attribute("auto_pad", b"VALID") not in (b"VALID", b"NOTSET")
    padded = pads_itself or any(pool.attribute("pads", ()))
    dilated = set(pool.attribute("dilations", [1])) != {1}
    return not padded and not dilated and list(shape[2:]) == pool.attribute("kernel_shape")


def _einsum_axes(einsum: Node) -> list[int]:
    """The negative axes that an Einsum sums, if it is of the kind `...ij,...ij->...i`.

    There every operand has the same letters, none of them twice, and the result keeps their order.
    """
    try:
        equation = einsum.attribute("equation", b"").decode(errors="replace")
    except Unreadable:
        return []
    operands, arrow, result = equation.replace(" ", "").partition("->")
    first, *others = operands.split(",")
    if not arrow or any(other != first for other in others):
        return []
    letters = first.removeprefix("...")
    if "." in letters or len(set(letters)) != len(letters):
        return []
    if result != "".join(letter for letter in first if letter in result):
        return []
    return [axis for axis, letter in enumerate(letters, -len(letters)) if letter not in result]
