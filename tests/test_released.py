"""What release 0.1.0 promised. A test here may be added to, and never changed to get a pass.

The files in `released/` were written by that release and are never regenerated:

    lnfuse source.onnx stored.onnx --enable sigmoid-mul --report report.json
"""

import inspect
import json
import shutil

import jsonschema
import numpy as np
import onnx
import onnx_graphsurgeon
import pytest
from onnx import TensorProto, helper, numpy_helper

import lnfuse_onnx
from lnfuse_onnx import (
    LnfuseError,
    Match,
    Result,
    Rule,
    StrictError,
    VerificationError,
    const,
    either,
    explain,
    find,
    fuse,
    fuse_file,
    only,
    op,
    optional,
)
from lnfuse_onnx.cli import main
from tests.support import (
    CHAIN,
    OLD_RUNTIME,
    RMS,
    ROOT,
    assert_same,
    attributes,
    feeds,
    model,
    ops,
    run,
    saved,
)

TOLERANCE = 1e-2 if OLD_RUNTIME else 1e-3  # a one-pass kernel is 2e-3 off at a large mean
RELEASED = ROOT / "tests" / "released"
BFLOAT16 = helper.tensor_dtype_to_np_dtype(TensorProto.BFLOAT16)

# Exported names

SIGNATURES = {
    "LnfuseError": lambda message, report=None: ...,
    "StrictError": lambda message, report=None: ...,
    "VerificationError": lambda message, report=None: ...,
    "Result": lambda report, model: ...,
    "Rule": lambda name, pattern, replace, check=None, opset=None: ...,
    "const": lambda value=None, *, name=None: ...,
    "either": lambda *choices: ...,
    "explain": lambda model, pattern: ...,
    "find": lambda model, pattern: ...,
    "fuse": lambda model, **options: ...,
    "fuse_file": lambda source, destination=None, **options: ...,
    "only": lambda pattern: ...,
    "op": lambda kind, *operands, domain="", name=None, where=None: ...,
    "optional": lambda kind, inner, *others: ...,
}


def parameters(function):
    return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]


def test_every_name_is_still_exported():
    assert {*SIGNATURES, "Match"} <= set(lnfuse_onnx.__all__)
    assert isinstance(lnfuse_onnx.__version__, str)


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_signature_only_gains_optional_parameters(name):
    then, now = parameters(SIGNATURES[name]), parameters(getattr(lnfuse_onnx, name))
    assert now[: len(then)] == then
    assert all(default is not inspect.Parameter.empty for _, _, default in now[len(then) :])


def test_the_errors_keep_their_base_and_status():
    for kind, status in ((StrictError, 1), (LnfuseError, 2), (VerificationError, 3)):
        error = kind("why")
        assert isinstance(error, LnfuseError)
        assert (str(error), error.exit_status, error.report) == ("why", status, None)


# Keywords of fuse and fuse_file


@pytest.mark.parametrize("through_a_file", [False, True])
def test_every_keyword_is_taken(tmp_path, through_a_file):
    options = {
        "strict": True,
        "opset": 18,
        "target": "onnxruntime",
        "enable": ["group-norm", "sigmoid-mul", "skip-norm"],
        "disable": ["instance-norm", "rms-norm"],
        "exclude": ["/head/*"],
        "verify": "model",
        "provider": ["cpu"],
        "inputs": feeds(model()),
        "shape": {"x": (2, 5, 8)},
        "seed": 3,
        "tolerance": TOLERANCE,
        "report": [tmp_path / "report.json"],
        "bench": True,
        "rules": [],
    }
    if through_a_file:
        result = fuse_file(saved(model(), tmp_path / "in.onnx"), tmp_path / "out.onnx", **options)
    else:
        result = fuse(model(), **options)
    assert isinstance(result, Result)
    assert ops(result.model) == ["LayerNormalization"]
    report = result.report
    assert (report["target"], report["opset"]["after"]) == ("onnxruntime", 18)
    assert report["verification"]["model"]["status"] == "passed"
    timing = {"provider", "optimiser", "runs", "before", "after", "speedup", "quartiles"}
    assert timing <= set(report["bench"][0])
    assert json.loads((tmp_path / "report.json").read_text()) == report


