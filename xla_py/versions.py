"""Which releases of jax, jaxlib and the native kernels this package works with."""

import functools
import importlib.metadata
import re

VERSION = "0.1.0"
OLDEST = (0, 10, 2)
NEWEST_SERIES = (0, 12)


def _release(version: str) -> tuple[int, ...]:
    return tuple(int(number) for number in re.findall(r"\d+", version)[:3])


def problem(jax_version: str, jaxlib_version: str) -> str | None:
    """Says why these two versions cannot be used, or returns None if they can."""
    oldest = ".".join(map(str, OLDEST))
    major, minor = NEWEST_SERIES
    found = f"Found jax {jax_version} and jaxlib {jaxlib_version}"
    fix = f"Run: pip install --upgrade 'jax>={oldest},<{major}.{minor + 1}', or change your lock."
    jax, jaxlib = _release(jax_version), _release(jaxlib_version)
    if any(release < OLDEST or release[:2] > NEWEST_SERIES for release in (jax, jaxlib)):
        return f"{found}, but xla-distribute needs {oldest} to {major}.{minor}.x. {fix}"
    if jax[:2] != jaxlib[:2] or jaxlib > jax:
        return f"{found}, which do not belong together. {fix}"
    return None


def native_problem(stamp: str | None, jaxlib_version: str) -> str | None:
    """Says why a library of kernels cannot be used, given the versions it was stamped with."""
    built_for, _, headers = (stamp or "").partition(" ")
    if built_for != VERSION:
        origin = f"xla-distribute {built_for}" if stamp else "an unknown version of xla-distribute"
        return f"was built for {origin}, but this is xla-distribute {VERSION}"
    # XLA accepts kernels that were compiled against an earlier release, but not a later one.
    if _release(headers) > _release(jaxlib_version):
        return f"was built against jaxlib {headers}, which is newer than this {jaxlib_version}"
    return None


@functools.cache
def check() -> None:
    """Raises RuntimeError unless the installed jax and jaxlib are supported."""
    message = problem(importlib.metadata.version("jax"), importlib.metadata.version("jaxlib"))
    if message:
        raise RuntimeError(message)
