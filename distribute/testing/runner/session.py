"""The pytest plugin of every process that runs cases: flags, filter, shards and what must fail."""

import fnmatch
import os
import re
import sys
from collections.abc import Generator

import pytest
from absl import flags

from distribute.testing import backends
from distribute.testing.runner import target

# The one target that the command named, which tools/bazel sets beside a --test_filter.
AIM_VARIABLE = "DISTRIBUTE_TEST_AIM"
# The same under Bazel, whatever pytest's settings in the repository or the packages installed.
OPTIONS = (
    "--config-file=/dev/null",
    "--rootdir=.",
    "--confcutdir=.",
    "--disable-plugin-autoload",
    "--import-mode=importlib",
    "--override-ini=consider_namespace_packages=true",
    "--capture=no",
    "--verbose",
    "-ra",
    "-p",
    "no:cacheprovider",
)


def _short(node_id: str) -> str:
    return node_id.partition("::")[2].replace("::", ".")


def matches(node_id: str, test_filter: str) -> bool:
    """Whether Bazel's --test_filter picks a case: parts of Class.method or globs, with commas."""
    name = _short(node_id)
    patterns = [part.strip().replace("::", ".") for part in test_filter.split(",") if part.strip()]
    return not patterns or any(part in name or fnmatch.fnmatchcase(name, part) for part in patterns)


def _is_aimed_at() -> bool:
    """Bazel does not tell a test whether others run too, whose cases a filter may mean."""
    aim, own = (
        re.split("[:/]", os.environ.get(name, ""))[-1] for name in (AIM_VARIABLE, "TEST_TARGET")
    )
    suite = own.removesuffix("_tfrt").removesuffix(f"_{backends.backend().name}")
    return target.run_by_hand() or (bool(aim) and aim in (own, suite))


class Session:
    def __init__(self) -> None:
        self._flags: list[str] = []
        self._fault: str | None = None

    @pytest.hookimpl(tryfirst=True)
    def pytest_load_initial_conftests(self, parser: pytest.Parser, args: list[str]) -> None:
        self._flags = parser.parse_known_and_unknown_args(args)[1]
        args[:] = [arg for arg in args if arg not in self._flags]

    def pytest_configure(self, config: pytest.Config) -> None:
        config.addinivalue_line("filterwarnings", "error")

    @pytest.hookimpl(wrapper=True)
    def pytest_collection_modifyitems(
        self, config: pytest.Config, items: list[pytest.Item]
    ) -> Generator[None, None, None]:
        names = [item.nodeid for item in items]
        yield
        test_filter = os.environ.get("TESTBRIDGE_TEST_ONLY", "")
        if not names:
            self._fault = "this file has no test cases."
        elif _is_aimed_at() and not any(matches(name, test_filter) for name in names):
            some = ", ".join(map(_short, names[:20]))
            self._fault = f"--test_filter={test_filter} matches no case. There are: {some}"
        elif _is_aimed_at() and not items:
            self._fault = "pytest's options, such as -k, leave no case."
        index = int(os.environ.get("TEST_SHARD_INDEX", 0))
        count = int(os.environ.get("TEST_TOTAL_SHARDS", 1))
        chosen = [item for item in items if matches(item.nodeid, test_filter)][index::count]
        config.hook.pytest_deselected(items=list(set(items) - set(chosen)))
        items[:] = chosen

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        # Only now, because importing the test defines its flags.
        if not session.testsfailed:
            try:
                flags.FLAGS([sys.argv[0], *self._flags])
            except flags.Error as error:
                raise pytest.UsageError(f"{error}. It is no option of pytest either.") from None

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        if exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED:
            if self._fault:
                print(f"\nERROR: {self._fault}", file=sys.stderr)
            else:
                session.exitstatus = pytest.ExitCode.OK  # An empty shard, or a filter's doing.
        elif exitstatus == pytest.ExitCode.OK and (fault := _fell_back_to_cpu()):
            print(f"\nERROR: {fault}", file=sys.stderr)
            session.exitstatus = pytest.ExitCode.TESTS_FAILED


def _fell_back_to_cpu() -> str | None:
    """JAX passes over CUDA without an error when it sees no GPU."""
    backend = backends.backend()
    if backend.kind == "cpu" or backend.simulated:
        return None
    try:
        import jax

        found = jax.default_backend()
    except (ImportError, RuntimeError) as error:
        return f"JAX cannot start the {backend.name} backend: {error}"
    return None if found == backend.kind else f"this {backend.name} test ran on the {found}."
