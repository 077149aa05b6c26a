"""What the tests share: models from text, and an oracle that uses none of lnfuse's code."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from click.testing import CliRunner
from onnx import helper, numpy_helper

import lnfuse_onnx
from lnfuse_onnx.cli import main
from lnfuse_onnx.execute.protocol import SessionSettings
from lnfuse_onnx.execute.session import Session

ROOT = Path(__file__).parent.parent
EXAMPLE = ROOT / "models" / "encoder.onnx"

OLD_RUNTIME = ort.__version__.startswith("1.23.")
"""The newest for Python 3.10. It lacks some kernels, and its LayerNormalization is one-pass."""

CORE = """
    m = ReduceMean <axes = [-1]> (x)
    d = Sub (x, m)
    q = Pow (d, two)
    v = ReduceMean <axes = [-1]> (q)
    e = Add (v, eps)
    s = Sqrt (e)
    n = Div (d, s)
"""
CHAIN = CORE + "t = Mul (n, g)\n y = Add (t, b)\n"
RMS = """
    q = Mul (x, x)
    v = ReduceMean <axes = [-1]> (q)
    e = Add (v, eps)
    s = Sqrt (e)
    n = Div (x, s)
    y = Mul (n, g)
"""


def skip_on_old_runtime(fault):
    if OLD_RUNTIME:
        pytest.skip(f"onnxruntime 1.23 {fault}")


def weights(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).uniform(0.5, 1.5, shape)


def model(
    body=CHAIN,
    inputs="float[2,5,8] x",
    outputs="float[2,5,8] y",
    *,
    opset=13,
    dtype=np.float32,
    imports="",
    functions="",
    **constants,
):
    """A model from ONNX's text syntax. `two`, `eps`, `g` and `b` exist wherever they are read."""
    ir = max(8, helper.find_min_ir_version_for([helper.make_opsetid("", opset)], True))
    header = f'<ir_version: {ir}, opset_import: ["": {opset}{imports}]>'
    made = onnx.parser.parse_model(
        f"{header} test ({inputs}) => ({outputs}) {{{body}}} {functions}"
    )
    given = {"two": 2.0, "eps": 1e-5, "g": weights(8), "b": weights(8, seed=1) - 1} | constants
    read = {name for node in all_nodes(made.graph) for name in node.input}
    taken = {value.name for value in made.graph.input} | {
        o for n in made.graph.node for o in n.output
    }
    for name, value in given.items():
        if name in constants or name in read - taken:
            array = np.asarray(value)
            array = array.astype(dtype) if array.dtype == np.float64 else array
            made.graph.initializer.append(numpy_helper.from_array(array, name))
    return made


def all_nodes(body):
    for node in body.node:
        yield node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from all_nodes(attribute.g)


def ops(made):
    """Every operator but Constant, in subgraphs and functions too."""
    nodes = (node for body in (made.graph, *made.functions) for node in all_nodes(body))
    return [node.op_type for node in nodes if node.op_type != "Constant"]


def attributes(node):
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def session(made):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    source = str(made) if isinstance(made, Path) else made.SerializeToString()
    return ort.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def feeds(made, spread=1.0, length=8, shapes=None):
    rng = np.random.default_rng(0)
    defaults = {tensor.name for tensor in made.graph.initializer}
    values = {}
    for value in made.graph.input:
        tensor = value.type.tensor_type
        shape = (shapes or {}).get(value.name, [d.dim_value or length for d in tensor.shape.dim])
        dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        if value.name not in defaults:
            floats = rng.standard_normal(shape) * spread
            values[value.name] = np.asarray(floats if dtype.kind == "f" else np.ones(shape), dtype)
    return values


def assert_same(before, after, tolerance=2e-5, inputs=None, **sizes):
    """Equal numbers on ordinary inputs, and on small ones, where epsilon shows."""
    old, new = session(before), session(after)
    for values in [inputs] if inputs else [feeds(before, s, **sizes) for s in (1.0, 3e-3)]:
        for wanted, got in zip(old.run(None, values), new.run(None, values), strict=True):
            assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
            wanted, got = wanted.astype(np.float64), got.astype(np.float64)
            scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
            np.testing.assert_allclose(got, wanted, rtol=0, atol=tolerance * scale)


def fused(before, expected, tolerance=2e-5, shapes=None, **options):
    """Fuse, and require these operators, a valid model, equal numbers and no second change."""
    result = lnfuse_onnx.fuse(before, **options)
    assert ops(result.model) == expected.split()
    assert result.report["verification"]["sites"]["status"] == "passed"
    if "SimplifiedLayerNormalization" not in expected.split() and not shapes:
        onnx.checker.check_model(result.model, full_check=True)
    assert_same(before, result.model, tolerance, shapes=shapes)
    assert lnfuse_onnx.fuse(result.model, **options).model == result.model
    return result


def refusal(before, **options):
    """The one site of a model that must stay as it is."""
    result = lnfuse_onnx.fuse(before, **options)
    assert ops(result.model) == ops(before)
    [site] = result.report["sites"]
    assert site["status"] == "skipped"
    return site


def on_cpu(made, provider):
    """The operators that a provider hands to the CPU."""
    traced = Session(made.SerializeToString(), provider, SessionSettings(traced=True), 60)
    traced.run(feeds(made), 60)
    return {node.op for node in traced.profile() if not node.on_device}


def saved(made, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(made.SerializeToString())
    return path


def run(*arguments):
    """The command, in this process."""
    return CliRunner().invoke(main, [str(item) for item in arguments], catch_exceptions=False)


def listing(folder):
    files = (path for path in folder.rglob("*") if not path.is_dir())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}
