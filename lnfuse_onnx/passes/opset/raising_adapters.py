"""Rewrites that raise the operators whose signature or meaning changes between opsets.

Each takes a node of the opset before the change and leaves one that means the same after it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx

from ...base.dtypes import BOOL, DOUBLE, FLOAT, Array, holding, numpy_type
from ...graph import folding
from ...graph.errors import Malformed
from ...graph.sizes import static
from .edit import Draft, Stuck
from .experimental import EXPERIMENTAL


def _require_count(what: str, found: int | None, needed: int | None) -> None:
    """Refuse a node that is ill-formed, as its adapted form might pass for a sound one."""
    if found is not None and needed is not None and found != needed:
        raise Stuck(f"it has {found} {what}, and needs {needed}")


def _axes(draft: Draft) -> None:
    draft.to_input("axes", 1)


def _slice(draft: Draft) -> None:
    for name in ("ends", "axes"):
        _require_count(name, draft.count(name), draft.count("starts"))
    if not draft.varies("starts") and draft.get("starts") == []:
        draft.proto.op_type = "Identity"
    for index, name in enumerate(("starts", "ends", "axes"), 1):
        draft.to_input(name, index)


def _clip(draft: Draft) -> None:
    # The old defaults are float32's limits, and the new ones those of the data's type.
    double = draft.dtype == DOUBLE
    limit = float(np.finfo(np.float32).max)
    draft.to_typed_input("min", 1, -limit if double else None)
    draft.to_typed_input("max", 2, limit if double else None)


def _pad(draft: Draft) -> None:
    if draft.rank is not None:
        _require_count("pads", draft.count("pads"), 2 * draft.rank)
    draft.to_input("pads", 1)
    draft.to_typed_input("value", 2)


def _scales(draft: Draft) -> Array | None:
    """The scales of an Upsample or an early Resize, where they are constant."""
    node = draft.node
    if node.input(1):
        scales = folding.constant(node.graph, node.inputs[1])
    elif draft.varies("scales"):
        return None
    else:
        scales = np.array(node.attribute("scales", ()))
    if scales is None:
        return None
    _require_count("scales", scales.size, draft.rank)
    if scales.size == 0 or scales.dtype == object:
        raise Malformed("its scales are no numbers")
    return scales


def _upsample_9(draft: Draft) -> None:
    draft.to_input("scales", 1, np.float32)
    _scales(draft)


def _upsample_10(draft: Draft) -> None:
    scales = _scales(draft)
    if scales is not None and (scales < 1).any():
        raise Stuck("it has a scale below 1, which Upsample does not allow")
    draft.proto.op_type = "Resize"


def _resize(draft: Draft) -> None:
    """Opset 10 maps coordinates asymmetrically, and rounds down to enlarge and up to shrink."""
    scales, known = draft.proto.input[1], _scales(draft)
    draft.set("coordinate_transformation_mode", "asymmetric")
    # The region of interest is unused, and may be left out from opset 13 on.
    region = "" if draft.opset >= 13 else draft.before.constant([], np.float32, "roi")
    if draft.get("mode", b"nearest") == b"nearest":
        factors = np.ones(1) if draft.node.op == "Upsample" else known  # Upsample never shrinks
        if factors is None or ((factors < 1).any() and (factors > 1).any()):
            scales, factors = _shrink_first(draft, region, scales, known), np.ones(1)
        draft.set("nearest_mode", "ceil" if (factors < 1).any() else "floor")
    draft.set_input(1, region)
    draft.set_input(2, scales)


def _shrink_first(draft: Draft, region: str, scales: str, known: Array | None) -> str:
    """Later opsets round all axes alike, so it takes two nodes. Gives the second one's scales."""
    build = draft.before
    if known is None:
        one = build.constant(1, np.float32)
        down, up = build.op("Min", scales, one), build.op("Max", scales, one)
    else:
        down, up = (build.constant(pick(known, 1), np.float32) for pick in (np.minimum, np.maximum))
    modes: dict[str, Any] = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "ceil"}
    draft.set_input(0, build.op("Resize", draft.proto.input[0], region, down, **modes))
    return up


_HALF_A_PIXEL_EARLIER = {b"floor": "round_prefer_ceil", b"round_prefer_floor": "ceil"}
"""The rounding that picks the same pixel from a coordinate that is less by a half."""


