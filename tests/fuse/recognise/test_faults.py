"""A random norm with one fault put in is reported, or fused correctly. `--cases N` runs more."""

import pytest
from onnx import TensorProto

import lnfuse_onnx
from tests.spellings import Spelling, check_numbers, results


def _moved(case, value):
    """A statistic after a round trip through integers."""
    whole = case.op("Cast", case.op("Mul", value, case.const(64)), to=TensorProto.INT32)
    return case.op("Div", case.op("Cast", whole, to=case.dtype), case.const(64))


# What each fault makes of the variance.
ON_VARIANCE = {
    "floor": lambda case, v: case.op("Max", v, case.const(case.pick(1e-12, 1e-5, 0.5))),
    "ceiling": lambda case, v: case.op("Min", v, case.const(0.5)),
    "doubled": lambda case, v: case.op("Mul", v, case.const(2)),
    "weighted": lambda case, v: case.op("Mul", v, case.parameter()),
    "offset": lambda case, v: case.op("Add", v, case.parameter()),
    "squashed": lambda case, v: case.op(case.pick("Tanh", "Softsign", "Erf", "Exp"), v),
    "rooted twice": lambda case, v: case.op("Sqrt", case.op("Abs", v)),
    "rounded": _moved,
}
FAULTS = [*ON_VARIANCE, "outside", "cumulative", "fourth power", "masked", "uncentred", "halved"]


class Faulty(Spelling):
    """A spelling that still divides by the root of a statistic, with one thing wrong."""

    def __init__(self, seed):
        self.fault = FAULTS[seed // 4 % len(FAULTS)]
        super().__init__(seed, dtypes=(TensorProto.FLOAT,))

    def square(self, x):
        if self.fault == "masked":
            x = self.op("Mul", x, self.parameter())
        return (
            self.op("Pow", x, self.const(4)) if self.fault == "fourth power" else super().square(x)
        )

    def less(self, x, mean):
        if self.fault == "halved":
            mean = self.op("Mul", mean, self.const(0.5))
        return super().less(x, mean)

    def variance(self, x, mean, centred):
        if self.fault == "uncentred":
            return self.mean_square(x)
        variance = super().variance(x, mean, centred)
        if self.fault == "cumulative" and self.opset >= 11:
            return self.op("CumSum", variance, self.ints(-self.rank))
        return ON_VARIANCE[self.fault](self, variance) if self.fault in ON_VARIANCE else variance

    def divider(self, variance):
        if self.fault != "outside":
            return super().divider(variance)
        root = self.op("Add", self.op("Sqrt", variance), self.const(self.pick(1e-9, 1e-6, 1e-3)))
        return lambda value: self.op("Div", value, root)


def is_fused(seed):
    case = Faulty(seed)
    # With no verification to save it, recognition itself must be right.
    result = lnfuse_onnx.fuse(case.model, verify="none", opset=23, approximate=case.chance(0.5))
    sites = result.report["sites"]
    assert sites, f"the fault '{case.fault}' of seed {seed} is passed over"
    if all(site["status"] == "skipped" for site in sites):
        assert all(site["found"] and site["remedy"] for site in sites)
        return False
    check_numbers(case, results(case, case.model), result.model)
    return True


@pytest.mark.parametrize("share", range(4))
def test_a_norm_with_a_fault_is_reported_or_fused_correctly(seeds, share):
    assert {is_fused(seed) for seed in seeds(112, share)} == {True, False}