def test_a_repeatable_keyword_takes_a_lone_value_and_inputs_takes_a_path(tmp_path):
    np.savez(tmp_path / "inputs.npz", **feeds(model()))
    result = fuse(model(), disable="rms-norm", provider="cpu", inputs=tmp_path / "inputs.npz")
    assert result.report["verification"]["model"]["status"] == "passed"


def test_a_graphsurgeon_graph_gives_a_graph():
    graph = onnx_graphsurgeon.import_onnx(model())
    assert [node.op for node in fuse(graph).model.nodes] == ["LayerNormalization"]
    assert len(graph.nodes) == 9


# Patterns

SWISH = "gate = Sigmoid (x)\n h = Mul (gate, x)\n y = Pow (h, two)"


@pytest.mark.parametrize(
    "pattern, outputs",
    [
        (op("Mul", "x", op("Sigmoid", "x")), ["h"]),
        (op("Mul", "x", "x"), []),
        (op("Pow", "_", "_"), ["y"]),
        (op(["Sigmoid", "Pow"]), ["gate", "y"]),
        (op(lambda node: node.op == "Sigmoid"), ["gate"]),
        (op(["Sigmoid", "Pow"], where=lambda node: len(node.inputs) == 2), ["y"]),
        (op("Sigmoid", domain="elsewhere"), []),
        (op("Pow", "_", const()), ["y"]),
        (op("Pow", "_", const(2)), ["y"]),
        (op("Pow", "_", const(3)), []),
        (op("Pow", const(2), "_"), []),
        (op("Pow", only("h"), "_"), ["y"]),
        (op("Sigmoid", only("x")), []),
        (either(op("Tanh"), op("Sigmoid")), ["gate"]),
        (op("Pow", optional("Neg", op("Mul")), "_"), ["y"]),
        (op("Pow", optional("Mul", op("Sigmoid"), "x"), "_"), ["y"]),
    ],
)
def test_a_pattern_fits_where_it_did(pattern, outputs):
    assert [match.nodes[0].outputs[0] for match in find(model(SWISH), pattern)] == outputs


def test_the_members_of_a_match_and_of_a_node():
    body = "h = custom.Leaky <alpha = 0.5> (x)\n y = Pow (h, two)"
    before = model(body, "float[N,8] x", "float[N,8] y", imports=', "custom": 1')
    leaky = op("Leaky", "input", domain="custom", name="leaky")
    [match] = find(before, op("Pow", leaky, const(2, name="power")))
    assert isinstance(match, Match)
    assert (match["input"], match["power"], match["leaky"]) == ("x", "two", "h")
    assert "input" in match and "other" not in match
    assert (match.value("power"), match.value("input")) == (2, None)
    assert (match.shape("input"), match.shape("leaky")) == ((None, 8), None)
    assert [node.op for node in match.nodes] == ["Pow", "custom::Leaky"]
    node = match.node("leaky")
    assert (list(node.inputs), list(node.outputs)) == (["x"], ["h"])
    assert node.proto == before.graph.node[0]
    assert (node.attribute("alpha"), node.attribute("beta")) == (0.5, None)
    assert node.attribute("beta", default=2) == 2


def test_explain_gives_the_furthest_attempt():
    assert explain(model(SWISH), op("Sigmoid")) is None
    attempt = explain(model(SWISH), op("Pow", op("Add"), "_"))
    assert ([node.op for node in attempt.matched], attempt.node.op) == (["Pow"], "Mul")
    assert "not from a Add" in attempt.reason
    assert str(attempt) == f"matched Pow 'y'; then {attempt.reason}"


# Users' rules

TWICE = "h = Neg (x)\n k = Neg (h)\n y = Relu (k)"


def cancel(replace=lambda build, match: match["x"], name="cancel", **options):
    return Rule(name, op("Neg", only(op("Neg", "x"))), replace, **options)


def replaced(before, replace, **options):
    """The model that a rule on two Negs gives, which must be valid, verified and equal."""
    result = fuse(before, rules=[cancel(replace, **options)])
    assert [site["status"] for site in result.report["sites"]] == ["fused"]
    assert result.report["verification"]["sites"]["status"] == "passed"
    onnx.checker.check_model(result.model, full_check=True)
    assert_same(before, result.model)
    return result.model


def test_a_rule_keeps_its_fields():
    pattern = op("Neg")
    rule = Rule("name", pattern, print, bool, 13)
    fields = (rule.name, rule.pattern, rule.replace, rule.check, rule.opset)
    assert fields == ("name", pattern, print, bool, 13)