def _resize_13(draft: Draft) -> None:
    if draft.get("coordinate_transformation_mode") == b"tf_half_pixel_for_nn":
        rounding = _HALF_A_PIXEL_EARLIER.get(draft.get("nearest_mode", b"round_prefer_floor"))
        if rounding is None or draft.get("mode", b"nearest") != b"nearest":
            raise Stuck("opset 13 has no equal of tf_half_pixel_for_nn with its mode and rounding")
        draft.set("coordinate_transformation_mode", "half_pixel")
        draft.set("nearest_mode", rounding)
    if len(draft.proto.input) > 3 and draft.proto.input[3]:
        draft.set_input(2, "")  # beside `sizes`, the empty `scales` must now be absent


def _scatter(draft: Draft) -> None:
    draft.proto.op_type = "ScatterElements"


def _dropout(draft: Draft) -> None:
    draft.drop_outputs("its mask is read, and has other values or another type in later opsets")
    draft.to_input("ratio", 1, np.float32)


def _dropout_mask(draft: Draft) -> None:
    if draft.node.graph.fact(draft.proto.output[-1]).dtype != BOOL:
        draft.drop_outputs("its mask is read, and is boolean from opset 10")


def _softmax(draft: Draft) -> None:
    """Before opset 13, all axes from `axis` on count as one."""
    source = draft.proto.input[0]
    if not draft.varies("axis"):
        axis = draft.get("axis", 1)
        if draft.rank is not None and not -draft.rank <= axis < draft.rank:
            raise Stuck(f"it has axis {axis}, and its input has rank {draft.rank}")
        if axis == -1 or axis + 1 == draft.rank:
            return  # the new default is the last axis too
    draft.set_input(0, draft.before.op("Flatten", source))
    draft.before.nodes[-1].attribute.extend(draft.proto.attribute)  # its axis has the same default
    draft.set("axis", -1)
    flat, result = draft.divert_output("flat")
    exact: dict[str, Any] = {"allowzero": 1} if draft.opset >= 14 else {}
    shape = draft.after.op("Shape", source)
    draft.after.finish(draft.after.op("Reshape", flat, shape, **exact), result)


def _batch_norm_9(draft: Draft) -> None:
    """With spatial=0, the operands have the shape of a whole sample, and simply broadcast."""
    if draft.pop("spatial", 1):
        return
    if any(draft.node.outputs[1:]):
        raise Stuck("opset 9 has no spatial=0 for training")
    if draft.rank is not None:
        _require_count("axes in its scale for spatial=0", draft.fact(1).rank, draft.rank - 1)
    x, scale, bias, mean, variance = draft.proto.input
    op, dtype = draft.before.op, numpy_type(draft.known_type())
    root = op("Sqrt", op("Add", variance, draft.before.constant(draft.get("epsilon", 1e-5), dtype)))
    draft.become("Add", op("Mul", op("Sub", x, mean), op("Div", scale, root)), bias)


def _batch_norm_14(draft: Draft) -> None:
    """Further outputs meant training. That is now an attribute, and the last two are gone."""
    outputs, graph = draft.proto.output, draft.node.graph
    if not any(outputs[1:]):
        del outputs[1:]
        return
    if any(map(graph.is_needed, outputs[3:])):
        raise Stuck("its saved mean or variance is read, and opset 14 has no such outputs")
    running = [*outputs[1:3], "", ""][:2]
    outputs[1:] = [name or graph.model.new_name(f"{outputs[0]}/running") for name in running]
    draft.set("training_mode", 1)


def _layer_norm(draft: Draft) -> None:
    """onnxruntime's own LayerNormalization lets the data and the scale differ in type."""
    data, scale = (draft.node.graph.fact(name).dtype for name in draft.node.inputs[:2])
    if not data or not scale or data == scale:
        return
    wide = holding(data, scale, FLOAT)
    for index, name in enumerate(draft.node.inputs):
        if name and draft.node.graph.fact(name).dtype != wide:
            draft.set_input(index, draft.before.op("Cast", name, to=wide))
    if wide != scale:  # the result had the scale's type
        widened, result = draft.divert_output("wide")
        draft.after.finish(draft.after.op("Cast", widened, to=scale), result)


def _split_13(draft: Draft) -> None:
    _require_count("lengths in 'split'", draft.count("split"), len(draft.proto.output))
    draft.to_input("split", 1)


def _quantize(draft: Draft) -> None:
    """In opsets 19 to 22 the data has the type of the scale. int32 was divided as a float."""
    if draft.dtype == onnx.TensorProto.INT32:
        draft.set_input(0, draft.before.op("Cast", draft.proto.input[0], to=FLOAT))


