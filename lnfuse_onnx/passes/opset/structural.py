"""Lower the operators whose axes, sizes or constants are given in another way before."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import onnx
from onnx import numpy_helper

from ...base.dtypes import Array, numpy_type
from ...graph import folding
from ...graph.errors import Malformed
from ...graph.node import axis_index
from .edit import Draft, Stuck


def _passed_on(draft: Draft, name: str) -> bool:
    """Take an attribute from the function's caller, if the second input is a Constant that does."""
    maker = draft.node.graph.original_producer(draft.node.input(1))
    if maker is None or maker.op != "Constant" or len(maker.proto.attribute) != 1:
        return False
    [given] = maker.proto.attribute
    if given.name != "value_ints" or not given.ref_attr_name:
        return False
    if not all(choice and choice.ints for choice in maker.choices(given)):
        return False
    draft.proto.attribute.add(name=name, type=given.INTS, ref_attr_name=given.ref_attr_name)
    return True


def _to_attribute(draft: Draft, name: str) -> bool:
    """Turn the second input into an attribute. False if it is absent or empty."""
    del draft.proto.input[1:]
    if _passed_on(draft, name):
        return True
    if items := draft.integers(1, name):
        draft.set(name, items)
    return bool(items)


def reduction(draft: Draft) -> None:
    if _to_attribute(draft, "axes"):
        draft.drop("noop_with_empty_axes")
    elif draft.pop("noop_with_empty_axes", 0):
        # Over no axes, ReduceL1 still takes magnitudes. So does it over a new axis of length 1.
        draft.set_input(0, draft.before.op("Unsqueeze", draft.proto.input[0], draft.ints([0])))
        draft.set("axes", [0])
        draft.set("keepdims", 0)


def squeeze(draft: Draft) -> None:
    if _to_attribute(draft, "axes") or not draft.node.input(1):
        return
    if draft.node.op == "Squeeze":
        raise Stuck("its list of axes is empty, which runtimes read in two ways")
    draft.replace_by(draft.node.inputs[0])


def _slices(draft: Draft, bounds: Sequence[str]) -> None:
    """Write a Split as one Slice between each two bounds."""
    data, axes = draft.node.inputs[0], draft.ints([draft.get("axis", 0)])
    draft.replace_by(*(draft.before.op("Slice", data, *pair, axes) for pair in pairwise(bounds)))


