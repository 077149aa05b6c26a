import io
import os
import pickle
import zipfile

import onnx
import pytest
from onnx import helper

import lnfuse_onnx
from lnfuse_onnx.base import limits
from tests.support import CHAIN, CORE, assert_same, model, ops, run, saved

WHOLE = model().SerializeToString()


def archive():
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as file:
        file.writestr("data.pkl", "")
    return buffer.getvalue()


def edited(made, **fields):
    for name, value in fields.items():
        made.ClearField(name) if value is None else setattr(made, name, value)
    return made.SerializeToString()


def newer():
    made = model()
    made.opset_import[0].version = 99
    return made.SerializeToString()


def calls(levels, fan):
    header = '<domain: "local", opset_import: ["": 13, "local": 1]>'
    bodies = (
        f"{header} F{i} (v0) => (v{fan}) {{{' '.join(f'v{k + 1} = local.F{i + 1} (v{k})' for k in range(fan))}}}"
        for i in range(levels)
    )
    last = f"{header} F{levels} (a) => (z) {{z = Neg (a)}}"
    return model(
        "y = local.F0 (x)", imports=', "local": 1', functions=" ".join([*bodies, last])
    ).SerializeToString()


BAD = {
    "empty": b"",
    "truncated or damaged": WHOLE[:-40],
    "truncated or no ONNX": edited(model(), opset_import=None),
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n",
    "HTML page": b"\n<!DOCTYPE html><html></html>",
    "zip archive or PyTorch": archive(),
    "pickle or PyTorch": pickle.dumps({}, 2),
    ".ort file": b"\x14\0\0\0ORTM\0\0\0\0",
    "safetensors": b'\x10\0\0\0\0\0\0\0{"a": {}}       ',
    "TensorFlow Lite": b"\x1c\0\0\0TFL3\0\0\0\0",
    "not an ONNX model": b"hello, world",
    "needs the ending": b'        {"graph": {}}',
    "cycle": model("p = Neg (y)\n y = Add (x, p)").SerializeToString(),
    "undefined input 'nothing'": model("y = Add (x, nothing)").SerializeToString(),
    "defined twice": model("y = Neg (x)\n y = Abs (x)").SerializeToString(),
    "opset is 99": newer(),
    "IR version is 99": edited(model(), ir_version=99),
    "opsets from 7": model(opset=6).SerializeToString(),
    f"limit of {limits.MAX_NESTING}": calls(40, 1),
    f"limit of {limits.MAX_NODES:,}": calls(20, 4),
}


@pytest.mark.parametrize("said", BAD)
def test_bad_input_is_named(said, source, out):
    source.write_bytes(BAD[said])
    result = run(source, out)
    assert (result.exit_code, result.stdout, out.exists()) == (2, "", False)
    [line] = result.stderr.splitlines()
    assert line.startswith(f"lnfuse: {source}: ") and said in line


def test_a_missing_file(tmp_path, out):
    result = run(tmp_path / "none.onnx", out)
    assert result.exit_code == 2 and "none.onnx: no such file" in result.stderr


@pytest.mark.parametrize(
    "name", ["MODEL.ONNX", "mön modèle 1.onnx", "no-ending", "binary.json", "model.ort"]
)
def test_any_name(name, tmp_path):
    out = tmp_path / "é ü" / "Out.Onnx"
    assert run(saved(model(), tmp_path / name), out, "--verify", "model").exit_code == 0
    assert ops(onnx.load(out)) == ["LayerNormalization"]


@pytest.mark.filterwarnings("ignore:.*experimental")
@pytest.mark.parametrize(
    "encode",
    [
        str.encode,
        lambda t: t.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda t: t.encode("utf-16"),
    ],
)
@pytest.mark.parametrize("ending", [".json", ".textproto", ".onnxtxt"])
def test_text_formats(ending, encode, tmp_path):
    source, out = tmp_path / f"in{ending}", tmp_path / f"out{ending}"
    onnx.save(model(), source)
    source.write_bytes(encode(source.read_text()))
    for path in (out, tmp_path / "out.onnx"):
        assert run(source, path).exit_code == 0
        assert ops(onnx.load(path)) == ["LayerNormalization"]
        assert_same(model(), onnx.load(path))
    source.write_text("{ not a model")
    assert "text format" in run(source).stderr


def test_a_text_format_that_would_lose_something_is_refused(tmp_path):
    made = model()
    made.graph.input[0].doc_string = "the text syntax has no place for this"
    result = run(saved(made, tmp_path / "in.onnx"), tmp_path / "out.onnxtxt")
    assert result.exit_code == 2 and "cannot hold" in result.stderr


def test_the_domain_spelt_out():
    made = model(CHAIN + "z = Softmax (y)", outputs="float[2,5,8] z", opset=11)
    for part in (made.opset_import[0], *made.graph.node):
        part.domain = "ai.onnx"
    after = lnfuse_onnx.fuse(made, verify="model").model
    assert [(entry.domain, entry.version) for entry in after.opset_import] == [("ai.onnx", 17)]
    assert_same(made, after)


def test_a_long_reversed_graph_is_sorted():
    made = model(CHAIN.replace("y =", "y0 ="), outputs="float[2,5,8] y3000")
    made.graph.node.extend(helper.make_node("Neg", [f"y{i}"], [f"y{i + 1}"]) for i in range(3000))
    made.graph.node.reverse()
    onnx.checker.check_model(lnfuse_onnx.fuse(made, verify="sites").model)


def test_huge_declared_shapes_are_not_allocated(tmp_path, out):
    rows = model(CHAIN, "float[1000000,1000000,8] x", "float[1000000,1000000,8] y")
    checks = lnfuse_onnx.fuse(rows).report["verification"]
    assert (checks["sites"]["status"], checks["model"]["status"]) == ("passed", "skipped")
    made = model(
        "k = ConstantOfShape (size)\n x = Add (u, k)\n" + CHAIN,
        "float[8] u",
        "float[] y",
        size=[10**11, 8],
    )
    assert lnfuse_onnx.fuse(made).report["verification"]["model"]["status"] == "skipped"
    wide = model(CORE, "float[2,100000000000] x", "float[2,100000000000] n")
    result = run(saved(wide, tmp_path / "in.onnx"), out)
    assert (result.exit_code, out.exists()) == (2, False) and "cannot be verified" in result.stderr


@pytest.mark.parametrize("field", ["ir_version", "graph"])
def test_a_model_that_lacks_a_part(field, source):
    source.write_bytes(edited(model(), **{field: None}))
    assert "truncated or no ONNX" in run(source).stderr


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe(tmp_path):
    os.mkfifo(tmp_path / "pipe.onnx")
    assert "not a regular file" in run(tmp_path / "pipe.onnx").stderr


@pytest.mark.parametrize(
    ("text", "said"),
    [("{ not a model", "text format of its ending: [ParseError"), ("(" * 300, "nested too deeply")],
    ids=["syntax", "nesting"],
)
def test_bad_text_is_named(text, said, tmp_path):
    (tmp_path / "in.onnxtxt").write_text(text)
    assert said in run(tmp_path / "in.onnxtxt").stderr
