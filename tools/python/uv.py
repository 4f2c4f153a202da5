"""Runs the pinned uv against the index that pip is set up for, or against the offline folder."""

from __future__ import annotations

import ast
import functools
import os
import pathlib
import shutil
import subprocess
import sys
from collections.abc import Mapping

from tools.bootstrap import site

LOCK = site.ROOT / "third_party" / "py" / "uv.txt"


def _source_options() -> list[str]:
    folder = site.offline()
    return ["--no-index", "--find-links", str(folder / "wheels")] if folder else []


def _pip() -> tuple[str, ...] | None:
    # A virtual environment may have no pip, while the interpreter that it was made from has.
    for python in (sys.executable, os.path.realpath(sys.executable)):
        if not subprocess.run([python, "-c", "import pip"], capture_output=True).returncode:
            return ("env", "PIP_REQUIRE_VIRTUALENV=0", python, "-m", "pip")
    return None


def _pip_index(pip: tuple[str, ...]) -> str | None:
    """A site names its mirror in pip's settings, which uv does not read."""
    listing = site.run(*pip, "config", "list")
    settings = dict(line.split("=", 1) for line in listing.splitlines() if "=" in line)
    for section in (":env:", "install", "global"):
        if index := settings.get(f"{section}.index-url"):
            return str(ast.literal_eval(index))
    return None


@functools.cache
def executable() -> str:
    pip = _pip()
    if pip is None:
        if found := shutil.which("uv"):
            return found
        raise site.SetupError(
            f"{sys.executable} has no pip, and uv is not on PATH. Install either."
        )
    if not {"UV_DEFAULT_INDEX", "UV_INDEX_URL"} & os.environ.keys() and (index := _pip_index(pip)):
        os.environ["UV_DEFAULT_INDEX"] = index

    def install(folder: pathlib.Path) -> None:
        options = ("--require-hashes", "--only-binary=:all:", "--no-user", *_source_options())
        site.run(*pip, "install", *options, "--target", folder, "--requirement", LOCK)

    return str(site.cached(f"uv-{site.sha256(LOCK)[:12]}", install) / "bin" / "uv")


def run(
    *arguments: str | os.PathLike[str],
    cwd: str | os.PathLike[str] | None = None,
    env: Mapping[str, str] | None = None,
) -> str:
    offline = ["--offline"] if site.offline() else []
    settings = [f"{name}={value}" for name, value in (env or {}).items()]
    return site.run(
        "env", *settings, executable(), *offline, *arguments, *_source_options(), cwd=cwd
    )
