"""Lower the operators that compute with fewer types, or fewer mixes of types, before."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from onnx import TensorProto

from ...base.dtypes import DOUBLE, FLOAT, FLOAT16, FLOATS, INT64, holding, numpy_type, rounded
from ...graph.node import axis_index
from .edit import Draft, Stuck
from .types import narrow_result

_LONG_INTEGERS = (TensorProto.INT32, INT64, TensorProto.UINT32, TensorProto.UINT64)
"""float32 does not hold these, so that comparing them takes a Where."""
_BYTES = (TensorProto.INT8, TensorProto.UINT8)


def _compute_in(draft: Draft, wide: int) -> None:
    """Cast every input to one type, and the result back to that of the first."""
    for index, name in enumerate(draft.node.inputs):
        if draft.fact(index).dtype == wide:
            continue
        if (value := draft.fact(index).constant) is not None:
            draft.set_input(index, draft.before.constant(value.astype(numpy_type(wide))))
        else:
            draft.set_input(index, draft.before.op("Cast", name, to=wide))
    if draft.dtype != wide:
        narrow_result(draft, draft.dtype, wide)


def extreme(draft: Draft) -> None:
    if draft.dtype not in _LONG_INTEGERS:
        return
    beats = "Greater" if draft.node.op == "Max" else "Less"
    best, *rest = draft.node.inputs
    for other in rest:
        best = draft.before.op("Where", draft.before.op(beats, other, best), other, best)
    draft.replace_by(best)


def clip(draft: Draft) -> None:
    if draft.dtype not in _LONG_INTEGERS:
        return
    result = draft.node.inputs[0]
    for op, bound in zip(("Max", "Min"), draft.node.inputs[1:], strict=False):
        if bound:
            result = draft.before.op(op, result, bound)
    draft.replace_by(result)


def relu(draft: Draft) -> None:
    if draft.dtype in _LONG_INTEGERS:
        zero = draft.before.constant(0, numpy_type(draft.dtype))
        draft.replace_by(draft.before.op("Max", draft.node.inputs[0], zero))


def power(draft: Draft) -> None:
    """Before opset 12, the base and the exponent are floats of one type."""
    base, exponent = draft.known_type(0), draft.known_type(1)
    value = draft.value(1)
    if base in FLOATS and value is not None and np.array_equal(rounded(value, base), value):
        _compute_in(draft, base)
    elif base in FLOATS and exponent in FLOATS:
        _compute_in(draft, holding(base, exponent))
    elif base != INT64:
        _compute_in(draft, DOUBLE)
    elif value is not None and value.shape == () and value.item() in range(1, 9):
        result = data = draft.node.inputs[0]
        for _ in range(int(value) - 1):
            result = draft.before.op("Mul", result, data)
        draft.replace_by(result)
    else:
        raise Stuck("the operator takes no int64 there, and no float holds every int64")


def batch_norm(draft: Draft) -> None:
    """The data, the affine and the statistics had one type."""
    if draft.proto.input != draft.node.proto.input:  # cast already, for opset 15
        return
    dtypes = {draft.fact(index).dtype for index in range(len(draft.node.inputs))}
    if len(dtypes) > 1 and dtypes <= FLOATS and not any(draft.proto.output[1:]):
        _compute_in(draft, holding(*dtypes))


def mod(draft: Draft) -> None:
    """Before opset 28, the remainder of floats has the sign of the dividend."""
    if draft.get("fmod", 0) or draft.known_type() not in FLOATS:
        return
    build, divisor = draft.before, draft.node.inputs[1]
    remainder = build.op("Mod", *draft.node.inputs, fmod=1)
    signs = build.op("Mul", build.op("Sign", remainder), build.op("Sign", divisor))
    opposed = build.op("Less", signs, build.constant(0, numpy_type(draft.dtype)))
    draft.replace_by(build.op("Where", opposed, build.op("Add", remainder, divisor), remainder))


def bit_shift(draft: Draft) -> None:
    amounts = draft.value(1)
    if amounts is None or (amounts >= 8 * amounts.itemsize).any():
        raise Stuck("it may shift by the whole width of its type, which is undefined there")


def cast_24(draft: Draft) -> None:
    draft.drop("round_mode")  # for float8e8m0 alone, which came with it
    unsigned_zero = (TensorProto.FLOAT8E4M3FNUZ, TensorProto.FLOAT8E5M2FNUZ)
    result = draft.node.graph.fact(draft.node.outputs[0])
    if result.dtype in unsigned_zero and draft.get("saturate", 1):
        raise Stuck("an infinity saturates to NaN there, in this type")


def scale_type(name: str) -> Callable[[Draft], None]:
    """For an attribute that names a type, where that of the scale was taken before."""

    def descent(draft: Draft) -> None:
        if draft.get(name) == draft.fact(1).dtype:
            draft.drop(name)

    return descent


def quantize_21(draft: Draft) -> None:
    """The zero point alone gave the result's type."""
    dtype = draft.pop("output_dtype", 0)
    if dtype in (0, TensorProto.UINT8) or draft.node.input(2):
        return
    if dtype not in _BYTES:
        raise Stuck("it has output_dtype in the place of a zero point")
    build, scale = draft.before, draft.fact(1).shape
    if scale is None or not all(isinstance(length, int) for length in scale):
        raise Stuck("the shape of its scale is unknown")
    draft.set_input(2, build.constant(np.zeros(np.array(scale, int), numpy_type(dtype))))