def _hamming_window(draft: Draft) -> None:
    """Opset 29 makes the coefficients attributes, whose defaults are not the old values."""
    draft.set("alpha", 25 / 46)
    draft.set("beta", 21 / 46)


def _split_18(draft: Draft) -> None:
    if not any(draft.proto.input[1:]):
        draft.set("num_outputs", len(draft.proto.output))


def _grid_sample(draft: Draft) -> None:
    if mode := {b"bilinear": "linear", b"bicubic": "cubic"}.get(draft.get("mode")):
        draft.set("mode", mode)


def _group_norm(draft: Draft) -> None:
    """Opset 18 has a scale and a bias for each group, and 21 for each channel."""
    build = draft.before
    # 18 computes in the data's type, and 21 in float32 unless it is told otherwise.
    if not draft.dtype or draft.dtype == DOUBLE:
        draft.set("stash_type", DOUBLE)
    length = (draft.fact(0).shape or ())[1:2]
    affine = [draft.value(1), draft.value(2)]
    if (known := static(length)) and all(part is not None and part.size for part in affine):
        for index, part in enumerate(affine, 1):
            assert part is not None
            draft.set_input(index, build.constant(np.repeat(part, known[0] // part.size)))
        return
    channels = build.op("Shape", draft.proto.input[0], start=1, end=2)
    width = build.op("Div", channels, build.constant([draft.get("num_groups")], np.int64))
    for index in (1, 2):
        column = build.op("Reshape", draft.proto.input[index], build.constant([-1, 1], np.int64))
        repeated = build.op("Expand", column, width)
        draft.set_input(index, build.op("Reshape", repeated, channels))


def _top_k(draft: Draft) -> None:
    if draft.varies("k"):
        draft.to_input("k", 1)
        draft.set_input(1, draft.before.op("Reshape", draft.proto.input[1], draft.ints([1])))
    else:
        draft.set_input(1, draft.before.constant([draft.pop("k")], np.int64))


def _mean_variance_norm(draft: Draft) -> None:
    """onnx.checker rejects the new definition unless the default axes are written out."""
    axes = draft.get("axes", [0, 2, 3])
    if not axes:
        raise Malformed("it has no axes")
    draft.set("axes", axes)


def _roi_align(draft: Draft) -> None:
    draft.set("coordinate_transformation_mode", "output_half_pixel")


def _dft(draft: Draft) -> None:
    draft.to_input("axis", 2, default=1)


def _scan(draft: Draft) -> None:
    raise Stuck("Scan has a batch axis in opset 8, and none in later ones")


LATE_REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare")
"""The reductions whose axes became an input in opset 18. ReduceSum's did in 13."""

ADAPTERS: dict[tuple[str, int], Callable[[Draft], None]] = {
    ("BatchNormalization", 9): _batch_norm_9,
    ("Scan", 9): _scan,
    ("Upsample", 9): _upsample_9,
    **{(op, 10): adapter for op, adapter in EXPERIMENTAL.items()},
    ("Dropout", 10): _dropout_mask,
    ("Slice", 10): _slice,
    ("TopK", 10): _top_k,
    ("Upsample", 10): _upsample_10,
    ("Clip", 11): _clip,
    ("Pad", 11): _pad,
    ("Resize", 11): _resize,
    ("Scatter", 11): _scatter,
    ("Dropout", 12): _dropout,
    **{(op, 13): _softmax for op in ("Softmax", "LogSoftmax", "Hardmax")},
    **{(op, 13): _axes for op in ("ReduceSum", "Squeeze", "Unsqueeze")},
    ("MeanVarianceNormalization", 13): _mean_variance_norm,
    ("Resize", 13): _resize_13,
    ("Split", 13): _split_13,
    ("BatchNormalization", 14): _batch_norm_14,
    ("RoiAlign", 16): _roi_align,
    ("LayerNormalization", 17): _layer_norm,
    **{(f"Reduce{kind}", 18): _axes for kind in LATE_REDUCTIONS},
    ("Split", 18): _split_18,
    ("QuantizeLinear", 19): _quantize,
    ("DFT", 20): _dft,
    ("GridSample", 20): _grid_sample,
    ("GroupNormalization", 21): _group_norm,
    ("HammingWindow", 29): _hamming_window,
}
"""By operator, and the opset in which it changed."""
