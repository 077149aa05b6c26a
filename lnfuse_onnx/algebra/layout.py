"""Which axes of x each axis of a value is. Axes are negative: −1 is the last of x."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ..graph.sizes import Shape, product


class Slot(NamedTuple):
    axes: tuple[int, ...] = ()
    """Several where a Reshape merged them; none where nothing says which it stands for."""
    full: bool = False
    """Whether it has the length of those axes, and not length 1."""


Layout = tuple[Slot, ...]


def own(shape: Shape) -> Layout:
    return tuple(Slot((i - len(shape),), dim != 1) for i, dim in enumerate(shape))


def padded(layout: Layout, rank: int) -> Layout:
    return (Slot(),) * (rank - len(layout)) + layout


def merged(one: Layout, other: Layout) -> Layout | None:
    """The layout of two values broadcast together; None if different axes of x meet."""
    if one == other:
        return one
    rank = max(len(one), len(other))
    slots = []
    for a, b in zip(padded(one, rank), padded(other, rank), strict=True):
        if a.full and b.full and a != b:
            return None
        slots.append(a if a.full or (a.axes and not b.full) else b)
    full = full_axes(slots)
    return tuple(slots) if len(set(full)) == len(full) else None


def full_axes(layout: Sequence[Slot]) -> list[int]:
    return [axis for slot in layout if slot.full for axis in slot.axes]


def regrouped(layout: Layout, shape: Shape, target: Shape) -> Layout | None:
    """The layout after a Reshape to `target`; None if that splits an axis of x."""
    left = full_axes(layout)
    slots = []
    for dim in target:
        taken: list[int] = []
        while product(shape[axis] for axis in taken) != dim:
            if not left:
                return None
            taken.append(left.pop(0))
        slots.append(Slot(tuple(taken), bool(taken)))
    return None if left else labelled(tuple(slots), shape)


def labelled(layout: Layout, shape: Shape) -> Layout:
    """Name the axes of length 1, where it is plain which axes of x they stand for.

    A wrong guess is harmless: it shows as a mismatch when the value meets x.
    """
    full = full_axes(layout)
    missing = [axis for axis in range(-len(shape), 0) if axis not in full]
    if len(missing) != sum(not slot.full for slot in layout):
        return layout
    return tuple(slot if slot.full else Slot((missing.pop(0),)) for slot in layout)
