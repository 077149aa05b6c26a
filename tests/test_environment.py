"""The command where the system is short of something, and the library in a process that forks."""

import os
import subprocess
import sys
import tempfile

import numpy as np
import pytest

from lnfuse_onnx import LnfuseError
from lnfuse_onnx.execute import worker
from lnfuse_onnx.files.scratch import ScratchFolder
from tests.support import CHAIN, EXAMPLE, ROOT, model, run, saved, weights

linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's ulimit and fork")


@pytest.fixture
def no_temporary_folder(tmp_path, monkeypatch):
    worker.stop()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    yield
    worker.stop()


def test_a_run_that_needs_no_temporary_folder_does_without(no_temporary_folder, source, out):
    assert run(source, out, "--verify", "sites").exit_code == 0 and out.exists()


def test_one_that_needs_it_is_exit_2(no_temporary_folder, source, out, tmp_path):
    saved(model(CHAIN + "z = MatMul (y, w)", outputs="float[2,5,64] z", w=weights(8, 64)), source)
    np.save(tmp_path / "x.npy", np.random.default_rng(0).normal(size=(2, 5, 8)).astype("f"))
    result = run(source, out, "--float16", "convert", "--inputs", tmp_path / "x.npy")
    assert (result.exit_code, out.exists()) == (2, False)
    [line] = result.stderr.splitlines()
    assert "Set TMPDIR" in line
    with pytest.raises(LnfuseError, match="Set TMPDIR"):
        ScratchFolder()


@linux
@pytest.mark.parametrize("limits", ["-v 100000", "-v 200000", "-s 4000000 -v 2000000"])
def test_too_little_address_space_is_exit_2(limits, out):
    script = f'ulimit {limits} && exec "$0" -m lnfuse_onnx "$1" "$2"'
    command = ["bash", "-c", script, sys.executable, EXAMPLE, out]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, timeout=60)
    [line] = done.stderr.splitlines()
    assert done.returncode == 2 and "ulimit" in line


def test_running_out_of_memory_as_the_worker_starts_is_no_hang(monkeypatch):
    def fail(*arguments, **options):
        raise MemoryError

    monkeypatch.setattr(subprocess, "Popen", fail)
    with pytest.raises(LnfuseError, match="MemoryError"):
        worker.Worker()


FORK = """
import os, sys
from pathlib import Path
from lnfuse_onnx.files.loaded import LoadedFile
from lnfuse_onnx.files.scratch import ScratchFile, ScratchFolder
from lnfuse_onnx.files.staging import Staging

path = Path(sys.argv[1])
scratch, folder, loaded = ScratchFile(path), ScratchFolder(), LoadedFile(path)
loaded.read(0, 1)
with Staging() as staging:
    staged = staging.write(path.with_name("out"), [b"x"])
    if not os.fork():
        loaded.read(50_000, 1)
        sys.exit()
    os.wait()
    print(scratch.path.exists(), folder.path.exists(), staged.exists())
    print(loaded.read(1, 20_000) == path.read_bytes()[1:20_001])
"""


@linux
def test_a_forked_child_leaves_its_parents_files_alone(tmp_path):
    path = tmp_path / "in"
    path.write_bytes(np.random.default_rng(0).bytes(100_000))
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    said = subprocess.check_output([sys.executable, "-c", FORK, path], cwd=ROOT, env=environment)
    assert said.split() == [b"True"] * 4
    assert list(tmp_path.iterdir()) == [path]
