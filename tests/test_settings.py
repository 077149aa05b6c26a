"""The settings file, through the command."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from lnfuse_onnx import fuse_file, read_settings
from tests.support import ROOT, model, run, saved


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "export").mkdir()
    for name in "ab":
        saved(model(), tmp_path / "export" / f"{name}.onnx")
    monkeypatch.chdir(tmp_path)


def write(text, name="lnfuse.toml"):
    Path(name).write_text(text, encoding="utf-8")


def opsets(*arguments):
    result = run(*arguments, "--verify", "none", "--report", "-")
    assert result.exit_code == 0, result.output
    report = json.loads(result.stdout)
    return report["settings"], [entry["opset"]["after"] for entry in report["models"]]


def test_which_file_is_read(monkeypatch):
    write("[tool.lnfuse]\nopset = 18", "pyproject.toml")
    assert opsets("export") == ("pyproject.toml", [18, 18])
    write("opset = 19")
    write("opset = 20", "other.toml")
    assert opsets("export", "--config", "other.toml") == ("other.toml", [20, 20])
    assert opsets("export", "--no-config") == (None, [17, 17])
    for source in ("export", "export/a.onnx"):
        assert "settings     lnfuse.toml" in run("--check", source).stdout
    write("[tool.ruff]", "export/pyproject.toml")
    monkeypatch.chdir("export")
    assert opsets(".") == (str(Path("../lnfuse.toml")), [19, 19])
    assert "[tool.lnfuse]" in run(".", "--config", "pyproject.toml").stderr
    assert "missing.toml" in run(".", "--config", "missing.toml").stderr


@pytest.mark.parametrize("glob", ["b.onnx", "export/b*", "./export/b.onnx", "export/**/b.onnx"])
def test_later_overrides_win_and_the_command_line_wins_over_all(glob):
    write(f'opset = 18\n[overrides."*"]\nopset = 19\n[overrides."{glob}"]\nopset = 20')
    assert opsets("export")[1] == opsets(Path("export").resolve())[1] == [19, 20]
    assert opsets("export", "--opset", "21")[1] == [21, 21]


def test_the_command_line_reverses_a_choice_of_rule():
    write('disable = "layer-norm"')
    assert opsets("export")[1] == [13, 13]
    assert opsets("export", "--enable", "layer-norm")[1] == [17, 17]


def test_each_model_has_its_own_target_and_samples_relative_to_the_file(monkeypatch):
    np.savez("b.npz", x=np.random.default_rng(0).normal(size=(2, 5, 8)).astype(np.float32))
    write('report = "r.json"\n[overrides."export/b*"]\ntarget = "tensorrt"\ninputs = "b.npz"')
    monkeypatch.chdir("export")
    assert run(".").exit_code == 0
    models = json.loads(Path("../r.json").read_text())["models"]
    assert [entry["target"] for entry in models] == ["onnx", "tensorrt"]
    Path("../b.npz").unlink()
    assert run("a.onnx").exit_code == 0
    assert "b.npz" in run("b.onnx").stderr


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("opsett = 23", ["'opsett'", "'opset'?"]),
        ('target = "tensort"', ["'target'", "'tensorrt'?"]),
        ('enable = ["gelo"]', ["'enable'", "'gelu'?"]),
        ('[overrides."none"]\nshapes = "x=1"', ["'none'", "'shape'?"]),
        ('[overrides."*"]\nreport = "r.md"', ["'report'", "whole run"]),
        ("[[overrides]]\nopset = 23", ['[overrides."GLOB"]']),
        ("opset = 23.5", ["'opset'", "whole number"]),
        ("opset = 3", ["opset", "at least"]),
        ('strict = "no"', ["'strict'", "true or false"]),
        ("seed = -1", ["'seed'"]),
        ('shape = ["x=1", "x=2"]', ["'shape'", "two shapes"]),
        ("opset = 17\nopset = 18\n", ["line 2"]),
        ("check = true", ["'check'"]),
    ],
)
def test_a_wrong_file_is_named_with_its_fault(text, words, out):
    write(text)
    result = run("export/a.onnx", out)
    assert result.exit_code == 2 and not out.exists()
    assert all(word in result.stderr for word in ["lnfuse.toml", *words])


def test_the_file_as_editors_save_it():
    text = "# café\r\nopset = 18\r\n"
    Path("lnfuse.toml").write_bytes(text.encode("utf-8-sig"))
    assert opsets("export")[1] == [18, 18]
    for encoding in ("utf-16", "cp1252"):
        Path("lnfuse.toml").write_bytes(text.encode(encoding))
        result = run("export")
        assert result.exit_code == 2 and "lnfuse.toml is not UTF-8" in result.stderr


def test_an_idle_override_is_quoted_once():
    write('quiet = true\nverify = "none"\n[overrides."b.onnx"]\n[overrides."c.onnx"]')
    result = run("export")
    assert (result.exit_code, result.stdout) == (0, "")
    [warning] = result.stderr.splitlines()
    assert "'c.onnx'" in warning


def test_check_leaves_the_files_verification_and_reports_to_real_runs():
    write('verify = "model"\nreport = "r.json"')
    result = run("--check", "export/a.onnx")
    assert result.exit_code == 1 and "passed" not in result.stdout and not Path("r.json").exists()


def test_a_report_replaces_neither_the_settings_nor_any_samples():
    write('[overrides."other.onnx"]\ninputs = "samples.json"', "settings.json")
    write("[]", "samples.json")
    for name in ("settings.json", "samples.json"):
        before = Path(name).read_bytes()
        result = run("export", "--config", "settings.json", "--report", name)
        assert result.exit_code == 2 and "Name another report" in result.stderr
        assert Path(name).read_bytes() == before


def test_python_reads_settings_only_when_asked():
    write('opset = 18\nquiet = true\n[overrides."b.onnx"]\nshape = { x = [2, 5, 8] }')
    assert fuse_file("export/b.onnx", verify="none").report["opset"]["after"] == 17
    assert read_settings() == {"opset": 18}
    keywords = read_settings("lnfuse.toml", "export/b.onnx")
    assert keywords == {"opset": 18, "shape": {"x": (2, 5, 8)}}
    assert fuse_file("export/b.onnx", verify="none", **keywords).report["opset"]["after"] == 18


def test_the_manuals_file_accepts_a_known_site():
    page = (ROOT / "docs" / "settings.md").read_text(encoding="utf-8")
    write(page.split("```toml\n")[1].split("```")[0])
    shutil.copy(ROOT / "models" / "mixed.onnx", "mixed.onnx")
    result = run("mixed.onnx", "--verify", "none")
    assert result.exit_code == 0 and "(1 accepted)" in result.stdout