def test_a_replace_may_give_an_input_unchanged():
    assert ops(replaced(model(TWICE), lambda build, match: match["x"])) == ["Identity", "Relu"]


def test_a_check_rejects_a_match():
    result = fuse(model(TWICE), rules=[cancel(check=lambda match: match.shape("x") == (1,))])
    assert [site["code"] for site in result.report["sites"]] == ["rule-not-matched"]
    assert result.model == model(TWICE)


def test_the_opset_of_a_rule_raises_the_model():
    after = replaced(model(TWICE), lambda build, match: build.op("Identity", match["x"]), opset=19)
    assert after.opset_import[0].version == 19


def test_a_rule_may_have_the_name_of_a_disabled_built_in_one():
    before = model(CHAIN + "h = Neg (y)\n z = Neg (h)", outputs="float[2,5,8] z")
    result = fuse(before, rules=[cancel(name="layer-norm")], disable=["layer-norm"])
    sites = [(site["rule"], site["status"], site.get("code")) for site in result.report["sites"]]
    assert sites == [("layer-norm", "fused", None), ("layer-norm", "skipped", "rule-disabled")]


def test_a_wrong_rule_is_a_verification_error():
    with pytest.raises(VerificationError) as raised:
        fuse(model(TWICE), rules=[cancel(lambda build, match: build.op("Abs", match["x"]))])
    assert raised.value.report["verification"]["sites"]["status"] == "failed"


def times_one(build, match):
    return build.op("Mul", match["x"], build.constant(1, np.float32))


def test_a_rule_applies_inside_a_subgraph():
    body = """y = If (c) <
        then_branch = yes () => (float[2,5,8] a) { h = Neg (x)  a = Neg (h) },
        else_branch = no () => (float[2,5,8] z) { z = Relu (x) }>"""
    after = replaced(model(body, "float[2,5,8] x, bool c"), times_one)
    assert ops(after) == ["If", "Mul", "Relu"]


def test_a_rule_applies_inside_a_function():
    function = f'<domain: "mine", opset_import: ["": 13]> Twice (x) => (y) {{ {TWICE} }}'
    before = model("y = mine.Twice (x)", imports=', "mine": 1', functions=function)
    assert ops(replaced(before, times_one)) == ["Twice", "Mul", "Relu"]


def test_a_rule_may_bring_a_function():
    text = '<domain: "mine", opset_import: ["": 13]> Same (a) => (z) { z = Identity (a) }'

    def replace(build, match):
        build.function(onnx.parser.parse_function(text))
        return build.op("Same", match["x"], domain="mine")

    after = replaced(model(TWICE), replace)
    assert list(after.functions) == [onnx.parser.parse_function(text)]


def test_a_new_subgraph_may_read_a_matched_tensor():
    def replace(build, match):
        text = "{0} () => (float[2,5,8] {0}_out) {{ {0}_out = Identity ({1}) }}"
        yes, no = (onnx.parser.parse_graph(text.format(name, match["x"])) for name in ("yes", "no"))
        return build.op("If", build.constant(True), then_branch=yes, else_branch=no)

    after = fuse(model(TWICE), rules=[cancel(replace)], verify="none").model
    assert ops(after) == ["If", "Identity", "Identity", "Relu"]
    assert_same(model(TWICE), after)


def test_a_new_node_may_leave_out_an_optional_input():
    def replace(build, match):
        return build.op("Clip", match["x"], "", build.constant(1e30, np.float32))

    assert replaced(model(TWICE), replace).graph.node[0].input[1] == ""


def unverified(replace):
    """The graph that a rule gives, where its new node is one that no runtime knows."""
    return fuse(model(TWICE), rules=[cancel(replace)], verify="none").model.graph


TENSOR = numpy_helper.from_array(np.arange(3, dtype=np.int32), "table")
GRAPH = onnx.parser.parse_graph("inner (float[1] p) => (float[1] q) { q = Abs (p) }")
ATTRIBUTES = {
    "int": 3,
    "bool": True,
    "float": 0.5,
    "numpy int": np.int64(3),
    "numpy float": np.float32(0.5),
    "string": "größe",
    "bytes": b"raw",
    "ints": [1, 2],
    "tuple": (1, 2),
    "floats": [1, 2.5],
    "numpy ints": [np.int32(1), np.int32(2)],
    "array": np.array([1, 2]),
    "strings": ["one", "two"],
    "tensor": TENSOR,
    "tensors": [TENSOR, TENSOR],
    "sparse tensor": helper.make_sparse_tensor(TENSOR, numpy_helper.from_array(np.arange(3)), [5]),
    "graph": GRAPH,
    "graphs": [GRAPH, GRAPH],
    "type": helper.make_tensor_type_proto(TensorProto.FLOAT, [1]),
    "none": None,
}


