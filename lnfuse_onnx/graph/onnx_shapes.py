"""The results of the operators that have no rule in `shapes`, as far as onnx can be believed.

onnx's inference and onnxruntime disagree on some lengths. Where onnx gives up halfway, its
rank is wrong too. Any other operator than those named here therefore gives its type alone.
`tests/graph/test_differential.py` runs each of these in both.
"""

from __future__ import annotations

from collections.abc import Callable

import onnx
from onnx import helper, numpy_helper

from .facts import Fact, declared
from .graph import Node
from .schemas import schema_of
from .sizes import Dim, Shape, Size, unknown

ELEMENTWISE = frozenset(
    {"Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Ceil", "Celu", "Cos", "Cosh", "Dropout"}
    | {"Elu", "Floor", "Gelu", "HardSigmoid", "HardSwish", "Hardmax", "IsInf", "IsNaN", "LeakyRelu"}
    | {"LogSoftmax", "LpNormalization", "Mish", "Round", "Selu", "Shrink", "Sign", "Sin", "Sinh"}
    | {"Softplus", "Softsign", "Tan", "ThresholdedRelu", "RandomNormalLike", "RandomUniformLike"}
)
EXACT = ELEMENTWISE | frozenset(
    {"And", "Or", "Xor", "Not", "PRelu", "CumSum", "Trilu", "LRN", "ArgMax", "ArgMin", "TopK"}
    | {"GroupNormalization", "RMSNormalization", "RotaryEmbedding"}
    | {"Gemm", "MatMul", "MatMulInteger", "QLinearMatMul", "Attention", "GRU", "LSTM", "RNN"}
    | {"QuantizeLinear", "DynamicQuantizeLinear", "Conv", "ConvInteger", "QLinearConv"}
    | {"GlobalAveragePool", "GlobalMaxPool", "GridSample", "RoiAlign", "DepthToSpace"}
    | {"SpaceToDepth", "GatherElements", "GatherND", "ScatterElements", "ScatterND", "OneHot"}
    | {"Pad", "Split", "NonZero", "Bernoulli", "EyeLike", "GlobalLpPool", "RandomNormal"}
    | {"BitShift", "BitwiseAnd", "BitwiseNot", "BitwiseOr", "BitwiseXor", "RandomUniform"}
    | {"DeformConv", "ReverseSequence", "Scatter", "Swish"}
)
"""The operators for which every length that onnx gives is right."""

RANKED = frozenset({"Col2Im", "Compress", "DFT", "NonMaxSuppression", "STFT", "Unique"})
"""The operators for which only the rank is taken from onnx."""

SAME_RANK = frozenset(
    {"AveragePool", "ConvTranspose", "GlobalAveragePool", "LpPool", "MaxPool", "Pad", "Split"}
    | {"CenterCropPad", "MaxUnpool"}
)
"""The operators whose results have the rank of their first input, whatever onnx gives."""


def _windows_agree(node: Node, source: Shape, result: Shape, axis: int) -> bool:
    """Whether a pool's windows fit a spatial axis in a way that all count alike."""
    spatial, index = len(source) - 2, axis - 2
    length, count = source[axis], result[axis]
    if not (isinstance(length, int) and isinstance(count, int)):
        return False
    dilation = node.attribute("dilations", [1] * spatial)[index]
    ceiling = node.attribute("ceil_mode", 0)
    padding = node.attribute("auto_pad", b"NOTSET")
    if padding.startswith(b"SAME"):
        return dilation == 1 and not ceiling
    pads = node.attribute("pads", [0] * 2 * spatial)
    if padding == b"VALID" and (ceiling or any(pads)):
        return False
    window = (node.attribute("kernel_shape")[index] - 1) * dilation + 1
    last_start = (count - 1) * node.attribute("strides", [1] * spatial)[index] - pads[index]
    return bool(window <= length + pads[index] + pads[index + spatial] and last_start < length)


def _pads_are_given(node: Node, source: Shape, result: Shape, axis: int) -> bool:
    automatic = node.attribute("auto_pad", b"NOTSET") != b"NOTSET"
    return not automatic and node.attribute("output_shape") is None


SPATIAL: dict[str, Callable[[Node, Shape, Shape, int], bool]] = {
    "AveragePool": _windows_agree,
    "ConvTranspose": _pads_are_given,
    "LpPool": _windows_agree,
    "MaxPool": _windows_agree,
}
"""The operators whose batch and channels onnx gets right, and when it gets another axis right."""


def by_onnx(node: Node, facts: list[Fact], opset: int) -> list[Fact]:
    """The types and ranks that onnx infers, with those lengths that can be believed."""
    if node.op in ("Conv", "ConvTranspose") and facts[1].shape:
        shape = facts[0].shape or tuple(unknown() for _ in facts[1].shape)
        facts = [Fact(facts[1].dtype, shape), *facts[1:]]
    given = {name: fact for name, fact in zip(node.inputs, facts, strict=True) if name}
    sizes = {dim for fact in facts for dim in fact.shape or () if isinstance(dim, Size)}
    names = {size: f"size {i}" for i, size in enumerate(sizes)}
    found = _ask_onnx(node, given, names, opset)
    lengths = {name: size for size, name in names.items()}
    results = [declared(found.get(name, onnx.TypeProto()), lengths) for name in node.outputs]
    return [Fact(result.dtype, _believed(node, facts, result.shape)) for result in results]


def _believed(node: Node, facts: list[Fact], result: Shape | None) -> Shape | None:
    source = facts[0].shape if facts else None
    if result is not None and node.op in EXACT:
        return result
    if result is not None and node.op in RANKED:
        return tuple(unknown() for _ in result)
    if not source or node.op not in SAME_RANK:
        return None
    dims: list[Dim] = [unknown() for _ in source]
    if node.op in SPATIAL and result is not None:
        dims[:2] = result[:2] if len(result) >= 2 else dims[:2]
        for axis in range(2, len(source)):
            if len(result) == len(source) and SPATIAL[node.op](node, source, result, axis):
                dims[axis] = result[axis]
    return tuple(dims)


def _ask_onnx(
    node: Node, given: dict[str, Fact], names: dict[Size, str], opset: int
) -> dict[str, onnx.TypeProto]:
    schema = schema_of(node.op, opset)
    if not schema or not all(fact.dtype for fact in given.values()):
        return {}
    types = {"": onnx.TypeProto()}
    data = {}
    for name, fact in given.items():
        dims = [dim if isinstance(dim, int) else names[dim] for dim in fact.shape or ()]
        types[name] = helper.make_tensor_type_proto(
            fact.dtype, None if fact.shape is None else dims
        )
        if fact.constant is not None:
            data[name] = numpy_helper.from_array(fact.constant)
    imports = [helper.make_opsetid("", opset)]
    try:
        return onnx.shape_inference.infer_node_outputs(
            schema, _resolved(node), types, data, opset_imports=imports
        )
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, RuntimeError):
        return {}  # an error that the model already has never blocks a run


def _resolved(node: Node) -> onnx.NodeProto:
    """The node with the attributes that it takes from its function, if all calls agree on them."""
    if not any(attribute.ref_attr_name for attribute in node.proto.attribute):
        return node.proto
    values = {attribute.name: node.attribute(attribute.name) for attribute in node.proto.attribute}
    return helper.make_node(node.op, node.inputs, node.outputs, **values)
