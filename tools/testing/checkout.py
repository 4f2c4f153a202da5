"""Lets plain pytest run a checkout's tests as their BUILD files declare them."""

import contextlib
import os
import pathlib
from collections.abc import Iterator, Mapping
from typing import Any

import pytest

from distribute.testing import backends
from distribute.testing.runner import hardware, jobs, session, target
from tools import build_files

# Bazel's time limits.
_SECONDS = {"short": 60, "moderate": 300, "long": 900, "eternal": 3600}
_TIMEOUTS = {"small": "short", "medium": "moderate", "large": "long", "enormous": "eternal"}


def _rules(build: pathlib.Path) -> Iterator[dict[str, Any]]:
    for kind, rule in build_files.read(build):
        if kind == "dtensor_test":
            yield rule
        elif kind == "cpu_test":
            srcs = [f"{rule['name']}.py"]
            yield rule | {"srcs": srcs, "disable": ["gpu", "tpu"], "disable_tfrt": ["cpu"]}


def _test_file(rule: Mapping[str, Any]) -> str:
    srcs = rule["srcs"]
    file = rule.get("main") or (srcs[0] if len(srcs) == 1 else f"{rule['name']}.py")
    return str(file).removeprefix(":")


def _why_not(
    rule: Mapping[str, Any], backend: backends.Backend, twin: bool, named: bool
) -> str | None:
    """As under Bazel, a disabled or manual target runs only when it is asked for by name."""
    name, workers = backend.name, rule.get("workers", 1)
    if name not in (*build_files.DEFAULT_BACKENDS, *rule.get("additional_backends", ())):
        return f"its dtensor_test has no {name} target"
    real = backend.kind != "cpu" and not backend.simulated
    if real and 0 < (fit := hardware.max_workers(backend)) < workers:
        return f"needs {workers} workers on {name}, and this host can run {fit}"
    if named:
        return None
    lists = [] if name in rule.get("enable", ()) else [rule.get("disable", ())]
    for disabled in [*lists, rule.get("disable_tfrt", ()) if twin else ()]:
        if name in disabled:
            reason = f": {disabled[name]}" if isinstance(disabled, dict) else ""
            return f"its dtensor_test disables this backend{reason}"
    tags = [*rule.get("tags", ()), *rule.get("backend_tags", {}).get(name, ())]
    return "tagged manual: name the file to run it" if "manual" in tags else None


def _named_files(config: pytest.Config) -> list[pathlib.Path]:
    arguments = config.getoption("file_or_dir")
    return [pathlib.Path(os.path.abspath(argument.partition("::")[0])) for argument in arguments]


def targets(config: pytest.Config, path: pathlib.Path) -> list[target.Target]:
    """A target for each dtensor_test of a file. A file that has none gets the defaults."""
    root, build = config.rootpath, build_files.enclosing(path, config.rootpath)
    rules = [r for r in _rules(build) if build.parent / _test_file(r) == path] if build else []
    choice = config.getoption("backend")
    twin = choice.endswith("_tfrt")
    result = []
    for rule in rules or [{"name": path.stem}]:
        backend = backends.named(
            choice.removesuffix("_tfrt"),
            devices=rule.get("devices"),
            simulate=config.getoption("simulate"),
        )
        env = {
            "PYTHONPATH": os.pathsep.join(filter(None, [str(root), os.environ.get("PYTHONPATH")])),
            **rule.get("env", {}),
            **({"XLA_PY_RUNTIME": "stock"} if twin else {}),
        }
        timeout = rule.get("timeout") or _TIMEOUTS[rule.get("size") or "medium"]
        result.append(
            target.Target(
                name=rule["name"],
                file=str(path.relative_to(root)),
                backend=backend,
                workers=rule.get("workers", 1),
                args=rule.get("args", ()),
                env=env,
                # Here one process runs all the shards.
                timeout_seconds=_SECONDS[timeout]
                * rule.get("shard_count", {}).get(backend.name, 1),
                skip_reason=_why_not(rule, backend, twin, path in _named_files(config)),
            )
        )
    return result


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(
        "--backend",
        choices=[name + twin for name in backends.BACKENDS for twin in ("", "_tfrt")],
        default=os.environ.get(backends.BACKEND_VARIABLE) or "cpu",
        help=f"which of each dtensor_test's targets to run; also ${backends.BACKEND_VARIABLE}",
    )
    parser.addoption("--simulate", action="store_true", help="use virtual CPU devices for it")


def pytest_report_header(config: pytest.Config) -> str:
    simulated = ", SIMULATED on virtual CPU devices" if config.getoption("simulate") else ""
    return f"backend: {config.getoption('backend')}{simulated}"


def pytest_configure(config: pytest.Config) -> None:
    if config.getoption("collectonly") or config.getoption("help"):
        return
    files = set(_named_files(config))
    alone = targets(config, *files) if len(files) == 1 and min(files).is_file() else []
    if len(alone) == 1 and alone[0].workers == 1 and not (alone[0].args or alone[0].skip_reason):
        # In this process, so that --pdb and the like work.
        stack = contextlib.ExitStack()
        config.add_cleanup(stack.close)
        try:
            os.environ.update(stack.enter_context(alone[0].environment()))
        except hardware.MissingHardwareError as error:
            raise pytest.UsageError(str(error)) from None
        config.pluginmanager.register(session.Session())
    else:
        config.pluginmanager.register(jobs.Jobs(lambda path: targets(config, path)))
