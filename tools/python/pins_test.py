"""The tests run on the chosen interpreter and the versions of its lock, and on nothing else."""

import importlib.metadata
import importlib.util
import os
import pathlib
import re
import sys
import tomllib

import pytest

from tools import lock

PROJECT = tomllib.loads(pathlib.Path("pyproject.toml").read_text())
JAX = PROJECT["tool"]["xla-distribute"]["jax"]
PYTHON = "{}.{}".format(*sys.version_info)

under_bazel = pytest.mark.skipif("TEST_SRCDIR" not in os.environ, reason="Bazel does the pinning")


def pins(python):
    return dict(re.findall(r"^([\w-]+)==(\S+)", lock.lock_file(python).read_text(), re.MULTILINE))


@under_bazel
def test_every_package_on_the_path_has_its_pinned_version():
    found = {
        re.sub(r"[_.]", "-", each.name.lower()): each.version
        for each in importlib.metadata.distributions()
    }
    assert found["jax"] == found["jaxlib"] == JAX[PYTHON]
    assert found.items() <= pins(PYTHON).items()
    # It is locked, but no dependency of this test.
    assert "optax" not in found


@under_bazel
def test_the_packages_of_the_host_are_hidden():
    packages = [path for path in sys.path if path.endswith("-packages")]
    assert all("xla_python" in path or ".runfiles/" in path for path in packages)
    assert not importlib.util.find_spec("pip")


@pytest.mark.parametrize("python", JAX)
def test_each_lock_covers_pyproject(python):
    locked = {name.replace("-", "_") for name in pins(python)}
    assert set(lock.target_names(PROJECT)) <= locked, "Run tools/lock.py."
    assert pins(python)["jax"] == JAX[python], "Run tools/lock.py."
    assert "://" not in lock.lock_file(python).read_text()
