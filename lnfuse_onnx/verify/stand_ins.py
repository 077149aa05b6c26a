"""Bodies for the operators that onnxruntime lacks. Only the copies that are run get them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import onnx

_BODIES = {
    # onnxruntime has a LayerNormalization of its own in the opsets before 17. Inside a function it
    # crashes unless `stash_type` is given.
    ("mmdeploy", "LayerNorm"): """<affine, epsilon> (input, weight, bias) => (output) {
        output = LayerNormalization
            <axis = -1, epsilon: float = @epsilon, stash_type = 1> (input, weight, bias)
    }""",
    # Keras exports this, though no opset has it. exp(0) is a 1 of whatever type x has.
    ("", "Erfc"): """(x) => (y) {
        erf = Erf (x)
        zero = Sub (erf, erf)
        one = Exp (zero)
        y = Sub (one, erf)
    }""",
}


def stand_ins(
    nodes: Iterable[onnx.NodeProto], own: Iterable[onnx.FunctionProto], opset: int
) -> Iterator[onnx.FunctionProto]:
    """Those that the nodes call, and that are not among a model's `own` functions."""
    called = {(node.domain, node.op_type) for node in nodes} & set(_BODIES)
    for domain, name in sorted(called - {(function.domain, function.name) for function in own}):
        header = f'<domain: "{domain}", opset_import: ["": {opset}]>'
        yield onnx.parser.parse_function(f"{header} {name} {_BODIES[domain, name]}")
