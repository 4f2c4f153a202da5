#!/usr/bin/env python3
"""Configures, builds, tests and packages xla-distribute. docs/packaging.md has examples."""

import argparse
import os
import pathlib
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence

sys.path.insert(0, str(pathlib.Path(__file__).absolute().parents[1]))

from tools.bootstrap import site
from tools.packaging import environments, gather
from tools.testing import matrix, shards

CONFIGURATION = ".configure.bazelrc"


class Bazel:
    """Makes every call with the same binary and startup options, so all reach one server."""

    def __init__(self, args: argparse.Namespace) -> None:
        self._startup: list[str] = args.bazel_startup_option
        self._dry_run: bool = args.dry_run
        # The matrix is also for other repositories that use the macros.
        self._folder = None if args.command == "matrix" else site.ROOT
        self._env = {"BAZEL_REAL": args.bazel_path} if args.bazel_path else {}

    def _call(self, arguments: Sequence[str], capture: bool) -> subprocess.CompletedProcess[str]:
        command = [str(site.ROOT / "tools" / "bazel"), *self._startup, *arguments]
        settings = [f"{name}={shlex.quote(value)}" for name, value in self._env.items()]
        print(*settings, shlex.join(command), file=sys.stderr, flush=True)
        if self._dry_run:
            return subprocess.CompletedProcess(command, 0, "")
        stdout = subprocess.PIPE if capture else None
        env = os.environ | self._env
        return subprocess.run(command, cwd=self._folder, env=env, stdout=stdout, text=True)

    def run(self, *arguments: str) -> int:
        return self._call(arguments, capture=False).returncode

    def query(self, *arguments: str) -> str:
        result = self._call(["query", *arguments], capture=True)
        if result.returncode:
            raise site.SetupError("Bazel could not list the tests.")
        return result.stdout


def configuration(args: argparse.Namespace) -> str:
    """The lines of a .bazelrc for the options that were given."""
    options = []
    if args.output_root:
        options.append(("startup", f"--output_user_root={args.output_root}"))
    if args.jobs:
        options.append(("build", f"--jobs={args.jobs}"))
    if args.python:
        environments.python_version(args.python)
        options.append(("common", f"--repo_env=DISTRIBUTE_PYTHON={args.python}"))
    if args.cuda:
        options.append(("common", "--config=cuda"))
    if args.library_prefix:
        # The rule system_library and xla_py.find_library look there.
        prefixes = os.pathsep.join(args.library_prefix)
        options.append(("common", f"--repo_env=CMAKE_PREFIX_PATH={prefixes}"))
        options.append(("test", f"--test_env=CMAKE_PREFIX_PATH={prefixes}"))
    return "".join(f"{command} {shlex.quote(option)}\n" for command, option in options)


def _configure(args: argparse.Namespace) -> None:
    text = configuration(args)
    if text or args.command == "configure":
        print(f"{CONFIGURATION}:\n{text}", end="", file=sys.stderr)
        if not args.dry_run:
            (site.ROOT / CONFIGURATION).write_text(f"# Written by tools/build.py.\n{text}")


def _with_bazel(args: argparse.Namespace) -> int:
    _configure(args)
    bazel = Bazel(args)
    try:
        if args.command == "matrix":
            if xml := bazel.query(*args.bazel_option, *matrix.query(args.targets)):
                print(matrix.table(list(matrix.read(xml))))
            return 0
        if args.command != "shard":
            return bazel.run(args.command, *args.bazel_option, "--", *args.targets)
        tests = bazel.query(shards.query(args.backend)).split()
        labels = shards.pick(tests, args.index, args.count)
        if args.list or not labels:
            print(*labels, sep="\n", end="\n" if labels else "")
            return 0
        config = shards.config(args.backend, args.simulate)
        return bazel.run("test", *config, *args.bazel_option, "--", *labels)
    finally:
        if args.shutdown:
            bazel.run("shutdown")


def _path(text: str) -> str:
    return os.path.abspath(os.path.expanduser(text))