def quantize_19(draft: Draft) -> None:
    draft.drop("saturate")  # for float8 alone, which came with it
    for index in (0, 1):
        if draft.fact(index).dtype == FLOAT16:
            draft.set_input(index, draft.before.op("Cast", draft.node.inputs[index], to=FLOAT))


def dequantize_19(draft: Draft) -> None:
    if (dtype := draft.fact(1).dtype) in FLOATS - {FLOAT}:
        draft.set_input(1, draft.before.op("Cast", draft.node.inputs[1], to=FLOAT))
        narrow_result(draft, dtype, FLOAT)


def _per_axis(draft: Draft) -> list[str]:
    """The scale and any zero point, as floats that broadcast. Nothing if they are scalars."""
    if draft.fact(1).shape in ((), (1,)) or draft.get("block_size", 0):
        draft.drop("axis")
        return []
    build, rank = draft.before, draft.known_rank()
    column = draft.ints([-1] + [1] * (rank - 1 - axis_index(draft.get("axis", 1), rank)))
    given = filter(None, draft.proto.input[1:])
    return [build.op("Reshape", build.op("Cast", name, to=FLOAT), column) for name in given]


def dequantize_13(draft: Draft) -> None:
    """Before opset 13, one scale serves the whole tensor."""
    if not (parameters := _per_axis(draft)):
        return
    if draft.get("output_dtype", 0) not in (0, draft.fact(1).dtype):
        raise Stuck("that opset has no output_dtype")
    build, (scale, *zero) = draft.before, parameters
    steps = build.op("Cast", draft.proto.input[0], to=FLOAT)
    if zero:
        steps = build.op("Sub", steps, *zero)
    draft.replace_by(build.op("Mul", steps, scale))


def quantize_13(draft: Draft) -> None:
    if not (parameters := _per_axis(draft)):
        return
    dtype = draft.node.graph.fact(draft.node.outputs[0]).dtype
    if dtype not in _BYTES or draft.get("precision", 0) not in (0, draft.fact(1).dtype):
        raise Stuck("it has a scale for each channel, and types that the opset lacks")
    build, (scale, *zero) = draft.before, parameters
    data = build.op("Cast", draft.proto.input[0], to=FLOAT)
    steps = build.op("Round", build.op("Div", data, scale))
    if zero:
        steps = build.op("Add", steps, *zero)
    limits = np.iinfo(numpy_type(dtype))
    bounds = (build.constant(bound, np.float32) for bound in (limits.min, limits.max))
    draft.replace_by(build.op("Cast", build.op("Clip", steps, *bounds), to=dtype))
