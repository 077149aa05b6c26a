"""The exit status is 0 if OUT was replaced, and only then."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import lnfuse_onnx
from lnfuse_onnx import batch
from lnfuse_onnx.base import signals
from tests.support import listing, run

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs signals and a shell")

SIGNALLED = """
import os, pathlib, runpy, signal, sys

def send(kill=os.kill, pid=os.getpid(), numbers=(signal.SIGINT, signal.SIGTERM, signal.SIGHUP)):
    for number in numbers:
        kill(pid, number)

def then_send(function):
    return lambda *arguments: (function(*arguments), send())[0]

class Last:
    def __del__(self, send=send):
        send()

moment = sys.argv.pop(1)
if moment == "staged":
    os.fsync = then_send(os.fsync)
elif moment == "replaced":
    pathlib.Path.replace = then_send(pathlib.Path.replace)
    sys.stdout.flush = then_send(sys.stdout.flush)
    last = Last()  # goes when the interpreter is torn down
else:
    sys.addaudithook(lambda event, words: event == "import" and words[0] == moment and send())
runpy.run_module("lnfuse_onnx", run_name="__main__")
"""


@pytest.mark.parametrize(
    ("moment", "status"), [("click", 2), ("onnx", 2), ("staged", 2), ("replaced", 0)]
)
def test_signals(moment, status, source, out, tmp_path):
    out.write_bytes(b"old")
    command = [sys.executable, "-c", SIGNALLED, moment, source, out, "--verify", "none"]
    child = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (child.returncode, child.stderr) == (status, "lnfuse: interrupted\n" if status else "")
    assert (out.read_bytes() == b"old", len(listing(tmp_path))) == (bool(status), 2)


def test_an_interruption_that_is_swallowed_still_counts(monkeypatch, source, out):
    honest = batch.process

    def process(*arguments):
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGTERM)
        return honest(*arguments)

    monkeypatch.setattr(batch, "process", process)
    assert (run(source, out, "--verify", "none").exit_code, out.exists()) == (2, False)


def test_a_callers_handlers_stay(source, out):
    handlers = list(map(signal.getsignal, signals.STOPPING))
    lnfuse_onnx.fuse_file(source, out, verify="none")
    assert run(source, out, "--verify", "none").exit_code == 0
    assert list(map(signal.getsignal, signals.STOPPING)) == handlers


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("<&- >&- 2>&-", 0),
        ("--report - >&-", 0),
        ("--report -", 0),
        (">/dev/full", 0),
        ("--report - >/dev/full", 2),
    ],
)
def test_standard_streams(ending, status, source, out):
    if "/dev/full" in ending and not Path("/dev/full").exists():
        pytest.skip("needs /dev/full")
    reader, writer = os.pipe()
    os.close(reader)
    script = f'exec "$0" -m lnfuse_onnx "$1" "$2" {ending}'
    command = ["sh", "-c", script, sys.executable, source, out]
    child = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, check=False)
    os.close(writer)
    assert (child.returncode, out.exists()) == (status, not status)
    assert child.stderr.count(b"\n") == bool(status)
