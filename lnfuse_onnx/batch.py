"""Run the pipeline over files and folders, and write all of the results or none."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx

from . import __version__
from .errors import LnfuseError, first_line
from .files import folder
from .files.load import Source, load, sha256
from .files.save import save
from .files.staging import Staging, check_replaceable, same_entry
from .options import Options
from .pipeline import Progress, process
from .report import formats, record
from .report.record import Report
from .verify import runtime


def preamble() -> Report:
    versions = {"lnfuse": __version__, "onnx": onnx.__version__, "onnxruntime": runtime.version}
    return {
        "schema_version": record.SCHEMA_VERSION,
        "versions": versions | {"numpy": np.__version__},
    }


class Batch:
    """`destination` is a file for one file, a folder for one folder, or None to write no model."""

    def __init__(
        self,
        sources: Sequence[Path],
        destination: Path | None,
        options: Options,
        progress: Progress,
        hashes: bool = True,
    ) -> None:
        self.sources, self.destination = sources, destination
        self.options, self.progress = options, progress
        self.many = len(sources) > 1 or os.path.isdir(sources[0])  # noqa: PTH112 (it never raises)
        self.hashes = hashes
        """Whether the report gets the files' hashes. They take as long as writing the model."""
        self.errors: list[LnfuseError] = []
        self.last: Source | None = None
        """The fused form of the last model."""

    def run(self) -> Report:
        """The report. If any model stops the run, its error is raised and carries the report."""
        with Staging() as staging:
            with guarded(None):
                start(self.options, [*self.sources, *filter(None, [self.destination])])
                jobs = list(self._jobs(staging))
            records = [self._one(source, destination, staging) for source, destination in jobs]
            if self.errors:
                for entry in records:
                    entry["output"] = None
            report = preamble() | {"models": records} if self.many else records[0]
            if not self.errors:
                stage_reports(report, self.options, staging)
                staging.commit()
                return report
        worst = max(self.errors, key=lambda error: error.exit_status)
        worst.report = report
        try:
            write_reports(report, self.options)  # or an earlier run's would still say "passed"
        except LnfuseError as error:  # the first error is the one that the status is for
            records[-1]["error"] = "; ".join(filter(None, [records[-1].get("error"), str(error)]))
        raise worst

    def _jobs(self, staging: Staging) -> Iterator[tuple[Path, Path | None]]:
        destination = self.destination
        for source in self.sources:
            if not source.is_dir():
                if destination:
                    check_replaceable(destination)
                yield source, destination
                continue
            models, others = folder.contents(source)
            if destination:
                folder.check_destination(source, destination)
                if self._carries():
                    folder.check_overwrites([*models, *others], source, destination)
                    folder.carry(others, source, destination, staging)
            yield from ((m, destination and destination / m.relative_to(source)) for m in models)

    def _carries(self) -> bool:
        destination = self.destination
        return bool(
            self.many and destination and destination.resolve() != self.sources[0].resolve()
        )

    def _hash(self, path: Path) -> str | None:
        return sha256(path) if self.hashes else None

    def _one(self, path: Path, destination: Path | None, staging: Staging) -> Report:
        report: Report = preamble() | {"input": {"path": str(path), "sha256": None}, "output": None}
        try:
            with guarded(path), ThreadPoolExecutor(1) as pool:
                self.progress(f"reading {path}")
                source = load(path)
                digest = pool.submit(self._hash, path)
                done = process(source, self.options, self.progress, self.many)
                report |= done.report
                report["input"]["sha256"] = digest.result()
                if done.objection:
                    raise done.objection
                if destination and not self.errors:
                    self.progress(f"writing {destination}")
                    written = save(
                        source, done.model, destination, staging, carried=self._carries()
                    )
                    report["output"] = {"path": str(destination), "sha256": self._hash(written)}
                self.last = Source(done.model, source.weights)
        except LnfuseError as error:
            report["error"] = str(error)
            self.errors.append(error)
        return report


def start(options: Options, models: Sequence[Path] = ()) -> None:
    """Refuse what would only fail after the work is done."""
    for path in map(Path, options.report):
        formats.renderer(path)
        check_replaceable(path)
        if any(same_entry(path, model) for model in models):
            raise LnfuseError(f"{path} is both a model and a report. Name another report")
    for provider in options.provider:
        runtime.require(provider)


def stage_reports(report: Report, options: Options, staging: Staging) -> None:
    for path in map(Path, options.report):
        staging.write(path, [formats.renderer(path)(report).encode()])


def write_reports(report: Report, options: Options) -> None:
    with Staging() as staging:
        stage_reports(report, options, staging)
        staging.commit()


@contextlib.contextmanager
def guarded(path: Path | None) -> Iterator[None]:
    """Turn whatever goes wrong into an LnfuseError that names the file."""
    name = f"{path}: " if path else ""
    try:
        yield
    except LnfuseError as error:
        error.args = (f"{name}{error}",)
        raise
    except OSError as error:
        other = f"{error.filename}: " if error.filename and str(error.filename) != str(path) else ""
        cause = error.strerror or first_line(error)
        raise LnfuseError(f"{name}{other}{cause}. Check the path and its permissions") from error
    except MemoryError as error:
        raise LnfuseError(
            f"{name}out of memory. Try --verify sites, or else --verify none"
        ) from error
    except Exception as error:
        if os.environ.get("LNFUSE_DEBUG"):
            raise
        raise LnfuseError(
            f"{name}internal error ({type(error).__name__}: {first_line(error)}). The model may be "
            "malformed; if onnx.checker accepts it, report this with LNFUSE_DEBUG=1 set"
        ) from error
