"""Runs programs for the integration tests."""

import os
import pathlib
import shutil
import subprocess
from collections.abc import Mapping

from tools.bootstrap import site


def run(
    *command: str | pathlib.Path,
    cwd: pathlib.Path = site.ROOT,
    env: Mapping[str, str] | None = None,
    succeeds: bool = True,
) -> str:
    """Returns all that a command prints, and checks its status."""
    result = subprocess.run(
        command,
        cwd=cwd,
        env={**os.environ, "PYTHONPATH": "", **(env or {})},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=900,
    )
    print(result.stdout)
    if (result.returncode == 0) != succeeds:
        raise AssertionError(f"{command} exited with {result.returncode}:\n{result.stdout[-3000:]}")
    return result.stdout


def interpreter(version: str) -> str:
    """The host's Python of a version, as the build finds it."""
    name, home = f"python{version}", pathlib.Path.home()
    stores = [os.environ.get("PYENV_ROOT", home / ".pyenv"), home / ".local/share/uv"]
    stored = [path for store in stores for path in pathlib.Path(store).glob(f"*/*/bin/{name}")]
    return str(stored[0]) if stored else shutil.which(name) or name
