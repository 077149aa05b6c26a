"""What holds of a tensor for every input that the model accepts."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx

from ..base.dtypes import TYPES, Array
from ..base.limits import MAX_RANK
from .sizes import Dim, Shape, Size, substitute, symbols, unknown

SMALL = 32
"""The most elements for which a tensor's value is followed through the graph."""

_PLACEHOLDERS = ("", "?", "*", "-1", "None", "none", "unk", "unknown", "dynamic")


class Fact(NamedTuple):
    dtype: int = 0
    """The element type; 0 where it is unknown, or where the value is no tensor."""
    shape: Shape | None = None
    value: Array | None = None
    """The elements of a small tensor. An object array holds Sizes, and None for what is unknown."""
    fill: Any = None
    """The number or Size that every element is, for a tensor that was made that way."""

    @property
    def rank(self) -> int | None:
        return None if self.shape is None else len(self.shape)

    @property
    def constant(self) -> Array | None:
        """The value, if each of its elements is a number."""
        return None if self.value is None or self.value.dtype == object else self.value

    @property
    def uniform(self) -> Any:
        """The number or Size that every element is, or None."""
        if self.value is None or not self.value.size:
            return self.fill
        if self.value.size == 1:
            return self.value.item()
        first, *rest = self.value.ravel().tolist()
        return first if all(item == first for item in rest) else None


UNKNOWN = Fact()


def declared(kind: onnx.TypeProto, named: Mapping[str, Size] | None = None) -> Fact:
    """The fact of a declared type. Each dynamic length is new, unless `named` has its name."""
    tensor = kind.tensor_type
    if tensor.elem_type not in TYPES:
        return UNKNOWN
    if not tensor.HasField("shape") or len(tensor.shape.dim) > MAX_RANK:
        return Fact(tensor.elem_type)
    dims: list[Dim] = []
    for dim in tensor.shape.dim:
        if dim.dim_value > 0:
            dims.append(dim.dim_value)
        elif named and dim.dim_param in named:
            dims.append(named[dim.dim_param])
        else:
            dims.append(unknown())
    return Fact(tensor.elem_type, tuple(dims))


def signature(inputs: Sequence[onnx.ValueInfoProto]) -> list[Fact]:
    """The facts of a model's inputs. Axes of one name are equal, unless it is a placeholder."""
    placeholders = set(_PLACEHOLDERS)
    names: list[str] = []
    for value in inputs:
        counts = Counter(dim.dim_param for dim in value.type.tensor_type.shape.dim)
        names += counts
        # A name that one input has twice, as in [any, 3, any, any], promises nothing either.
        placeholders.update(name for name, count in counts.items() if count > 1)
    named = {name: unknown() for name in names if name not in placeholders}
    return [declared(value.type, named) for value in inputs]


def symbols_of(facts: Sequence[Fact]) -> list[str]:
    """The symbols in the shapes and the elements of these facts."""
    items: list[Any] = []
    for fact in facts:
        items += [*(fact.shape or ()), fact.fill]
        if fact.value is not None and fact.value.dtype == object:
            items += fact.value.ravel().tolist()
    return symbols(items)


def renamed(fact: Fact, names: Mapping[str, Dim]) -> Fact:
    """The fact with its symbols replaced by the lengths in `names`."""

    def rename(item: Any) -> Any:
        return substitute(item, names)

    shape = None if fact.shape is None else tuple(map(rename, fact.shape))
    value = fact.value
    if value is not None and value.dtype == object:
        value = np.array([rename(item) for item in value.flat], object).reshape(value.shape)
    return Fact(fact.dtype, shape, value, rename(fact.fill))


def common(facts: Sequence[Fact], merged: dict[Shape, Dim] | None = None) -> Fact:
    """What holds of all of these. Lengths that vary together across `merged` share a symbol."""
    first = facts[0]
    merged = {} if merged is None else merged
    dtype = first.dtype if all(fact.dtype == first.dtype for fact in facts) else 0
    if first.shape is None or any(fact.rank != first.rank for fact in facts):
        return Fact(dtype)
    dims = []
    for column in zip(*(fact.shape or () for fact in facts), strict=True):
        agreed = len(set(column)) == 1
        dims.append(column[0] if agreed else merged.setdefault(column, unknown()))
    same = all(_same_elements(first.value, fact.value) for fact in facts)
    return Fact(dtype, tuple(dims), first.value if dtype and same else None)


def _same_elements(one: Array | None, other: Array | None) -> bool:
    if one is None or other is None or one.shape != other.shape:
        return False
    if one.dtype == object or other.dtype == object:
        return bool(np.array_equal(one, other))
    return one.tobytes() == other.tobytes()  # 0 and −0 differ
