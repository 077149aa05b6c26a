"""The settings file, through the command."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from lnfuse_onnx import LnfuseError, fuse_file, read_settings
from lnfuse_onnx.execute import support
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


@pytest.mark.parametrize(
    "glob", ["b.onnx", "export/b*", "./export/b.onnx", "export/**/b.onnx", r"export\\b.onnx"]
)
def test_later_overrides_win_and_the_command_line_wins_over_all(glob):
    write(f'opset = 18\n[overrides."*"]\nopset = 19\n[overrides."{glob}"]\nopset = 20')
    assert opsets("export")[1] == opsets(Path("export").resolve())[1] == [19, 20]
    assert opsets("export", "--opset", "21")[1] == [21, 21]


@pytest.mark.parametrize("glob", ["export", "export/", "{}/export/*.onnx"])
def test_an_override_may_name_a_folder_or_an_absolute_path(glob, tmp_path):
    write(f"[overrides.'{glob.format(tmp_path)}']\nopset = 20")
    assert opsets("export")[1] == [20, 20]


def test_any_file_may_use_the_table_of_pyproject_and_none_loses_an_override():
    write("[tool.lnfuse]\nopset = 18", "ci.toml")
    assert opsets("export", "--config", "ci.toml")[1] == [18, 18]
    write("strict = true\n[tool.lnfuse]\nopset = 18", "ci.toml")
    result = run("export", "--config", "ci.toml")
    assert result.exit_code == 2 and "'strict' is outside" in result.stderr
    write('[project]\n[tool.lnfuse]\n[overrides."a.onnx"]\nstrict = true', "pyproject.toml")
    result = run("export")
    assert result.exit_code == 2 and '[tool.lnfuse.overrides."GLOB"]' in result.stderr


def test_paths_as_people_type_them(tmp_path, monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    write(r"report = ['~/r.json', 'reports\r.md']")
    assert run("export/a.onnx", "--verify", "none").exit_code == 0
    assert Path("home", "r.json").exists() and Path("reports", "r.md").exists()


def test_the_command_line_turns_a_switch_off(out):
    write("check = true\nquiet = true")
    result = run("export/a.onnx", out, "--no-check", "--no-quiet")
    assert result.exit_code == 0 and out.exists() and "site check   passed" in result.stdout
    result = run("export/a.onnx", "--strict", "--no-strict")
    assert result.exit_code == 2 and "Choose one" in result.stderr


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
        ("[lnfuse]\nopset = 18", ["[tool.lnfuse]"]),
        ("strict = true\n[tool.lnfuse]\nopset = 18", ["'strict' is outside"]),
        ("[overrides.a.onnx]\nopset = 18", ["in quotes"]),
        (r'inputs = "samples\data.npz"', ["line 1", "with /"]),
        (r'inputs = "samples\new.npz"', ["'inputs'", "backslash"]),
        ('report = "out.txt"', ["'report'", ".json"]),
        ("opset = 99", ["sets 'opset'"]),
        ("opset = 10", ["sets 'opset'"]),
        ('inputs = "nowhere.npz"', ["nowhere.npz", "sets 'inputs'"]),
        ("shape = { nosuch = [1, 3] }", ["'nosuch'", "sets 'shape'"]),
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
    Path("lnfuse.toml").write_bytes(text.replace("\n", "").encode())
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


def test_check_needs_neither_the_files_back_end_nor_its_samples(monkeypatch):
    asked = []
    monkeypatch.setattr(support, "require", asked.append)
    write('bench = true\n[overrides."a*"]\nprovider = "tvm"\nfloat16 = "convert"\ninputs = "gone"')
    result = run("--check", "export/a.onnx")
    assert (result.exit_code, result.stderr, set(asked)) == (1, "", {"cpu"})
    assert "bench" not in result.stdout and "float16" not in result.stdout
    result = run("--check", "export/a.onnx", "--verify", "sites")
    assert result.exit_code == 2 and "gone" in result.stderr and "tvm" in asked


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


def test_python_does_not_drop_the_overrides_of_a_folder():
    write("opset = 18")
    assert read_settings(model="export") == {"opset": 18}
    write('[overrides."b.onnx"]\nstrict = true')
    with pytest.raises(LnfuseError, match="export is a folder"):
        read_settings(model="export")


def test_the_manuals_file_accepts_a_known_site():
    page = (ROOT / "docs" / "settings.md").read_text(encoding="utf-8")
    write(page.split("```toml\n")[1].split("```")[0])
    shutil.copy(ROOT / "models" / "mixed.onnx", "mixed.onnx")
    result = run("mixed.onnx", "--verify", "none")
    assert result.exit_code == 0 and "(1 accepted)" in result.stdout


@pytest.mark.parametrize(
    "key, value",
    [
        ("float16", '"check"'),
        ("opset", "18"),
        ("tolerance", "0.1"),
        ("exclude", '"*"'),
        ("shape", '"x=2x5x8"'),
        ("float16-tolerance", "0.1"),
    ],
)
def test_false_in_an_override_turns_an_option_off(key, value):
    write(f'{key} = {value}\n[overrides."b.onnx"]\n{key} = false')
    name = key.replace("-", "_")
    assert read_settings(model="export/a.onnx")[name]
    assert not read_settings(model="export/b.onnx")[name]


def test_the_command_line_turns_off_what_the_file_turns_on():
    write('float16 = "convert"\nkeep-float32 = "Add"\nopset = 18\nexclude = "*"\nreport = "r.md"')
    result = run("export/a.onnx", "--no-float16", "--no-opset", "--no-exclude", "--no-report")
    assert result.exit_code == 0 and "warning" not in result.output
    assert not Path("r.md").exists()
    assert opsets("export", "--no-float16", "--no-opset")[1] == [13, 13]
    assert "both given" in run("export", "--opset", "18", "--no-opset").stderr


@pytest.mark.parametrize(
    "line, remedy", [('float16 = "off"', "write false"), ("verify = false", "model, none")]
)
def test_a_wrong_way_to_turn_off_is_told_the_right_one(line, remedy):
    write(line)
    result = run("export")
    assert result.exit_code == 2 and remedy in result.stderr


@pytest.mark.parametrize(
    "table", ["tool.lnfuze", "tool.LNFuse", "tool.lnfuse-onnx", "tools.lnfuse", "lnfuse"]
)
def test_a_near_miss_of_the_table_gets_a_warning(table):
    write(f"[tool.ruff]\n[tool.langfuse]\n[{table}]\nopset = 18", "pyproject.toml")
    said = f"pyproject.toml: [{table}] is ignored. Did you mean [tool.lnfuse]?"
    result = run("export", "--verify", "none", "--quiet")
    assert result.exit_code == 0 and result.stderr.count("ignored") == 1 and said in result.stderr
    result = run("export", "--config", "pyproject.toml")
    assert result.exit_code == 2 and said in result.stderr
    with pytest.warns(UserWarning, match="Did you mean"):
        assert read_settings() == {}
