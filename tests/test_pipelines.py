"""The GitHub Action's shell steps, and the pre-commit hook's entry."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.support import EXAMPLE, ROOT, run

INSTALL, RUN = yaml.safe_load((ROOT / "action.yml").read_text())["runs"]["steps"]

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the action needs bash")


def step(which, folder, **inputs):
    """Run one step as a runner does."""
    environment = os.environ | {
        "RUNNER_TEMP": str(folder),
        "GITHUB_ACTION_PATH": str(folder / "action"),
    }
    environment |= {name: str(folder / name) for name in ("GITHUB_OUTPUT", "GITHUB_STEP_SUMMARY")}
    for name, value in which.get("env", {}).items():
        environment[name] = str(inputs.get(re.fullmatch(r"\${{ inputs\.(\w+) }}", value)[1], ""))
    assert "${{" not in which["run"]
    command = ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", which["run"]]
    return subprocess.run(command, cwd=folder, env=environment, check=False).returncode


def test_the_action_fuses_checks_and_reports(tmp_path):
    (tmp_path / "lnfuse").symlink_to(sys.prefix)
    model = shutil.copy(ROOT / "models" / "mixed.onnx", tmp_path / "my model.onnx")
    assert step(RUN, tmp_path, model=model) == 1
    options = "--strict --opset 23 --exclude '/head/*' --exclude '$(touch ran)'"
    assert step(RUN, tmp_path, model=model, output="-out.onnx", options=options) == 0
    assert not (tmp_path / "ran").exists()
    assert "3 norms fused" in (tmp_path / "GITHUB_STEP_SUMMARY").read_text()
    report = (tmp_path / "GITHUB_OUTPUT").read_text().splitlines()[-1].removeprefix("report=")
    assert json.loads(Path(report).read_text())["output"]["path"] == "-out.onnx"
    assert step(RUN, tmp_path, model="missing.onnx") == 2
    assert step(RUN, tmp_path, model=model, options="--accept '/head/*") == 2
    (tmp_path / "lnfuse.toml").write_text('strict = true\nopset = 23\naccept = "/haed/*"')
    assert step(RUN, tmp_path, model=model, output="out.onnx") == 1
    assert step(RUN, tmp_path, model=model, output="out.onnx", options="--accept '/head/*'") == 0


@pytest.mark.parametrize(("extras", "ending"), [("", "action"), ("tvm,qnn", "action[tvm,qnn]")])
def test_the_action_asks_for_the_extras(extras, ending, tmp_path, monkeypatch):
    for name, body in (("python3", "true"), ("lnfuse/bin/python", 'echo "$@" > asked')):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    assert step(INSTALL, tmp_path, extras=extras) == 0
    assert (tmp_path / "asked").read_text().strip().endswith(ending)


@pytest.mark.skipif(not os.environ.get("CI"), reason="sets up a new environment; CI=1 runs it")
def test_the_action_installs_a_command_that_works_outside_the_checkout(tmp_path):
    shutil.copytree(
        ROOT, tmp_path / "action", ignore=shutil.ignore_patterns(".*", "*.egg-info", "build")
    )
    assert step(INSTALL, tmp_path) == 0
    shutil.rmtree(tmp_path / "action")
    assert step(RUN, tmp_path, model=EXAMPLE, output="out.onnx", options="--report page.html") == 0


def test_the_hook(out):
    [hook] = yaml.safe_load((ROOT / ".pre-commit-hooks.yaml").read_text())
    assert re.search(hook["files"], "a/MODEL.ONNX") and not re.search(
        hook["files"], "model.onnx.data"
    )
    run(EXAMPLE, out)
    words = shlex.split(hook["entry"])[1:]
    assert [run(*words, path).exit_code for path in (EXAMPLE, out)] == [1, 0]
