"""The command. It parses, calls the pipeline and prints; onnx is imported only once it must be."""

from __future__ import annotations

import contextlib
import errno
import gc
import os
import shutil
import signal
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TextIO

import click

from . import __version__, flags
from .base import signals
from .base.errors import LnfuseError
from .configuration import Configuration
from .report import formats, record, terminal, wording
from .report.record import Report
from .report.wording import printable
from .runtimes import worker


class _Command(click.Command):
    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        flags.write_help(ctx, formatter)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        """Run as the whole of a process. A caller that lives on, like CliRunner, uses `main`."""
        signals.install(signals.current_stop())
        _open_closed_streams()
        try:
            return self.main(*arguments, **options)
        finally:
            signals.install(signal.SIG_IGN)  # Python drops any other handler as it shuts down


def _open_closed_streams() -> None:
    """Or the next file that is opened takes a stream's number, and libraries print into it."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            stream = Path(os.devnull).open(mode)  # noqa: SIM115 (it lasts as long as the process)
            os.set_inheritable(stream.fileno(), True)
            setattr(sys, name, stream)


@click.command(
    cls=_Command,
    params=[*flags.OPTIONS.values(), *flags.SETTINGS],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog="Exit status: 0 done; 1 --check or --strict objects; 2 bad usage, unusable input, or "
    "the run could not finish; 3 verification failed. On any but 0, OUT is as it was.",
)
@click.argument("paths", metavar="IN [OUT]", nargs=-1, required=True)
@click.version_option(__version__, message="lnfuse %(version)s")
@click.pass_context
def main(
    context: click.Context, /, paths: tuple[str, ...], config: str | None, no_config: bool, **_: Any
) -> None:
    """Fuse the decomposed normalisations in an ONNX model, and verify the result.

    \b
    Examples:
      lnfuse model.onnx fused.onnx                 fuse, verify and write
      lnfuse export/ fused/ --target tensorrt      prepare a folder for a back end
      lnfuse --check --strict a.onnx b.onnx        exit 1 if any norm is decomposed

    IN and OUT are models or folders. Without OUT, lnfuse only reports.
    """
    try:
        configuration = _configuration(config, no_config, flags.given(context))
    except LnfuseError as error:
        _say(f"lnfuse: {printable(error)}\n", sys.stderr)
        sys.exit(error.exit_status)
    check, quiet = (configuration.of_the_run(key, False) for key in ("check", "quiet"))
    if check and len(paths) == 2 and "check" not in configuration.command_line:
        raise click.UsageError(
            f"{configuration.path} sets 'check', which writes no OUT. Give --check to check both "
            "paths, or remove the key"
        )
    sources, destination = _sources_and_destination(paths, check)
    reports = configuration.of_the_run("report", ())
    stop = signals.current_stop()
    with signals.handled(stop):
        printer = _Printer(as_json="-" in reports, quiet=quiet, check=check)
        status, found, errors = _run(sources, destination, configuration, printer, stop)
        status = max(status, printer.after(found, errors))
    if check and found and record.with_fusions(found):
        status = status or 1
    sys.exit(status)


def _configuration(named: str | None, is_off: bool, given: dict[str, Any]) -> Configuration:
    if is_off and named is not None:
        raise click.UsageError("--config and --no-config are both given. Choose one")
    configuration = Configuration() if is_off else Configuration.load(named)
    if configuration.shared.get("check"):  # so its `verify` and `report` are meant for checks
        configuration.shared.setdefault("verify", "none")
    elif given.get("check"):  # it is quick, and must not replace the reports of a real run
        given = {"verify": "none", "report": ()} | given
    configuration.command_line = given
    return configuration


def _sources_and_destination(paths: tuple[str, ...], check: bool) -> tuple[list[Path], Path | None]:
    if not check and len(paths) > 2:
        raise click.UsageError("give IN and at most one OUT; only --check takes more paths")
    if "" in paths:
        raise click.UsageError("a path is empty")
    sources = [Path(path) for path in (paths if check else paths[:1])]
    destination = Path(paths[1]) if len(paths) > len(sources) else None
    if destination and paths[1].endswith(("/", os.sep)) and sources[0].suffix.lower() == ".onnx":
        raise click.UsageError("IN is a model and OUT is a folder. Name a file")
    return sources, destination


class _Printer:
    """JSON is a result, so it goes out while its failure can still leave OUT as it was.

    The summary and the errors only tell of what has happened, and cannot change the exit status.
    """

    def __init__(self, as_json: bool, quiet: bool, check: bool) -> None:
        self.as_json, self.quiet, self.check = as_json, quiet, check
        self._printed = False

    def json(self, report: Report) -> None:
        """Print the report, if it was asked for and is not out yet."""
        if not self.as_json or self._printed:
            return
        self._printed = True
        error = _say(formats.as_json(report), sys.stdout)
        if error and error.errno not in (errno.EPIPE, errno.EBADF):  # a reader is free to leave
            raise LnfuseError(
                f"cannot write the report to standard output: {error.strerror}. Check where it "
                "leads, and the free space"
            )

    def after(self, report: Report | None, errors: list[str]) -> int:
        """Print what is left to say. Gives a status if the JSON of a failed run is lost."""
        status = 0
        if report and self.as_json:
            try:
                self.json(report)
            except LnfuseError as lost:
                status, errors = lost.exit_status, [*errors, str(lost)]
        has_summary = not (self.as_json or self.quiet)
        if report and has_summary:
            _say(terminal.render(report, _colours(sys.stdout)), sys.stdout)
        if report and self.quiet:
            errors = [*terminal.complaints(report, self.check), *errors]
        for error in errors:
            _say(f"lnfuse: {printable(error)}\n", sys.stderr)
        if report and has_summary and "models" in report:
            _say(f"{wording.total(report, self.check)}\n", sys.stdout)
        return status


def _run(
    sources: list[Path],
    destination: Path | None,
    configuration: Configuration,
    printer: _Printer,
    stop: signals.Stop,
) -> tuple[int, Report | None, list[str]]:
    def announce(report: Report) -> None:
        progress("")
        printer.json(report)
        stop.last_chance()

    try:
        with _session() as progress:
            worker.current()  # it starts while we import onnx
            from .batch import Batch
            from .options import Options

            options = Options(report=configuration.reports())
            hashes = printer.as_json or bool(options.report)
            batch = Batch(sources, destination, options, progress, hashes, configuration)
            try:
                stop.allow()  # no sooner: an exception inside a library's import can crash it
                return 0, batch.run(announce), []
            finally:
                stop.forbid()
    except LnfuseError as error:
        models = record.models(error.report) if error.report else []
        errors = [model["error"] for model in models if "error" in model]
        return error.exit_status, error.report, errors or [str(error)]
    except KeyboardInterrupt:
        return LnfuseError.exit_status, None, ["interrupted"]


@contextlib.contextmanager
def _session() -> Iterator[Callable[[str], None]]:
    """Show progress on a terminal, and collect garbage less often."""

    def progress(message: str) -> None:
        if sys.stderr.isatty() and os.environ.get("TERM") != "dumb":
            width = shutil.get_terminal_size().columns - 1
            _say(f"\r{printable(message)[:width]:<{width}}\r", sys.stderr)

    thresholds = gc.get_threshold()
    gc.set_threshold(200_000)  # a large graph is millions of objects, and few are garbage
    try:
        yield progress
    finally:
        gc.set_threshold(*thresholds)
        progress("")


def _colours(stream: TextIO) -> bool:
    return stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def _say(text: str, stream: TextIO) -> OSError | None:
    """Write the text, and give the error if that fails."""
    encoding = getattr(stream, "encoding", None) or "utf-8"
    try:
        stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        stream.flush()
    except OSError as error:
        with Path(os.devnull).open("wb") as nowhere:  # or Python fails on the rest as it exits
            os.dup2(nowhere.fileno(), stream.fileno())
        return error
    return None
