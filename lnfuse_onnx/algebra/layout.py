"""Which axes of x each axis of a value is. Axes are negative: −1 is the last of x.

A polynomial does not change when its tensor is transposed or reshaped. Its layout does.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

from ..graph.errors import Unsupported
from ..graph.sizes import Dim, Shape, product


class Slot(NamedTuple):
    """One axis of a value."""

    axes: tuple[int, ...] = ()
    """The axes of x that it stands for: several where a Reshape merged them, none if unknown.
    An axis that a parameter has added in front of x is numbered on from the first of x."""
    full: bool = False
    """Whether it has the length of those axes. Otherwise it has length 1, as after a mean."""


Layout = tuple[Slot, ...]


def identity(shape: Shape) -> Layout:
    """The layout of x itself."""
    return tuple(Slot((axis,), dim != 1) for axis, dim in enumerate(shape, -len(shape)))


def padded(layout: Layout, rank: int) -> Layout:
    """The layout with axes of length 1 in front, as broadcasting adds them."""
    return (Slot(),) * (rank - len(layout)) + layout


def length(shape: Shape, axes: Collection[int]) -> Dim:
    """The number of elements along some axes of x."""
    if min(axes, default=0) < -len(shape):
        raise Unsupported("an axis that a parameter has added is no axis of x")
    return product(shape[axis] for axis in axes)


def full_axes(layout: Sequence[Slot]) -> list[int]:
    """The axes of x that a value has at their full length, in the value's order."""
    return [axis for slot in layout if slot.full for axis in slot.axes]


def repeats_an_axis(layout: Sequence[Slot]) -> bool:
    """Whether an axis of x is there twice, as in an outer product. No polynomial says that."""
    axes = full_axes(layout)
    return len(set(axes)) < len(axes)


def merged(one: Layout, other: Layout) -> Layout | None:
    """The layout of two values broadcast together; None if different axes of x meet."""
    if one == other:
        return one
    rank = max(len(one), len(other))
    slots = []
    for left, right in zip(padded(one, rank), padded(other, rank), strict=True):
        if left.full and right.full and left != right:
            return None
        # A full slot says more than one of length 1, and one with axes more than one without.
        if left.full or (left.axes and not right.full):
            slots.append(left)
        else:
            slots.append(right)
    return None if repeats_an_axis(slots) else tuple(slots)


def regrouped(layout: Layout, shape: Shape, target: Shape) -> Layout | None:
    """The layout after a Reshape to `target`; None if that splits an axis of x."""
    remaining = full_axes(layout)
    slots = []
    for dim in target:
        taken: list[int] = []
        while length(shape, taken) != dim:
            if not remaining:
                return None
            taken.append(remaining.pop(0))
        slots.append(Slot(tuple(taken), full=bool(taken)))
    return None if remaining else labelled(tuple(slots), shape)


def labelled(layout: Layout, shape: Shape) -> Layout:
    """Name the axes of length 1, where it is plain which axes of x they stand for.

    A wrong guess is harmless: it shows as a mismatch when the value meets x.
    """
    full = full_axes(layout)
    missing = [axis for axis in range(-len(shape), 0) if axis not in full]
    if len(missing) != sum(not slot.full for slot in layout):
        return layout
    return tuple(slot if slot.full else Slot((missing.pop(0),)) for slot in layout)
