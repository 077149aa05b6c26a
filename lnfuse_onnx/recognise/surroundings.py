"""Grow a norm over the affine, Casts, Transposes and Reshapes around its core.

Every extent is offered. A rule picks the one that leaves the fewest nodes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from ..algebra import domain
from ..base.dtypes import DOUBLE, FLOAT, FLOATS, Array, holding, rounded
from ..graph import folding
from ..graph.graph import Node
from ..graph.sizes import Shape, product, refine
from .norm import Norm
from .operand import ONE, ZERO, Operand, combine, read

_FURTHEST = 10


def extents(core: Norm) -> list[Norm]:
    """The core first, then each way to take in more of what lies before and after it."""
    grown = (norm for start in _chain(core, _before) for norm in _chain(start, _after))
    return [norm for norm in grown if norm.view is None]


def _chain(norm: Norm | None, step: Callable[[Norm], Norm | None]) -> Iterator[Norm]:
    for _ in range(_FURTHEST):
        if norm is None:
            return
        yield norm
        try:
            norm = step(norm)
        except folding.MALFORMED:
            return


def _before(norm: Norm) -> Norm | None:
    graph = norm.graph
    node = graph.producer(norm.source)
    if node is None or node.graph is not graph:
        return None
    (dtype, shape, *_), own = graph.fact(node.input(0)), norm.types[0]
    moved = replace(norm, source=node.input(0), absorbed=norm.absorbed + 1)
    if dtype not in FLOATS:
        return None
    if node.op == "Identity" or (node.op in folding.CASTS and dtype == own):
        return replace(moved, absorbed=norm.absorbed)
    if node.op in folding.CASTS:
        return moved if holding(dtype, own) == own else None
    if norm.open or shape is None:
        return None
    if node.op == "Transpose":
        return _untransposed(moved, shape, _permutation(node, len(shape)))
    return _reframed(moved, shape) if node.op in folding.RESHAPES else None


def _permutation(node: Node, rank: int) -> list[int]:
    perm = list(node.attribute("perm") or range(rank)[::-1])
    if sorted(perm) != list(range(rank)):
        raise ValueError
    return perm


def _untransposed(norm: Norm, shape: Shape, perm: list[int]) -> Norm | None:
    scale, bias = norm.scale.untransposed(perm), norm.bias.untransposed(perm)
    if not (scale and bias):
        return None
    return replace(
        norm,
        shape=shape,
        axes=tuple(sorted(perm[axis] - len(perm) for axis in norm.axes)),
        split=norm.split and (perm[norm.split[0]] - len(perm), norm.split[1]),
        perm=tuple(perm[axis] for axis in norm.perm),
        scale=scale,
        bias=bias,
    )


def _reframed(norm: Norm, shape: Shape) -> Norm | None:
    """The same norm of the tensor that its source was reshaped from."""
    factors = refine(norm.shape, shape)
    scale, bias = (part.reframed(norm.shape, shape) for part in (norm.scale, norm.bias))
    if (
        factors is None
        or not (scale and bias)
        or norm.split
        or list(norm.perm) != sorted(norm.perm)
    ):
        return None
    axes, split = [], None
    for axis in range(-len(shape), 0):
        parts = [(old in norm.axes, dim) for old, new, dim in factors if new == axis]
        flags = [normalised for normalised, _ in parts]
        groups = product(dim for normalised, dim in parts if not normalised)
        if flags and all(flags):
            axes.append(axis)
        elif any(flags):
            if split or flags != sorted(flags) or not isinstance(groups, int):
                return None
            split = (axis, groups)
    view = norm.view or norm.shape
    return replace(
        norm,
        shape=shape,
        axes=tuple(axes),
        split=split,
        perm=tuple(range(len(shape))),
        view=None if view == shape else view,
        scale=scale,
        bias=bias,
    )


def _after(norm: Norm) -> Norm | None:
    graph = norm.graph
    node = graph.sole_reader(norm.output)
    if node is None or len(node.outputs) != 1 or node.inputs.count(norm.output) != 1:
        return None
    (dtype, shape, *_), own = graph.fact(node.outputs[0]), norm.types[1]
    moved = replace(norm, output=node.outputs[0], absorbed=norm.absorbed + 1)
    if dtype not in FLOATS:
        return None
    if node.op in ("Add", "Sub", "Mul", "Div", "Neg", "Sum"):
        grown = _affine(moved, node, norm.output)
        return None if grown is None or _undoes_rounding(node, norm, grown) else grown
    if node.inputs[0] != norm.output:
        return None
    if node.op == "Identity" or (node.op in folding.CASTS and dtype == own):
        return replace(moved, absorbed=norm.absorbed)
    if node.op in folding.CASTS:
        return moved if _takes_cast(norm, dtype) else None
    return _rearranged(moved, node, shape)


def _rearranged(norm: Norm, node: Node, shape: Shape | None) -> Norm | None:
    """The norm with the Transpose or the Reshape that gives its output this shape."""
    if norm.open or shape is None or _widens(norm):
        return None
    if node.op == "Transpose" and norm.view is None:
        return replace(norm, perm=tuple(norm.perm[a] for a in _permutation(node, norm.rank)))
    if node.op in folding.RESHAPES:
        return replace(norm, view=None if shape == _transposed_shape(norm) else shape)
    return None


def _takes_cast(norm: Norm, dtype: int) -> bool:
    """Whether a Cast of the output may go. One that ends a round trip rounds on purpose."""
    source, own = norm.types
    if dtype == DOUBLE:  # never worth moving the norm to
        return False
    if holding(dtype, own) == own:
        return True
    previous = norm.graph.producer(norm.output)
    just_cast = previous is not None and previous.op in folding.CASTS and norm.absorbed > 0
    narrowed = holding(source, own) != own
    return not (just_cast or narrowed)


def _undoes_rounding(node: Node, old: Norm, new: Norm) -> bool:
    """Whether a step of the affine brings back an output that was swamped, or out of range.

    Folding it would drop the rounding of (y + 2²³) − 2²³, and of y · 2⁻¹⁴⁰ · 2¹⁴⁰.
    """
    dtype = old.types[1]
    with np.errstate(all="ignore"):
        before, after = _size(old), _size(new)
        if node.op not in ("Mul", "Div"):
            return bool((before > domain.SWAMPING * after).any())
        underflowed = domain.underflows(before, dtype) & (after > 2 * before)
        overflowed = domain.overflows(before, dtype) & (after < before / 2)
    return bool((underflowed | overflowed).any())


def _size(norm: Norm) -> Array:
    """The typical magnitude of each channel's output. What is known only at run time is 1 and 0."""
    scale = 1.0 if norm.scale.array is None else norm.scale.array
    bias = 0.0 if norm.bias.array is None else norm.bias.array
    return np.asarray(np.abs(scale) + np.abs(bias))


