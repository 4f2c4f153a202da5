"""pip's way to build the kernels, without Bazel. ffi_library.bzl is Bazel's."""

import concurrent.futures
import importlib.metadata
import os
import pathlib
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

# Set by `tools/build.py wheel`: the kernels must build, and load on older systems.
RELEASE_VARIABLE = "DISTRIBUTE_RELEASE"
# `distribute doctor` shows it, since pip hides what a build prints.
NOTE = pathlib.Path("xla_py/native/not_built.txt")


class CannotBuildError(RuntimeError):
    pass


def sources(folder: pathlib.Path) -> list[pathlib.Path]:
    return sorted(path for path in folder.glob("*.cc") if not path.stem.endswith("_test"))


class KernelsHook(BuildHookInterface):
    """Compiles each xla_py/native/NAME/*.cc into libNAME.so, or else leaves a note of why not."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root = pathlib.Path(self.root)
        self._scratch = tempfile.TemporaryDirectory()
        # An editable install imports from the tree. Any other build leaves the tree as it is.
        output = root if version == "editable" else pathlib.Path(self._scratch.name)
        libraries = [
            folder.relative_to(root) / f"lib{folder.name}.so"
            for folder in sorted(root.glob("xla_py/native/*/"))
            if sources(folder)
        ]
        built_before = any((output / path).exists() for path in libraries)
        (output / NOTE).parent.mkdir(parents=True, exist_ok=True)
        (output / NOTE).unlink(missing_ok=True)
        try:
            self._build(libraries, output)
        except CannotBuildError as error:
            # Libraries from before would stay in use, and hide a mistake in the C++.
            if built_before or os.environ.get(RELEASE_VARIABLE):
                raise
            self.app.display_warning(f"Installing without the CPU kernels: {error}")
            (output / NOTE).write_text(str(error))
            made = [NOTE]
        else:
            made = libraries
            # ctypes loads the libraries, so they suit every Python.
            platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
            build_data.update(pure_python=False, tag=f"py3-none-{platform}")
        if output != root:
            build_data["force_include"] |= {str(output / path): str(path) for path in made}

    def _build(self, libraries: list[pathlib.Path], output: pathlib.Path) -> None:
        root = pathlib.Path(self.root)
        common = [root / "tools/native/stamp.cc"]
        if os.environ.get(RELEASE_VARIABLE):
            common.append(root / "tools/native/old_runtime.cc")
        parts = {path: [*sources(root / path.parent), *common] for path in libraries}
        files = sorted({file for each in parts.values() for file in each})
        with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
            objects = dict(zip(files, pool.map(self._compile, files), strict=True))
        for path, each in parts.items():
            _link([objects[file] for file in each], output / path)

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()

    def _compile(self, source: pathlib.Path) -> pathlib.Path:
        try:
            jaxlib = importlib.metadata.distribution("jaxlib")
        except importlib.metadata.PackageNotFoundError:
            raise CannotBuildError("the build had no jaxlib, whose headers they need") from None
        result = pathlib.Path(self._scratch.name, f"{source.parent.name}_{source.stem}.o")
        _call_compiler(
            *("-c", source, "-o", result, f"-I{self.root}"),
            *("-isystem", str(jaxlib.locate_file("jaxlib/include"))),
            f"-DXLA_PY_VERSION={self.metadata.version}",
            f"-DXLA_PY_JAXLIB_VERSION={jaxlib.version}",
        )
        return result


def _link(objects: list[pathlib.Path], library: pathlib.Path) -> None:
    library.parent.mkdir(parents=True, exist_ok=True)
    flags = shlex.split(os.environ.get("LDFLAGS", ""))
    _call_compiler("-shared", *objects, "-o", library, "-ldl", "-lrt", *flags)


def _call_compiler(*args: str | pathlib.Path) -> None:
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    if not shutil.which(compiler[0]):
        raise CannotBuildError(f"they need a C++17 compiler, and {compiler[0]} was not on PATH")
    flags = shlex.split(os.environ.get("CXXFLAGS", ""))
    defaults = "-std=c++17", "-O3", "-DNDEBUG", "-fPIC", "-pthread"
    command = [*compiler, *defaults, *flags, *args]
    result = subprocess.run(command, stderr=subprocess.PIPE, text=True, errors="replace")
    print(result.stderr, end="", file=sys.stderr)
    if result.returncode:
        errors = [line for line in result.stderr.splitlines() if "error" in line]
        raise CannotBuildError(f"{compiler[0]} failed" + "".join(f": {e}" for e in errors[:1]))