@pytest.mark.parametrize("kind", ATTRIBUTES)
def test_an_attribute_is_what_onnx_helper_makes_of_it(kind):
    value = ATTRIBUTES[kind]
    graph = unverified(lambda build, match: build.op("Own", match["x"], domain="mine", a=value))
    node = graph.node[0]
    assert (node.op_type, node.domain, node.input) == ("Own", "mine", ["x"])
    assert node.attribute == helper.make_node("Own", [], [], a=value).attribute


@pytest.mark.parametrize(
    "value, dtype, element_type",
    [
        ([[1, 2], [3, 4]], np.int32, TensorProto.INT32),
        ([1, 2], None, TensorProto.INT64),
        ([0.5, 2], None, TensorProto.DOUBLE),
        ([], np.int64, TensorProto.INT64),
        (3, None, TensorProto.INT64),
        (0.5, "float16", TensorProto.FLOAT16),
        (np.float32(0.1), None, TensorProto.FLOAT),
        (True, None, TensorProto.BOOL),
        ([1.5, -3], BFLOAT16, TensorProto.BFLOAT16),
        (np.array([1.5], BFLOAT16), None, TensorProto.BFLOAT16),
        (np.arange(6, dtype=np.float32).reshape(2, 3).T, None, TensorProto.FLOAT),
    ],
)
def test_a_constant_keeps_its_type_shape_and_values(value, dtype, element_type):
    names = []

    def replace(build, match):
        names.append(build.constant(value, dtype=dtype))
        return build.op("Own", match["x"], names[-1], domain="mine")

    graph = unverified(replace)
    [tensor] = graph.initializer
    assert isinstance(names[-1], str) and graph.node[0].input == ["x", tensor.name]
    assert (tensor.data_type, tuple(tensor.dims)) == (element_type, np.shape(value))
    assert numpy_helper.to_array(tensor).tolist() == np.asarray(value).tolist()


# The command

SWITCHES = {"--check", "--strict", "--bench", "--version"}
SINGLE = {"--opset", "--target", "--verify", "--inputs", "--seed", "--tolerance"}
REPEATABLE = {"--enable", "--disable", "--exclude", "--provider", "--shape", "--report"}
RULES = ["layer-norm", "instance-norm", "rms-norm", "group-norm", "sigmoid-mul", "skip-norm"]
CHOICES = {
    "--target": ["onnx", "onnxruntime", "tensorrt", "ncnn"],
    "--verify": ["auto", "sites", "model", "none"],
    "--provider": ["cpu", "cuda"],
    "--enable": RULES,
    "--disable": RULES,
}


def test_every_flag_keeps_its_kind():
    flags = {flag: parameter for parameter in main.params for flag in parameter.opts}
    assert all(flags[flag].is_flag for flag in SWITCHES)
    assert not any(flags[flag].is_flag for flag in SINGLE)
    assert all(flags[flag].multiple for flag in REPEATABLE)
    assert run("-h").output == run("--help").output
    assert run("--version").output == f"lnfuse {lnfuse_onnx.__version__}\n"


@pytest.mark.parametrize("flag", CHOICES)
def test_every_choice_is_taken(flag, source):
    assert run(source, flag, "unheard-of").exit_code == 2
    for choice in CHOICES[flag]:
        done = run("--check", source, flag, choice)
        if choice == "cuda" and done.exit_code == 2:  # known, and not on this machine
            assert "CUDA" in done.stderr
        else:
            assert done.exit_code in (0, 1), done.stderr


