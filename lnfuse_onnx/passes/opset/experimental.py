"""The experimental operators that left ONNX with opset 10. Each becomes a few standard nodes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ...base.dtypes import FLOAT, numpy_type
from .edit import Draft, Stuck


def _number(draft: Draft, values: Any) -> str:
    """onnxruntime has these operators for float32 alone, so that is what an unknown type is."""
    return draft.before.constant(values, numpy_type(draft.dtype or FLOAT))


def _times(draft: Draft, attribute: str) -> str:
    return draft.before.op("Mul", draft.proto.input[0], _number(draft, draft.get(attribute, 1.0)))


def _affine(draft: Draft) -> None:
    draft.become("Add", _times(draft, "alpha"), _number(draft, draft.get("beta", 0.0)))


def _image_scaler(draft: Draft) -> None:
    per_channel = np.reshape(draft.get("bias", [0.0]), (-1, 1, 1))
    draft.become("Add", _times(draft, "scale"), _number(draft, per_channel))


def _scale(draft: Draft) -> None:
    draft.become("Mul", draft.proto.input[0], _number(draft, draft.get("scale", 1.0)))


def _scaled(function: str) -> Callable[[Draft], None]:
    """alpha · function(beta · x)"""

    def adapter(draft: Draft) -> None:
        inner = draft.before.op(function, _times(draft, "beta"))
        draft.become("Mul", inner, _number(draft, draft.get("alpha", 1.0)))

    return adapter


def _crop(draft: Draft) -> None:
    border, size = draft.get("border", ()), draft.get("scale")
    if len(border) != 4 or len(size or (0, 0)) != 2:
        raise Stuck("its border or its scale has the wrong number of items")
    left, top, right, bottom = border
    to_the_end = np.iinfo(np.int64).max
    ends = [top + size[0], left + size[1]] if size else [-n or to_the_end for n in (bottom, right)]
    draft.become("Slice", draft.proto.input[0], *map(draft.ints, ([top, left], ends, [2, 3])))


def _dynamic_slice(draft: Draft) -> None:
    draft.become("Slice", *draft.proto.input)


EXPERIMENTAL: dict[str, Callable[[Draft], None]] = {
    "Affine": _affine,
    "Crop": _crop,
    "DynamicSlice": _dynamic_slice,
    "ImageScaler": _image_scaler,
    "ParametricSoftplus": _scaled("Softplus"),
    "Scale": _scale,
    "ScaledTanh": _scaled("Tanh"),
}
