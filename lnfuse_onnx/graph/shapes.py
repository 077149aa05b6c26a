"""The type and shape of one node's results.

onnx's own inference loses run-time lengths at a Reshape and everything at an unknown rank, so the
operators that norms are made of have rules here. Every other operator goes to `onnx_shapes`.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from onnx import helper

from ..base.dtypes import BOOL, FLOAT, INT64
from ..base.limits import MAX_RANK
from .facts import Fact
from .folding import filler, integers, slices
from .graph import Node, Varies
from .sizes import Dim, Shape, Size, product, quotient, unknown

Rule = Callable[[Node, list[Fact]], Fact]

ARITHMETIC = frozenset({"Add", "Sub", "Mul", "Div", "Sum", "Mean", "Max", "Min", "Mod"})
COMPARISONS = frozenset({"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"})
REDUCTIONS = frozenset(
    f"Reduce{kind}" for kind in ("Mean", "Sum", "SumSquare", "L1", "L2", "Max", "Min", "Prod")
)
UNARY = frozenset(
    {"Abs", "Clip", "Erf", "Exp", "Identity", "Log", "Neg", "Reciprocal", "Relu", "Sigmoid"}
    | {"Sqrt", "Tanh", "Softmax", "InstanceNormalization", "BatchNormalization"}
)
# Operators that onnx may have no schema for, whose first result has the first input's shape.
_SAME_SHAPE = frozenset(
    f"com.microsoft::{name}"
    for name in (
        *("BiasGelu", "FastGelu", "Gelu", "QuickGelu", "RotaryEmbedding"),
        *("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"),
    )
)


def broadcast(shapes: Sequence[Shape | None]) -> Shape | None:
    known = [shape for shape in shapes if shape is not None]
    if len(known) < len(shapes):
        return None
    longest = max(known, key=len)
    if all(not shape or shape == longest for shape in known):
        return longest
    result: list[Dim] = []
    for axis in range(-len(longest), 0):
        dims = {shape[axis] for shape in known if len(shape) >= -axis} - {1}
        fixed = [dim for dim in dims if isinstance(dim, int)]
        result.append(max(fixed) if fixed else unknown() if len(dims) > 1 else next(iter(dims), 1))
    return tuple(result)


def reduced_axes(node: Node, rank: int) -> list[int]:
    """The axes of a reduction, as it gives them."""
    axes = integers(node, "axes", 1)
    return axes or ([] if node.attribute("noop_with_empty_axes") else list(range(rank)))


def _elementwise(node: Node, facts: list[Fact]) -> Fact:
    typed = {"Pow": facts[:1], "Where": facts[1:]}.get(node.op, facts)
    dtype = BOOL if node.op in COMPARISONS else max(fact.dtype for fact in typed)
    return Fact(dtype, broadcast([fact.shape for fact in facts]))


def _reduce(node: Node, facts: list[Fact]) -> Fact:
    dtype, shape = facts[0][:2]
    if shape is None:
        return Fact(dtype)
    keep = node.attribute("keepdims", 1) == 1
    if keep and node.input(1) and facts[1].constant is None:
        return Fact(dtype, _lengths([None] * len(shape)))
    axes = {range(len(shape))[axis] for axis in reduced_axes(node, len(shape))}
    kept = (1 if i in axes else dim for i, dim in enumerate(shape) if keep or i not in axes)
    return Fact(dtype, tuple(kept))


def _target(fact: Fact) -> list[Any] | None:
    """The elements of a shape operand, with None for those that are unknown."""
    if fact.value is not None:
        items = fact.value.ravel().tolist()  # a negated length may be the −1 of a Reshape
        return [None if isinstance(item, Size) and item.factor < 0 else item for item in items]
    length = fact.shape[0] if fact.shape else None
    return [None] * length if isinstance(length, int) and length <= MAX_RANK else None


def _lengths(items: list[Any]) -> Shape:
    return tuple(unknown() if item is None else item for item in items)


def _reshape(node: Node, facts: list[Fact]) -> Fact:
    (dtype, shape, *_), target = facts[0], _target(facts[1])
    if target is None:
        return Fact(dtype)
    if not node.attribute("allowzero"):
        target = [dim if dim != 0 else shape[i] if shape else None for i, dim in enumerate(target)]
    open_ = [i for i, dim in enumerate(target) if dim is None or dim == -1]
    rest = product(dim for i, dim in enumerate(target) if i not in open_)
    for i in open_:
        target[i] = None
        if len(open_) == 1 and shape is not None and rest != 0:
            length = quotient(product(shape), rest)
            target[i] = length if isinstance(length, int | Size) else None
    return Fact(dtype, _lengths(target))


def _flatten(node: Node, facts: list[Fact]) -> Fact:
    (dtype, shape, *_), axis = facts[0], node.attribute("axis", 1)
    if shape is None:
        return Fact(dtype, (unknown(), unknown()))
    return Fact(dtype, (product(shape[:axis]), product(shape[axis:])))


def _squeeze(node: Node, facts: list[Fact]) -> Fact:
    (dtype, shape, *_), axes = facts[0], integers(node, "axes", 1)
    if shape is None or (not axes and any(isinstance(dim, Size) for dim in shape)):
        return Fact(dtype)
    if axes == [] and 1 in shape:  # onnx reads an empty list as no axis, onnxruntime as all
        return Fact(dtype)
    gone = [range(len(shape))[axis] for axis in axes or ()]
    kept = (dim for i, dim in enumerate(shape) if (i not in gone if axes else dim != 1))
    return Fact(dtype, tuple(kept))


def _unsqueeze(node: Node, facts: list[Fact]) -> Fact:
    (dtype, shape, *_), axes = facts[0], integers(node, "axes", 1) or []
    if shape is None:
        return Fact(dtype)
    result = list(shape)
    for axis in sorted(range(len(shape) + len(axes))[axis] for axis in axes):
        result.insert(axis, 1)
    return Fact(dtype, tuple(result))


def _transpose(node: Node, facts: list[Fact]) -> Fact:
    (dtype, shape, *_), perm = facts[0], node.attribute("perm")
    if not perm:
        return Fact(dtype, shape and shape[::-1])
    return Fact(dtype, tuple(shape[axis] if shape else unknown() for axis in perm))


def _expand(node: Node, facts: list[Fact]) -> Fact:
    target = _target(facts[1])
    shape = None if target is None else broadcast([facts[0].shape, _lengths(target)])
    return Fact(facts[0].dtype, shape)


def _tile(node: Node, facts: list[Fact]) -> Fact:
    (dtype, shape, *_), repeats = facts[0], _target(facts[1])
    if shape is None:
        return Fact(dtype)
    pairs = zip(shape, repeats or [None] * len(shape), strict=True)
    return Fact(dtype, _lengths([None if times is None else dim * times for dim, times in pairs]))


def _constant_of_shape(node: Node, facts: list[Fact]) -> Fact:
    target, dtype = _target(facts[0]), helper.np_dtype_to_tensor_dtype(filler(node).dtype)
    return Fact(dtype, None if target is None else _lengths(target))


def _concat(node: Node, facts: list[Fact]) -> Fact:
    dtype = max(fact.dtype for fact in facts)
    shapes = [fact.shape for fact in facts if fact.shape is not None]
    if not shapes:
        return Fact(dtype)
    columns = list(zip(*shapes, strict=True))
    dims: list[Any] = [min(column, key=lambda dim: isinstance(dim, Size)) for column in columns]
    axis = node.attribute("axis")
    total: Any = 0 if len(shapes) == len(facts) else None
    for dim in columns[axis]:
        total = None if total is None else total + dim
    dims[axis] = total
    return Fact(dtype, _lengths(dims))


def _slice(node: Node, facts: list[Fact]) -> Fact:
    dtype, shape = facts[0][:2]
    if shape is None:
        return Fact(dtype)
    dims: list[Any] = list(shape)
    try:
        for axis, cut in slices(node, len(shape)).items():
            dims[axis] = len(range(dims[axis])[cut]) if isinstance(dims[axis], int) else None
    except (Varies, ValueError):
        known = node.input(3) and facts[3].constant is not None
        for axis in (integers(node, "axes", 3) or ()) if known else range(len(shape)):
            dims[axis] = None
    return Fact(dtype, _lengths(dims))


def _gather(node: Node, facts: list[Fact]) -> Fact:
    (dtype, shape, *_), indices = facts[0], facts[1].shape
    if shape is None or indices is None:
        return Fact(dtype)
    axis = range(len(shape))[node.attribute("axis", 0)]
    return Fact(dtype, (*shape[:axis], *indices, *shape[axis + 1 :]))


def _range(node: Node, facts: list[Fact]) -> Fact:
    start, limit, step = (fact.uniform for fact in facts)
    if all(isinstance(bound, int) for bound in (start, limit, step)):
        return Fact(facts[0].dtype, (len(range(start, limit, step)),))
    counts = start == 0 and step == 1 and isinstance(limit, Size) and limit.symbol
    return Fact(facts[0].dtype, (limit if counts else unknown(),))


def _resize(node: Node, facts: list[Fact]) -> Fact:
    dtype, shape = facts[0][:2]
    if shape is None:
        return Fact(dtype)
    axes = node.attribute("axes") or range(len(shape))
    if node.input(3) and facts[3].shape != (0,):
        stretches = node.attribute("keep_aspect_ratio_policy", b"stretch") == b"stretch"
        lengths = _target(facts[3]) if stretches else None
    else:
        lengths = _scaled(node, facts, [shape[axis] for axis in axes])
    dims: list[Any] = list(shape)
    for axis, length in zip(axes, lengths or [None] * len(axes), strict=True):
        dims[axis] = length
    return Fact(dtype, _lengths(dims))


def _scaled(node: Node, facts: list[Fact], dims: list[Dim]) -> list[Any] | None:
    """The lengths after a Resize by scales, where float32 and exact arithmetic agree on them."""
    scales = node.attribute("scales") if len(facts) == 1 else facts[1:3][-1].constant
    crops = node.attribute("coordinate_transformation_mode") == b"tf_crop_and_resize"
    if scales is None or crops:
        return None
    lengths: list[Any] = []
    for dim, scale in zip(dims, map(float, scales), strict=True):
        if isinstance(dim, Size):
            lengths.append(dim * int(scale) if scale.is_integer() else None)
        else:
            exact = math.floor(dim * scale)
            lengths.append(exact if exact == int(np.float32(dim) * np.float32(scale)) else None)
    return lengths


def _einsum(node: Node, facts: list[Fact]) -> Fact:
    """Each label's length is the broadcast of its operands', as is what `...` stands for."""
    dtype = max(fact.dtype for fact in facts)
    equation = node.attribute("equation").decode().replace(" ", "").replace("...", ".")
    terms, arrow, result = equation.partition("->")
    if not arrow:
        if terms != terms.lower():  # runtimes sort capitals differently
            return Fact(dtype)
        once = [label for label, count in Counter(terms).items() if count == 1 and label.isalpha()]
        result = ("." if "." in terms else "") + "".join(sorted(once))
    spans: dict[str, list[Shape | None]] = {}
    for term, fact in zip(terms.split(","), facts, strict=True):
        for label, span in _labelled(term, fact.shape):
            spans.setdefault(label, []).append(span)
    dims: list[Dim] = []
    for label in result:
        if (span := broadcast(spans[label])) is None:
            return Fact(dtype)
        dims += span
    return Fact(dtype, tuple(dims))


def _labelled(term: str, shape: Shape | None) -> list[tuple[str, Shape | None]]:
    """The axes that each label of an Einsum's operand stands for."""
    if shape is None:
        return [(label, None if label == "." else (unknown(),)) for label in term]
    spans: list[tuple[str, Shape | None]] = []
    start = 0
    for label in term:
        width = len(shape) - len(term) + 1 if label == "." else 1
        spans.append((label, shape[start : start + width]))
        start += width
    return spans


