"""The errors that callers see, each with the exit status that it stands for."""

from __future__ import annotations

from typing import Any


class LnfuseError(Exception):
    """Bad usage, unusable input, or a run that could not finish. Nothing was written."""

    exit_status = 2

    def __init__(self, message: str, report: dict[str, Any] | None = None) -> None:
        super().__init__(message)
        self.report = report
        """The record of the run, where it got far enough to have one."""


class StrictError(LnfuseError):
    """`strict` was asked for, and something that looks like a norm stays decomposed."""

    exit_status = 1


class VerificationError(LnfuseError):
    """The fused model was not shown to compute what the original does."""

    exit_status = 3


def damaged(cause: str) -> LnfuseError:
    return LnfuseError(f"{cause}. The model is damaged; get a fresh copy of it")


def first_line(error: BaseException) -> str:
    """A library's message, cut to fit in one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__
