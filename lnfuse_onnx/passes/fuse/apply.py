"""The fusing pass: apply the rules, and record every site."""

from __future__ import annotations

from ...base.globs import matches
from ...execute.context import Context
from ..rewrite import Rewrite
from .rules.driver import Driver


def apply(rewrite: Rewrite, context: Context) -> None:
    driver = Driver(rewrite.model, context.options)
    rewrite.sites = driver.run()
    rewrite.opset, rewrite.excluded = driver.opset, driver.excluded
    rewrite.warnings, rewrite.notes = driver.warnings, driver.notes
    for site in rewrite.sites:
        if site.objectionable:
            site.accepted = any(matches(site.location, glob) for glob in context.options.accept)
