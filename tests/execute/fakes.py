"""A back end for the worker that misbehaves on request: onnxruntime's CPU provider underneath.

`LNFUSE_FAKE` names a file that holds "WHAT WHEN OPERATOR": what to do, on "load" or on "run", to a
model that has that operator.
"""

import ctypes
import os
from pathlib import Path

from lnfuse_onnx.execute.providers import cpu
from lnfuse_onnx.execute.providers.cpu import VERSION as VERSION


def misbehave(what):
    if what == "segfault":
        ctypes.string_at(0)
    elif what == "abort":
        os.write(2, b"a message from the runtime\n")
        os.abort()
    elif what == "hang":  # with the interpreter's lock held, as a native call may
        Path(os.environ["LNFUSE_FAKE"] + ".pid").write_text(str(os.getpid()))
        ctypes.PyDLL(None).sleep(600)
    elif what == "refuse":
        raise RuntimeError("no such kernel")


class Fake:
    def __init__(self, model, settings):
        self.what, self.when, *operators = Path(os.environ["LNFUSE_FAKE"]).read_text().split()
        if not any(operator.encode() in model for operator in operators):
            self.what = self.when = None
        if self.when == "load" or (self.when == "optimise" and settings.optimise):
            misbehave(self.what)
        self.operators, self.real = operators, cpu.load(model, settings)

    def run(self, feeds):
        if self.when == "run":
            misbehave(self.what)
        results = self.real.run(feeds)
        factor = {"miscompute": 1.5, "drift": 1.01}.get(self.what)
        return [result * factor for result in results] if factor else results

    def profile(self, named):
        moved = self.operators if self.what == "fall-back" else ()
        return [step._replace(on_device=step.op not in moved) for step in self.real.profile(named)]


load = Fake
