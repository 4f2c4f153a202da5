"""Virtual environments with the locked packages, for work outside Bazel."""

import pathlib
import platform
import shutil
import sys
import tempfile
from collections.abc import Sequence

from tools import lock
from tools.bootstrap import site
from tools.python import uv

# That of RHEL 8.
POLICY = "manylinux_2_28"


def python_version(python: str) -> str:
    """The version, such as "3.12", of an interpreter or of a version. It must have a lock."""
    version = python
    if "/" in python:
        version = site.run(
            python, "-c", "import sys; print(*sys.version_info[:2], sep='.')"
        ).strip()
    if not lock.lock_file(version).exists():
        known = ", ".join(lock.read_project()["tool"]["xla-distribute"]["jax"])
        raise site.SetupError(
            f"There is no lock for Python {version}. There are locks for {known}."
        )
    return version


def selection(version: str, groups: Sequence[str]) -> list[str | pathlib.Path]:
    """uv's arguments for the project's own dependencies and some groups, as a lock pins them."""
    known = lock.read_project()["dependency-groups"]
    if unknown := set(groups) - known.keys():
        raise site.SetupError(f"Unknown group {min(unknown)}. The groups are {', '.join(known)}.")
    return [
        *("pyproject.toml", "--all-extras", "--constraint", lock.lock_file(version)),
        *(f"--group={group}" for group in groups),
    ]


def create(folder: pathlib.Path, groups: Sequence[str], python: str = sys.executable) -> None:
    """Makes or updates an environment. It has the project's dependencies, but not the project."""
    wanted = selection(python_version(python), groups)
    site.run(python, "-m", "venv", "--without-pip", folder)
    uv.run(
        *("pip", "install", "--python", folder / "bin" / "python", "--only-binary=:all:"),
        *("--requirement", *wanted),
        cwd=site.ROOT,
    )


def build_distributions(output: pathlib.Path) -> list[pathlib.Path]:
    """Builds the sdist, then a wheel from the sdist, which auditwheel checks and tags."""
    with tempfile.TemporaryDirectory() as scratch:
        raw, tools, done = (pathlib.Path(scratch, name) for name in ("raw", "tools", "done"))
        uv.run(
            "build",
            "--python",
            sys.executable,
            "--out-dir",
            raw,
            site.ROOT,
            env={"DISTRIBUTE_RELEASE": "1"},
        )
        create(tools, ["release"])
        # auditwheel looks for patchelf on PATH.
        with_tools = ("sh", "-c", 'PATH="$0:$PATH" exec "$@"', tools / "bin")
        wheels = map(str, raw.glob("*.whl"))
        repair = (*map(str, with_tools), "auditwheel", "repair", f"--wheel-dir={done}", *wheels)
        try:
            site.run(*repair, "--only-plat", f"--plat={POLICY}_{platform.machine()}")
        except site.SetupError:
            site.run(*repair)
            print(
                f"With this compiler the wheel needs a newer system than {POLICY}.", file=sys.stderr
            )
        output.mkdir(parents=True, exist_ok=True)
        files = [*raw.glob("*.tar.gz"), *done.glob("*.whl")]
        return [pathlib.Path(shutil.copy(file, output)) for file in files]
