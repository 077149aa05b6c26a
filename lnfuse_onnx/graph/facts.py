"""What holds of a tensor for every input that the model accepts."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx

from ..base.dtypes import TYPES, Array
from ..base.limits import MAX_RANK
from .sizes import Dim, Shape, Size, unknown

SMALL = 32
"""Tensors of up to this many elements have their values followed through the graph."""


class Fact(NamedTuple):
    dtype: int = 0
    """0 where it is unknown, or where the value is no tensor."""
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
        return None if self.value is None or self.value.dtype == object else self.value

    @property
    def uniform(self) -> Any:
        """The number or Size that every element is, or None."""
        if self.value is None or not self.value.size:
            return self.fill
        first, *rest = self.value.ravel().tolist()
        return first if all(item == first for item in rest) else None


UNKNOWN = Fact()


def declared(kind: onnx.TypeProto, named: Mapping[str, Size] | None = None) -> Fact:
    """A declared type. Each dynamic length is a new one, unless `named` has its name."""
    tensor = kind.tensor_type
    if tensor.elem_type not in TYPES:
        return UNKNOWN
    if not tensor.HasField("shape") or len(tensor.shape.dim) > MAX_RANK:
        return Fact(tensor.elem_type)
    dims = (
        dim.dim_value if dim.dim_value > 0 else (named or {}).get(dim.dim_param) or unknown()
        for dim in tensor.shape.dim
    )
    return Fact(tensor.elem_type, tuple(dims))


def signature(inputs: Sequence[onnx.ValueInfoProto]) -> list[Fact]:
    """A model's inputs. Dimensions of one name are equal, unless the name looks like a filler."""
    names = [Counter(dim.dim_param for dim in v.type.tensor_type.shape.dim) for v in inputs]
    fillers = {"", "?", "*", "-1", "None", "none", "unk", "unknown", "dynamic"}
    fillers |= {name for counts in names for name, count in counts.items() if count > 1}
    named = {name: unknown() for counts in names for name in counts if name not in fillers}
    return [declared(value.type, named) for value in inputs]


def common(facts: Sequence[Fact], merged: dict[Shape, Dim] | None = None) -> Fact:
    """What holds of all of these. Lengths that vary together across `merged` share a symbol."""
    first = facts[0]
    merged = {} if merged is None else merged
    dtype = first.dtype if all(fact.dtype == first.dtype for fact in facts) else 0
    if first.shape is None or any(fact.rank != first.rank for fact in facts):
        return Fact(dtype)
    columns = zip(*(fact.shape or () for fact in facts), strict=True)
    shape = tuple(
        column[0] if len(set(column)) == 1 else merged.setdefault(column, unknown())
        for column in columns
    )
    same = all(_same_elements(first.value, fact.value) for fact in facts)
    return Fact(dtype, shape, first.value if dtype and same else None)


def _same_elements(one: Array | None, other: Array | None) -> bool:
    if one is None or other is None or one.shape != other.shape:
        return False
    if one.dtype == object or other.dtype == object:
        return bool(np.array_equal(one, other))
    return one.tobytes() == other.tobytes()  # 0 and −0 differ
