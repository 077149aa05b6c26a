#!/usr/bin/env python3
"""Take out one safeguard at a time, and list those whose loss no test notices.

    mutate.py lnfuse_onnx/files --tests tests/files

A mutant is one of these changes inside a function:
  guard     an `if` that raises, returns, continues or breaks never fires
  operand   one operand of an `and` or an `or` is dropped
  filter    a comprehension's filter is dropped
  call      a statement that calls a check or a clean-up is removed

A temporary copy of the checkout gets a switch at each of these places. The tests run once with no
mutant, which shows the tests in which each safeguard takes effect. Each mutant then runs only
those, cheapest first and up to the first failure, in a fork of the process that collected them.
The test that killed it in an earlier run goes before all others.
The script needs Linux or macOS, and exits with 1 if a mutant survives.
"""

import argparse
import ast
import json
import os
import re
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import pytest

ROOT = Path(__file__).resolve().parent.parent
CHECK_OR_CLEAN_UP = re.compile(
    "assert|check|ensure|expect|need|refuse|require|validate|verify"
    "|chmod|clean|close|discard|flush|fsync|kill|lock|release|remove|rmdir|stop|undo|unlink"
)
MEMORY = 6 << 30
"""The cap on a test process, since a mutant may allocate without end."""

SWITCHES = '''
"""The state of each safeguard, in a mapped file that the tests' child processes share."""
import contextlib, mmap

IDLE, REACHED, USED, RAISED, OFF = range(5)
with open(__file__ + ".state", "r+b") as file:
    state = mmap.mmap(file.fileno(), 0)

def is_on(index):
    state[index] = max(state[index], REACHED)
    return state[index] != OFF

def condition(index, value, neutral):
    with contextlib.suppress(ValueError):  # an array has no truth value
        if bool(value) == neutral:
            return value
    state[index] = USED
    return value

@contextlib.contextmanager
def call(index):
    state[index] = max(state[index], USED)
    try:
        yield
    except Exception:
        state[index] = RAISED
        raise
'''


class Mutant(NamedTuple):
    key: str
    """Its name in the file of results, which does not change when lines move."""
    place: str
    kind: str
    text: str


class Result(NamedTuple):
    """What one test did."""

    passed: bool
    seconds: float
    states: dict[str, int]
    """The state of each safeguard that was reached, by its index."""


class Switcher(ast.NodeTransformer):
    """Adds a switch to each safeguard of one file, and appends its mutant to `mutants`."""

    def __init__(self, path: Path, mutants: list[Mutant]) -> None:
        self.path, self.mutants = path, mutants
        self.functions: list[str] = []
        self.repeats: Counter[str] = Counter()
        self.source = path.read_text(encoding="utf-8")

    def rewrite(self) -> None:
        tree = self.visit(ast.parse(self.source))
        after_future = sum(
            isinstance(node, ast.Expr) or getattr(node, "module", "") == "__future__"
            for node in tree.body[:2]
        )
        tree.body.insert(after_future, ast.parse("import _switches").body[0])
        self.path.write_text(ast.unparse(tree), encoding="utf-8")

    def register(self, node: ast.expr, kind: str) -> int:
        text = " ".join((ast.get_source_segment(self.source, node) or "").split())
        name = f"{self.path} {'.'.join(self.functions)} {kind} {text}"
        self.repeats[name] += 1
        key = f"{name} #{self.repeats[name]}"
        self.mutants.append(Mutant(key, f"{self.path}:{node.lineno}", kind, text))
        return len(self.mutants) - 1

    def switched(self, node: ast.expr, kind: str, neutral: bool) -> ast.expr:
        """An expression that gives `neutral` in the mutant, and the node's value otherwise."""
        if not self.functions:  # it is evaluated on import, before the fork
            return node
        index = self.register(node, kind)
        watched = f"_switches.condition({index}, ({ast.unparse(node)}), {neutral})"
        text = f"{watched} if _switches.is_on({index}) else {neutral}"
        return ast.parse(text, mode="eval").body

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        self.functions.append(node.name)
        self.generic_visit(node)
        self.functions.pop()
        return node

    def visit_Assert(self, node: ast.Assert) -> ast.AST:
        return node  # it narrows a type, and never fires

    def visit_If(self, node: ast.If) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.body[-1], ast.Raise | ast.Return | ast.Continue | ast.Break):
            node.test = self.switched(node.test, "guard", False)
        return node

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        self.generic_visit(node)
        neutral = isinstance(node.op, ast.And)
        node.values = [
            value if is_literal(value) else self.switched(value, "operand", neutral)
            for value in node.values
        ]
        return node

    def visit_comprehension(self, node: ast.comprehension) -> ast.AST:
        self.generic_visit(node)
        node.ifs = [self.switched(test, "filter", True) for test in node.ifs]
        return node

    def visit_Expr(self, node: ast.Expr) -> ast.AST:
        called = ast.unparse(node.value.func) if isinstance(node.value, ast.Call) else ""
        self.generic_visit(node)
        if not (self.functions and CHECK_OR_CLEAN_UP.search(called.split(".")[-1])):
            return node
        index = self.register(node.value, "call")
        text = f"if _switches.is_on({index}):\n with _switches.call({index}): {ast.unparse(node)}"
        return ast.parse(text).body[0]


