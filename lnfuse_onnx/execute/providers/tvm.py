"""Apache TVM: Relax's importer, compiled by LLVM for the CPU with no tuning."""

from __future__ import annotations

import onnx

from ..protocol import Feeds, SessionSettings
from .fixed import Program, compiles_when_run, not_installed

try:
    import tvm
    from tvm import relax
    from tvm.relax.frontend.onnx import from_onnx
except ImportError as error:
    raise not_installed("tvm", error) from None


@compiles_when_run
def load(model: onnx.ModelProto, settings: SessionSettings) -> Program:
    module = relax.transform.DecomposeOpsForInference()(from_onnx(model))
    main = relax.VirtualMachine(tvm.compile(module, target="llvm"), tvm.cpu())["main"]
    has_one_output = len(model.graph.output) == 1

    def run(feeds: Feeds) -> list[object]:
        results = main(*map(tvm.runtime.tensor, feeds.values()))
        if has_one_output:
            return [results.numpy()]
        return [result.numpy() for result in results]

    return Program(run)