def _transposed_shape(norm: Norm) -> Shape:
    return tuple(norm.shape[axis] for axis in norm.perm)


def _widens(norm: Norm) -> bool:
    """Whether the affine may give the result a larger shape than the source."""
    return any(
        part.shape is None
        or len(part.shape) > norm.rank
        or any(part.shape[axis] != norm.length(axis) for axis in part.axes)
        for part in (norm.scale, norm.bias)
    )


def _affine(norm: Norm, node: Node, value: str) -> Norm | None:
    op, scale, bias = "Add" if node.op == "Sum" else node.op, norm.scale, norm.bias
    first = node.inputs[0] == value
    if op == "Neg" or (op == "Sub" and not first):
        scale, bias = (combine("Mul", part, Operand.of(-1.0)) for part in (scale, bias))
        if op == "Neg":
            return _folded(norm, scale, bias)
        op = "Add"
    if len(node.inputs) != 2 or (op == "Div" and not first):
        return None
    operand = _operand(norm, node.inputs[1 if first else 0])
    if operand is None:
        return None
    if op in ("Mul", "Div"):
        adds_axes = bool(scale.axes) or len(scale.shape or ()) > norm.rank
        if operand.array is None and scale.is_all(1) and not adds_axes:
            scale = ONE
        scale = combine(op, scale, operand)
    norm = replace(norm, lengths=norm.assuming(operand))
    return _folded(norm, scale, combine(op, bias, operand))


def _operand(norm: Norm, name: str) -> Operand | None:
    """An operand of the norm's output, as one of its source."""
    plain = _transposed_shape(norm)
    frame, shape = norm.view or plain, norm.graph.fact(name).shape
    if shape is None or len(shape) > len(frame):
        return None
    source = norm.graph.producer(name)
    whole = (
        shape == frame and len(frame) > len(norm.axes) and not (source and source.op == "Expand")
    )
    operand: Operand | None = read(norm.graph, name, frame)
    if operand and whole and operand.array is None and source and operand.name == name:
        return None  # a residual, even where the batch is 1
    if operand and norm.view:
        operand = operand.reframed(frame, plain)
    return operand and operand.untransposed(norm.perm)


def _folded(norm: Norm, scale: Operand, bias: Operand) -> Norm | None:
    """The norm with a new affine, unless that takes arithmetic at run time or overflows."""
    widest = holding(*norm.types, FLOAT)
    for new, old in ((scale, norm.scale), (bias, norm.bias)):
        if new is old or new is ZERO:
            continue
        if new.parts:
            return None
        if new.array is not None and not np.isfinite(rounded(new.array, widest)).all():
            return None
    return replace(norm, scale=scale, bias=bias)
