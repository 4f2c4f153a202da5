"""Imitates what a current rules_python makes, with the old one that Debian has."""

import pathlib
import sys

from tools import lock
from tools.python import uv

# As in the archives of a hermetic toolchain, only the folder of os.py tells the version.
_TOOLCHAIN = """
load("@rules_python//python:defs.bzl", "py_runtime", "py_runtime_pair")
py_runtime(name = "runtime", interpreter = "bin/python3", files = {files}, python_version = "PY3")
py_runtime_pair(name = "pair", py3_runtime = ":runtime")
toolchain(name = "toolchain", toolchain = ":pair", toolchain_type = "{kind}")
"""
_WHEEL = """
load("@rules_python//python:defs.bzl", "py_library")
py_library(
    name = "{name}",
    srcs = glob(["site-packages/**/*.py"]),
    data = glob(["site-packages/**/*.so", "site-packages/*.dist-info/METADATA"]),
    imports = ["site-packages"],
    tags = ["pypi_name={name}", "pypi_version=not-that-of-the-locks"],
    deps = {deps},
    visibility = ["//visibility:public"],
)
"""
# What dtensor_test needs in a hub, and six. They are the same for every Python.
_PACKAGES = {
    "absl_py": [],
    "iniconfig": [],
    "packaging": [],
    "pluggy": [],
    "psutil": [],
    "pygments": [],
    "pytest": ["iniconfig", "packaging", "pluggy", "pygments"],
    "six": [],
}


def write(path: pathlib.Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def toolchain(folder: pathlib.Path, version: str, interpreter: str = sys.executable) -> None:
    """A package with a toolchain whose interpreter is one of its files."""
    files = [f"lib/python{version}/os.py"] if version else []
    write(
        folder / "BUILD",
        _TOOLCHAIN.format(files=files, kind="@rules_python//python:toolchain_type"),
    )
    write(folder / "bin/python3", f'#!/bin/sh\nexec {interpreter} "$@"\n')
    (folder / "bin/python3").chmod(0o755)
    for file in files:
        write(folder / file, "")


def hub(folder: pathlib.Path) -> None:
    """A module laid out as a pip.parse hub."""
    module = 'module(name = "pypi")\nbazel_dep(name = "rules_python", version = "0.22.1")\n'
    write(folder / "MODULE.bazel", module)
    write(folder / "BUILD.bazel", "")
    write(folder / "requirements.bzl", "")
    for name, deps in _PACKAGES.items():
        target = folder / name / "site-packages"
        options = ("--python", sys.executable, "--constraint", lock.lock_file("3.11"))
        uv.run("pip", "install", "--no-deps", "--target", target, *options, name)
        labels = [f"//{dep}" for dep in deps]
        write(folder / name / "BUILD.bazel", _WHEEL.format(name=name, deps=labels))
