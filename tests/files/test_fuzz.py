"""Corrupted models, under a cap on memory and time: no traceback, no hang and no damaged OUT."""

import os
import random
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import onnx
import pytest

from tests.files.corrupt import corrupt_bytes, corrupt_field
from tests.files.models import external, laden
from tests.spellings import Spelling
from tests.support import ROOT, run

MEMORY = 4 << 30
SECONDS = 30


def corrupted(seed, folder):
    rng, path = random.Random(seed), folder / "in.onnx"
    made = rng.choice(
        [
            *[lambda: Spelling(seed).model] * 5,
            laden,
            lambda: onnx.load(ROOT / "models" / "mixed.onnx"),
            lambda: onnx.load(ROOT / "models" / "encoder_float16.onnx"),
            lambda: onnx.load(external(path), load_external_data=False),
        ]
    )()
    if rng.random() < 0.3:
        path.write_bytes(corrupt_bytes(made.SerializeToString(), rng))
    else:
        for _ in range(rng.choice([1, 1, 2, 3])):
            corrupt_field(made, rng)
        path.write_bytes(made.SerializeToString())
    return path, rng.choice([[], [], ["--opset", "23"]])


def survive(seed):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (source, options), out = corrupted(seed, folder), folder / "out.onnx"
        out.write_bytes(b"as it was")
        names = set(folder.iterdir())
        result = run(source, out, *options, "--report", "-")
        assert result.exit_code in (0, 2, 3)
        if result.exit_code:
            assert (out.read_bytes(), set(folder.iterdir())) == (b"as it was", names)
            assert (
                result.stderr.startswith(f"lnfuse: {source}: ") and result.stderr.count("\n") == 1
            )
        else:
            assert run("--check", out, *options).exit_code == 0
        return result.exit_code


@pytest.mark.skipif(sys.platform != "linux", reason="the caps need Linux")
@pytest.mark.parametrize("share", range(4))
def test_corruptions(seeds, share):
    chosen = seeds(400, share)
    command = [
        sys.executable,
        "-m",
        "tests.files.test_fuzz",
        *map(str, (chosen.start, chosen.stop, chosen.step)),
    ]
    child = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert child.returncode == 0, child.stdout[-20:] + child.stderr[-3000:]
    counts = Counter(line.split()[1] for line in child.stdout.splitlines())
    assert counts["0"] > len(chosen) / 10 and counts["2"] > len(chosen) / 10


if __name__ == "__main__":
    import resource

    os.environ["LNFUSE_DEBUG"] = "1"
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY, MEMORY))
    for seed in range(*map(int, sys.argv[1:])):
        signal.alarm(SECONDS)
        print(seed, end=" ", flush=True)
        print(survive(seed))
