"""Provides Bazel's rule sets: from the registry where it answers, and else from Debian."""

from __future__ import annotations

import json
import os
import pathlib
import shutil
import tempfile
import urllib.request

from tools.bootstrap import site

REGISTRY = "https://bcr.bazel.build"
SUITE = "forky"
KEYRING = pathlib.Path("/usr/share/keyrings/debian-archive-keyring.gpg")

# Each module, with its Debian package and its folder below usr/share/bazel.
PACKAGES = {
    "bazel_features": ("bazel-features", "tools/features"),
    "bazel_skylib": ("bazel-skylib", "tools/skylib"),
    "platforms": ("bazel-platforms", "tools/platforms"),
    "rules_cc": ("bazel-rules-cc", "rules/cc"),
    "rules_java": ("bazel-rules-java", "rules/java"),
    "rules_license": ("bazel-rules-license", "rules/license"),
    "rules_proto": ("bazel-rules-proto", "rules/proto"),
    "rules_python": ("bazel-rules-python", "rules/python"),
}
# Bazel's own module names these, and nothing here loads them.
UNUSED_MODULES = ("apple_support", "buildozer", "protobuf", "zlib")
_MERGER = "@xla_distribute//tools/lcov:merge"


def _answers(registry: str) -> bool:
    try:
        with urllib.request.urlopen(f"{registry}/bazel_registry.json", timeout=10) as response:
            json.load(response)  # A proxy's own page is no answer.
    except (OSError, ValueError):
        return False
    return True


def _debian_mirror() -> str:
    if shutil.which("apt-get") and KEYRING.exists():
        if mirror := os.environ.get("DISTRIBUTE_DEBIAN_MIRROR"):
            return mirror
        # Without release information, because the host may never have run `apt-get update`.
        query = ("indextargets", "--no-release-info", "--format", "$(REPO_URI)")
        for mirror in site.run("apt-get", *query).split():
            if mirror.rstrip("/").endswith("/debian"):
                return mirror
    raise site.SetupError(
        "This host has no Debian mirror. Install apt and debian-archive-keyring, and name a mirror "
        "in DISTRIBUTE_DEBIAN_MIRROR."
    )


def download_packages(folder: pathlib.Path) -> dict[pathlib.Path, str]:
    """Downloads Debian's packages and returns each file's address. The host's apt is unchanged."""
    names = [package for package, _ in PACKAGES.values()]
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        sources = pathlib.Path(scratch, "sources.list")
        sources.write_text(f"deb [signed-by={KEYRING}] {_debian_mirror()} {SUITE} main\n")
        for name in ("lists/partial", "parts"):
            os.makedirs(f"{scratch}/{name}")
        settings = (
            f"Dir::Etc::SourceList={sources}",
            f"Dir::Etc::SourceParts={scratch}/parts",
            f"Dir::State::Lists={scratch}/lists",
            f"Dir::Cache={scratch}",
            "Acquire::Languages=none",
            "APT::Update::Error-Mode=any",
        )
        apt = ("apt-get", *(f"--option={setting}" for setting in settings))
        site.run(*apt, "update")
        listing = site.run(*apt, "download", "--print-uris", *names, cwd=scratch)
        site.run(*apt, "download", *names, cwd=folder)
    rows = [line.split() for line in listing.splitlines()]
    return {folder / name: url.strip("'") for url, name, *_ in rows}


def _unpack(folder: pathlib.Path) -> None:
    print(f"Unpacking Debian's Bazel rule sets in {folder}", flush=True)
    offline = site.offline()
    packages = site.offline_files(offline, "debian") if offline else download_packages(folder)
    folder.mkdir(exist_ok=True)
    for package in packages:
        # ar and tar, because the offline host need not have dpkg.
        with tempfile.TemporaryDirectory() as scratch:
            site.run("ar", "x", package, cwd=scratch)
            site.run("tar", "xf", *pathlib.Path(scratch).glob("data.tar*"), "-C", folder)
    for module in UNUSED_MODULES:
        (folder / module).mkdir()
        (folder / module / "MODULE.bazel").write_text(f'module(name = "{module}")\n')


def from_debian() -> dict[str, pathlib.Path]:
    """The folder of each module."""
    folder = site.cached(f"rule-sets-{SUITE}", _unpack)
    real = {module: folder / "usr/share/bazel" / path for module, (_, path) in PACKAGES.items()}
    return real | {module: folder / module for module in UNUSED_MODULES}


def options(bazel_major: int) -> list[str]:
    """The options that every Bazel command needs to find the rule sets."""
    registry = os.environ.get("DISTRIBUTE_REGISTRY") or REGISTRY
    if not site.offline() and _answers(registry):
        return [f"--registry={registry}"]
    if bazel_major > 7:
        raise site.SetupError(
            f"Bazel {bazel_major} needs rule sets from a registry, and {registry} is out of reach. "
            "Name a mirror in DISTRIBUTE_REGISTRY, or unset BAZEL_REAL to use Bazel 7."
        )
    try:
        modules = from_debian()
    except site.SetupError as error:
        if site.offline():
            raise
        raise site.SetupError(
            f"The Bazel registry {registry} does not answer, and Debian's rule sets could not be "
            f"had: {error}\nOr run `tools/build.py gather` on a Debian host, and name that folder "
            f"in {site.OFFLINE_VARIABLE}."
        ) from None
    return [
        # Bazel would ask its default registry, were it given none. This one is empty.
        f"--registry={(site.cache() / 'no-registry').as_uri()}",
        *(f"--override_module={module}={folder}" for module, folder in modules.items()),
        # Bazel's own tools for coverage come from the internet.
        *(f"--coverage_{kind}_generator={_MERGER}" for kind in ("output", "report")),
        # For WORKSPACE.
        *(f"--override_repository={module}={modules[module]}" for module in PACKAGES),
    ]
