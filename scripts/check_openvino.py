#!/usr/bin/env python3
"""Does a second runtime agree? check_openvino.py FOLDER. Needs openvino.

Each model of FOLDER is fused with no options, and OpenVINO runs both forms in float32. Inputs come
from FOLDER/manifest.json: [{"file": …, "inputs": {NAME: {"shape", "dtype", "low", "high"}}}].
"""

import json
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import openvino

import lnfuse_onnx

LIMITS = {"float32": 1e-4, "float16": 1e-2, "quantised": 1e-1}


def values(spec: dict) -> np.ndarray:
    rng = np.random.default_rng(0)
    if "low" not in spec:
        return rng.standard_normal(spec["shape"]).astype(spec["dtype"])
    whole = np.dtype(spec["dtype"]).kind != "f"
    return rng.uniform(spec["low"], spec["high"] + whole, spec["shape"]).astype(spec["dtype"])


def run(path: Path, inputs: dict) -> list[np.ndarray]:
    model = openvino.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return list(model(inputs).values())


def verdict(source: Path, inputs: dict, out: Path) -> tuple[str, float]:
    try:
        expected = run(source, inputs)
    except RuntimeError:
        return "the original does not run", 0
    report = lnfuse_onnx.fuse_file(source, out).report
    if all(site["status"] != "fused" for site in report["sites"]):
        return "nothing to fuse", 0
    try:
        result = run(out, inputs)
    except RuntimeError:
        return "FAILS", 0
    pairs = zip(result, expected, strict=True)
    error = max(np.abs(a.astype(float) - b).max() / np.abs(b).max() for a, b in pairs)
    kind = "quantised" if b"QuantizeLinear" in source.read_bytes() else "float32"
    kind = "float16" if "fp16" in source.name else kind
    return (f"agrees ({kind})" if error <= LIMITS[kind] else "DIFFERS"), error


def main() -> int:
    folder, counts, worst = Path(sys.argv[1]), Counter(), {}
    with tempfile.TemporaryDirectory() as scratch:
        for entry in json.loads((folder / "manifest.json").read_text()):
            inputs = {name: values(spec) for name, spec in entry["inputs"].items()}
            outcome, error = verdict(folder / entry["file"], inputs, Path(scratch, entry["file"]))
            counts[outcome] += 1
            worst[outcome] = max(error, worst.get(outcome, 0))
            if not outcome.startswith(("agrees", "nothing")):
                print(f"{entry['file']}: {outcome} {error or ''}")
    print(f"OpenVINO {openvino.__version__}")
    for outcome, count in counts.items():
        print(f"{count:4} {outcome}, worst error {worst[outcome]:.1e}")
    return int(counts["FAILS"] + counts["DIFFERS"] > 0)


if __name__ == "__main__":
    sys.exit(main())
