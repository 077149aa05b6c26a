"""The nodes of one fusion: the operator, its operands, and the Casts and Transposes around it."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from onnx import numpy_helper

from ..base.dtypes import numpy_type, type_name
from ..graph.build import Builder
from ..graph.site import Declined
from ..graph.sizes import Shape, product, static
from ..recognise.operand import ONE, ROOMY, ZERO, Operand
from ..rules.fusion import Fusion
from .targets import TARGETS, Operator


class Emitter:
    """Builds one fusion for a target, or raises Declined. `opset` is the one asked for, if any."""

    def __init__(self, fusion: Fusion, prefix: str, target: str, opset: int | None) -> None:
        self.fusion = fusion
        self.norm = fusion.norm
        self.build = Builder(self.norm.graph, prefix)
        self.dtype = self.norm.dtype
        self.epsilon = float(self.norm.epsilon)
        self.axis = -len(fusion.along)
        self._target_name, self._target = target, TARGETS[target]
        self._asked = opset
        self._input = self.norm.source
        self.operator = self._operator()

    def run(self) -> Builder:
        fusion, norm, build = self.fusion, self.norm, self.build
        source_type, output_type = norm.types
        self._input = self._transposed(self._cast(norm.source, source_type), fusion.order)
        result = self.operator.make(self, self.operator.name, self._input)
        back = np.argsort(fusion.order).tolist()
        if fusion.whole:
            result = self._transposed(result, [back[axis] for axis in norm.perm])
        else:
            result = self._transposed(result, back)
            if not fusion.scale_inside:
                result = build.op("Mul", result, self._tensor(norm.scale, norm.scale.shape))
            if not fusion.bias_inside:
                result = build.op("Add", result, self._tensor(norm.bias, norm.bias.shape))
            result = self._transposed(result, norm.perm)
        if output_type != self.dtype:
            result = build.op("Cast", result, to=output_type)
        build.finish(result, fusion.output)
        build.needs(max(self.operator.opset, self._target.opsets.start))
        self._check_opset(build.opset)
        return build

    @cached_property
    def keeps_sum(self) -> bool:
        """Whether the sum of a residual Add is needed by more than this norm."""
        graph, source = self.norm.graph, self.norm.source
        if self.fusion.residual is None:
            return False
        own = set(graph.between([source], [self.fusion.output]))
        return graph.is_output(source) or not own.issuperset(graph.readers(source))

    def scale(self) -> str:
        return self._affine(self.norm.scale if self.fusion.scale_inside else ONE, "scale")

    def bias(self) -> str:
        return self._affine(self.norm.bias if self.fusion.bias_inside else ZERO, "bias")

    def _operator(self) -> Operator:
        target = f"the target {self._target_name}"
        operator = self._target.operators.get(self.fusion.kind)
        if operator is None:
            found = f"{target} has no operator for a {self.fusion.kind} norm"
            raise Declined("target-unsupported", found, "one that has")
        if self.dtype not in operator.dtypes:
            needed = " or ".join(sorted(map(type_name, operator.dtypes)))
            found = f"it is {type_name(self.dtype)}, in which {target} has no {operator.name}"
            raise Declined("target-unsupported", found, needed)
        return operator

    def _check_opset(self, needed: int) -> None:
        own, opsets = self.norm.graph.model.opset, self._target.opsets
        opset = self._asked or own
        free = self.operator.raises_opset and not (self._asked or self._target.keeps_opset)
        if needed > opset and not free:
            found = f"the output's opset is {opset}"
            remedy = f"Run with --opset {needed}"
            if not self.operator.raises_opset and self._target_name == "onnx":
                remedy += ", or with --target onnxruntime"
            raise Declined("opset-too-low", found, f"{needed} for {self.operator.name}", remedy)
        if max(needed, opset) not in opsets:
            found = f"the model's opset is {opset}"
            needed_range = f"one from {opsets[0]} to {opsets[-1]} for {self._target_name}"
            raise Declined("target-unsupported", found, needed_range)

    def _affine(self, operand: Operand, role: str) -> str:
        """A scale or bias of exactly the operator's shape. Some kernels misread any other."""
        shape, fixed = self.fusion.affine_shape, static(self.fusion.affine_shape)
        dims = operand.shape or ()
        own = tuple(dims[axis] if axis >= -len(dims) else 1 for axis in self.fusion.along)
        if operand.array is not None and fixed and product(fixed) <= max(ROOMY, operand.array.size):
            array = np.broadcast_to(operand.array.reshape(own), fixed)  # type: ignore[arg-type]
            name = self._constant(Operand.of(array, name=operand.name), role)
            if not self._target.stored_affine or self._is_initializer(name):
                return name
        if self._target.stored_affine:
            found = f"its {role} is not a stored weight of a known size"
            raise Declined("target-unsupported", found, f"one, for {self._target_name}")
        if operand.array is not None and operand.array.size == 1:
            self.build.needs(9)
            value = numpy_helper.from_array(operand.array.reshape(1).astype(numpy_type(self.dtype)))
            return self.build.op("ConstantOfShape", self._shape, value=value)
        name = self._tensor(operand, own)
        if own == shape:
            return name
        self.build.needs(8)
        return self.build.op("Expand", name, self._shape)

    def _is_initializer(self, name: str) -> bool:
        scope = self.norm.graph.scope_of(name)
        return (
            name in scope.initializers if scope else any(t.name == name for t in self.build.tensors)
        )

    @cached_property
    def _shape(self) -> str:
        if fixed := static(self.fusion.affine_shape):
            return self.build.constant(fixed, np.int64, "shape")
        self.build.needs(15)
        return self.build.op("Shape", self._input, start=self.axis)

    def _constant(self, operand: Operand, role: str) -> str:
        """The model's own tensor where that is just right, and otherwise a new one."""
        assert operand.array is not None
        if operand.name and self.norm.graph.fact(operand.name)[:2] == (self.dtype, operand.shape):
            if not self._target.stored_affine or self._is_initializer(operand.name):
                return operand.name
        return self.build.constant(operand.array, numpy_type(self.dtype), role)

    def _tensor(self, operand: Operand, shape: Shape | None) -> str:
        """An operand in the norm's type, and in `shape`, which has the same elements."""
        if operand.array is not None:
            array = operand.array.reshape(shape)  # type: ignore[arg-type]
            return self._constant(Operand.of(array, name=operand.name), "constant")
        if operand.parts:
            parts = (self._tensor(part, part.shape) for part in operand.parts)
            name, current = self.build.op(operand.op, *parts), operand.shape
        else:
            name = self._cast(operand.name, operand.dtype)
            current = self.norm.graph.fact(operand.name).shape
        if shape is None or shape == current:
            return name
        target = [dim if isinstance(dim, int) else -1 for dim in shape]
        return self.build.op("Reshape", name, self.build.constant(target, np.int64, "shape"))

    def _cast(self, name: str, dtype: int) -> str:
        return name if dtype == self.dtype else self.build.op("Cast", name, to=self.dtype)

    def _transposed(self, name: str, perm: Sequence[int]) -> str:
        return name if list(perm) == sorted(perm) else self.build.op("Transpose", name, perm=perm)