def test_the_flags_that_take_a_value(source, out, tmp_path):
    np.savez(tmp_path / "inputs.npz", **feeds(model()))
    reports = [tmp_path / f"report.{ending}" for ending in ("json", "md", "html")]
    flags = (
        f"--opset 18 --exclude /head/* --shape x=2x5x8 --seed 1 --tolerance {TOLERANCE} --report -"
    )
    flags = [*flags.split(), "--inputs", tmp_path / "inputs.npz"]
    done = run(source, out, *flags, *(f"--report={path}" for path in reports))
    assert done.exit_code == 0
    assert json.loads(done.stdout) == json.loads(reports[0].read_text())
    assert all("LayerNormalization" in path.read_text(encoding="utf-8") for path in reports)
    assert onnx.load(out).opset_import[0].version == 18


def test_the_exit_statuses(source, out, tmp_path):
    rms = saved(model(RMS), tmp_path / "rms.onnx")
    body = CHAIN + "z = mine.Unknown (y)"
    unrunnable = model(body, outputs="float[2,5,8] z", imports=', "mine": 1')
    unrunnable = saved(unrunnable, tmp_path / "unrunnable.onnx")
    assert run("--check", source).exit_code == 1
    assert run(rms, out, "--strict").exit_code == 1
    assert run(tmp_path / "missing.onnx", out).exit_code == 2
    assert run(source, out, "--unheard-of").exit_code == 2
    assert run(unrunnable, out, "--verify", "model").exit_code == 3
    assert not out.exists()
    assert run(source, out).exit_code == 0
    assert run("--check", out).exit_code == 0


# Reason codes


def spelt(old, new, inputs="float[2,8,8] x", **options):
    assert old in CHAIN
    return model(CHAIN.replace(old, new), inputs, "float[2,8,8] y", **options)


MEAN, VARIANCE = "m = ReduceMean <axes = [-1]> (x)", "v = ReduceMean <axes = [-1]> (q)"
QUANTISED = "w = Sqrt (e)\n i = QuantizeLinear (w, two)\n s = DequantizeLinear (i, two)"
REFUSED = {
    "not-a-square": (model(two=3.0), {}),
    "not-a-root": (spelt("Sqrt (e)", "Pow (e, third)", third=1 / 3), {}),
    "division-reversed": (spelt("Div (d, s)", "Div (s, d)"), {}),
    "axes-differ": (spelt(MEAN, "m = ReduceMean <axes = [1]> (x)"), {}),
    "axes-misaligned": (model(CHAIN.replace("[-1]", "[-1], keepdims = 0"), "float[8,8] x", "float[8,8] y"), {}),
    "axes-not-constant": (model(CHAIN.replace("<axes = [-1]> (x", "(x, a").replace("<axes = [-1]> (q", "(q, a"), "float[2,5,8] x, int64[1] a", opset=18), {}),
    "centring-differs": (spelt("Div (d, s)", "Div (x, s)"), {}),
    "mean-of-another-tensor": (spelt(MEAN, "m = ReduceMean <axes = [-1]> (u)", "float[2,8,8] x, float[2,8,8] u"), {"opset": 17}),
    "weighted-statistics": (spelt(VARIANCE, "w = Mul (q, g)\n v = ReduceMean <axes = [-1]> (w)"), {}),
    "wrong-count": (spelt(MEAN, "w = ReduceSum (x, last)\n m = Div (w, count)", last=[-1], count=7.0), {}),
    "count-not-proven": (model(CHAIN.replace(MEAN, "w = ReduceSum (x, last)\n m = Div (w, count)"), "float[2,5,N] x", "float[2,5,N] y", last=[-1], count=8.0, g=2.0, b=1.0), {}),
    "epsilon-outside-root": (spelt("e = Add (v, eps)\n    s = Sqrt (e)", "e = Sqrt (v)\n s = Add (e, eps)"), {}),
    "epsilon-not-scalar": (model(eps=np.linspace(1e-5, 1e-3, 8)), {}),
    "epsilon-not-constant": (model(inputs="float[2,5,8] x, float eps"), {}),
    "epsilon-out-of-range": (model(eps=-1e-5), {}),
    "exponent-not-constant": (model(inputs="float[2,5,8] x, float two"), {}),
    "quantised-inside": (spelt("s = Sqrt (e)", QUANTISED), {}),
    "altered-inside": (spelt("s = Sqrt (e)", "w = Floor (e)\n s = Sqrt (w)"), {}),
    "shape-unknown": (model(CHAIN.replace("[-1]", "[1]"), "float[] x", "float[] y"), {}),
    "type-unsupported": (model(inputs="int32[2,5,8] x", outputs="int32[2,5,8] y", dtype=np.int32), {}),
    "unknown-form": (spelt("Add (v, eps)", "Add (v, m)"), {}),
    "opset-too-low": (model(RMS), {}),
    "target-unsupported": (model(RMS), {"target": "ncnn"}),
    "rule-disabled": (model(), {"disable": ["layer-norm"]}),
    "excluded": (model(), {"exclude": ["*"]}),
    "rule-not-matched": (model(SWISH), {"rules": [cancel()]}),
}  # fmt: skip


