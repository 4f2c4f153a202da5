"""The main program of every dtensor_test target."""

import contextlib
import importlib
import os
import pathlib
import sys

import pytest

from distribute.cluster import import_path
from distribute.testing.runner import hardware, session, target


def main(args: list[str]) -> int:
    os.environ.update(import_path.passed_on(os.environ))
    if pytest.version_tuple < (8, 4):
        sys.exit(f"ERROR: dtensor_test needs pytest 8.4 or later, but has {pytest.__version__}.")
    with contextlib.ExitStack() as stack:
        # Bazel fails a test that leaves this file, as one that calls os._exit(0) does.
        if unfinished := os.environ.pop("TEST_PREMATURE_EXIT_FILE", None):
            pathlib.Path(unfinished).touch()
            stack.callback(os.remove, unfinished)
        if "COVERAGE_MANIFEST" in os.environ:
            # By name, since it is a dependency only under `bazel coverage`.
            lines = importlib.import_module("distribute.testing.runner.lines")
            stack.enter_context(lines.recorded())
        return _run(args)


def _run(args: list[str]) -> int:
    if status_file := os.environ.get("TEST_SHARD_STATUS_FILE"):
        pathlib.Path(status_file).touch()
    test = target.Target.from_bazel(args)
    print(test.banner(), flush=True)
    options = list(session.OPTIONS)
    if xml := os.environ.get("XML_OUTPUT_FILE"):
        options += [f"--junitxml={xml}", f"--override-ini=junit_suite_name={test.name}"]
    if test.workers > 1:
        # By name, so that only tests with workers depend on the launcher.
        plugin = importlib.import_module("distribute.testing.runner.jobs").Jobs(lambda _: [test])
        status = pytest.main([*options, "--noconftest", test.file], plugins=[plugin])
        # The workers fail a file with no cases, so this is an empty shard.
        return 0 if status == pytest.ExitCode.NO_TESTS_COLLECTED else status
    try:
        with test.environment() as environment:
            os.environ.update(environment)
            return pytest.main([*options, test.file, *args], plugins=[session.Session()])
    except hardware.MissingHardwareError as error:
        print(f"ERROR: {error}", file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
