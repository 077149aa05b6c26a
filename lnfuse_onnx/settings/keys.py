"""The keys of a settings file. Each is a long option, and is checked by that option's type."""

from __future__ import annotations

import difflib
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

import click

from ..base.errors import LnfuseError
from ..base.rules import RULES
from ..cli import flags
from ..report import formats
from .file import Table

_PATHS = ("inputs", "report")
_RULE = click.Choice(sorted(rule.name for rule in RULES))
_NARROWER_TYPES: dict[str, click.ParamType] = {
    "enable": _RULE,
    "disable": _RULE,
    "seed": click.IntRange(min=0),
    "tolerance": click.FloatRange(min=0),
}
"""Options checks these too, but only for the models of a run, and it knows no file."""


def checked(table: Table, place: str, folder: Path) -> Table:
    """The options in a table, as the flags would give them. Errors start with `place`."""
    options = {}
    for key, value in table.items():
        if key not in flags.OPTIONS:
            raise LnfuseError(f"{place}: there is no key '{key}'. {_advice(key, value)}")
        try:
            options[key] = _value(key, value, folder)
        except click.BadParameter as error:
            raise LnfuseError(f"{place}: '{key}' has a wrong value: {error.message}") from error
    return options


def _advice(key: str, value: Any) -> str:
    if key == "lnfuse":
        return "Remove the line [lnfuse], or write it as [tool.lnfuse]"
    if key == "onnx" and isinstance(value, dict):  # TOML has split a glob at its dot
        return 'Put the glob in quotes, as in [overrides."model.onnx"]'
    return _nearest(key, [*flags.OPTIONS, "overrides"])


def _value(key: str, value: Any, folder: Path) -> Any:
    option = flags.OPTIONS[key]
    if option.is_flag or isinstance(option, flags.Single):
        return _item(key, value)
    if key == "shape" and isinstance(value, dict):
        value = [_shape_as_text(name, lengths) for name, lengths in value.items()]
    listed = value if isinstance(value, list) else [value]
    items = [_item(key, item) for item in listed]
    if key == "shape":
        return flags.shapes(items)
    if key in _PATHS:
        return [_path(key, item, folder) for item in items]
    return items


def _path(key: str, text: str, folder: Path) -> str:
    """One file serves a whole team, so a path from Windows must work elsewhere too."""
    if text == "-":
        return text
    path = folder / os.path.expanduser(text.replace("\\", "/"))  # noqa: PTH111 (it never raises)
    if key == "report":
        try:
            formats.renderer(path)
        except LnfuseError as error:
            raise click.BadParameter(str(error)) from None
    return str(path)


def _shape_as_text(name: str, lengths: Any) -> str:
    if isinstance(lengths, list):
        lengths = "x".join(map(str, lengths))
    return f"{name}={lengths}"


def _item(key: str, value: Any) -> Any:
    kind = _NARROWER_TYPES.get(key, flags.OPTIONS[key].type)
    allowed, description = _toml_types(kind)
    if type(value) not in allowed or value == "":
        raise click.BadParameter(f"{value!r}. Give {description}")
    if isinstance(value, str) and not value.isprintable():  # TOML reads "a\new" with a newline
        raise click.BadParameter(f"{value!r}. Write / in the place of a backslash")
    if isinstance(kind, click.Choice) and value not in kind.choices:
        raise click.BadParameter(f"{value!r}. {_nearest(value, kind.choices)}")
    return kind.convert(value, None, None)


def _toml_types(kind: click.ParamType) -> tuple[tuple[type, ...], str]:
    """click would make 23 of 23.5, and 1 of true."""
    if isinstance(kind, click.types.BoolParamType):
        return (bool,), "true or false, without quotes"
    if isinstance(kind, click.types.IntParamType):
        return (int,), "one whole number, without quotes"
    if isinstance(kind, click.types.FloatParamType):
        return (int, float), "one number, without quotes"
    if isinstance(kind, click.Choice):
        return (str,), f"one of {', '.join(kind.choices)}, in quotes"
    return (str,), "some text, in quotes"


def _nearest(word: str, known: Collection[str]) -> str:
    others = [name for name in known if name != word]
    if close := difflib.get_close_matches(word.lower(), others, n=1):
        return f"Did you mean '{close[0]}'?"
    return f"Choose from {', '.join(sorted(others))}"
