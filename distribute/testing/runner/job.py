"""Runs a target's cases in processes of their own, and merges what the workers report."""

import dataclasses
import json
import os
import pathlib
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal

import pytest

from distribute.cluster import terminal
from distribute.testing.runner import target, worker

_LOG_LINES = 100
# How faulthandler starts its report.
_TIMED_OUT = re.compile(r"Timeout \(\d+:\d\d:[\d.]+\)!")
_LAUNCHER_SAYS = re.compile(r"^distribute launch: (.*)", re.MULTILINE)

Reports = list[pytest.TestReport]


def synthetic(
    node_id: str, outcome: Literal["passed", "failed", "skipped"], text: str = ""
) -> Reports:
    """The reports of a case whose outcome the runner decided."""
    file, _, name = node_id.partition("::")
    location = (file, None, name.replace("::", ".") or file)
    longrepr = (file, 0, text) if outcome == "skipped" else text or None
    return [
        pytest.TestReport(node_id, location, {}, outcome, longrepr, "call"),
        pytest.TestReport(node_id, location, {}, "passed", None, "teardown"),
    ]


@dataclasses.dataclass
class _Result:
    """What one job left behind."""

    file: str
    status: int
    # Each case, with its pattern if it should end the job.
    cases: dict[str, str | None]
    # For each worker, the reports of each case.
    reports: list[dict[str, Reports]]
    logs: list[str]
    launcher_says: list[str]

    @property
    def timed_out(self) -> bool:
        return any(_TIMED_OUT.search(log) for log in self.logs)

    def _with_logs(self, reports: Reports, first: int = 0) -> Reports:
        order = sorted(range(len(self.logs)), key=lambda index: index != first)
        for index in order:
            tail = "\n".join(self.logs[index].splitlines()[-_LOG_LINES:])
            for report in reports:
                if report.failed:
                    report.sections.append((f"the end of worker {index}'s log", tail))
        return reports

    def failure(self, node_id: str, text: str) -> Reports:
        ending = " ".join(self.launcher_says) or f"the exit status was {self.status}."
        if self.timed_out:
            ending = "it reached its time limit. The logs have the stacks."
        blamed = re.search(r"workers? (\d+)[\d, ]* (?:exited|died)", ending)
        reports = synthetic(node_id, "failed", f"{text}: {ending}")
        return self._with_logs(reports, int(blamed[1]) if blamed else 0)

    def _finished(self, node_id: str) -> bool:
        return all(
            any(report.when == "teardown" for report in record.get(node_id, ()))
            for record in self.reports
        )

    def merged(self) -> Iterator[Reports]:
        """One outcome for each ordinary case. A case that fails in any worker has failed."""
        several, stopped = len(self.reports) > 1, False
        for node_id in (case for case, pattern in self.cases.items() if pattern is None):
            failures = [
                (report.stop, index)
                for index, record in enumerate(self.reports)
                for report in record.get(node_id, ())
                if report.failed
            ]
            if failures and several:
                first, stopped = min(failures)[1], True
                reports = self.reports[first][node_id]
                reports[-1].sections.append((f"worker {first} failed first", ""))
                yield self._with_logs(reports, first) + synthetic(node_id, "passed")[1:]
            elif self._finished(node_id):
                yield self._with_logs(self.reports[0][node_id])
            elif stopped:
                yield synthetic(
                    node_id, "skipped", "not run, because an earlier case ended the job"
                )
            else:
                stopped = True
                yield self.failure(node_id, "The job ended during this case")
        failed = any(report.failed for each in self.reports[0].values() for report in each)
        if self.status and not (stopped or failed):
            yield self.failure(self.file, "The test failed outside its cases")

    def judged(self, node_id: str, pattern: str) -> Reports:
        """The outcome of an `ends_job` case."""
        own = [report for record in self.reports for report in record.get(node_id, ())]
        if not self.status and any(report.skipped for report in own):
            return self.reports[0][node_id]
        if not self.status:
            return self.failure(node_id, "This case should have ended the job, but did not")
        if self.timed_out:
            return self.failure(node_id, "The job should have ended by itself")
        # A failed case's traceback quotes its source, which holds the pattern itself.
        raised = [getattr(report.longrepr, "reprcrash", None) for report in own if report.failed]
        printed = [log.partition(worker.TRACEBACK_HEADING)[0] for log in self.logs]
        texts = [*printed, *(crash.message for crash in raised if crash)]
        if not any(re.search(pattern, text) for text in texts):
            return self.failure(node_id, f"No worker said anything like {pattern!r}")
        return synthetic(node_id, "passed")


def _run_job(
    config: pytest.Config,
    test: target.Target,
    environment: Mapping[str, str],
    arguments: Sequence[str],
    logs: pathlib.Path,
) -> _Result:
    logs.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-u", "-m", worker.__name__, folder, *arguments]
        console = logs / "worker-0.log"
        if test.workers > 1:
            launcher = [sys.executable, "-m", f"{__package__}.launch", str(test.workers), str(logs)]
            command, console = [*launcher, *command], pathlib.Path(folder, "console")
            command.append(f"--pdbcls={terminal.DEBUGGER}:Debugger")
            environment = terminal.variables() | dict(environment)
        with console.open("w") as output:
            status = subprocess.call(
                command,
                cwd=config.rootpath,
                env=os.environ | dict(environment),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        says = console.read_text(errors="replace")
        result = _Result(test.file, status, {}, [], [], _LAUNCHER_SAYS.findall(says))
        for index in range(test.workers):
            log, record = (
                logs / f"worker-{index}.log",
                worker.record_file(pathlib.Path(folder), index),
            )
            result.logs.append(log.read_text(errors="replace") if log.exists() else says)
            result.reports.append({})
            # The last line is unfinished if the worker was killed as it wrote.
            for line in record.read_text().split("\n")[:-1] if record.exists() else ():
                entry = json.loads(line)
                result.cases |= entry.get("cases", {})
                if data := entry.get("report"):
                    report = config.hook.pytest_report_from_serializable(config=config, data=data)
                    if isinstance(report.longrepr, list):
                        report.longrepr = tuple(report.longrepr)
                    result.reports[index].setdefault(report.nodeid, []).append(report)
    return result


def run(
    config: pytest.Config, test: target.Target, selection: Sequence[str], logs: pathlib.Path
) -> Iterator[Reports]:
    """Yields the reports of each case that pytest's arguments `selection` pick."""
    with test.environment() as environment:
        deadline = time.monotonic() + test.timeout_seconds

        def start(only: str, folder: pathlib.Path) -> _Result:
            seconds = str(max(deadline - time.monotonic(), 1))
            return _run_job(config, test, environment, [seconds, only, *selection], folder)

        result = start("", logs)
        yield from result.merged()
        for node_id, pattern in result.cases.items():
            if pattern is not None:
                name = re.sub(r"\W+", "_", node_id.partition("::")[2])[:200]
                yield start(node_id, logs / name).judged(node_id, pattern)
