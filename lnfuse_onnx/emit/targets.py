"""Which operators each back end has, and within which limits."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ..base.dtypes import DOUBLE, FLOAT, FLOATS, type_name
from ..graph.site import Declined


@dataclass(frozen=True)
class Operator:
    """What a rule emits. Each is defined in the file of its rule."""

    op_type: str
    opset: int
    """The lowest opset that has it."""
    domain: str = ""
    standard: bool = True
    """Whether ONNX defines it. A target has any other only if it lists it."""
    dtypes: frozenset[int] = FLOATS
    raises_opset: bool = True
    """Whether a model is raised to that opset unasked."""
    shown: str = ""
    """Its name in reports, where `op_type` alone would mislead."""

    @property
    def name(self) -> str:
        return self.shown or self.op_type


@dataclass(frozen=True)
class Target:
    name: str
    extra: frozenset[str] = frozenset()
    """The operators outside the standard that it has."""
    only: frozenset[str] | None = None
    """The standard operators that rules may emit for it; None for all."""
    dtypes: frozenset[int] = FLOATS
    opsets: range = range(7, 1000)
    keeps_opset: bool = False
    stored_affine: bool = False
    """Whether a norm's scale and bias must be initializers."""

    def has(self, operator: Operator) -> bool:
        if not operator.standard:
            return operator.name in self.extra
        return self.only is None or operator.name in self.only

    def choose(self, operators: Sequence[Operator], dtype: int) -> Operator:
        """The first of these that it has. Raises Declined if there is none for this type."""
        operator = next(filter(self.has, operators), None)
        if operator is None:
            found = f"the target {self.name} has no operator for it, such as {operators[-1].name}"
            raise Declined("target-unsupported", found, "one that has")
        if dtype not in (allowed := operator.dtypes & self.dtypes):
            kind = type_name(dtype)
            found = f"it is {kind}, in which the target {self.name} has no {operator.name}"
            needed = " or ".join(sorted(map(type_name, allowed)))
            raise Declined("target-unsupported", found, needed)
        return operator


_FUNCTIONS = frozenset({"LayerNormSigmoidMul"})
"""Operators that come with a body, which any runtime with local functions can run."""

_ONNXRUNTIME = frozenset(
    {"SimplifiedLayerNormalization", "SkipLayerNormalization", "SkipSimplifiedLayerNormalization"}
)

TARGETS = {
    target.name: target
    for target in (
        Target("onnx", extra=_FUNCTIONS),
        Target("onnxruntime", extra=_FUNCTIONS | _ONNXRUNTIME),
        Target("tensorrt", dtypes=FLOATS - {DOUBLE}, opsets=range(9, 25)),
        Target(
            "ncnn",
            extra=frozenset({"mmdeploy::LayerNorm"}),
            only=frozenset({"InstanceNormalization"}),
            dtypes=frozenset({FLOAT}),
            keeps_opset=True,
            stored_affine=True,
        ),
    )
}
