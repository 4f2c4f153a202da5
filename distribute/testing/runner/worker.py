"""One process of a job: runs a file's cases in step with the others, and records what happens.

Usage: python -m distribute.testing.runner.worker FOLDER SECONDS CASE PYTEST_ARGUMENTS...
CASE is one `ends_job` case to run, or empty for all the others.
"""

import faulthandler
import json
import os
import pathlib
import sys
import time
from collections.abc import Generator
from typing import Any

import pytest

from distribute.testing import workers
from distribute.testing.runner import session, target

TRACEBACK_HEADING = "This worker failed the case, and stops the job:"


def record_file(folder: pathlib.Path, worker: int) -> pathlib.Path:
    """Has a line of JSON for the list of cases and for each report."""
    return folder / f"record-{worker}.jsonl"


class Recorder:
    def __init__(self, folder: pathlib.Path, only: str) -> None:
        self._folder, self._only = folder, only
        self._finished, self._failed = 0, False

    def _write(self, **entry: Any) -> None:
        with record_file(self._folder, workers.worker_id()).open("a") as file:
            print(json.dumps(entry, default=repr), file=file)

    def pytest_configure(self, config: pytest.Config) -> None:
        self._config = config

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(
        self, items: list[pytest.Item]
    ) -> Generator[None, None, None]:
        yield
        patterns = {
            item.nodeid: getattr(getattr(item, "obj", None), workers.ENDS_JOB_ATTRIBUTE, None)
            for item in items
        }
        self._write(cases=patterns)
        if self._only:
            items[:] = [item for item in items if item.nodeid == self._only]
        else:
            items[:] = [item for item in items if patterns[item.nodeid] is None]

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        hook = self._config.hook
        self._write(report=hook.pytest_report_to_serializable(config=self._config, report=report))
        if report.failed and workers.num_workers() > 1:
            print(f"\n{TRACEBACK_HEADING}\n{report.longreprtext}", flush=True)
            self._failed = True
            if not self._config.option.usepdb:
                self._stop_if_failed()

    def _stop_if_failed(self) -> None:
        # The others may be waiting for this one, and so may JAX's handlers at exit.
        if self._failed:
            os._exit(1)

    @pytest.hookimpl(trylast=True)
    def pytest_exception_interact(self) -> None:
        """Comes after the debugger of --pdb."""
        self._stop_if_failed()

    def pytest_runtest_logfinish(self) -> None:
        self._stop_if_failed()
        # Through files, because a test need not have joined a cluster.
        self._finished += 1
        marks = [self._folder / f"done-{self._finished}-{n}" for n in range(workers.num_workers())]
        marks[workers.worker_id()].touch()
        while not all(mark.exists() for mark in marks):
            time.sleep(0.002)


def main(folder: str, seconds: str, only: str, *args: str) -> int:
    faulthandler.enable()
    faulthandler.dump_traceback_later(float(seconds), exit=True)
    if workers.num_workers() > 1:
        index = json.loads(os.environ["TF_CONFIG"])["task"]["index"]
        os.environ[workers.ID_VARIABLE] = str(index)
        # absl empties a case's folder when it makes it, so workers cannot share one.
        os.environ["TEST_TMPDIR"] = os.path.join(os.environ["TEST_TMPDIR"], f"worker-{index}")
        os.makedirs(os.environ["TEST_TMPDIR"], exist_ok=True)
    # pytest's own faulthandler would cancel the time limit at the first failure.
    options = [*session.OPTIONS, "-p", "no:faulthandler", *args]
    if target.FILE_VARIABLE not in os.environ:  # A checkout's conftest.py is what started this.
        options.append("--noconftest")
    return pytest.main(options, plugins=[session.Session(), Recorder(pathlib.Path(folder), only)])


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
