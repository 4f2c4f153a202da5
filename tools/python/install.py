"""Installs hashed requirements in a folder, for the repository rules in wheels.bzl."""

import argparse
import compileall
import json
import pathlib
import re
import sys
from collections.abc import Iterator

from tools.bootstrap import site
from tools.python import uv


def modules(folder: pathlib.Path, prefix: str = "") -> Iterator[str]:
    """The modules and regular packages in a folder, through any namespace packages."""
    for path in sorted(folder.iterdir()):
        name = path.name.partition(".")[0]
        if path.is_file():
            if path.suffix in (".py", ".so") and name.isidentifier():
                yield prefix + name
        elif path.name.isidentifier() and prefix + name not in ("bin", "__pycache__"):
            if (path / "__init__.py").exists():
                yield prefix + name
            else:
                yield from modules(path, f"{prefix}{name}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("requirements")
    parser.add_argument("folder", type=pathlib.Path)
    parser.add_argument("python_version", help="whose wheels to take, such as 3.12")
    parser.add_argument("--no-compile", action="store_true")
    args = parser.parse_args()
    uv.run(
        *("pip", "install", "--no-deps", "--require-hashes", "--only-binary=:all:"),
        *("--python", sys.executable, "--target", args.folder, "--requirement", args.requirements),
        *("--python-version", args.python_version),
    )
    if not args.no_compile and args.python_version == "{}.{}".format(*sys.version_info):
        # Sandboxed tests cannot write bytecode, and would each compile jax anew.
        own_tests = re.compile(re.escape(str(args.folder)) + ".*/tests/")
        compileall.compile_dir(args.folder, quiet=2, rx=own_tests)
    print(json.dumps(list(modules(args.folder))))


if __name__ == "__main__":
    try:
        main()
    except site.SetupError as error:
        sys.exit(str(error))
