"""Under `bazel coverage`, records the lines that a test runs, in every process that it starts."""

import contextlib
import os
import pathlib
import re
import tempfile
from collections.abc import Iterator

import coverage

# The workers of a job that fails leave through os._exit.
_SETTINGS = """
[run]
data_file = {folder}/data
parallel = true
patch = _exit
disable_warnings = no-data-collected, no-ctracer
include = {files}
"""
# Python imports a module of this name as it starts, from the first place on its path.
_START = """
import contextlib
with contextlib.suppress(ImportError):  # A child may be another Python.
    import coverage
    coverage.process_startup()
"""


def _instrumented() -> dict[str, str]:
    """For the real path of each Python file that Bazel asks about, Bazel's name for it."""
    files = {}
    for name in pathlib.Path(os.environ["COVERAGE_MANIFEST"]).read_text().splitlines():
        path = re.sub("^external/", "../", re.sub("^bazel-out/[^/]+/bin/", "", name))
        if name.endswith(".py") and os.path.exists(path):
            files[os.path.realpath(path)] = name
    return files


def _write_lcov(measured: coverage.Coverage, files: dict[str, str]) -> None:
    with open(os.path.join(os.environ["COVERAGE_DIR"], "distribute.dat"), "w") as output:
        for path, name in files.items():
            _, statements, _, missing, _ = measured.analysis2(path)
            hits = dict.fromkeys(statements, 1) | dict.fromkeys(missing, 0)
            rows = (f"DA:{line},{count}" for line, count in hits.items())
            print(f"SF:{name}", *rows, "end_of_record", sep="\n", file=output)


@contextlib.contextmanager
def recorded() -> Iterator[None]:
    files = _instrumented()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        settings = pathlib.Path(folder, "settings")
        # Brackets in a path would be read as a pattern. With no pattern, all would be included.
        patterns = [re.sub(r"[][,$]", "?", path) for path in files] or [str(settings)]
        settings.write_text(_SETTINGS.format(folder=folder, files="\n  ".join(patterns)))
        pathlib.Path(folder, "sitecustomize.py").write_text(_START)
        os.environ["COVERAGE_PROCESS_START"] = str(settings)
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [folder, os.getenv("PYTHONPATH")]))
        measured = coverage.Coverage(config_file=str(settings))
        with measured.collect():
            yield
        measured.save()
        merged = coverage.Coverage(config_file=str(settings))
        merged.combine()
        _write_lcov(merged, files)
