"""Function bodies that let onnxruntime run the operators of other back ends."""

from __future__ import annotations

import onnx

from ..base.protos import opset_of

_MMDEPLOY_LAYER_NORM = """
<domain: "mmdeploy", opset_import: ["": {opset}]>
LayerNorm <affine, epsilon> (input, weight, bias) => (output) {{
    output = LayerNormalization
        <axis = -1, epsilon: float = @epsilon, stash_type = 1> (input, weight, bias)
}}"""


def stand_ins(model: onnx.ModelProto) -> list[onnx.FunctionProto]:
    """Bodies for the operators that onnxruntime lacks. Only the copies that are run get them.

    onnxruntime has a LayerNormalization of its own in the opsets before 17. Inside a function it
    crashes unless `stash_type` is given.
    """
    imported = any(entry.domain == "mmdeploy" for entry in model.opset_import)
    if not imported or any(function.domain == "mmdeploy" for function in model.functions):
        return []
    text = _MMDEPLOY_LAYER_NORM.format(opset=opset_of(model.opset_import))
    return [onnx.parser.parse_function(text)]
