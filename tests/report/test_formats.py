import hashlib
import json
from html.parser import HTMLParser

import jsonschema
import pytest

from tests.support import CHAIN, ROOT, model, run, saved

SCHEMA = json.loads((ROOT / "docs" / "report.schema.json").read_text())
MODELS = ROOT / "models"
HOSTILE = '<script>x</script>"><img src=x> [a](http://b) **c** | `d` @e\x1b[31m\n# f\u202e'


def reports(tmp_path, *arguments):
    paths = {ending: tmp_path / f"report.{ending}" for ending in ("json", "md", "html")}
    result = run(*arguments, *(word for path in paths.values() for word in ("--report", path)))
    return result, {ending: path.read_text(encoding="utf-8") for ending, path in paths.items()}


def tags(page):
    found, parser = [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: found.append((tag, dict(attributes)))
    parser.feed(page)
    return found


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        ([MODELS / "mixed.onnx", "--bench"], 0),
        ([MODELS / "encoder_float16.onnx"], 0),
        ([MODELS / "mixed.onnx", "--strict"], 1),
        (["--check", MODELS, "none.onnx"], 2),
        ([MODELS / "encoder.onnx", "--tolerance", "0"], 3),
    ],
)
def test_every_kind_of_run_has_reports_that_fit_the_schema(arguments, status, tmp_path):
    result, texts = reports(tmp_path, *arguments)
    assert result.exit_code == status
    jsonschema.validate(json.loads(texts["json"]), SCHEMA)
    outcome = ["passed", "objected", "failed", "failed"][status]
    assert texts["md"].startswith(f"# lnfuse {outcome}") and f">{outcome}<" in texts["html"]


def test_the_record(source, out):
    report = json.loads(run(source, out, "--report", "-").stdout)
    assert (report["schema_version"], report["opset"]) == (1, {"before": 13, "after": 17})
    for key, path in (("input", source), ("output", out)):
        assert report[key] == {
            "path": str(path),
            "sha256": hashlib.sha256(path.read_bytes()).hexdigest(),
        }
    assert {"lnfuse", "onnx", "onnxruntime"} <= report["versions"].keys()


def test_the_page_draws_each_spelling_once_and_marks_the_culprit(tmp_path):
    found = tags(reports(tmp_path, MODELS / "encoder.onnx")[1]["html"])
    assert [tag for tag, _ in found if tag in ("svg", "circle")] == [
        "svg",
        *["circle"] * 4,
        "svg",
        "svg",
    ]
    found = tags(reports(tmp_path, MODELS / "mixed.onnx")[1]["html"])
    assert sum(attributes.get("class") == "node stop" for _, attributes in found) == 1
    assert not any({"src", "href"} & attributes.keys() for _, attributes in found)


@pytest.mark.parametrize("body", [CHAIN, CHAIN.replace("Add (v, eps)", "Max (v, eps)")])
def test_names_stay_text(body, tmp_path):
    made = model(body)
    for index, node in enumerate(made.graph.node):
        node.name = f"{HOSTILE.replace('/', '')}{index}"
    result, texts = reports(tmp_path, saved(made, tmp_path / "in.onnx"))
    assert json.loads(texts["json"])["sites"][0]["location"].startswith(HOSTILE.replace("/", ""))
    for text in (result.stdout, *texts.values()):
        assert (
            "script" in text and "\x1b" not in text and "\u202e" not in text and "\n# f" not in text
        )
    assert not {"script", "img"} & {tag for tag, _ in tags(texts["html"])}
    for markup in ("<script", "<img", "[a](", "**c", " | `", " @e"):
        assert markup not in texts["md"]