def _folder(text: str) -> str:
    if not os.path.isdir(_path(text)):
        raise argparse.ArgumentTypeError(f"{text} is not a folder")
    return _path(text)


def _program(text: str) -> str:
    if found := shutil.which(os.path.expanduser(text)):
        return _path(found)
    raise argparse.ArgumentTypeError(f"{text} is not a program that can be run")


def _python(text: str) -> str:
    return text if text.replace(".", "").isdigit() else _program(text)


def _positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is less than 1")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    settings = argparse.ArgumentParser(add_help=False)
    add = settings.add_argument_group(
        f"settings, which replace those in {CONFIGURATION}"
    ).add_argument
    add("--python", type=_python, help="a version such as 3.12, or an interpreter")
    add("--cuda", action="store_true", help="add JAX's CUDA plugin, and demand the GPU tests")
    add("--jobs", type=_positive, help="how many actions run at once")
    add("--output-root", type=_path, help="where Bazel keeps its outputs")
    add("--library-prefix", type=_folder, action="append", help="where to find MAGMA and the like")
    add("--dry-run", action="store_true", help="print what would be written and run")

    calls = argparse.ArgumentParser(add_help=False, parents=[settings])
    add = calls.add_argument_group("calling Bazel; write --bazel-option=--name=value").add_argument
    add("--bazel-path", type=_program, help="the Bazel binary to use")
    add("--bazel-startup-option", action="append", default=[], help="goes to every call")
    add("--bazel-option", action="append", default=[], help="goes to the build or the test")
    add("--shutdown", action="store_true", help="stop Bazel's server afterwards")

    parser = argparse.ArgumentParser(description=__doc__)
    command = parser.add_subparsers(dest="command", required=True).add_parser
    command("configure", parents=[settings], help="write the settings, for tools/bazel too")
    for name in ("build", "test"):
        add = command(name, parents=[calls], help=f"configure, then {name}").add_argument
        add("targets", nargs="*", default=["//..."])

    add = command("matrix", parents=[calls], help="show each test's backends").add_argument
    add("targets", nargs="*", default=["//..."])

    add = command("shard", parents=[calls], help="run one part of a backend's tests").add_argument
    add("backend", choices=shards.CONFIGS)
    add("index", type=int, help="counts from 0")
    add("count", type=_positive)
    add("--list", action="store_true", help="only print the targets")
    add("--simulate", action="store_true", help="use virtual CPU devices")

    add = command("wheel", help="build the sdist and a manylinux wheel").add_argument
    add("--output", type=_path, default=str(site.ROOT / "dist"))

    add = command("venv", help="make a virtual environment from a lock").add_argument
    add("folder", type=_path)
    add("--python", type=_program, default=sys.executable, help="an interpreter")
    add("--group", action="append", default=[], help="a dependency group of pyproject.toml")

    add = command("gather", help="download all that an offline build needs").add_argument
    add("folder", type=_path)
    add("--python", type=_python, action="append", help="default: the one running this")
    add("--group", action="append", help=f"default: {', '.join(gather.DEFAULT_GROUPS)}")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    if args.command == "shard" and not 0 <= args.index < args.count:
        parser.error(f"the index must be from 0 to {args.count - 1}, not {args.index}")
    if args.command == "configure":
        _configure(args)
    elif args.command == "wheel":
        print(*environments.build_distributions(pathlib.Path(args.output)), sep="\n")
    elif args.command == "venv":
        environments.create(pathlib.Path(args.folder), args.group, args.python)
    elif args.command == "gather":
        pythons, groups = args.python or [sys.executable], args.group or gather.DEFAULT_GROUPS
        count = gather.gather(pathlib.Path(args.folder), pythons, groups)
        print(f"Gathered {count} files. Copy the folder, and name it in {site.OFFLINE_VARIABLE}.")
    else:
        return _with_bazel(args)
    return 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except site.SetupError as error:
        sys.exit(f"tools/build.py: {error}")
