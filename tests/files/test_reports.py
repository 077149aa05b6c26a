"""No report takes the place of a file that the run reads or writes."""

import os
from pathlib import Path

import numpy as np
import pytest

import lnfuse_onnx
from tests.files.models import external
from tests.support import listing, model, run

CLASHES = {
    "data": "in/m.onnx out.onnx --report in/m.json",
    "data, with --check": "--check in/m.onnx --report in/m.json",
    "data, in a run that fails": "in/m.onnx out.onnx --opset 7 --report in/m.json",
    "data of a model that does not load": "broken/m.onnx --report broken/a.json",
    "a link to data": "in/m.onnx --report link.json",
    "a hard link to data": "in/m.onnx --report hard.json",
    "data in a linked folder": "in/m.onnx --report linked/m.json",
    "what IN links to": "link.onnx --report model.json",
    "the old OUT's data": "in/m.onnx old/m.onnx --report old/w.json",
    "the new OUT's data": "in/m.onnx out.onnx --report out.json",
    "OUT": "in/m.onnx out.json --report in/../out.json",
    "--inputs": "in/m.onnx --inputs feeds.json --report feeds.json",
    "another report": "in/m.onnx --report in/r.json --report linked/r.json",
    "data in a folder": "--check in --report in/m.json",
    "data in a folder, in place": "in in --report in/m.json",
    "a file that is copied": "in fused --report in/config.json",
    "its copy": "in fused --report fused/config.json",
    "data in the folder OUT": "in old --report old/w.json",
}


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    external(tmp_path / "in" / "m.onnx", location="m.json")
    external(tmp_path / "old" / "m.onnx", location="w.json")
    broken = external(tmp_path / "broken" / "m.onnx", location="a.json")
    os.truncate(broken.with_name("a.json"), 9)
    Path("in/config.json").write_text("{}")
    Path("model.json").write_bytes(model().SerializeToString())
    Path("link.onnx").symlink_to("model.json")
    Path("link.json").symlink_to("in/m.json")
    Path("linked").symlink_to("in")
    os.link("in/m.json", "hard.json")
    with Path("feeds.json").open("wb") as file:
        np.savez(file, u=np.ones((2, 256), np.float32))


@pytest.mark.parametrize("case", CLASHES)
def test_a_clash_is_refused(case, tmp_path):
    before = listing(tmp_path)
    result = run(*CLASHES[case].split(), "--verify", "none")
    assert result.exit_code == 2 and "Name another report" in result.stderr
    assert listing(tmp_path) == before


@pytest.mark.parametrize("words", ["in in --report in/r.json", "in fused --report fused/r.json"])
def test_a_report_replaces_its_predecessor_in_a_folder(words):
    assert [run(*words.split(), "--verify", "none").exit_code for _ in range(2)] == [0, 0]


def test_the_python_interface():
    with pytest.raises(lnfuse_onnx.LnfuseError, match="Name another report"):
        lnfuse_onnx.fuse(model(), inputs="feeds.json", report="feeds.json")