def split_18(draft: Draft) -> None:
    """With `num_outputs` the last part may be shorter. Before, all had to be equal."""
    if draft.pop("num_outputs") is None:
        return
    build, count, axis = draft.before, len(draft.proto.output), draft.get("axis", 0)
    lengths = draft.fact(0).shape
    length = lengths[axis_index(axis, len(lengths))] if lengths else None
    if not isinstance(length, int):
        rounded_up = build.op("Add", draft.length([axis]), draft.ints([count - 1]))
        part = build.op("Div", rounded_up, draft.ints([count]))
        _slices(draft, [build.op("Mul", part, draft.ints([n])) for n in range(count + 1)])
    elif length % count:
        bounds = np.minimum(np.arange(count + 1) * (length // count + 1), length)
        if draft.opset < 13:
            draft.set("split", np.diff(bounds).tolist())
        else:
            draft.set_input(1, draft.ints(np.diff(bounds)))


def split_13(draft: Draft) -> None:
    try:
        _to_attribute(draft, "split")
    except Stuck:
        build, bounds = draft.before, [draft.ints([0])]
        for index in range(len(draft.proto.output)):
            part = build.op("Gather", draft.node.inputs[1], draft.ints([index]))
            bounds.append(build.op("Add", bounds[-1], part))
        _slices(draft, bounds)


def softmax(draft: Draft) -> None:
    """Before opset 13, all axes from `axis` on count as one. So it must be the last."""
    axis = draft.get("axis", -1)
    if axis == -1 and draft.rank is None:
        draft.set("axis", -1)
        return
    perm = list(range(draft.known_rank()))
    axis, last = axis_index(axis, len(perm)), len(perm) - 1
    draft.set("axis", last)
    if axis != last:
        perm[axis], perm[last] = last, axis
        draft.set_input(0, draft.before.op("Transpose", draft.proto.input[0], perm=perm))
        swapped, result = draft.divert_output("swapped")
        draft.after.finish(draft.after.op("Transpose", swapped, perm=perm), result)


def shape(draft: Draft) -> None:
    start, end = draft.pop("start", 0), draft.pop("end")
    if start or end is not None:
        whole, result = draft.divert_output("whole")
        bounds = draft.ints([start]), draft.ints([np.iinfo(np.int32).max if end is None else end])
        draft.after.finish(draft.after.op("Slice", whole, *bounds), result)


def reshape(draft: Draft) -> None:
    """Without `allowzero`, a 0 in the target copies the input's length on that axis."""
    if not draft.pop("allowzero", 0):
        return
    target, lengths = draft.fact(1), draft.fact(0).shape or ()
    if not target.shape or not isinstance(rank := target.shape[0], int):
        raise Stuck("it has allowzero=1, and the rank of its result is unknown")
    items = [None] * rank if target.value is None else target.value.ravel().tolist()
    open_axes = [axis for axis, item in enumerate(items) if not isinstance(item, int) or item == 0]
    copied = [axis < len(lengths) and items[axis] == lengths[axis] for axis in open_axes]
    if -1 in items or all(copied):  # no 0 may stand beside a −1
        return
    if len(open_axes) == 1:
        items[open_axes[0]] = -1
        draft.set_input(1, draft.ints(items))
        return
    # Give the input a length of 0 wherever the target has one. If none has, this changes nothing.
    build = draft.before
    column = build.op("Reshape", draft.node.inputs[0], draft.ints([-1] + [1] * (rank - 1)))
    nonzero = build.op("Cast", draft.node.inputs[1], to=onnx.TensorProto.BOOL)
    zeros_and_ones = build.op("Cast", nonzero, to=onnx.TensorProto.INT64)
    draft.set_input(0, build.op("Expand", column, zeros_and_ones))


def _spread(draft: Draft, index: int, places: list[int], rest: Array | str) -> None:
    """Widen an input that lists some axes to one that lists all. `rest` has the others' items."""
    build, value = draft.before, draft.value(index)
    if value is not None and value.shape != (len(places),):
        raise Malformed("its lists do not fit its axes")
    if not isinstance(rest, str):
        if value is not None:
            rest[places] = value
            draft.set_input(index, build.constant(rest))
            return
        rest = build.constant(rest)
    given = draft.node.inputs[index]
    draft.set_input(index, build.op("ScatterElements", rest, draft.ints(places), given))


def pad_18(draft: Draft) -> None:
    axes = draft.integers(3, "axes")
    del draft.proto.input[3:]
    if axes is not None:
        rank = draft.known_rank()
        starts = [axis_index(axis, rank) for axis in axes]
        _spread(draft, 1, starts + [rank + axis for axis in starts], np.zeros(2 * rank, np.int64))


def pad_19(draft: Draft) -> None:
    """To wrap is to gather at positions that are taken modulo the length."""
    if draft.get("mode") != b"wrap":
        return
    build, result, pads = draft.before, draft.node.inputs[0], draft.integers(1, "pads") or []
    axes = draft.integers(3, "axes") or range(len(pads) // 2)
    if min(pads, default=0) < 0:
        raise Stuck("it both wraps and crops")
    for axis, before, after in zip(axes, pads, pads[len(axes) :], strict=False):
        if before or after:
            length = draft.length(axis)
            end = build.op("Add", length, draft.ints(after))
            positions = build.op("Range", draft.ints(-before), end, draft.ints(1))
            result = build.op("Gather", result, build.op("Mod", positions, length), axis=axis)
    draft.replace_by(result)


def resize_18(draft: Draft) -> None:
    by_sizes = bool(draft.node.input(3))
    if not by_sizes:
        draft.drop("keep_aspect_ratio_policy")
    if not (axes := draft.pop("axes")):
        return
    rank = draft.known_rank()
    places = [axis_index(axis, rank) for axis in axes]
    if by_sizes:
        _spread(draft, 3, places, draft.before.op("Shape", draft.node.inputs[0]))
    else:
        _spread(draft, 2, places, np.ones(rank, np.float32))
    if draft.get("coordinate_transformation_mode") == b"tf_crop_and_resize":
        everything = np.repeat([0, 1], rank).astype(numpy_type(draft.known_type(1)))
        _spread(draft, 1, places + [rank + axis for axis in places], everything)
    else:
        draft.set_input(1, "")


def resize_13(draft: Draft) -> None:
    """The region and the scales could be empty, but not left out."""
    for index, role in ((1, "roi"), (2, "scales")):
        if not any(draft.proto.input[index : index + 1]):
            draft.set_input(index, draft.before.constant([], np.float32, role))


def undilated(draft: Draft) -> None:
    if set(draft.get("dilations", ())) <= {1}:
        draft.drop("dilations")


def ceil_mode(draft: Draft) -> None:
    """From opset 22, a pool leaves out a last window that would start in the padding."""
    if not draft.get("ceil_mode", 0) or draft.get("auto_pad", b"").startswith(b"SAME"):
        return
    kernel = np.array(draft.get("kernel_shape"))
    try:
        reach = (kernel - 1) * draft.get("dilations", 1) + 1
        stride = np.broadcast_to(draft.get("strides", 1), kernel.shape)
        before, after = np.reshape(draft.get("pads", [0, 0] * kernel.size), (2, kernel.size))
    except ValueError:
        raise Malformed("its lists do not fit its kernel") from None
    if (stride + after <= reach).all():
        return
    lengths = (draft.fact(0).shape or ())[2:]
    if len(lengths) == kernel.size and all(isinstance(length, int) for length in lengths):
        room = before + lengths + after - reach
        overhang = -room % stride
        left_out = room + overhang >= before + lengths
        if not left_out.any():
            return
        if np.array_equal(left_out, overhang > 0):
            draft.set("ceil_mode", 0)
            return
    raise Stuck("with ceil_mode, its last window may start in the padding, and counts there")


def last_index(draft: Draft) -> None:
    """The last of equal extremes is the first, counted from the other end."""
    if not draft.pop("select_last_index", 0):
        return
    axis, back = draft.get("axis", 0), draft.ints([-1])
    beyond = draft.ints([np.iinfo(np.int64).min + 1])
    flipped = draft.before.op("Slice", draft.node.inputs[0], back, beyond, draft.ints([axis]), back)
    draft.set_input(0, flipped)
    last = draft.before.op("Sub", draft.length(axis), draft.ints(1))
    from_end, result = draft.divert_output("from_end")
    draft.after.finish(draft.after.op("Sub", last, from_end), result)


def constant(draft: Draft) -> None:
    names = [attribute.name for attribute in draft.proto.attribute]
    if names in (["value"], ["sparse_value"]):
        return
    tensor = folding.literal(draft.node)
    if tensor is None:
        text = draft.get(names[0])
        if text is None:
            raise Stuck("no call of its function gives it a value")
        tensor = numpy_helper.from_array(np.array(text, object))
    draft.drop(names[0])
    draft.set("value", tensor)


def dropout(draft: Draft) -> None:
    """Outside training it passes its input on, and its mask is all true."""
    training = draft.value(2)
    if draft.node.input(2) and (training is None or training.any()):
        raise Stuck("it may be in training mode")
    build, data = draft.before, draft.node.inputs[0]
    results = [data]
    if any(draft.proto.output[1:]):
        true = numpy_helper.from_array(np.array([True]))
        results.append(build.op("ConstantOfShape", build.op("Shape", data), value=true))
    draft.replace_by(*results)
