#!/usr/bin/env python3
"""Export published models with real inputs, and judge lnfuse's float16 on them.

An export is FOLDER/NAME/model.onnx, at opset 14, beside the folders samples/ and held-out/.
It needs torch and transformers; images need scikit-image, and sound needs scipy and espeak-ng.
float16_samples.py says what the inputs are.

--judge needs only lnfuse[webgpu] and an adapter. It checks and converts each export on its samples,
and runs the converted file on WebGPU, with the optimiser on, on the inputs that were held out.
"""

import argparse
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import exports
import numpy as np
import onnx
from float16_samples import images, speech, text

import lnfuse_onnx
from lnfuse_onnx.execute.protocol import SessionSettings
from lnfuse_onnx.execute.session import Session

LEAST_COSINE, LEAST_SHARE, LARGEST_SIZE = 0.999, 0.9, 0.6
SECONDS = 1800  # a software driver is slow


class Published(NamedTuple):
    repository: str
    shapes: dict[str, list[int]] = exports.TEXT
    inputs: Callable[[str, str], list[Any]] = text
    opset: int | None = None
    """What the check needs to fuse the model's norms."""


MODELS = {
    "minilm": Published("sentence-transformers/all-MiniLM-L6-v2"),
    "t5-small": Published("google-t5/t5-small", opset=23),
    "flan-t5-small": Published("google/flan-t5-small", opset=23),
    "distilgpt2": Published("distilbert/distilgpt2"),
    "dinov2": Published("facebook/dinov2-small", exports.IMAGE, images),
    "whisper": Published("openai/whisper-tiny", {"input_features": [1, 80, 3000]}, speech),
}


def export(model: Published, folder: Path) -> None:
    for part in ("samples", "held-out"):
        (folder / part).mkdir(parents=True, exist_ok=True)
        for number, sample in enumerate(model.inputs(model.repository, part)):
            np.savez(folder / part / f"{number}.npz", **{key: sample[key] for key in model.shapes})
    network = exports.load(model.repository)
    if network.config.is_encoder_decoder:
        network = network.encoder
    exports.export(network, model.shapes, folder / "model.onnx")


def float16_report(*paths: Path, **options: Any) -> dict[str, Any]:
    try:
        return lnfuse_onnx.fuse_file(*paths, **options).report["float16"]
    except lnfuse_onnx.VerificationError as error:
        if not (error.report or {}).get("float16"):  # another check failed
            raise
        return error.report["float16"]


def cosines(original: Path, converted: Path, held_out: Path) -> Iterator[float]:
    """One for each output of each sample. It is NaN where an output is not finite."""
    settings = SessionSettings(folder=str(original.parent))
    reference = Session(original.read_bytes(), "cpu", settings, SECONDS)
    on_gpu = Session(converted.read_bytes(), "webgpu", settings._replace(optimise=True), SECONDS)
    for path in sorted(held_out.glob("*.npz")):
        feeds = dict(np.load(path))
        for pair in zip(reference.run(feeds, SECONDS), on_gpu.run(feeds, SECONDS), strict=True):
            wanted, got = (array.astype(np.float64).ravel() for array in pair)
            yield wanted @ got / (np.linalg.norm(wanted) * np.linalg.norm(got))


def float16_share(path: Path) -> float:
    """The share of the MatMul and Gemm nodes whose result is float16, by ONNX's own inference."""
    graph = onnx.shape_inference.infer_shapes(onnx.load(path)).graph
    values = [*graph.value_info, *graph.output]
    types = {value.name: value.type.tensor_type.elem_type for value in values}
    products = [node.output[0] for node in graph.node if node.op_type in ("MatMul", "Gemm")]
    return sum(types.get(name) == onnx.TensorProto.FLOAT16 for name in products) / len(products)


def judge(model: Published, folder: Path) -> bool:
    """Print the model's row, and say whether its conversion is good enough."""
    original, converted, samples = folder / "model.onnx", folder / "half.onnx", folder / "samples"
    check = float16_report(original, float16="check", inputs=samples, opset=model.opset)
    converted.unlink(missing_ok=True)
    conversion = float16_report(original, converted, float16="convert", inputs=samples)
    errors = [shown(check["error"][when]) for when in ("before", "after")]
    verdicts = [folder.name, check["verdict"], *errors, conversion["verdict"]]
    if not converted.exists():
        print_row(*verdicts, "not written", "", "")
        return False
    cosine = np.min(list(cosines(original, converted, folder / "held-out")))
    share, size = float16_share(converted), converted.stat().st_size / original.stat().st_size
    print_row(*verdicts, f"{cosine:.6f}", f"{share:.0%}", f"{size:.2f}")
    return bool(cosine >= LEAST_COSINE and share >= LEAST_SHARE and size <= LARGEST_SIZE)


def shown(error: float | None) -> str:
    return "not finite" if error is None else f"{error:.1e}"


def print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--judge", action="store_true", help="judge the exports in FOLDER")
    parser.add_argument("folder", metavar="FOLDER", type=Path)
    parser.add_argument("names", metavar="NAME", nargs="*", help=f"of {', '.join(MODELS)}")
    arguments = parser.parse_args()
    folder, names = arguments.folder, arguments.names or list(MODELS)
    for name in names:
        if name not in MODELS:
            parser.error(f"there is no model '{name}'; choose from {', '.join(MODELS)}")
        if arguments.judge and not (folder / name / "model.onnx").exists():
            parser.error(f"{folder} has no export of {name}; run without --judge first")
    if not arguments.judge:
        for name in names:
            export(MODELS[name], folder / name)
            print(f"exported {folder / name}", flush=True)
        return 0
    columns = ["model", "check", "error before", "error after", "conversion"]
    columns += ["lowest cosine", "MatMuls in float16", "size"]
    print_row(*columns)
    print_row(*["---"] * len(columns))
    good = [judge(MODELS[name], folder / name) for name in names]
    return 0 if all(good) else 1


if __name__ == "__main__":
    sys.exit(main())
