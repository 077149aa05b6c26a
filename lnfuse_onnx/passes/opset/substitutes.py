"""Other nodes for an operator that an earlier opset lacks, where onnx gives no body that serves."""

from __future__ import annotations

from collections.abc import Callable

from ...base.dtypes import BOOL, numpy_type
from .edit import Draft
from .einsum import einsum


def _cast_like(draft: Draft) -> None:
    source, dtype = draft.node.inputs[0], draft.known_type(1)
    result = draft.before.op("Cast", source, to=dtype)
    draft.before.nodes[-1].attribute.extend(draft.proto.attribute)
    draft.replace_by(result)


def _trilu(draft: Draft) -> None:
    """Keep the elements whose column, less their row, is at least or at most `k`."""
    build, data, dtype = draft.before, draft.node.inputs[0], draft.known_type()
    zero, one = draft.ints(0), draft.ints(1)
    rows, columns = (build.op("Range", zero, draft.length(axis), one) for axis in (-2, -1))
    diagonal = build.op("Sub", columns, build.op("Unsqueeze", rows, draft.ints([1])))
    outside = "Less" if draft.get("upper", 1) else "Greater"
    cleared = build.op(outside, diagonal, draft.node.input(1) or zero)
    if dtype == BOOL:
        draft.replace_by(build.op("And", build.op("Not", cleared), data))
    else:
        draft.replace_by(build.op("Where", cleared, build.constant(0, numpy_type(dtype)), data))


def _bitwise_not(draft: Draft) -> None:
    """Taking a number from one whose bits are all set flips each of its own."""
    build = draft.before
    ones = build.op("Cast", draft.ints(-1), to=draft.known_type())
    draft.replace_by(build.op("Sub", ones, draft.node.inputs[0]))


SUBSTITUTES: dict[str, Callable[[Draft], None]] = {
    "BitwiseNot": _bitwise_not,
    "CastLike": _cast_like,
    "Einsum": einsum,
    "Trilu": _trilu,
}
