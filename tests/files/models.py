"""Models with weights large enough to stay on disk, and with everything that can be lost."""

import numpy as np
import onnx
from onnx import TensorProto as T
from onnx import helper, numpy_helper

from tests.support import CHAIN, model, weights

WIDTH = 256


def heavy(seed=0):
    shape = f"float[2,{WIDTH}]"
    tensors = {
        "w": weights(WIDTH, WIDTH, seed=seed) - 1,
        "g": weights(WIDTH),
        "b": weights(WIDTH, seed=1),
    }
    return model("x = MatMul (u, w)\n" + CHAIN, f"{shape} u", f"{shape} y", **tensors)


def external(path, made=None, location=None, **options):
    """Save with every tensor in data files, even epsilon."""
    path.parent.mkdir(parents=True, exist_ok=True)
    location = location or f"{path.name}.data"
    (path.parent / location).parent.mkdir(exist_ok=True)
    onnx.save(
        made or heavy(),
        path,
        save_as_external_data=True,
        location=location,
        size_threshold=0,
        **options,
    )
    return path


def laden():
    function = """<domain: "local", opset_import: ["": 21], overload: "{}"> Turn (a) => (z) {{ z = {} (a) }}"""
    made = model(
        CHAIN + "p = local.Turn:one (y)\n z = local.Turn:other (p)\n size = SequenceLength (rows)",
        "float[2,5,8] x, seq(float[2]) rows, map(int64, float[1]) table, optional(float[1]) maybe, float[1] preset",
        "float[2,5,8] z, int64 size",
        opset=13,
        imports=', "local": 1',
        functions=(function.format("one", "Neg") + function.format("other", "Abs")).replace(
            ": 21", ": 13"
        ),
        preset=[1.0],
        unused=weights(40, 40),
    )
    made.ir_version, made.model_version = 10, 7
    made.producer_name, made.producer_version, made.domain = "maker", "1.2", "org.example"
    graph = made.graph
    graph.initializer.extend(
        [
            helper.make_tensor("words", T.STRING, [2], [b"one", b"\xff" * 2000]),
            helper.make_tensor("nibbles", T.INT4, [4096], bytes(range(256)) * 8, raw=True),
            helper.make_tensor(
                "eighths", T.FLOAT8E4M3FNUZ, [2048], bytes(range(256)) * 8, raw=True
            ),
            helper.make_tensor("listed", T.FLOAT, [600], range(600)),
            helper.make_tensor("doubles", T.DOUBLE, [600], range(600)),
        ]
    )
    values = numpy_helper.from_array(np.float32(weights(500)), "sparse")
    graph.sparse_initializer.append(
        helper.make_sparse_tensor(values, numpy_helper.from_array(np.arange(500)), [900])
    )
    graph.value_info.append(helper.make_tensor_value_info("p", T.FLOAT, [2, 5, 8]))
    graph.quantization_annotation.add(tensor_name="p").quant_parameter_tensor_names.add(
        key="SCALE_TENSOR", value="two"
    )
    graph.input[0].type.denotation = "TENSOR"
    kept = (*graph.node[9:], *graph.initializer, *graph.input, *graph.output, *graph.value_info)
    for part in (made, graph, *made.functions, *kept):
        part.doc_string = "told in ünïcode"
        part.metadata_props.add(key="key", value="value")
        part.MergeFromString(b"\xf8\x7f\x05\xf2\x7f\x02hi")  # fields 2047 and 2046, unknown to onnx
    return made