@pytest.mark.parametrize("code", REFUSED)
def test_a_refusal_keeps_its_code(code):
    before, options = REFUSED[code]
    [site] = fuse(before, verify="none", **options).report["sites"]
    assert site["code"] == code


# Stored models and reports


def stored_report():
    return json.loads((RELEASED / "report.json").read_text())


def keys(value, path=""):
    """The path of every key in a JSON value, with the type of what it holds."""
    found = {(path, type(value))}
    if isinstance(value, dict):
        for key, item in value.items():
            found |= keys(item, f"{path}.{key}")
    if isinstance(value, list):
        for item in value:
            found |= keys(item, f"{path}[]")
    return found


def test_the_stored_report_fits_the_schema():
    schema = json.loads((ROOT / "docs" / "report.schema.json").read_text())
    jsonschema.validate(stored_report(), schema)


def test_a_new_report_has_every_key_of_the_stored_one(out):
    report = fuse_file(RELEASED / "source.onnx", out, enable=["sigmoid-mul"]).report
    assert keys(stored_report()) - keys(report) == set()
    assert report["schema_version"] == 1
    for then, now in zip(stored_report()["sites"], report["sites"], strict=True):
        for key in ("status", "location", "calls", "rule", "op", "nodes", "code", "node"):
            assert now.get(key) == then.get(key)


def test_the_keys_of_a_report_on_a_folder_and_on_a_broken_model(tmp_path):
    shutil.copy(RELEASED / "stored.onnx", tmp_path / "good.onnx")
    (tmp_path / "bad.onnx").write_bytes(b"no model")
    with pytest.raises(LnfuseError) as raised:
        fuse_file(tmp_path)
    assert {"schema_version", "versions", "models"} <= set(raised.value.report)
    bad, good = raised.value.report["models"]
    assert {"input", "error"} <= set(bad)
    assert set(stored_report()) <= set(good)


def test_the_keys_of_a_float16_site():
    half = model(inputs="float16[2,5,8] x", outputs="float16[2,5,8] y", dtype=np.float16)
    [site] = fuse(half, verify="sites").report["sites"]
    overflow = site["verification"]["float16"]
    assert {"decomposed_overflows", "node", "fused_overflows"} <= set(overflow)


def test_the_stored_model_loads_and_runs():
    stored = onnx.load(RELEASED / "stored.onnx")
    onnx.checker.check_model(stored, full_check=True)
    assert [(f.domain, f.name) for f in stored.functions] == [("ai.lnfuse", "LayerNormSigmoidMul")]
    assert_same(onnx.load(RELEASED / "source.onnx"), stored)


@pytest.mark.parametrize("flags", [[], ["--enable", "sigmoid-mul"]])
def test_the_stored_model_passes_through_unchanged(out, flags):
    assert run(RELEASED / "stored.onnx", out, *flags).exit_code == 0
    assert out.read_bytes() == (RELEASED / "stored.onnx").read_bytes()


def test_the_stored_model_is_raised_to_a_later_opset():
    stored = onnx.load(RELEASED / "stored.onnx")
    raised = fuse(stored, opset=23).model
    onnx.checker.check_model(raised, full_check=True)
    assert {entry.domain: entry.version for entry in raised.opset_import} == {
        "": 23,
        "ai.lnfuse": 1,
    }
    assert ops(raised)[:2] == ["LayerNormSigmoidMul", "RMSNormalization"]
    assert_same(stored, raised)


def test_a_new_call_has_the_stored_function_and_its_interface():
    stored = onnx.load(RELEASED / "stored.onnx")
    new = fuse(onnx.load(RELEASED / "source.onnx"), enable=["sigmoid-mul"]).model
    assert new.functions == stored.functions
    then, now = stored.graph.node[0], new.graph.node[0]
    assert (now.op_type, now.input, attributes(now)) == (then.op_type, then.input, attributes(then))