def is_literal(node: ast.expr) -> bool:
    """Whether an operand is a default, like that of `x or 0`, and so no condition."""
    return isinstance(node, ast.Constant | ast.Tuple | ast.List | ast.Dict)


class Runner:
    """A pytest plugin that runs the collected tests against each mutant."""

    def __init__(self, mutants: list[Mutant], arguments: argparse.Namespace) -> None:
        import _switches

        self.switches, self.mutants, self.arguments = _switches, mutants, arguments
        self.sound: set[pytest.Item] = set()
        known = arguments.results.exists()
        self.outcomes: dict[str, str] = json.loads(arguments.results.read_text()) if known else {}

    def pytest_report_teststatus(self) -> tuple[str, str, str]:
        return "", "", ""  # no dots

    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        if session.testsfailed:
            pytest.exit("the tests cannot be collected")
        print(f"running {len(session.items)} tests with no mutant", flush=True)
        results = self.run(dict.fromkeys(session.items, 0.0), None)
        if len(results) < len(session.items):
            pytest.exit(f"{session.items[len(results)].nodeid} crashed with no mutant")
        baseline = {}
        for item, result in zip(session.items, results, strict=True):
            if result.passed:
                baseline[item] = result
            else:
                print(f"left out, as it fails with no mutant: {item.nodeid}")
        for index, mutant in enumerate(self.mutants):
            if self.is_due(self.outcomes.get(mutant.key)):
                outcome = self.outcomes[mutant.key] = self.judge(index, baseline)
                self.arguments.results.write_text(json.dumps(self.outcomes, indent=0))
                print(f"{index + 1}/{len(self.mutants)} {mutant.place} {outcome}", flush=True)
        return True

    def is_due(self, earlier: str | None) -> bool:
        if earlier is None:
            return True
        if self.arguments.survivors:
            return earlier.startswith("survived")
        return not self.arguments.resume

    def judge(self, index: int, baseline: dict[pytest.Item, Result]) -> str:
        """The outcome of one mutant. Tests in which a removed call raised come first."""
        key = str(index)
        reaching = [item for item, result in baseline.items() if key in result.states]
        using = [item for item in reaching if baseline[item].states[key] >= self.switches.USED]
        # An operand that decides nothing may still raise, or be the value of its expression.
        tests, earlier = using or reaching, self.outcomes.get(self.mutants[index].key, "")
        tests.sort(key=lambda item: (-baseline[item].states[key], baseline[item].seconds))
        tests.sort(key=lambda item: not earlier.endswith(item.nodeid))
        starts = accumulate((baseline[item].seconds for item in tests), initial=0.0)
        chosen = {
            item: 30 + 10 * baseline[item].seconds
            for item, start in zip(tests, starts, strict=False)
            if start < self.arguments.seconds
        }
        results = self.run(chosen, index)
        passed = sum(result.passed for result in results)
        if passed == len(chosen):
            ran = f"{len(chosen)} of {len(tests)} tests ran"
            return f"survived: {ran if using else 'it takes effect in no test'}"
        killer = tests[passed]
        if not self.passes_alone(killer):
            print(f"left out, as it fails by itself with no mutant: {killer.nodeid}")
            del baseline[killer]
            return self.judge(index, baseline)
        how = "" if len(results) > passed else "a hang or a crash in "
        return f"killed by {how}{killer.nodeid}"

    def passes_alone(self, item: pytest.Item) -> bool:
        """Whether a test passes with no mutant, and with no other test before it."""
        if item not in self.sound and any(result.passed for result in self.run({item: 0}, None)):
            self.sound.add(item)
        return item in self.sound

    def run(self, timeouts: dict[pytest.Item, float], mutant: int | None) -> list[Result]:
        """Run the tests in a fork, and give the results of those that ended."""
        with tempfile.TemporaryFile("w+", buffering=1) as journal:
            if not (child := os.fork()):
                try:
                    os.setsid()
                    items = list(timeouts)
                    for item, following in zip(items, [*items[1:], None], strict=True):
                        signal.alarm(int(timeouts[item]))
                        result = self.run_test(item, following, mutant)
                        print(json.dumps(result), file=journal)
                        if mutant is not None and not result.passed:
                            break
                finally:
                    os._exit(0)
            try:
                os.waitpid(child, 0)
            finally:
                with suppress(OSError):
                    os.killpg(child, signal.SIGKILL)  # the worker, and whatever else it started
            journal.seek(0)
            return [Result(*json.loads(line)) for line in journal]

    def run_test(
        self, item: pytest.Item, following: pytest.Item | None, mutant: int | None
    ) -> Result:
        state = self.switches.state
        state[:] = bytes(self.switches.OFF * (index == mutant) for index in range(len(state)))
        failures, start = item.session.testsfailed, time.perf_counter()
        item.ihook.pytest_runtest_protocol(item=item, nextitem=following)
        seconds = time.perf_counter() - start
        states = {str(index): value for index, value in enumerate(state[:]) if value}
        return Result(item.session.testsfailed == failures, seconds, states)


