"""The command's options, by task. --help prints them, so nothing here imports onnx."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import Any

import click

from ..base.rules import RULES
from ..execute.protocol import PROVIDER_MODULES
from ..report.wording import printable

_TARGETS = ["onnx", "onnxruntime", "tensorrt", "ncnn", "mmdeploy"]
_TARGETS += ["pnnx", "qnn", "openvino", "opencv", "tvm"]
"""The names in emit/catalogue.py, which --help must not wait for, as it imports onnx."""


class Single(click.Option):
    """An option with one value. It collects them all, as click would keep the last in silence."""

    def __init__(self, name: str, help: str, **details: Any) -> None:
        super().__init__([name], multiple=True, callback=_only_value, help=help, **details)


def _only_value(context: click.Context, option: click.Parameter, values: tuple[Any, ...]) -> Any:
    distinct = list(dict.fromkeys(values))
    if len(distinct) > 1:
        both = printable(f"{distinct[0]} and as {distinct[1]}")
        raise click.UsageError(f"{option.opts[0]} is given as {both}. Choose one")
    return distinct[0] if distinct else None


def shapes(values: Iterable[str]) -> dict[str, tuple[int, ...]]:
    """The lengths for each name in values such as `x=1x128`."""
    found: dict[str, tuple[int, ...]] = {}
    for value in values:
        if not (match := re.fullmatch(r"(.+)=(\d+(?:[xX,]\d+)*)?", value)):
            raise click.BadParameter(f"'{printable(value)}' is not of the form NAME=1x128")
        name, shape = match[1], tuple(map(int, re.findall(r"\d+", match[2] or "")))
        if found.setdefault(name, shape) != shape:
            raise click.BadParameter(f"'{printable(name)}' is given two shapes. Choose one")
    return found


def _switch(name: str, help: str) -> click.Option:
    return click.Option([name], is_flag=True, help=help)


def _repeatable(name: str, help: str, **details: Any) -> click.Option:
    return click.Option([name], multiple=True, help=f"{help} Repeatable.", **details)


def _rule_names(default: bool) -> str:
    names = sorted(rule.name for rule in RULES if rule.default == default)
    return ", ".join(names)


GROUPS: dict[str, list[click.Option]] = {
    "Choose what to fuse": [
        _repeatable("--enable", f"Turn on one of {_rule_names(default=False)}.", metavar="RULE"),
        _repeatable("--disable", f"Turn off one of {_rule_names(default=True)}.", metavar="RULE"),
        _repeatable("--exclude", "Leave the norms whose location matches.", metavar="GLOB"),
        _switch("--approximate", "Also fuse what differs only on zero or constant rows."),
    ],
    "Prepare for a back end": [
        Single(
            "--target", "Who will load the output; onnx by default.", type=click.Choice(_TARGETS)
        ),
        Single(
            "--opset",
            "The output's opset, higher or down to 11. RMSNorm needs 23.",
            type=int,
            metavar="N",
        ),
        _switch("--expand", "Write every norm as primitive operators."),
        Single(
            "--float16",
            "check: is the model right in float16? convert: write float16 wherever it is safe.",
            type=click.Choice(["check", "convert"]),
        ),
    ],
    "Verify the result": [
        Single(
            "--verify",
            "auto (default): each fused site, and the model if it can be judged. "
            "model: both must pass.",
            type=click.Choice(["auto", "sites", "model", "none"]),
        ),
        _repeatable(
            "--provider",
            "Where to verify; cpu by default.",
            type=click.Choice(list(PROVIDER_MODULES)),
        ),
        _repeatable(
            "--inputs",
            "Real samples: .npz, .npy, test_data_set_N, Polygraphy's .json, or a folder.",
            metavar="PATH",
        ),
        _repeatable(
            "--shape",
            "The shape of an input, or the length of a named dimension, for the model check.",
            metavar="NAME=1x128",
            callback=lambda context, option, values: shapes(values),
        ),
        Single("--seed", "The seed of the made-up inputs.", type=int, metavar="N"),
        Single(
            "--tolerance",
            "The largest error allowed, as a share of each channel's largest magnitude.",
            type=float,
            metavar="T",
        ),
    ],
    "Guard a pipeline": [
        _switch("--check", "Write nothing; exit 1 if any IN has something to fuse."),
        _switch("--strict", "Exit 1, writing nothing, if a norm stays decomposed."),
        _repeatable(
            "--accept", "--strict lets the norms whose location matches stay.", metavar="GLOB"
        ),
    ],
    "Report": [
        _repeatable(
            "--report",
            "Write a .json, .md or .html report; - is JSON on standard output.",
            metavar="FILE",
        ),
        _switch("--bench", "Time both models, interleaved."),
        _switch("--quiet", "Print only warnings and errors."),
    ],
}

OPTIONS = {str(option.name): option for group in GROUPS.values() for option in group}
"""By name. Each is also a key of the settings file."""

NEGATIONS = {
    name: click.Option([f"--no-{name}"], is_flag=True, hidden=True)
    for name, option in OPTIONS.items()
    if option.is_flag
}
"""For each switch, the flag that turns it off where a settings file has turned it on."""

SETTINGS = [
    Single(
        "--config",
        "Read this file, and not the nearest lnfuse.toml or pyproject.toml.",
        metavar="FILE",
    ),
    _switch("--no-config", "Read no settings file."),
]


def given(context: click.Context) -> dict[str, Any]:
    """The values of the options that the command line names. The rest have defaults elsewhere."""
    values = {}
    for name in OPTIONS:
        if context.get_parameter_source(name) is click.core.ParameterSource.COMMANDLINE:
            values[name] = context.params[name]
    for name, negation in NEGATIONS.items():
        if context.params[str(negation.name)]:
            if name in values:
                raise click.UsageError(f"--{name} and --no-{name} are both given. Choose one")
            values[name] = False
    return values


def write_help(context: click.Context, formatter: click.HelpFormatter) -> None:
    """A section for each task, and one for the rest."""
    every = [one for one in context.command.get_params(context) if isinstance(one, click.Option)]
    others = [one for one in every if one.name not in OPTIONS]
    groups: dict[str, Sequence[click.Parameter]] = {**GROUPS, "Settings and help": others}
    for heading, options in groups.items():
        rows = [option.get_help_record(context) for option in options]
        with formatter.section(heading):
            formatter.write_dl(list(filter(None, rows)), col_max=20)