def _quantised_product(node: Node, facts: list[Fact]) -> Fact:
    """One of onnxruntime's products with a quantised matrix, which changes the last axis alone."""
    source, matrix = facts[0].shape, facts[1].shape
    length: Dim | None = None
    if node.op == "com.microsoft::MatMulNBits":
        dtype, length = facts[0].dtype, node.attribute("N")
    else:
        dtype = FLOAT if node.op == "com.microsoft::DynamicQuantizeMatMul" else facts[2].dtype
        length = matrix[1] if matrix and len(matrix) == 2 else None
    return Fact(dtype, (*source[:-1], length) if source and length else None)


def _attention(node: Node, facts: list[Fact]) -> Fact:
    """onnxruntime's attention operators give a row for each query."""
    dtype, shape = facts[0][:2]
    return Fact(dtype, (*shape[:2], unknown()) if shape and len(shape) == 3 else None)


def _layer_norm(node: Node, facts: list[Fact]) -> Fact:
    return Fact(facts[1].dtype or facts[0].dtype, facts[0].shape)


RULES: dict[str, Rule] = {
    **dict.fromkeys((*ARITHMETIC, *COMPARISONS, "Pow", "Where"), _elementwise),
    **dict.fromkeys((*REDUCTIONS, "ReduceLogSum", "ReduceLogSumExp"), _reduce),
    **dict.fromkeys((*UNARY, *_SAME_SHAPE), lambda node, facts: Fact(*facts[0][:2])),
    "Cast": lambda node, facts: Fact(int(node.attribute("to")), facts[0].shape),
    "CastLike": lambda node, facts: Fact(facts[1].dtype, facts[0].shape),
    "Concat": _concat,
    "ConstantOfShape": _constant_of_shape,
    "DequantizeLinear": lambda node, facts: Fact(
        node.attribute("output_dtype") or facts[1].dtype, facts[0].shape
    ),
    "Einsum": _einsum,
    "Expand": _expand,
    "Flatten": _flatten,
    "Gather": _gather,
    "LayerNormalization": _layer_norm,
    "MeanVarianceNormalization": lambda node, facts: Fact(*facts[0][:2]),
    "Range": _range,
    "Reshape": _reshape,
    "Resize": _resize,
    "SimplifiedLayerNormalization": _layer_norm,
    "Size": lambda node, facts: Fact(INT64, ()),
    "Slice": _slice,
    "Squeeze": _squeeze,
    "Tile": _tile,
    "Transpose": _transpose,
    "Unsqueeze": _unsqueeze,
    "Upsample": _resize,
    "com.microsoft::Attention": _attention,
    "com.microsoft::GroupQueryAttention": _attention,
    "com.microsoft::MultiHeadAttention": _attention,
    "com.microsoft::DequantizeLinear": lambda node, facts: Fact(facts[1].dtype, facts[0].shape),
    "com.microsoft::QuantizeLinear": lambda node, facts: Fact(facts[2].dtype, facts[0].shape),
    "com.microsoft::DynamicQuantizeMatMul": _quantised_product,
    "com.microsoft::MatMulIntegerToFloat": _quantised_product,
    "com.microsoft::MatMulNBits": _quantised_product,
}
