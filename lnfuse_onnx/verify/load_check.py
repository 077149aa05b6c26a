"""The load check. Users run with onnxruntime's optimiser on, which the other checks turn off."""

from __future__ import annotations

import math

from ..compare.distance import error
from ..execute.memory import refuse_huge_tensors
from ..execute.protocol import Unrunnable
from ..execute.runner import Runnable
from ..execute.session import Session
from ..reference.samples import Sample
from .outcome import FAILED, INCONCLUSIVE, PASSED, SKIPPED, Outcome
from .pair import Pair

_HOW = "with onnxruntime's optimiser on"


def check_loading(pair: Pair, provider: str, sample: Sample | None, limit: float) -> Outcome:
    """If the original loads so, the fused model must. With a sample, it is run as well."""
    try:
        refuse_huge_tensors(pair.before)  # the optimiser would compute them
        fused = pair.fused
    except Unrunnable as cause:
        return Outcome(SKIPPED, str(cause))
    try:
        session = fused.session(provider, optimise=True, load_only=sample is None)
    except Unrunnable as cause:
        return _not_loaded(pair, provider, cause)
    if sample is None:
        return Outcome(PASSED, details={"provider": provider})
    found = _difference(session, fused, sample)
    del session  # the original may need its memory
    if isinstance(found, float) and found <= limit:
        return Outcome(PASSED, details={"provider": provider})
    return _spoilt(pair, provider, sample, found)


def _not_loaded(pair: Pair, provider: str, cause: Unrunnable) -> Outcome:
    if cause.for_memory:
        return Outcome(INCONCLUSIVE, f"there is too little memory to load it {_HOW} ({cause})")
    try:
        pair.original.session(provider, optimise=True, load_only=True)
    except Unrunnable as own:
        return Outcome(SKIPPED, f"the original does not load {_HOW} either ({own})")
    reason = f"{_HOW}, the original loads on {provider}, and the result does not: {cause}"
    return Outcome(FAILED, reason, math.inf, details={"provider": provider})


def _spoilt(pair: Pair, provider: str, sample: Sample, found: float | Unrunnable) -> Outcome:
    """The optimiser changes numbers of its own accord, as in a quantised model: a warning."""
    own: float | Unrunnable
    try:
        own = _difference(pair.original.session(provider, optimise=True), pair.original, sample)
    except Unrunnable as cause:
        own = cause
    text = f"{_HOW}, the fused model {_told(found)}; the original {_told(own)}"
    if isinstance(found, Unrunnable) and not found.for_memory and isinstance(own, float):
        return Outcome(FAILED, text, math.inf, details={"provider": provider})
    return Outcome(PASSED, details={"provider": provider}, warnings=[text])


def _difference(session: Session, model: Runnable, sample: Sample) -> float | Unrunnable:
    try:
        result = model.run(session, sample.inputs)
    except Unrunnable as cause:
        return cause
    return float(error(result, sample.expected))


def _told(found: float | Unrunnable) -> str:
    return f"does not run ({found})" if isinstance(found, Unrunnable) else f"differs by {found:.1e}"