def copy_checkout(folder: Path) -> None:
    command = ["git", "ls-files", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(command, cwd=ROOT, text=True).splitlines():
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)


def add_switches(paths: list[Path]) -> list[Mutant]:
    """Rewrite these files and folders of the copy, and give their mutants."""
    mutants: list[Mutant] = []
    files = {file for path in paths for file in (path.rglob("*.py") if path.is_dir() else [path])}
    for file in sorted(files):
        Switcher(file, mutants).rewrite()
    Path("_switches.py").write_text(SWITCHES)
    Path("_switches.py.state").write_bytes(bytes(len(mutants) + 1))
    return mutants


def summarise(mutants: list[Mutant], outcomes: dict[str, str]) -> int:
    """Print the survivors and the counts, and give the number of survivors."""
    survivors = [mutant for mutant in mutants if outcomes[mutant.key].startswith("survived")]
    for mutant in survivors:
        print(f"{mutant.place}: {mutant.kind} `{mutant.text}` {outcomes[mutant.key]}")
    lost = Counter(mutant.kind for mutant in survivors)
    for kind, count in Counter(mutant.kind for mutant in mutants).items():
        print(f"{kind}: {count} mutants, {count - lost[kind]} killed, {lost[kind]} survived")
    total = len(mutants)
    print(f"total: {total} mutants, {total - len(survivors)} killed, {len(survivors)} survived")
    return len(survivors)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("paths", nargs="+", type=Path, help="the source files or folders to mutate")
    add("--tests", nargs="+", default=["tests"], help="the tests to choose from; by default, all")
    add("--seconds", type=float, default=10, help="the test time that a mutant gets (10)")
    add("--results", type=Path, default=ROOT / "build" / "mutants.json", help="the outcomes' file")
    add("--resume", action="store_true", help="skip the mutants that have an outcome")
    add("--survivors", action="store_true", help="skip the mutants that were killed")
    arguments = parser.parse_args()
    for path in arguments.paths:
        if not (path.exists() and path.resolve().is_relative_to(ROOT)):
            parser.error(f"{path} is not in {ROOT}")
    arguments.paths = [path.resolve().relative_to(ROOT) for path in arguments.paths]
    arguments.results = arguments.results.resolve()
    return arguments


def main() -> None:
    arguments = parse_arguments()
    arguments.results.parent.mkdir(parents=True, exist_ok=True)
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, resource.getrlimit(resource.RLIMIT_DATA)[1]))
    with tempfile.TemporaryDirectory(prefix="lnfuse-mutants-") as folder:
        copy = Path(folder, "checkout")
        copy_checkout(copy)
        os.chdir(copy)
        sys.path.insert(0, str(copy))
        os.environ.update(PYTHONPATH=str(copy), TMPDIR=folder)
        tempfile.tempdir = folder  # what a mutant leaves behind goes with the copy
        runner = Runner(add_switches(arguments.paths), arguments)
        options = ["-qq", "--tb=line", "-m", "not corpus and not hub", f"--basetemp={folder}/tests"]
        if pytest.main([*options, *arguments.tests], [runner]):
            sys.exit(2)
    sys.exit(summarise(runner.mutants, runner.outcomes) > 0)


if __name__ == "__main__":
    main()
