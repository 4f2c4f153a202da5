"""One worker's devices, settings, kernels and libraries."""

import collections
import ctypes
import functools
import os
import socket
from collections.abc import Iterator, Sequence

import jax

from distribute.cluster import placement
from distribute.doctor import findings
from distribute.doctor.findings import FAULT, WARNING, Finding
from xla_py import backends
from xla_py.compiler import cache
from xla_py.linalg import kernels, magma
from xla_py.native import loader
from xla_py.system import libraries

# These change the program that a worker compiles.
_OPTIONS = ("jax_enable_x64", "jax_default_matmul_precision", "jax_default_prng_impl")
_VARIABLES = ("JAX_PLATFORMS", "XLA_FLAGS", "NCCL_SOCKET_IFNAME", "OPENBLAS_NUM_THREADS")


def variables() -> list[Finding]:
    """Call it before joining the cluster, which adds flags of its own."""
    return [Finding(name, os.environ[name]) for name in _VARIABLES if name in os.environ]


def check(more_libraries: Sequence[str]) -> findings.Sections:
    attempt, partial = findings.attempt, functools.partial
    return {
        "Devices": [*attempt("backend", _devices)],
        "Settings": [*attempt("settings", _settings)],
        "Native kernels": [
            x for name in ("collectives", "linalg") for x in attempt(name, partial(_kernels, name))
        ],
        "Libraries": [
            *attempt("LAPACK", _lapack),
            *attempt("MAGMA", _magma),
            *(x for name in more_libraries for x in attempt(name, partial(_library, name))),
        ],
    }


def _devices() -> Iterator[Finding]:
    yield Finding("host", socket.gethostname(), if_different=None)
    yield Finding("cores", str(len(os.sched_getaffinity(0))))
    devices = backends.local_devices()
    yield Finding("backend", devices[0].platform, if_different=FAULT)
    kinds = collections.Counter(device.device_kind for device in devices)
    yield Finding("devices", ", ".join(f"{count} x {kind}" for kind, count in kinds.items()))
    if (
        devices[0].platform == "cpu"
        and not jax.config.values["jax_platforms"]
        and placement.gpus(os.environ)
    ):
        fix = "A GPU is visible, but training would use the CPU. JAX_PLATFORMS=cpu allows that."
        yield from findings.attempt("GPU", _gpus, fix)


def _gpus() -> Iterator[Finding]:
    yield Finding("GPUs", str(len(backends.local_devices("gpu"))))


def _settings() -> Iterator[Finding]:
    yield Finding(
        loader.RUNTIME_VARIABLE, "tuned" if loader.enabled() else "stock", if_different=FAULT
    )
    for name in _OPTIONS:
        yield Finding(name, str(jax.config.values[name]), if_different=FAULT)
    if folder := cache.enable():
        yield Finding("compilation cache", folder, if_different=None)
    elif jax.config.values["jax_enable_compilation_cache"]:
        advice = "Every start compiles again. Set XDG_CACHE_HOME to a folder of your own."
        yield Finding("compilation cache", "cannot be written", WARNING, advice, None)
    else:
        yield Finding("compilation cache", "off", if_different=None)


def _kernels(name: str) -> Iterator[Finding]:
    if not loader.enabled():
        yield Finding(name, "off")
    elif not loader.built(name):
        fix = "Run `pip install -e .` in the source folder."
        if reason := loader.why_not_built():
            fix = f"pip could not build ours: {reason}. Mend that, and install again."
        advice = f"XLA's stock kernels serve, and are slower. {fix}"
        yield Finding(name, "not built", WARNING, advice)
    else:
        loader.load(name)
        yield Finding(name, "loaded")


def _lapack() -> Iterator[Finding]:
    if not kernels.available():
        yield Finding("LAPACK", "JAX's own")
        return
    started = kernels.start()
    site = started.site_lapack
    yield Finding("LAPACK", f"{_described(site)}, self-check passed" if site else "SciPy's")
    yield Finding("small matrices", f"in {started.vector_bits}-bit vectors")


def _magma() -> Iterator[Finding]:
    if path := os.environ.get(magma.PATH_VARIABLE):
        ctypes.CDLL(path)
        yield Finding("MAGMA", f"{path}, from {magma.PATH_VARIABLE}")
    elif library := magma.find(required=False):
        yield Finding("MAGMA", _described(library))
    else:
        yield Finding("MAGMA", "not found; only some GPU solvers use it")


def _library(name: str) -> Iterator[Finding]:
    yield Finding(name, _described(libraries.find_library(name)))


def _described(library: libraries.Library) -> str:
    return f"{library.path}, from {library.origin}"
