#!/usr/bin/env python3
"""Count what lnfuse and its peers fuse and break: compare_peers.py FOLDER [CASES]

FOLDER gets seeded float32 spellings and look-alikes, from the generator of the property tests.
Needs onnxscript, onnxsim, and torch for onnxruntime's optimiser for transformers.
"""

import logging
import multiprocessing
import os
import sys
from collections import Counter
from pathlib import Path

import onnx
from peers import PEERS

import lnfuse_onnx

sys.path.insert(0, str(Path(__file__).parent.parent))
from tests.spellings import Spelling, check_numbers, mutate, results
from tests.support import ops

TOOLS = {"lnfuse": lambda source, out: lnfuse_onnx.fuse_file(source, out, opset=23), **PEERS}


def generate(folder: Path, count: int) -> list[tuple[Spelling, Path, bool]]:
    """Valid models that onnxruntime runs, so that no tool is blamed for refusing one."""
    cases: list[tuple[Spelling, Path, bool]] = []
    for seed in range(100 * count):
        case, is_norm = Spelling(seed, dtypes=(onnx.TensorProto.FLOAT,)), len(cases) < count
        model = case.model if is_norm else mutate(case)
        try:
            [output] = model.graph.output
            output.type.tensor_type.shape.dim.extend(
                onnx.TensorShapeProto.Dimension() for _ in results(case, model)[0].shape
            )
            onnx.checker.check_model(model, full_check=True)
        except Exception:
            continue
        cases.append((case, folder / f"{'norm' if is_norm else 'mutant'}_{seed}.onnx", is_norm))
        onnx.save(model, cases[-1][1])
        if len(cases) == 2 * count:
            break
    return cases


def attempt(tool: str, source: Path, out: Path) -> None:
    logging.disable()
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    TOOLS[tool](str(source), str(out))


def verdict(tool: str, case: Spelling, source: Path, out: Path) -> str:
    out.unlink(missing_ok=True)
    process = multiprocessing.get_context("fork").Process(target=attempt, args=(tool, source, out))
    process.start()
    process.join(60)
    process.kill()
    if not out.exists():
        return "no output"
    try:
        check_numbers(case, results(case, case.model), out)
    except Exception:
        return "wrong"
    return "fused" if any("Norm" in op and op != "Norm" for op in ops(onnx.load(out))) else "left"


def main() -> None:
    import onnxruntime.transformers.optimizer
    import onnxscript.optimizer
    import onnxsim

    folder, count = Path(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else 200
    folder.mkdir(parents=True, exist_ok=True)
    cases = generate(folder, count)
    print(*(f"{m.__name__} {m.__version__}" for m in (onnxruntime, onnxscript, onnxsim)), sep=", ")
    print(f"| tool | fused, of {count} norms | wrong, of {len(cases)} models | no output |")
    for tool in TOOLS:
        found = [
            (verdict(tool, c, path, folder / "out.onnx"), is_norm) for c, path, is_norm in cases
        ]
        every = Counter(outcome for outcome, _ in found)
        print(
            f"| {tool} | {found.count(('fused', True))} | {every['wrong']} | {every['no output']} |"
        )


if __name__ == "__main__":
    main()
