"""Loads the FFI kernels: the sources in folder NAME are built into NAME/libNAME.so."""

import ctypes
import functools
import importlib.metadata
import os
import pathlib

import jax

from xla_py import versions

RUNTIME_VARIABLE = "XLA_PY_RUNTIME"


def enabled() -> bool:
    """False under XLA_PY_RUNTIME=stock, which asks for XLA as it comes: no kernels, no tuning."""
    runtime = os.environ.get(RUNTIME_VARIABLE) or "tuned"
    if runtime not in ("tuned", "stock"):
        raise ValueError(f"{RUNTIME_VARIABLE} is {runtime!r}; set it to 'tuned' or 'stock'.")
    return runtime == "tuned"


def built(name: str) -> bool:
    """False in a checkout that was not built, or where pip could not. XLA's own kernels serve."""
    return _path(name).exists()


def why_not_built() -> str | None:
    """What kept pip from building the kernels, if it tried."""
    note = pathlib.Path(__file__).with_name("not_built.txt")
    return note.read_text() if note.exists() else None


def _path(name: str) -> pathlib.Path:
    return pathlib.Path(__file__).parent / name / f"lib{name}.so"


def open_library(path: pathlib.Path) -> ctypes.CDLL:
    """Opens a library that `ffi_library` or pip built. Raises RuntimeError if it does not fit."""
    versions.check()
    fix = "Build it again: `pip install --force-reinstall --no-deps .` in the source folder."
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        raise RuntimeError(f"Cannot load xla-distribute's kernels: {error}. {fix}") from None
    stamp = None
    if built_with := getattr(library, "xla_py_built_with", None):
        built_with.restype = ctypes.c_char_p
        stamp = built_with().decode()
    if problem := versions.native_problem(stamp, importlib.metadata.version("jaxlib")):
        raise RuntimeError(f"{path} {problem}. {fix}")
    return library


@functools.cache
def load(name: str, *handlers: str) -> ctypes.CDLL:
    """Opens a library and registers each of its `handlers` as the CPU FFI target of that name."""
    library = open_library(_path(name))
    for handler in handlers:
        jax.ffi.register_ffi_target(handler, jax.ffi.pycapsule(library[handler]), platform="cpu")
    return library
