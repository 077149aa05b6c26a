"""Draw a norm as primitive operators, in a spelling that is safe in float16."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ....base.dtypes import FLOAT, holding, numpy_type
from ....graph import folding
from .sketch import Sketch


class Normalised(NamedTuple):
    result: str
    mean: str
    """Empty where the data is not centred."""
    deviation: str


class Primitives:
    """Computes in float32 at least, as the square of anything above 256 overflows float16."""

    def __init__(self, sketch: Sketch, *dtypes: int) -> None:
        self.sketch, self.graph = sketch, sketch.graph
        self.dtype = holding(FLOAT, *dtypes)
        self.opset = min(sketch.asked_opset or self.graph.opset, self.graph.opset)
        sketch.written_for, sketch.title = self.opset, "primitive operators"

    def operand(self, name: str, shape: Sequence[int] | None = None) -> str:
        """A tensor of the model in the computing type and in `shape`. A constant stays one."""
        fits = self.graph.fact(name).dtype == self.dtype
        if fits and shape is None:
            return name
        if (values := folding.constant(self.graph, name)) is not None:
            values = values if shape is None else values.reshape(shape)
            return self.sketch.constant(values, numpy_type(self.dtype))
        name = name if fits else self.sketch.op("Cast", name, to=self.dtype)
        return name if shape is None else self.reshaped(name, shape)

    def result(self, name: str, dtype: int) -> str:
        return name if dtype == self.dtype else self.sketch.op("Cast", name, to=dtype)

    def reshaped(self, name: str, shape: Sequence[int]) -> str:
        return self.sketch.op("Reshape", name, self.sketch.constant(shape, np.int64, "shape"))

    def shaped_like(self, name: str, other: str) -> str:
        return self.sketch.op("Reshape", name, self.sketch.op("Shape", other))

    def normalised(self, x: str, axes: Sequence[int], epsilon: float, centred: bool) -> Normalised:
        op = self.sketch.op
        mean = self._mean(x, axes) if centred else ""
        data = op("Sub", x, mean) if centred else x
        variance = self._mean(op("Mul", data, data), axes)
        floor = self.sketch.constant(epsilon, numpy_type(self.dtype), "epsilon")
        deviation = op("Sqrt", op("Add", variance, floor))
        return Normalised(op("Div", data, deviation), mean, deviation)

    def affine(self, x: str, scale: str, bias: str, shape: Sequence[int] | None = None) -> str:
        """Either may be absent."""
        for op, name in (("Mul", scale), ("Add", bias)):
            if name:
                x = self.sketch.op(op, x, self.operand(name, shape))
        return x

    def _mean(self, name: str, axes: Sequence[int]) -> str:
        if self.opset < 18:
            return self.sketch.op("ReduceMean", name, axes=list(axes))
        return self.sketch.op("ReduceMean", name, self.sketch.constant(axes, np.int64, "axes"))
