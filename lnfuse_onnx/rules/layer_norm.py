"""layer-norm: scale · (x − mean) / √(variance + ε) + bias, over any axes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ..emit.frame import Frame
from ..emit.plan import Plan, best, over_last_axes
from ..emit.targets import Operator
from ..graph.site import Declined
from ..match.pattern import Match
from ..recognise.norm import Norm
from . import norms
from .protocol import Memo, Proposal, Unfit

ANCHOR = norms.DECOMPOSED

_MMDEPLOY = Operator("LayerNorm", 7, "mmdeploy", standard=False, shown="mmdeploy::LayerNorm")
OPERATORS = (_MMDEPLOY, Operator("LayerNormalization", 17))


def propose(match: Match, memo: Memo) -> Iterator[Proposal | Unfit]:
    candidates, look_alike = norms.recognised(match, memo)
    centred = [candidate for candidate in candidates if candidate.core.centred]
    yield from norms.over_whole_axes(centred, choose, _emit)
    if look_alike:
        yield look_alike


def choose(extents: Sequence[Norm]) -> Plan | None:
    return best(map(over_last_axes, extents))


def _emit(frame: Frame) -> str:
    operator = frame.target.choose(OPERATORS, frame.dtype)
    if operator is _MMDEPLOY:
        _check_for_mmdeploy(frame.plan)
        attributes = {"affine": 1}
    else:
        attributes = {"axis": frame.axis}
    operands = (frame.input, frame.scale(), frame.bias())
    return frame.sketch.fused(operator, *operands, epsilon=frame.epsilon, **attributes)


def _check_for_mmdeploy(plan: Plan) -> None:
    """Its operator has no axis: the converter takes the size from the weight's length."""
    if len(plan.along) > 1:
        found = f"it normalises {len(plan.along)} axes"
        raise Declined("target-unsupported", found, f"one, as {_MMDEPLOY.name} has no axis")
    if plan.order[0] != 0:
        found = "it normalises the batch axis"
        raise Declined("target-unsupported", found, "another, as ncnn's tensors have no batch")
    if (plan.norm.scale.is_all(1) and plan.norm.bias.is_all(0)) or not plan.holds_affine:
        found = "it has no scale or bias along its axis other than ones and zeros"
        needed = "one, as mmdeploy's converter drops the size along with such an affine"
        raise Declined("target-unsupported", found, needed)
