"""Find the settings file, and read its table. What the keys mean is not known here."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import Any

from ..base.errors import LnfuseError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

Table = dict[str, Any]
_OWN, _SHARED = "lnfuse.toml", "pyproject.toml"


def find() -> tuple[Path | None, Table]:
    """The nearest file with settings from the current folder upwards, and those settings."""
    try:
        here = Path.cwd()
    except FileNotFoundError:  # the folder has been deleted, so nothing is above it
        return None, {}
    for folder in (here, *here.parents):
        for name in (_OWN, _SHARED):
            path = Path(os.path.relpath(folder / name))
            if os.path.lexists(path) and (table := _table(path)) is not None:
                return path, table
    return None, {}


def read(path: Path) -> Table:
    """The settings in a file that the user has named."""
    table = _table(path)
    if table is None:
        raise LnfuseError(f"{path} has no [tool.lnfuse] table. Add one, or name another file")
    return table


def _table(path: Path) -> Table | None:
    """None for a pyproject.toml that says nothing of lnfuse. Any file may use its table."""
    document = _document(path)
    tools = document.get("tool")
    table = tools.get("lnfuse") if isinstance(tools, dict) else None
    if table is None:
        return None if path.name == _SHARED else document
    if not isinstance(table, dict):
        raise LnfuseError(f"{path}: tool.lnfuse is no table. Write its keys under [tool.lnfuse]")
    others = document.keys() - {"tool"}
    for key in sorted(others):
        if key == "overrides" or path.name != _SHARED:  # it is meant for lnfuse, and would be lost
            raise LnfuseError(
                f"{path}: '{key}' is outside [tool.lnfuse]. Move it there; an override is then "
                '[tool.lnfuse.overrides."GLOB"]'
            )
    return table


def _document(path: Path) -> Table:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise LnfuseError(
            f"{path}: {error.strerror}. Check the settings file's path and permissions"
        ) from error
    except UnicodeDecodeError as error:
        raise LnfuseError(f"{path} is not UTF-8 text, as TOML must be. Save it as UTF-8") from error
    except tomllib.TOMLDecodeError as error:
        raise LnfuseError(
            f"{path} is not valid TOML: {error}. Mend that; TOML is UTF-8 text, in which a path "
            "is written with / and a switch is true or false"
        ) from error
